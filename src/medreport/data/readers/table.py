"""Reads a user's own table of reports, which has a row for each study or for each image.

Each column that matters plays a role, such as "patient" or "report". The user names it in `Source.columns`,
or else it is found by one of the role's usual names.
"""

import logging
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from medreport.data.cells import parse_list
from medreport.data.headers import MissingColumnError, find_column
from medreport.data.image_files import IMAGE_SUFFIXES, without_suffix
from medreport.data.plain_text.unwrapper import Unwrapper
from medreport.data.readers.base import Reading, Study, join_sections, parse_view
from medreport.data.readers.patient_column import (
    NO_COLUMN,
    SLIDE_NAMES,
    USUAL_NAMES,
    find_patient_columns,
    refuse_doubtful_columns,
)
from medreport.data.report_lines import LINE_NAMES, join_lines
from medreport.data.sections import parse_indication, parse_sections
from medreport.data.sheets import SHEETS
from medreport.data.source import Role, Source
from medreport.data.splits import require_split, split_in_name
from medreport.data.studies import GIVEN_PATIENT, RESERVED_COLUMNS, is_studies_table
from medreport.data.tables import BOOLEAN_WORDS, clean_id, clean_text, read_table
from medreport.errors import MedreportError

log = logging.getLogger(__name__)

# These are the usual names of each role's column, the likeliest first.
_NAMES_TEXT = {
    "id": "study_id study study_uid study_instance_uid accession accession_number exam_id report_id id uid",
    "patient": " ".join(USUAL_NAMES + SLIDE_NAMES),
    "image": "image_path image_paths image_file image_name file_path filename path image images img img_path "
    "file dicom_path image_id dicom_id",
    "report": "report reports report_text text caption captions conversations conversation messages",
    "findings": "findings finding section_findings",
    "impression": "impression impressions conclusion section_impression",
    "view": "view views view_position projection",
    "split": "split set subset partition",
    "date": "study_date exam_date date",
    "normal": "normal is_normal",
    "labels": "labels label",
    "indication": "indication indications clinical_indication reason_for_exam clinical_history "
    "section_clinical_history history section_history",
    "prior": "prior_study_id previous_study_id",  # A column called just `prior` may hold anything.
    "time": "study_time exam_time",
    "order": "patient_report_date_order",
    "line": " ".join(LINE_NAMES),
}
COLUMN_NAMES = {role: names.split() for role, names in _NAMES_TEXT.items()}
TEXT_ROLES = ("report", "findings", "impression")
TABLE_SUFFIXES = (".csv", ".tsv", ".gz", ".xlsx", ".xlsm", ".xls", ".json", ".jsonl", ".ndjson", ".parquet")

# A table may have a column for each of a study's images, in place of one `image` column.
_PER_IMAGE_NAMES = [
    *(f"{view}{ending}" for view in ("frontal", "lateral") for ending in ("", "_image", "_path")),
    *(f"image_{number}" for number in range(10)),
]
_IS_NORMAL = (
    BOOLEAN_WORDS | dict.fromkeys(("t", "y", "normal"), True) | dict.fromkeys(("f", "n", "abnormal"), False)
)
# A comma can be part of a name, so it separates only after an image's extension.
_IMAGE_SEPARATORS = "|".join([r"[;|\r\n]", *(rf",(?<=(?i:\{suffix}),)" for suffix in IMAGE_SUFFIXES)])
_COLUMNS_ADVICE = (
    "Name your own columns with `columns: {image: NAME, report: NAME}` in params.yaml, "
    "or with --column image=NAME --column report=NAME."
)


class _Row(NamedTuple):
    """One row of a table, with its number in the file. A cell is a text or a list of texts."""

    number: int
    cells: dict[str, Any]


def locate(files: list[Path]) -> Path | None:
    """Returns the one table among `files`. Of several, it returns the one that holds reports."""
    tables = [path for path in files if path.suffix.lower() in TABLE_SUFFIXES and not _is_tool_output(path)]
    if len(tables) > 1:
        tables = [path for path in tables[:50] if _has_reports(path)] or tables
    if len(tables) > 1:
        raise MedreportError(f"{tables[0].parent} holds several tables. Give the path of the one to read.")
    return tables[0] if tables else None


def read(path: Path, source: Source, unpack_folder: Path) -> Reading:
    """Returns the studies in the table at `path`."""
    frame = _add_split_from_sheets(path, _load_table(path, source), source)
    return read_frame(path, frame, source)


