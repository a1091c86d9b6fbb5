"""Makes a project folder with the same pipeline as a clone has."""

import json
import os
import shutil
import subprocess
from pathlib import Path

from medreport.errors import MedreportError
from medreport.files import write_text
from medreport.project.code import PACKAGE

FILES = ("dvc.yaml", "params.yaml", ".dvcignore", ".gitignore", ".dvc/config", ".dvc/.gitignore")


def init_project(folder: Path) -> None:
    """Refuses to overwrite anything."""
    texts = {name: path.read_text(encoding="utf-8") for name, path in _sources().items()}
    if folder.is_file():
        raise MedreportError(f"{folder} is a file. Name a folder.")
    if taken := [name for name in texts if name != ".gitignore" and (folder / name).exists()]:
        raise MedreportError(
            f"{folder} already has {', '.join(taken)}. Nothing was changed; name a new folder."
        )

    if (folder / ".gitignore").exists():
        texts[".gitignore"] = f"{(folder / '.gitignore').read_text(encoding='utf-8')}\n{texts['.gitignore']}"
    inside = PACKAGE.is_relative_to(folder.resolve())
    package = Path(os.path.relpath(PACKAGE, folder.resolve())) if inside else PACKAGE
    texts["dvc.yaml"] = texts["dvc.yaml"].replace(
        "package: src/medreport", f"package: {json.dumps(package.as_posix())}"
    )
    has_git = shutil.which("git") is not None
    if not has_git:
        texts[".dvc/config"] += "    no_scm = true\n"
    for name, text in texts.items():
        write_text(folder / name, text)
    if has_git and not (folder / ".git").exists():
        subprocess.run(["git", "init", "--quiet"], cwd=folder, check=True)


def _sources() -> dict[str, Path]:
    """A project's files by name: from the wheel's template, or else from the clone that we run in."""
    root = PACKAGE / "template"
    sources = {name: root / f"{name.lstrip('.').replace('/.', '/')}.in" for name in FILES}
    if not root.is_dir():
        root = PACKAGE.parents[1]
        sources = {name: root / name for name in FILES}
    pipeline = (path for path in (root / "pipeline").rglob("*") if "__pycache__" not in path.parts)
    return sources | {path.relative_to(root).as_posix(): path for path in pipeline if path.is_file()}
