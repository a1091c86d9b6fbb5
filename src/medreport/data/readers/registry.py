"""Lists the formats of data set that ingest can read, and picks the reader for a user's files.

A table of images and reports needs no code, since `table.py` reads it (see docs/own-data.md). To add a data
set that comes in a layout of its own:

1. Write a module in this folder with `locate` and `read`, which `base.Reader` describes. `bladder.py` is a
   short example. A data set that is nearly a plain table needs only an entry in `table_datasets.py`.
2. Add it to `READERS` below, and add its name to `Format` in `data/source.py`.
3. Add a function that writes a small invented copy of it to `LAYOUTS` in `tests/layouts.py`, with the same
   arguments and number of studies as the others there. The tests then take it through ingest.
4. For the pipeline, give it an entry under `datasets` in params.yaml.
"""

from itertools import product
from pathlib import Path
from typing import Any

from medreport.data.archives import is_archive, unpack
from medreport.data.readers import (
    bladder,
    dicom_reports,
    hub_parquet,
    iu_xray,
    mimic,
    r2gen,
    table,
    table_datasets,
    ultrasound,
)
from medreport.data.readers.base import Reader, Reading, files_by_depth
from medreport.data.source import Source
from medreport.errors import MedreportError

# The first reader that recognises the files wins. Any table passes for a user's own, so `table` comes last.
READERS: dict[str, Reader[Any]] = {
    "chexpert_plus": table_datasets.CHEXPERT_PLUS.reader(),
    "rexgradient": table_datasets.REXGRADIENT.reader(),
    "padchest_gr": table_datasets.PADCHEST_GR.reader(),
    "hub_parquet": Reader(hub_parquet.locate, hub_parquet.read),
    "iu_kaggle": Reader(iu_xray.locate_kaggle, iu_xray.read_kaggle),
    "iu_openi": Reader(iu_xray.locate_openi, iu_xray.read_openi),
    "mimic": Reader(mimic.locate, mimic.read, has_published_split=True),
    **{name: ultrasound.reader(organ) for name, organ in ultrasound.ORGANS.items()},
    "r2gen": Reader(r2gen.locate, r2gen.read),
    "bladder": Reader(bladder.locate, bladder.read, has_published_split=True),
    "dicom_reports": Reader(dicom_reports.locate, dicom_reports.read, is_last_resort=True),
    "table": Reader(table.locate, table.read, reads_any_file=True),
}


def read_source(source: Source, unpack_folder: Path) -> tuple[str, Reading]:
    """Returns the name of the data set's format, and its studies. Archives unpack under `unpack_folder`."""
    assert source.path is not None
    path = Path(source.path)
    if is_archive(path) and not iu_xray.locate_openi([path]):  # Open-i's reports are read without unpacking.
        path = unpack(path, unpack_folder)
    name, location = _detect_format(path, source)
    reader = READERS[name]
    reading = reader.read(location, source, unpack_folder)
    if reader.has_published_split:
        reading.published = True
    return name, reading


def _detect_format(path: Path, source: Source) -> tuple[str, Any]:
    """Returns the name of the format that `path` holds, and what that format's `locate` found."""
    names = _candidate_formats(source)
    # The split file is passed over at first, but it may be the data set's own table as well.
    passes = [Path(source.split_file), None] if source.split_file else [None]
    for is_last_resort, ignored in product((False, True), passes):
        for files in files_by_depth(path):
            if ignored:
                files = [file for file in files if not (file.name == ignored.name and file.samefile(ignored))]
            for name in names:
                if READERS[name].is_last_resort == is_last_resort and (
                    location := READERS[name].locate(files)
                ):
                    return name, location
    if path.is_file() and READERS[names[-1]].reads_any_file:
        return names[-1], path
    if source.format == "auto":
        known = ", ".join(name for name in READERS if name != "table")
        wanted = f"a table of reports, or a data set in a known format ({known})"
    else:
        wanted = f"the format {source.format}"
    raise MedreportError(
        f"{source.path} does not hold {wanted}. "
        "Give the folder with the reports; if the images lie elsewhere, name them with `images`."
    )


def _candidate_formats(source: Source) -> list[str]:
    if source.format != "auto":
        return [source.format]
    if source.columns:  # Someone who names columns has a table of their own.
        return ["hub_parquet", "table"]
    return list(READERS)
