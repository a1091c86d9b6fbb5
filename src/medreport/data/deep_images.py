"""Decodes the PNG and TIFF files of which Pillow would lose bits, or which it cannot open."""

import io
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, TiffImagePlugin

_PNG_COLOUR_TYPES = (b"\x02", b"\x04", b"\x06")  # colour, grey with alpha, and colour with alpha
_TIFF_HEADER_BYTES = {b"II*\0": 8, b"MM\0*": 8, b"II+\0": 16}  # The last is BigTIFF.
_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB = range(3)


class DeepImage(NamedTuple):
    """What the header of such a file says."""

    width: int
    height: int
    is_tiff: bool = False
    is_inverted: bool = False  # Zero is white.
    orientation: int = 1  # as in EXIF


def find_deep_image(data: bytes) -> DeepImage | None:
    """Returns the header of a PNG with several channels of 16 bits, or of a TIFF of over 8, and else None."""
    if data.startswith(b"\x89PNG") and data[24:25] == b"\x10" and data[25:26] in _PNG_COLOUR_TYPES:
        return DeepImage(int.from_bytes(data[16:20]), int.from_bytes(data[20:24]))
    if data[:4] not in _TIFF_HEADER_BYTES:
        return None
    tags = TiffImagePlugin.ImageFileDirectory_v2(data[: _TIFF_HEADER_BYTES[data[:4]]])
    stream = io.BytesIO(data)
    stream.seek(tags.next)
    tags.load(stream)
    tag = ExifTags.Base
    bits = tags.get(tag.BitsPerSample, (1,))
    photometric = tags.get(tag.PhotometricInterpretation, _BLACK_IS_ZERO)
    is_supported = (
        photometric in (_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB) and tags.get(tag.SamplesPerPixel, 1) <= 4
    )
    if bits[0] not in (16, 32, 64) or not is_supported:
        return None
    return DeepImage(
        tags[tag.ImageWidth],
        tags[tag.ImageLength],
        is_tiff=True,
        is_inverted=photometric == _WHITE_IS_ZERO,
        orientation=tags.get(tag.Orientation, 1),
    )


def decode_deep_image(data: bytes, header: DeepImage) -> np.ndarray:
    """Returns the pixels with all their bits, as (rows, columns) or (rows, columns, 3). Alpha is dropped."""
    from imagecodecs import png_decode, tiff_decode

    pixels = tiff_decode(data) if header.is_tiff else png_decode(data)
    if pixels.shape[:2] != (header.height, header.width):  # Each channel is a plane of its own.
        pixels = np.moveaxis(pixels, 0, -1)
    if pixels.ndim == 3:
        pixels = pixels[..., :3] if pixels.shape[2] >= 3 else pixels[..., 0]
    return -pixels.astype(np.float32) if header.is_inverted else pixels
