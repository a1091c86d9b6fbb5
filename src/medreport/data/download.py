"""Fetches IU X-Ray's official archives from Open-i, resuming where an earlier try stopped."""

import hashlib
import itertools
import logging
from pathlib import Path

import requests

from medreport.errors import MedreportError
from medreport.progress import progress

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
    "NLMCXR_png.tgz": None,  # None is published, but gzip's own is checked on unpacking.
}


def download_iu_xray(folder: Path) -> None:
    """Downloads the two archives (1.4 GB) to `folder`, unless they are there. Ingest reads them packed."""
    missing = [name for name in _CHECKSUMS if not (folder / name).is_file()]
    if missing:
        log.info("%s", _LICENCE)
    for name in missing:
        url = f"{_SERVER}/{name}"
        partial = folder / f".{name}.partial"
        _fetch_with_retries(url, partial)
        with partial.open("rb") as stream:
            intact = _CHECKSUMS[name] in (None, hashlib.file_digest(stream, "sha256").hexdigest())
        if not intact:
            partial.unlink()
            raise _download_error(url, "its checksum is not the known one, so it was discarded")
        partial.replace(folder / name)


def _fetch_with_retries(url: str, partial: Path) -> None:
    for attempt in range(1, _TRIES + 1):
        try:
            partial.parent.mkdir(parents=True, exist_ok=True)
            _fetch(url, partial)
            return
        except requests.RequestException as error:
            if attempt == _TRIES:
                raise _download_error(url, f"the connection failed ({type(error).__name__})") from error
        except OSError as error:
            raise MedreportError(f"Cannot write in {partial.parent}: {error.strerror}.") from error


def _download_error(url: str, cause: str) -> MedreportError:
    return MedreportError(
        f"Cannot download {url}: {cause}. Run again later, which resumes, or fetch both archives "
        "yourself and give their folder as the data set's `path`."
    )


def _fetch(url: str, partial: Path) -> None:
    """Downloads `url` to the file `partial`, resuming after whatever that already holds."""
    downloaded = partial.stat().st_size if partial.exists() else 0
    headers = {"Accept-Encoding": "identity"} | ({"Range": f"bytes={downloaded}-"} if downloaded else {})
    with requests.get(url, headers=headers, stream=True, timeout=60) as response:
        content_range = response.headers.get("Content-Range", "")
        if downloaded and response.status_code == 416:  # The server has nothing past those bytes.
            if content_range != f"bytes */{downloaded}":
                partial.unlink()
                _fetch(url, partial)
            return
        if response.status_code not in (200, 206):
            raise _download_error(url, f"the server answered {response.status_code} {response.reason}")
        start = downloaded if response.status_code == 206 else 0
        if start and not content_range.startswith(f"bytes {start}-"):
            partial.unlink()
            raise _download_error(url, "the server sent another part than was asked for")
        total = start + int(response.headers.get("Content-Length", 0))
        chunks = response.iter_content(2**16)
        first_chunk = next(chunks, b"")
        lacks_gzip_header = start == 0 and not first_chunk.startswith(b"\x1f\x8b")
        if "html" in response.headers.get("Content-Type", "") or lacks_gzip_header:
            raise _download_error(
                url, "the server sent a web page instead of the archive, as it does in maintenance"
            )
        name = url.rsplit("/", 1)[1]
        with (
            partial.open("ab" if start else "wb") as stream,
            progress(None, name, "bytes", initial=start, total=total or None, unit_scale=True) as bar,
        ):
            for chunk in itertools.chain([first_chunk], chunks):
                if max(total, stream.tell()) > _MAX_BYTES:
                    raise _download_error(
                        url, f"it is larger than {_MAX_BYTES >> 30} GB, far more than expected"
                    )
                bar.update(stream.write(chunk))
