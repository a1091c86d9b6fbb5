"""Reads MIMIC-CXR (DICOM) and MIMIC-CXR-JPG, as PhysioNet publishes them, in one folder tree or two."""

import logging
import os
import re
import zipfile
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path

from medreport.data.archives import reading_archive
from medreport.data.headers import find_column
from medreport.data.readers.base import (
    Reading,
    Study,
    check_report_size,
    chosen_sections,
    files_under,
    find_table,
    join_sections,
    parse_view,
    sibling_files,
)
from medreport.data.readers.chexpert_labels import add_labels
from medreport.data.readers.table_columns import first_indication
from medreport.data.sections import parse_indication, parse_sections
from medreport.data.source import Source
from medreport.data.splits import require_split
from medreport.data.tables import decode_text, read_columns, read_table
from medreport.data.threads import thread_map
from medreport.errors import MedreportError
from medreport.progress import progress

log = logging.getLogger(__name__)

_ID_COLUMNS = ("dicom_id", "study_id", "subject_id")
_TEXT_COLUMNS = ("report", "text", "findings", "impression")  # Any of these makes it a user's own table.


def locate(files: list[Path]) -> Path | None:
    """Returns a table that lists MIMIC-CXR's images, preferring the one with the official split."""
    ids = [name.replace("_", "") for name in _ID_COLUMNS]
    with_split = find_table(files, *ids, "split", without=_TEXT_COLUMNS)
    return with_split or find_table(files, *ids, without=_TEXT_COLUMNS)


def read(path: Path, source: Source, unpack_folder: Path) -> Reading:
    """Reads the list of images, and adds the views, dates, labels and reports from the files around it."""
    roots = [Path(root) for root in (source.path, source.images, source.reports) if root]
    files = sibling_files(path) + [file for root in roots for file in files_under(root)]
    by_id = _read_image_list(locate(files) or path, _read_metadata(files))
    studies = list(by_id.values())
    if source.split_by == "date":
        raise MedreportError("MIMIC-CXR's dates are shifted for each patient. Remove `split_by: date`.")
    if source.split_by == "auto" and not source.split_file and not any(study.split for study in studies):
        log.warning("MIMIC-CXR's official split table was not found. It comes with MIMIC-CXR-JPG.")
    if not studies:
        raise MedreportError(f"{path} lists no images. Download it again.")
    # The name matters, since NegBio's table and the radiologists' test labels have the same columns.
    chexpert_files = (file for file in files if "chexpert" in file.name.lower())
    if labels := find_table(chexpert_files, "studyid", "nofinding"):
        add_labels(by_id, labels, "study_id", _parse_id)
    folders = list(dict.fromkeys([path.parent, *(file.parent for file in files), *roots]))
    _add_reports(studies, source, folders, files)
    image_roots = [folder for folder in folders if (folder / "files").is_dir()]
    return Reading(studies, image_roots or [path.parent], chosen_sections(source), study_id=_parse_id)


def _parse_id(text: str) -> str:
    """Returns a study's or patient's number, whether a table, a folder's name or pandas spelt it."""
    return text.strip().lstrip("sp").removesuffix(".0")


def _study_path(study: Study) -> str:
    """Returns the study's folder under `files/`. Its report has the same path, with `.txt` added."""
    return f"p{study.patient[:2]}/p{study.patient}/s{study.id}"


def _read_metadata(files: list[Path]) -> dict[str, tuple[str, str, str]]:
    """Returns each image's view, date and time, or nothing if the metadata table is not among `files`."""
    if not (path := find_table(files, "dicomid", "viewposition")):
        return {}
    frame = read_table(path, expect=[["dicom_id"], ["ViewPosition"]])
    names = [find_column(frame, [name]) for name in ("dicom_id", "ViewPosition", "StudyDate", "StudyTime")]
    columns = (frame[name].tolist() if name else [""] * len(frame) for name in names)
    cached_view = cache(parse_view)
    return {
        image.strip(): (cached_view(position), date.strip(), time.strip())
        for image, position, date, time in zip(*columns, strict=True)
    }


