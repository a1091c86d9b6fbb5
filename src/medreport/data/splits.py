"""Assigns studies to train, val and test, keeping each patient in one of them."""

import datetime
import hashlib
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path

from medreport.data.readers.base import Study
from medreport.errors import MedreportError

PROMOTION = "promotion"  # the split on which a retrain's model meets the champion

_SPELLINGS = {
    "train": ("train", "training"),
    "val": ("val", "valid", "validate", "validation", "dev"),
    "test": ("test", "testing"),
}
_SPLIT_OF = {spelling: split for split, spellings in _SPELLINGS.items() for spelling in spellings}
_YEAR_FIRST = re.compile(r"(\d{4})(?:[-/.](\d\d?)[-/.](\d\d?)|(\d\d)(\d\d))(?!\d)")


def split_name(text: str) -> str:
    """train, val or test for any usual spelling, otherwise nothing."""
    return _SPLIT_OF.get(unicodedata.normalize("NFKC", text).strip(" \t\r\n.").lower(), "")


def split_in(name: str) -> str:
    """The split that a file's name mentions, if any."""
    return next(filter(None, map(split_name, re.split(r"[\W_]", name))), "")


def checked_split(text: str, path: Path, row: int) -> str:
    split = split_name(text)
    if text.strip() and not split:
        raise MedreportError(f"{path}, row {row}: the split must be one of {', '.join(_SPLIT_OF)}.")
    return split


def split_by_patient(studies: Sequence[Study], shares: Sequence[float]) -> None:
    """A patient's split depends on their id alone, so it stays when more data arrives."""
    for study in studies:
        place = _place(study.patient)
        study.split = "train" if place < shares[0] else "val" if place < shares[0] + shares[1] else "test"


def split_by_date(studies: Sequence[Study], shares: Sequence[float], date_format: str | None) -> None:
    """Trains on the earliest studies and tests on the latest. A day and a patient each stay whole."""
    if not any(study.date for study in studies):
        raise MedreportError("`split_by: date` needs a table with dates. Name the column in `columns`.")
    dated = sorted(((study_day(s, date_format), s) for s in studies if s.date), key=lambda pair: pair[0])
    ends = round(shares[0] * len(dated)), round((shares[0] + shares[1]) * len(dated))
    of_day: dict[datetime.date, str] = {}
    of_patient: dict[str, str] = {}
    for rank, (day, study) in enumerate(dated):
        study.split = of_day.setdefault(
            day, "train" if rank < ends[0] else "val" if rank < ends[1] else "test"
        )
        if of_patient.setdefault(study.patient, study.split) != study.split:
            study.skip = "patient already seen in an earlier split"
    for study in studies:
        if not study.date:
            study.skip = "no date"


def carve_validation(studies: Sequence[Study], shares: Sequence[float]) -> bool:
    """Move some training patients, at least one, to val if it is empty. Says whether it did."""
    places = {study.patient: _place(study.patient) for study in studies if study.split == "train"}
    if len(places) < 2 or not shares[1] or any(study.split == "val" for study in studies):
        return False
    bound = max(shares[1] / (shares[0] + shares[1]), min(places.values()))
    for study in studies:
        if study.split == "train" and places[study.patient] <= bound:
            study.split = "val"
    return True


def set_aside(studies: Sequence[Study], share: float) -> None:
    """Move that share of the train and val patients to the promotion set. The test split stays whole."""
    for study in studies:
        if study.split in ("train", "val") and promotion_place(study.patient) < share:
            study.split = PROMOTION


def promotion_place(patient: str) -> float:
    """Unrelated to the patient's split, and set by their id alone: a larger share only adds patients."""
    return _place(f"{PROMOTION}:{patient}")


def across_splits(pairs: Sequence[tuple[str, str]]) -> set[str]:
    """Of (key, split) pairs, the keys that lie in more than one split."""
    first: dict[str, str] = {}
    return {key for key, split in pairs if first.setdefault(key, split) != split}


def _place(patient: str) -> float:
    """A number from 0 up to 1 that is the same on every machine."""
    return int.from_bytes(hashlib.sha256(patient.encode()).digest()[:6]) / 2**48


def study_day(study: Study, date_format: str | None) -> datetime.date:
    try:
        if date_format:
            return datetime.datetime.strptime(study.date, date_format).date()
        if found := _YEAR_FIRST.match(study.date):
            return datetime.date(*(int(part) for part in found.groups() if part))
    except (ValueError, re.error):
        pass
    raise MedreportError(
        f"Row {study.row}: the date does not read as {date_format or 'year, month, day'}. "
        "Say how dates are written, as in `date_format: '%d/%m/%Y'`."
    )
