"""Fetches IU X-Ray's official archives from Open-i, resuming where an earlier try stopped."""

import hashlib
import itertools
import logging
from pathlib import Path

import requests
from tqdm import tqdm

from medreport.errors import MedreportError

log = logging.getLogger(__name__)

_SERVER = "https://openi.nlm.nih.gov/imgs/collections"
_LICENCE = (
    "IU X-Ray comes from Open-i, US National Library of Medicine (Demner-Fushman et al., 2016), under "
    "CC BY-NC-ND 4.0: give credit, use it non-commercially, and share no changed copies. "
    "https://creativecommons.org/licenses/by-nc-nd/4.0/"
)
_MAX_BYTES = 4 * 2**30
_TRIES = 3
_CHECKSUMS = {
    "NLMCXR_reports.tgz": "8fb6de7eec73d8c3665067ad4bb003ccd57f971ae316d2642e1627ac7268667a",
    "NLMCXR_png.tgz": None,  # none is published; gzip's own is checked on unpacking
}


def download_iu_xray(folder: Path) -> None:
    """Put the two archives (1.4 GB) in `folder`, unless they are there. Ingest reads them packed."""
    wanted = [name for name in _CHECKSUMS if not (folder / name).is_file()]
    if wanted:
        log.info("%s", _LICENCE)
    for name in wanted:
        url, partial = f"{_SERVER}/{name}", folder / f".{name}.partial"
        for tries_left in reversed(range(_TRIES)):
            try:
                folder.mkdir(parents=True, exist_ok=True)
                _fetch(url, partial)
                break
            except requests.RequestException as error:
                if not tries_left:
                    raise _failed(url, f"the connection failed ({type(error).__name__})") from error
            except OSError as error:
                raise MedreportError(f"Cannot write in {folder}: {error.strerror}.") from error
        with partial.open("rb") as stream:
            intact = _CHECKSUMS[name] in (None, hashlib.file_digest(stream, "sha256").hexdigest())
        if not intact:
            partial.unlink()
            raise _failed(url, "its checksum is not the known one, so it was discarded")
        partial.replace(folder / name)


def _failed(url: str, cause: str) -> MedreportError:
    return MedreportError(
        f"Cannot download {url}: {cause}. Run again later, which resumes, or fetch both archives "
        "yourself and give their folder as the data set's `path`."
    )


def _fetch(url: str, partial: Path) -> None:
    have = partial.stat().st_size if partial.exists() else 0
    headers = {"Accept-Encoding": "identity"} | ({"Range": f"bytes={have}-"} if have else {})
    with requests.get(url, headers=headers, stream=True, timeout=60) as response:
        span = response.headers.get("Content-Range", "")
        if have and response.status_code == 416:  # nothing lies past what we have
            if span != f"bytes */{have}":
                partial.unlink()
                _fetch(url, partial)
            return
        if response.status_code not in (200, 206):
            raise _failed(url, f"the server answered {response.status_code} {response.reason}")
        start = have if response.status_code == 206 else 0
        if start and not span.startswith(f"bytes {start}-"):
            partial.unlink()
            raise _failed(url, "the server sent another part than was asked for")
        total = start + int(response.headers.get("Content-Length", 0))
        chunks = response.iter_content(2**16)
        first = next(chunks, b"")
        if "html" in response.headers.get("Content-Type", "") or not (start or first.startswith(b"\x1f\x8b")):
            raise _failed(url, "the server sent a web page instead of the archive, as it does in maintenance")
        name = url.rsplit("/", 1)[1]
        with (
            partial.open("ab" if start else "wb") as stream,
            tqdm(
                desc=name, initial=start, total=total or None, unit="B", unit_scale=True, disable=None
            ) as bar,
        ):
            for chunk in itertools.chain([first], chunks):
                if max(total, stream.tell()) > _MAX_BYTES:
                    raise _failed(url, f"it is larger than {_MAX_BYTES >> 30} GB, far more than expected")
                bar.update(stream.write(chunk))
