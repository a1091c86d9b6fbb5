"""Symbolic links to the user's files, under fixed names that `dvc.yaml` can depend on.

DVC cannot look a path up under a chosen data set or experiment. Links also keep such paths out of `dvc.lock`.
"""

import os
import shutil
from collections.abc import Mapping
from pathlib import Path

from medreport.data.studies import IMAGES_LINK, ImagePaths, read_studies, shared_folder
from medreport.errors import MedreportError
from medreport.files import DECODE, digest, write_text
from medreport.fingerprint import content_digest
from medreport.project.layout import Layout

PLACEHOLDER_TEXT = "Nothing is watched here.\n"


def write_links(folder: Path, targets: Mapping[str, Path | None]) -> None:
    """Writes a link for each name. One without a target is a plain file, as a DVC dependency must exist."""
    folder.mkdir(parents=True, exist_ok=True)
    for name, target in targets.items():
        link = folder / name
        link.unlink(missing_ok=True)
        if target is None:
            link.write_text(PLACEHOLDER_TEXT)
            continue
        target = target.resolve()
        in_project = target.is_relative_to(Path.cwd())  # Its link is relative, and moves with the project.
        destination = os.path.relpath(target, folder.resolve()) if in_project else target
        try:
            link.symlink_to(destination, target_is_directory=target.is_dir())
        except OSError as error:
            raise MedreportError(
                f"Cannot link {link} to {target}: {error.strerror}. Without symbolic links DVC would miss "
                "changes to your files. On Windows, turn on Developer Mode."
            ) from None


def files_digest(files: Mapping[str, Path | None]) -> str:
    """Returns one digest of the named files' contents, in which a comment in their code does not count."""
    return digest({name: content_digest(file) for name, file in files.items() if file})


def linked_digest(folder: Path) -> str:
    """Returns the `files_digest` of a folder of links, or of a model folder without its decoding settings."""
    return files_digest({file.name: file for file in folder.iterdir() if file.name != DECODE})


def holds_outputs(folder: Path | None, layout: Layout) -> bool:
    """Returns whether the pipeline writes somewhere under `folder`."""
    return folder is not None and layout.data.resolve().is_relative_to(folder.resolve())


def link_image_folder(layout: Layout, studies: ImagePaths) -> ImagePaths:
    """Links to the folder that the images share, and returns their paths through that link.

    The studies table then has the same bytes on every machine, so moving the images retrains nothing. A
    folder that holds the pipeline's outputs gets no link, since that would lead to itself.
    """
    folder = shared_folder(image for images in studies for image in images)
    link = layout.data / IMAGES_LINK
    if holds_outputs(Path(folder), layout):
        link.unlink(missing_ok=True)
        write_text(layout.image_folder_note, "The images have no folder of their own.\n")
        return studies
    write_links(layout.data, {link.name: Path(folder)})
    # DVC watches this note in place of the link, and so ingests again under a colleague's `dvc.lock`.
    write_text(layout.image_folder_note, f"{link.readlink()}\n")
    return [[f"{link}{os.sep}{image.removeprefix(folder)}" for image in images] for images in studies]


def link_ingested_images(layout: Layout) -> None:
    """Lets DVC watch the images of a data set that lies among the project's own files.

    DVC usually watches a data set through one link to its folder, which fails if the pipeline writes there
    too. So this links to the folder that the ingested images share, or to each image if that is no better.
    """
    images_by_study = read_studies(layout.studies)["images"] if layout.studies.is_file() else []
    images = [image for paths in images_by_study for image in map(Path, paths) if image.is_file()]
    common = Path(os.path.commonpath([image.parent for image in images])) if images else None
    link = layout.links / "images"
    if link.is_dir() and not link.is_symlink():
        shutil.rmtree(link)
    if holds_outputs(common, layout):
        link.unlink(missing_ok=True)
        # DVC stops at the link of a deleted image and prints its name, which must not be a patient's id.
        names = (f"{digest(os.path.relpath(image))}.if-deleted-run-medreport-stage-plan" for image in images)
        write_links(link, dict(zip(names, images, strict=True)))
    else:
        write_links(layout.links, {link.name: common})
