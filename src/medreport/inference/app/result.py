"""Generates all that the app shows about one study: its views, report, probabilities and maps."""

from collections.abc import Sequence
from typing import NamedTuple

from PIL import Image

from medreport.data.context import INDICATION
from medreport.data.images import MAX_IMAGE_BYTES, ImageError, load_image
from medreport.errors import MedreportError
from medreport.inference.app.uploads import Upload
from medreport.inference.generator import ReportGenerator, Withheld
from medreport.inference.gradcam import can_explain, explain, overlay, scaled_size
from medreport.inference.study import (
    MAX_VIEWS,
    DifferentPatientsError,
    NotOneStudyError,
    PreparedStudy,
    StudyImage,
    UnlinkedImagesError,
    resolve_views,
)
from medreport.methods.base import Report
from medreport.notices import UNFAMILIAR

MAX_INDICATION_CHARACTERS = 2000
_PICTURE_PIXELS = 800  # along a picture's longer side, which is enough for it to be enlarged


class ForceableError(MedreportError):
    """A refusal that the user may override."""


class ShownImage(NamedTuple):
    """One image of a study, as the page shows it."""

    position: int  # among the uploads
    name: str
    view: str  # frontal, lateral, or empty if unknown
    picture: Image.Image


class Result(NamedTuple):
    """What a model made of one study."""

    report: Report
    read: list[ShownImage]  # in the model's order
    unread: list[ShownImage]  # The model was trained on fewer views.
    maps: list[tuple[str, list[Image.Image]]]  # each sentence, with its map of each image in `read`
    warnings: list[str]


def generate_result(
    generator: ReportGenerator, uploads: Sequence[Upload], views: Sequence[str], indication: str, force: bool
) -> Result:
    """Returns the result for one study. `views` are the user's corrections: one for each upload, or none."""
    if len(uploads) > MAX_VIEWS:
        raise MedreportError(
            f"Files that are dropped together are one study, which may have up to {MAX_VIEWS} images. "
            "To choose among several studies, drop their folder."
        )
    if len(indication) > MAX_INDICATION_CHARACTERS:
        raise MedreportError(
            f"The indication is longer than {MAX_INDICATION_CHARACTERS:,} characters, the limit."
        )
    images, pictures = zip(*(_read(generator, upload) for upload in uploads), strict=True)
    views, read = generator.arrange(images, _find_views(images, views, force), keep_order=False)
    context = {INDICATION: indication} if INDICATION in generator.context else {}
    (report,) = generator.generate_batch([PreparedStudy([images[index] for index in read], context, force)])
    if isinstance(report, Withheld):
        raise ForceableError(f"{report.problem}.")

    shown = [
        ShownImage(index, image.name, views[index], _scaled(pictures[index]))
        for index, image in enumerate(images)
    ]
    maps = []
    if can_explain(generator.model):
        explanation = explain(generator.model, [pictures[index] for index in read], generator.search, context)
        for sentence, heats in zip(explanation.sentences, explanation.by_sentence, strict=True):
            overlays = [
                overlay(shown[index].picture, heat, _PICTURE_PIXELS, explanation.fit)
                for index, heat in zip(read, heats, strict=True)
            ]
            maps.append((sentence, overlays))
    warnings = [f"{images[read[place]].name} is {UNFAMILIAR}." for place in report.unfamiliar]
    if set(views) == {"lateral"}:
        warnings.append("This study has only lateral images, and most models learn from frontal ones.")
    if report.cut_off:
        warnings.append("The report reached the model's length limit before its end.")
    unread = [image for image in shown if image.position not in read]
    return Result(report, [shown[index] for index in read], unread, maps, warnings)


def _read(generator: ReportGenerator, upload: Upload) -> tuple[StudyImage, Image.Image]:
    """Returns an upload as the model reads it, and at its full size."""
    content = upload.stream.read(MAX_IMAGE_BYTES + 1)
    if len(content) > MAX_IMAGE_BYTES:
        raise MedreportError(f"Cannot use {upload.name}: it is larger than {MAX_IMAGE_BYTES >> 20} MB.")
    try:
        image = generator.read_image(content, upload.name)
        picture = load_image(upload.name, content)
    except ImageError as error:
        raise MedreportError(f"Cannot use {upload.name}: {error.reason}.") from None
    return image._replace(file=upload.name), picture  # The name may state the view.


def _find_views(images: Sequence[StudyImage], named_views: Sequence[str], force: bool) -> list[str]:
    """Calls `resolve_views`, and turns each of its refusals into one that suits the page."""
    try:
        return resolve_views(images, named_views, force=force)
    except DifferentPatientsError:
        raise
    except UnlinkedImagesError:
        raise ForceableError(
            f"These {len(images)} images look like several studies. Drop one study's images at a time."
        ) from None
    except NotOneStudyError as error:
        raise ForceableError(str(error)) from None


def _scaled(picture: Image.Image) -> Image.Image:
    """Returns a picture at the size that the page shows."""
    return picture.resize(scaled_size(picture, _PICTURE_PIXELS), Image.Resampling.LANCZOS)
