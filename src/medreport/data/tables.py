"""Reads a table as people save it: delimited text, Excel, JSON, JSON Lines or Parquet."""

import csv
import datetime
import gzip
import io
import itertools
import json
import logging
import re
import zipfile
import zlib
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import charset_normalizer
import pandas as pd

from medreport.data.records import dotted_names, is_json, json_records, nested
from medreport.errors import MedreportError

log = logging.getLogger(__name__)

MAX_TABLE_BYTES = 2**30  # after unpacking
TRUTH = dict.fromkeys(("1", "1.0", "true", "yes"), True) | dict.fromkeys(("0", "0.0", "false", "no"), False)
_HEADER_WITHIN = 30  # rows
_SEPARATORS = ",\t;|"
_PLACEHOLDER = re.compile(r"nan|null|<na>|\\N|#?n/a|#(name\?|(value|ref|null|num|div/0)!)", re.IGNORECASE)
_EXPONENT = re.compile(r"\d(?:[.,]\d+e\+?|e\+)\d{1,3}", re.IGNORECASE)  # not 12e45678, which is hexadecimal

_Expect = Sequence[Collection[str]]
_Row = tuple[int, list[Any]]  # the row's number in the file, and its cells


class MissingColumnError(MedreportError):
    """The file is a table, but lacks a column that the caller needs."""


def read_table(path: Path, *, expect: _Expect = (), encoding: str | None = None) -> pd.DataFrame:
    """The table in `path`, whose cells are text or lists of text, indexed by row number in the file.

    `expect` gives the accepted names of each required column. One with dots, such as `Description.Caption`,
    also names a nested value. Records keyed by id have the key in the column `id`.
    """
    data = read_bytes(path)
    if data.startswith(b"PAR1"):
        return _from_records(_parquet_records(data, path), expect, path)
    if data.startswith(b"PK\x03\x04"):
        return _from_rows(_excel_rows(data, expect, path), expect, path)
    if data.startswith(b"\xd0\xcf\x11\xe0"):
        raise MedreportError(f"{path} is an old or password-protected Excel file. Save it as .xlsx or .csv.")
    text = decode(data, str(path), encoding)
    if is_json(text, path):
        records = json_records(text, path, lambda names: len(expect) - len(_missing(names, expect)))
        return _from_records(records, expect, path)
    return _from_rows(_delimited_rows(text, expect, path), expect, path)


def find_column(frame: pd.DataFrame, names: Iterable[str]) -> str | None:
    """The column called by the earliest of `names`, whatever its case, spacing or punctuation."""
    columns = {_plain(column): column for column in reversed(frame.columns)}
    ordered = sorted(names) if isinstance(names, set | frozenset) else names
    name = next((name for name in ordered if _plain(name) in columns), None)
    return name if name is None or name in frame.columns else columns[_plain(name)]


def real_text(cell: str) -> str:
    """The trimmed text, or nothing for what programs write in an empty or failed cell, such as #N/A."""
    return "" if _PLACEHOLDER.fullmatch(cell.strip()) else cell.strip()


def real_id(cell: str, path: Path, row: int) -> str:
    """The trimmed id, or nothing for a placeholder such as NULL. One that has lost digits is refused."""
    text = real_text(cell)
    if _EXPONENT.fullmatch(text):
        raise MedreportError(
            f"{path}, row {row}: a spreadsheet has rounded the id to a number like 1.23457E+11, so different "
            "ids look alike. Export the table again with that column formatted as text."
        )
    return "" if text.lower() == "none" else text


def read_columns(path: Path, names: Sequence[str], encoding: str | None = None) -> Iterator[tuple[Any, ...]]:
    """Each row's number, followed by its cells in the columns `names`."""
    frame = read_table(path, expect=[[name] for name in names], encoding=encoding)
    return zip(frame.index.tolist(), *(frame[find_column(frame, [n])].tolist() for n in names), strict=True)


def read_bytes(path: Path) -> bytes:
    """A file's content, unpacked if it is gzipped."""
    try:
        _check_size(path.stat().st_size, path)
        data = path.read_bytes()
        if data.startswith(b"\x1f\x8b"):
            with gzip.open(io.BytesIO(data)) as stream:
                size = sum(map(len, itertools.islice(iter(lambda: stream.read(2**20), b""), 2**10 + 1)))
            _check_size(size, path)
            data = gzip.decompress(data)
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise MedreportError(f"{path} is damaged or cut short. Copy or download it again.") from error
    except OSError as error:
        raise MedreportError(f"Cannot read {path}: {error.strerror}.") from error
    return data


