"""Reads R2Gen's annotation.json, which has lists named train, val and test.

IU X-Ray's has an entry for each study, and MIMIC-CXR's has one for each image.
"""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from medreport.data.readers import iu_xray
from medreport.data.readers.base import Reading, Study, read_head
from medreport.data.readers.patient_column import names_patient
from medreport.data.source import Source
from medreport.data.splits import parse_split
from medreport.data.tables import clean_text, decode_text, read_bytes
from medreport.errors import MedreportError

_IU_ID = re.compile(r"CXR\d+(_|$)")
_MIMIC_IMAGE = re.compile(r"p\d{8}[\\/]s\d{8}[\\/]")


def locate(files: list[Path]) -> Path | None:
    """Returns the first JSON file that is in R2Gen's format."""
    return next((path for path in files if path.suffix.lower() == ".json" and is_annotation(path)), None)


def read(path: Path, source: Source, unpack_folder: Path) -> Reading:
    """Reads an annotation file. Entries that share a study id and a split become one study."""
    if source.sections not in ("auto", "findings"):
        raise MedreportError(f"{path} holds only the findings. Remove `sections`, or use the official files.")
    studies: dict[tuple[str, str], Study] = {}
    any_patient = False
    for row, (split, study_id, entry) in enumerate(entries(path, source.encoding), 1):
        if not {"report", "image_path"} <= entry.keys():
            raise MedreportError(
                f"{path}, entry {row}: R2Gen's entries need `report` and `image_path`. Name other keys as in "
                "--column report=NAME --column image=NAME, or with `columns` in params.yaml."
            )
        if _IU_ID.match(study_id):
            study_id = iu_xray.study_id(study_id)
        patient = entry.get("subject_id") or next((entry[key] for key in entry if names_patient(key)), None)
        any_patient |= bool(patient)
        key = (study_id or f"\0{row}", split)  # Entries without an id stay apart.
        study = studies.setdefault(key, Study(study_id, str(patient or study_id), row, split=split))
        study.images += as_strings(entry["image_path"])
        study.reports = list(dict.fromkeys(study.reports + as_strings(entry["report"])))
    folder = path.parent / "images" if (path.parent / "images").is_dir() else path.parent
    reading = Reading(list(studies.values()), [folder], "findings", names_patients=any_patient)
    # People write their own data in this format too. IU X-Ray's standard split is recognised later.
    reading.published = all(_MIMIC_IMAGE.search(name) for study in reading.studies for name in study.images)
    if all(_IU_ID.match(study_id) for study_id, _ in studies):
        reading.study_id = iu_xray.study_id
        reading.guess_images = iu_xray.images_by_study
        reading.names_patients = True  # Each of its reports is from a different patient.
    elif not reading.published:
        for study in reading.studies:
            study.reports = reading.unwrapper.cell(study.reports, study.row)
    return reading


def is_annotation(path: Path) -> bool:
    """Returns whether a file starts as R2Gen's does, with a list that is named after a split."""
    match = re.match(r'\s*\{\s*"(\w+)"\s*:\s*\[', read_head(path))
    return bool(match and parse_split(match[1]))


def entries(path: Path, encoding: str | None = None) -> Iterator[tuple[str, str, dict[str, Any]]]:
    """Yields the split, the study's id and the fields of each entry. A bare id counts as an entry."""
    if not isinstance(lists := load_json(path, encoding), dict):
        raise MedreportError(f"{path} must hold a JSON object with lists named train, val and test.")
    for key, items in lists.items():
        if not isinstance(items, list):
            continue
        if not (split := parse_split(key)):
            raise MedreportError(f"{path} has a list that is not named train, val or test.")
        for item in items:
            entry = item if isinstance(item, dict) else {"id": item}
            study_id = entry.get("study_id") or entry.get("id")
            yield split, "" if study_id is None else str(study_id).strip(), entry


def load_json(path: Path, encoding: str | None = None) -> Any:
    """Parses a user's JSON file, which may be gzipped and in any encoding."""
    try:
        return json.loads(decode_text(read_bytes(path), str(path), encoding))
    except (ValueError, RecursionError) as error:
        raise MedreportError(f"{path} is not valid JSON: {error}.") from None


def as_strings(value: object) -> list[str]:
    """Returns a JSON value, or the items of a JSON list, as strings, without empty ones such as NaN."""
    items = value if isinstance(value, list) else [value]
    return [str(item) for item in items if item and clean_text(str(item))]
