"""How results are shown. None of these settings retrains or rescores anything."""

from dataclasses import dataclass
from typing import Annotated, Literal

from medreport.settings import Natural, Range


@dataclass(frozen=True)
class Tables:
    split: Literal["val", "test"] | None = None  # null: test where it was scored, otherwise val
    protocol: str | None = None  # null: strict where it was scored, otherwise one that was
    digits: Annotated[int, Range(1, 6)] = 3  # decimal places in Markdown, LaTeX and the terminal
    follow: str | None = "token_mixer"  # for `dvc exp show`; if it does not run, the last experiment


@dataclass(frozen=True)
class Page:
    cases: Annotated[int, Range(0, 100)] = 6
    seed: Natural = 0  # draws the cases
    # The experiments that each case leads with, and explains. null: the baseline and those named after
    # their method, three at most.
    featured: tuple[str, ...] | None = None
