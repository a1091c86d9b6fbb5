"""Runs `dvc repro` on a synthetic data set of MIMIC-CXR's size, and measures every stage.

    python benchmarks/mimic_rehearsal.py FOLDER [--fraction 0.1] [--experiments constant,grounded]

The data and a new project go into FOLDER. A second call goes on where the first stopped, and FOLDER/stages.md
keeps the row of each stage that has finished. Linux only.
"""

import argparse
import os
import re
import subprocess
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil
import yaml
from synthetic_mimic import write_synthetic_mimic

from medreport.runtime import path_with_python

EXPERIMENTS = {
    "constant": {},
    "nearest_neighbour": {},
    "grounded": {},
    "token_mixer": {"train": {"epochs": 1}},
    # This is JIMA's shortest course. It decodes the whole training set twice, so it does that greedily.
    "jima": {
        "model": {"pretraining_epochs": 2},
        "train": {"epochs": 1, "batch_size": 32, "search": {"beam": 1}},
    },
}
HEADER = "| Stage | Minutes | CPU minutes | Peak memory, GB | Longest silence, s |\n|---|--:|--:|--:|--:|\n"
ENVIRONMENT = os.environ | {"PATH": path_with_python(), "PYTHONUNBUFFERED": "1"}


class StageMeter:
    """Measures one stage, from the line with which DVC announces it. It counts DVC's own work too."""

    def __init__(self, name: str, dvc: psutil.Process) -> None:
        self.name, self.dvc = name, dvc
        self.started = self.last_output = time.monotonic()
        self.cpu_before = self.cpu_seconds()
        self.peak_bytes = 0
        self.longest_silence = 0.0
        self.finished = threading.Event()
        threading.Thread(target=self.sample_memory, daemon=True).start()

    def cpu_seconds(self) -> float:
        return sum(self.dvc.cpu_times()[:4])  # These are DVC's own, and those of its finished children.

    def sample_memory(self) -> None:
        while not self.finished.wait(0.2):
            with suppress(psutil.Error):
                processes = [self.dvc, *self.dvc.children(recursive=True)]
                self.peak_bytes = max(self.peak_bytes, sum(each.memory_info().rss for each in processes))

    def note_output(self) -> None:
        self.longest_silence = max(self.longest_silence, time.monotonic() - self.last_output)
        self.last_output = time.monotonic()

    def finish(self) -> str:
        """Returns the stage's row of the table."""
        self.finished.set()
        seconds, cpu = time.monotonic() - self.started, self.cpu_seconds() - self.cpu_before
        figures = f"{seconds / 60:.1f} | {cpu / 60:.1f} | {self.peak_bytes / 1e9:.1f}"
        return f"| `{self.name}` | {figures} | {self.longest_silence:.0f} |\n"


def make_project(project: Path, data: Path, experiments: list[str]) -> None:
    if not project.exists():
        subprocess.run(["medreport", "init", project], env=ENVIRONMENT, check=True)
    params = yaml.safe_load((project / "params.yaml").read_text())
    params |= {"dataset": "mimic_cxr", "experiments": {name: EXPERIMENTS[name] for name in experiments}}
    params["datasets"]["mimic_cxr"]["path"] = str(data)
    params["scoring"]["baseline"] = params["tables"]["follow"] = experiments[0]
    params["retrain"]["experiment"] = experiments[0]
    (project / "params.yaml").write_text(yaml.safe_dump(params, sort_keys=False))


def run_pipeline(project: Path, table: Path) -> None:
    """Runs `dvc repro`, passes its output on, and adds each stage's row to `table`."""
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    meter = None
    with psutil.Popen(["dvc", "repro"], cwd=project, env=ENVIRONMENT, **output) as dvc:
        for line in dvc.stdout:
            print(line, end="", flush=True)
            if stage := re.match(r"Running stage '(.+)':", line):
                meter = StageMeter(re.sub(r"@mimic_cxr|-0$", "", stage[1]).replace("-", " "), dvc)
            elif meter:
                meter.note_output()
                if line.startswith("Updating lock file"):
                    with table.open("a") as stream:
                        stream.write(meter.finish())
                    meter = None
    if dvc.returncode:
        raise SystemExit("`dvc repro` failed.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--fraction", type=float, default=1.0)
    parser.add_argument("--experiments", default=",".join(EXPERIMENTS))
    arguments = parser.parse_args()
    data, project, table = (arguments.folder.resolve() / name for name in ("data", "project", "stages.md"))
    if not data.exists():
        write_synthetic_mimic(data, arguments.fraction)
    if not table.exists():
        table.write_text(HEADER)
    make_project(project, data, arguments.experiments.split(","))
    run_pipeline(project, table)

    started = time.monotonic()
    subprocess.run(["dvc", "repro", "--quiet"], cwd=project, env=ENVIRONMENT, check=True)
    print(f"{table.read_text()}\nWith nothing to do, `dvc repro` took {time.monotonic() - started:.0f} s.")


if __name__ == "__main__":
    main()
