"""Reads a table as people save it: delimited text, Excel, JSON, JSON Lines, Parquet or a DICOM report.

`read_table` picks the reader. Those are in delimited.py, records.py and sheets.py.
"""

import gzip
import io
import logging
import re
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from medreport.data.delimited import table_from_text
from medreport.data.dicom_documents import Kind, kind_of, report_text, study_id
from medreport.data.headers import ExpectedColumns, find_column
from medreport.data.plain_text.hospitals import is_hl7_message
from medreport.data.records import PANDAS_INDEX, NumberedRecords, is_json, json_records, table_from_records
from medreport.data.rows import ReadOptions
from medreport.data.sheets import table_from_sheets
from medreport.data.workbooks import Sheet, read_sheets
from medreport.errors import MedreportError

log = logging.getLogger(__name__)

MAX_TABLE_BYTES = 2**30  # It applies after unpacking.
BOOLEAN_WORDS = dict.fromkeys(("1", "1.0", "true", "yes"), True) | dict.fromkeys(
    ("0", "0.0", "false", "no"), False
)
_PLACEHOLDER = re.compile(r"nan|null|<na>|\\N|#?n/a|#(name\?|(value|ref|null|num|div/0)!)", re.IGNORECASE)
# It does not match 12e45678, which is a hexadecimal id.
_ROUNDED_NUMBER = re.compile(r"\d(?:[.,]\d+e\+?|e\+)\d{1,3}", re.IGNORECASE)
_FHIR = re.compile(
    r'"resourceType"\s*:\s*"(?:Bundle|DiagnosticReport|DocumentReference|Observation)"|xmlns="http://hl7.org/fhir"'
)
_FHIR_SEARCH_CHARACTERS = 2**16
_EXPORT_ADVICE = "Export them as a table with a row for each study, and the columns `id` and `report`."


@dataclass(frozen=True, eq=False)
class NamedFrame:
    """A DataFrame that is given in place of a file, and the name by which messages call it."""

    name: str
    frame: pd.DataFrame

    def __str__(self) -> str:
        return self.name


TableSource = Path | NamedFrame


def read_table(
    source: TableSource,
    *,
    expect: ExpectedColumns = (),
    optional: ExpectedColumns = (),
    encoding: str | None = None,
    header: bool = True,
    in_order: bool = False,
) -> pd.DataFrame:
    """Returns a table whose cells are text or lists of text, indexed by row number in the file.

    `expect` gives the accepted names of each required column, and `optional` those of others that help to
    find the header. A name with dots, such as `Description.Caption`, also names a nested value.
    Records keyed by id have the key in the column `id`. Without a `header`, the columns are `1`, `2`...
    With `in_order`, a row's position matters, so blank rows are kept.

    Every sheet of a workbook that has the required columns is read, and the row numbers count on through
    them. If there are several, `attrs[SHEETS]` gives the title and the number of rows of each.
    """
    options = ReadOptions(expect, [*expect, *optional], has_header=header, keep_blank_rows=in_order)
    if isinstance(source, NamedFrame):
        return table_from_records(_frame_records(source.frame), options, source)
    data = read_bytes(source)
    if data.startswith(b"PAR1"):
        return table_from_records(_parquet_records(data, source, keep_index=in_order), options, source)
    if data.startswith(b"\xd0\xcf\x11\xe0"):
        raise MedreportError(
            f"{source} is an old or password-protected Excel file. Save it as .xlsx or .csv."
        )
    if data.startswith(b"PK\x03\x04"):
        return table_from_sheets(_workbook_sheets(data, source), options, source)
    if data[128:132] == b"DICM" or source.suffix.lower() == ".dcm":
        return table_from_records(_structured_report_records(data, source), options, source)
    text = decode_text(data, str(source), encoding)
    _refuse_messages(text, source)
    if is_json(text, source):
        return table_from_records(json_records(text, options.expected, source), options, source)
    return table_from_text(text, options, source)


def read_columns(path: Path, names: Sequence[str], encoding: str | None = None) -> Iterator[tuple[Any, ...]]:
    """Yields each row's number, followed by its cells in the columns `names`."""
    table = read_table(path, expect=[[name] for name in names], encoding=encoding)
    columns = [table[find_column(table, [name])].tolist() for name in names]
    return zip(table.index.tolist(), *columns, strict=True)


def read_bytes(path: Path) -> bytes:
    """Returns a file's content, unpacked if it is gzipped."""
    try:
        _check_size(path.stat().st_size, path)
        data = path.read_bytes()
        return _gunzip(data, path) if data.startswith(b"\x1f\x8b") else data
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise MedreportError(f"{path} is damaged or cut short. Copy or download it again.") from error
    except OSError as error:
        raise MedreportError(f"Cannot read {path}: {error.strerror}.") from error


