"""Reads a folder of DICOM files in which each study has its report as a Structured Report."""

from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

from medreport.data.archives import is_archive
from medreport.data.dicom_documents import GENERATED_BY, Kind, choose_images, kind_of, report_text, study_id
from medreport.data.image_files import ImageFinder
from medreport.data.images import read_dicom_header
from medreport.data.plain_text.unwrapper import Unwrapper
from medreport.data.readers.base import Reading, Study, join_sections
from medreport.data.sections import parse_indication, parse_sections
from medreport.data.source import Source

_MAX_PROBED_FILES = 200  # Every study has a report, so one lies among so many files.


def locate(files: list[Path]) -> Path | None:
    """Returns a Structured Report among the files, if there is one."""
    candidates = [file for file in files if file.suffix.lower() not in (".png", ".jpg", ".jpeg", ".csv")]
    return next(
        (file for file in candidates[:_MAX_PROBED_FILES] if _is_report(read_dicom_header(file))), None
    )


def read(path: Path, source: Source, unpack_folder: Path) -> Reading:
    """Returns each study's images with its report. Of several, a verified one and then the longest wins."""
    root = Path(source.path or path)
    root = unpack_folder if is_archive(root) else root if root.is_dir() else root.parent
    files = map(Path, ImageFinder([root, *([Path(source.images)] if source.images else [])], ()).files)
    headers_of: dict[str, dict[Path, Any]] = defaultdict(dict)
    for file in files:
        if (header := read_dicom_header(file)) is not None and header.get("StudyInstanceUID"):
            headers_of[header.StudyInstanceUID][file] = header

    unwrapper = Unwrapper()
    sections = "report" if source.sections == "auto" else source.sections
    studies = []
    # Some anonymisers give every study the same accession number.
    studies_with = Counter(
        name for headers in headers_of.values() for name in {*map(study_id, headers.values())}
    )
    for row, (uid, headers) in enumerate(headers_of.items(), 1):
        reports = sorted(filter(_is_report, headers.values()), key=_precedence)
        header = reports[-1] if reports else next(iter(headers.values()))
        text = unwrapper(report_text(header), row)
        name = study_id(header) if studies_with[study_id(header)] == 1 else uid
        study = Study(name, str(header.get("PatientID") or name), row)
        study.images = list(map(str, choose_images(headers)))
        study.reports = [text] if sections == "report" else join_sections(sections, *parse_sections(text))
        study.indication = parse_indication(text)
        study.date, study.time = (str(header.get(keyword) or "") for keyword in ("StudyDate", "StudyTime"))
        studies.append(study)
    return Reading(studies, [root], sections, unwrapper=unwrapper)


def _is_report(header: Any) -> bool:
    """Returns whether a header is that of a report. One that a model generated must never be learnt from."""
    return (
        header is not None and kind_of(header) == Kind.REPORT and header.get("Manufacturer") != GENERATED_BY
    )


def _precedence(header: Any) -> tuple[bool, int]:
    """Ranks a study's reports. The latest would often be a mere note, such as that a doctor was called."""
    return header.get("VerificationFlag") == "VERIFIED", len(report_text(header))
