"""Reads anyone's predictions into one row per study. Messages name rows, and never quote ids or text."""

import logging
import operator
import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import compress
from pathlib import Path
from typing import Any

import pandas as pd

from medreport.data.cells import parse_list
from medreport.data.headers import find_column
from medreport.data.patients import canonical_patient
from medreport.data.plain_text.unwrapper import Unwrapper
from medreport.data.readers import r2gen
from medreport.data.readers.patient_column import find_patient_column
from medreport.data.tables import BOOLEAN_WORDS, TableSource, clean_text, read_table
from medreport.errors import MedreportError
from medreport.files import digest
from medreport.metrics import likelihood
from medreport.metrics.evaluation.text_tables import (
    ID_NAMES,
    Role,
    TextTable,
    align_rows,
    check_length,
    use_shared_ids,
)
from medreport.metrics.protocols import strict_words
from medreport.settings import unknown

log = logging.getLogger(__name__)

MAX_WORDS = 2000  # This is for one report. METEOR's time grows with the product of two reports' lengths.

_MIN_TOKEN_LIST_LENGTH = 5  # A list of so many single words is one report in tokens, not several reports.
_MAX_LISTED_ROWS = 5
_ROLE_NAMES = ("id", "reference", "prediction")

_REFERENCE_NAMES = ("reference", "references", "ground_truth", "target")
_PREDICTION_NAMES = ("prediction", "predictions", "hypothesis", "generated")
_REPORT_NAMES = ("reports", "report")
_RARER_REFERENCE_NAMES = (
    "ref", "refs", "gt", "gts", "gt_report", "ground_truths", "ground_truth_report", "reference_report",
    "true_report", "gt_answer", "gpt4_answer",
)  # fmt: skip
_RARER_PREDICTION_NAMES = (
    "model_prediction", "pred", "preds", "hyp", "hyps", "hypotheses", "candidate", "predicted",
    "predicted_report", "pred_report", "generated_report", "generated_text",
)  # fmt: skip
_EITHER_SIDE_NAMES = (
    *_REPORT_NAMES, "report_text", "text", "caption", "answer", "findings", "impression", "conversations",
    "messages",
)  # fmt: skip
_REXRANK_SECTIONS = ("section_findings", "section_impression")

# A name that could mean either side counts only in a file that holds just one side.
_PREDICTION = Role("prediction", _PREDICTION_NAMES, [_RARER_PREDICTION_NAMES])
_REFERENCE = Role("reference", _REFERENCE_NAMES, [_RARER_REFERENCE_NAMES, ["section_findings"]])
_PREDICTION_ONLY = Role("prediction", _PREDICTION_NAMES, [*_PREDICTION.fallbacks, _EITHER_SIDE_NAMES])
_REFERENCE_ONLY = Role(
    "reference", _REFERENCE_NAMES + _REPORT_NAMES, [*_REFERENCE.fallbacks, _EITHER_SIDE_NAMES]
)


def find_both_sides(table: pd.DataFrame) -> tuple[str, str] | None:
    """Returns the columns of a table's references and of its predictions, if it has both."""
    reference = find_column(table, _REFERENCE_ONLY.column_names)
    prediction = find_column(table, _PREDICTION.column_names)
    return (reference, prediction) if reference and prediction else None


def read_predictions(source: TableSource, **options: Any) -> pd.DataFrame:
    """Returns the studies of one table of predictions. The options are those of `read_paired_predictions`."""
    return read_paired_predictions([source], **options)[0]


def read_paired_predictions(
    sources: Sequence[TableSource],
    *,
    references: TableSource | None = None,
    by: Sequence[str] = (),
    columns: Mapping[str, str] | None = None,
    header: bool = True,
    encoding: str | None = None,
    plain: bool = True,
) -> list[pd.DataFrame]:
    """Returns a DataFrame for each of several tables of predictions, which must hold the same studies.

    Each has a row per study, sorted by id: `id`, `file row`, `reference` (a list) and `prediction`. It also
    has `patient`, `normal`, `cut_off`, `teacher_forced` and the columns `by`, where a table has them.

    With `references`, the references are read from that table and joined by id, or by row if neither has ids.
    `columns` gives a table's own name for `id`, `reference` or `prediction`.
    `header=False` says that the first row of each file is data. With `plain`, the texts lose any wrapping,
    and each frame's `attrs["unwrapped"]` names the kinds that were removed from any table.
    """
    columns = columns or {}
    tables = _read_tables(sources, references, columns, header=header, encoding=encoding)
    studies = [_StudyRows(texts, plain=plain) for texts in tables]
    frames = [_join(rows, studies[-1] if references else rows, by) for rows in studies[: len(sources)]]

    first_rows = [dict(zip(frame["id"], frame["file row"], strict=True)) for frame in frames]
    check_same_ids(first_rows[0], first_rows[-1], sources[0], sources[-1])
    if "prediction" not in columns:
        for texts, frame in zip(tables, frames, strict=False):
            _check_not_references(texts, frame)
    if not tables[0].id_column:
        # A position identifies no study, so the signature tells such studies apart by their references.
        studies_by_position = frames[0][["id", "reference"]].to_numpy()
        ids = [f"{position}:{digest(reports)[:12]}" for position, reports in studies_by_position]
        frames = [frame.assign(id=ids) for frame in frames]
    for rows in studies:
        rows.log_wrapping()
    unwrapped = {kind for rows in studies for each in rows.unwrappers.values() for kind in each.kinds}
    for frame in frames:
        frame.attrs["unwrapped"] = sorted(unwrapped) if plain else []
    return frames


