"""Reads anyone's predictions into one row per study. Messages name rows, and never quote ids or text."""

import logging
import operator
from collections.abc import Iterable, Mapping, Sequence
from itertools import count
from pathlib import Path
from typing import Any

import pandas as pd

from medreport.data.headers import find_column
from medreport.data.patients import canonical_patient
from medreport.data.plain_text.unwrapper import Unwrapper
from medreport.data.readers import r2gen
from medreport.data.readers.patient_column import find_patient_column
from medreport.data.report_lines import LINE_NAMES, join_lines
from medreport.data.tables import TableSource, read_table
from medreport.errors import MedreportError
from medreport.files import digest
from medreport.metrics import likelihood
from medreport.metrics.evaluation.study_rows import StudyRows, Wrapping, name_rows, texts_in
from medreport.metrics.evaluation.text_tables import (
    ID_NAMES,
    Role,
    TextTable,
    align_rows,
    use_shared_ids,
)
from medreport.metrics.probabilities import PROBABILITIES
from medreport.settings import unknown

log = logging.getLogger(__name__)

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
    wrapping: Wrapping = "keep",
) -> list[pd.DataFrame]:
    """Returns a DataFrame for each of several tables of predictions, which must hold the same studies.

    Each has a row per study, sorted by id: `id`, `file row`, `reference` (a list) and `prediction`. It also
    has `patient`, `normal`, `cut_off`, `teacher_forced`, `probabilities` and the columns `by`, if given.

    With `references`, the references are read from that table and joined by id, or by row if neither has ids.
    `columns` gives a table's own name for `id`, `reference` or `prediction`.
    `header=False` says that the first row of each file is data. Each frame's `attrs["unwrapped"]` names
    the kinds of `wrapping` that were removed from any of the tables.
    """
    columns = columns or {}
    tables = _read_tables(sources, references, columns, header=header, encoding=encoding)
    studies = [StudyRows(texts, wrapping) for texts in tables]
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
        frame.attrs["unwrapped"] = sorted(unwrapped) if wrapping == "remove" else []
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
        cells = _whole_reports(table, str(find_column(table, names)), source) if len(table) else []
    reports = [report for cell in cells for report in texts_in(cell)]
    if plain:
        reports = list(map(Unwrapper(), reports, count(1)))
    if not reports:
        raise MedreportError(f"{source} holds no training reports.")
    return reports


def _whole_reports(table: pd.DataFrame, column: str, source: TableSource) -> list[Any]:
    """Returns a column's cells, with one for each study if the table has a row for each line."""
    id_column, line_column = find_column(table, ID_NAMES), find_column(table, LINE_NAMES)
    joined = (
        join_lines(table, id_column, line_column, [column], source) if id_column and line_column else None
    )
    return list(table[column] if joined is None else joined.drop_duplicates(id_column)[column])


def check_same_ids(
    rows_a: Mapping[str, int], rows_b: Mapping[str, int], a: TableSource, b: TableSource
) -> None:
    """Refuses the tables `a` and `b` if their ids differ. `rows_a` and `rows_b` give the row of each id."""
    problems = []
    for rows, other_rows, source, other_source in ((rows_a, rows_b, a, b), (rows_b, rows_a, b, a)):
        if unmatched := [row for study_id, row in rows.items() if study_id not in other_rows]:
            problems.append(
                f"{len(unmatched)} in {source} ({name_rows(unmatched)}) missing from {other_source}"
            )
    if problems:
        raise MedreportError(
            f"The files' ids differ: {'; '.join(problems)}. Both must hold the same studies."
        )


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


def _join(predictions: StudyRows, references: StudyRows, by: Sequence[str]) -> pd.DataFrame:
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
    # Another tool's column of this name, such as a list for each token, is passed over.
    if PROBABILITIES in predictions.table and str(predictions.table[PROBABILITIES].iloc[0]).startswith("{"):
        columns[PROBABILITIES] = predictions.probabilities(PROBABILITIES)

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
            name_rows(empty_rows),
        )
    has_reference = [bool(reports) for reports in columns["reference"]]
    return pd.DataFrame(columns)[has_reference].reset_index(drop=True)


def _first_with_column(tables: Iterable[StudyRows], name: str) -> StudyRows | None:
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
