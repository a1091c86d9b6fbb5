"""Cuts delimited text, plain lines and Excel sheets into rows of cells."""

import csv
import io
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from medreport.errors import MedreportError

SEPARATORS = ",\t;|"
Row = tuple[int, list[Any]]  # the row's number in the file, and its cells; a blank row has none

_LINE = re.compile(r"[^\r\n]*(?:\r{0,2}\n|\r)|[^\r\n]+")  # Python's csv can leave \r\r\n on Windows
_NO_ROW = re.compile(r"```\w*|sep=.?")  # a Markdown fence, or a hint for Excel
_STARTS_WITH_ID = re.compile(r'"?(?=[\w./-]*\d)[\w./-]+"?(?:[;|]|,(?!\d{3}\b))|[^\t]+\t\S')
# Programs other than Excel do not escape a name such as tile_x0012_y3, so only these are unescaped.
_EXCEL_ESCAPE = re.compile("_x(000[A-D]|005F)_", re.IGNORECASE)


def split_rows(text: str, separator: str, *, quoted: bool = True, strict: bool = True) -> Iterator[Row]:
    """A `csv.Error` holds the number of the faulty row."""
    reader = csv.reader(
        (line.group() for line in _LINE.finditer(text)),
        delimiter=separator,
        skipinitialspace=True,
        strict=strict,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
    )
    number = 0
    try:
        for number, cells in enumerate(reader, 1):
            if not _NO_ROW.fullmatch(joined := "".join(cells).strip()):
                yield number, cells if joined else []
    except csv.Error:
        raise csv.Error(number + 1) from None


def delimited_rows(text: str, separator: str, path: Path) -> list[Row]:
    try:
        return list(split_rows(text, separator))
    except csv.Error as error:
        if separator == "\t":  # many programs write tab-separated text without any quoting
            return list(split_rows(text, separator, quoted=False))
        raise MedreportError(
            f"{path}, row {error}: a quoted cell is not closed, or text follows its closing quote. "
            'Write a quote inside a cell as "", and check that the file is not cut short.'
        ) from None


def headerless_rows(text: str, path: Path) -> list[Row]:
    """Cells if the file is named as a table or its lines start with ids, and otherwise whole lines."""
    lines = [line.strip() for line in _LINE.findall(text)]
    filled = list(filter(None, lines))
    has_ids = all(map(_STARTS_WITH_ID.match, filled[1:] or filled))
    if not has_ids and {".csv", ".tsv"}.isdisjoint(map(str.lower, path.suffixes)):
        return [(number, [line] if line else []) for number, line in enumerate(lines, 1)]
    fits = {}
    for separator in SEPARATORS:  # one that never occurs leaves the commas of unquoted prose alone
        with suppress(csv.Error):
            widths = {len(cells) for _, cells in split_rows(text, separator) if cells} or {0}
            fits[separator] = (has_ids or len(widths) == 1, min(widths))
    rows = delimited_rows(text, max(fits, key=fits.__getitem__, default=","), path)
    first_rows = {len(cells): number for number, cells in reversed(rows) if cells}
    if len(first_rows) > 1:
        raise MedreportError(
            f"{path}, row {sorted(first_rows.values())[1]} has not as many cells as the first. "
            "Put quotes around a cell that holds the separator."
        )
    return rows


def excel_sheets(data: bytes) -> dict[str, Iterator[list[Any]]]:
    """Each sheet's rows of values, by its title."""
    from openpyxl.cell.text import Text
    from openpyxl.reader.excel import ExcelReader
    from openpyxl.xml.constants import SHARED_STRINGS
    from openpyxl.xml.functions import fromstring

    def read_strings() -> None:  # openpyxl's own drops the mark that tells the text _x000D_ from a return
        if part := reader.package.find(SHARED_STRINGS):
            nodes = fromstring(reader.archive.read(part.PartName[1:])).findall("{*}si")
            reader.shared_strings = [Text.from_tree(node).content for node in nodes]

    def shown(cell: Any) -> Any:
        if isinstance(cell.value, str):
            return _EXCEL_ESCAPE.sub(lambda code: chr(int(code[1], 16)), cell.value)
        padded = type(cell.value) is int and re.fullmatch("0+", cell.number_format or "")
        return str(cell.value).zfill(len(cell.number_format)) if padded else cell.value

    def rows(sheet: Any) -> Iterator[list[Any]]:
        sheet.reset_dimensions()
        return (list(map(shown, row)) for row in sheet.iter_rows())

    reader = ExcelReader(io.BytesIO(data), read_only=True, data_only=True)
    reader.read_strings = read_strings
    reader.read()
    return {sheet.title: rows(sheet) for sheet in reader.wb.worksheets}
