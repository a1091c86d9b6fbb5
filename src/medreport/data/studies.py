"""Reads and writes the studies table, which has one row for each study and is stored as Parquet."""

import json
import os
import shutil
from collections.abc import Iterable, Mapping, Sequence
from itertools import takewhile
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from medreport.data.context import PRIOR_IMAGE, PRIOR_REPORT, with_priors
from medreport.errors import MedreportError
from medreport.files import check_version, digest
from medreport.privacy import private_output

FORMAT = 1
SPLITS = ("train", "val", "test")
# This split holds the studies that a split file leaves out, for `train.extra_data`. Studies with labels alone
# are all in it, unless they come with a split.
EXTRA_SPLIT = "extra"
GIVEN_PATIENT = "given_patient"  # This column has each study's own patient id, if `patient` names a group.
PIXEL_DIGESTS = "pixel_digests"  # This column has each image's digest without its metadata.
# A context holds what else is known of a study, by column. Each value is text, except for `prior_image`,
# which is a path or a picture.
Context = Mapping[str, Any]
ImagePaths = list[list[str]]  # Each study has the paths of its images.
# In a project, this symbolic link lies beside the table and leads to the images' folder. The stored paths go
# through it, so the table is the same wherever that folder lies.
IMAGES_LINK = ".images"

_STRING_LIST = pa.list_(pa.string())
_SCHEMA = {
    "id": pa.string(),
    "patient": pa.string(),
    "split": pa.string(),
    "images": _STRING_LIST,
    "image_digests": _STRING_LIST,
    "views": _STRING_LIST,
    "reports": _STRING_LIST,
    "normal": pa.bool_(),
    "labels": _STRING_LIST,
    PIXEL_DIGESTS: _STRING_LIST,
}
REQUIRED_COLUMNS = tuple(name for name in _SCHEMA if name != PIXEL_DIGESTS)  # Every studies table has these.
RESERVED_COLUMNS = tuple(
    _SCHEMA
)  # No method may read these as context, and no column of a source takes their names.


def write_studies(frame: pd.DataFrame, path: Path) -> None:
    """Stores `frame` and its `attrs`. `views`, `normal` and `labels` may be absent, meaning unknown."""
    columns: dict[str, list[Any]] = {name: frame[name].tolist() for name in frame.columns}
    columns.setdefault("views", [[""] * len(images) for images in columns["images"]])
    for name in ("normal", "labels"):
        columns.setdefault(name, [None] * len(frame))
    if missing := [name for name in REQUIRED_COLUMNS if name not in columns]:
        raise MedreportError(f"A studies table needs the columns {', '.join(missing)}.")
    columns["images"] = _portable_paths(columns["images"], _absolute_parent(path))
    names = [*REQUIRED_COLUMNS, *(name for name in columns if name not in REQUIRED_COLUMNS)]
    table = pa.table({name: pa.array(columns[name], _SCHEMA.get(name), from_pandas=True) for name in names})
    metadata = json.dumps({"format": FORMAT, "attrs": frame.attrs}, sort_keys=True)
    table = table.replace_schema_metadata({"medreport": metadata})
    with private_output(path) as scratch:
        # Another version of Arrow writes the same table as other bytes, on which DVC would retrain every run.
        if _already_holds(path, table):
            shutil.copyfile(path, scratch)
        else:
            pq.write_table(table, scratch, compression="zstd")


def read_studies(path: Path) -> pd.DataFrame:
    """Returns the table that `write_studies` stored, with Python lists and absolute image paths."""
    try:
        table = _read_parquet(path)
    except (OSError, pa.ArrowException) as error:
        cause = getattr(error, "strerror", None) or "it is not a whole Parquet file"
        raise MedreportError(f"Cannot read {path}: {cause}. `medreport ingest` writes studies.") from error
    metadata = json.loads((table.schema.metadata or {}).get(b"medreport", b"{}"))
    check_version("studies table", path, metadata.get("format"), FORMAT)
    frame = pd.DataFrame({name: _to_series(table[name]) for name in table.column_names})
    frame["images"] = _absolute_paths(list(frame["images"]), _absolute_parent(path))
    frame.attrs = metadata["attrs"]
    return frame


def is_studies_table(path: Path) -> bool:
    """Returns whether `write_studies` wrote this file."""
    try:
        return b"medreport" in (pq.read_schema(path).metadata or {})
    except (OSError, pa.ArrowException):
        return False


