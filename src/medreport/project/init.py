"""`medreport init`: makes a project folder with the same pipeline as a clone has."""

import shutil
import subprocess
from pathlib import Path

from medreport.errors import MedreportError
from medreport.files import write_text
from medreport.fingerprint import PACKAGE
from medreport.project.links import write_links
from medreport.project.presets import PRESETS_FILE
from medreport.project.readme import README
from medreport.project.requirements import write_requirements

FILES = (
    "dvc.yaml",
    "params.yaml",
    PRESETS_FILE,
    ".dvcignore",
    ".gitignore",
    ".dvc/config",
    ".dvc/.gitignore",
)
_INSTALLED = Path("data", ".installed")  # This folder holds a link to the installed package.
_LINK_STAGE = f"""
stages:
  link:  # after moving the environment, delete {_INSTALLED.as_posix()}
    cmd: medreport stage link
    outs:
      - {_INSTALLED.as_posix()}: {{cache: false}}

"""


def init_project(folder: Path) -> None:
    """Writes a new project into `folder`, and overwrites nothing.

    It appends to an existing `.gitignore`, and keeps an existing README or `requirements.txt`.
    """
    texts = template_files()
    if (folder / "README.md").exists():
        del texts["README.md"]
    if folder.is_file():
        raise MedreportError(f"{folder} is a file. Name a folder.")
    if taken := [name for name in texts if name != ".gitignore" and (folder / name).exists()]:
        raise MedreportError(
            f"{folder} already has {', '.join(taken)}. Nothing was changed; name a new folder."
        )

    if (folder / ".gitignore").exists():
        texts[".gitignore"] = f"{(folder / '.gitignore').read_text(encoding='utf-8')}\n{texts['.gitignore']}"
    for name, text in texts.items():
        write_text(folder / name, text)
    renew_requirements(folder)
    init_git(folder)


def renew_requirements(folder: Path) -> bool:
    """Makes a project's `requirements.txt` name the running medreport, and returns whether it has changed."""
    template = {f"template/{_name_in_template(name)}": path for name, path in sources().items()}
    return write_requirements(folder, template)


def template_files() -> dict[str, str]:
    """Returns the text of each file of a new project, by its relative path."""
    texts = {name: path.read_text(encoding="utf-8") for name, path in sources().items()}
    linked = texts["dvc.yaml"].replace("src/medreport", (_INSTALLED / PACKAGE.name).as_posix())
    texts["dvc.yaml"] = linked.replace("\nstages:\n", _LINK_STAGE)
    if not shutil.which("git"):
        texts[".dvc/config"] += "    no_scm = true\n"
    return texts | {"README.md": README}


def init_git(folder: Path) -> None:
    """Makes `folder` a git repository, unless it is one or git is not installed."""
    if shutil.which("git") and not (folder / ".git").exists():
        subprocess.run(["git", "init", "--quiet"], cwd=folder, check=True)


def is_linked() -> bool:
    """Returns whether the project in the working folder has the stage `link`, as those from `init` do."""
    return Path("dvc.yaml").is_file() and _INSTALLED.as_posix().encode() in Path("dvc.yaml").read_bytes()


def link_package() -> None:
    """Lets `dvc.yaml` depend on the installed code without saying where that lies."""
    write_links(_INSTALLED, {PACKAGE.name: PACKAGE, "unused": None})  # DVC takes no folder without a file.


def sources() -> dict[str, Path]:
    """Returns where each file of a new project comes from: the wheel's template, or else this clone."""
    root = PACKAGE / "template"
    if root.is_dir():
        paths = {name: root / _name_in_template(name) for name in FILES}
    else:
        root = PACKAGE.parents[1]
        paths = {name: root / name for name in FILES}
    pipeline = (path for path in (root / "pipeline").rglob("*") if "__pycache__" not in path.parts)
    return paths | {path.relative_to(root).as_posix(): path for path in pipeline if path.is_file()}


def _name_in_template(name: str) -> str:
    """Returns the name that a project's file has in the wheel, where DVC and git take no notice of it."""
    return f"{name.lstrip('.').replace('/.', '/')}.in" if name in FILES else name
