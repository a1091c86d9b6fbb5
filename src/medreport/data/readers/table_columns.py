"""Says which column of a user's table plays which role, such as "patient" or "report".

The user names it in `Source.columns`, or else it is found by one of the role's usual names.
"""

import re
import unicodedata
from collections.abc import Callable
from typing import Any

import pandas as pd

from medreport.data.headers import find_column
from medreport.data.readers.patient_column import (
    NO_COLUMN,
    SLIDE_NAMES,
    USUAL_NAMES,
)
from medreport.data.report_lines import LINE_NAMES
from medreport.data.sections import parse_indication
from medreport.data.source import Source
from medreport.data.tables import clean_text

# These are the usual names of each role's column, the likeliest first.
_NAMES_TEXT = {
    "id": "study_id study study_uid study_instance_uid accession accession_number exam_id report_id id uid",
    "patient": " ".join(USUAL_NAMES + SLIDE_NAMES),
    "image": "image_path image_paths image_file image_name file_path filename path image images img img_path "
    "file dicom_path image_id dicom_id image_index",
    "report": "report reports report_text text caption captions conversations conversation messages",
    "findings": "findings finding section_findings",
    "impression": "impression impressions conclusion section_impression",
    "view": "view views view_position projection frontal_lateral",
    "split": "split set subset partition",
    "date": "study_date exam_date date",
    "normal": "normal is_normal",
    "labels": "labels label finding_labels",
    "indication": "indication indications clinical_indication reason_for_exam clinical_history "
    "section_clinical_history history section_history",
    "prior": "prior_study_id previous_study_id",  # A column called just `prior` may hold anything.
    "time": "study_time exam_time",
    "order": "patient_report_date_order",
    "line": " ".join(LINE_NAMES),
}
COLUMN_NAMES = {role: names.split() for role, names in _NAMES_TEXT.items()}
TEXT_ROLES = ("report", "findings", "impression")
# A table may have a column for each of a study's images, in place of one `image` column.
PER_IMAGE_NAMES = [
    *(f"{view}{ending}" for view in ("frontal", "lateral") for ending in ("", "_image", "_path")),
    *(f"image_{number}" for number in range(10)),
]


def named_columns(source: Source) -> dict[str, str]:
    """Returns the column that the user has named for each role."""
    return {role: name for role, name in source.columns.items() if (role, name) != ("patient", NO_COLUMN)}


def divide_columns(frame: pd.DataFrame, source: Source) -> tuple[dict[str, str | None], pd.DataFrame]:
    """Returns the frame's column for each role that the user has named, and an empty frame of the others."""
    named = {role: find_column(frame, [name]) for role, name in named_columns(source).items()}
    return named, frame.head(0).drop(columns=list(named.values()))


def indication_reader(frame: pd.DataFrame, source: Source) -> Callable[[dict[str, Any]], str]:
    """Returns a function that takes a row's indication from a column for it, or else from its report."""
    named, unnamed = divide_columns(frame, source)
    if "indication" in named:
        candidates = [named["indication"]]
    elif "indication" in unnamed:  # A column of exactly this name is copied as it stands.
        return lambda cells: cell_string(cells["indication"])
    else:
        candidates = [find_column(unnamed, [name]) for name in COLUMN_NAMES["indication"]]
    if columns := list(filter(None, candidates)):
        return lambda cells: first_indication(*(cell_string(cells[column]) for column in columns))
    report = named.get("report") or find_column(unnamed, COLUMN_NAMES["report"])
    return lambda cells: (
        first_indication(*map(parse_indication, cell_reports(cells[report]))) if report else ""
    )


def first_indication(*texts: str) -> str:
    """Returns the first of `texts` that is more than punctuation or "None", on one line."""
    for text in texts:
        line = unicodedata.normalize("NFC", " ".join(clean_text(text).replace("\0", "").split()))
        if not re.fullmatch(r"(?i)[\W_]*(none[\W_]*)?", line):
            return line
    return ""


def cell_string(cell: Any) -> str:
    """Returns a cell's trimmed text. The items of a list are joined by semicolons."""
    return ";".join(map(cell_string, cell)) if isinstance(cell, list) else cell.strip()


def cell_reports(cell: Any) -> list[str]:
    """Returns a cell's text, or each text of a list, with placeholders such as #N/A made empty."""
    return [clean_text(cell_string(text)) for text in (cell if isinstance(cell, list) else [cell])]
