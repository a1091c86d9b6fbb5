"""Turns a table into panels of text, which Markdown, LaTeX, the terminal and the report page all show.

The first panel has the scores. The others have their intervals, shuffled floors and paired tests. No panel
has a column that is empty or the same in every row: a sentence says what such a column held.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from medreport.data.sentences import join_with_and
from medreport.reporting.table import Cell, Column, Row, Table

CellFormatter = Callable[[Cell, Column, int], str]  # The integer is the number of decimal places.

SEEDS = Column("seeds", "Seeds", "text")
_NUMBER_FORMATS = {"count": ",.0f", "percent": ".1%", "words": ".1f", "seconds": ".4f"}


class Text(NamedTuple):
    """The text of one cell, not yet escaped."""

    text: str
    bold: bool = False
    interval: str = ""  # The report page shows this under a score.
    citation: str = ""  # LaTeX cites this after a label.


Sections = list[tuple[str, list[list[Text]]]]  # Each has a heading and its rows, which start with a label.


@dataclass(frozen=True)
class Panel:
    """A grid of text that shows one aspect of a table, such as its scores or their intervals."""

    title: str  # It is empty for the scores themselves.
    label_heading: str
    columns: list[Column]
    sections: Sections
    shared: str  # These sentences say what all the rows have in common.

    @property
    def header(self) -> list[str]:
        """The titles above the labels and the columns."""
        return [self.label_heading, *(column.title for column in self.columns)]


def make_panels(table: Table, digits: int) -> list[Panel]:
    """Returns the panel of the scores, followed by each panel of details that has something to show."""
    formatters = {
        "95% bootstrap intervals": format_interval,
        "Shuffled floor (with the p of the run against it)": _format_shuffled_with_p,
        "Gap to the baseline, with its 95% interval": _format_gap,
        "Paired test against the baseline: p, after Holm's correction": format_baseline_p,
    }
    details = [_detail_panel(table, title, formatter, digits) for title, formatter in formatters.items()]
    return [score_panel(table, digits), *(panel for panel in details if panel.sections)]


def score_panel(table: Table, digits: int) -> Panel:
    """Returns the panel of the scores. It has a column of seeds only if the rows differ in their number."""
    markers = footnote_markers(table)
    seed_counts = {row.seeds for row in table.rows if row.seeds}
    columns = [SEEDS, *table.columns] if len(seed_counts) > 1 else table.columns

    def row_texts(row: Row) -> list[Text]:
        label = f"{row.label} {markers[row.note]}" if row.note else row.label
        return [Text(label, citation=row.citation), *(cell_text(row, column, digits) for column in columns)]

    sections = [(section.heading, [row_texts(row) for row in section.rows]) for section in table.sections]
    seeds = ""
    if len(seed_counts) == 1:
        (count,) = seed_counts
        seeds = "Each experiment has a single seed." if count == 1 else f"Each experiment has {count} seeds."
    return _informative_panel("", table.label_heading, columns, sections, seeds)


def footnote_markers(table: Table) -> dict[str, str]:
    """Returns the marker of each row's note, such as "(a)", by the note's text. Numbers follow "(z)"."""
    notes = dict.fromkeys(row.note for row in table.rows if row.note)
    return {
        note: f"({chr(ord('a') + index) if index < 26 else index + 1})" for index, note in enumerate(notes)
    }


def own_notes(table: Table) -> list[str]:
    """Returns the rows' footnotes and the table's notes, without the legend that explains any table."""
    footnotes = [f"{marker} {note}" for note, marker in footnote_markers(table).items()]
    return [*footnotes, *table.missing_notes, *table.notes]


def all_notes(table: Table) -> list[str]:
    """Returns everything that stands under a table."""
    return [*own_notes(table), *table.legend]


def cell_text(row: Row, column: Column, digits: int) -> Text:
    """Returns what the panel of the scores shows for a row and a column."""
    if column is SEEDS:
        return Text("single" if row.seeds == 1 else str(row.seeds or ""))
    if column.kind == "text":
        return Text(row.facts.get(column.key, ""))
    if (cell := row.cells.get(column.key)) is None:
        return Text("")
    return Text(_format_score(cell, column, digits), cell.best, format_interval(cell, column, digits))


def format_interval(cell: Cell, column: Column, digits: int) -> str:
    """Returns a score's bootstrap interval, such as "0.120–0.140", or "" if none is to be shown."""
    if cell.low is None or cell.high is None or column.key.endswith("_shuffled"):
        return ""
    separator = " to " if cell.low < 0 else "–"
    return _format_number(cell.low, column, digits) + separator + _format_number(cell.high, column, digits)


