"""Reads PNG, JPEG, TIFF, BMP, WebP and DICOM, so that one picture looks the same in every form."""

import io
import os
import warnings
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import reduce
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from medreport.data import dicom
from medreport.data.deep_images import DeepImage, decode_deep_image, find_deep_image
from medreport.data.dicom_documents import Kind, kind_of
from medreport.errors import MedreportError

MAX_IMAGE_BYTES = 256 * 2**20
MAX_PIXELS = 80_000_000
MAX_SIDE = 13_000  # Resizing a long, thin image or padding it to a square takes gigabytes.
TOO_LARGE = (
    f"image larger than {MAX_PIXELS // 10**6} megapixels, {MAX_SIDE:,} pixels a side "
    f"or {MAX_IMAGE_BYTES >> 20} MB"
)
IMAGE_MISSING = "image missing"

Picture = str | os.PathLike[str] | Image.Image | np.ndarray

_FORMATS = ("JPEG", "PNG", "TIFF", "BMP", "WEBP")
_MIN_DRAFT_SIZE = (256, 256)
_TIFF_PHOTOMETRIC = 262
_WIDENINGS = (257, 256)  # An 8-bit level is multiplied by one of these when it is saved in 16 bits.
_MAX_GREY_TINT = 3  # Lossy WebP moves the channels of a grey image apart by a level or two.
_DAMAGED = "image truncated or damaged"
_SEVERAL_FRAMES = "DICOM file with several frames"


class ImageError(MedreportError):
    """An image that cannot be used. `reason` does not name the file, so it is safe to log."""

    def __init__(self, message: str, reason: str = "") -> None:
        super().__init__(message)
        self.reason = reason


class _UnusableError(Exception):
    """A fault in an image, raised where the path is unknown. `_as_image_error` adds the path."""


def load_image(path: Path | str, content: bytes | None = None, *, draft: bool = False) -> Image.Image:
    """Returns the image in `path`: "RGB" if it has colour, and otherwise "L", stretched to span 0 to 255.

    Stretching is what makes 8 bits, 12 bits stored in 16, and a DICOM's own units agree. Given `content`, no
    file is opened, and `path` is only what messages call the image. With `draft`, a large JPEG is decoded at
    a fraction of its size, which is several times faster.
    """
    with _as_image_error(path):
        data = _read_file(Path(path)) if content is None else content
        if is_dicom(data):
            return _to_eight_bit(_dicom_pixels(_open_dicom(data)))
        if deep := find_deep_image(data):
            return _load_deep_image(data, deep)
        image = _open_image(data)
        if draft:
            image.draft(None, _MIN_DRAFT_SIZE)
        return _normalise(image)


def load_picture(image: Picture) -> Image.Image:
    """Returns a path, a PIL image or an array as `load_image` would. Channels may be first or last."""
    if isinstance(image, str | os.PathLike):
        return load_image(Path(image).expanduser())
    with _as_image_error("the image"):
        if isinstance(image, Image.Image):
            _check_size(*image.size)
            return _normalise(image)
        return _from_array(np.asarray(image))


def check_image(path: Path | str, content: bytes | None = None) -> bytes:
    """Returns the file's content, or raises if it is not a whole image. Common formats are not decoded."""
    with _as_image_error(path):
        data = content or _read_file(Path(path))
        if is_dicom(data):
            _check_dicom(_open_dicom(data))
        elif deep := find_deep_image(data):
            _load_deep_image(data, deep)
        elif (image := _open_image(data)).format == "PNG":
            image.verify()
        elif image.format != "JPEG" or not data.endswith(b"\xff\xd9"):
            image.load()
        return data


def read_dicom(path: Path | str, content: bytes | None = None) -> Any:
    """Reads a DICOM file of one image, and returns its pydicom `Dataset`.

    Given `content`, no file is opened.
    """
    with _as_image_error(path):
        return _open_dicom(_read_file(Path(path)) if content is None else content)


def read_dicom_header(file: Path | bytes) -> Any:
    """Returns a DICOM file of any kind without its pixels, or None for another file or a damaged one."""
    with suppress(ImageError), _as_image_error(""):
        if is_dicom(file) if isinstance(file, bytes) else is_dicom_file(file):
            return _parse_dicom(
                file if isinstance(file, bytes) else _read_file(file), stop_before_pixels=True
            )
    return None


def is_dicom(data: bytes) -> bool:
    """Returns whether these bytes start as a DICOM file does."""
    # Old exports lack the preamble and open with an element of group 2 or 8.
    return data[128:132] == b"DICM" or data[:2] in (b"\x02\x00", b"\x08\x00")


def is_dicom_file(path: Path) -> bool:
    """Returns whether the file can be opened and starts as a DICOM file does."""
    with suppress(OSError), path.open("rb") as stream:
        return is_dicom(stream.read(132))
    return False


def view_position(file: Path | bytes) -> str:
    """Returns a DICOM file's ViewPosition, such as PA, or "" for any other file."""
    return dicom_values(file, "ViewPosition")[0]