def read_training_reports(
    source: TableSource, encoding: str | None = None, *, plain: bool = True
) -> list[str]:
    """Returns the reports of a table or of R2Gen's annotation. If it has splits, only `train` counts."""
    if isinstance(source, Path) and r2gen.is_annotation(source):
        entries = r2gen.entries(source, encoding)
        cells = [entry.get("report") or "" for split, _, entry in entries if split == "train"]
    else:
        names = _REPORT_NAMES + _REFERENCE_NAMES
        table = read_table(source, expect=[names], encoding=encoding)
        if split_column := find_column(table, ["split"]):
            table = table[
                [str(cell).strip().lower() in ("train", "training") for cell in table[split_column]]
            ]
        cells = list(table[find_column(table, names)]) if len(table) else []
    reports = [report for cell in cells for report in _texts_in(cell)]
    if plain:
        reports = Unwrapper().cell(reports, source)
    if not reports:
        raise MedreportError(f"{source} holds no training reports.")
    return reports


def check_same_ids(
    rows_a: Mapping[str, int], rows_b: Mapping[str, int], a: TableSource, b: TableSource
) -> None:
    """Refuses the tables `a` and `b` if their ids differ. `rows_a` and `rows_b` give the row of each id."""
    problems = []
    for rows, other_rows, source, other_source in ((rows_a, rows_b, a, b), (rows_b, rows_a, b, a)):
        if unmatched := [row for study_id, row in rows.items() if study_id not in other_rows]:
            problems.append(
                f"{len(unmatched)} in {source} ({_name_rows(unmatched)}) missing from {other_source}"
            )
    if problems:
        raise MedreportError(
            f"The files' ids differ: {'; '.join(problems)}. Both must hold the same studies."
        )


