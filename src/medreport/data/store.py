"""Rows of one shape in one file that only grows: what the feature cache and the image store are made of.

`keys.txt` names the rows. A row counts once its key is written, so a stopped build loses one batch at most.
"""

import logging
import math
import os
import shutil
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import ClassVar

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


class Store:
    """The caller names `folder` after whatever decides the rows."""

    name: ClassVar[str]
    holds: ClassVar[str]
    advice: ClassVar[str]  # on how to need less space
    file: ClassVar[str]
    dtype: ClassVar[type]

    def __init__(self, folder: Path, shape: tuple[int, ...]) -> None:
        self.folder, self.shape = folder, shape
        self._data, self._keys = folder / self.file, folder / "keys.txt"
        self._row_bytes = np.dtype(self.dtype).itemsize * math.prod(shape)
        self._rows: dict[str, int] = {}
        self._count = 0
        header = folder / "cache.json"
        if not header.exists():
            write_json(header, {"format": FORMAT, "shape": shape})
        check_version(self.name, header, read_json(header).get("format"), FORMAT)

    def read(self, variants: Sequence[Variant]) -> np.ndarray:
        raise NotImplementedError

    def verify(self, variants: Sequence[Variant], compute: Callable[[list[Variant]], np.ndarray]) -> None:
        """Recomputes a few rows, since a store's name cannot show that the code behind it changed."""
        with FileLock(self.folder / "lock"):
            self._recover()
        held = [variant for variant in variants if self._key(variant) in self._rows]
        if not (sample := held[:: 1 + len(held) // CHECKED]):
            return
        stored, fresh = (
            each(sample).astype(np.float32).reshape(len(sample), -1) for each in (self.read, compute)
        )
        if (np.linalg.norm(stored - fresh, axis=1) > TOLERANCE * np.linalg.norm(fresh, axis=1)).any():
            raise MedreportError(
                f"The {self.holds} in {self.folder} are not those that the code now gives for the same "
                "images. Delete that folder, and it will be built again."
            )

    def _key(self, variant: Variant) -> str:
        return f"{variant.digest}:{variant.number}"

    def _mapped(self) -> np.ndarray:
        """For one call alone, so that a process never grows with the store."""
        return np.memmap(self._data, self.dtype, "r", shape=(self._count, *self.shape))

    def _fill(
        self, variants: Iterable[Variant], rows: Callable[[list[Variant]], dict[str, np.ndarray]]
    ) -> int:
        with FileLock(self.folder / "lock"):
            self._recover()
            missing = list({key: v for v in variants if (key := self._key(v)) not in self._rows}.values())
            if missing:
                self._check_space(len(missing))
                with tqdm(
                    total=len(missing), desc=self.holds.title(), unit="image", disable=None
                ) as progress:
                    for first in range(0, len(missing), BATCH):
                        self._append(rows(batch := missing[first : first + BATCH]))
                        progress.update(len(batch))
        return len(missing)

    def _recover(self) -> None:
        """Reads the index, and drops whatever a stopped build left half written."""
        self._data.touch()
        self._keys.touch()
        keys = self._keys.read_bytes().split(b"\n")[:-1][: self._data.stat().st_size // self._row_bytes]
        os.truncate(self._keys, sum(len(key) + 1 for key in keys))
        os.truncate(self._data, len(keys) * self._row_bytes)
        self._rows, self._count = {key.decode(): row for row, key in enumerate(keys)}, len(keys)

    def _check_space(self, rows: int) -> None:
        needed, free = rows * self._row_bytes, shutil.disk_usage(self.folder).free
        if needed > free:
            raise MedreportError(
                f"The {self.name} needs {needed / 1e9:.3g} GB more, and {self.folder} has "
                f"{free / 1e9:.3g} GB free. Free some space, {self.advice}."
            )
        size = tqdm.format_sizeof(needed, "B")
        log.info("Caching %s of %s images: %s in %s", self.holds, f"{rows:,}", size, self.folder)

    def _append(self, rows: dict[str, np.ndarray]) -> None:
        try:
            with self._data.open("ab") as data, self._keys.open("ab") as keys:
                data.writelines(row.astype(self.dtype).tobytes() for row in rows.values())
                data.flush()
                os.fsync(data.fileno())
                keys.write("".join(f"{key}\n" for key in rows).encode())
        except OSError as error:
            raise MedreportError(f"Cannot write {self._data}: {error.strerror}.") from error
        self._rows.update({key: self._count + place for place, key in enumerate(rows)})
        self._count += len(rows)