def read_frame(path: Path, frame: pd.DataFrame, source: Source) -> Reading:
    """Returns the studies in a table that has already been read from `path`."""
    if missing := [names for names in _required_columns(source) if not find_column(frame, names)]:
        found = ", ".join(map(repr, frame.columns))
        raise MedreportError(f"{path} has no column named {missing[0][0]!r}, only {found}. {_COLUMNS_ADVICE}")
    parser = _TableParser(path, frame, source)
    parser.join_lines(is_required="line" in source.columns)
    unwrapper = parser.unwrap()
    reading = parser.parse()
    reading.unwrapper = unwrapper
    if "patient" not in source.columns:
        refuse_doubtful_columns(path, reading.kept, parser.columns.get("patient"))
    return reading


def read_images(path: Path, source: Source, context: Sequence[str] = ()) -> Reading:
    """Returns each study's id, images, views and `context` columns, from a table that needs no reports."""
    frame = _load_table(path, source, needs_reports=False)
    usual = [COLUMN_NAMES["id"], COLUMN_NAMES["image"], COLUMN_NAMES["view"]]
    exact = [[name] for name in (*source.columns.values(), *_PER_IMAGE_NAMES)]
    wanted = {find_column(frame, names) for names in usual + exact}
    if "indication" in context:
        read_indication = _indication_reader(frame, source)
        frame = frame.assign(indication=[read_indication(cells) for cells in frame.to_dict("records")])
    frame = frame.assign(
        **{name: frame[column] for name in context if (column := find_column(frame, [name]))}
    )
    frame = frame[[column for column in frame if column in wanted or column in context]].assign(report="")
    columns: dict[Role, str] = {role: name for role, name in source.columns.items() if role != "indication"}
    return _TableParser(path, frame, replace(source, columns=columns)).parse()


def stack_tables(tables: Sequence[tuple[pd.DataFrame, str]]) -> pd.DataFrame:
    """Joins tables, each given with the split that its file's name states, and numbers the rows afresh."""
    parts = [
        frame.assign(split=split) if split and not find_column(frame, ["split"]) else frame
        for frame, split in tables
    ]
    stacked = pd.concat(parts).astype(object).fillna("")
    return stacked.set_axis(range(1, len(stacked) + 1))


def first_indication(*texts: str) -> str:
    """Returns the first of `texts` that is more than punctuation or "None", on one line."""
    for text in texts:
        line = unicodedata.normalize("NFC", " ".join(clean_text(text).replace("\0", "").split()))
        if not re.fullmatch(r"(?i)[\W_]*(none[\W_]*)?", line):
            return line
    return ""


