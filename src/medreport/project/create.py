"""Makes a project folder with the same pipeline as a clone has."""

import json
import os
import shutil
import subprocess
from pathlib import Path

from medreport.errors import MedreportError
from medreport.files import write_text

PACKAGE = Path(__file__).parents[1]
FILES = ("dvc.yaml", "params.yaml", ".dvcignore", ".gitignore", ".dvc/config", ".dvc/.gitignore")


def init_project(folder: Path) -> None:
    """Refuses to overwrite anything."""
    template = PACKAGE / "template" if (PACKAGE / "template").is_dir() else PACKAGE.parents[1]
    pipeline = [path for path in (template / "pipeline").rglob("*") if "__pycache__" not in path.parts]
    names = [*FILES, *(path.relative_to(template).as_posix() for path in pipeline if path.is_file())]
    texts = {name: (template / name).read_text(encoding="utf-8") for name in names}
    if folder.is_file():
        raise MedreportError(f"{folder} is a file. Name a folder.")
    if taken := [name for name in names if name != ".gitignore" and (folder / name).exists()]:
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
