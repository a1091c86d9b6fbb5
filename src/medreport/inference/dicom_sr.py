"""Saves one study's report as a DICOM Structured Report, with the codes of PS3.16's TID 2000."""

import warnings
from importlib.metadata import version
from pathlib import Path
from typing import Any

import highdicom as hd
from pydicom import Dataset, dcmread
from pydicom.sr.coding import Code
from pydicom.uid import generate_uid
from pydicom.valuerep import DA, TM

from medreport.data.dicom_documents import GENERATED_BY
from medreport.data.images import is_dicom_file, read_dicom
from medreport.data.outputs import check_writable
from medreport.data.sentences import split_sentences
from medreport.errors import MedreportError
from medreport.inference.batch_generation import StudyResult
from medreport.inference.study import check_headers, read_header
from medreport.notices import NOTICE, UNFAMILIAR
from medreport.privacy import private_output

_REPORT = Code("18748-4", "LN", "Diagnostic Imaging Report")
_FINDINGS = Code("59776-5", "LN", "Findings")
_FINDING = Code("121071", "DCM", "Finding")
_COMMENT = Code("121106", "DCM", "Comment")
_SOURCE = Code("121112", "DCM", "Source of Measurement")
_DEVICE = hd.sr.CodedConcept("121007", "DCM", "Device")
_CONTAINS = "CONTAINS"  # the relationship of an item to its container
_REQUIRED_UIDS = ("StudyInstanceUID", "SeriesInstanceUID", "SOPClassUID", "SOPInstanceUID")
# The standard lets these be empty, and anonymisers leave them out.
_MAY_BE_EMPTY = (
    "PatientID", "PatientName", "PatientBirthDate", "PatientSex", "AccessionNumber", "StudyID", "StudyDate",
    "StudyTime", "ReferringPhysicianName",
)  # fmt: skip


def check_structured_report(images: list[Path], out: Path) -> None:
    """Raises `MedreportError` if no report can be tied to these images, or `out` must not be overwritten.

    It is called before the model is loaded, so that a mistake costs no time.
    """
    check_writable(out, "report.dcm")
    headers = [_read_source_header(image) for image in images]
    if out.is_file() and out.stat().st_size:
        existing: Any = dcmread(out, stop_before_pixels=True, force=True) if is_dicom_file(out) else {}
        is_ours = existing.get("Modality") == "SR" and existing.get("Manufacturer") == GENERATED_BY
        if not is_ours or existing.get("VerificationFlag") == "VERIFIED":
            raise MedreportError(
                f"This command did not write {out}, so it will not overwrite it. Choose another name."
            )
        if existing.get("StudyInstanceUID") != headers[0].StudyInstanceUID:
            raise MedreportError(f"{out} is the report of another study. Choose another name.")
    check_headers([read_header(image) for image in images])


def save_structured_report(result: StudyResult, out: Path) -> None:
    """Saves the report as a new series of its images' study, marked unverified, preliminary and partial."""
    headers = [_read_source_header(Path(image)) for image in result.images]
    evidence = list({header.SOPInstanceUID: header for header in headers}.values())
    content = _content_tree(result, evidence)
    warnings.filterwarnings("ignore", module="highdicom")  # Its warnings quote the patient's name.
    try:
        report = hd.sr.EnhancedSR(
            evidence,
            content,
            series_instance_uid=hd.UID(),
            series_number=9001,
            sop_instance_uid=hd.UID(),
            instance_number=1,
            manufacturer=GENERATED_BY,
            software_versions=version("medreport"),
            series_description="Research report. No diagnosis.",
            specific_character_set="ISO_IR 192",
            is_complete=False,
            is_final=False,
            is_verified=False,
        )
    except (ValueError, TypeError) as error:  # Its message may quote the patient's details.
        raise MedreportError(
            "The image's DICOM header breaks the standard, so no report can join it."
        ) from error
    with private_output(out) as scratch:
        report.save_as(scratch)


def _content_tree(result: StudyResult, evidence: list[Dataset]) -> Dataset:
    """Returns the document's content: its observer, its caveats, and its sentences with their images."""
    comments = [NOTICE]
    if result.unfamiliar:
        comments.append(f"An image is {UNFAMILIAR}.")
    if result.cut_off:
        comments.append("The report reached the model's length limit before its end.")
    findings = [
        hd.sr.TextContentItem(_FINDING, text, _CONTAINS) for text in split_sentences(result.report or "")
    ]
    images = [
        hd.sr.ImageContentItem(_SOURCE, image.SOPClassUID, image.SOPInstanceUID, relationship_type=_CONTAINS)
        for image in evidence
    ]
    device_uid = generate_uid(entropy_srcs=[GENERATED_BY, version("medreport")])
    device = hd.sr.DeviceObserverIdentifyingAttributes(device_uid, name=GENERATED_BY)
    items = [
        *hd.sr.ObserverContext(_DEVICE, device),
        *(hd.sr.TextContentItem(_COMMENT, text, _CONTAINS) for text in comments),
        _container(_FINDINGS, [*findings, *images], _CONTAINS),
    ]
    return _container(_REPORT, items)


def _container(name: Code, items: list[Any], relationship: str | None = None) -> Dataset:
    """Returns a content item that holds `items` under the heading `name`."""
    container = hd.sr.ContainerContentItem(name, is_content_continuous=False, relationship_type=relationship)
    container.ContentSequence = hd.sr.ContentSequence(items)
    return container


def _read_source_header(path: Path) -> Dataset:
    """Returns the header of an image that a report refers to, with its invalid optional values emptied."""
    if not is_dicom_file(path):
        raise MedreportError(
            f"A DICOM report is tied to DICOM images, and {path} is none. Use --out reports.csv."
        )
    header: Any = read_dicom(path)
    if missing := [keyword for keyword in _REQUIRED_UIDS if not header.get(keyword)]:
        raise MedreportError(f"{path} has no {missing[0]}, so no DICOM report can be tied to it.")
    header.decode()
    for keyword in _MAY_BE_EMPTY:
        value = header.get(keyword)
        setattr(header, keyword, value if _is_valid_value(keyword, value) else None)
    return header


def _is_valid_value(keyword: str, value: Any) -> bool:
    """Returns whether the standard allows a value. Anonymisers write the sex U and the date 00000000."""
    if keyword == "PatientSex":
        return value in ("M", "F", "O")
    try:
        if keyword.endswith("Date"):
            DA(value)
        elif keyword.endswith("Time"):
            TM(value)
    except ValueError:
        return False
    return True
