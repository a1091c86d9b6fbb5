"""Writes a project's `requirements.txt`, which installs this very medreport and its libraries' versions.

medreport is not on PyPI, where its bare name could lead to a stranger's package. So the file names the commit
that medreport was installed from or, where there is none that others can fetch, a wheel in the project.
"""

import json
import logging
from collections.abc import Mapping
from importlib import metadata
from pathlib import Path
from urllib.parse import urlsplit

from packaging.requirements import Requirement

from medreport.files import write_text
from medreport.fingerprint import PACKAGE
from medreport.project.wheel import WHEEL_PATTERN, write_wheel

REQUIREMENTS_FILE = "requirements.txt"
_WHEEL_FOLDER = "vendor"
_END = "# `medreport upgrade` rewrites the lines above. Add your own packages below.\n"

log = logging.getLogger(__name__)


def write_requirements(project: Path, template: Mapping[str, Path]) -> bool:
    """Writes or renews the file, keeps the user's own lines in it, and returns whether it has changed.

    `template` has the files of a new project, by their paths in a wheel's package.
    """
    installed = next(iter(metadata.distributions(name=PACKAGE.name)), None)
    if installed is None:
        log.warning("%s is not written, since medreport is not installed as a package.", REQUIREMENTS_FILE)
        return False
    path = project / REQUIREMENTS_FILE
    before = path.read_text(encoding="utf-8", errors="replace") if path.exists() else ""
    if before and _END not in before:
        log.info("%s is your own, so it is left as it is.", path)
        return False

    wheels = project / _WHEEL_FOLDER
    superseded = set(wheels.glob(WHEEL_PATTERN))
    if not (source := _commit_requirement(installed)):
        wheel = write_wheel(wheels, installed, template)
        superseded.discard(wheel)
        source = f"./{_WHEEL_FOLDER}/{wheel.name}"
    text = "\n".join([source, *_pinned_libraries(installed), _END]) + before.partition(_END)[2]
    write_text(path, text)
    for old_wheel in superseded:
        old_wheel.unlink()
    return text != before


def _commit_requirement(installed: metadata.Distribution) -> str:
    """Returns the requirement of the commit on a server that the running code came from, or else ""."""
    origin = json.loads(installed.read_text("direct_url.json") or "{}")
    address = urlsplit(origin.get("url", ""))
    is_running = Path(str(installed.locate_file(PACKAGE.name))).resolve() == PACKAGE.resolve()
    if not ("vcs_info" in origin and address.hostname and is_running):
        return ""
    if address.scheme != "ssh" or address.password:  # The user's part of the address may be a token.
        address = address._replace(netloc=address.netloc.rpartition("@")[2])
    commit = origin["vcs_info"]
    subdirectory = f"#subdirectory={origin['subdirectory']}" if "subdirectory" in origin else ""
    return f"{PACKAGE.name} @ {commit['vcs']}+{address.geturl()}@{commit['commit_id']}{subdirectory}"


def _pinned_libraries(installed: metadata.Distribution) -> list[str]:
    """Returns the versions of the libraries that medreport requires, and of optional ones that are here."""
    extras = {"", *installed.metadata.get_all("Provides-Extra", [])} - {"dev"}
    pins = set()
    for required in map(Requirement, installed.requires or []):
        is_wanted = not required.marker or any(required.marker.evaluate({"extra": name}) for name in extras)
        if is_wanted and (library := next(iter(metadata.distributions(name=required.name)), None)):
            # A build such as PyTorch's `+cpu` is for each machine to choose.
            pins.add(f"{required.name}=={library.version.partition('+')[0]}")
    return sorted(pins)
