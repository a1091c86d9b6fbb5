"""Tells a DICOM file's kind from its header, and reads the text of a Structured Report."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from enum import IntEnum
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Any

GENERATED_BY = "medreport"  # This is the Manufacturer of the reports that `generate` writes.

_FINDINGS = "Findings"  # An item under no other heading is a finding.
_STRUCTURED_REPORT = "1.2.840.10008.5.1.4.1.1.88."
# These Structured Reports log a procedure, select images, hold a program's marks, or record a dose.
_NO_REPORTS = tuple(f"{_STRUCTURED_REPORT}{number}" for number in (40, 50, 59, 65, 67, 68, 69, 73, 76))
_OTHER_TITLE = re.compile(r"(?i)\b(?:dose|measurements?|cad|addendum)\b")
_CAPTURED_DOCUMENT = re.compile(
    r"(?i)\b(?:(?<!low.)dose|forms?|request|requisition|referral|consent|order|report|documents?|paperwork)\b"
)


class Kind(IntEnum):
    """What a DICOM file holds. Of a study's images, only those of the highest kind are read."""

    DOCUMENT = 0  # such as a dose screen, a scanned form or a DICOMDIR
    REPORT = 1
    CAPTURE = 2  # A secondary capture may be a converted radiograph, or any screenshot.
    RAW_IMAGE = 3  # It is the detector's image, before it is processed for viewing.
    IMAGE = 4


def kind_of(dataset: Any) -> Kind:
    """Returns what a DICOM file holds, by its header alone."""
    from pydicom.uid import UID

    sop_class = UID(dataset.get("SOPClassUID") or dataset.file_meta.get("MediaStorageSOPClassUID") or "")
    if sop_class.startswith(_STRUCTURED_REPORT):
        has_other_title = _OTHER_TITLE.search(_meaning(dataset, "ConceptNameCodeSequence"))
        return Kind.DOCUMENT if sop_class in _NO_REPORTS or has_other_title else Kind.REPORT
    if sop_class.keyword and "Image" not in sop_class.keyword:
        return Kind.DOCUMENT
    if "SecondaryCapture" not in sop_class.keyword:
        return Kind.RAW_IMAGE if dataset.get("PresentationIntentType") == "FOR PROCESSING" else Kind.IMAGE
    is_paper = dataset.get("ConversionType") == "SD" or dataset.get("Modality") == "DOC"
    description = f"{dataset.get('ImageType')} {dataset.get('SeriesDescription')}"
    return Kind.DOCUMENT if is_paper or _CAPTURED_DOCUMENT.search(description) else Kind.CAPTURE


def choose_images(headers: Mapping[Path, Any]) -> list[Path]:
    """Returns the files that hold each study's own images, and no dose screen, form, report or DICOMDIR."""
    kinds = {file: kind_of(header) for file, header in headers.items()}
    studies = {file: header.get("StudyInstanceUID") or file for file, header in headers.items()}
    best: dict[object, Kind] = defaultdict(lambda: Kind.CAPTURE)
    for file, kind in kinds.items():
        best[studies[file]] = max(best[studies[file]], kind)
    return [file for file, kind in kinds.items() if kind == best[studies[file]]]


def study_id(dataset: Any) -> str:
    """Returns a study's accession number, or else its UID."""
    return str(dataset.get("AccessionNumber") or dataset.get("StudyInstanceUID") or "").strip()


def report_text(dataset: Any) -> str:
    """Returns the text of a Structured Report, with a line for each heading and each item."""
    items = list(_items(dataset, _FINDINGS))
    if dataset.get("Manufacturer") == GENERATED_BY:  # Its comments are notices, and no part of the report.
        items = [(heading, text) for heading, text in items if heading != "Comment"]
    needs_headings = any(heading != _FINDINGS for heading, _ in items)
    lines = []
    for heading, section in groupby(items, key=itemgetter(0)):
        lines += [f"{heading}:"] if needs_headings else []
        lines += [text for _, text in section]
    return "\n".join(lines)


def _items(parent: Any, heading: str) -> Iterator[tuple[str, str]]:
    """Yields the heading and the text of each item that a container holds. Its context is left out."""
    for item in parent.get("ContentSequence") or ():
        if item.get("RelationshipType") != "CONTAINS":
            continue
        name = _meaning(item, "ConceptNameCodeSequence")
        is_named = name not in ("", "Finding")
        if item.get("ValueType") == "CONTAINER":
            yield from _items(item, name or heading)
        elif item.get("ValueType") == "TEXT" and (text := _value(item)):
            yield name if is_named else heading, text
        elif value := _value(item):
            # A code's children may deny it, as in "Pneumothorax: Absent".
            details = ", ".join(filter(None, map(_value, item.get("ContentSequence") or ())))
            yield heading, ": ".join(filter(None, [name if is_named else "", value, details]))


def _value(item: Any) -> str:
    """Returns an item's text, code or measurement in words, or "" if it holds none, as an image does."""
    for measured in item.get("MeasuredValueSequence") or ():
        return f"{measured.get('NumericValue')} {_meaning(measured, 'MeasurementUnitsCodeSequence')}"
    return str(item.get("TextValue") or "").strip() or _meaning(item, "ConceptCodeSequence")


def _meaning(item: Any, sequence: str) -> str:
    codes = item.get(sequence)
    return str(codes[0].get("CodeMeaning") or "") if codes else ""
