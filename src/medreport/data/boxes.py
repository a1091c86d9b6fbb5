"""Reads a table of boxes that mark findings on the images of a studies table."""

from collections import defaultdict
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import numpy as np
import pandas as pd

from medreport.data.headers import find_column
from medreport.data.image_files import without_suffix
from medreport.data.readers.table_columns import cell_string
from medreport.data.tables import read_table
from medreport.data.views import reading_order
from medreport.errors import MedreportError

# These are the accepted names of each column. The last of each are those of NIH's BBox_List_2017.csv.
_COLUMNS = {
    "id": ("id", "study_id", "image", "image_id", "image_index"),
    "finding": ("finding", "label", "class", "class_name", "finding_label"),
    "x": ("x", "left", "x_min", "bbox_x"),
    "y": ("y", "top", "y_min"),
    "width": ("width", "w"),
    "height": ("height", "h"),
}


class Box(NamedTuple):
    """One box, in the pixels of its image."""

    row: int  # Messages give this row of the file, since the id may identify a patient.
    study: str
    image: str  # the image's path
    finding: str  # as the file names it
    corners: tuple[float, float, float, float]  # left, top, right and bottom


def read_boxes(path: Path, studies: pd.DataFrame) -> tuple[list[Box], int]:
    """Returns the boxes on the studies' images, and the number of boxes that belong to none of them.

    A box's `id` is an image's file name, or a study's id. The latter means the study's first frontal image.
    """
    table = read_table(path, expect=list(_COLUMNS.values()))
    cells = pd.DataFrame(
        {role: table[find_column(table, names)].map(cell_string) for role, names in _COLUMNS.items()}
    )
    numbers = cells[["x", "y", "width", "height"]].apply(
        lambda column: pd.to_numeric(column.str.replace(",", "."), errors="coerce")
    )
    is_valid = np.isfinite(numbers).all(axis=1) & (numbers[["width", "height"]] > 0).all(axis=1)
    is_valid &= cells["finding"] != ""
    if not is_valid.all():
        raise MedreportError(
            f"{path}, row {is_valid.idxmin()}: a box needs a finding, numbers for x and y, and a width and a "
            "height above 0."
        )

    images = _images_by_name(studies)
    boxes = []
    for (row, name, finding), (x, y, width, height) in zip(
        cells[["id", "finding"]].itertuples(), numbers.to_numpy().tolist(), strict=True
    ):
        matches = images.get(name) or images.get(_bare_name(name), set())
        if len(matches) > 1:
            raise MedreportError(f"{path}, row {row}: several images have that name. Give the study's id.")
        boxes += [Box(row, *match, finding, (x, y, x + width, y + height)) for match in matches]
    if not boxes:
        raise MedreportError(f"No box in {path} has the id of a scored study, or the name of its image.")
    return boxes, len(cells) - len(boxes)


def _images_by_name(studies: pd.DataFrame) -> dict[str, set[tuple[str, str]]]:
    """Returns the study and the path of each image that a name may mean. A study's id comes first."""
    by_file = defaultdict(set)
    by_study = {}
    for study, images, views in studies[["id", "images", "views"]].to_numpy():
        by_study[study] = {(study, images[reading_order(views)[0]])}
        for image in images:
            by_file[_bare_name(image)].add((study, image))
    return by_file | by_study


def _bare_name(path: str) -> str:
    """Returns a file's name without its folders and its suffix."""
    return without_suffix(PurePosixPath(path.replace("\\", "/")).name)
