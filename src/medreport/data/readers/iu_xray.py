"""Reads IU X-Ray in two forms, which give the same studies. `r2gen.py` reads a third.

Kaggle holds one table of reports, and one of file names and views. Open-i publishes an XML file for each
report and a flat folder of PNGs, packed or not.
"""

import re
import unicodedata
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from defusedxml import DefusedXmlException, ElementTree

from medreport.data.archives import is_archive, members
from medreport.data.readers.base import (
    Reading,
    Study,
    check_report_size,
    chosen_sections,
    files_by_depth,
    find_table,
    join_sections,
    parse_view,
    read_head,
    sibling_files,
)
from medreport.data.readers.table_columns import first_indication
from medreport.data.source import Source
from medreport.data.tables import clean_id, read_columns

_REPORT_COLUMNS = ("uid", "findings", "impression", "mesh")
_PROJECTION_COLUMNS = ("uid", "filename", "projection")


def locate_kaggle(files: list[Path]) -> Path | None:
    """Returns Kaggle's table of reports, provided that its table of projections lies beside it."""
    reports = find_table(files, "uid", "findings", without=["filename"])
    reports = reports or find_table(files, "uid", "mesh", without=["filename"])
    return reports if reports and _find_projections(reports) else None


def read_kaggle(path: Path, source: Source, unpack_folder: Path) -> Reading:
    """Reads Kaggle's table of reports, and takes each study's images from the table of projections."""
    sections = chosen_sections(source)
    columns = [*_REPORT_COLUMNS, "indication"] if find_table([path], "indication") else _REPORT_COLUMNS
    studies = [
        make_study(
            clean_id(uid, path, row), row, sections, findings, impression, mesh.split(";"), *indication
        )
        for row, uid, findings, impression, mesh, *indication in read_columns(path, columns, source.encoding)
    ]
    first_with_id = {study.id: study for study in reversed(studies)}
    projections = _find_projections(path)
    assert projections is not None
    for _, uid, name, projection in read_columns(projections, _PROJECTION_COLUMNS, source.encoding):
        if (study := first_with_id.get(study_id(uid))) and name.strip():
            study.images.append(name.strip())
            study.views.append(parse_view(projection))
    return Reading(studies, [path.parent], sections, study_id=study_id)


def locate_openi(files: list[Path]) -> Path | None:
    """Returns one of Open-i's XML reports, or the archive that holds them all."""
    for path in files:
        if _is_xml(path) and "<ecitation" in read_head(path):
            return path
        if _is_openi_archive(path, ".xml"):
            return path
    return None


def read_openi(path: Path, source: Source, unpack_folder: Path) -> Reading:
    """Reads the XML reports in the archive `path`, or in the same folder as the report `path`."""
    sections = chosen_sections(source)
    studies = [_parse_xml(data, name, row, sections) for row, name, data in _xml_files(path)]
    studies.sort(key=lambda study: (len(study.id), study.id))
    folder = _openi_image_folder(path, source)
    archives = [file for file in next(files_by_depth(folder)) if _is_openi_archive(file, ".png")]
    return Reading(studies, [folder, *archives], sections, study_id=study_id)


def study_id(name: str) -> str:
    """Returns "CXR12" for 12, CXR12 and CXR12_IM-0133, and any other name as it is."""
    match = re.match(r"(?:CXR)?(\d{1,9})(?:_|\.0$|$)", name.strip(), re.IGNORECASE)
    return f"CXR{int(match[1])}" if match else name.strip()


def make_study(
    name: str, row: int, sections: str, findings: str, impression: str, mesh: list[str], indication: str = ""
) -> Study:
    """Returns a study without its images. It is normal if its only MeSH term says so."""
    parts = unicodedata.normalize("NFKC", ";".join(mesh)).split(";")
    terms = [" ".join(term.split()) for term in parts if term.strip()]
    return Study(
        id=study_id(name),
        patient=study_id(name),  # Each report is from a different patient.
        row=row,
        reports=join_sections(sections, findings, impression),
        normal=[term.lower().rstrip(".") for term in terms] == ["normal"] if terms else None,
        extra={"mesh": ";".join(terms)},
        indication=first_indication(indication),
        impression=impression,
    )