def decode(data: bytes, name: str, encoding: str | None = None) -> str:
    """The text in `data`. `name` stands for the file in messages."""
    try:  # valid UTF-8 is never guessed at: detectors misread or refuse it if it has many symbols
        text = data.decode(encoding or "utf-8")
        if encoding or "\0" not in text:
            return text.lstrip("\ufeff")
    except (UnicodeError, LookupError):
        if encoding:
            raise MedreportError(f"{name} is not {encoding} text. Correct or remove `encoding`.") from None
    matches = charset_normalizer.from_bytes(data)
    best = matches.best()
    if best is None:
        raise MedreportError(f"{name} is not text in any known encoding. Save it as UTF-8.")
    # A few accents fit many code pages equally well, and Western Windows is by far the likeliest.
    best = next((m for m in matches if "cp1252" in m.could_be_from_charset and m.chaos <= best.chaos), best)
    if not best.encoding.startswith("utf"):
        guess = "cp1252" if "cp1252" in best.could_be_from_charset else best.encoding
        log.warning("%s is not UTF-8 and was read as %s. If that is wrong, save it as UTF-8.", name, guess)
    return str(best).lstrip("\ufeff")


def _check_size(size: int, path: Path) -> None:
    if size > MAX_TABLE_BYTES:
        raise MedreportError(f"{path} holds more than {MAX_TABLE_BYTES >> 20} MB, the limit for a table.")


def _plain(name: object) -> str:
    return re.sub(r"[\W_]+", "", str(name).casefold())


def _cell(value: Any) -> Any:
    if isinstance(value, str):
        return value
    if isinstance(value, list | tuple):
        return [_cell(item) for item in value]
    if value is None or value != value:
        return ""
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    if isinstance(value, bool | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    if isinstance(value, datetime.date):
        return value.isoformat().removesuffix("T00:00:00")
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


def _missing(cells: Iterable[Any], expect: _Expect) -> list[Collection[str]]:
    present = set(map(_plain, cells))
    return [names for names in expect if present.isdisjoint(map(_plain, names))]


def _header(rows: Iterable[_Row], expect: _Expect) -> tuple[tuple[int, int], _Row]:
    """The likeliest header among the first rows, after its fit: columns found, then filled cells."""
    top = list(itertools.islice(rows, _HEADER_WITHIN)) or [(0, [])]
    widths = [sum(1 for cell in cells if cell.strip()) for _, cells in top]
    # A title is narrower than the table. A wider row is a damaged one, not the header.
    usual = Counter(widths[::-1]).most_common(1)[0][0]
    fits = [(-len(_missing(row[1], expect)), min(n, usual, 2)) for row, n in zip(top, widths, strict=True)]
    best = fits.index(max(fits))
    return (fits[best][0], widths[best]), top[best]


def _require(columns: Iterable[Any], expect: _Expect, path: Path) -> None:
    # The cells are not quoted back: in a file without a header they are a patient's data.
    if missing := _missing(columns, expect):
        wanted = ", nor one named ".join(" or ".join(map(repr, names)) for names in missing)
        raise MissingColumnError(f"{path} has no column named {wanted}. Check its header row.")


def _split(text: str, separator: str, quoted: bool, strict: bool) -> Iterator[_Row]:
    reader = csv.reader(
        (line.group() for line in re.finditer(r"[^\r\n]*(?:\r\n|\r|\n)|[^\r\n]+", text)),
        delimiter=separator,
        skipinitialspace=True,
        strict=strict,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
    )
    number = 0
    try:
        for number, cells in enumerate(reader, 1):
            if "".join(cells).strip() not in ("", "```"):
                yield number, cells
    except csv.Error:
        raise csv.Error(number + 1) from None


def _delimited_rows(text: str, expect: _Expect, path: Path) -> list[_Row]:
    csv.field_size_limit(MAX_TABLE_BYTES)
    start = text[: 2**18]
    separator = max(_SEPARATORS, key=lambda each: _header(_split(start, each, True, False), expect)[0])
    try:
        return list(_split(text, separator, True, True))
    except csv.Error as error:
        if separator == "\t":  # many programs write tab-separated text without any quoting
            return list(_split(text, separator, False, True))
        raise MedreportError(
            f"{path}, row {error}: a quoted cell is not closed, or text follows its closing quote. "
            'Write a quote inside a cell as "", and check that the file is not cut short.'
        ) from None


def _excel_rows(data: bytes, expect: _Expect, path: Path) -> list[_Row]:
    import openpyxl

    def text(cell: Any) -> str:
        padded = type(cell.value) is int and re.fullmatch("0+", cell.number_format or "")
        return str(_cell(cell.value)).zfill(len(cell.number_format) if padded else 0)

    try:
        _check_size(sum(part.file_size for part in zipfile.ZipFile(io.BytesIO(data)).infolist()), path)
        sheets = []
        for sheet in openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=True).worksheets:
            sheet.reset_dimensions()
            rows = enumerate(([text(cell) for cell in row] for row in sheet.iter_rows()), 1)
            sheets.append([row for row in rows if "".join(row[1]).strip()])
    except (zipfile.BadZipFile, KeyError, OSError, ValueError, SyntaxError) as error:
        raise MedreportError(f"{path} is not a readable Excel workbook. Save it as .xlsx or .csv.") from error
    return max(sheets, key=lambda rows: (_header(rows, expect)[0][0], len(rows) > 1))


