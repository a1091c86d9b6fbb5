"""Finds the file that a table means, though its folder, case or extension may differ."""

# Over hundreds of thousands of files, pathlib costs several times as much as os.path.
# ruff: noqa: PTH100, PTH112, PTH113, PTH116, PTH118, PTH120, PTH121, PTH122

import functools
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from medreport.data.readers.base import is_hidden
from medreport.data.threads import threaded

# Where one image is there in several forms, the earlier is taken.
IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".tif", ".tiff", ".bmp", ".webp", ".dcm", ".dicom")

_SUFFIX = re.compile(f"({'|'.join(map(re.escape, IMAGE_SUFFIXES))}){{1,2}}$", re.IGNORECASE)
# Open-i's CXR2_IM-... is Kaggle's 2_IM-..., and its CXR1_1_IM-... is Kaggle's 1_IM-...
_OPENI_PREFIX = re.compile(r"^(?:cxr)?(\d+_)\1?(?=im-)")


def without_suffix(name: str) -> str:
    return _SUFFIX.sub("", name)


class Finder:
    """Looks for `names` under `folders`. The folders are listed only if a name is not right as it stands."""

    def __init__(self, folders: Sequence[Path], names: Iterable[str]) -> None:
        self._folders = [os.path.abspath(folder) for folder in folders]
        self._names = list(dict.fromkeys(names))
        self._endings: dict[tuple[str, int], dict[str, list[str]]] = {}

    def find(self, names: Sequence[str]) -> dict[str, str | None]:
        """Each name's absolute path, or None if no file fits or it could as well be another image's."""
        found = threaded(self._as_it_stands, names, "Finding images")
        return {name: path or self._by_ending(name) for name, path in zip(names, found, strict=True)}

    def _as_it_stands(self, name: str) -> str | None:
        for folder in self._folders:
            if os.path.isfile(path := os.path.join(folder, name.replace("\\", "/"))):
                return os.path.normpath(path)
        return None

    def _by_ending(self, name: str) -> str | None:
        """Lengthens the name from its end, folder by folder, until it fits one image and one name."""
        parts = _parts(name)
        for length in range(1, len(parts) + 1):
            ending = "/".join(parts[-length:])
            files = self._ending("files", length).get(ending, [])
            if not files:
                break
            whole = length == len(parts)
            if _alike(files) and (whole or _alike(self._ending("names", length)[ending])):
                file = min(files, key=lambda file: _rank(file, name))
                return None if self._is_elsewhere(file, name) else file
        return None

    def _is_elsewhere(self, file: str, name: str) -> bool:
        """If the name's own folder is there, a namesake in another is another picture, such as a mask."""
        parts = _parts(name)
        if len(parts) == 1 or parts[-2] in _parts(file)[:-1]:
            return False
        named = (os.path.dirname(os.path.join(folder, name.replace("\\", "/"))) for folder in self._folders)
        homes = [home for home in named if os.path.isdir(home)]
        return bool(homes) and not any(os.path.samefile(home, os.path.dirname(file)) for home in homes)

    @functools.cached_property
    def files(self) -> list[str]:
        files, seen = [], set()
        for root in self._folders:
            for folder, subfolders, names in os.walk(root, followlinks=True):
                status = os.stat(folder)
                if (identity := (status.st_dev, status.st_ino or folder)) in seen:
                    subfolders.clear()
                    continue
                seen.add(identity)
                subfolders[:] = sorted(name for name in subfolders if not is_hidden(name))
                files += [os.path.join(folder, name) for name in sorted(names) if not is_hidden(name)]
        return files

    def _ending(self, kind: str, length: int) -> dict[str, list[str]]:
        if (kind, length) not in self._endings:
            index = self._endings[kind, length] = defaultdict(list)
            for each in self.files if kind == "files" else self._names:
                index["/".join(_parts(each)[-length:])].append(each)
        return self._endings[kind, length]


def _parts(name: str) -> list[str]:
    plain = unicodedata.normalize("NFC", without_suffix(name).replace("\\", "/").casefold())
    *folders, stem = plain.split("/")
    return [*(folder for folder in folders if folder not in ("", ".")), _OPENI_PREFIX.sub(r"\1", stem)]


def _alike(names: list[str]) -> bool:
    return len(names) == 1 or all(_parts(name) == _parts(names[0]) for name in names)


def _rank(file: str, name: str) -> int:
    order = (os.path.splitext(name)[1].lower(), *IMAGE_SUFFIXES)
    suffix = os.path.splitext(file)[1].lower()
    return order.index(suffix) if suffix in order else len(order)
