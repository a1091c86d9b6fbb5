"""What the three forms of IU X-Ray share, so that they agree."""

import re
import unicodedata

from medreport.data.readers.base import Study, pick
from medreport.data.readers.table import indication_of


def study_id(name: str) -> str:
    """`CXR12` for 12, CXR12 and CXR12_IM-0133."""
    found = re.match(r"(?:CXR)?(\d{1,9})(?:_|\.0$|$)", name.strip(), re.IGNORECASE)
    return f"CXR{int(found[1])}" if found else name.strip()


def study(
    name: str, row: int, sections: str, findings: str, impression: str, mesh: list[str], indication: str = ""
) -> Study:
    """Each report is from a different patient. It is normal if its only MeSH term says so."""
    parts = unicodedata.normalize("NFKC", ";".join(mesh)).split(";")
    terms = [" ".join(term.split()) for term in parts if term.strip()]
    return Study(
        id=study_id(name),
        patient=study_id(name),
        row=row,
        reports=pick(sections, findings, impression),
        normal=[term.lower().rstrip(".") for term in terms] == ["normal"] if terms else None,
        extra={"mesh": ";".join(terms)},
        indication=indication_of(indication),
        impression=impression,
    )


def images_by_study(files: list[str]) -> dict[str, list[str]]:
    """Groups files named as Open-i or Kaggle name them, for R2Gen's ids, which name only the study."""
    groups: dict[str, dict[str, str]] = {}
    for file in files:
        if found := re.search(r"(?:^|[\\/])(?:CXR)?(\d+)_([^\\/.]*IM-[\d-]+)\.[^\\/]+$", file):
            groups.setdefault(study_id(found[1]), {}).setdefault(found[2], file)
    return {name: [images[key] for key in sorted(images)] for name, images in groups.items()}