def study_contexts(studies: pd.DataFrame, names: Sequence[str]) -> list[dict[str, str]]:
    """Returns the columns `names` of each study, as text. A value that the table lacks is empty."""
    if {PRIOR_REPORT, PRIOR_IMAGE} & set(names) and set(REQUIRED_COLUMNS) <= set(studies):
        studies = with_priors(studies)
    table = studies.reindex(columns=list(names)).astype("string").fillna("")
    return [dict(zip(names, row, strict=True)) for row in table.to_numpy()]


def assign_folds(studies: pd.DataFrame, count: int) -> pd.Series:
    """Returns each study's fold for cross-validation by patient, or -1 outside the train and val splits.

    A fold holds its share of the training and of the validation patients. So the other folds always have
    validation studies to choose a checkpoint on, and the held-out fold chooses nothing.
    """
    pool = studies[studies["split"].isin(["train", "val"])]
    split_of = pool.groupby("patient")["split"].max()
    fewest = min((split_of == name).sum() for name in ("train", "val"))
    if fewest < 2 or len(split_of) < count:
        raise MedreportError(
            f"{count} folds need {count} patients outside the test split, and two in each of train and val. "
            f"There are {len(split_of)}, and {fewest} in the smaller of the two."
        )
    order = sorted(split_of.index, key=lambda patient: (split_of[patient], digest(patient)))
    fold_of = {patient: index % count for index, patient in enumerate(order)}
    return pool["patient"].map(fold_of).reindex(studies.index, fill_value=-1)


def shared_folder(paths: Iterable[str], separator: str = os.sep) -> str:
    """Returns the folder that holds all these files, with a final separator, or "" if there is none.

    Unlike `os.path.commonpath`, it keeps the paths' spelling, and takes those of different drives.
    """
    folders = {tuple(path.split(separator)[:-1]) for path in paths}
    levels = takewhile(lambda names: len(set(names)) == 1, zip(*folders, strict=False))
    return "".join(names[0] + separator for names in levels)


def _read_parquet(path: Path) -> pa.Table:
    with path.open("rb") as stream:
        # A thread of Arrow's that still held the stream as Python exits would abort the process.
        return pq.ParquetFile(stream, pre_buffer=False).read(use_threads=False)


def _already_holds(path: Path, table: pa.Table) -> bool:
    """Returns whether the file at `path` has the values and the metadata of `table`."""
    try:
        stored = _read_parquet(path) if path.is_file() else pa.table({})
    except (OSError, pa.ArrowException):
        return False
    return stored.schema.metadata == table.schema.metadata and stored.equals(table)


def _to_series(column: pa.ChunkedArray) -> pd.Series:
    """Converts an Arrow column, keeping lists as Python lists and letting booleans be missing."""
    if pa.types.is_list(column.type):
        return pd.Series(column.to_pylist(), dtype=object)
    return column.to_pandas(types_mapper={pa.bool_(): pd.BooleanDtype()}.get)


def _absolute_parent(path: Path) -> Path:
    return Path(os.path.normpath(path.absolute())).parent


def _absolute_paths(studies: ImagePaths, folder: Path) -> ImagePaths:
    """Returns the stored paths of a table in `folder` as absolute ones, with `IMAGES_LINK` followed."""
    link, linked_folder = f"./{IMAGES_LINK}/", os.path.realpath(folder / IMAGES_LINK)

    def absolute(image: str) -> str:
        if image.startswith(link):
            return os.path.normpath(f"{linked_folder}/{image.removeprefix(link)}")
        return os.path.normpath(f"{folder}/{image}") if image.startswith(".") else image

    return [[absolute(image) for image in images] for images in studies]


def _portable_paths(studies: list[list[Any]], folder: Path) -> ImagePaths:
    """Returns each study's image paths as they are stored, so that a project can be moved.

    A path inside the project, or else inside `folder`, becomes relative to `folder`. Any other is absolute.
    """
    ancestors = (folder, *folder.parents)
    project = next((path for path in ancestors if (path / "dvc.yaml").is_file()), folder)
    roots = [path for path in ancestors if path.is_relative_to(project)]
    prefixes = [(f"{root}{os.sep}", "../" * steps_up or "./") for steps_up, root in enumerate(roots)]

    def portable(image: Any) -> str:
        absolute = os.path.abspath(image)  # noqa: PTH100 - links are kept, and pathlib is slow at this scale
        for prefix, relative in prefixes:
            if absolute.startswith(prefix):
                return relative + absolute[len(prefix) :].replace(os.sep, "/")
        return str(absolute)

    return [[portable(image) for image in images] for images in studies]
