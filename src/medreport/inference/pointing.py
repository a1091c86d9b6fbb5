"""Checks a model's maps against boxes, beside a floor that always points at a finding's usual place."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from PIL import Image

from medreport.data.boxes import Box
from medreport.data.images import load_image
from medreport.data.studies import study_contexts
from medreport.errors import MedreportError
from medreport.inference.gradcam import finding_maps, scaled_size, stretch_map
from medreport.methods.base import Method
from medreport.progress import progress

_PEAK_PIXELS = 256  # A map's peak is sought on a picture with this many pixels along its longer side.
_PLACES = 64  # The usual place is sought among this many places a side.
_MAX_OVERHANG = 0.05  # A box may reach past its image by this share of the image's side.


class BoxedFinding(NamedTuple):
    """One finding on one image. Its places are shares of the image's width and height."""

    study: str
    patient: str
    finding: str
    boxes: np.ndarray  # (boxes, 4): left, top, right and bottom
    peak: np.ndarray  # (2,): the x and the y at which its map is highest, or NaN if the map is flat


def point_at_findings(
    model: Method, studies: pd.DataFrame, boxes: Sequence[Box], class_of: Mapping[str, str]
) -> list[list[dict[str, Any]]]:
    """Returns each study's cell of the column `pointing`. `class_of` gives the class of each box's finding.

    The model reads the boxed image as the study's only one. A map is drawn whether or not the model's report
    would have mentioned the finding.
    """
    contexts = dict(
        zip(studies["id"], study_contexts(studies, model.reads_context(model.settings)), strict=True)
    )
    patients = dict(zip(studies["id"], studies["patient"], strict=True))
    by_image: dict[tuple[str, str], dict[str, list[Box]]] = defaultdict(lambda: defaultdict(list))
    for box in boxes:
        by_image[box.study, box.image][class_of[box.finding]].append(box)

    found = []
    for (study, path), by_class in progress(by_image.items(), "Pointing", "images"):
        image = load_image(Path(path))
        maps = finding_maps(model, image, list(by_class), contexts[study])
        for (cls, class_boxes), heat in zip(by_class.items(), maps, strict=True):
            shares = np.array([_as_shares(box, image) for box in class_boxes])
            found.append(BoxedFinding(study, patients[study], cls, shares, _peak(heat, image, model)))

    cells = defaultdict(list)
    for item, place in zip(found, usual_places(found), strict=True):
        hit, usual_hit = (bool(_is_inside(point, item.boxes)) for point in (item.peak, place))
        cells[item.study].append({"finding": item.finding, "hit": hit, "usual_hit": usual_hit})
    return [cells[study] for study in studies["id"]]


def usual_places(found: Sequence[BoxedFinding]) -> list[np.ndarray]:
    """Returns for each item the place that the most boxes of its finding cover, among the other patients.

    With no other patient, that is the image's centre.
    """
    steps = (np.arange(_PLACES) + 0.5) / _PLACES
    places = np.stack(np.meshgrid(steps, steps), axis=-1).reshape(-1, 2)
    places = places[np.argsort(np.square(places - 0.5).sum(1), kind="stable")]  # A tie goes to the middle.
    covered_by_all: dict[str, Any] = defaultdict(int)
    covered_by_patient: dict[tuple[str, str], Any] = defaultdict(int)
    for item in found:
        is_covered = _is_inside(places, item.boxes).astype(np.int32)
        covered_by_all[item.finding] += is_covered
        covered_by_patient[item.finding, item.patient] += is_covered
    return [
        places[(covered_by_all[item.finding] - covered_by_patient[item.finding, item.patient]).argmax()]
        for item in found
    ]


def _is_inside(points: np.ndarray, boxes: np.ndarray) -> Any:
    """Returns whether each of (..., 2) points lies in any of (boxes, 4) boxes."""
    points = points[..., None, :]
    return ((boxes[:, :2] <= points) & (points <= boxes[:, 2:])).all(-1).any(-1)


def _as_shares(box: Box, image: Image.Image) -> np.ndarray:
    """Returns a box's corners as shares of its image, and refuses one that does not lie on it."""
    shares = np.array(box.corners) / (2 * image.size)
    if shares.min() < -_MAX_OVERHANG or shares.max() > 1 + _MAX_OVERHANG:
        raise MedreportError(
            f"The box in row {box.row} lies outside its image of {image.width} × {image.height} pixels. "
            "If the images were resized, scale the boxes to match."
        )
    return shares


def _peak(heat: np.ndarray, image: Image.Image, model: Method) -> np.ndarray:
    """Returns the point at which a map is highest, once it is laid over the image as on the pages."""
    if heat.min() == heat.max():
        return np.full(2, np.nan)
    width, height = scaled_size(image, _PEAK_PIXELS)
    values = stretch_map(heat, (width, height), model.vision.settings.fit)
    y, x = np.unravel_index(values.argmax(), values.shape)
    return np.array([(x + 0.5) / width, (y + 0.5) / height])
