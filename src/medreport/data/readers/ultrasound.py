"""Reads one organ of the ultrasound set of Li et al. (IEEE TMI, 2025), whose reports are in Chinese."""

from functools import partial
from pathlib import Path

from medreport.data.readers.base import Reader, Reading, Study, sibling_files
from medreport.data.readers.r2gen import as_strings, entries
from medreport.data.source import Source
from medreport.data.tables import clean_id
from medreport.errors import MedreportError

# Each format's organ, as the authors' files name it.
ORGANS = {"ultrasound_thyroid": "Thyroid", "ultrasound_breast": "Mammary", "ultrasound_liver": "Liver"}


def reader(organ: str) -> Reader[Path]:
    """Returns the reader of one of the `ORGANS`."""
    return Reader(partial(_locate, organ), partial(_read, organ), has_published_split=True)


def _locate(organ: str, files: list[Path]) -> Path | None:
    return next((file for file in files if file.name.lower() == f"new_{organ.lower()}2.json"), None)


def _read(organ: str, path: Path, source: Source, unpack_folder: Path) -> Reading:
    """Reads an organ's file. Its `labels` seem to number clusters of text, so they are not kept."""
    if source.sections not in ("auto", "findings"):
        raise MedreportError(f"{path} holds only the findings. Remove `sections`.")
    present = [name for name, each in ORGANS.items() if _locate(each, list(sibling_files(path)))]
    if len(present) > 1 and source.format == "auto" and not path.samefile(source.path or path):
        raise MedreportError(f"{source.path} holds several organs. Choose a format: {', '.join(present)}.")
    studies = []
    for row, (split, _, entry) in enumerate(entries(path, source.encoding), 1):
        if not {"uid", "finding", "image_path"} <= entry.keys():
            raise MedreportError(f"{path}, entry {row}: it needs `uid`, `finding` and `image_path`.")
        uid = "" if entry["uid"] is None else clean_id(str(entry["uid"]), path, row)
        images, reports = as_strings(entry["image_path"]), as_strings(entry["finding"])
        studies.append(Study(uid, uid, row, images, reports=reports, split=split))
    images_folder = path.parent / f"{organ}_report"
    return Reading(studies, [images_folder], "findings", names_patients=False)