def _from_rows(rows: list[_Row], expect: _Expect, path: Path) -> pd.DataFrame:
    if not rows:
        raise MedreportError(f"{path} is empty.")
    _, (start, header) = _header(rows, expect)
    _require(header, expect, path)
    body = [(number, cells) for number, cells in rows if number > start and cells != header]
    for number, cells in body:
        if "".join(cells[len(header) :]).strip():
            raise MedreportError(
                f"{path}, row {number}: {len(cells)} cells under a header of {len(header)}. "
                "Put quotes around a cell that holds the separator."
            )
        cells.extend([""] * (len(header) - len(cells)))
    columns: dict[str, list[Any]] = {}
    for i, name in enumerate(header):
        values, name = [cells[i] for _, cells in body], name.strip()
        if name in columns and columns[name] != values:
            raise MedreportError(f"{path} has two columns named {name!r}. Rename or remove one.")
        if name or any(values):
            columns[name or f"column {i + 1}"] = values
    return _frame(columns, [number for number, _ in body])


def _parquet_records(data: bytes, path: Path) -> list[tuple[int, Any]]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        return list(enumerate(pq.ParquetFile(pa.BufferReader(data)).read().to_pylist(), 1))
    except (pa.ArrowException, OSError) as error:
        raise MedreportError(f"{path} is a damaged Parquet file. Copy or write it again.") from error


def _from_records(records: list[tuple[int, Any]], expect: _Expect, path: Path) -> pd.DataFrame:
    if not records:
        raise MedreportError(f"{path} is empty.")
    for number, record in records:
        if not isinstance(record, dict):
            raise MedreportError(f'{path}, row {number}: expected an object, as in {{"id": ...}}.')
    names = dict.fromkeys(key for _, record in records for key in record if key != "__index_level_0__")
    for name in (name for accepted in expect for name in accepted if "." in name and name not in names):
        inside = {each.lower() for _, record in records for each in dotted_names(record)}
        if name.lower() in inside:
            names = {name: None} | names
            records = [(number, record | {name: nested(record, name)}) for number, record in records]
    _require(names, expect, path)
    for name in (find_column(pd.DataFrame(columns=list(names)), accepted) for accepted in expect):
        for number, record in records:
            cell = record.get(name)
            if any(isinstance(item, dict) for item in (cell if isinstance(cell, list) else [cell])):
                raise MedreportError(
                    f"{path}, row {number}: {name!r} holds an object, not text. Name a value inside it, as "
                    f"in --column report={name}.NAME, or write one flat record for each row, as pandas does "
                    'with to_json(orient="records").'
                )
    columns = {name.strip(): [_cell(record.get(name)) for _, record in records] for name in names}
    return _frame(columns, [number for number, _ in records])


def _frame(columns: dict[str, list[Any]], rows: list[int]) -> pd.DataFrame:
    return pd.DataFrame(columns, index=pd.Index(rows, dtype="int64"), dtype=object)
