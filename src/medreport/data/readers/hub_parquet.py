"""Reads Parquet as the Hugging Face hub holds it: one or more shards for each split, with the images inside.

Each shard is unpacked like an archive, into image files and a table that names them. `table.py` reads those.
"""

import io
import json
import logging
import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from medreport.data.archives import Member, check_unpacked_size, unpack
from medreport.data.headers import find_column
from medreport.data.readers import table
from medreport.data.readers.base import Reading, parse_view
from medreport.data.readers.table_columns import COLUMN_NAMES
from medreport.data.source import Source
from medreport.data.splits import split_in_name
from medreport.data.tables import MAX_TABLE_BYTES, read_table
from medreport.errors import MedreportError

log = logging.getLogger(__name__)

_BATCH_ROWS = 16
# The suffixes are for people who browse the files. Images are read by their content.
_SUFFIX_OF_MAGIC = {b"\x89P": ".png", b"\xff\xd8": ".jpg"}
_UNPACKED = "\0"  # No path holds a NUL, so it marks the names of images that were unpacked from a shard.


def locate(files: list[Path]) -> list[Path]:
    """Returns the shards of the one configuration that has embedded images, or none."""
    shards = [path for path in files if path.suffix.lower() == ".parquet"]
    folders = {_configuration_folder(path) for path in shards if _image_columns(path)}
    if len(folders) > 1:
        names = ", ".join(sorted(map(str, folders))[:5])
        raise MedreportError(
            f"There are several configurations: {names}. Give the folder of the one to read."
        )
    # A split's file counts even if it is damaged, or its studies would go missing unnoticed.
    return [
        path
        for path in shards
        if _configuration_folder(path) in folders
        and (_image_columns(path) or (_split_of_shard(path) and not _read_schema(path)))
    ]


def read(shards: list[Path], source: Source, unpack_folder: Path) -> Reading:
    """Unpacks the shards' images under `unpack_folder`, and reads all their rows as one table."""
    folder = _configuration_folder(shards[0])
    frames = [(_read_shard(path, source, unpack_folder), _split_of_shard(path)) for path in shards]
    if all(split == "train" for _, split in frames):  # The hub calls a data set without splits `train`.
        frames = [(frame, "") for frame, _ in frames]
    _warn_of_missing_shards(shards)
    rows = table.stack_tables(frames)
    embedded = _image_columns(shards[0])
    views = _view_columns(embedded)
    if views and "image" not in source.columns:
        if others := [name for name in embedded if name not in views]:
            log.warning("Columns of images that are not read: %s.", ", ".join(map(repr, others)))
        if len(views) > 1:
            rows = _merge_view_columns(rows, views)
        source = replace(source, columns=source.columns | {"image": views[0]})
    reading = table.read_frame(shards[0] if len(shards) == 1 else folder, rows, source)
    reading.image_roots = list(dict.fromkeys([shards[0].parent, folder, Path(source.path or folder)]))
    return reading


def _read_shard(path: Path, source: Source, unpack_folder: Path) -> pd.DataFrame:
    """Returns a shard's rows, each with an id, and with the paths of files in place of embedded images."""
    relative = path.relative_to(_configuration_folder(path))
    folder = unpack(path, unpack_folder / relative.parent, _shard_members)
    frame = read_table(folder / path.name)
    for column in _image_columns(path):
        frame[column] = [
            [str(folder.absolute() / name[1:]) if name.startswith(_UNPACKED) else name for name in cell]
            for cell in frame[column]
        ]
    if "id" not in source.columns and not find_column(frame, COLUMN_NAMES["id"]):
        frame["id"] = [f"{'-'.join(relative.with_suffix('').parts)}-{row}" for row in frame.index]
    return frame


def _view_columns(image_columns: list[str]) -> list[str]:
    """Returns those columns of images that hold the study's views, and not something else, such as masks."""
    if len(image_columns) == 1:
        return image_columns
    usual = find_column(pd.DataFrame(columns=image_columns), COLUMN_NAMES["image"])
    return [
        name
        for name in image_columns
        if name == usual or parse_view(name) or re.fullmatch(r"(?i)(image|img)_?\d", name)
    ]


def _merge_view_columns(rows: pd.DataFrame, views: list[str]) -> pd.DataFrame:
    """Moves the images of all the columns `views` into the first, and notes which view each one shows."""
    if not find_column(rows, COLUMN_NAMES["view"]):
        records = rows[views].to_dict("records")
        rows["view"] = [[parse_view(name) for name in views for _ in record[name]] for record in records]
    rows[views[0]] = [list(chain(*cells)) for cells in rows[views].to_numpy()]
    return rows.drop(columns=views[1:])


