"""Reads a user's own table of reports, which has a row for each study, each image or each line."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import pandas as pd

from medreport.data.headers import MissingColumnError, find_column
from medreport.data.readers import label_table
from medreport.data.readers.base import Reading, parse_view
from medreport.data.readers.patient_column import (
    refuse_doubtful_columns,
)
from medreport.data.readers.table_columns import (
    COLUMN_NAMES,
    PER_IMAGE_NAMES,
    TEXT_ROLES,
    cell_string,
    indication_reader,
    named_columns,
)
from medreport.data.readers.table_parser import TableParser
from medreport.data.sheets import SHEETS
from medreport.data.source import Role, Source
from medreport.data.splits import split_in_name
from medreport.data.studies import is_studies_table
from medreport.data.tables import read_table
from medreport.errors import MedreportError

TABLE_SUFFIXES = (".csv", ".tsv", ".gz", ".xlsx", ".xlsm", ".xls", ".json", ".jsonl", ".ndjson", ".parquet")

_COLUMNS_ADVICE = (
    "Name your own columns with `columns: {image: NAME, report: NAME}` in params.yaml, "
    "or with --column image=NAME --column report=NAME."
)


def locate(files: list[Path]) -> Path | None:
    """Returns the one table among `files`. Of several, it returns the one that holds reports."""
    tables = [path for path in files if path.suffix.lower() in TABLE_SUFFIXES and not _is_tool_output(path)]
    if len(tables) > 1:
        tables = [path for path in tables[:50] if _has_reports(path)] or tables
    if len(tables) > 1:
        raise MedreportError(f"{tables[0].parent} holds several tables. Give the path of the one to read.")
    return tables[0] if tables else None


def read(path: Path, source: Source, unpack_folder: Path) -> Reading:
    """Returns the studies in the table at `path`. If it has no reports, they may have labels alone."""
    try:
        frame = _load_table(path, source)
    except MissingColumnError:
        labels = _load_labels(path, source)
        if labels is None:
            raise
        return label_table.read_frame(path, _add_split_from_sheets(path, labels, source), source)
    return read_frame(path, _add_split_from_sheets(path, frame, source), source)


def read_frame(path: Path, frame: pd.DataFrame, source: Source) -> Reading:
    """Returns the studies in a table that has already been read from `path`."""
    if missing := [names for names in _required_columns(source) if not find_column(frame, names)]:
        found = ", ".join(map(repr, frame.columns))
        raise MedreportError(f"{path} has no column named {missing[0][0]!r}, only {found}. {_COLUMNS_ADVICE}")
    parser = TableParser(path, frame, source)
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
    exact = [[name] for name in (*source.columns.values(), *PER_IMAGE_NAMES)]
    wanted = {find_column(frame, names) for names in usual + exact}
    if "indication" in context:
        read_indication = indication_reader(frame, source)
        frame = frame.assign(indication=[read_indication(cells) for cells in frame.to_dict("records")])
    frame = frame.assign(
        **{name: frame[column] for name in context if (column := find_column(frame, [name]))}
    )
    frame = frame[[column for column in frame if column in wanted or column in context]].assign(report="")
    columns: dict[Role, str] = {role: name for role, name in source.columns.items() if role != "indication"}
    return TableParser(path, frame, replace(source, columns=columns)).parse()


def stack_tables(tables: Sequence[tuple[pd.DataFrame, str]]) -> pd.DataFrame:
    """Joins tables, each given with the split that its file's name states, and numbers the rows afresh."""
    parts = [
        frame.assign(split=split) if split and not find_column(frame, ["split"]) else frame
        for frame, split in tables
    ]
    stacked = pd.concat(parts).astype(object).fillna("")
    return stacked.set_axis(range(1, len(stacked) + 1))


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
        raise MissingColumnError(f"{error} {advice}") from None


def _load_labels(path: Path, source: Source) -> pd.DataFrame | None:
    """Returns a table that has no reports, if it has images and labels."""
    try:
        frame = _load_table(path, source, needs_reports=False)
    except MissingColumnError:
        return None
    return frame if label_table.has_labels(frame, source) else None


def _required_columns(source: Source, *, needs_reports: bool = True) -> list[list[str]]:
    """Returns the accepted names of each column that the table must have."""
    required = [[name] for name in named_columns(source).values()]
    if "image" not in source.columns:
        required.append([*COLUMN_NAMES["image"], *PER_IMAGE_NAMES])
    if needs_reports and source.columns.keys().isdisjoint(TEXT_ROLES):
        names = COLUMN_NAMES["report"] + COLUMN_NAMES["findings"] + COLUMN_NAMES["impression"]
        labels = source.columns.get("labels", "")  # The user may say that a column `finding` holds labels.
        required.append([name for name in names if not find_column([labels], [name])])
    return required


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
    cells = [cell_string(cell) for cell in frame[column]]
    return not cells or any(cell.isalpha() and parse_view(cell) for cell in cells)
