"""The `page` section of `params.yaml`."""

from dataclasses import dataclass

from medreport.settings import Natural


@dataclass(frozen=True)
class Page:
    cases: Natural = 6
