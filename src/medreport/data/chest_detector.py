"""Recognises chest radiographs from their pixels alone, with no model.

The thresholds were chosen on IU X-Ray's training studies and on half of the NIH patients.
`benchmarks/views.py` and `benchmarks/unfamiliar.py` measure them.
"""

from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from PIL import Image

from medreport.data.images import ImageError, load_image

TRAINED_ON_CHESTS = "chest_radiographs"  # This asset of a model holds the result of `are_chest_radiographs`.
CLEARLY_FRONTAL = 3.5  # No lateral among IU X-Ray's training studies scores this much.
SAMPLE_SIZE = 48  # This many images stand for a data set.

_PREVIEW_SIDE = 256  # Borders are looked for in a copy with this many pixels a side.
_MAX_BORDER_SHARE = 0.4  # Each border may take this share of the width or height.
_BORDER_NOISE = 4  # A border's pixels may differ from its grey level by this much.
_MIN_UNIFORM_SHARE = 0.9  # This share of a border's line must have its grey level.
_THUMBNAIL_SIDE = 64  # Colour and texture are judged in a copy with this many pixels a side.
_MAX_CHROMA = 6  # A pixel's channels may differ by this many levels, beyond the picture's tint.
_MIN_CONTRAST = 10  # This is the standard deviation of the picture's centre, in grey levels.
_MIN_STRUCTURE = 3  # This is the same, without noise and gradients.
_MIN_ROUGHNESS, _MAX_ROUGHNESS = 0.04, 0.6
_SMALL_SIDE = 32  # The lungs are looked for in a still smaller copy.
_MAX_SHIFT = 4  # The spine may lie half as many columns off centre.
_LUNG_ROWS = slice(8, 20)
_MIN_SYMMETRY = 0.5
_MIN_FRONTAL_SCORE = 3.0
_POSSIBLY_FRONTAL = 2.3  # 94% of NIH's frontals score this much, and 5% of IU X-Ray's laterals.


class Appearance(NamedTuple):
    """A description of what one picture looks like, judged from its pixels."""

    blank: bool = False
    radiograph: bool = False  # It may be a chest radiograph, of any view.
    frontal_score: float = 0.0  # It is 0 unless the picture looks like a frontal chest.
    possibly_frontal: bool = False  # It is likelier a frontal chest than a lateral one.
    inverted: bool = False  # It looks like a frontal chest with black and white swapped.
    frontal_likeness: float = 0.0  # It ranks radiographs, including those whose `frontal_score` is 0.


def appearance_of(picture: Image.Image) -> Appearance:
    """Describes a picture as `load_image` returns it, without regard to a uniform border or a tint."""
    preview = picture.resize(
        (min(picture.width, _PREVIEW_SIDE), min(picture.height, _PREVIEW_SIDE)), Image.Resampling.BOX
    )
    if preview.getcolors(maxcolors=1):
        return Appearance(blank=True)
    inside = preview.crop(_inside_borders(np.asarray(preview.convert("L"), np.int16)))
    pixels = np.asarray(inside.resize((_THUMBNAIL_SIDE, _THUMBNAIL_SIDE), Image.Resampling.BOX), np.float32)
    if pixels.ndim == 3:
        if not _has_one_hue(pixels):
            return Appearance()
        pixels = pixels.mean(2)
    centre = pixels[12:-12, 12:-12]  # Labels and the collimator's edges lie outside it.
    if centre.std() < _MIN_CONTRAST or _structure(centre) < _MIN_STRUCTURE:
        return Appearance()
    roughness = _roughness(centre)
    if not _MIN_ROUGHNESS <= roughness <= _MAX_ROUGHNESS:
        return Appearance()
    small = pixels.reshape(_SMALL_SIDE, 2, _SMALL_SIDE, 2).mean((1, 3))
    small = (small - small.mean()) / (small.std() or 1)
    frontal_score = _frontal_score(small)
    if _photograph_score(small, roughness) > 0:
        return Appearance(inverted=not frontal_score and _frontal_score(-small) >= CLEARLY_FRONTAL)
    likeness = frontal_score or _frontal_likeness(small, _symmetry(small))
    return Appearance(
        radiograph=True,
        frontal_score=frontal_score,
        possibly_frontal=likeness >= _POSSIBLY_FRONTAL,
        frontal_likeness=likeness,
    )


def are_chest_radiographs(paths: Sequence[str]) -> bool | None:
    """Returns whether a data set's images are chest radiographs, or None if none of a sample can be read."""
    appearances = []
    for index in np.random.default_rng(0).permutation(len(paths))[:SAMPLE_SIZE]:
        with suppress(ImageError):  # Training from cached features needs no images.
            appearances.append(appearance_of(load_image(paths[index], draft=True)))
    if not appearances:
        return None
    radiographs = sum(appearance.radiograph for appearance in appearances)
    frontals = sum(appearance.frontal_score > 0 for appearance in appearances)
    return radiographs >= 0.95 * len(appearances) and frontals > 0.25 * len(appearances)