def format_shuffled(cell: Cell, column: Column, digits: int) -> str:
    """Returns the score of the run's shuffled reports, or "" if there is none."""
    return "" if cell.shuffled is None else _format_number(cell.shuffled, column, digits)


def format_baseline_p(cell: Cell, column: Column, digits: int) -> str:
    """Returns the p-value of the test against the baseline, or "" if there was no test."""
    return _format_p(cell.verdict.p) if cell.verdict else ""


def format_gap_interval(cell: Cell, column: Column, digits: int, separator: str = " to ") -> str:
    """Returns the interval of the gap to the baseline, or "" if there was no test."""
    if not cell.verdict:
        return ""
    return separator.join(f"{end:+z.{digits}f}" for end in cell.verdict.gap.interval)


def _format_score(cell: Cell, column: Column, digits: int) -> str:
    """Returns a score with its standard deviation, arrow and remark, such as "0.123 ± 0.004 ↑"."""
    text = f"{cell.value:+.1%}" if cell.percent else _format_number(cell.value, column, digits)
    if cell.sd is not None and column.kind != "count":
        text += f" ± {_format_number(cell.sd, column, digits)}"
    if cell.verdict:
        text += {1: " ↑", 0: "", -1: " ↓"}[cell.verdict.change]
    return f"{text} ({cell.remark})" if cell.remark else text


def _format_gap(cell: Cell, column: Column, digits: int) -> str:
    """Returns the gap to the baseline with its interval, or "" if there was no test."""
    if not cell.verdict:
        return ""
    return f"{cell.verdict.gap.gap:+z.{digits}f} ({format_gap_interval(cell, column, digits)})"


def _format_shuffled_with_p(cell: Cell, column: Column, digits: int) -> str:
    """Returns the shuffled floor, with the p-value of the run against it in brackets."""
    text = format_shuffled(cell, column, digits)
    return f"{text} ({_format_p(cell.p_vs_shuffled)})" if text and cell.p_vs_shuffled is not None else text


def _format_p(p_value: float) -> str:
    return "<0.001" if p_value < 0.001 else f"{p_value:.3f}"


def _format_number(value: float, column: Column, digits: int) -> str:
    """Returns a number in the format of its column's kind."""
    if column.kind == "p":
        return _format_p(value)
    return format(value, _NUMBER_FORMATS.get(column.kind, f"z.{digits}f"))


def _detail_panel(table: Table, title: str, formatter: CellFormatter, digits: int) -> Panel:
    """Returns the panel of what `formatter` gives for each cell, without its empty rows and columns."""

    def text(row: Row, column: Column) -> str:
        return formatter(row.cells[column.key], column, digits) if column.key in row.cells else ""

    sections = []
    for section in table.sections:
        rows = []
        for row in section.rows:
            texts = [text(row, column) for column in table.columns]
            if any(texts):
                rows.append([Text(row.label), *map(Text, texts)])
        if rows:
            sections.append((section.heading, rows))
    return _informative_panel(title, table.label_heading, table.columns, sections)


def _informative_panel(
    title: str, label_heading: str, columns: Sequence[Column], sections: Sections, shared: str = ""
) -> Panel:
    """Returns a panel without the empty columns, and without those that are the same in every row.

    If no score differs between the rows, as with a single row, the filled ones all stay.
    """
    rows = [row for _, section_rows in sections for row in section_rows]
    texts = {place: {row[place].text for row in rows} for place in range(1, len(columns) + 1)}
    filled = [place for place in texts if any(texts[place])]
    kept = [place for place in filled if len(texts[place]) > 1]
    if all(columns[place - 1] is SEEDS for place in kept):
        kept = filled
    constant = [
        f"{columns[place - 1].title} is {rows[0][place].text}" for place in filled if place not in kept
    ]
    if constant:
        shared = f"{shared} In every row, {join_with_and(constant)}.".strip()
    narrowed = [
        (heading, [[row[place] for place in (0, *kept)] for row in section_rows])
        for heading, section_rows in sections
    ]
    return Panel(title, label_heading, [columns[place - 1] for place in kept], narrowed, shared)
