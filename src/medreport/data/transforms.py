"""Turns an image file into the square of pixels that a trunk, the image encoder, takes."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
from PIL import Image

from medreport.data.images import MAX_IMAGE_BYTES, ImageError, load_image
from medreport.errors import MedreportError
from medreport.files import bytes_digest, digest
from medreport.fingerprint import content_digest

CROP_SHARE = 224 / 256  # A random crop keeps this share of the width and of the height.
Fit = Literal["stretch", "crop", "pad"]  # These are the ways to make an oblong image square.
# The code of these modules and the versions of these packages decide what pixels a file gives.
READER_MODULES = ("images.py", "deep_images.py", "dicom.py", "dicom_documents.py", "transforms.py")
_READER_PACKAGES = ("pillow", "pydicom", "imagecodecs", "pylibjpeg-openjpeg")


class Variant(NamedTuple):
    """One image as a model sees it. Variant 0 is the whole image; any other number names a random crop."""

    path: str
    digest: str
    number: int = 0

    @property
    def seed(self) -> tuple[int, int] | None:
        """The seed of this variant's random crop, or None for the whole image."""
        return (int(self.digest, 16), self.number) if self.number else None


def probe_image() -> Image.Image:
    """Returns a fixed test image. Its preprocessed pixels go into the name of a cache's folder."""
    return Image.fromarray(np.add.outer(np.arange(97) ** 2, np.arange(131) * 7).astype(np.uint8))


def crop_corner(seed: Sequence[int]) -> np.ndarray:
    """Returns a random crop's left and top, as shares of the image's width and height."""
    return np.random.default_rng(seed).uniform(0, 1 - CROP_SHARE, size=2)


def visible_box(size: tuple[int, int], fit: Fit) -> tuple[int, int, int, int]:
    """Returns the box (left, top, right, bottom) that a model sees of an image of this size.

    With `pad`, the box reaches past the image.
    """
    if fit == "stretch":
        return 0, 0, *size
    side = min(size) if fit == "crop" else max(size)
    left, top = (int((length - side) / 2) for length in size)
    return left, top, left + side, top + side


def to_square(
    image: Image.Image,
    size: int,
    seed: Sequence[int] | None = None,
    *,
    fit: Fit = "stretch",
    bicubic: bool = False,
) -> np.ndarray:
    """Resizes an image to (3, size, size) bytes. Given a `seed`, it takes a random crop first.

    Nothing is mirrored, since reports name sides.
    """
    if fit != "stretch":
        image = image.crop(visible_box(image.size, fit))
    box = None
    if seed is not None:
        left, top = crop_corner(seed)
        box = (
            left * image.width,
            top * image.height,
            (left + CROP_SHARE) * image.width,
            (top + CROP_SHARE) * image.height,
        )
    resampling = Image.Resampling.BICUBIC if bicubic else Image.Resampling.BILINEAR
    resized = image.resize((size, size), resampling, box=box)
    return np.asarray(resized.convert("RGB")).transpose(2, 0, 1)


@cache
def reader_fingerprint() -> str:
    """Returns a digest of the code and the libraries that turn a file's bytes into pixels."""
    parts = [content_digest(Path(__file__).with_name(name)) for name in READER_MODULES]
    for package in _READER_PACKAGES:
        with suppress(metadata.PackageNotFoundError):  # A machine without DICOM decoders can still train.
            parts.append(metadata.version(package))
    return digest(parts)


def load_verified(variant: Variant) -> Image.Image:
    """Decodes the image, provided that its bytes are still those that ingest saw."""
    path = Path(variant.path)
    fault = "has changed since"
    try:
        if path.stat().st_size <= MAX_IMAGE_BYTES:
            content = path.read_bytes()
            if bytes_digest(content) == variant.digest:
                return load_image(path, content)
    # The errors' own messages hold the path, which may name a patient.
    except OSError as error:
        fault = f"can no longer be read ({error.strerror})"
    except ImageError as error:
        fault = f"can no longer be read ({error.reason})"
    raise MedreportError(
        f"An image that ingest accepted {fault}. Restore it, or run ingest again.\n"
        "Its path may name a patient, so it is not logged. This Python line gives it. TABLE is the "
        "studies table (in a project, data/DATASET/studies.parquet):\n"
        "  pandas.read_parquet(TABLE).explode(['images', 'image_digests'])"
        f".query('image_digests == \"{variant.digest}\"').images.tolist()"
    )


def load_pixels(variants: Sequence[Variant], size: int, **framing: Any) -> np.ndarray:
    """Returns the variants as (images, 3, size, size) bytes. `framing` holds the options of `to_square`."""

    def load(variant: Variant) -> np.ndarray:
        return to_square(load_verified(variant), size, variant.seed, **framing)

    with ThreadPoolExecutor() as pool:
        return np.stack(list(pool.map(load, variants)))
