"""Checks an output before the work that fills it, which can take hours."""

import os
from pathlib import Path

import pyarrow as pa
from pyarrow import parquet

from medreport.data.outputs import check_output
from medreport.data.readers.base import head
from medreport.errors import MedreportError


def check_replaceable(out: Path, usual: str, columns: str) -> None:
    """Only a table that opens with `columns` may be replaced. A data set's own is often reports.csv too."""
    check_writable(out, usual)
    if out.is_file() and out.stat().st_size and not _header(out).startswith(columns):
        raise MedreportError(
            f"This command did not write {out}, so it will not overwrite it. Choose another name."
        )


def check_writable(out: Path, usual: str) -> None:
    check_output(out, usual)
    folder = next(each for each in out.absolute().parents if each.exists())
    if not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise MedreportError(f"Cannot write {out}: {folder} is not a folder that you can write to.")


def _header(path: Path) -> str:
    try:
        return ",".join(parquet.read_schema(path).names)
    except (OSError, pa.ArrowInvalid):
        return head(path)