def dicom_values(file: Path | bytes, *keywords: str) -> list[str]:
    """Returns these tags of a DICOM header as text. Each is "" if absent, or if the file is not DICOM."""
    with suppress(ImageError), _as_image_error(""):
        if is_dicom(file) if isinstance(file, bytes) else is_dicom_file(file):
            dataset = _open_dicom(file if isinstance(file, bytes) else _read_file(file))
            return [str(dataset.get(keyword) or "") for keyword in keywords]
    return [""] * len(keywords)


@contextmanager
def _as_image_error(path: Path | str) -> Iterator[None]:
    """Turns any error from reading or decoding an image into an `ImageError` that says what is wrong."""
    try:
        yield
    except (MemoryError, ImportError):
        raise
    except Exception as error:  # Decoders raise a dozen types on damaged files.
        reasons = {
            _UnusableError: str(error),
            FileNotFoundError: IMAGE_MISSING,
            PermissionError: "no permission to read the image",
            IsADirectoryError: "a folder, not an image",
            UnidentifiedImageError: "not a PNG, JPEG, TIFF, BMP, WebP or DICOM image",
            Image.DecompressionBombError: TOO_LARGE,
        }
        reason = reasons.get(type(error), _DAMAGED)
        raise ImageError(f"Cannot use {path}: {reason}.", reason) from None


def _read_file(path: Path) -> bytes:
    with path.open("rb", buffering=0) as stream:
        if os.fstat(stream.fileno()).st_size > MAX_IMAGE_BYTES:
            raise _UnusableError(TOO_LARGE)
        return stream.readall()


def _open_image(data: bytes, formats: tuple[str, ...] = _FORMATS) -> Image.Image:
    """Opens an image with Pillow, without decoding it. Raises if it is too large."""
    image = Image.open(io.BytesIO(data), formats=formats)
    _check_size(*image.size)
    return image


def _load_deep_image(data: bytes, header: DeepImage) -> Image.Image:
    """Returns an image whose bits Pillow would not keep, upright and in 8 bits."""
    _check_size(header.width, header.height)
    image = _to_eight_bit(decode_deep_image(data, header))
    image.getexif()[ExifTags.Base.Orientation] = header.orientation
    return ImageOps.exif_transpose(image)


def _check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS or max(width, height) > MAX_SIDE:
        raise _UnusableError(TOO_LARGE)


def _from_array(pixels: np.ndarray) -> Image.Image:
    """Returns the image in a 2-D array, or in a 3-D one with 1, 3 or 4 channels. Any alpha is dropped."""
    if pixels.ndim == 3 and pixels.shape[0] <= 4 < pixels.shape[2]:
        pixels = np.moveaxis(pixels, 0, -1)
    if pixels.dtype.kind not in "uif" or pixels.ndim < 2 or pixels.shape[2:] not in ((), (1,), (3,), (4,)):
        raise _UnusableError(f"no picture of numbers, but {pixels.dtype} in the shape {pixels.shape}")
    _check_size(pixels.shape[1], pixels.shape[0])
    if pixels.ndim == 3:
        if pixels.dtype != np.uint8 and 0 <= pixels.min() <= pixels.max() <= 1:
            pixels = np.rint(255 * pixels).astype(np.uint8)  # Otherwise every channel would seem alike.
        pixels = pixels[..., [0, 0, 0] if pixels.shape[2] == 1 else [0, 1, 2]]
    return _to_eight_bit(pixels)


def _normalise(stored: Image.Image) -> Image.Image:
    """Returns a PIL image turned upright by its EXIF tag, in 8 bits, and with zero as black."""
    image = ImageOps.exif_transpose(stored)
    if image.mode not in ("L", "I", "F") and not image.mode.startswith("I;16"):
        image = image.convert("RGB")
    elif image.mode != "L" and getattr(stored, "tag_v2", {}).get(_TIFF_PHOTOMETRIC) == 0:
        # In this TIFF zero is white, and Pillow inverts only those of 8 bits.
        return _to_eight_bit(-np.asarray(image, np.float32))
    return _to_eight_bit(np.asarray(image))