def _configuration_folder(shard: Path) -> Path:
    """Returns the shard's folder, or the one above for the hub's own conversions, as in train/0.parquet."""
    return shard.parent.parent if shard.stem.isdigit() else shard.parent


def _split_of_shard(shard: Path) -> str:
    name = shard.parent.name if shard.stem.isdigit() else shard.stem
    return split_in_name(re.sub("(?i)eval(uation)?", "test", name))


def _warn_of_missing_shards(shards: list[Path]) -> None:
    """Warns if names such as train-00000-of-00004 promise more shards than there are."""
    counts = {
        match[1]: int(match[2]) for path in shards if (match := re.match(r"(.*)-\d+-of-(\d+)", path.name))
    }
    if sum(counts.values()) > len(shards):
        log.warning("By their names there are %d Parquet files. Read: %d.", sum(counts.values()), len(shards))


def _read_schema(path: Path) -> pa.Schema | None:
    try:
        return pq.read_schema(path)
    except (OSError, pa.ArrowException):
        return None


def _image_columns(path: Path) -> list[str]:
    """Returns the columns whose cells are embedded images, or lists of them."""
    types = {field.name: getattr(field.type, "value_type", field.type) for field in _read_schema(path) or ()}
    return [name for name, kind in types.items() if pa.types.is_struct(kind) and "bytes" in kind.names]


def _class_names(schema: pa.Schema) -> dict[str, dict[int, str]]:
    """Returns the name of each class number, for every column of numbered classes or of lists of them."""
    metadata = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    names = {}
    for column, feature in metadata.get("info", {}).get("features", {}).items():
        item = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
        if column in schema.names and isinstance(item, dict) and item.get("_type") == "ClassLabel":
            names[column] = dict(enumerate(item["names"]))
    return names


def _shard_members(path: Path) -> Iterator[Member]:
    """Yields a shard as if it were an archive: each image, and then the table with names in their place."""
    parts = []
    unpacked_bytes = table_bytes = image_count = 0
    image_columns = _image_columns(path)
    try:
        with pq.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            groups = map(file.metadata.row_group, range(file.num_row_groups))
            check_unpacked_size(path, sum(group.total_byte_size for group in groups), file.metadata.num_rows)
            class_names = _class_names(file.schema_arrow)
            for batch in file.iter_batches(_BATCH_ROWS):
                # A repeated value is stored once, so the header understates the size.
                unpacked_bytes += batch.nbytes
                columns = dict(zip(batch.schema.names, batch.columns, strict=True))
                for name in image_columns:
                    columns[name], images = _extract_images(columns[name], first_number=image_count + 1)
                    for image in images:
                        image_count += 1
                        check_unpacked_size(path, unpacked_bytes, image_count)
                        yield image
                for name, classes in class_names.items():
                    columns[name] = _decode_classes(columns[name], classes)
                parts.append(pa.table(columns))
                table_bytes += parts[-1].nbytes
                if table_bytes > MAX_TABLE_BYTES:
                    raise MedreportError(
                        f"{path} holds more than 1 GB beside its images, the limit for a table."
                    )
    except (pa.ArrowException, OSError, ValueError, KeyError, AttributeError) as error:
        raise MedreportError(f"{path} is a damaged Parquet file. Copy or download it again.") from error
    if not parts:
        raise MedreportError(f"{path} is empty.")
    stream = io.BytesIO()
    pq.write_table(pa.concat_tables(parts), stream)
    yield Member(path.name, stream.tell(), io.BytesIO(stream.getvalue()))


def _extract_images(column: pa.Array, first_number: int) -> tuple[pa.Array, list[Member]]:
    """Returns a column of images as lists of file names, and the numbered files to write for them."""
    cells = []
    files: list[Member] = []
    for cell in column.to_pylist():
        names = []
        for image in filter(None, _as_list(cell)):
            if data := image["bytes"]:
                name = f"{first_number + len(files)}{_SUFFIX_OF_MAGIC.get(data[:2], '')}"
                files.append(Member(name, len(data), io.BytesIO(data)))
                names.append(_UNPACKED + name)
            else:
                names.append(image.get("path") or "")
        cells.append(names)
    return pa.array(cells, pa.list_(pa.string())), files


def _decode_classes(column: pa.Array, classes: dict[int, str]) -> pa.Array:
    """Returns a column of class numbers as lists of the classes' names."""
    cells = [[classes[n] for n in _as_list(cell) if n in classes] for cell in column.to_pylist()]
    return pa.array(cells, pa.list_(pa.string()))


def _as_list(cell: Any) -> list[Any]:
    return cell if isinstance(cell, list) else [cell]
