"""Trains one experiment of a record, and keeps the weights of every epoch for `ledger.py`.

    python benchmarks/keep_epochs.py reports/iu_xray_paper RAW annotation.json token_mixer data/paper

The last argument is the project to work in, which gets `epochs/<experiment>/<seed>/<epoch>.safetensors`. An
epoch takes 0.4 GB at `paper` size. The runs are the record's own, so `python -m pipeline reproduce` finds
them trained if `--into` names that project. Run it again to resume.
"""

import argparse
import logging
import math
from pathlib import Path

import pandas as pd
import torch
from safetensors.torch import save_file

from medreport.files import atomic_write
from medreport.project.in_process import run_stages
from medreport.project.layout import Layout
from medreport.project.params import read_params
from medreport.project.reproduction import Reproduction
from medreport.project.stages.train import planned_job
from medreport.project.train_run import TrainingJob, train_run
from medreport.training import loop


def train_keeping_epochs(job: TrainingJob, folder: Path) -> None:
    """Trains the job, and writes each epoch's weights, the selected model and the history into `folder`."""

    def keep(history: list[dict[str, float]]) -> None:
        state = torch.load(job.checkpoint, mmap=True, weights_only=True)
        if not state["under_way"]:  # A run that resumes in mid-epoch has moved past its last whole one.
            with atomic_write(folder / f"{len(history)}.safetensors") as scratch:
                save_file(state["weights"], scratch)

    history = train_run(job, folder / "model", keep).history
    pd.DataFrame(history).to_csv(folder / "history.csv", index=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("record", type=Path)
    parser.add_argument("raw", type=Path)
    parser.add_argument("split_file", type=Path)
    parser.add_argument("experiment")
    parser.add_argument("project", type=Path)
    parser.add_argument("--seeds", type=int, default=1, help="this many, from 0")
    options = parser.parse_args()
    logging.basicConfig(level=logging.INFO)
    loop.QUICK_SAVE_SECONDS = math.inf  # The weights come from the checkpoint, so each epoch must save one.

    reproduction = Reproduction(options.record, options.raw, options.split_file, [options.experiment])
    with reproduction.enter_project(options.project):
        reproduction.prepare(comparing=False)
        run_stages(until="features")
        params = read_params(Path("params.yaml"))
        for seed in range(options.seeds):
            job = planned_job(Layout(params.dataset), options.experiment, seed, params.hardware)
            train_keeping_epochs(job, Path("epochs", options.experiment, str(seed)))


if __name__ == "__main__":
    main()