class _TableParser:
    """Decides which of a table's columns plays which role, and turns its rows into studies."""

    def __init__(self, path: Path, frame: pd.DataFrame, source: Source) -> None:
        self.path = path
        self.frame = frame
        named, unnamed = _divide_columns(frame, source)
        guessed = {role: find_column(unnamed, names) for role, names in COLUMN_NAMES.items()}

        self.patient_columns: list[str] = []
        if "patient" not in source.columns:
            self.patient_columns = find_patient_columns(frame[unnamed.columns])
        elif column := named.get("patient"):  # There is none if the user has said `patient: none`.
            self.patient_columns = [column]
        patient = next(iter(self.patient_columns), None)
        # A column with an unusual name is only a guess, so a blank cell in it must not cost the study.
        self.needs_patient = bool(patient) and ("patient" in named or patient == guessed["patient"])

        roles = guessed | {"patient": patient} | named
        self.columns = {role: column for role, column in roles.items() if column}
        if "image" in self.columns:
            self.image_columns = [self.columns["image"]]
        else:
            self.image_columns = [
                found for name in _PER_IMAGE_NAMES if (found := find_column(unnamed, [name]))
            ]

        self.sections = self._choose_sections(source, named)
        text_roles = ["findings", "impression"] if self.sections == "both" else [self.sections]
        # A section that has no column of its own is cut out of the whole report.
        self.parses_sections = any(role not in self.columns for role in text_roles)
        if self.parses_sections and "report" not in self.columns:
            raise MedreportError(
                f"{path} lacks a column for `sections: {self.sections}`. Name it in `columns`."
            )
        self.extra_columns = self._find_extra_columns(named, text_roles)
        self.read_indication = _indication_reader(frame, source)

    def join_lines(self, *, is_required: bool) -> None:
        """Joins each report that has a row for every line, if a column numbers them."""
        if not (column := self.columns.get("line")):
            return
        id_column = self.columns.get("id") or self.image_columns[0]
        texts = [self.columns[role] for role in TEXT_ROLES if role in self.columns]
        if (joined := join_lines(self.frame, id_column, column, texts, self.path)) is not None:
            self.frame = joined
            del self.extra_columns[column]
        elif is_required:
            raise MedreportError(f"{self.path}: {column!r} does not number the lines of any study's report.")

    def unwrap(self) -> Unwrapper:
        """Makes the reports and the indications plain text, and returns what that removed."""
        unwrapper = Unwrapper()
        studies = list(map(str, self.frame[self.columns.get("id") or self.image_columns[0]]))
        for column in filter(None, map(self.columns.get, (*TEXT_ROLES, "indication"))):
            cells = list(map(unwrapper.cell, self.frame[column], studies))
            self.frame = self.frame.assign(**{column: pd.Series(cells, self.frame.index, object)})
        return unwrapper

    def parse(self) -> Reading:
        """Returns the table's studies. Rows that share a study id become one study."""
        rows_of: dict[str, list[_Row]] = defaultdict(list)
        for number, cells in zip(self.frame.index.tolist(), self.frame.to_numpy().tolist(), strict=True):
            row = _Row(number, dict(zip(self.frame.columns, cells, strict=True)))
            rows_of[self._study_id(row) or f"\0{number}"].append(row)  # Rows without an id stay apart.
        return Reading(
            studies=[self._make_study(rows) for rows in rows_of.values()],
            image_roots=[self.path.parent],
            sections=self.sections,
            states_priors="prior" in self.columns,
            names_patients="patient" in self.columns,
        )

    def _choose_sections(self, source: Source, named: dict[str, str | None]) -> str:
        """Returns the text to take: "findings", "impression", "both", or "report" for that whole column."""
        if source.sections != "auto":
            return source.sections
        names_a_section = "findings" in named or "impression" in named
        if "report" in self.columns and ("report" in named or not names_a_section):
            return "report"
        return "findings" if "findings" in self.columns else "impression"

    def _find_extra_columns(self, named: dict[str, str | None], text_roles: list[str]) -> dict[str, str]:
        """Returns the columns to copy into the studies table, each with the name that it gets there."""
        roles = ["id", "patient", "view", "split", "normal", "labels", "report", *text_roles]
        used = {self.columns.get(role) for role in roles} | set(self.image_columns)
        context_roles = [role for role in ("indication", "prior") if role in named]
        used |= {role for role in context_roles if named[role] == role}
        taken = (*RESERVED_COLUMNS, GIVEN_PATIENT, *context_roles)
        return {name: f"source_{name}" if name in taken else name for name in self.frame if name not in used}

    def _make_study(self, rows: list[_Row]) -> Study:
        """Returns the study that these rows, which share one id, describe."""
        study_id = self._study_id(rows[0])
        patient = self._common_value("patient", [(row.number, self._patient(row)) for row in rows])
        study = Study(study_id, patient if self.patient_columns else study_id, rows[0].number)
        if not study_id and "id" not in self.columns:
            study.skip_reason = "no image"
        elif study_id and not patient and self.needs_patient:
            study.skip_reason = "no patient"
        splits = [
            (row.number, require_split(self._text(row, "split"), self.path, row.number)) for row in rows
        ]
        study.split = self._common_value("split", splits)
        study.date = self._first_text(rows, "date")
        study.time = self._first_text(rows, "time")
        if re.fullmatch(r"-?\d+(\.\d+)?([eE]\+?\d+)?", order := self._first_text(rows, "order")):
            study.order = float(order)
        study.prior = self._prior(rows)
        study.indication = _first_filled(self.read_indication(row.cells) for row in rows)
        study.extra = {
            name: _first_filled(_cell_text(row.cells[column]) for row in rows)
            for column, name in self.extra_columns.items()
        }
        study.reports = self._study_reports(rows)
        for row in rows:
            study.images += self._images(row)
            study.views += self._views(row)
        study.normal = self._normal(rows)
        if column := self.columns.get("labels"):
            labels = (label for row in rows for label in _cell_items(row.cells[column], "[;|]") if label)
            study.labels = list(dict.fromkeys(labels))
        return study

    def _text(self, row: _Row, role: str) -> str:
        """Returns the row's cell for a role, or "" if no column plays that role."""
        return _cell_text(row.cells[self.columns[role]]) if role in self.columns else ""

    def _first_text(self, rows: list[_Row], role: str) -> str:
        """Returns the first filled cell that the rows have for a role."""
        return _first_filled(self._text(row, role) for row in rows) if role in self.columns else ""

    def _common_value(self, what: str, values: list[tuple[int, str]]) -> str:
        """Returns the one value among (row number, value) pairs, blanks aside. Raises if there are two."""
        first_row_of = {value: number for number, value in reversed(values) if value}
        if len(first_row_of) > 1:
            first, second = sorted(first_row_of.values())[:2]
            raise MedreportError(
                f"{self.path}, rows {first} and {second}: they share a study id but differ in {what}. "
                "Correct them, or name the column that tells studies apart with `columns: {id: NAME}`."
            )
        return next(iter(first_row_of), "")

    def _study_id(self, row: _Row) -> str:
        """Returns the row's id or, in a table without ids, its first image's name without the suffix."""
        if "id" in self.columns:
            return clean_id(self._text(row, "id"), self.path, row.number)
        return next((without_suffix(name.replace("\\", "/")) for name in self._images(row)), "")

    def _patient(self, row: _Row) -> str:
        """Returns the id in the first of the patient's columns that this row fills."""
        cells = (_cell_text(row.cells[column]) for column in self.patient_columns)
        return _first_filled(clean_id(cell, self.path, row.number) for cell in cells)

    def _prior(self, rows: list[_Row]) -> str:
        """Returns the id that the rows give for the previous study. A rounded id gives only a warning."""
        try:
            return _first_filled(clean_id(self._text(row, "prior"), self.path, row.number) for row in rows)
        except MedreportError:
            log.warning(
                "%s: a spreadsheet has rounded the ids of some priors, which are left empty.", self.path
            )
            return ""

    def _normal(self, rows: list[_Row]) -> bool | None:
        """Returns whether the rows call the study normal, or None if they do not say."""
        text = self._first_text(rows, "normal").lower()
        if text and text not in _IS_NORMAL:
            raise MedreportError(
                f"{self.path}, row {rows[0].number}: `normal` must be true, false, 1, 0 or empty."
            )
        return _IS_NORMAL.get(text)

    def _images(self, row: _Row) -> list[str]:
        """Returns the names of the row's images, from all its image columns."""
        return [name for column in self.image_columns for name in _image_names(row.cells[column])]

    def _views(self, row: _Row) -> list[str]:
        """Returns the view of each of the row's images, from the `view` column or the columns' names."""
        if "view" not in self.columns:
            return [
                parse_view(column) for column in self.image_columns for _ in _image_names(row.cells[column])
            ]
        count = len(self._images(row))
        cell = row.cells[self.columns["view"]]
        views = _cell_items(cell, "[;|,]") if count > 1 else [_cell_text(cell)]
        return [parse_view(view) for view in views] if len(views) == count else [""] * count

    def _row_reports(self, row: _Row) -> list[str]:
        """Returns the chosen sections of each report in the row."""
        if self.sections != "report" and not self.parses_sections:
            findings = clean_text(self._text(row, "findings"))
            impression = clean_text(self._text(row, "impression"))
            return join_sections(self.sections, findings, impression)
        reports = _cell_texts(row.cells[self.columns["report"]])
        if self.parses_sections:
            return [
                text for report in reports for text in join_sections(self.sections, *parse_sections(report))
            ]
        return [report for report in reports if report]

    def _study_reports(self, rows: list[_Row]) -> list[str]:
        """Returns a study's different reports. Raises unless they all describe the same images."""
        if len(rows) == 1:
            return self._row_reports(rows[0])
        first_seen: dict[str, tuple[int, str]] = {}
        images_of: dict[str, set[str]] = defaultdict(set)
        for row in rows:
            for report in self._row_reports(row):
                key = " ".join(report.split())  # Reports that differ only in their spacing are one.
                first_seen.setdefault(key, (row.number, report))
                images_of[key].update(self._images(row))
        image_sets = [(number, "\0".join(sorted(images_of[key]))) for key, (number, _) in first_seen.items()]
        self._common_value("report and image", image_sets)
        return [report for _, report in first_seen.values()]


