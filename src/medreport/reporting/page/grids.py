"""Fits a table to a screen, and offers it to other programs. `templates/grid.html` draws it."""

from collections.abc import Sequence
from urllib.parse import quote

from medreport.reporting.latex import render_latex
from medreport.reporting.render import BYTE_ORDER_MARK, brief_csv
from medreport.reporting.table import Column, Table

_PHONE_COLUMNS = 3
_LAPTOP_COLUMNS = 9
# Where there is no room for all, columns are kept in this order. Unlisted ones come between the two.
_FIRST = ("bleu4", "cider", "clinical_f1_macro")
_LAST = (
    "nll", "finding_f1", "seeds", "cider_shuffled", "image_gain", "false_findings",
    "clinical_f1_macro_hedged", "finding_auc", "bleu1", "image_match", "clinical_f1_micro", "bleu2", "bleu3",
    "clinical_f1_example", "repetitive", "cut_off", "exposure_bias_bleu4", "parameters", "seconds_per_report",
)  # fmt: skip


def column_classes(columns: Sequence[Column]) -> list[str]:
    """Returns for each column the narrowest view that shows it: "phone", "laptop", or "whole" on request."""

    def priority(column: Column) -> int:
        if column.key in _LAST:
            return 3 + _LAST.index(column.key)
        if column.kind == "text":
            return 0
        return 1 if column.key in _FIRST else 2

    ranked = sorted(columns, key=priority)
    views = (
        ["phone"] * _PHONE_COLUMNS
        + ["laptop"] * (_LAPTOP_COLUMNS - _PHONE_COLUMNS)
        + ["whole"] * len(columns)
    )
    return [views[ranked.index(column)] for column in columns]


def clipboard_text(table: Table, digits: int) -> str:
    """Returns the scores with tabs between them, which a spreadsheet pastes one to a cell."""
    return brief_csv(table, digits, delimiter="\t")


def downloads(table: Table, digits: int) -> list[tuple[str, str, str]]:
    """Returns the title, the file name and the `data:` URI of the table in each format."""
    texts = {
        ("CSV", "csv"): BYTE_ORDER_MARK + brief_csv(table, digits),
        ("LaTeX", "tex"): render_latex(table, digits),
    }
    return [
        (title, f"{table.name}.{suffix}", f"data:application/octet-stream,{quote(text, safe=',')}")
        for (title, suffix), text in texts.items()
    ]
