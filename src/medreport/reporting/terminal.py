"""Step 3 of a table, for a terminal: renders it as plain text, with as many columns as fit."""

import shutil
import textwrap
from collections.abc import Sequence
from functools import partial
from itertools import zip_longest

from tabulate import tabulate

from medreport.reporting import panels
from medreport.reporting.escape import one_line
from medreport.reporting.table import Column, Row, Table

_MAX_WIDTH = 120
_LABEL_WIDTH = 30
_COLUMN_TITLE_WIDTH = 11
# When not all columns fit, they are kept in this order. The user's own metrics come between the two lists.
_FIRST_SCORES = ("bleu4", "length_ratio", "cider", "distinct")
_LATER_SCORES = (
    "nll", "image_gain", "finding_f1", "false_findings", "clinical_f1_macro", "clinical_f1_macro_hedged",
    "finding_auc", "rouge_l", "meteor", "bleu1", "image_match", "clinical_f1_micro", "bleu2", "bleu3",
)  # fmt: skip
_HIDDEN_SCORES = ("clinical_f1_example",)
_DETAIL_FORMATTERS: dict[str, panels.CellFormatter] = {
    "95% interval": panels.format_interval,
    "shuffled": panels.format_shuffled,
    "gap to baseline": partial(panels.format_gap_interval, separator=", "),
    "p vs baseline": panels.format_baseline_p,
}

# This lays rows of cells out as columns of text. No cell is trimmed, or reformatted as a number.
align_columns = partial(
    tabulate, tablefmt="plain", colalign=["left"], disable_numparse=True, preserve_whitespace=True
)


def render_text(tables: Sequence[Table], digits: int) -> str:
    """Returns the tables as text, one after another. A note stands only under the first that has it."""
    texts = []
    printed_notes: set[str] = set()
    for table in tables:
        notes = panels.all_notes(table)
        footnotes = len(panels.footnote_markers(table))  # Their markers differ from table to table.
        new_notes = [note for note in notes[footnotes:] if note not in printed_notes]
        texts.append(_render_table(table, [*notes[:footnotes], *new_notes], digits))
        printed_notes.update(new_notes)
    return "\n\n".join(texts)


def _render_table(table: Table, notes: Sequence[str], digits: int) -> str:
    """Returns one table as text, dropping its least important columns until it fits the terminal."""
    panel = panels.score_panel(table, digits)
    priority = _column_priority(panel.columns)
    for count in range(len(priority), 0, -1):
        columns = [column for column in panel.columns if column.key in priority[:count]]
        grid = _grid_lines(table, columns, digits)
        if max(map(len, grid)) <= _terminal_width():
            break
    lines = [*_wrap(table.title), *_wrap(table.caption), *_wrap(panel.shared), "", *grid]
    for note in notes:
        lines += _wrap(note.replace("Bold is", "* marks"), indent="  ")
    return "\n".join(lines)


def _column_priority(columns: Sequence[Column]) -> list[str]:
    """Returns the keys of the columns that may be shown, most important first."""
    texts = [column.key for column in columns if column.kind == "text"]
    ranked = [column.key for column in columns if column.kind == "ranked"]
    if not ranked:
        return [*texts, *(column.key for column in columns)]
    others = [key for key in ranked if key not in (*_FIRST_SCORES, *_LATER_SCORES, *_HIDDEN_SCORES)]
    return [*texts, *_FIRST_SCORES, *others, *_LATER_SCORES]


def _terminal_width() -> int:
    return min(_MAX_WIDTH, shutil.get_terminal_size((_MAX_WIDTH, 24)).columns)


def _wrap(text: str, indent: str = "", width: int | None = None) -> list[str]:
    """Returns `text` as lines no wider than `width` or the terminal, without control characters."""
    width = width or _terminal_width()
    return textwrap.wrap(one_line(text), width, subsequent_indent=indent, break_on_hyphens=False)


def _grid_lines(table: Table, columns: Sequence[Column], digits: int) -> list[str]:
    """Returns the lines of the header and the rows, with a rule and a heading above each section."""
    markers = panels.footnote_markers(table)
    titles = [_wrap(column.title, width=_COLUMN_TITLE_WIDTH) for column in columns]
    grid = [list(cells) for cells in zip_longest([table.label_heading], *titles, fillvalue="")]
    section_starts = []
    for section in table.sections:
        section_starts.append((len(grid), section.heading))
        for index, row in enumerate(section.rows):
            if index:
                grid.append([])
            grid += _row_cells(row, markers.get(row.note, ""), columns, digits)
    # Headings are inserted after the alignment, so that a long one does not widen the first column.
    lines = align_columns(grid).split("\n")
    rule = "-" * max(map(len, lines))
    for start, heading in reversed(section_starts):
        lines[start:start] = [rule, *_wrap(heading)]
    return [*lines, rule]


def _row_cells(row: Row, marker: str, columns: Sequence[Column], digits: int) -> list[list[str]]:
    """Returns a row as lines of cells: its scores, then its intervals, shuffled floor and paired test."""
    label, *label_rest = _wrap(f"{row.label} {marker}", width=_LABEL_WIDTH) or [""]
    scores = []
    for column in columns:
        text, is_best, *_ = panels.cell_text(row, column, digits)
        scores.append(f"{one_line(text)}*" if is_best else one_line(text))
    lines = [[label, *scores], *([line] for line in label_rest)]
    for name, formatter in _DETAIL_FORMATTERS.items():
        texts = [
            formatter(row.cells[column.key], column, digits) if column.key in row.cells else ""
            for column in columns
        ]
        if any(texts):
            lines.append([f"    {name}", *texts])
    return lines