def _load_table(path: Path, source: Source, *, needs_reports: bool = True) -> pd.DataFrame:
    """Reads the file as a data frame. If a required column is missing, the error says how to name it."""
    try:
        required = _required_columns(source, needs_reports=needs_reports)
        frame = read_table(
            path, expect=required, optional=list(COLUMN_NAMES.values()), encoding=source.encoding
        )
        if "image" not in source.columns and _took_view_for_header(frame):
            raise MissingColumnError(f"{path} names views, but has no column named 'image' or the like.")
        return frame
    except MissingColumnError as error:
        advice = _COLUMNS_ADVICE if needs_reports else "Name your own column with --column image=NAME."
        raise MedreportError(f"{error} {advice}") from None


def _required_columns(source: Source, *, needs_reports: bool = True) -> list[list[str]]:
    """Returns the accepted names of each column that the table must have."""
    required = [[name] for name in _named_columns(source).values()]
    if "image" not in source.columns:
        required.append([*COLUMN_NAMES["image"], *_PER_IMAGE_NAMES])
    if needs_reports and source.columns.keys().isdisjoint(TEXT_ROLES):
        required.append(COLUMN_NAMES["report"] + COLUMN_NAMES["findings"] + COLUMN_NAMES["impression"])
    return required


def _named_columns(source: Source) -> dict[str, str]:
    """Returns the column that the user has named for each role."""
    return {role: name for role, name in source.columns.items() if (role, name) != ("patient", NO_COLUMN)}


