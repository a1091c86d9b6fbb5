"""Tells a DICOM file's kind from its header, and reads the text of a Structured Report."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from enum import IntEnum
from pathlib import Path
from typing import Any

GENERATED_BY = "medreport"  # This is the Manufacturer of the reports that `generate` writes.

_STRUCTURED_REPORT = "1.2.840.10008.5.1.4.1.1.88."
# These Structured Reports log a procedure, select images, hold a program's marks, or record a dose.
_NO_REPORTS = tuple(f"{_STRUCTURED_REPORT}{number}" for number in (40, 50, 59, 65, 67, 68, 69, 73, 76))
_SECONDARY_CAPTURE = "1.2.840.10008.5.1.4.1.1.7."
_DIRECTORY = "1.2.840.10008.1.3.10"
_DOCUMENT_MODALITIES = ("SR", "DOC", "KO", "PR", "REG", "AU", "ECG")


class Kind(IntEnum):
    """What a DICOM file holds. Of a study's images, only those of the highest kind are read."""

    DOCUMENT = 0  # such as a dose screen, a scanned form or a DICOMDIR
    REPORT = 1
    CAPTURE = 2  # A secondary capture may be a converted radiograph, or any screenshot.
    RAW_IMAGE = 3  # It is the detector's image, before it is processed for viewing.
    IMAGE = 4


def kind_of(dataset: Any) -> Kind:
    """Returns what a DICOM file holds, by its header alone."""
    sop_class = str(dataset.get("SOPClassUID") or dataset.file_meta.get("MediaStorageSOPClassUID") or "")
    if sop_class.startswith(_STRUCTURED_REPORT) and sop_class not in _NO_REPORTS:
        return Kind.REPORT
    if sop_class == _DIRECTORY or dataset.get("Modality") in _DOCUMENT_MODALITIES:
        return Kind.DOCUMENT
    if not f"{sop_class}.".startswith(_SECONDARY_CAPTURE):
        return Kind.RAW_IMAGE if dataset.get("PresentationIntentType") == "FOR PROCESSING" else Kind.IMAGE
    description = f"{dataset.get('ImageType')} {dataset.get('SeriesDescription')}".upper()
    is_scanned_document = dataset.get("ConversionType") == "SD"
    return Kind.DOCUMENT if is_scanned_document or "DOSE" in description else Kind.CAPTURE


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
    lines = list(_lines(dataset, skip_comments=dataset.get("Manufacturer") == GENERATED_BY))
    headings = [line for line, is_heading in lines if is_heading]
    keeps_headings = headings != ["Findings:"]  # A report that has only findings needs no heading.
    return "\n".join(line for line, is_heading in lines if keeps_headings or not is_heading)


def _lines(parent: Any, *, skip_comments: bool) -> Iterator[tuple[str, bool]]:
    """Yields each line under a content item, and whether it is a heading. Its context is left out."""
    for item in parent.get("ContentSequence") or ():
        name = _meaning(item, "ConceptNameCodeSequence")
        if item.get("RelationshipType") != "CONTAINS" or (skip_comments and name == "Comment"):
            continue
        match item.get("ValueType"):
            case "CONTAINER":
                lines = list(_lines(item, skip_comments=skip_comments))
                yield from [(f"{name}:", True), *lines] if name and lines else lines
            case "TEXT" if item.get("TextValue"):
                # Without a container, only an item's name tells the history from the findings.
                if name not in ("", "Finding") and "SOPClassUID" in parent:
                    yield f"{name}:", True
                yield str(item.TextValue).strip(), False
            case "CODE":
                value = _meaning(item, "ConceptCodeSequence")
                yield (value if name in ("", "Finding") else f"{name}: {value}"), False
            case "NUM" if item.get("MeasuredValueSequence"):
                measured = item.MeasuredValueSequence[0]
                yield (
                    f"{name}: {measured.NumericValue} {_meaning(measured, 'MeasurementUnitsCodeSequence')}",
                    False,
                )


def _meaning(item: Any, sequence: str) -> str:
    codes = item.get(sequence)
    return str(codes[0].get("CodeMeaning") or "") if codes else ""
