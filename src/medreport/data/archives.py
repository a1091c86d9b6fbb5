"""Reads zip and tar archives without letting them write outside their folder or fill the disk."""

import gzip
import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path, PureWindowsPath
from typing import IO, NamedTuple

from medreport.data.readers.base import is_hidden
from medreport.errors import MedreportError
from medreport.files import atomic_write, digest
from medreport.privacy import ignore_in_git
from medreport.progress import progress

MAX_ARCHIVE_BYTES = 50 * 2**30  # This limits the unpacked size.
MAX_MEMBERS = 1_000_000
MAX_EXPANSION = 200  # An archive may unpack to this many times its size, or to the bytes below.
_ALWAYS_ALLOWED_BYTES = 64 * 2**20


class Member(NamedTuple):
    """One file inside an archive."""

    name: str
    size: int
    content: IO[bytes]


def is_archive(path: Path) -> bool:
    """Returns whether `path` is a file that is named as a zip or tar archive."""
    return path.name.lower().endswith((".zip", ".tar", ".tgz", ".tar.gz")) and path.is_file()


@contextmanager
def reading_archive(path: Path) -> Iterator[None]:
    """Turns the errors of a damaged archive into a message that quotes none of the names in it."""
    try:
        yield
    except (tarfile.TarError, zipfile.BadZipFile, gzip.BadGzipFile, zlib.error, EOFError, RuntimeError):
        raise MedreportError(
            f"{path} is damaged, cut short, encrypted or no archive. Copy or download it again."
        ) from None


def members(path: Path) -> Iterator[Member]:
    """Yields each file of a zip or tar archive. Its size and name are checked before its content is read."""
    with reading_archive(path):
        yield from _zip_members(path) if path.suffix.lower() == ".zip" else _tar_members(path)


def unpack(path: Path, parent: Path, read_members: Callable[[Path], Iterator[Member]] = members) -> Path:
    """Unpacks an archive into a folder under `parent`, unless it is there and unchanged, and returns that."""
    folder = parent / path.name
    stamp = f".{digest([path.stat().st_size, path.stat().st_mtime_ns])}"
    if not (folder / stamp).exists():
        with atomic_write(folder) as scratch, reading_archive(path):
            scratch.mkdir()
            ignore_in_git(scratch, "*")
            for member in progress(read_members(path), f"Unpacking {path.name}", "files"):
                target = scratch / member.name
                target.parent.mkdir(parents=True, exist_ok=True)
                with target.open("wb") as stream:
                    shutil.copyfileobj(member.content, stream)
            (scratch / stamp).touch()
    return folder


def check_unpacked_size(path: Path, total_bytes: int, file_count: int) -> None:
    """Raises if the archive at `path` unpacks to too many bytes or too many files."""
    limit = min(MAX_ARCHIVE_BYTES, max(_ALWAYS_ALLOWED_BYTES, MAX_EXPANSION * path.stat().st_size))
    if total_bytes > limit or file_count > MAX_MEMBERS:
        raise MedreportError(
            f"{path} unpacks to more than the limit: {MAX_ARCHIVE_BYTES >> 30} GB, {MAX_EXPANSION} times its "
            f"own size, or {MAX_MEMBERS:,} files. If you trust it, unpack it yourself and give the folder."
        )


def _zip_members(path: Path) -> Iterator[Member]:
    with zipfile.ZipFile(path) as archive:
        entries = archive.infolist()
        check_unpacked_size(path, sum(entry.file_size for entry in entries), len(entries))
        names = [_safe_name(path, entry.filename) for entry in entries]
        for entry, name in zip(entries, names, strict=True):
            if name and not entry.is_dir():
                with archive.open(entry) as content:
                    yield Member(name, entry.file_size, content)


def _tar_members(path: Path) -> Iterator[Member]:
    with tarfile.open(path) as archive:
        total_bytes = 0
        for count, entry in enumerate(archive, 1):
            total_bytes += entry.size
            check_unpacked_size(path, total_bytes, count)
            if not (entry.isfile() or entry.isdir()):
                raise MedreportError(f"{path} holds a link or a device. Only plain files are unpacked.")
            if (name := _safe_name(path, entry.name)) and (content := archive.extractfile(entry)):
                yield Member(name, entry.size, content)
        # tarfile stops quietly at damage. Reading to the end makes gzip test its length and checksum.
        stream = archive.fileobj
        if stream and (stream.read(2**20).strip(b"\0") or stream.read(1).strip(b"\0")):
            raise tarfile.ReadError


def _safe_name(archive: Path, name: str) -> str:
    """Returns `name` with forward slashes, or "" for a hidden file. Raises if it leads out of its folder."""
    path = PureWindowsPath(name)  # This class knows both separators, and drive letters.
    if path.anchor or ".." in path.parts or any(PureWindowsPath(part).drive for part in path.parts):
        raise MedreportError(
            f"{archive} holds a file that would lie outside its folder. It was not unpacked."
        )
    return "" if any(map(is_hidden, path.parts)) else "/".join(path.parts)
