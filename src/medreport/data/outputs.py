"""Checks the name of an output before the work that fills it."""

from pathlib import Path

from medreport.errors import MedreportError

_KNOWN = (".csv", ".tsv", ".json", ".jsonl", ".parquet", ".xlsx", ".xls", ".gz", ".py", ".dcm")


def check_output(out: Path, usual: str) -> None:
    """Refuse a folder, or a name that promises another format than the name `usual` does."""
    suffix = Path(usual).suffix
    try:
        if out.is_dir():
            raise MedreportError(f"{out} is a folder. Name the file to write, as in {out / usual}.")
    except OSError as error:
        raise MedreportError(f"Cannot write {out}: {error.strerror}.") from error
    if out.suffix.lower() in _KNOWN and out.suffix.lower() != suffix:
        raise MedreportError(f"The output is a {suffix} file. Name it so, as in {out.with_suffix(suffix)}.")
