"""Checks and fingerprints images, remembering those that passed so that they are read once."""

import hashlib
import os
from collections.abc import Sequence
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from medreport.data.images import TOO_LARGE, ImageError, check_image
from medreport.data.threads import threaded
from medreport.files import replacing

_SMALL = 2**16  # bytes. Checking smaller files in threads only contends for the interpreter.


def inspect_images(paths: Sequence[str], memory: Path) -> tuple[dict[str, str], dict[str, str]]:
    """The digest of each usable image, and the fault of each other. Stops at one past the size limit."""
    known = _recall(memory)

    def fetch(path: str) -> tuple[str, bytes | tuple[str, str]]:
        try:
            status = os.stat(path)  # noqa: PTH116
            # The change time moves even when a copy keeps the size and the modification time.
            key = f"{status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {path}"
            if key in known:
                return key, (known[key], "")
            if status.st_size < _SMALL:
                with open(path, "rb", 0) as stream:  # noqa: PTH123
                    return key, stream.readall()
        except OSError:
            key = ""  # `_inspect` says why
        return key, _inspect(path)

    digests, faults, passed = {}, {}, {}
    for path, (key, result) in zip(paths, threaded(fetch, paths, "Checking images"), strict=True):
        digest, fault = _inspect(path, result) if isinstance(result, bytes) else result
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


def _inspect(path: str, content: bytes | None = None) -> tuple[str, str]:
    """The image's `file_digest`, without reading it a second time, or else its fault."""
    try:
        return hashlib.sha256(check_image(path, content)).hexdigest()[:32], ""
    except ImageError as error:
        return "", error.reason


def _recall(memory: Path) -> dict[str, str]:
    try:
        table = pq.ParquetFile(memory).read()
        return dict(zip(table["file"].to_pylist(), table["digest"].to_pylist(), strict=True))
    except (OSError, KeyError, pa.ArrowException):
        return {}
