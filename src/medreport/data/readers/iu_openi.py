"""IU X-Ray as Open-i publishes it: an XML file per report and a flat folder of PNGs, packed or not."""

import re
from collections.abc import Iterator
from pathlib import Path

from defusedxml import DefusedXmlException, ElementTree

from medreport.data.archives import is_archive, members
from medreport.data.readers import iu
from medreport.data.readers.base import Reading, Study, beside, check_report_size, chosen_sections, head
from medreport.data.source import Source


def locate(files: list[Path]) -> Path | None:
    for path in files:
        if path.suffix.lower() == ".xml" and "<ecitation" in head(path):
            return path
        if is_archive(path) and _holds(path, ".xml"):
            return path
    return None


def read(path: Path, source: Source) -> Reading:
    sections = chosen_sections(source)
    studies = [_study(data, name, row, sections) for row, name, data in _documents(path)]
    studies.sort(key=lambda study: (len(study.id), study.id))
    folder = path.parent
    if not is_archive(path):  # the reports unpack into a folder of their own, beside the images
        given = Path(source.path or folder)
        folder = given if given in folder.parents else folder.parent if _only_xml(path) else folder
    packed = [each for each in beside(folder / "_") if is_archive(each) and _holds(each, ".png")]
    return Reading(studies, [folder, *packed], sections, iu.study_id)


def _only_xml(path: Path) -> bool:
    return all(each.suffix.lower() == ".xml" for each in path.parent.iterdir())


def _holds(archive: Path, suffix: str) -> bool:
    names = (name.lower() for _, (name, _, _) in zip(range(5), members(archive), strict=False))
    return any(re.search(rf"(^|/)(cxr.*|\d+)\{suffix}$", name) for name in names)


def _documents(path: Path) -> Iterator[tuple[int, str, bytes]]:
    if is_archive(path):
        inside = (member for member in members(path) if member[0].lower().endswith(".xml"))
        for row, (name, size, stream) in enumerate(inside, 1):
            check_report_size(size, row)
            yield row, name, stream.read()
    else:
        for row, file in enumerate((each for each in beside(path) if each.suffix.lower() == ".xml"), 1):
            check_report_size(file.stat().st_size, row)
            yield row, file.name, file.read_bytes()


def _study(data: bytes, name: str, row: int, sections: str) -> Study:
    fallback = iu.study_id(Path(name).stem)
    try:
        root = ElementTree.fromstring(data.lstrip())
    except DefusedXmlException:
        return Study(fallback, fallback, row, skip="XML that declares entities, which are never expanded")
    except (ElementTree.ParseError, ValueError, LookupError):
        return Study(fallback, fallback, row, skip="XML truncated or damaged")
    texts = {
        part.get("Label", "").upper(): "".join(part.itertext())
        for part in root.iterfind(".//{*}AbstractText")
    }
    study = iu.study(
        next((each.get("id", "") for each in root.iterfind("{*}uId")), fallback),
        row,
        sections,
        texts.get("FINDINGS", ""),
        texts.get("IMPRESSION", ""),
        [term.text or "" for term in root.iterfind("{*}MeSH/{*}major")],
        texts.get("INDICATION", ""),
    )
    study.images = [f"{image.get('id')}.png" for image in root.iterfind("{*}parentImage") if image.get("id")]
    return study
