"""Caches on disk what training needs of each image: a frozen trunk's features, or else resized pixels.

A cache is a folder of memory-mapped rows. A row depends on three things, and none can change unnoticed:

- The image's bytes. Their digest is in the row's key, and is checked whenever the image is read.
- The image reader. Each row notes the reader's fingerprint and a digest of the pixels that it gave. Under
  another reader the image is decoded again, and the row is rebuilt only if its pixels have changed.
- The trunk and the preprocessing. They name the folder, and `FeatureCache.check_trunk` notices new code.

A row with no note, as in caches from earlier releases, may have come from other bytes or a faulty reader. It
is computed once more when it is first needed, and overwritten if it was wrong.
"""

import errno
import hashlib
import logging
import math
import os
import shutil
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, ClassVar

import numpy as np
from filelock import FileLock
from PIL import Image
from tqdm import tqdm

from medreport.data.transforms import (
    CROP_SHARE,
    Variant,
    crop_corner,
    load_verified,
    probe_image,
    reader_fingerprint,
    to_square,
)
from medreport.errors import MedreportError
from medreport.files import atomic_write, check_version, read_json, write_json, write_text
from medreport.privacy import ignore_in_git
from medreport.progress import progress

log = logging.getLogger(__name__)

FORMAT = 1
BATCH_SIZE = 32
FEATURE_TOLERANCE = 0.02  # This is a relative error. A CPU's features and a GPU's differ by less.

Decode = Callable[[list[Variant]], Sequence[Any] | np.ndarray]  # It returns the pixels of each image.
MakeRows = Callable[[list[Variant], list[Any]], dict[str, np.ndarray]]  # It turns those into rows, by key.


