"""The studies in a table or a folder. They need no reports."""

import logging
from collections import defaultdict
from pathlib import Path

from medreport.data.finder import IMAGE_SUFFIXES, Finder, without_suffix
from medreport.data.images import MISSING, is_dicom_file
from medreport.data.readers.table import TABLE_SUFFIXES, read_images
from medreport.data.source import Source
from medreport.data.studies import is_studies, read_studies
from medreport.errors import MedreportError
from medreport.inference.study import Study, study_of
from medreport.settings import build

MAX_VIEWS = 8  # a folder with more images is no single study
OVERLAY_SUFFIX = ".gradcam.png"
_ROLES = ("id", "image", "view")

log = logging.getLogger(__name__)


def lists_studies(path: Path) -> bool:
    return path.is_dir() or path.suffix.lower() in TABLE_SUFFIXES


def list_studies(
    path: Path, images: Path | None = None, columns: dict[str, str] | None = None
) -> list[Study]:
    """A table's images are looked for beside it, or in the folder `images`. `columns` maps roles to names."""
    if path.is_dir() or is_studies(path):
        if images or columns:
            raise MedreportError(f"--images and --column are for a table of your own, which {path} is not.")
        studies = _in_folder(path) if path.is_dir() else _ingested(path)
    else:
        studies = _in_table(path, images or path.parent, columns or {})
    if not studies:
        raise MedreportError(f"{path} holds no images.")
    return studies


def _ingested(path: Path) -> list[Study]:
    rows = read_studies(path)[["id", "images", "views"]].itertuples()
    return [Study(row.id, list(map(Path, row.images)), row.views) for row in rows]


def _in_table(path: Path, images: Path, columns: dict[str, str]) -> list[Study]:
    if not columns.keys() <= set(_ROLES):
        raise MedreportError(f"Write --column as ROLE=NAME, where ROLE is one of {', '.join(_ROLES)}.")
    if not images.is_dir():
        raise MedreportError(f"{images} is not a folder.")
    rows = read_images(path, build(Source, {"columns": columns}, "options")).studies
    names = [name for row in rows for name in row.images]
    files, studies = Finder([images], names).find(names), []
    for row in rows:
        found = {files[name]: view for name, view in zip(row.images, row.views, strict=True)}
        lost = "; ".join(f"{name}: {MISSING}" for name in row.images if not files[name])
        views = {Path(file): view for file, view in found.items() if file}
        studies.append(Study(row.id or f"row {row.row}", list(views), list(views.values()), lost))
    return studies


def _in_folder(root: Path) -> list[Study]:
    """A subfolder is one study, and an image outside any is one too."""
    root = root.resolve()
    folders, others = defaultdict(list), 0
    for file in map(Path, Finder([root], ()).files):
        if _is_image(file):
            folders[file.parent].append(file)
        else:
            others += 1
    if others:
        log.info("Files that are not images, and so are passed over: %d.", others)
    studies = []
    for folder, files in folders.items():
        if folder != root and len(files) <= MAX_VIEWS:
            studies.append(study_of(files)._replace(id=folder.relative_to(root).as_posix()))
            continue
        if folder != root:
            log.warning("In a folder of more than %d images, each is taken as a study of its own.", MAX_VIEWS)
        names = [file.relative_to(root).as_posix() for file in files]
        if len(set(map(without_suffix, names))) == len(names):
            names = list(map(without_suffix, names))
        studies += [study_of([file])._replace(id=name) for file, name in zip(files, names, strict=True)]
    return studies


def _is_image(file: Path) -> bool:
    if file.name.endswith(OVERLAY_SUFFIX) or file.name.upper() == "DICOMDIR" or not file.is_file():
        return False
    return file.suffix.lower() in IMAGE_SUFFIXES or is_dicom_file(file)
