"""Recognises IU X-Ray by short one-way fingerprints of its reports, which `iu_xray.csv` lists.

`python -m medreport.data.public_data` remakes that file.
"""

import csv
import hashlib
import re
from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path
from typing import Final

import pandas as pd

from medreport.data.plain_text.hospitals import without_html
from medreport.data.studies import SPLITS
from medreport.files import digest

FINGERPRINTS = Path(__file__).with_name("iu_xray.csv")
SECTIONS: Final = ("findings", "impression", "both")
# Each part of R2Gen's split (Chen et al., 2020) has this size, and its findings this `split_fingerprint`.
PAPERS_SPLIT = {
    "train": (2069, "4098194171a7fc95"),
    "val": (296, "6a036ceec0e666f0"),
    "test": (590, "f1c0267a0b739d75"),
}
# Any clinic may write a few of IU's stock phrases. This many different reports are no coincidence.
DISTINCT_REPORTS_WITHOUT_IDS = 100


def fingerprint(report: str) -> str:
    """Returns a short hash of a report, ignoring the case, spacing and marks in which copies differ."""
    letters = re.sub(r"[\W_]", "", without_html(report).lower())
    return hashlib.sha256(letters.encode()).hexdigest()[:8] if letters else ""


def is_iu_xray(studies: pd.DataFrame) -> bool:
    """Returns whether every report is one of IU X-Ray's.

    In a small table, each must have its own study id too.
    """
    numbers_of = _numbers_by_fingerprint()
    distinct = set()
    ids_agree = True
    for study, reports in zip(studies["id"], studies["reports"], strict=True):
        for report_fingerprint in map(fingerprint, reports):
            if report_fingerprint not in numbers_of:
                return False
            distinct.add(report_fingerprint)
            ids_agree = ids_agree and study_number(study) in numbers_of[report_fingerprint]
    return bool(distinct) and (ids_agree or len(distinct) >= DISTINCT_REPORTS_WITHOUT_IDS)


def is_papers_split(studies: pd.DataFrame, splits: Sequence[str] = SPLITS) -> bool:
    """Returns whether each of `splits` holds exactly the findings that R2Gen's split of IU X-Ray gives it."""
    for split in splits:
        size, expected = PAPERS_SPLIT[split]
        reports = studies.loc[studies["split"] == split, "reports"]
        if len(reports) != size or split_fingerprint(map(" ".join, reports)) != expected:
            return False
    return True


def split_fingerprint(reports: Iterable[str]) -> str:
    """Returns one fingerprint for a split's reports, in whatever order they come."""
    return digest(sorted(map(fingerprint, reports)))


def study_number(study: str) -> str:
    """Returns "12" for the ids 12, CXR12 and CXR12_IM-0133, and "" for an id of another form."""
    match = re.match(r"(?:CXR)?0*(\d+)(?:_|$)", study, re.IGNORECASE)
    return match[1] if match else ""


@cache
def _numbers_by_fingerprint() -> dict[str, set[str]]:
    """Returns, for each fingerprint in `iu_xray.csv`, the numbers of the studies that have that text."""
    numbers: dict[str, set[str]] = {}
    for row in csv.DictReader(FINGERPRINTS.read_text(encoding="ascii").splitlines()):
        for section in SECTIONS:
            if row[section]:
                numbers.setdefault(row[section], set()).add(row["number"])
    return numbers
