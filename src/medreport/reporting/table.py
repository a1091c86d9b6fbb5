"""A table before it has a format. All text in it is plain; each format escapes it for itself."""

from dataclasses import dataclass, field
from typing import Literal

from medreport.metrics.gaps import Gap


@dataclass(frozen=True)
class Column:
    key: str  # its name in CSV
    title: str
    # A `text` column has no cells: it shows the line's fact of that key.
    kind: Literal["ranked", "plain", "count", "percent", "words", "seconds", "p", "text"] = "ranked"
    higher_is_better: bool = True


@dataclass(frozen=True)
class Cell:
    """One figure, with whatever is known about it, combined over seeds."""

    value: float
    sd: float | None = None
    low: float | None = None
    high: float | None = None
    shuffled: float | None = None
    p_vs_shuffled: float | None = None
    p_vs_baseline: float | None = None
    change: int = 0  # 1 or -1: significantly above or below the baseline
    best: bool = False
    remark: str = ""
    percent: bool = False  # shown as a percentage whatever its column
    gap: Gap | None = None  # to the baseline
    detectable: float | None = None  # the smallest such gap that its table's test would find


@dataclass(frozen=True)
class Line:
    label: str
    cells: dict[str, Cell]  # by column key; an absent one is left empty
    facts: dict[str, str]  # where the figures come from, as further CSV columns
    seeds: int | None = None
    note: str = ""


@dataclass(frozen=True)
class Section:
    heading: str
    lines: list[Line]


@dataclass(frozen=True)
class Table:
    name: str  # the stem of its files
    title: str
    caption: str
    columns: tuple[Column, ...]
    sections: list[Section]
    notes: list[str] = field(default_factory=list)
    gaps: list[str] = field(default_factory=list)  # notes on what is missing, which every format shows
    stub: str = "Method"  # the heading of the first column

    @property
    def lines(self) -> list[Line]:
        return [line for section in self.sections for line in section.lines]
