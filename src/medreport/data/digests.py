"""Checks and fingerprints images, remembering those that passed so that they are read once."""

import hashlib
import os
from collections.abc import Sequence
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from medreport.data.images import MISSING, TOO_LARGE, ImageError, check_image
from medreport.data.threads import threaded
from medreport.files import replacing


def inspect_images(paths: Sequence[str], memory: Path) -> tuple[dict[str, str], dict[str, str]]:
    """The digest of each usable image, and the fault of each other. Stops at one past the size limit."""
    known = _recall(memory)

    def inspect(path: str) -> tuple[str, str, str]:
        try:
            status = os.stat(path)  # noqa: PTH116
            # The change time moves even when a copy keeps the size and the modification time.
            key = f"{status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {path}"
            # This is `file_digest`, without reading the file a second time.
            return key, known.get(key) or hashlib.sha256(check_image(Path(path))).hexdigest()[:32], ""
        except OSError:
            return "", "", MISSING
        except ImageError as error:
            return "", "", error.reason

    digests, faults, passed = {}, {}, {}
    for path, (key, digest, fault) in zip(paths, threaded(inspect, paths, "Checking images"), strict=True):
        if not fault:
            digests[path] = passed[key] = digest
            continue
        faults[path] = fault
        if fault == TOO_LARGE:
            break
    if not passed.keys() <= known.keys():
        with replacing(memory) as scratch:
            table = pa.table({"file": list(passed), "digest": list(passed.values())})
            pq.write_table(table, scratch, compression="zstd")
    return digests, faults


def _recall(memory: Path) -> dict[str, str]:
    try:
        table = pq.ParquetFile(memory).read()
        return dict(zip(table["file"].to_pylist(), table["digest"].to_pylist(), strict=True))
    except (OSError, KeyError, pa.ArrowException):
        return {}
