"""Lookup tables against PS3.3 C.11 written plainly, and compressed files against pydicom's samples."""

import io
from importlib.resources import files

import imagecodecs
import numpy as np
import pydicom
import pytest
from layouts import write_dicom
from pydicom import encaps, uid

from medreport.data import images
from medreport.data.images import ImageError, check_image, load_image

RAMP = np.arange(4096).reshape(64, 64)
CURVE = (np.arange(4096) / 4095) ** 0.5
SAMPLES = files("pydicom") / "data" / "test_files"


def table(entries, first, bits, form):
    item = pydicom.Dataset()
    item.add_new("LUTDescriptor", "SS" if first < 0 else "US", [len(entries) % 2**16, first, bits])
    words = np.array(entries, np.uint8 if "packed" in form else "<u2").tobytes()
    vr, data = ("US", np.frombuffer(words, "<u2").tolist()) if "US" in form else ("OW", words)
    item.add_new("LUTData", vr, data)
    return item


def plainly(pixels, entries, first):
    shown = np.array([entries[min(max(int(p) - first, 0), len(entries) - 1)] for p in pixels.flat], float)
    return (255 * (shown - shown.min()) / np.ptp(shown)).reshape(pixels.shape)


def written(path, pixels, bits=12, **tags):
    write_dicom(path, pixels.astype(np.int16 if pixels.min() < 0 else np.uint16), bits=bits, **tags)
    check_image(path)
    return np.asarray(load_image(path))


@pytest.mark.parametrize("sequence", ["VOILUTSequence", "ModalityLUTSequence"])
@pytest.mark.parametrize(
    ("bits", "form"), [(8, "US"), (8, "OW"), (8, "packed OW"), (8, "packed US"), (12, "OW"), (16, "US")]
)
@pytest.mark.parametrize(("offset", "first"), [(0, 0), (0, 1000), (-2048, -2048), (-2048, -500)])
def test_a_table_of_any_depth_and_start(sequence, bits, form, offset, first, tmp_path):
    entries = np.rint(CURVE[:2048] * (2**bits - 1)).astype(int).tolist()
    shown = written(tmp_path / "a.dcm", RAMP + offset, **{sequence: [table(entries, first, bits, form)]})
    assert abs(shown - plainly(RAMP + offset, entries, first)).max() <= 0.51


def test_wide_signed_pixels_do_not_overflow_the_index(tmp_path):
    pixels, entries = RAMP * 16 - 2**15, list(range(2**16))[::-1]
    shown = written(tmp_path / "a.dcm", pixels, 16, ModalityLUTSequence=[table(entries, -(2**15), 16, "OW")])
    assert abs(shown - plainly(pixels, entries, -(2**15))).max() <= 0.51


@pytest.mark.parametrize("first", [-1024, 2**16 - 1024])
def test_the_voi_table_follows_the_rescale(first, tmp_path):
    entries = np.rint(CURVE * 255).astype(int).tolist()
    tags = {"RescaleSlope": 1, "RescaleIntercept": -1024, "VOILUTSequence": [table(entries, first, 8, "OW")]}
    assert abs(written(tmp_path / "a.dcm", RAMP, **tags) - plainly(RAMP, entries, 0)).max() <= 0.51


@pytest.mark.parametrize("sequence", ["VOILUTSequence", "ModalityLUTSequence"])
def test_a_blank_table_leaves_the_window_to_decide(sequence, tmp_path):
    window, blank = {"WindowCenter": 1000, "WindowWidth": 500}, pydicom.Dataset()
    blank.add_new("LUTDescriptor", "US", None)
    blank.add_new("LUTData", "OW", None)
    expected = written(tmp_path / "a.dcm", RAMP, **window)
    assert (written(tmp_path / "b.dcm", RAMP, **window, **{sequence: [blank]}) == expected).all()


def test_a_table_that_is_cut_short_is_damage(tmp_path):
    item = table(range(4096), 0, 16, "OW")
    item.LUTData = item.LUTData[:4096]
    with pytest.raises(ImageError, match="damaged"):
        written(tmp_path / "a.dcm", RAMP, VOILUTSequence=[item])


@pytest.mark.parametrize(
    ("packed", "plain", "within"),
    [
        ("MR_small_jpeg_ls_lossless", "MR_small", 0),  # signed
        ("SC_rgb_jpeg_gdcm", "SC_rgb_rle", 0),  # lossless, in colour
        ("SC_rgb_jls_lossy_line", "SC_rgb_rle", 3),
    ],
)
def test_other_encoders_files_equal_their_uncompressed_twins(packed, plain, within):
    ours, theirs = (np.asarray(load_image(SAMPLES / f"{name}.dcm"), int) for name in (packed, plain))
    assert abs(ours - theirs).max() <= within


ENCODERS = {
    uid.JPEGLosslessSV1: lambda pixels: imagecodecs.jpeg8_encode(pixels, lossless=True, bitspersample=12),
    uid.JPEGExtended12Bit: lambda pixels: imagecodecs.jpeg8_encode(pixels, 100, bitspersample=12),
    uid.JPEGLSLossless: imagecodecs.jpegls_encode,
}


def packed(path, syntax, frame):
    dataset, stream = pydicom.dcmread(path), io.BytesIO()
    dataset.PixelData, dataset.file_meta.TransferSyntaxUID = encaps.encapsulate([bytes(frame)]), syntax
    dataset.save_as(stream)
    return stream.getvalue()


@pytest.mark.parametrize("syntax", ENCODERS)
def test_twelve_bits_are_decoded_and_a_short_or_larger_stream_is_refused(syntax, tmp_path, monkeypatch):
    path, pixels = tmp_path / "a.dcm", RAMP.astype(np.uint16)
    expected, frame = written(path, RAMP), ENCODERS[syntax](pixels)
    assert abs(np.asarray(load_image("", packed(path, syntax, frame)), int) - expected).max() <= 1
    monkeypatch.setattr(images, "MAX_PIXELS", 64 * 64)
    for wrong in (frame[: len(frame) // 2], ENCODERS[syntax](np.tile(pixels, (2, 2)))):
        with pytest.raises(ImageError):
            check_image("", packed(path, syntax, wrong))
