"""Reads a table whose studies have labels and no reports, as NIH ChestX-ray14's and CheXpert's do.

The labels are either listed in one column, or each class has a column of 1, 0, -1 and blanks.
"""

import re
from dataclasses import replace
from pathlib import Path

import pandas as pd

from medreport.data.headers import find_column
from medreport.data.readers.base import Reading
from medreport.data.readers.table_columns import COLUMN_NAMES, cell_string
from medreport.data.readers.table_parser import TableParser, cell_items
from medreport.data.source import Source
from medreport.data.study_labels import (
    KNOWN_NAMES,
    UNCERTAIN_LABELS,
    match_classes,
    name_key,
)
from medreport.data.tables import BOOLEAN_WORDS, clean_text
from medreport.errors import MedreportError

_MARKS = {word: int(value) for word, value in BOOLEAN_WORDS.items()} | {"-1": -1, "-1.0": -1, "": 0}
_CHEXPERT_PATH = r"(patient\d+)[\\/](study\d+)[\\/]"


def has_labels(frame: pd.DataFrame, source: Source) -> bool:
    """Returns whether a table has a column that lists labels, or a column for a class."""
    return bool(_list_column(frame, source) or _class_columns(frame, source))


def read_frame(path: Path, frame: pd.DataFrame, source: Source) -> Reading:
    """Returns the studies of a table that `has_labels`."""
    if column := _list_column(frame, source):
        frame, names = _with_listed_labels(frame, column)
    else:
        frame, names = _with_marked_labels(frame, _class_columns(frame, source), path)
    frame = _with_chexpert_ids(frame, source).assign(report="")
    source = replace(source, sections="auto", columns=source.columns | {"labels": column or "labels"})
    reading = TableParser(path, frame, source, keep_view=True).parse()
    reading.sections = "none"
    reading.label_names = names
    # Where a list names the normal studies too, an empty one means that nobody labelled the study.
    if column and match_classes(names, ["No Finding"], {}):
        for study in reading.kept:
            if not study.labels:
                study.skip_reason = "no labels"
    return reading


def _list_column(frame: pd.DataFrame, source: Source) -> str | None:
    """Returns the column that lists each study's labels, if there is one."""
    names = [source.columns["labels"]] if "labels" in source.columns else COLUMN_NAMES["labels"]
    return find_column(frame, names)


def _class_columns(frame: pd.DataFrame, source: Source) -> list[str]:
    """Returns the columns that have the name of a known class, or a name that the user has given a class."""
    keys = set(map(name_key, [*KNOWN_NAMES, *source.classes]))
    return [column for column in frame if name_key(column) in keys]


def _with_listed_labels(frame: pd.DataFrame, column: str) -> tuple[pd.DataFrame, list[str]]:
    """Returns the table with a list of labels in each cell of `column`, and all the labels that occur."""
    cells = [list(filter(None, map(clean_text, cell_items(cell, "[;|,]")))) for cell in frame[column]]
    names = sorted({name for cell in cells for name in cell})
    return frame.assign(**{column: pd.Series(cells, frame.index, object)}), names


def _with_marked_labels(
    frame: pd.DataFrame, class_columns: list[str], path: Path
) -> tuple[pd.DataFrame, list[str]]:
    """Returns the table with columns that list the present and the uncertain labels, and the labels' names.

    A blank counts as absent, as in CheXpert. A column of nothing but blanks is not labelled at all.
    """
    marks = {}
    for column in frame:
        cells = frame[column].map(lambda cell: clean_text(cell_string(cell)).lower().replace(",", "."))
        values = cells.map(_MARKS)
        if column in class_columns and values.isna().any():
            raise MedreportError(
                f"{path}, row {values.index[values.isna()][0]}: {column!r} must be 1, 0, -1 or empty."
            )
        # Any other column of such marks is kept as a label too, so that --classes can give it a class later.
        if values.notna().all() and (cells != "").any():
            marks[column] = values
    table = pd.DataFrame(marks, index=frame.index)
    present, uncertain = (
        [list(table.columns[row]) for row in (table == mark).to_numpy()] for mark in (1, -1)
    )
    lists = {
        "labels": pd.Series(present, frame.index, object),
        UNCERTAIN_LABELS: list(map("|".join, uncertain)),
    }
    return frame.assign(**lists), list(marks)


def _with_chexpert_ids(frame: pd.DataFrame, source: Source) -> pd.DataFrame:
    """Adds the patient and the study to CheXpert's own table, which has them only in its images' paths."""
    column = find_column(frame, ["path"])
    if not column or source.columns.keys() & {"id", "patient"} or find_column(frame, COLUMN_NAMES["id"]):
        return frame
    ids = frame[column].map(cell_string).str.extract(_CHEXPERT_PATH, flags=re.IGNORECASE)
    if ids.isna().any(axis=None):
        return frame
    return frame.assign(patient_id=ids[0], study_id=ids[0] + "_" + ids[1])
