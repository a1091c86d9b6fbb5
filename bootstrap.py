"""Installs medreport and its pinned dependencies into .venv, if need be, and runs a command there.

python3 bootstrap.py dvc repro
python3 bootstrap.py pytest
"""

import hashlib
import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent
VENV = ROOT / ".venv"
PROGRAMS = VENV / ("Scripts" if os.name == "nt" else "bin")
ON_CPU = VENV / "cpu-build"
# medreport is reinstalled when one of these files changes. __init__.py holds the version number, and model
# cards read that number from the installed package.
INSTALL_INPUTS = ("requirements.txt", "pyproject.toml", "src/medreport/__init__.py")
CUDA_ONLY = re.compile(r"^(nvidia-|cuda-|triton==).*\n", re.MULTILINE)


def wants_cuda() -> bool:
    """Whether an NVIDIA card is within reach. A cluster's login node has none, but its jobs do."""
    if chosen := os.environ.get("MEDREPORT_TORCH"):
        if chosen not in ("cpu", "cuda"):
            sys.exit(f"MEDREPORT_TORCH is cpu or cuda, not {chosen!r}.")
        return chosen == "cuda"
    return any(map(shutil.which, ("nvidia-smi", "sbatch", "qsub", "bsub")))


def run(*command: str | Path, pins: str = "") -> bool:
    return subprocess.run(command, input=pins, text=True, stdout=sys.stderr).returncode == 0


def install_pins(cuda: bool) -> bool:
    """Returns whether it installed PyTorch's CPU build, which is a tenth of the other's size."""
    python, pins = PROGRAMS / "python", (ROOT / "requirements.txt").read_text()
    pip: list[str | Path] = [python, "-m", "pip", "install", "-q", "--disable-pip-version-check", "--no-deps"]
    uv: list[str | Path] = [python, "-m", "uv", "pip", "install", "-q", "--no-deps", "--python", python]
    swap = ["--reinstall-package=torch", "--reinstall-package=torchvision"] if ON_CPU.exists() else []
    run(*pip, *re.findall(r"^uv==\S+", pins, re.MULTILINE))
    on_cpu = sys.platform == "linux" and not cuda
    if on_cpu and not run(*uv, "--torch-backend=cpu", "-r", "-", pins=CUDA_ONLY.sub("", pins)):
        print("PyTorch's CPU build is out of reach. Fetching the one with CUDA: 7 GB.", file=sys.stderr)
        on_cpu = False
    # uv does not read pip's settings, which may name the only index that this machine reaches.
    done = on_cpu or run(*uv, *swap, "-r", "-", pins=pins) or run(*pip, "-r", ROOT / "requirements.txt")
    if not (done and run(*pip, "--no-build-isolation", "-e", ROOT)):
        sys.exit("The installation failed for the reason above. Mend that and run the same command again.")
    return on_cpu


def install() -> None:
    inputs = [(ROOT / name).read_bytes() for name in INSTALL_INPUTS]
    wanted = hashlib.sha256(b"".join([*inputs, os.fsencode(ROOT)])).hexdigest()
    stamp, place, cuda = VENV / "installed", VENV / "place", wants_cuda()
    if stamp.exists() and stamp.read_text() == wanted and not (cuda and ON_CPU.exists()):
        return
    print("Installing into .venv. The first time takes a minute or two.", file=sys.stderr)
    moved = place.exists() and place.read_bytes() != os.fsencode(ROOT)  # its scripts hold the old path
    if (moved or not shutil.which("pip", path=PROGRAMS)) and not run(
        sys.executable, "-m", "venv", *(["--clear"] if moved else []), VENV
    ):
        sys.exit("Python could not make .venv, for the reason above.")
    place.write_bytes(os.fsencode(ROOT))
    has_cuda = any(VENV.glob("lib/*/site-packages/nvidia"))  # which is never taken away again
    if install_pins(cuda or has_cuda):
        ON_CPU.touch()
    else:
        ON_CPU.unlink(missing_ok=True)
    stamp.write_text(wanted)


def main() -> None:
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit(f"medreport needs Python 3.11 or newer, and this is {sys.version.split()[0]}.")
    install()
    if len(sys.argv) == 1:
        return
    runpy.run_path(str(ROOT / "src" / "medreport" / "runtime.py"))["disable_telemetry"]()
    os.environ.update(VIRTUAL_ENV=str(VENV), PATH=f"{PROGRAMS}{os.pathsep}{os.environ.get('PATH', '')}")
    if os.environ.pop(
        "PYTHONDONTWRITEBYTECODE", ""
    ):  # uv compiles nothing, so every start would, for seconds
        os.environ.setdefault("PYTHONPYCACHEPREFIX", str(VENV / "bytecode"))
    program = shutil.which(sys.argv[1])
    if program is None:
        sys.exit(f"There is no command {sys.argv[1]!r}. Try dvc, medreport or pytest.")
    if os.name == "nt":
        sys.exit(subprocess.call([program, *sys.argv[2:]]))
    os.execv(program, sys.argv[1:])


if __name__ == "__main__":
    main()
