"""Reads the images of one study, checks that they belong together, and finds the view that each shows."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from medreport.data.chest_detector import Appearance, appearance_of
from medreport.data.context import PRIOR_IMAGE, PRIOR_REPORT
from medreport.data.images import Picture, check_image, dicom_values, load_image, load_picture
from medreport.data.patients import are_several_patients, canonical_patient, is_anonymous
from medreport.data.readers.base import parse_view
from medreport.data.studies import Context
from medreport.data.tables import decode_text, read_bytes
from medreport.data.transforms import to_square
from medreport.data.views import find_views, stated_views
from medreport.errors import MedreportError

MAX_VIEWS = 8  # More images are no single study.
# These two limits apply where nothing says that the images belong together.
_MAX_UNLINKED_IMAGES = 4
_MAX_UNLINKED_FRONTALS = 2
# A `--prior` that matches this is taken for a file, so that a mistyped path is not read as a report.
_LOOKS_LIKE_PATH = re.compile(r"\S*[/\\]\S*|\S+\.\w+|.*\.(?i:txt|png|jpe?g|dcm)")
_HEADER_KEYWORDS = (
    "PatientID", "PatientName", "PatientBirthDate", "StudyInstanceUID", "ViewPosition", "Modality",
    "BodyPartExamined",
)  # fmt: skip


class NotOneStudyError(MedreportError):
    """Images that were given together belong to several studies."""


class DifferentPatientsError(NotOneStudyError):
    """Images that were given together are of several patients. No option overrides this."""


class UnlinkedImagesError(NotOneStudyError):
    """Images that were given together look like several studies, and nothing says that they are one."""


class StudyFiles(NamedTuple):
    """A study to generate a report for, before any of its images is read."""

    id: str
    images: list[Path]
    views: list[str]  # frontal, lateral, or empty where the input does not say
    problem: str = ""  # such as a listed image that was not found
    listed: bool = False  # A table says that these images are one study.
    context: Context = MappingProxyType({})


class DicomHeader(NamedTuple):
    """What a DICOM header says about an image. A field is empty if the header lacks it, or there is none."""

    patient_id: str = ""
    patient_name: str = ""
    birth_date: str = ""
    study_uid: str = ""
    view_position: str = ""
    modality: str = ""
    body_part: str = ""

    @property
    def patient(self) -> tuple[str, ...]:
        """The patient's id in its canonical form, or without an id, the name and the birth date."""
        if is_anonymous(self.patient_id):
            return canonical_patient(_family_and_given_name(self)), canonical_patient(self.birth_date)
        return (canonical_patient(self.patient_id),)


class StudyImage(NamedTuple):
    """An image at the size that a model reads, with all that is needed to judge it."""

    name: str  # for messages
    pixels: np.ndarray  # (3, size, size) bytes
    appearance: Appearance
    header: DicomHeader
    file: str  # its path, or empty if it came from memory


class PreparedStudy(NamedTuple):
    """The input of a model for one study: the selected images and the context."""

    images: Sequence[StudyImage]  # those that it reads, in its order
    context: Context
    force: bool = False  # The report is generated whatever the images show.


def read_image(image: Picture | bytes, name: str, framing: Mapping[str, Any]) -> StudyImage:
    """Reads a path, a picture in memory or a file's content. `framing` holds the arguments of `to_square`."""
    picture = load_image(name, image) if isinstance(image, bytes) else load_picture(image)
    file = os.fspath(image) if isinstance(image, str | os.PathLike) else ""
    return StudyImage(name, to_square(picture, **framing), appearance_of(picture), read_header(image), file)


def resolve_views(
    images: Sequence[StudyImage],
    views: Sequence[str] = (),
    *,
    prior: Picture | bytes | None = None,
    listed: bool = False,
    force: bool = False,
) -> list[str]:
    """Returns each image's view, or raises `NotOneStudyError` if the images are not of one study.

    `views` are those that the user named, and `prior` is the image of the patient's previous study.
    `listed` says that a table lists the images as one study. `force` overrides every doubt, but never
    the DICOM headers of two patients.
    """
    named = _parse_views(views, len(images))
    headers = [image.header for image in images]
    check_headers(headers, prior=read_header(prior) if prior is not None else None, force=force)
    stated = stated_views([header.view_position for header in headers], [image.file for image in images])
    known = [named_view or stated_view for named_view, stated_view in zip(named, stated, strict=True)]
    linked = listed or any(named) or all(header.study_uid for header in headers)
    if not linked and not force:
        _check_unlinked(images, known)
    return find_views(images, known, score=lambda image: image.appearance.frontal_score)