def _inside_borders(grey: np.ndarray) -> tuple[int, int, int, int]:
    """Returns the left, top, right and bottom of what lies inside a picture's uniform borders."""
    left = top = 0
    bottom, right = grey.shape
    for _ in range(2):  # A white margin may lie around a collimator's black border.
        rows = grey[top:bottom, left:right]
        top, bottom = top + _border_width(rows), bottom - _border_width(rows[::-1])
        columns = grey[top:bottom, left:right].T
        left, right = left + _border_width(columns), right - _border_width(columns[::-1])
    return left, top, right, bottom


def _border_width(lines: np.ndarray) -> int:
    """Returns how many of the first lines have the outermost line's level, apart from a label on them."""
    level = np.sort(lines[0])[lines.shape[1] // 2]
    widest = int(len(lines) * _MAX_BORDER_SHARE)
    for width, line in enumerate(lines[:widest]):
        if np.count_nonzero(np.abs(line - level) <= _BORDER_NOISE) < _MIN_UNIFORM_SHARE * len(line):
            return width
    return widest


def _has_one_hue(pixels: np.ndarray) -> bool:
    """Returns whether a colour picture is a grey or tinted one, whose colours all lie along one line."""
    colours = pixels.reshape(-1, 3)
    terms = np.stack([colours.mean(1), np.ones(len(colours))], 1)
    off_line = colours - terms @ np.linalg.lstsq(terms, colours, rcond=None)[0]
    return bool(np.quantile(np.ptp(off_line, axis=1), 0.75) <= _MAX_CHROMA)  # An annotation may differ.


def _structure(pixels: np.ndarray) -> float:
    """Returns the standard deviation that is left of a square picture without its noise and its gradient."""
    side = len(pixels) // 4
    blocks = pixels.reshape(side, 4, side, 4).mean((1, 3))
    return float((blocks - blocks.mean(0) - blocks.mean(1, keepdims=True)).std())


def _roughness(pixels: np.ndarray) -> float:
    """Returns the strength of the sharpest edges, relative to the contrast.

    A radiograph sums everything along each ray, so it lacks the outlines of a photograph's objects.
    """
    neighbours = (pixels[:-2, 1:-1] + pixels[2:, 1:-1] + pixels[1:-1, :-2] + pixels[1:-1, 2:]) / 4
    return float(np.quantile(np.abs(pixels[1:-1, 1:-1] - neighbours), 0.97) / pixels.std())


def _photograph_score(pixels: np.ndarray, roughness: float) -> float:
    """Returns a score that is above 0 for most grey photographs, and for 0.2% of chest radiographs.

    A chest radiograph is smooth, has a bright abdomen below its lungs, and has dark air in a top corner.
    The weights are those of a logistic regression of crops of photographs against radiographs.
    """
    corner = min(pixels[:8, :4].mean(), pixels[:8, -4:].mean())
    return float(6.0 * np.log(roughness) - 3.5 * _abdomen_contrast(pixels) + 2.6 * corner + 7.2)


def _abdomen_contrast(pixels: np.ndarray) -> float:
    """Returns how much brighter the region of the abdomen is than that of the lungs."""
    return float(pixels[24:30, 8:24].mean() - pixels[8:18, 6:26].mean())


def _frontal_score(pixels: np.ndarray) -> float:
    """Returns the picture's `_frontal_likeness`, or 0 if it does not look like a frontal chest."""
    symmetry = _symmetry(pixels)
    if symmetry < _MIN_SYMMETRY or _abdomen_contrast(pixels) <= 0:
        return 0.0
    score = _frontal_likeness(pixels, symmetry)
    return score if score >= _MIN_FRONTAL_SCORE else 0.0


def _frontal_likeness(pixels: np.ndarray, symmetry: float) -> float:
    """Returns how much the picture looks like a frontal chest.

    A frontal chest is nearly symmetric. Its two lungs are darker than the mediastinum between them and
    the chest wall beside them.
    """
    profile = pixels[_LUNG_ROWS].mean(0)
    sides = profile, profile[::-1]  # Each runs from the picture's edge inwards.
    mediastinum = profile[13:19].max() - max(side[6:14].min() for side in sides)
    wall = min((np.maximum.accumulate(side) - side)[4:13].max() for side in sides)
    return float(2 * symmetry + mediastinum + wall)


def _symmetry(pixels: np.ndarray) -> float:
    """Returns the picture's highest correlation with its mirror image, about any axis near the centre."""
    best = 0.0
    for shift in range(-_MAX_SHIFT, _MAX_SHIFT + 1):
        part = pixels[:, max(shift, 0) : _SMALL_SIDE + min(shift, 0)]
        part = part - part.mean()
        if variance := np.square(part).sum():
            best = max(best, float((part * part[:, ::-1]).sum() / variance))
    return best
