"""Renders one study's result for the app. Pictures go into the HTML itself, so no file is written."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jinja2 import Environment
from PIL import Image

from medreport.data.context import INDICATION
from medreport.data.images import ImageError, load_image
from medreport.errors import MedreportError
from medreport.inference.generator import ReportGenerator, Withheld
from medreport.inference.gradcam import can_explain, explain, overlay
from medreport.inference.study import PreparedStudy, StudyImage, check_image_count, resolve_views
from medreport.notices import MAP_NOTICE, NOTICE, UNFAMILIAR
from medreport.reporting.offline.document import data_uri

MAX_INDICATION_CHARACTERS = 2000
_PICTURE_PIXELS = 320  # along a picture's longer side
_TEMPLATE = Environment(autoescape=True).from_string(
    Path(__file__).with_name("result.html").read_text("utf-8")
)


class Upload(NamedTuple):
    """An uploaded image, held in memory after its file has been deleted."""

    image: StudyImage
    picture: Image.Image  # at its full size


def read_uploads(generator: ReportGenerator, paths: Sequence[Path]) -> list[Upload]:
    """Reads one study's uploaded files. An error names a file without its temporary folder."""
    check_image_count(len(paths))
    uploads = []
    for path in paths:
        try:
            uploads.append(Upload(generator.read_image(path, path.name), load_image(path)))
        except ImageError as error:
            raise MedreportError(f"Cannot use {path.name}: {error.reason}.") from None
    return uploads


def result_html(generator: ReportGenerator, uploads: Sequence[Upload], indication: str, force: bool) -> str:
    """Generates a study's report, and returns it as HTML with its findings and its Grad-CAM maps."""
    if len(indication) > MAX_INDICATION_CHARACTERS:
        raise MedreportError(
            f"The indication is longer than {MAX_INDICATION_CHARACTERS:,} characters, the limit."
        )
    indices = generator.select_images(resolve_views([upload.image for upload in uploads], force=force))
    images = [uploads[index].image for index in indices]
    pictures = [uploads[index].picture for index in indices]
    context = {INDICATION: indication} if INDICATION in generator.context else {}
    (report,) = generator.generate_batch([PreparedStudy(images, context, force)])
    if isinstance(report, Withheld):
        raise MedreportError(f"No report was written. {report.problem}.")

    def overlay_uris(heats: np.ndarray) -> list[str]:
        fit = generator.config.trunk.fit
        return [
            data_uri(overlay(picture, heat, _PICTURE_PIXELS, fit), "jpeg", quality=85)
            for picture, heat in zip(pictures, heats, strict=True)
        ]

    maps = [("As read", np.zeros((len(images), 1, 1)))]
    if can_explain(generator.model):
        explanation = explain(generator.model, pictures, generator.search, context)
        maps += zip(explanation.sentences, explanation.by_sentence, strict=True)
    return _TEMPLATE.render(
        report=report,
        notice=NOTICE,
        map_notice=MAP_NOTICE,
        indication=context.get(INDICATION),
        warnings=[f"{images[index].name} is {UNFAMILIAR}." for index in report.unfamiliar],
        read=[image.name for image in images],
        unread=[upload.image.name for index, upload in enumerate(uploads) if index not in indices],
        findings=sorted(report.findings.items(), key=lambda finding: -finding[1]),
        maps=[(caption, overlay_uris(heats)) for caption, heats in maps],
    )


def error_html(message: str) -> str:
    """Returns the HTML that shows a message in place of a result."""
    return _TEMPLATE.render(warnings=[message])
