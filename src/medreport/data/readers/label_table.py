"""Reads a table whose studies have labels and no reports, as NIH ChestX-ray14's and CheXpert's do.

The labels are either listed in one column, or each class has a column of 1, 0, -1 and blanks.
"""

import logging
import re
from dataclasses import replace
from pathlib import Path

import pandas as pd

from medreport.data.headers import find_column
from medreport.data.readers.base import Reading, parse_view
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

log = logging.getLogger(__name__)

_MARKS = {word: int(value) for word, value in BOOLEAN_WORDS.items()} | {"-1": -1, "-1.0": -1, "": 0}
_SEPARATORS = r"[;|,]|/(?=\w\w)"  # The slash of N/A separates nothing.
_CHEXPERT_PATH = r"(patient\d+)[\\/](study\d+)[\\/]"
# While a study's rows are being joined, its labels and its projection lie in these two columns.
_LABELS, _PROJECTION = "medreport_labels", "medreport_projection"
# Among those labels, this one says that a row is labelled at all, and this prefix marks an uncertain one.
_IS_LABELLED, _UNCERTAIN = "\0", "\1"
_REPORT_WORDS = 8  # A column whose cells have so many words on average may hold reports.


def has_labels(frame: pd.DataFrame, source: Source) -> bool:
    """Returns whether a table has a column that lists labels, or a column for a class."""
    return bool(_list_column(frame, source) or _class_columns(frame, source))


def read_frame(path: Path, frame: pd.DataFrame, source: Source) -> Reading:
    """Returns the studies of a table that `has_labels`."""
    _warn_of_reports(frame)
    if column := _list_column(frame, source):
        cells, names = _listed_labels(frame[column])
        frame = frame.drop(columns=column)
    else:
        cells, names = _marked_labels(frame, source, path)
    if not names and len(frame):
        raise MedreportError(f"{path} has no reports, and no study in it has a label.")
    frame = _with_projections(_with_chexpert_ids(frame, source), source)
    frame = frame.assign(report="", **{_LABELS: pd.Series(cells, frame.index, object)})
    reading = TableParser(
        path, frame, replace(source, sections="auto", columns=source.columns | {"labels": _LABELS})
    ).parse()
    reading.sections = "none"
    reading.label_names = names

    # Where normal studies have a label of their own, an empty row means that nobody labelled the study.
    names_normal_studies = bool(match_classes(names, ["No Finding"], _normal_names(source)))
    for study in reading.studies:
        labels = study.labels or []
        if names_normal_studies and _IS_LABELLED not in labels:
            study.skip_reason = study.skip_reason or "no labels"
        study.labels = [name for name in labels if not name.startswith((_IS_LABELLED, _UNCERTAIN))]
        if not column:
            study.extra[UNCERTAIN_LABELS] = "|".join(name[1:] for name in labels if name[0] == _UNCERTAIN)
        if _PROJECTION in study.extra:
            study.extra["view"] = study.extra.pop(_PROJECTION)
    return reading


def _list_column(frame: pd.DataFrame, source: Source) -> str | None:
    """Returns the column that lists each study's labels. Columns for findings say more, and so come first."""
    if "labels" in source.columns:
        return find_column(frame, [source.columns["labels"]])
    class_columns = _class_columns(frame, source)
    if len(class_columns) > len(match_classes(class_columns, ["No Finding"], {})):
        return None
    return find_column(frame, COLUMN_NAMES["labels"])


def _normal_names(source: Source) -> dict[str, str]:
    """Returns those of the user's classes that are No Finding."""
    return {name: cls for name, cls in source.classes.items() if match_classes([cls], ["No Finding"], {})}


def _class_columns(frame: pd.DataFrame, source: Source) -> list[str]:
    """Returns the columns that have the name of a known class, or a name that the user has given a class."""
    keys = set(map(name_key, [*KNOWN_NAMES, *source.classes]))
    return [column for column in frame if name_key(column) in keys]


def _listed_labels(column: pd.Series) -> tuple[list[list[str]], list[str]]:
    """Returns each row's labels from a column that lists them, and all the labels that occur."""
    cells = [list(filter(None, map(clean_text, cell_items(cell, _SEPARATORS)))) for cell in column]
    names = sorted({name for cell in cells for name in cell})
    return [[_IS_LABELLED, *cell] if cell else [] for cell in cells], names


def _marked_labels(frame: pd.DataFrame, source: Source, path: Path) -> tuple[list[list[str]], list[str]]:
    """Returns each row's labels from a column for each class, and the names of those columns.

    A blank counts as absent, as in CheXpert. A column of nothing but blanks is not labelled at all.
    """
    class_columns = _class_columns(frame, source)
    cells: list[list[str]] = [[] for _ in range(len(frame))]
    names = []
    for column in frame:
        texts = frame[column].map(
            lambda cell: clean_text(cell_string(cell)).lower().replace(",", ".").replace("−", "-")
        )
        marks = texts.map(_MARKS)
        if column in class_columns and marks.isna().any():
            raise MedreportError(
                f"{path}, row {marks.isna().idxmax()}: {column!r} must be 1, 0, -1 or empty."
            )
        # Any other column of such marks is kept as a label too, so that --classes can give it a class later.
        if marks.notna().all() and (texts != "").any():
            names.append(column)
            for cell, text, mark in zip(cells, texts, marks, strict=True):
                if text and column in class_columns:
                    cell.append(_IS_LABELLED)
                if mark:
                    cell.append(column if mark == 1 else _UNCERTAIN + column)
    return cells, names


def _with_projections(frame: pd.DataFrame, source: Source) -> pd.DataFrame:
    """Adds each frontal image's view as the table gives it, since `views` does not tell PA from AP."""
    names = [source.columns["view"]] if "view" in source.columns else ["ap_pa", *COLUMN_NAMES["view"]]
    if not (column := find_column(frame, names)):
        return frame
    views = (cell_items(cell, "[;|,]") for cell in frame[column])
    projections = [next((view for view in row if parse_view(view) != "lateral"), "") for row in views]
    return frame.assign(**{_PROJECTION: projections})


def _warn_of_reports(frame: pd.DataFrame) -> None:
    """Warns of a column that looks like reports, under a name that was not recognised."""
    for column in frame:
        if frame[column].map(lambda cell: len(cell_string(cell).split())).mean() >= _REPORT_WORDS:
            log.warning(
                "The studies are read as having labels and no reports. If %r holds reports, name it with "
                "`columns: {report: NAME}` in params.yaml, or with --column report=NAME.",
                column,
            )


def _with_chexpert_ids(frame: pd.DataFrame, source: Source) -> pd.DataFrame:
    """Adds the patient and the study to CheXpert's own table, which has them only in its images' paths."""
    column = find_column(frame, ["path"])
    if not column or source.columns.keys() & {"id", "patient"} or find_column(frame, COLUMN_NAMES["id"]):
        return frame
    ids = frame[column].map(cell_string).str.extract(_CHEXPERT_PATH, flags=re.IGNORECASE)
    if ids.isna().any(axis=None):
        return frame
    return frame.assign(patient_id=ids[0], study_id=ids[0] + "_" + ids[1])
