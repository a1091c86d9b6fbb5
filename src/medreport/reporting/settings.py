"""How results are shown. None of these settings retrains or rescores anything."""

from dataclasses import dataclass
from typing import Annotated, Literal

from medreport.settings import Range


@dataclass(frozen=True)
class Tables:
    split: Literal["val", "test"] | None = None  # null: test where it was scored, otherwise val
    protocol: str | None = None  # null: strict where it was scored, otherwise one that was
    digits: Annotated[int, Range(1, 6)] = 3  # decimal places in Markdown, LaTeX and the terminal
