"""Turns the rows of a user's table into studies."""

import logging
import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from medreport.data.cells import parse_list
from medreport.data.headers import find_column
from medreport.data.image_files import IMAGE_SUFFIXES, without_suffix
from medreport.data.plain_text.unwrapper import Unwrapper
from medreport.data.readers.base import Reading, Study, join_sections, parse_view
from medreport.data.readers.patient_column import (
    find_patient_columns,
)
from medreport.data.readers.table_columns import (
    COLUMN_NAMES,
    PER_IMAGE_NAMES,
    TEXT_ROLES,
    cell_reports,
    cell_string,
    divide_columns,
    indication_reader,
)
from medreport.data.report_lines import join_lines
from medreport.data.sections import parse_sections
from medreport.data.source import Source
from medreport.data.splits import require_split
from medreport.data.studies import GIVEN_PATIENT, RESERVED_COLUMNS
from medreport.data.tables import BOOLEAN_WORDS, clean_id, clean_text
from medreport.errors import MedreportError

log = logging.getLogger(__name__)

_IS_NORMAL = (
    BOOLEAN_WORDS | dict.fromkeys(("t", "y", "normal"), True) | dict.fromkeys(("f", "n", "abnormal"), False)
)
# A comma can be part of a name, so it separates only after an image's extension.
_IMAGE_SEPARATORS = "|".join([r"[;|\r\n]", *(rf",(?<=(?i:\{suffix}),)" for suffix in IMAGE_SUFFIXES)])


class _Row(NamedTuple):
    """One row of a table, with its number in the file. A cell is a text or a list of texts."""

    number: int
    cells: dict[str, Any]


class TableParser:
    """Decides which of a table's columns plays which role, and turns its rows into studies."""

    def __init__(self, path: Path, frame: pd.DataFrame, source: Source) -> None:
        self.path = path
        self.frame = frame
        named, unnamed = divide_columns(frame, source)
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
                found for name in PER_IMAGE_NAMES if (found := find_column(unnamed, [name]))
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
        self.read_indication = indication_reader(frame, source)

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
        ids = self.frame[self.columns.get("id") or self.image_columns[0]].map(str)
        first_rows = self.frame.index.to_series().groupby(ids).transform("first")
        for column in filter(None, map(self.columns.get, (*TEXT_ROLES, "indication"))):
            cells = list(map(unwrapper.cell, self.frame[column], first_rows))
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
            named_after_images="id" not in self.columns,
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
            name: _first_filled(cell_string(row.cells[column]) for row in rows)
            for column, name in self.extra_columns.items()
        }
        study.reports = self._study_reports(rows)
        for row in rows:
            study.images += self._images(row)
            study.views += self._views(row)
        study.normal = self._normal(rows)
        if column := self.columns.get("labels"):
            labels = (label for row in rows for label in cell_items(row.cells[column], "[;|]") if label)
            study.labels = list(dict.fromkeys(labels))
        return study

    def _text(self, row: _Row, role: str) -> str:
        """Returns the row's cell for a role, or "" if no column plays that role."""
        return cell_string(row.cells[self.columns[role]]) if role in self.columns else ""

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
        cells = (cell_string(row.cells[column]) for column in self.patient_columns)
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
        views = cell_items(cell, "[;|,]") if count > 1 else [cell_string(cell)]
        return [parse_view(view) for view in views] if len(views) == count else [""] * count

    def _row_reports(self, row: _Row) -> list[str]:
        """Returns the chosen sections of each report in the row."""
        if self.sections != "report" and not self.parses_sections:
            findings = clean_text(self._text(row, "findings"))
            impression = clean_text(self._text(row, "impression"))
            return join_sections(self.sections, findings, impression)
        reports = cell_reports(row.cells[self.columns["report"]])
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


def _first_filled(texts: Iterable[str]) -> str:
    return next(filter(None, texts), "")


def cell_items(cell: Any, separators: str) -> list[str]:
    """Returns the items of a list, of a list that was saved as text, or of text between `separators`."""
    items = cell if isinstance(cell, list) else parse_list(cell)
    if items is None:
        items = re.split(separators, cell)
    return [cell_string(item) for item in items]


def _image_names(cell: Any) -> list[str]:
    return [name for name in cell_items(cell, _IMAGE_SEPARATORS) if name]
