"""Decides which of a study's images is its frontal one, for ingest and for generation alike."""

import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Literal

from medreport.data.chest_detector import CLEARLY_FRONTAL, appearance_of
from medreport.data.images import ImageError, load_image, view_position
from medreport.data.readers.base import parse_view

# A model reads a study's first image, trains on each image separately, or reads several together.
Views = Literal["first", "each", "fused"]

_READING_ORDER = {"frontal": 0, "": 1, "lateral": 2}
_UNMISTAKABLE_WORDS = {"frontal", "lateral"}  # Unlike `PA` or `RL`, these are never part of an id.


def score_image(path: Path | str) -> float:
    """Returns how much the image looks like a frontal chest, or 0 if it does not or cannot be read."""
    try:
        return appearance_of(load_image(path, draft=True)).frontal_score
    except ImageError:
        return 0.0


def find_views(
    images: Sequence[Any],
    known_views: Sequence[str] = (),
    score: Callable[[Any], float] = score_image,
    position: Callable[[Path], str] = view_position,
) -> list[str]:
    """Returns the view of each of one study's images: "frontal", "lateral", or "" if it is unknown.

    A known view wins, then the files' `stated_views`. Only if that leaves several images and no frontal are
    the images scored. Those that are clearly frontal chests become frontal, or else the likeliest one.
    Images of anything else, and files that cannot be read, stay unknown. `images` are paths, unless
    the caller passes its own `score`. A caller that has read the headers passes its own `position`.
    """
    views = list(known_views) or [""] * len(images)
    if not all(views):
        files = [os.fspath(image) if isinstance(image, str | os.PathLike) else "" for image in images]
        positions = [position(Path(file)) if file else "" for file in files]
        views = [view or stated for view, stated in zip(views, stated_views(positions, files), strict=True)]
    if len(views) < 2 or "frontal" in views:
        return views
    scores = [0.0 if view else score(image) for image, view in zip(images, views, strict=True)]
    if not max(scores):
        return views
    threshold = min(max(scores), CLEARLY_FRONTAL)
    return ["frontal" if value >= threshold else view for view, value in zip(views, scores, strict=True)]


def stated_views(positions: Sequence[str], files: Sequence[str]) -> list[str]:
    """Returns the view that each of a study's DICOM ViewPositions names, or else a word in its file's name.

    Letters that touch a digit are no word, as in `PA0001`. An abbreviation that every file's name has is
    ignored, since it may be part of an id, as in `RL_0017_1` and `RL_0017_2`.
    """
    names = [list(filter(str.isalpha, re.split(r"[\W_]+", Path(file).stem.lower()))) for file in files]
    views = []
    for position, words in zip(positions, names, strict=True):
        distinctive = [word for word in words if not all(word in name for name in names)]
        unmistakable = _UNMISTAKABLE_WORDS.intersection(words)
        views.append(
            parse_view(position) or parse_view(" ".join(distinctive)) or parse_view(" ".join(unmistakable))
        )
    return views


def reading_order(views: Sequence[str]) -> list[int]:
    """Returns the images' indices with frontals first, then unknown views, then laterals."""
    return sorted(range(len(views)), key=lambda index: _READING_ORDER.get(views[index], 1))