def decode_text(data: bytes, name: str, encoding: str | None = None) -> str:
    """Returns the text in `data`, in `encoding` or else as a browser would. Messages call it `name`."""
    import chardetng_py
    import webencodings

    try:
        if encoding:
            return data.decode(encoding).lstrip("\ufeff")
        text, detected = webencodings.decode(
            data, chardetng_py.detect(data, allow_utf8=True), errors="strict"
        )
    except (UnicodeError, LookupError):
        expected = f"{encoding} text" if encoding else "text in any known encoding"
        raise MedreportError(f"{name} is not {expected}. Set `encoding` to the right one.") from None
    if "\0" in text:
        raise MedreportError(f"{name} does not look like text. If it is, set `encoding`, as in utf-16-le.")
    if not detected.name.startswith("utf"):
        log.warning(
            "%s is not UTF-8 and was read as %s. If that is wrong, set `encoding` or save it as UTF-8.",
            name,
            detected.codec_info.name,
        )
    return text.lstrip("\ufeff")


def clean_text(cell: str) -> str:
    """Returns the trimmed text, or "" for what programs write in an empty or failed cell, such as #N/A."""
    text = cell.strip()
    return "" if _PLACEHOLDER.fullmatch(text) else text


def clean_id(cell: str, source: object, row: int) -> str:
    """Returns the trimmed id, or "" for a placeholder such as NULL. An id that has lost digits is refused."""
    text = clean_text(cell)
    if _ROUNDED_NUMBER.fullmatch(text):
        raise MedreportError(
            f"{source}, row {row}: a spreadsheet has rounded the id to a number like 1.23457E+11, so "
            "different ids look alike. Export the table again with that column formatted as text."
        )
    return "" if text.lower() == "none" else text


def _refuse_messages(text: str, path: Path) -> None:
    """Raises if a file holds HL7 or FHIR, in which what looks like the report may be only its title."""
    if is_hl7_message(text):
        raise MedreportError(
            f"{path} holds HL7 version 2 messages. {_EXPORT_ADVICE} A report may be the text of its "
            "OBX-5 fields, with their escapes, or the whole message."
        )
    if _FHIR.search(text[:_FHIR_SEARCH_CHARACTERS]):
        raise MedreportError(
            f"{path} holds FHIR resources. {_EXPORT_ADVICE} A DiagnosticReport's text is in "
            "`presentedForm.data`, as base64, or in `conclusion`."
        )


def _structured_report_records(data: bytes, path: Path) -> NumberedRecords:
    """Returns a DICOM Structured Report as the one row of a table."""
    from medreport.data.images import read_dicom_header  # Reading a table of text needs no Pillow.

    dataset = read_dicom_header(data)
    if dataset is None or kind_of(dataset) != Kind.REPORT:
        raise MedreportError(f"{path} is not a table, nor a DICOM Structured Report with a report's text.")
    return [(1, {"id": study_id(dataset) or path.stem, "report": report_text(dataset)})]


def _check_size(size: int, path: Path) -> None:
    if size > MAX_TABLE_BYTES:
        raise MedreportError(f"{path} holds more than {MAX_TABLE_BYTES >> 20} MB, the limit for a table.")


def _gunzip(data: bytes, path: Path) -> bytes:
    """Returns the unpacked data. It is measured first, so that an oversized file takes no memory."""
    size = 0
    with gzip.open(io.BytesIO(data)) as stream:
        while block := stream.read(2**20):
            size += len(block)
            _check_size(size, path)
    return gzip.decompress(data)


def _workbook_sheets(data: bytes, path: Path) -> list[Sheet]:
    """Returns a workbook's sheets, and refuses one that is oversized or damaged."""
    try:
        _check_size(sum(part.file_size for part in zipfile.ZipFile(io.BytesIO(data)).infolist()), path)
        return read_sheets(data, path)
    except (zipfile.BadZipFile, zlib.error, LookupError, OSError, ValueError, SyntaxError) as error:
        raise MedreportError(f"{path} is not a readable Excel workbook. Save it as .xlsx or .csv.") from error


def _parquet_records(data: bytes, path: Path, *, keep_index: bool) -> NumberedRecords:
    """Returns the rows. `keep_index` keeps pandas' unnamed index, which shows rows that are out of order."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        table = pq.ParquetFile(pa.BufferReader(data)).read()
        if keep_index and PANDAS_INDEX in table.column_names:
            table = table.rename_columns({PANDAS_INDEX: "unnamed index"})
        return list(enumerate(table.to_pylist(), 1))
    except (pa.ArrowException, OSError) as error:
        raise MedreportError(f"{path} is a damaged Parquet file. Copy or write it again.") from error


def _frame_records(frame: pd.DataFrame) -> NumberedRecords:
    """Returns a DataFrame's rows, with Python's lists and numbers in place of NumPy's."""

    def to_python(cell: Any) -> Any:
        if isinstance(cell, np.ndarray | np.generic):
            cell = cell.tolist()
        return [to_python(item) for item in cell] if isinstance(cell, list | tuple) else cell

    records = ({str(name): to_python(cell) for name, cell in row.items()} for row in frame.to_dict("records"))
    return list(enumerate(records, 1))
