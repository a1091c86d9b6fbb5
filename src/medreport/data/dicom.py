"""From a DICOM file's stored values to those that a viewer shows, by PS3.3 C.11."""

from contextlib import suppress
from typing import Any

import numpy as np


def decompress(dataset: Any) -> None:
    """Lossless JPEG, 12-bit JPEG and JPEG-LS, in place. pydicom's own decoders take the rest.

    Those that pydicom offers for these are GPL, or else crash or hang on a damaged file.
    """
    from pydicom import encaps, uid

    syntax = dataset.file_meta.TransferSyntaxUID
    deep = syntax == uid.JPEGExtended12Bit and dataset.BitsStored > 8
    if not (deep or syntax in (uid.JPEGLossless, uid.JPEGLosslessSV1, *uid.JPEGLSTransferSyntaxes)):
        return
    from imagecodecs import jpeg8_decode, jpegls_decode

    frame = next(encaps.generate_frames(dataset.PixelData, number_of_frames=1))
    if b"\xff\xd9" not in frame.rstrip(b"\0")[-64:]:
        raise ValueError("The stream has no end, and a decoder would make up the rest.")
    decode: Any = jpegls_decode if syntax in uid.JPEGLSTransferSyntaxes else jpeg8_decode
    shape = (dataset.Rows, dataset.Columns, *[3] * (dataset.SamplesPerPixel == 3))
    for depth in (np.uint16, np.uint8):  # the stream's own, whatever the header says
        with suppress(ValueError, RuntimeError):  # given `out`, a stream of another size is refused unread
            pixels = decode(frame, out=np.empty(shape, depth)).astype(f"<u{dataset.BitsAllocated // 8}")
            dataset.add_new("PixelData", "OW", pixels.tobytes())
            dataset.PlanarConfiguration, dataset.file_meta.TransferSyntaxUID = 0, uid.ExplicitVRLittleEndian
            return


def displayed(pixels: np.ndarray, dataset: Any) -> np.ndarray:
    """Anonymisers and converters leave blank, zero or stale display settings. Those are passed over."""
    from pydicom.pixels import apply_windowing

    pixels = _unpadded(pixels, dataset.get("PixelPaddingValue"))
    if table := _table(dataset, "ModalityLUTSequence"):
        pixels = _looked_up(pixels, table, dataset)
    elif dataset.get("RescaleSlope") and dataset.get("RescaleIntercept") is not None:
        pixels = pixels.astype(np.float64) * float(dataset.RescaleSlope) + float(dataset.RescaleIntercept)
    else:
        dataset.pop("RescaleSlope", None)
    if not dataset.get("VOILUTFunction"):
        dataset.pop("VOILUTFunction", None)
    shown = pixels
    if table := _table(dataset, "VOILUTSequence"):
        shown = _looked_up(pixels, table, dataset)
    elif dataset.get("WindowWidth") and dataset.get("WindowCenter") is not None:
        with suppress(ValueError):
            shown = apply_windowing(pixels, dataset)
    pixels = shown if shown.min() < shown.max() else pixels
    return -pixels.astype(np.float32) if dataset.PhotometricInterpretation == "MONOCHROME1" else pixels


def _unpadded(pixels: np.ndarray, padding: object) -> np.ndarray:
    """Padding far outside the picture's own values would leave it a few levels after stretching."""
    if isinstance(padding, int) and (own := pixels[pixels != padding]).size:
        low, high = int(own.min()), int(own.max())
        if max(low - padding, padding - high) > high - low:
            return pixels.clip(low, high)
    return pixels


def _table(dataset: Any, sequence: str) -> Any:
    """The first lookup table that is not blank. A sequence of blank ones is removed."""
    filled = (
        item for item in dataset.get(sequence) or () if item.get("LUTDescriptor") and item.get("LUTData")
    )
    if not (table := next(filled, None)):
        dataset.pop(sequence, None)
    return table


def _looked_up(pixels: np.ndarray, table: Any, dataset: Any) -> np.ndarray:
    """pydicom 3.0's own lookup keeps the index in the entries' type or the pixels', and both overflow."""
    count, first, bits = table.LUTDescriptor
    count, data = count % 2**16 or 2**16, table.LUTData
    order = "<" if dataset.file_meta.TransferSyntaxUID.is_little_endian else ">"
    entries = np.frombuffer(data, f"{order}u2") if isinstance(data, bytes) else np.array(data, ndmin=1)
    if bits <= 8 and len(entries) == (count + 1) // 2:  # two to a word
        entries = entries.astype("<u2").view(np.uint8)
    if len(entries) < count - 1:
        raise ValueError("The lookup table is cut short.")
    if first >= 2**15 and first > pixels.max():  # a negative number, stored as unsigned
        first -= 2**16
    return entries[:count].astype(np.uint16).take(np.rint(pixels).astype(np.int32) - first, mode="clip")
