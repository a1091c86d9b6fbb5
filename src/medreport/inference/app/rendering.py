"""Fills in the app's templates. Pictures go into the HTML itself, so the server need keep none."""

from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined, select_autoescape
from PIL import Image, ImageOps

from medreport import notices
from medreport.reporting.offline.document import data_uri

_THUMBNAIL_SIZE = (192, 192)


def render(template: str, **values: Any) -> str:
    """Returns a template of the folder `templates`, filled in with these values."""
    return _ENVIRONMENT.get_template(template).render(**values)


def percent(probability: float) -> str:
    """Returns a probability as a whole percentage, without ever rounding it to a certainty."""
    if probability < 0.01:
        return "under 1%"
    if probability > 0.99:
        return "over 99%"
    return f"{probability:.0%}"


def _picture_uri(picture: Image.Image) -> str:
    return data_uri(picture, "jpeg", quality=85)


def _thumbnail_uri(picture: Image.Image) -> str:
    return _picture_uri(ImageOps.contain(picture, _THUMBNAIL_SIZE))


_ENVIRONMENT = Environment(
    loader=FileSystemLoader(Path(__file__).with_name("templates")),
    autoescape=select_autoescape(),
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_ENVIRONMENT.filters.update(percent=percent, picture_uri=_picture_uri, thumbnail_uri=_thumbnail_uri)
_ENVIRONMENT.globals.update(notices=notices)
