"""Imposes a split from a file: R2Gen's annotation.json, or a table of studies or patients."""

import logging
from pathlib import Path

from medreport.data.headers import find_column
from medreport.data.patients import canonical_patient
from medreport.data.readers import r2gen
from medreport.data.readers.base import Reading
from medreport.data.readers.table_columns import COLUMN_NAMES
from medreport.data.splits import require_split
from medreport.data.tables import clean_id, read_table
from medreport.errors import MedreportError

log = logging.getLogger(__name__)


def impose_split(reading: Reading, path: Path) -> None:
    """Gives each study the split that the file at `path` names for it, or none.

    A published split still counts as published if the file only chooses among its studies.
    """
    by_patient, rows = _read_split_file(path)
    split_of: dict[str, str] = {}
    for row, name, split in rows:
        key = name if by_patient else reading.study_id(name)
        if name and split and split_of.setdefault(key, split) != split:
            raise MedreportError(
                f"{path}, row {row}: it names again, in another split, what an earlier row did."
            )
    keys = [study.patient if by_patient else study.id for study in reading.studies]
    if by_patient:  # The file may spell an id differently, as when a spreadsheet has dropped its zeros.
        spellings = {canonical_patient(name): name for name in split_of}
        keys = [key if key in split_of else spellings.get(canonical_patient(key), key) for key in keys]
    unit = "patients" if by_patient else "studies"
    absent = split_of.keys() - set(keys)
    if len(absent) == len(split_of):
        raise MedreportError(
            f"{path} names none of this data set's {unit}. Check that both use the same ids."
        )
    if absent:
        log.warning("%s names %d %s that the data set lacks.", path, len(absent), unit)
    for study, key in zip(reading.studies, keys, strict=True):
        if split_of.get(key, study.split) != study.split:
            reading.published = False
        study.split = split_of.get(key, "")


def _read_split_file(path: Path) -> tuple[bool, list[tuple[int, str, str]]]:
    """Returns whether the file names patients, not studies, and the number, id and split of each row."""
    if r2gen.is_annotation(path):
        return False, [(row, name, split) for row, (split, name, _) in enumerate(r2gen.entries(path), 1)]
    frame = read_table(path, expect=[COLUMN_NAMES["split"], COLUMN_NAMES["id"] + COLUMN_NAMES["patient"]])
    study_column = find_column(frame, COLUMN_NAMES["id"])
    ids = frame[study_column or find_column(frame, COLUMN_NAMES["patient"])]
    splits = frame[find_column(frame, COLUMN_NAMES["split"])]
    rows = [
        (row, clean_id(str(name), path, row), require_split(str(split), path, row))
        for row, name, split in zip(frame.index, ids, splits, strict=True)
    ]
    return study_column is None, rows