def check_headers(
    headers: Sequence[DicomHeader], *, prior: DicomHeader | None = None, force: bool = False
) -> None:
    """Raises `NotOneStudyError` if the DICOM headers are of several patients or, unless `force`, studies."""
    if are_different_patients([*headers, prior] if prior else headers):
        raise DifferentPatientsError("These images are of different patients, by their DICOM headers.")
    if not force and len({header.study_uid for header in headers} - {""}) > 1:
        raise NotOneStudyError("These images are of different studies, by their DICOM headers.")


def read_header(image: Picture | bytes | None) -> DicomHeader:
    """Returns the header of a path or of a file's content. A picture in memory has an empty one."""
    if isinstance(image, str | os.PathLike):
        return DicomHeader(*dicom_values(Path(image).expanduser(), *_HEADER_KEYWORDS))
    if isinstance(image, bytes):
        return DicomHeader(*dicom_values(image, *_HEADER_KEYWORDS))
    return DicomHeader()


def are_different_patients(headers: Sequence[DicomHeader]) -> bool:
    """Returns whether the ids differ or, where an id is missing, whether the names or birth dates do."""
    ids = [header.patient_id for header in headers]
    if are_several_patients(ids):
        return True
    if not any(map(is_anonymous, ids)):
        return False
    names = [_family_and_given_name(header) for header in headers]
    return are_several_patients(names) or are_several_patients([header.birth_date for header in headers])


def study_from_files(images: Sequence[Path], views: Sequence[str], context: Context) -> StudyFiles:
    """Returns the study of files that were given together, having checked that each is a whole image."""
    check_image_count(len(images))
    paths = [image.expanduser() for image in images]
    named = _parse_views(views, len(paths))
    for path in paths:
        check_image(path)
    if prior := context.get(PRIOR_IMAGE):
        check_image(prior)
    return StudyFiles(paths[0].stem, paths, named, context=context)


def check_image_count(count: int) -> None:
    """Refuses too few or too many images for one study, before any is decoded."""
    if not count:
        raise MedreportError("Give each of the study's images, as in generate('a.dcm', 'b.dcm').")
    if count > MAX_VIEWS:
        raise MedreportError(
            f"Images given together are views of one study, and {count} are too many for one. "
            "For a report on each, give `medreport generate` their folder, or a table of them."
        )


def parse_prior(values: Sequence[str]) -> dict[str, str]:
    """Returns the context that `--prior` gives: a report as text or a .txt file, an image file, or both."""
    context = {}
    for value in values:
        # Unlike pathlib's, these two functions accept any text, however long it is and however it begins.
        path = Path(os.path.expanduser(value))  # noqa: PTH111
        is_path = os.path.isfile(path) or _LOOKS_LIKE_PATH.fullmatch(value)  # noqa: PTH113
        if not is_path:
            name, content = PRIOR_REPORT, value
        elif path.suffix.lower() == ".txt":
            name, content = PRIOR_REPORT, decode_text(read_bytes(path), value)
        else:
            check_image(path)
            name, content = PRIOR_IMAGE, str(path)
        if name in context:
            raise MedreportError("--prior takes one report and one image, at most.")
        context[name] = content
    return context


def _check_unlinked(images: Sequence[StudyImage], views: Sequence[str]) -> None:
    """Refuses more images, or more frontal ones, than a study is likely to have."""
    frontals = sum(
        view == "frontal" if view else image.appearance.possibly_frontal
        for image, view in zip(images, views, strict=True)
    )
    if len(images) > _MAX_UNLINKED_IMAGES or frontals > _MAX_UNLINKED_FRONTALS:
        raise UnlinkedImagesError(
            f"Nothing says that these {len(images)} images are one study, and they look like several. "
            "A subfolder is read as one study, so for a report on each image, give `medreport generate` "
            "the very folder that they lie in, and not one above it. "
            "If they are one study, name each image's view, or list them in a table."
        )


def _family_and_given_name(header: DicomHeader) -> str:
    """Returns the family and given name, since one device may add a middle name that another leaves out."""
    return " ".join(header.patient_name.partition("=")[0].split("^")[:2])


def _parse_views(views: Sequence[str], image_count: int) -> list[str]:
    """Returns "frontal", "lateral" or "" for each image, from a user's view names, if they gave any."""
    if not views:
        return [""] * image_count
    if len(views) != image_count:
        raise MedreportError(f"Name one view for each image, or none: got {len(views)} for {image_count}.")
    if any(view and not parse_view(view) for view in views):
        raise MedreportError("A view must be frontal, PA, AP, lateral, LL or RL, or empty if it is unknown.")
    return [parse_view(view) for view in views]
