"""Labels a table of reports, and writes the labels as CheXpert does."""

import logging
from itertools import compress
from pathlib import Path

import pandas as pd

from medreport.data.headers import find_column
from medreport.data.outputs import check_output
from medreport.data.plain_text.unwrapper import Unwrapper
from medreport.data.tables import TableSource, clean_text
from medreport.errors import MedreportError
from medreport.metrics.evaluation.predictions import find_both_sides
from medreport.metrics.evaluation.text_tables import ID_NAMES, Role, TextTable, check_length
from medreport.metrics.labellers import check_labeller_name, check_recognises, get_labeller
from medreport.metrics.labelling.base import Labeller, readable_mask, unpunctuated_mask, why_unpunctuated
from medreport.privacy import write_private_text

log = logging.getLogger(__name__)

_ID_NAMES = ("id", "study_id", "uid", *ID_NAMES)
_REPORT = Role(
    "report",
    preferred=("report", "reports", "report_text", "text", "prediction", "findings"),
    fallbacks=[
        ("model_prediction", "caption", "impression", "report_impression", "section_findings"),
        ("conversations", "messages"),
    ],
)


def label_file(
    path: TableSource,
    out: Path | None = None,
    *,
    labeller: str = "rules",
    column: str | None = None,
    id_column: str | None = None,
    header: bool = True,
    encoding: str | None = None,
) -> pd.DataFrame:
    """Returns a row for each row of `path`, with its `id` and a column per class: 1, 0, -1 or missing.

    With `out`, it also writes them there as CSV. `column` names the column of text, where that is not
    `report`. A file without ids has its reports numbered from 1. `header=False` says that its first row is
    a report. `encoding` is that of a text file, and is detected by default.
    """
    check_labeller_name(labeller)
    if out:
        check_output(out, "labels.csv")
        if isinstance(path, Path) and path.exists() and out.exists() and out.samefile(path):
            raise MedreportError(f"Writing the labels to {out} would replace the reports. Name another file.")
    role = Role("report", [column]) if column else _REPORT
    id_names = [id_column] if id_column else _ID_NAMES
    texts = TextTable(path, [role], id_names, header=header, encoding=encoding, needs_id=bool(id_column))
    if texts.header_error:
        raise texts.header_error
    if not column and (sides := find_both_sides(texts.table)):
        raise MedreportError(
            f"{path} has references in {sides[0]!r} and predictions in {sides[1]!r}. Say which to label, "
            f"with --column {sides[0]} or --column {sides[1]}."
        )
    texts.drop_trailing_blanks()
    texts.join_lines()
    if texts.table.empty:
        raise MedreportError(f"{path} has a header and no reports.")
    _log_columns(texts, role, header=header)
    ids = _read_ids(texts)
    reports = _read_reports(texts)

    loaded_labeller = get_labeller(labeller)
    if loaded_labeller is None:
        raise MedreportError("The labeller `none` gives no labels. Name another, such as `rules`.")
    labels = _label_reports(loaded_labeller, reports, path)
    labels.insert(0, "id", ids)
    if out:
        write_private_text(out, labels_as_csv(labels))
    noun = "report" if len(labels) == 1 else "reports"
    log.info("Labelled %d %s with %s.", len(labels), noun, loaded_labeller.name)
    return labels


def labels_as_csv(labels: pd.DataFrame) -> str:
    """Returns what `label_file` returned as the text of a CSV file."""
    return str(labels.to_csv(index=False, lineterminator="\n"))


def _log_columns(texts: TextTable, role: Role, *, header: bool) -> None:
    """Says where the reports and the ids were taken from, if the user may not expect it."""
    source, column = texts.source, texts.columns["report"]
    if texts.is_headerless and header:
        log.info("%s has no header, so each row is labelled as a report, the first included.", source)
    elif not texts.is_headerless and column != find_column(texts.table, role.preferred[:1]):
        log.info("%s has no column 'report', so %r is labelled. --column picks another.", source, column)
    if not texts.id_column:
        log.info("%s has no ids, so its reports are numbered from 1. --column id=NAME names them.", source)


def _read_ids(texts: TextTable) -> list[str]:
    """Returns the id of each row, and refuses an empty one."""
    ids = texts.ids()
    for row, study_id in ids.items():
        if not study_id:
            raise MedreportError(f"{texts.source}, row {row} has no id. Give it one, or remove the row.")
    if repeats := len(ids) - len(set(ids.values())):
        log.warning("Rows that repeat an earlier id: %d. Each keeps its own row of labels.", repeats)
    return list(ids.values())


def _read_reports(texts: TextTable) -> dict[int, str]:
    """Returns the report of each row by its number, and refuses a row with several."""
    reports = {}
    unwrapper = Unwrapper()
    for row, cell in texts.table[texts.columns["report"]].to_dict().items():
        if isinstance(cell, list) and len(cell) <= 1:
            cell = cell[0] if cell else ""
        if not isinstance(cell, str):
            raise MedreportError(
                f"{texts.source}, row {row} holds a list. Give each report a row, with one id."
            )
        check_length(cell, texts.source, row)
        reports[row] = unwrapper(clean_text(cell), row)
    if removed := unwrapper.describe():
        log.info("Removed %s.", removed)
    if empty_rows := [row for row, report in reports.items() if not report]:
        log.warning(
            "Empty reports get blank labels: %d, the first in row %d.", len(empty_rows), empty_rows[0]
        )
    return reports


def _label_reports(labeller: Labeller, reports_by_row: dict[int, str], source: TableSource) -> pd.DataFrame:
    """Returns the labels of each report. They are blank for one that the labeller would misread."""
    reports = list(reports_by_row.values())
    check_recognises(labeller, reports)
    if reason := why_unpunctuated(labeller, reports, "reports"):
        raise MedreportError(
            f"Cannot label {source}: {reason}. Use the text as it was before its punctuation was removed."
        )
    labels = pd.DataFrame(labeller(reports), columns=list(labeller.classes)).astype("Int8")
    is_unreadable = ~readable_mask(labeller, reports) | unpunctuated_mask(labeller, reports)
    labels.loc[is_unreadable] = pd.NA
    if rows := [row for row, report in compress(reports_by_row.items(), is_unreadable) if report]:
        log.warning(
            "Reports that the labeller cannot read get blank labels: %d, the first in row %d.",
            len(rows),
            rows[0],
        )
    return labels
