"""Joins the reports of a table that a hospital's system exported with one row for each line."""

import logging
import math
from collections import defaultdict
from collections.abc import Iterable

import pandas as pd

from medreport.data.tables import clean_text
from medreport.errors import MedreportError

log = logging.getLogger(__name__)

LINE_NAMES = (
    "line", "line_number", "line_num", "line_no", "line_nr", "line_nbr", "line_id", "line_seq", "note_line",
    "report_line", "text_line", "obx_set_id", "set_id",
)  # fmt: skip


def join_lines(
    table: pd.DataFrame, id_column: str, line_column: str, text_columns: Iterable[str], source: object
) -> pd.DataFrame | None:
    """Returns the table with the whole report in each of a study's rows, and without `line_column`.

    It returns None if that column numbers no lines, since no study has two different numbers in it.
    """
    number_texts = table[line_column].map(lambda cell: clean_text(str(cell)) or "0")
    numbers = pd.to_numeric(number_texts, errors="coerce").replace(math.inf, math.nan)
    rows_of: dict[object, list[tuple[float, int]]] = defaultdict(list)
    for row, study, number in zip(table.index, table[id_column], numbers, strict=True):
        if not math.isnan(number):
            rows_of[str(study).strip() or row].append((number, row))
    studies = [sorted(rows) for rows in rows_of.values() if len(dict(rows)) > 1]
    if not studies:
        return None
    if numbers.isna().any():
        raise MedreportError(
            f"{source}, row {numbers.isna().idxmax()}: {line_column!r} holds no number, so the "
            "lines cannot be joined. Correct it."
        )

    table = table.drop(columns=line_column)
    for column in text_columns:
        cells = table[column].to_dict()
        for rows in studies:
            lines: dict[float, str] = {}
            for number, row in rows:
                if not isinstance(cells[row], str) or lines.setdefault(number, cells[row]) != cells[row]:
                    raise MedreportError(
                        f"{source}, row {row}: the study has another text for this {line_column!r}. Keep one "
                        "version of each report, or remove that column if it does not number lines."
                    )
            # A text that every row repeats, such as a prediction beside the reference's lines, is whole.
            texts = [text if clean_text(text) else "" for text in lines.values()]
            report = "\n".join(texts if len(set(texts)) > 1 else texts[:1])
            cells |= {row: report for _, row in rows}
        table[column] = pd.Series(cells, dtype=object)
    log.info(
        "%s: the lines of %s reports are joined in the order of %r.", source, f"{len(studies):,}", line_column
    )
    return table
