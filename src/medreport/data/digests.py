"""Checks and fingerprints images, remembering those that passed so that they are read once."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from tqdm import tqdm

from medreport.data.images import MISSING, TOO_LARGE, ImageError, check_image
from medreport.files import file_digest, replacing

_BATCH = 256
_THREADS = 4
_THREADED_FROM = 100_000  # bytes an image; below it threads only contend for the interpreter


def inspect_images(paths: Sequence[str], memory: Path) -> tuple[dict[str, str], dict[str, str]]:
    """The digest of each usable image, and the fault of each other. Stops at one past the size limit."""
    known = _recall(memory)
    digests: dict[str, str] = {}
    faults: dict[str, str] = {}
    stamps: dict[str, str] = {}
    with (
        ThreadPoolExecutor(_THREADS) as pool,
        tqdm(desc="Images", total=len(paths), unit="image", disable=None, delay=1) as progress,
    ):
        for start in range(0, len(paths), _BATCH):
            new, size = [], 0
            for path in paths[start : start + _BATCH]:
                try:
                    status = os.stat(path)  # noqa: PTH116
                except OSError:
                    faults[path] = MISSING
                    continue
                # The change time moves even when a copy keeps the size and the modification time.
                stamps[path] = f"{status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
                if digest := known.get(f"{stamps[path]} {path}"):
                    digests[path] = digest
                else:
                    new.append(path)
                    size += status.st_size
            results = pool.map(_inspect, new) if size > _THREADED_FROM * len(new) else map(_inspect, new)
            for path, (digest, fault) in zip(new, results, strict=True):
                (faults if fault else digests)[path] = fault or digest
                if fault == TOO_LARGE:
                    return digests, faults
            progress.update(min(_BATCH, len(paths) - start))
    keys = [f"{stamps[path]} {path}" for path in digests]
    if any(key not in known for key in keys):
        with replacing(memory) as scratch:
            table = pa.table({"file": keys, "digest": list(digests.values())})
            pq.write_table(table, scratch, compression="zstd")
    return digests, faults


def _inspect(path: str) -> tuple[str, str]:
    file = Path(path)
    try:
        check_image(file)
    except ImageError as error:
        return "", error.reason
    return file_digest(file), ""


def _recall(memory: Path) -> dict[str, str]:
    try:
        table = pq.ParquetFile(memory).read()
        return dict(zip(table["file"].to_pylist(), table["digest"].to_pylist(), strict=True))
    except (OSError, KeyError, pa.ArrowException):
        return {}