class _StudyRows:
    """A table's rows, grouped by study. Its methods return an item for each study, sorted by id."""

    def __init__(self, texts: TextTable, *, plain: bool) -> None:
        self.unwrappers = {name: Unwrapper() for name in (*texts.columns, "teacher_forced")}
        self._is_plain = plain
        self.source = texts.source
        self.table = texts.table
        self._role_columns = texts.columns
        if self.table.empty:
            raise MedreportError(f"{self.source} has a header but no studies.")
        rows: dict[str, list[int]] = {}
        for row, study_id in texts.ids().items():
            rows.setdefault(study_id, []).append(row)
        if "" in rows:
            raise MedreportError(
                f"{self.source}, {_name_rows(rows[''])}: the id is empty. Give every row its study's id."
            )
        self._rows = dict(sorted(rows.items()))
        self.first_rows = {study_id: numbers[0] for study_id, numbers in self._rows.items()}

    def log_wrapping(self) -> None:
        """Says what was removed from the texts that have been read, or warns that it was left in them."""
        for role in self._role_columns:
            if not (removed := self.unwrappers[role].describe()):
                continue
            if self._is_plain:
                log.info("%s: of the %ss, removed %s.", self.source, role, removed)
            else:
                message = "%s: the raw protocol scores the %ss as they are. The others would remove %s."
                log.warning(message, self.source, role, removed)

    def has_column(self, name: str) -> bool:
        return find_column(self.table, [name]) is not None

    def rows_where(self, conditions: Iterable[object]) -> list[int]:
        """Returns the first row of each study whose condition holds."""
        return list(compress(self.first_rows.values(), conditions))

    def references(self) -> list[list[str]]:
        """Returns each study's references. Only a study that lacks a section of ReXrank's may have none."""
        cells = self._cells("reference")
        texts = {row: self._checked_texts(cell, row, "reference") for row, cell in cells.items()}
        # Text without a letter or digit, such as "-", is how a missing reference is often marked.
        references = [
            [text for row in rows for text in texts[row] if any(map(str.isalnum, text))]
            for rows in self._rows.values()
        ]
        if empty_rows := self.rows_where(not reports for reports in references):
            if not any(references) or self._role_columns["reference"] not in _REXRANK_SECTIONS:
                raise MedreportError(
                    f"{self.source}, {_name_rows(empty_rows)}: the reference is empty, so there is nothing "
                    "to score against. Fill it in or remove the study."
                )
            log.warning(
                "%s: %d of %d studies lack that section and are left out (%s).",
                self.source,
                len(empty_rows),
                len(references),
                _name_rows(empty_rows),
            )
        repeats = [
            rows[1] for rows in self._rows.values() if len(rows) > 1 and texts[rows[0]] == texts[rows[1]]
        ]
        if repeats:
            log.warning(
                "%s, %s: an earlier row is repeated. The study counts once.", self.source, _name_rows(repeats)
            )
        return references

    def texts(self, name: str) -> list[str]:
        """Returns each study's one value in the column or role `name`. Its rows must agree on it."""
        cells = self._cells(name)
        values = []
        for rows in self._rows.values():
            distinct = {text for row in rows for text in self._checked_texts(cells[row], row, name) or [""]}
            if len(distinct) > 1:
                raise MedreportError(
                    f"{self.source}, {_name_rows(rows)}: one id has more than one {name}. A duplicate id may "
                    f"only add a reference: repeat the same {name}, or give each study its own id."
                )
            values.append(distinct.pop())
        return values

    def numbers(self, name: str) -> list[float]:
        """Returns each study's number in the column `name`."""
        values = pd.to_numeric(pd.Series(self.texts(name)), errors="coerce")
        if bad_rows := self.rows_where(values.isna()):
            raise MedreportError(f"{self.source}, {_name_rows(bad_rows)}: `{name}` must be a number.")
        return values.tolist()

    def booleans(self, name: str) -> list[bool | None]:
        """Returns each study's truth value in the column `name`, or None where it is empty."""
        words = [text.lower() for text in self.texts(name)]
        if bad_rows := self.rows_where(word and word not in BOOLEAN_WORDS for word in words):
            raise MedreportError(
                f"{self.source}, {_name_rows(bad_rows)}: `{name}` must be true, false, 1, 0 or empty."
            )
        return [BOOLEAN_WORDS.get(word) for word in words]

    def _cells(self, name: str) -> dict[int, Any]:
        """Returns the cells of the column or role `name`, by row number."""
        return self.table[self._role_columns.get(name) or find_column(self.table, [name])].to_dict()

    def _checked_texts(self, cell: Any, row: int, name: str) -> list[str]:
        """Returns the texts in a cell, and refuses an oversized report or one that is a list of tokens."""
        texts = _texts_in(cell)
        for text in texts:
            check_length(text, self.source, row)
        if name in self.unwrappers:
            plain_texts = self.unwrappers[name].cell(texts, row)
            texts = list(filter(None, plain_texts)) if self._is_plain else texts
        if len(texts) >= _MIN_TOKEN_LIST_LENGTH and all(re.fullmatch("[!-~]+", text) for text in texts):
            raise MedreportError(
                f"{self.source}, row {row}: a report is a list of words, and each would count as a whole "
                "report. Join them with spaces."
            )
        if any(map(_has_too_many_words, texts)):
            raise MedreportError(
                f"{self.source}, row {row}: a report has more than {MAX_WORDS} words, the limit. "
                "Check for a stray quote that joins several rows."
            )
        return texts


def _read_tables(
    sources: Sequence[TableSource],
    references: TableSource | None,
    user_columns: Mapping[str, str],
    *,
    header: bool,
    encoding: str | None,
) -> list[TextTable]:
    """Returns the tables of predictions and then any table of references, ready to be joined."""
    for role_name in user_columns:
        if role_name not in _ROLE_NAMES:
            raise unknown("role in --column:", role_name, _ROLE_NAMES)
    id_names = [user_columns["id"], *ID_NAMES] if "id" in user_columns else ID_NAMES

    def read(source: TableSource, *roles: Role) -> TextTable:
        user_roles = [role.preferring(user_columns.get(role.name)) for role in roles]
        return TextTable(source, user_roles, id_names, header=header, encoding=encoding)

    if references:
        tables = [*(read(source, _PREDICTION_ONLY) for source in sources), read(references, _REFERENCE_ONLY)]
    else:
        tables = [read(source, _PREDICTION, _REFERENCE) for source in sources]

    for role_name, column in user_columns.items():
        candidates = [texts for texts in tables if role_name == "id" or role_name in texts.columns]
        if not any(find_column(texts.table, [column]) for texts in candidates):
            first = candidates[0]
            raise MedreportError(f"{first.source} has no column named {column!r}. {first.describe_columns()}")
    if "id" not in user_columns and not any(map(_has_captions, tables)):
        use_shared_ids(tables)
    for texts in tables:
        _apply_known_layouts(texts, user_columns)
        texts.join_lines()
        for role_name, column in texts.columns.items():
            if not texts.is_headerless and column != find_column(texts.table, [role_name]):
                log.info("%s: the %ss are in the column %r.", texts.source, role_name, column)
    align_rows(tables)
    return tables


