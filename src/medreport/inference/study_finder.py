"""Finds the studies in a table or a folder of images, to generate reports for. They need no references."""

import logging
import os
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

from medreport.data.context import PRIOR_IMAGE
from medreport.data.dicom_documents import choose_images
from medreport.data.image_files import IMAGE_SUFFIXES, ImageFinder, without_suffix
from medreport.data.images import IMAGE_MISSING, is_dicom_file, read_dicom_header
from medreport.data.readers.table import TABLE_SUFFIXES, read_images
from medreport.data.source import Source
from medreport.data.studies import is_studies_table, read_studies, study_contexts
from medreport.errors import MedreportError
from medreport.inference.study import MAX_VIEWS, StudyFiles, are_different_patients, read_header
from medreport.settings import build

OVERLAY_SUFFIX = ".gradcam.png"  # Such files are the command's own output, and are never read as images.
_COLUMN_ROLES = ("id", "image", "view", "indication")

log = logging.getLogger(__name__)


def is_table_or_folder(path: Path) -> bool:
    """Returns whether a path lists studies, and so is not a single image."""
    return path.is_dir() or _is_dicom_directory(path) or path.suffix.lower() in (*TABLE_SUFFIXES, ".txt")


def find_studies(
    path: Path, images: Path | None = None, columns: dict[str, str] | None = None, context: Sequence[str] = ()
) -> list[StudyFiles]:
    """Returns the studies in a folder, in a table that ingest wrote, or in a table of the user's own.

    The images of a user's table lie beside it, or in the folder `images`. `columns` maps roles, such as
    `image`, to that table's column names. `context` names the further columns that the model reads.
    """
    if _is_dicom_directory(path):
        path = path.parent
    if path.is_dir() or is_studies_table(path):
        if images or columns:
            raise MedreportError(f"--images and --column are for a table of your own, which {path} is not.")
        studies = _read_folder(path) if path.is_dir() else _read_ingested_table(path, context)
    else:
        studies = _read_user_table(path, images or path.parent, columns or {}, context)
    if not studies:
        raise MedreportError(f"{path} holds no images.")
    return studies


def _read_ingested_table(path: Path, context_names: Sequence[str]) -> list[StudyFiles]:
    """Returns the studies of a studies table that ingest wrote."""
    table = read_studies(path)
    rows = table[["id", "images", "views"]].itertuples()
    return [
        StudyFiles(row.id, list(map(Path, row.images)), row.views, listed=True, context=context)
        for row, context in zip(rows, study_contexts(table, context_names), strict=True)
    ]


def _read_user_table(
    path: Path, image_folder: Path, columns: dict[str, str], context_names: Sequence[str]
) -> list[StudyFiles]:
    """Returns the studies of a user's table. An image that cannot be found becomes its study's problem."""
    if not columns.keys() <= set(_COLUMN_ROLES):
        raise MedreportError(f"Write --column as ROLE=NAME, where ROLE is one of {', '.join(_COLUMN_ROLES)}.")
    if not image_folder.is_dir():
        raise MedreportError(f"{image_folder} is not a folder.")
    rows = read_images(path, build(Source, {"columns": columns}, "options"), context_names).studies
    names = [name for row in rows for name in row.images]
    if PRIOR_IMAGE in context_names:
        names += [row.extra[PRIOR_IMAGE] for row in rows if row.extra.get(PRIOR_IMAGE)]
    files = ImageFinder([image_folder], names).find(names)

    studies = []
    for row in rows:
        view_by_file = {
            Path(file): view
            for name, view in zip(row.images, row.views, strict=True)
            if (file := files[name])
        }
        context = {name: row.extra.get(name, "") for name in context_names}
        if prior := context.get(PRIOR_IMAGE):
            # A prior image that was not found keeps a path, so that reading it reports it as missing.
            context[PRIOR_IMAGE] = files[prior] or str(image_folder / prior)
        studies.append(
            StudyFiles(
                id=row.id or f"row {row.row}",
                images=list(view_by_file),
                views=list(view_by_file.values()),
                problem="; ".join(f"{name}: {IMAGE_MISSING}" for name in row.images if not files[name]),
                listed=True,
                context=context,
            )
        )
    return studies


def _read_folder(root: Path) -> list[StudyFiles]:
    """Returns the studies under a folder. A group of images too large for one study is a study per image."""
    root = root.resolve()
    files = [Path(file) for file in ImageFinder([root], ()).files]
    images = _choose_images(files)
    if len(images) < len(files):
        log.info("Files that are not a study's images, and so are passed over: %d.", len(files) - len(images))
    groups = []
    for group in _group_by_study(images, root):
        if len(group) <= MAX_VIEWS:
            groups.append(group)
        else:
            log.info("Where more than %d images lie together, each is a study of its own.", MAX_VIEWS)
            groups += [[file] for file in group]
    return [
        StudyFiles(study_id, group, views=[""] * len(group))
        for study_id, group in zip(_study_ids(groups, root), groups, strict=True)
    ]


def _group_by_study(images: list[Path], root: Path) -> list[list[Path]]:
    """Groups images by their DICOM study UID, or else by subfolder. A loose image in `root` stands alone."""
    headers = {file: read_header(file) for file in images}
    by_study = defaultdict[object, list[Path]](list)
    for file in images:
        location = file if file.parent == root else file.parent
        by_study[headers[file].study_uid or location].append(file)
    groups: list[list[Path]] = []
    for files in by_study.values():
        if headers[files[0]].study_uid and are_different_patients([headers[file] for file in files]):
            # Some anonymisers give every study the same UID.
            by_patient = defaultdict[object, list[Path]](list)
            for file in files:
                by_patient[headers[file].patient].append(file)
            groups += by_patient.values()
        else:
            groups.append(files)
    return groups


def _study_ids(groups: list[list[Path]], root: Path) -> list[str]:
    """Names each group after the subfolder that holds no other study, or else after its first image.

    An image's suffix is dropped, unless two studies would then share a name.
    """
    studies_under: Counter[Path] = Counter()
    for group in groups:
        studies_under.update({folder for file in group for folder in file.parents})
    full_names = []
    short_names = []
    for group in groups:
        folder = Path(os.path.commonpath([file.parent for file in group]))
        has_own_folder = folder != root and studies_under[folder] == 1
        name = (folder if has_own_folder else group[0]).relative_to(root).as_posix()
        full_names.append(name)
        short_names.append(name if has_own_folder else without_suffix(name))
    counts = Counter(short_names)
    return [
        short if counts[short] == 1 else full for short, full in zip(short_names, full_names, strict=True)
    ]


def _choose_images(files: list[Path]) -> list[Path]:
    """Returns the images among a folder's files. On a CD, any that are not DICOM belong to its viewer."""
    headers = {file: header for file in files if (header := read_dicom_header(file)) is not None}
    chosen = set(choose_images(headers))
    discs = {file.parent for file in files if _is_dicom_directory(file)}

    def is_image(file: Path) -> bool:
        if file in headers:
            return file in chosen
        if file.name.endswith(OVERLAY_SUFFIX) or _is_dicom_directory(file) or not file.is_file():
            return False
        if is_dicom_file(file):  # It is damaged, which its study will say.
            return True
        return file.suffix.lower() in IMAGE_SUFFIXES and discs.isdisjoint(file.parents)

    return list(filter(is_image, files))


def _is_dicom_directory(path: Path) -> bool:
    """Returns whether a file is the index of a CD."""
    return path.name.upper() == "DICOMDIR" and path.is_file()
