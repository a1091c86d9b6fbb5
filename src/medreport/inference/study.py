"""One study to write about: its images, and which view each shows."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from medreport.data.images import view_position
from medreport.data.readers.base import view_of
from medreport.data.studies import WithContext
from medreport.errors import MedreportError

MAX_VIEWS = 8  # more images are no single study


class _StudyInput(NamedTuple):
    id: str
    images: list[Path]
    views: list[str]  # frontal, lateral, or empty where unknown
    problem: str = ""


class StudyInput(_StudyInput, WithContext):
    pass


def study_of(images: Sequence[str | Path], views: Sequence[str] = ()) -> StudyInput:
    """Without `views`, an image's view is what its DICOM header says, or else its name."""
    if not images or not all(isinstance(image, str | Path) for image in images):
        raise MedreportError("Give the path of each of the study's images, as in generate('a.dcm', 'b.dcm').")
    if len(images) > MAX_VIEWS:
        raise MedreportError(
            f"Images given together are views of one study, and {len(images)} are too many for one. "
            "For a report on each, give `medreport generate` their folder, or a table of them."
        )
    paths = [Path(image).expanduser() for image in images]
    known = checked_views(views, len(paths)) or [
        view_of(view_position(path)) or view_of(path.stem) for path in paths
    ]
    return StudyInput(paths[0].stem, paths, known)


def checked_views(views: Sequence[str], images: int) -> list[str]:
    if views and len(views) != images:
        raise MedreportError(f"Name one view for each image, or none: got {len(views)} for {images}.")
    if any(view and not view_of(view) for view in views):
        raise MedreportError("A view must be frontal, PA, AP, lateral, LL or RL, or empty if it is unknown.")
    return [view_of(view) for view in views]
