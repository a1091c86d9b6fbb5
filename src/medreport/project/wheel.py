"""Packs the medreport that is running as a wheel, however it was installed."""

import base64
import hashlib
import re
import zipfile
from collections.abc import Mapping
from importlib.metadata import Distribution
from pathlib import Path

from medreport.files import atomic_write, digest
from medreport.fingerprint import PACKAGE

WHEEL_PATTERN = "medreport-*+*-py3-none-any.whl"
_DESCRIPTION = b"Wheel-Version: 1.0\nGenerator: medreport\nRoot-Is-Purelib: true\nTag: py3-none-any\n"


def write_wheel(folder: Path, installed: Distribution, template: Mapping[str, Path]) -> Path:
    """Writes the wheel into `folder`, and returns its path. The same code gives the same name and content.

    `template` has the files of a new project, by their paths in the package. The version ends in a digest of
    the content, since pip does not replace an installed package with another of the same version.
    """
    paths = {path.relative_to(PACKAGE).as_posix(): path for path in PACKAGE.rglob("*")} | dict(template)
    files = {
        f"{PACKAGE.name}/{name}": path.read_bytes()
        for name, path in sorted(paths.items())
        if path.is_file() and not any(part.startswith((".", "__pycache__")) for part in name.split("/"))
    }
    version = f"{installed.version.partition('+')[0]}+code{digest(_record(files))[:10]}"

    info = f"{PACKAGE.name}-{version}.dist-info"
    for name in ("METADATA", "entry_points.txt", "licenses/LICENSE"):
        files[f"{info}/{name}"] = (installed.read_text(name) or "").encode()
    files[f"{info}/METADATA"] = re.sub(
        rb"(?m)^Version: .*", f"Version: {version}".encode(), files[f"{info}/METADATA"], count=1
    )
    files[f"{info}/WHEEL"] = _DESCRIPTION
    files[f"{info}/RECORD"] = f"{_record(files)}{info}/RECORD,,\n".encode()

    out = folder / f"{PACKAGE.name}-{version}-py3-none-any.whl"
    with atomic_write(out) as scratch, zipfile.ZipFile(scratch, "w") as wheel:
        for name, content in files.items():
            entry = zipfile.ZipInfo(name)  # It has a fixed date.
            entry.external_attr = 0o100644 << 16  # It is an ordinary file, which anyone may read.
            wheel.writestr(entry, content, zipfile.ZIP_DEFLATED)
    return out


def _record(files: Mapping[str, bytes]) -> str:
    """Returns the lines of a wheel's RECORD, which gives each file's hash and size."""
    lines = []
    for name, content in files.items():
        checksum = base64.urlsafe_b64encode(hashlib.sha256(content).digest()).rstrip(b"=").decode()
        lines.append(f"{name},sha256={checksum},{len(content)}\n")
    return "".join(lines)
