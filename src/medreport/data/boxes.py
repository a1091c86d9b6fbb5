"""Reads a table of boxes that mark findings on the images of a studies table."""

from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from medreport.data.headers import find_column
from medreport.data.image_files import IMAGE_SUFFIXES, without_suffix
from medreport.data.readers.table_columns import cell_string
from medreport.data.tables import read_table
from medreport.data.views import reading_order
from medreport.errors import MedreportError

# These are the accepted names of each column, the surest first. NIH's BBox_List_2017.csv has `Image Index`,
# `Finding Label` and `Bbox [x`. Beside `w` and `h`, `width` and `height` are likely to be the image's own.
_COLUMNS = {
    "id": ("image", "image_id", "image_index", "study_id", "id"),
    "finding": ("finding", "label", "class", "class_name", "finding_label"),
    "x": ("x", "left", "x_min", "bbox_x"),
    "y": ("y", "top", "y_min"),
    "width": ("w", "width"),
    "height": ("h", "height"),
}


_Image = tuple[str, str]  # a study's id, and the path of one of its images


class Box(NamedTuple):
    """One box, in the pixels of its image."""

    row: int  # Messages give this row of the file, since the id may identify a patient.
    study: str
    image: str  # the image's path
    finding: str  # as the file names it
    corners: tuple[float, float, float, float]  # left, top, right and bottom


def read_boxes(path: Path, studies: pd.DataFrame) -> tuple[list[Box], int]:
    """Returns the boxes on the studies' images, and the number of boxes that belong to none of them.

    A box's `id` is the end of an image's path, or a study's id, which means its first frontal image.
    """
    table = read_table(path, expect=list(_COLUMNS.values()))
    if table.empty:
        raise MedreportError(f"{path} has a header but no boxes.")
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

    if (numbers <= 1).all(axis=None):
        raise MedreportError(f"{path} gives its boxes as shares of the image. Give them in pixels.")

    by_study, by_file = _index_images(studies)
    boxes = []
    for (row, name, finding), (x, y, width, height) in zip(
        cells[["id", "finding"]].itertuples(), numbers.to_numpy().tolist(), strict=True
    ):
        file = without_suffix(name.replace("\\", "/").removeprefix("./"))
        is_study = name in by_study and not name.lower().endswith(tuple(IMAGE_SUFFIXES))
        matches = {by_study[name]} if is_study else by_file.get(file, set())
        if len(matches) > 1:
            raise MedreportError(f"{path}, row {row}: several images have that name. Give more of its path.")
        boxes += [Box(row, *match, finding, (x, y, x + width, y + height)) for match in matches]
    if not boxes:
        raise MedreportError(f"No box in {path} has the id of a scored study, or the name of its image.")
    return boxes, len(cells) - len(boxes)


def _index_images(studies: pd.DataFrame) -> tuple[dict[str, _Image], dict[str, set[_Image]]]:
    """Returns each study's first frontal image, and the images whose path may end in each way.

    An ending has no suffix, since a copy of the images may be in another format.
    """
    by_study = {}
    by_file = defaultdict(set)
    for study, images, views in studies[["id", "images", "views"]].to_numpy():
        by_study[study] = (study, images[reading_order(views)[0]])
        for image in images:
            parts = without_suffix(Path(image).as_posix()).split("/")
            for start in range(len(parts)):
                by_file["/".join(parts[start:])].add((study, image))
    return by_study, by_file