def _to_eight_bit(pixels: np.ndarray) -> Image.Image:
    """Returns an array as an 8-bit image, which is grey if its channels nearly agree.

    Its values are stretched to span 0 to 255, unless it is in 8-bit colour or of one 8-bit level.
    """
    if pixels.ndim == 3:
        channels = np.moveaxis(pixels, -1, 0)
        if (reduce(np.maximum, channels) - reduce(np.minimum, channels)).max() <= _MAX_GREY_TINT:
            pixels = channels[1]
    low, high = float(pixels.min()), float(pixels.max())
    if not np.isfinite(high - low):
        raise _UnusableError(_DAMAGED)
    if pixels.dtype.kind == "u" and 255 < high < 2**16:
        for factor in _WIDENINGS:
            if not high % factor and not (pixels % factor).any():
                return _to_eight_bit((pixels // factor).astype(np.uint8))  # This is its 8-bit original.
    is_ready = pixels.dtype == np.uint8 and (pixels.ndim == 3 or high - low in (0, 255))
    if not is_ready:
        pixels = np.rint((pixels.astype(np.float32) - low) * (255 / (high - low or 1))).astype(np.uint8)
    return Image.fromarray(pixels)


def _parse_dicom(data: bytes, *, stop_before_pixels: bool = False) -> Any:
    import pydicom

    # pydicom's warnings quote header values, which identify patients.
    warnings.filterwarnings("ignore", module="pydicom")
    _check_deflated(data)
    dataset = pydicom.dcmread(io.BytesIO(data), force=True, stop_before_pixels=stop_before_pixels)
    if "TransferSyntaxUID" not in dataset.file_meta:
        dataset.file_meta.TransferSyntaxUID = pydicom.uid.ImplicitVRLittleEndian
    return dataset


def _open_dicom(data: bytes) -> Any:
    """Parses a DICOM file. Raises unless it holds exactly one image, of a size within the limits."""
    dataset = _parse_dicom(data)
    if "PixelData" not in dataset:
        reasons = {
            Kind.REPORT: "a DICOM Structured Report, not an image",
            Kind.DOCUMENT: "a DICOM document or directory, not an image",
        }
        raise _UnusableError(reasons.get(kind_of(dataset), "DICOM file truncated or without a picture"))
    if int(dataset.get("NumberOfFrames") or 1) > 1:
        raise _UnusableError(_SEVERAL_FRAMES)
    _check_size(dataset.Columns, dataset.Rows)
    if dataset["PixelData"].is_undefined_length:
        _check_compressed(dataset)
    return dataset


def _check_deflated(data: bytes) -> None:
    """Raises if a deflated DICOM file unpacks past the limit, since pydicom would inflate it whole."""
    from pydicom import filereader, uid

    stream = io.BytesIO(data)
    filereader.read_preamble(stream, force=True)
    meta = filereader.read_dataset(stream, False, True, stop_when=lambda tag, *_: tag.group != 2)
    if meta.get("TransferSyntaxUID") == uid.DeflatedExplicitVRLittleEndian:
        # This skips any command elements, as pydicom does.
        filereader.read_dataset(stream, True, True, stop_when=lambda tag, *_: tag.group != 0)
        inflater = zlib.decompressobj(-zlib.MAX_WBITS)
        if len(inflater.decompress(stream.read(), MAX_IMAGE_BYTES + 1)) > MAX_IMAGE_BYTES:
            raise _UnusableError(TOO_LARGE)


def _check_compressed(dataset: Any) -> None:
    """Raises if a compressed stream holds more than its DICOM header says, since decoders believe it."""
    from pydicom import encaps, uid
    from pydicom.pixels.utils import get_expected_length

    frames = encaps.generate_frames(dataset.PixelData, number_of_frames=1)
    frame = next(frames)
    if next(frames, None):
        raise _UnusableError(_SEVERAL_FRAMES)
    if dataset.file_meta.TransferSyntaxUID == uid.RLELossless:
        if len(frame) > 2 * get_expected_length(dataset) + 1024:  # No encoder does worse than this.
            raise _UnusableError(_DAMAGED)
        return
    with suppress(UnidentifiedImageError):  # `dicom.decompress` holds the other formats to the header's size.
        _open_image(frame, ("JPEG", "JPEG2000"))


def _check_dicom(dataset: Any) -> None:
    """Raises if a DICOM file's pixels cannot be shown. Only compressed ones are decoded to find out."""
    from pydicom.pixels.utils import get_expected_length

    if dataset.file_meta.TransferSyntaxUID.is_compressed:
        _dicom_pixels(dataset)  # Only decoding shows whether the installed decoders take this file.
    elif len(dataset.PixelData) < get_expected_length(dataset):
        raise _UnusableError(_DAMAGED)
    elif dataset.PhotometricInterpretation.startswith("MONOCHROME"):
        dicom.display_values(np.zeros((1, 1), np.uint16), dataset)  # A bad lookup table shows on any pixel.


def _dicom_pixels(dataset: Any) -> np.ndarray:
    """Decodes a DICOM file's pixels as a viewer shows them, to (rows, columns) or (rows, columns, 3)."""
    from pydicom.pixels import apply_color_lut, pixel_array

    dicom.decompress(dataset)
    try:
        pixels = pixel_array(dataset)
    except (RuntimeError, NotImplementedError):
        name = dataset.file_meta.TransferSyntaxUID.name
        raise _UnusableError(f"DICOM that is damaged or needs another decoder for {name}") from None
    if dataset.PhotometricInterpretation == "PALETTE COLOR":
        return np.asarray(apply_color_lut(pixels, dataset))
    return pixels if pixels.ndim == 3 else dicom.display_values(pixels, dataset)
