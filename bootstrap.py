"""Installs medreport and its pinned dependencies into .venv, if need be, and runs a command there.

python3 bootstrap.py dvc repro
python3 bootstrap.py pytest
"""

import hashlib
import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent
VENV = ROOT / ".venv"
PROGRAMS = VENV / ("Scripts" if os.name == "nt" else "bin")


def install() -> None:
    inputs = [(ROOT / name).read_bytes() for name in ("requirements.txt", "pyproject.toml")]
    wanted = hashlib.sha256(b"".join([*inputs, os.fsencode(ROOT)])).hexdigest()
    stamp, place = VENV / "installed", VENV / "place"
    if stamp.exists() and stamp.read_text() == wanted:
        return
    print("Installing into .venv. The first time takes a few minutes.", file=sys.stderr)
    moved = place.exists() and place.read_bytes() != os.fsencode(ROOT)  # its scripts hold the old path
    pip = [str(PROGRAMS / "python"), "-m", "pip", "install", "--disable-pip-version-check", "--no-deps"]
    try:
        if moved or not shutil.which("pip", path=PROGRAMS):
            subprocess.run([sys.executable, "-m", "venv", *(["--clear"] if moved else []), VENV], check=True)
        place.write_bytes(os.fsencode(ROOT))
        subprocess.run([*pip, "-r", ROOT / "requirements.txt"], check=True, stdout=sys.stderr)
        subprocess.run([*pip, "--no-build-isolation", "-e", ROOT], check=True, stdout=sys.stderr)
    except subprocess.CalledProcessError:
        sys.exit("The installation failed for the reason above. Mend that and run the same command again.")
    stamp.write_text(wanted)


def main() -> None:
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit(f"medreport needs Python 3.11 or newer, and this is {sys.version.split()[0]}.")
    install()
    if len(sys.argv) == 1:
        return
    runpy.run_path(str(ROOT / "src" / "medreport" / "telemetry.py"))["switch_off"]()
    os.environ.update(VIRTUAL_ENV=str(VENV), PATH=f"{PROGRAMS}{os.pathsep}{os.environ.get('PATH', '')}")
    program = shutil.which(sys.argv[1])
    if program is None:
        sys.exit(f"There is no command {sys.argv[1]!r}. Try dvc, medreport or pytest.")
    if os.name == "nt":
        sys.exit(subprocess.call([program, *sys.argv[2:]]))
    os.execv(program, sys.argv[1:])


if __name__ == "__main__":
    main()
