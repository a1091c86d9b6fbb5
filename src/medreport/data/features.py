"""The feature cache: a trunk's output for each image, in half precision, in one file that only grows.

`features.f16` holds rows and `keys.txt` names them. A row counts once its key is written, so a
stopped build loses one batch at most.
"""

import logging
import math
import os
import shutil
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import numpy as np
from filelock import FileLock
from tqdm import tqdm

from medreport.data.transforms import Variant
from medreport.errors import MedreportError
from medreport.files import check_version, read_json, write_json

FORMAT = 1
BATCH = 32
CHECKED, TOLERANCE = 4, 0.02  # rows, and their relative error: a CPU and a GPU differ by less

log = logging.getLogger(__name__)


class FeatureCache:
    """Rows of one `shape`, made by one trunk and preprocessing; the caller names `folder` after those."""

    def __init__(self, folder: Path, shape: tuple[int, int]) -> None:
        self.folder, self.shape = folder, shape
        self._data, self._keys = folder / "features.f16", folder / "keys.txt"
        self._row_bytes = 2 * math.prod(shape)
        self._rows: dict[str, int] = {}
        header = folder / "cache.json"
        if not header.exists():
            write_json(header, {"format": FORMAT, "shape": shape})
        check_version("feature cache", header, read_json(header).get("format"), FORMAT)

    def fill(self, variants: Iterable[Variant], compute: Callable[[list[Variant]], np.ndarray]) -> int:
        """Computes the rows that are missing, and returns their number."""
        with FileLock(self.folder / "lock"):
            self._recover()
            missing = list({_key(v): v for v in variants if _key(v) not in self._rows}.values())
            if missing:
                self._check_space(len(missing))
                self._append(missing, compute)
        return len(missing)

    def read(self, variants: Sequence[Variant]) -> np.ndarray:
        """The file is mapped for this call alone, so that a process never grows with the cache."""
        mapped = np.memmap(self._data, np.float16, "r", shape=(len(self._rows), *self.shape))
        return np.asarray(mapped[[self._rows[_key(variant)] for variant in variants]])

    def verify(self, variants: Sequence[Variant], compute: Callable[[list[Variant]], np.ndarray]) -> None:
        """Recomputes a few cached rows, since a cache's name cannot show that the code behind it changed."""
        with FileLock(self.folder / "lock"):
            self._recover()
        held = [variant for variant in variants if _key(variant) in self._rows]
        if not (sample := held[:: 1 + len(held) // CHECKED]):
            return
        stored, fresh = self.read(sample).astype(np.float32), compute(sample).astype(np.float32)
        errors, sizes = (np.linalg.norm(rows, axis=(1, 2)) for rows in (stored - fresh, fresh))
        if (errors > TOLERANCE * sizes).any():
            raise MedreportError(
                f"The features in {self.folder} are not those that the code now gives for the same images. "
                "Delete that folder, and it will be built again."
            )

    def _recover(self) -> None:
        """Reads the index, and drops whatever a stopped build left half written."""
        self._data.touch()
        self._keys.touch()
        keys = self._keys.read_bytes().split(b"\n")[:-1][: self._data.stat().st_size // self._row_bytes]
        os.truncate(self._keys, sum(len(key) + 1 for key in keys))
        os.truncate(self._data, len(keys) * self._row_bytes)
        self._rows = {key.decode(): row for row, key in enumerate(keys)}

    def _check_space(self, rows: int) -> None:
        needed, free = rows * self._row_bytes, shutil.disk_usage(self.folder).free
        if needed > free:
            raise MedreportError(
                f"The feature cache needs {needed / 1e9:.3g} GB more, and {self.folder} has "
                f"{free / 1e9:.3g} GB free. Free some space, lower trunk.augmentations or trunk.grid, "
                "or set trunk.fine_tune."
            )
        log.info(
            "Caching features of %s images: %s in %s",
            f"{rows:,}",
            tqdm.format_sizeof(needed, "B"),
            self.folder,
        )

    def _append(self, missing: list[Variant], compute: Callable[[list[Variant]], np.ndarray]) -> None:
        progress = tqdm(total=len(missing), desc="Features", unit="image", disable=None)
        with progress, self._data.open("ab") as data, self._keys.open("ab", buffering=0) as keys:
            for first in range(0, len(missing), BATCH):
                batch = missing[first : first + BATCH]
                rows = compute(batch)
                if not np.isfinite(rows).all():
                    raise MedreportError("The trunk gave features that half precision cannot hold.")
                data.write(rows.astype(np.float16).tobytes())
                data.flush()
                os.fsync(data.fileno())
                keys.write("".join(f"{_key(variant)}\n" for variant in batch).encode())
                for variant in batch:
                    self._rows[_key(variant)] = len(self._rows)
                progress.update(len(batch))


def _key(variant: Variant) -> str:
    return f"{variant.digest}:{variant.number}"