class RowCache:
    """The base of both caches. It keeps rows of one `shape` in `folder`, and rebuilds those that are stale.

    If the folder is read-only, the rows that it lacks go to a temporary folder.
    """

    name: ClassVar[str]  # Messages call the cache by this name, and its rows by `content`.
    content: ClassVar[str]
    space_advice: ClassVar[str]  # This tells the user how to need less disk space.
    file_name: ClassVar[str]
    dtype: ClassVar[type]

    def __init__(self, folder: Path, shape: tuple[int, ...]) -> None:
        self.folder = folder
        self.shape = shape
        self._writable = _RowFile(folder / self.file_name, self.dtype, shape)
        self._files = [self._writable]  # They are searched in this order.
        header = folder / "cache.json"
        if header.exists():
            check_version(self.name, header, read_json(header).get("format"), FORMAT)
        if self._writable.create():
            ignore_in_git(folder, "*")
            if not header.exists():
                write_json(header, {"format": FORMAT, "shape": shape})
        else:
            self._writable.load()
            self._scratch = TemporaryDirectory(prefix="medreport-cache-")
            self._writable = _RowFile(Path(self._scratch.name, self.file_name), self.dtype, shape)
            self._writable.create()
            self._files.insert(0, self._writable)

    def _key(self, variant: Variant) -> str:
        return f"{variant.digest}:{variant.number}"

    def _has_row(self, key: str) -> bool:
        return any(key in file.row_of for file in self._files)

    def _row_reader(self) -> Callable[[str], np.ndarray]:
        """Returns a function from a key to its row, to be used for one batch."""
        maps = [(file.row_of, file.memory_map()) for file in self._files]
        return lambda key: next(rows[row_of[key]] for row_of, rows in maps if key in row_of)

    def _note(self, key: str) -> str:
        """Returns the note of what a row was made from, "READER_FINGERPRINT PIXEL_DIGEST", or else ""."""
        for file in self._files:
            if key in file.notes:
                return file.notes[key]
        return ""

    def _fill(self, variants: Iterable[Variant], decode: Decode, make_rows: MakeRows) -> int:
        """Makes the rows of `variants` present and current. Returns how many were missing or stale."""
        with FileLock(self._writable.lock):
            self._writable.load()
            self._writable.repair()
            reader = reader_fingerprint()
            wanted = {self._key(variant): variant for variant in variants}
            to_check = [variant for key, variant in wanted.items() if not self._note(key).startswith(reader)]
            if not to_check:
                return 0
            self._check_space_and_log(to_check)
            written = 0
            with progress(None, self.content.title(), "images", total=len(to_check)) as bar:
                for start in range(0, len(to_check), BATCH_SIZE):
                    batch = to_check[start : start + BATCH_SIZE]
                    written += self._update_rows(batch, decode(batch), make_rows)
                    bar.update(len(batch))
        return written

    def _update_rows(self, batch: list[Variant], decoded: Iterable[Any], make_rows: MakeRows) -> int:
        """Recomputes the rows whose pixels differ from their notes, and returns how many of them changed."""
        notes, to_compute, pixels_to_compute = {}, [], []
        for variant, pixels in zip(batch, decoded, strict=True):
            key = self._key(variant)
            digest = input_digest(pixels)
            notes[key] = f"{reader_fingerprint()} {digest}"
            if not self._note(key).endswith(digest):
                to_compute.append(variant)
                pixels_to_compute.append(pixels)
        rows = make_rows(to_compute, pixels_to_compute) if to_compute else {}
        stored_row = self._row_reader()
        # A row that differs only by rounding stays as it is, so that its scores can be reproduced.
        changed = {
            key: row
            for key, row in rows.items()
            if not (self._has_row(key) and np.allclose(stored_row(key), row, rtol=2e-3, atol=1e-4))
        }
        self._writable.write(changed, notes)
        return sum(key in changed for key in notes)

    def _check_space_and_log(self, to_check: list[Variant]) -> None:
        """Raises if the disk is too small for the missing rows, and logs what is about to be done."""
        folder = self._writable.folder
        missing = sum(not self._has_row(self._key(variant)) for variant in to_check)
        needed = missing * self._writable.row_bytes
        free = shutil.disk_usage(folder).free
        if needed > free:
            raise MedreportError(
                f"The {self.name} needs {needed / 1e9:.3g} GB more, and {folder} has "
                f"{free / 1e9:.3g} GB free. Free some space, {self.space_advice}."
            )
        if missing:
            size = tqdm.format_sizeof(needed, "B")
            log.info("Caching %s of %s images: %s in %s", self.content, f"{missing:,}", size, folder)
        if present := len(to_check) - missing:
            log.info(
                "Checking the cached %s of %s images, because the code that reads images has changed.",
                self.content,
                f"{present:,}",
            )


class FeatureCache(RowCache):
    """A cache of a frozen trunk's output for each variant of an image, in half precision."""

    name = "feature cache"
    content = "features"
    space_advice = "or lower trunk.augmentations or trunk.grid"
    file_name = "features.f16"
    dtype = np.float16

    def check_trunk(self, probe_features: np.ndarray) -> None:
        """Marks every row as stale if the trunk no longer gives the same features of the fixed test image."""
        fresh = probe_features.astype(self.dtype).ravel()
        with FileLock(self._writable.lock):
            for file in self._files:
                path = file.folder / "probe.f16"
                if path.exists() and _features_agree(np.fromfile(path, self.dtype), fresh):
                    continue
                file.load()
                file.notes.clear()
                if file is self._writable:
                    file.repair()
                    with atomic_write(path) as scratch:
                        fresh.tofile(scratch)

    def fill(
        self, variants: Iterable[Variant], compute: Callable[[list[Any]], np.ndarray], decode: Decode = list
    ) -> int:
        """Builds the rows that are missing or stale, and returns their number.

        `decode` turns a batch of variants into pixels, and `compute` turns those into features.
        """

        def make_rows(batch: list[Variant], pixels: list[Any]) -> dict[str, np.ndarray]:
            features = compute(pixels)
            if not np.isfinite(features).all():
                raise MedreportError("The trunk gave features that half precision cannot hold.")
            return dict(zip(map(self._key, batch), features, strict=True))

        return self._fill(variants, decode, make_rows)

    def read(self, variants: Sequence[Variant]) -> np.ndarray:
        """Returns the cached features, of shape (images, patches, channels)."""
        stored_row = self._row_reader()
        return np.stack([stored_row(self._key(variant)) for variant in variants])

    def input_digest(self, variant: Variant) -> str:
        """Returns the digest of the pixels that a row's features were computed from."""
        return self._note(self._key(variant)).rpartition(" ")[2]


