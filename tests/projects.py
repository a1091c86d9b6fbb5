"""A project folder, driven as a user drives one."""

import copy
import functools
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from contextlib import chdir, contextmanager
from pathlib import Path
from unittest.mock import patch

from ruamel.yaml import YAML

from medreport.project.init import init_project

ENVIRONMENT = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
QUICK = {"metrics": ["bleu", "cider", "clinical"], "resamples": 100, "protocols": ["strict"]}


class Project:
    def __init__(self, folder):
        self.folder = folder
        init_project(folder)

    def copy(self, folder):
        other = copy.copy(self)
        other.folder = shutil.copytree(self.folder, folder, symlinks=True)
        return other

    def commit(self):
        self.run("git", "add", ".")
        self.run("git", "-c", "user.name=Test", "-c", "user.email=test@example.com", "commit", "-m", "Work")

    def clone(self, folder):
        """What a colleague gets from git."""
        self.run("git", "clone", ".", folder)
        other = copy.copy(self)
        other.folder = folder
        return other

    def add_empty_store(self):
        """Saves the seconds that MLflow takes to make a store."""
        (self.folder / "mlflow.db").write_bytes(_empty_store())

    def edit(self, changes):
        """Sets dotted keys of params.yaml. Its anchors are written out, so an edit touches one place."""
        yaml, path = YAML(typ="safe"), self.folder / "params.yaml"
        yaml.representer.ignore_aliases = lambda data: True
        params = json.loads(json.dumps(yaml.load(path)))  # shares no value between two places
        for key, value in changes.items():
            *parents, last = key.split(".")
            place = params
            for parent in parents:
                place = place.setdefault(parent, {})
            place[last] = value
        yaml.dump(params, path)

    def keep(self, *names):
        experiments = YAML(typ="safe").load(self.folder / "params.yaml")["experiments"]
        self.edit({"experiments": {name: experiments[name] for name in names}})

    def run(self, *command, check=True):
        """Everything that the command printed."""
        done = subprocess.run(
            command,
            cwd=self.folder,
            env=ENVIRONMENT,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
        )
        assert (done.returncode == 0) == check, done.stdout
        return done.stdout

    def repro(self, *targets):
        return self.run("dvc", "repro", *targets)

    @contextmanager
    def dvc(self):
        """Yields DVC's `Repo`, which runs its stages in this process, and a list that gets their stdout."""
        from dvc.repo import Repo
        from trained import medreport

        output = []

        def run_stage(executable, command, *, cwd, env, **_):
            # With DVC_STAGE, the stage would end this process when its parent ends.
            variables = {name: value for name, value in env.items() if name != "DVC_STAGE"}
            with chdir(cwd), patch.dict(os.environ, variables):
                output.append(f"> {command}\n{medreport(*shlex.split(command)[1:])}")

        with chdir(self.folder), patch("dvc.stage.run._run", run_stage), Repo() as repo:
            yield repo, output

    def repro_in_process(self, *targets, **options):
        with self.dvc() as (repo, output):
            repo.reproduce(list(targets) or None, **options)
        return "".join(output)

    def stale_stages(self):
        with self.dvc() as (repo, _):
            return set(repo.status())

    def mlflow(self):
        from mlflow import MlflowClient

        return MlflowClient(f"sqlite:///{self.folder / 'mlflow.db'}")

    def runs(self, **tags):
        client = self.mlflow()
        condition = " and ".join(f"tags.{key} = '{value}'" for key, value in tags.items())
        return client.search_runs([client.get_experiment_by_name("medreport").experiment_id], condition)

    def shared_files(self):
        """What could leave the machine: MLflow's records, and every file that git does not ignore."""
        names = self.run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard").split("\0")
        paths = [self.folder / name for name in names if name]
        return [
            p
            for p in (*paths, *self.folder.glob("mlflow.db*"), *self.folder.glob("mlartifacts/**/*"))
            if p.is_file()
        ]


@functools.cache
def _empty_store():
    from medreport.tracking.runs import Tracker

    with tempfile.TemporaryDirectory() as folder:
        Tracker(Path(folder))
        return Path(folder, "mlflow.db").read_bytes()


def stages_run(output):
    """The stages whose command ran, as against those skipped or restored from DVC's cache."""
    return [
        " ".join([name, *rest.split()[1:]])
        for name, rest in re.findall(r"^> medreport stage (\w+)(.*)", output, re.M)
    ]
