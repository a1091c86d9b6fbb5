"""How one experiment appears in the tables."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Row:
    name: str  # the `experiment` of results.csv
    title: str
    # Among floors, table4, table5, table8, jima and peers; any other word gets a table of its own.
    tables: tuple[str, ...]
    ceiling: bool = False  # decoded from the report itself, so never ranked
    note: str = ""  # a footnote that goes wherever the row does
    parameters: int | None = None  # the trunk's included
    seconds: float | None = None  # per report, as the predict stage measured it