def _divide_columns(frame: pd.DataFrame, source: Source) -> tuple[dict[str, str | None], pd.DataFrame]:
    """Returns the frame's column for each role that the user has named, and an empty frame of the others."""
    named = {role: find_column(frame, [name]) for role, name in _named_columns(source).items()}
    return named, frame.head(0).drop(columns=list(named.values()))


def _indication_reader(frame: pd.DataFrame, source: Source) -> Callable[[dict[str, Any]], str]:
    """Returns a function that takes a row's indication from a column for it, or else from its report."""
    named, unnamed = _divide_columns(frame, source)
    if "indication" in named:
        candidates = [named["indication"]]
    elif "indication" in unnamed:  # A column of exactly this name is copied as it stands.
        return lambda cells: _cell_text(cells["indication"])
    else:
        candidates = [find_column(unnamed, [name]) for name in COLUMN_NAMES["indication"]]
    if columns := list(filter(None, candidates)):
        return lambda cells: first_indication(*(_cell_text(cells[column]) for column in columns))
    report = named.get("report") or find_column(unnamed, COLUMN_NAMES["report"])
    return lambda cells: (
        first_indication(*map(parse_indication, _cell_texts(cells[report]))) if report else ""
    )


def _is_tool_output(path: Path) -> bool:
    """Returns whether ingest or the Hugging Face hub wrote this file, so that it is no table of reports."""
    return path.name.endswith((".skipped.csv", ".problems.csv", "dataset_infos.json")) or is_studies_table(
        path
    )


def _has_reports(path: Path) -> bool:
    try:
        _load_table(path, Source())
    except MedreportError:
        return False
    return True


def _add_split_from_sheets(path: Path, frame: pd.DataFrame, source: Source) -> pd.DataFrame:
    """Adds a split column if the table has none, and was read from sheets called train, test and the like."""
    sheets = frame.attrs.pop(SHEETS, [])
    named = [repr(title) for title, _ in sheets if split_in_name(title)]
    others = [repr(title) for title, _ in sheets if not split_in_name(title)]
    if not named or "split" in source.columns or find_column(frame, COLUMN_NAMES["split"]):
        return frame
    if not others:
        return frame.assign(split=[split_in_name(title) for title, rows in sheets for _ in range(rows)])
    if source.split_file or source.split_by != "auto":
        return frame
    raise MedreportError(
        f"{path}: some sheets name a split ({', '.join(named)}) and others do not ({', '.join(others)}). "
        "Hide those others, or put train, val or test in their names. `split_by: patient` makes a new split "
        "of all the sheets."
    )


def _took_view_for_header(frame: pd.DataFrame) -> bool:
    """Returns whether a row of data passed for the header, since `lateral` can name a column too."""
    column = find_column(frame, [*COLUMN_NAMES["image"], "frontal", "lateral"])
    if not column or not parse_view(column):
        return False
    cells = [_cell_text(cell) for cell in frame[column]]
    return not cells or any(cell.isalpha() and parse_view(cell) for cell in cells)


def _first_filled(texts: Iterable[str]) -> str:
    return next(filter(None, texts), "")


def _cell_text(cell: Any) -> str:
    """Returns a cell's trimmed text. The items of a list are joined by semicolons."""
    return ";".join(map(_cell_text, cell)) if isinstance(cell, list) else cell.strip()


def _cell_texts(cell: Any) -> list[str]:
    """Returns a cell's text, or each text of a list, with placeholders such as #N/A made empty."""
    return [clean_text(_cell_text(text)) for text in (cell if isinstance(cell, list) else [cell])]


def _cell_items(cell: Any, separators: str) -> list[str]:
    """Returns the items of a list, of a list that was saved as text, or of text between `separators`."""
    items = cell if isinstance(cell, list) else parse_list(cell)
    if items is None:
        items = re.split(separators, cell)
    return [_cell_text(item) for item in items]


def _image_names(cell: Any) -> list[str]:
    return [name for name in _cell_items(cell, _IMAGE_SEPARATORS) if name]
