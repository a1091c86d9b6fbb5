"""One study to write about: its images, and which view each shows."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from medreport.data.context import PRIOR_IMAGE, PRIOR_REPORT
from medreport.data.images import Picture, check_image, view_position
from medreport.data.readers.base import view_of
from medreport.data.studies import WithContext
from medreport.data.tables import decode, read_bytes
from medreport.errors import MedreportError

MAX_VIEWS = 8  # more images are no single study
# So that a mistyped one is not read as a report.
_PATH = re.compile(r"\S*[/\\]\S*|\S+\.\w+|.*\.(?i:txt|png|jpe?g|dcm)")


class _StudyInput(NamedTuple):
    id: str
    images: list[Path]
    views: list[str]  # frontal, lateral, or empty where unknown
    problem: str = ""


class StudyInput(_StudyInput, WithContext):
    pass


def study_of(images: Sequence[str | Path], views: Sequence[str] = ()) -> StudyInput:
    if not images or not all(isinstance(image, str | Path) for image in images):
        raise MedreportError("Give the path of each of the study's images, as in generate('a.dcm', 'b.dcm').")
    paths = [Path(image).expanduser() for image in images]
    return StudyInput(paths[0].stem, paths, views_of(paths, views))


def views_of(images: Sequence[Picture], views: Sequence[str] = ()) -> list[str]:
    """Without `views`, a file's view is what its DICOM header says, or else its name."""
    if not images:
        raise MedreportError("Give each of the study's images, as in generate('a.dcm', 'b.dcm').")
    if len(images) > MAX_VIEWS:
        raise MedreportError(
            f"Images given together are views of one study, and {len(images)} are too many for one. "
            "For a report on each, give `medreport generate` their folder, or a table of them."
        )
    paths = (Path(image).expanduser() if isinstance(image, str | os.PathLike) else None for image in images)
    return checked_views(views, len(images)) or [
        view_of(view_position(path)) or view_of(path.stem) if path else "" for path in paths
    ]


def prior_of(values: Sequence[str]) -> dict[str, str]:
    """What `--prior` gave: a report as text or as a .txt file, an image file, or one of each."""
    found = {}
    for value in values:
        name, path = PRIOR_REPORT, Path(os.path.expanduser(value))  # noqa: PTH111 - text may begin with ~
        if os.path.isfile(path) or _PATH.fullmatch(value):  # noqa: PTH113 - and be too long for a name
            if path.suffix.lower() == ".txt":
                value = decode(read_bytes(path), value)
            else:
                check_image(path)
                name, value = PRIOR_IMAGE, str(path)
        if name in found:
            raise MedreportError("--prior takes one report and one image, at most.")
        found[name] = value
    return found


def checked_views(views: Sequence[str], images: int) -> list[str]:
    if views and len(views) != images:
        raise MedreportError(f"Name one view for each image, or none: got {len(views)} for {images}.")
    if any(view and not view_of(view) for view in views):
        raise MedreportError("A view must be frontal, PA, AP, lateral, LL or RL, or empty if it is unknown.")
    return [view_of(view) for view in views]