def _read_image_list(path: Path, metadata: dict[str, tuple[str, str, str]]) -> dict[str, Study]:
    """Returns the studies, by id and without their reports, of a table that has a row for each image."""
    has_split = find_table([path], "split") is not None
    studies: dict[str, Study] = {}
    for row, *cells in read_columns(path, [*_ID_COLUMNS, "split"] if has_split else _ID_COLUMNS):
        image, study_id, patient = cells[0].strip(), _parse_id(cells[1]), _parse_id(cells[2])
        split = require_split(cells[3], path, row) if has_split else ""
        if (study := studies.get(study_id)) is None:
            study = studies[study_id] = Study(study_id, patient, row, split=split)
        elif (study.patient, study.split) != (patient, split):
            raise MedreportError(f"{path}, rows {study.row} and {row}: one study has two patients or splits.")
        study.images.append(f"files/{_study_path(study)}/{image}.jpg")
        view, date, time = metadata.get(image, ("", "", ""))
        study.views.append(view)
        if not study.date:
            study.date, study.time = date, time
    return studies


def _add_reports(studies: list[Study], source: Source, folders: list[Path], files: list[Path]) -> None:
    """Gives each study its report and indication. Raises if too many report files are missing."""
    if source.reports:
        files = files_under(Path(source.reports))
        folders = [Path(source.reports), *dict.fromkeys(file.parent for file in files)]
    sections = chosen_sections(source)
    for study, data in zip(studies, _read_report_files(studies, folders, files), strict=True):
        if data is None:
            study.skip_reason = "report file missing"
        else:
            text = decode_text(data, f"Report file number {study.row}", source.encoding)
            study.reports = join_sections(sections, *parse_sections(text))
            study.indication = first_indication(parse_indication(text))
    missing = sum(bool(study.skip_reason) for study in studies)
    if missing > source.max_lost * len(studies):
        raise MedreportError(
            f"{missing:,} of {len(studies):,} MIMIC-CXR report files are missing, more than max_lost "
            f"({source.max_lost:g}). Complete the download, or raise `max_lost`."
        )


def _read_report_files(
    studies: list[Study], folders: list[Path], files: list[Path]
) -> Iterator[bytes | None]:
    """Yields each study's report file, or None if it is missing. A zip is preferred, since it is faster."""
    zips = [file for file in files if file.suffix.lower() == ".zip"]
    for file in zips:
        with reading_archive(file), zipfile.ZipFile(file) as archive:
            member_of = {
                match[1]: member
                for member in archive.infolist()
                if (match := re.search(r"(?:^|/)s(\d+)\.txt$", member.filename))
            }
            if member_of:
                for study in progress(studies, "Reading reports", "files"):
                    yield _report_in_zip(archive, member_of.get(study.id), study)
                return
    sample = studies[:: len(studies) // 200 + 1]
    for folder in (root / inner for root in folders for inner in ("files", "mimic-cxr-reports/files", "")):
        if any((folder / f"{_study_path(study)}.txt").is_file() for study in sample):
            yield from thread_map(partial(_report_in_folder, folder), studies, "Reading reports")
            return
    raise MedreportError(
        "MIMIC-CXR's reports were not found. MIMIC-CXR-JPG has none: download mimic-cxr-reports.zip from "
        "the MIMIC-CXR project, and name the zip or its folder with `reports`."
    )


def _report_in_zip(archive: zipfile.ZipFile, member: zipfile.ZipInfo | None, study: Study) -> bytes | None:
    if member is None:
        return None
    check_report_size(member.file_size, study.row)
    return archive.read(member)


def _report_in_folder(folder: Path, study: Study) -> bytes | None:
    try:
        with open(f"{folder}/{_study_path(study)}.txt", "rb", 0) as stream:  # noqa: PTH123 - pathlib is slow
            check_report_size(os.fstat(stream.fileno()).st_size, study.row)
            return stream.readall()
    except OSError:
        return None
