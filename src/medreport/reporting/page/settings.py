"""The `page` section of `params.yaml`. None of it retrains or rescores anything."""

from dataclasses import dataclass
from typing import Annotated

from medreport.settings import Natural, Range


@dataclass(frozen=True)
class Page:
    cases: Annotated[int, Range(0, 100)] = 6
    seed: Natural = 0  # draws the cases
    # The experiments that each case leads with, and explains. null: the baseline and those named after
    # their method, three at most.
    featured: tuple[str, ...] | None = None
