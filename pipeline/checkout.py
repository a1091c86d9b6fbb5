"""A commit of the project, in a folder of its own."""

import json
import os
import re
from pathlib import Path

import medreport
from medreport.files import write_text
from pipeline.commits import git
from pipeline.processes import Processes
from pipeline.state import state_folder
from pipeline.workspace import Workspace

_PACKAGE = re.compile(r"^(\s*- package: ).*$", re.M)


def check_out(name: str, commit: str, processes: Processes) -> Workspace:
    """It keeps its own DVC outputs between uses, and shares the project's MLflow store and feature cache."""
    project, folder = Path.cwd(), state_folder() / "checkouts" / name
    git("init", "--quiet", str(folder))
    (folder / ".git" / "index.lock").unlink(missing_ok=True)  # of a killed flow
    git("-C", str(folder), "fetch", "--quiet", "--no-tags", "--update-shallow", str(project), commit)
    lock = folder / "dvc.lock"  # a committed one describes outputs that lie elsewhere
    own = lock.read_text(encoding="utf-8") if lock.exists() else "schema: '2.0'\nstages: {}\n"
    git("-C", str(folder), "checkout", "--quiet", "--force", "--detach", commit)
    write_text(lock, own)

    env = {"DVC_ROOT": str(project)}
    if (folder / "src" / "medreport").is_dir():
        env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(folder / "src"), os.environ.get("PYTHONPATH")]))
    else:
        installed = json.dumps(Path(medreport.__file__).parent.as_posix())
        text = (folder / "dvc.yaml").read_text(encoding="utf-8")
        write_text(folder / "dvc.yaml", _PACKAGE.sub(lambda found: found[1] + installed, text))
    return Workspace(folder, processes, env)