class ImageStore(RowCache):
    """A cache of each image, decoded and resized once, for a trunk that is fine-tuned.

    A row is one channel at two sizes: the trunk's own, and the larger one that random crops are cut from. A
    grey image has one row. `framing` holds the options of `to_square`.
    """

    name = "image store"
    content = "pixels"
    space_advice = "or lower trunk.image_size"
    file_name = "pixels.u8"
    dtype = np.uint8

    def __init__(self, root: Path, size: int, **framing: Any) -> None:
        self._size = size
        self._larger_size = round(size / CROP_SHARE)
        self._framing = framing
        probe_digest = hashlib.sha256(self._channel_rows(probe_image()).tobytes()).hexdigest()[:16]
        super().__init__(root / f"images-{size}-{probe_digest}", (size**2 + self._larger_size**2,))

    def fill(self, variants: Iterable[Variant]) -> int:
        """Stores the images that are missing or stale, and returns their number."""
        with ThreadPoolExecutor() as pool:

            def decode(batch: list[Variant]) -> list[np.ndarray]:
                return list(pool.map(lambda variant: self._channel_rows(load_verified(variant)), batch))

            return self._fill(variants, decode, self._rows_by_key)

    def read(self, variants: Sequence[Variant]) -> np.ndarray:
        """Returns (images, 3, size, size) bytes like `load_pixels`, but with crops on whole pixels."""
        stored_row = self._row_reader()
        size, larger = self._size, self._larger_size
        pixels = np.empty((len(variants), 3, size, size), np.uint8)
        for image, variant in zip(pixels, variants, strict=True):
            seed = variant.seed
            left, top = (round(share * larger) for share in crop_corner(seed)) if seed else (0, 0)
            for channel in range(3):
                key = f"{variant.digest}:{channel}"
                row = stored_row(key if self._has_row(key) else self._key(variant))
                if seed:
                    image[channel] = row[size**2 :].reshape(larger, -1)[top : top + size, left : left + size]
                else:
                    image[channel] = row[: size**2].reshape(size, -1)
        return pixels

    def _key(self, variant: Variant) -> str:
        """Returns the key of the image's first channel. All the crops of an image share their rows."""
        return f"{variant.digest}:0"

    def _rows_by_key(self, batch: list[Variant], images: list[np.ndarray]) -> dict[str, np.ndarray]:
        """Returns the rows to write, by key, given each image's `_channel_rows`."""
        rows = {}
        for variant, channels in zip(batch, images, strict=True):
            # The first channel comes last, since its key says that the image is whole.
            for channel in (2, 1, 0):
                key = f"{variant.digest}:{channel}"
                if channel < len(channels):
                    rows[key] = channels[channel]
                elif self._has_row(key):  # A grey image replaces every channel of a stale colour one.
                    rows[key] = channels[0]
        return rows

    def _channel_rows(self, image: Image.Image) -> np.ndarray:
        """Returns a row for each channel, with its pixels at both sizes, or one row for a grey image."""
        sizes = (self._size, self._larger_size)
        rows = np.hstack([to_square(image, size, **self._framing).reshape(3, -1) for size in sizes])
        return rows[:1] if (rows == rows[0]).all() else rows


