"""Turns a DICOM file's stored values into those that a viewer shows, by the standard's PS3.3 C.11."""

from contextlib import suppress
from typing import Any

import numpy as np


def decompress(dataset: Any) -> None:
    """Decompresses lossless JPEG, 12-bit JPEG and JPEG-LS in place, and leaves other formats to pydicom.

    The decoders that pydicom offers for these three are GPL, or else crash or hang on a damaged file.
    """
    from pydicom import encaps, uid

    syntax = dataset.file_meta.TransferSyntaxUID
    is_12_bit = syntax == uid.JPEGExtended12Bit and dataset.BitsStored > 8
    if not (is_12_bit or syntax in (uid.JPEGLossless, uid.JPEGLosslessSV1, *uid.JPEGLSTransferSyntaxes)):
        return
    from imagecodecs import jpeg8_decode, jpegls_decode

    frame = next(encaps.generate_frames(dataset.PixelData, number_of_frames=1))
    if b"\xff\xd9" not in frame.rstrip(b"\0")[-64:]:
        raise ValueError("The stream has no end, and a decoder would make up the rest.")
    decode: Any = jpegls_decode if syntax in uid.JPEGLSTransferSyntaxes else jpeg8_decode
    shape = (
        (dataset.Rows, dataset.Columns, 3)
        if dataset.SamplesPerPixel == 3
        else (dataset.Rows, dataset.Columns)
    )
    for dtype in (np.uint16, np.uint8):  # The stream has its own depth, whatever the header says.
        with suppress(ValueError, RuntimeError):  # Given `out`, a stream of another size is refused unread.
            pixels = decode(frame, out=np.empty(shape, dtype)).astype(f"<u{dataset.BitsAllocated // 8}")
            dataset.add_new("PixelData", "OW", pixels.tobytes())
            dataset.PlanarConfiguration = 0
            dataset.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
            return


def display_values(pixels: np.ndarray, dataset: Any) -> np.ndarray:
    """Applies the header's rescaling, window or lookup tables to grey pixels, so that higher is brighter.

    Anonymisers and converters leave blank, zero or stale display settings. Those are passed over.
    """
    from pydicom.pixels import apply_windowing

    _lift_functional_groups(dataset)
    pixels = _clip_padding(pixels, dataset.get("PixelPaddingValue"))
    if table := _first_lookup_table(dataset, "ModalityLUTSequence"):
        pixels = _apply_lookup_table(pixels, table, dataset)
    elif dataset.get("RescaleSlope") and dataset.get("RescaleIntercept") is not None:
        pixels = pixels.astype(np.float64) * float(dataset.RescaleSlope) + float(dataset.RescaleIntercept)
    else:
        dataset.pop("RescaleSlope", None)
    if not dataset.get("VOILUTFunction"):
        dataset.pop("VOILUTFunction", None)
    windowed = pixels
    if table := _first_lookup_table(dataset, "VOILUTSequence"):
        windowed = _apply_lookup_table(pixels, table, dataset)
    elif dataset.get("WindowWidth") and dataset.get("WindowCenter") is not None:
        with suppress(ValueError):
            windowed = apply_windowing(pixels, dataset)
    if windowed.min() < windowed.max():  # A window that leaves the image blank is stale.
        pixels = windowed
    return -pixels.astype(np.float32) if dataset.PhotometricInterpretation == "MONOCHROME1" else pixels


def _lift_functional_groups(dataset: Any) -> None:
    """Copies the rescaling and the window of an enhanced image's one frame to the top of its header."""
    for groups in ("SharedFunctionalGroupsSequence", "PerFrameFunctionalGroupsSequence"):
        for group in (dataset.get(groups) or ())[:1]:
            for macro in ("PixelValueTransformationSequence", "FrameVOILUTSequence"):
                for item in (group.get(macro) or ())[:1]:
                    dataset.update(item)


def _clip_padding(pixels: np.ndarray, padding: object) -> np.ndarray:
    """Clips padding far outside the image's own values, or stretching would leave the image few levels."""
    if isinstance(padding, int) and (content := pixels[pixels != padding]).size:
        low, high = int(content.min()), int(content.max())
        if max(low - padding, padding - high) > high - low:
            return pixels.clip(low, high)
    return pixels


def _first_lookup_table(dataset: Any, sequence: str) -> Any:
    """Returns the first table of a sequence that is not blank. A sequence of blank ones is removed."""
    filled = (
        item for item in dataset.get(sequence) or () if item.get("LUTDescriptor") and item.get("LUTData")
    )
    if not (table := next(filled, None)):
        dataset.pop(sequence, None)
    return table


def _apply_lookup_table(pixels: np.ndarray, table: Any, dataset: Any) -> np.ndarray:
    """Maps each pixel through a DICOM lookup table.

    pydicom 3.0's own lookup keeps the index in the entries' type or the pixels', and both overflow.
    """
    count, first, bits = table.LUTDescriptor
    count = count % 2**16 or 2**16  # The count is unsigned, and zero stands for 65,536.
    data = table.LUTData
    order = "<" if dataset.file_meta.TransferSyntaxUID.is_little_endian else ">"
    entries = np.frombuffer(data, f"{order}u2") if isinstance(data, bytes) else np.array(data, ndmin=1)
    if bits <= 8 and len(entries) == (count + 1) // 2:  # Two entries are packed in each word.
        entries = entries.astype("<u2").view(np.uint8)
    if len(entries) < count - 1:
        raise ValueError("The lookup table is cut short.")
    if first >= 2**15 and first > pixels.max():  # It is a negative number, stored as unsigned.
        first -= 2**16
    return entries[:count].astype(np.uint16).take(np.rint(pixels).astype(np.int32) - first, mode="clip")
