"""Fills a Jinja template, with its styles, script and pictures inside the one file."""

import base64
import io
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from PIL import Image


def render(template: Path, **values: object) -> str:
    """Every value is escaped. A template sees the files beside it, and those beside this module."""
    environment = Environment(
        loader=FileSystemLoader([template.parent, Path(__file__).parent]),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    lines = environment.get_template(template.name).render(values).splitlines()
    return "".join(f"{line.strip()}\n" for line in lines if line.strip())


def embedded(image: Image.Image, longest: int) -> str:
    """A data address of the pixels alone, without the file's name or metadata. Nothing is enlarged."""
    small = image.copy()
    small.thumbnail((longest, longest), Image.Resampling.LANCZOS)
    stream = io.BytesIO()
    small.save(stream, "WEBP", quality=85, method=2)
    return f"data:image/webp;base64,{base64.b64encode(stream.getvalue()).decode()}"