class _RowFile:
    """A file of rows of one shape, with `keys.txt` and `sources.txt` beside it.

    Line n of `keys.txt` names row n. Each line of `sources.txt` has a key, and a note of what its row was
    made from. A row counts once its key is written, so a stopped build loses one batch at most. Whoever
    writes must hold the file `lock`.
    """

    def __init__(self, path: Path, dtype: type, shape: tuple[int, ...]) -> None:
        self.folder = path.parent
        self.lock = self.folder / "lock"
        self.row_bytes = np.dtype(dtype).itemsize * math.prod(shape)
        self.row_of: dict[str, int] = {}
        self.notes: dict[str, str] = {}
        self._dtype = dtype
        self._shape = shape
        self._data_path = path
        self._keys_path = self.folder / "keys.txt"
        self._notes_path = self.folder / "sources.txt"
        self._count = 0

    def create(self) -> bool:
        """Makes any missing file, and returns False if this user may not write to them all."""
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            for path in (self._data_path, self._keys_path, self._notes_path, self.lock):
                path.open("ab").close()
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EPERM, errno.EROFS):
                return False
            raise MedreportError(f"Cannot write {self.folder}: {error.strerror}.") from error
        return os.access(self.folder, os.W_OK)

    def load(self) -> None:
        """Reads the keys and notes, passing over whatever a stopped build left half written."""
        keys = _finished_lines(self._keys_path)
        whole_rows = self._data_path.stat().st_size // self.row_bytes if self._data_path.exists() else 0
        keys = keys[:whole_rows]
        self.row_of = {key: row for row, key in enumerate(keys)}
        self._count = len(keys)
        lines = (line.partition(" ") for line in _finished_lines(self._notes_path))
        self.notes = {key: note for key, _, note in lines if key in self.row_of}

    def repair(self) -> None:
        """Cuts the files down to what `load` accepted."""
        self.create()
        keys = _finished_lines(self._keys_path)[: self._count]
        os.truncate(self._keys_path, sum(len(key) + 1 for key in keys))
        os.truncate(self._data_path, self._count * self.row_bytes)
        notes = _format_notes(self.notes)
        if len(notes) != self._notes_path.stat().st_size:
            write_text(self._notes_path, notes)

    def memory_map(self) -> np.ndarray:
        """Maps the rows into memory. Drop the result soon, or the process grows with the file."""
        if not self._count:
            return np.empty((0, *self._shape), self._dtype)
        return np.asarray(np.memmap(self._data_path, self._dtype, "r", shape=(self._count, *self._shape)))

    def write(self, rows: Mapping[str, np.ndarray], notes: Mapping[str, str]) -> None:
        """Adds or overwrites `rows`. Their `notes` come last, so none vouches for a half-written row."""
        new_keys = [key for key in rows if key not in self.row_of]
        new = {key: row for row, key in enumerate(new_keys, self._count)}
        try:
            with self._data_path.open("r+b") as stream:
                for key, row in rows.items():
                    stream.seek(self.row_bytes * (new[key] if key in new else self.row_of[key]))
                    stream.write(row.astype(self._dtype).tobytes())
                stream.flush()
                os.fsync(stream.fileno())
            with self._keys_path.open("ab") as stream:
                stream.write("".join(f"{key}\n" for key in new).encode())
            with self._notes_path.open("ab") as stream:
                stream.write(_format_notes(notes).encode())
        except OSError as error:
            raise MedreportError(f"Cannot write {self._data_path}: {error.strerror}.") from error
        self.row_of.update(new)
        self.notes.update(notes)
        self._count += len(new)


def input_digest(pixels: np.ndarray) -> str:
    """Returns a digest of an image as a model reads it, resized, whatever file it came from."""
    return hashlib.sha256(np.asarray(pixels).tobytes()).hexdigest()[:16]


def _features_agree(stored: np.ndarray, fresh: np.ndarray) -> bool:
    """Returns whether two arrays of features have one shape, and differ by at most the tolerance."""
    if stored.shape != fresh.shape:
        return False
    fresh = fresh.astype(np.float32)
    return bool(np.linalg.norm(stored - fresh) <= FEATURE_TOLERANCE * np.linalg.norm(fresh))


def _finished_lines(path: Path) -> list[str]:
    """Returns those lines of a file that have their line end. A missing file has none."""
    try:
        return path.read_bytes().decode("latin-1").split("\n")[:-1]
    except FileNotFoundError:
        return []
    except OSError as error:
        raise MedreportError(f"Cannot read {path}: {error.strerror}.") from error


def _format_notes(notes: Mapping[str, str]) -> str:
    return "".join(f"{key} {note}\n" for key, note in notes.items())