def _has_captions(texts: TextTable) -> bool:
    """Says whether the texts are in a column named as COCO names it."""
    return "caption" in texts.columns.values()


def _apply_known_layouts(texts: TextTable, user_columns: Mapping[str, str]) -> None:
    """Corrects the columns of COCO's and ReXrank's files, in which a usual name is not the right one."""
    table = texts.table
    if "id" not in user_columns and "image_id" in table and _has_captions(texts):
        texts.id_column = "image_id"  # COCO's `id` is an annotation's.
    is_rexrank = "section_findings" in table and ("key_image_path" in table or "model_prediction" in table)
    if "reference" not in user_columns and is_rexrank and texts.columns.get("reference") in _REPORT_NAMES:
        texts.columns["reference"] = "section_findings"  # ReXrank's `report` has the impression too.


def _join(predictions: _StudyRows, references: _StudyRows, by: Sequence[str]) -> pd.DataFrame:
    """Returns a row for each study that has a reference. Both arguments may be the same table."""
    check_same_ids(predictions.first_rows, references.first_rows, predictions.source, references.source)
    columns: dict[str, Any] = {
        "id": list(predictions.first_rows),
        "file row": list(predictions.first_rows.values()),
        "reference": references.references(),
        "prediction": predictions.texts("prediction"),
    }
    if predictions.has_column("teacher_forced"):
        columns["teacher_forced"] = predictions.texts("teacher_forced")
    if predictions.has_column("cut_off"):
        columns["cut_off"] = [bool(flag) for flag in predictions.booleans("cut_off")]
    columns |= {name: predictions.numbers(name) for name in likelihood.COLUMNS if name in predictions.table}

    # What describes the study, and not the prediction, may be in either table.
    both = (predictions, references)
    if rows := _first_with_column(both, "normal"):
        columns["normal"] = pd.array(rows.booleans("normal"), dtype="boolean")
    for name in by:
        rows = _first_with_column(both, name)
        if rows is None:
            raise unknown("column to score by:", name, dict.fromkeys([*predictions.table, *references.table]))
        columns.setdefault(name, rows.texts(name))
    for rows in both:
        if "patient" not in columns and (patient_column := find_patient_column(rows.table)):
            patients = zip(map(canonical_patient, rows.texts(patient_column)), columns["id"], strict=True)
            # A study that names no patient is a patient of its own.
            columns["patient"] = [patient or f"\0{study_id}" for patient, study_id in patients]

    if empty_rows := predictions.rows_where(not text for text in columns["prediction"]):
        log.warning(
            "%s: %d of %d predictions are empty and match nothing (%s).",
            predictions.source,
            len(empty_rows),
            len(columns["id"]),
            _name_rows(empty_rows),
        )
    has_reference = [bool(reports) for reports in columns["reference"]]
    return pd.DataFrame(columns)[has_reference].reset_index(drop=True)


def _first_with_column(tables: Iterable[_StudyRows], name: str) -> _StudyRows | None:
    return next((rows for rows in tables if rows.has_column(name)), None)


def _check_not_references(texts: TextTable, studies: pd.DataFrame) -> None:
    """Refuses predictions that equal the references and are in a column whose name could mean either."""
    column = texts.columns["prediction"]
    is_ambiguous = column == find_column(texts.table, _EITHER_SIDE_NAMES)
    if is_ambiguous and all(map(operator.contains, studies["reference"], studies["prediction"])):
        raise MedreportError(
            f"{texts.source}: the column {column!r} holds the references themselves. "
            f"{texts.describe_columns()} Name the predictions with --column prediction=NAME."
        )


def _has_too_many_words(text: str) -> bool:
    """Says whether any protocol finds too many words. A script without spaces has one for each character."""
    return len(text) > MAX_WORDS and max(len(text.split()), len(strict_words(text))) > MAX_WORDS


def _texts_in(cell: Any) -> list[str]:
    """Returns the texts that are not empty in a cell, which holds one text or a list."""
    if isinstance(cell, list):
        return [text for item in cell for text in _texts_in(item)]
    text = clean_text(cell)
    items = parse_list(text)
    if items is not None:
        return _texts_in(items)
    return [text] if text else []


def _name_rows(rows: Sequence[int]) -> str:
    """Returns a phrase such as "row 3" or "rows 2, 3, 5, 7, 8 and 4 more"."""
    numbers = ", ".join(map(str, sorted(rows)[:_MAX_LISTED_ROWS]))
    if len(rows) > _MAX_LISTED_ROWS:
        return f"rows {numbers} and {len(rows) - _MAX_LISTED_ROWS} more"
    return f"rows {numbers}" if len(rows) > 1 else f"row {numbers}"