def images_by_study(files: list[str]) -> dict[str, list[str]]:
    """Groups files that have Open-i's or Kaggle's names by study, since R2Gen's ids name only the study."""
    groups: dict[str, dict[str, str]] = {}
    for file in files:
        if match := re.search(r"(?:^|[\\/])(?:CXR)?(\d+)_([^\\/.]*IM-[\d-]+)\.[^\\/]+$", file):
            groups.setdefault(study_id(match[1]), {}).setdefault(match[2], file)
    return {study: [images[key] for key in sorted(images)] for study, images in groups.items()}


def _find_projections(reports: Path) -> Path | None:
    """Returns Kaggle's table of file names and views, if it lies beside the table of reports."""
    others = [path for path in sibling_files(reports) if path != reports]
    return find_table(others, "uid", "projection") or find_table(others, "uid", "filename")


def _is_xml(path: Path) -> bool:
    return path.suffix.lower() == ".xml"


def _is_openi_archive(path: Path, suffix: str) -> bool:
    """Returns whether `path` is an archive that starts with files of this suffix, named as Open-i's are."""
    if not is_archive(path):
        return False
    pattern = rf"(^|/)(cxr.*|\d+){re.escape(suffix)}$"
    return any(re.search(pattern, member.name.lower()) for member in islice(members(path), 5))


def _openi_image_folder(path: Path, source: Source) -> Path:
    """Returns the folder under which the images lie, given one XML report or the reports' archive."""
    folder = path.parent
    if is_archive(path):
        return folder
    source_folder = Path(source.path or folder)
    if source_folder in folder.parents:
        return source_folder
    # The reports unpack into a folder of their own, beside the images.
    return folder.parent if all(map(_is_xml, folder.iterdir())) else folder


def _xml_files(path: Path) -> Iterator[tuple[int, str, bytes]]:
    """Yields the number, name and content of each XML file in an archive, or beside one of them."""
    if is_archive(path):
        xml_members = (member for member in members(path) if member.name.lower().endswith(".xml"))
        for row, member in enumerate(xml_members, 1):
            check_report_size(member.size, row)
            yield row, member.name, member.content.read()
    else:
        for row, file in enumerate(filter(_is_xml, sibling_files(path)), 1):
            check_report_size(file.stat().st_size, row)
            yield row, file.name, file.read_bytes()


def _parse_xml(data: bytes, name: str, row: int, sections: str) -> Study:
    """Returns the study in one of Open-i's XML files. A file that cannot be parsed gives a skipped study."""
    file_id = study_id(Path(name).stem)
    try:
        root = ElementTree.fromstring(data.lstrip())
    except DefusedXmlException:
        return Study(
            file_id, file_id, row, skip_reason="XML that declares entities, which are never expanded"
        )
    except (ElementTree.ParseError, ValueError, LookupError):
        return Study(file_id, file_id, row, skip_reason="XML truncated or damaged")
    texts = {
        part.get("Label", "").upper(): "".join(part.itertext())
        for part in root.iterfind(".//{*}AbstractText")
    }
    study = make_study(
        name=next((uid.get("id", "") for uid in root.iterfind("{*}uId")), file_id),
        row=row,
        sections=sections,
        findings=texts.get("FINDINGS", ""),
        impression=texts.get("IMPRESSION", ""),
        mesh=[term.text or "" for term in root.iterfind("{*}MeSH/{*}major")],
        indication=texts.get("INDICATION", ""),
    )
    study.images = [f"{image.get('id')}.png" for image in root.iterfind("{*}parentImage") if image.get("id")]
    return study
