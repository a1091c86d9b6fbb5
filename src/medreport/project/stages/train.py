"""Trains one experiment with one seed. The run's folder gets `model/`, `history.csv` and `run.json`.

With cross-validation it also gets `folds/`. A grid's folder gets such a folder for each point. For an
experiment with `model_of`, see `borrowing.py`.
"""

import logging
from dataclasses import replace
from pathlib import Path
from typing import TypedDict

import pandas as pd
from filelock import FileLock

from medreport.data import ranks
from medreport.data.studies import assign_folds
from medreport.errors import MedreportError
from medreport.files import atomic_write, digest, file_digest, write_json
from medreport.project.borrowing import BorrowPlan, write_borrowing_run
from medreport.project.dataset_plan import read_dataset_plan
from medreport.project.layout import Layout, entry_name
from medreport.project.links import linked_digest
from medreport.project.progress import announce_run
from medreport.project.run_logging import git_commit, library_versions, log_run_live
from medreport.project.train_run import TrainingJob, TrainPlan, prepare_job, train_run
from medreport.settings import Values
from medreport.training import distributed
from medreport.training.checkpoints import TrainingState
from medreport.training.config import HardwareConfig, TrainingConfig
from medreport.training.hardware import select_device

log = logging.getLogger(__name__)


class GridPlan(TypedDict, total=False):
    """The plan of a grid, which DVC knows as one stage. An ordinary experiment's plan has no `points`."""

    points: dict[str, TrainPlan | BorrowPlan]


def run(layout: Layout, experiment: str, seed: int) -> None:
    """Trains an experiment, or each point of a grid, in as many processes as `hardware` asks for."""
    names = experiments_of_stage(layout, experiment)
    for name in names:
        _check_inputs(layout, name)
    if "model_of" in layout.read_plan(f"train/{names[0]}", dict):
        with FileLock(layout.checkpoints / "model_of.lock"):  # Each of `hardware.nodes` comes here.
            for name in names:
                write_borrowing_run(layout, name, seed)
        return

    hardware = HardwareConfig(**layout.read_hardware())
    device = select_device(hardware)
    if hardware.nodes * hardware.processes > 1 and not distributed.is_under_torchrun():
        arguments = ["stage", "train", layout.dataset, experiment, str(seed)]
        distributed.launch(hardware, arguments, layout.checkpoints / "meetings")
        return
    with distributed.process_group(device):
        for name in names:
            _train_experiment(layout, name, seed, hardware, device.type)


def experiments_of_stage(layout: Layout, name: str) -> list[str]:
    """Returns the experiments that the stage of this name trains: a grid's points, or else just the one."""
    return list(layout.read_plan(f"train/{name}", GridPlan).get("points", [name]))


def planned_job(layout: Layout, experiment: str, seed: int, hardware: HardwareConfig) -> TrainingJob:
    """Returns the job that this stage runs for an experiment and a seed."""
    manifest = layout.manifests / f"{experiment}.json"
    return prepare_job(
        layout,
        experiment,
        seed,
        layout.read_plan(f"train/{experiment}", TrainPlan),
        hardware=hardware,
        dataset=layout.dataset,
        marked_restricted=read_dataset_plan(layout)["marked_restricted"],
        other_inputs=[file_digest(manifest), linked_digest(layout.links / "train" / experiment)],
    )


def _check_inputs(layout: Layout, experiment: str) -> None:
    """Refuses to start before the earlier stages have written what a run reads."""
    for path in (*layout.training_data, layout.manifests / f"{experiment}.json"):
        if not path.is_file():
            raise MedreportError(
                f"There is no {path}. `medreport train {entry_name(experiment)}` runs the earlier stages too."
            )


def _train_experiment(
    layout: Layout, experiment: str, seed: int, hardware: HardwareConfig, device: str
) -> None:
    """Trains one run and its folds, and writes the run's folder whole or not at all."""
    plan = layout.read_plan(f"train/{experiment}", TrainPlan)
    job = planned_job(layout, experiment, seed, hardware)
    folds = [_fold_job(job, plan, number) for number in range(plan["folds"])]
    out = layout.run(experiment, seed)
    if ranks.rank() > 0:  # Only the first process writes and logs.
        train_run(job, out / "model")
        _train_folds(folds, out)
        return

    announce_run(layout, experiment, seed, job.data_digest)
    record = _run_record(experiment, plan, job, folds, device)
    with log_run_live(layout, record) as on_epoch, atomic_write(out) as folder:
        progress = train_run(job, folder / "model", on_epoch)
        _write_history(progress, folder)
        _train_folds(folds, folder)
        gain = _gain_over_start(progress, job.config.train) if job.start else None
        write_json(folder / "run.json", {**record, "best_epoch": progress.best_epoch, "gain": gain})
    _print_outcome(progress, job.config.train.selection_column, fine_tuned=job.start is not None)
    if gain is not None and gain <= 0:
        log.warning("%s never scored above the model that it started from.", experiment)


def _fold_job(job: TrainingJob, plan: TrainPlan, number: int) -> TrainingJob:
    """Returns the job that leaves out one fold. A continued run starts from the model of the same fold."""
    start = job.start
    if start and plan["start_from"]:
        start = Layout.fold(start.parent, number)
    return replace(
        job,
        studies=job.studies[assign_folds(job.studies, plan["folds"]) != number],
        start=start,
        environment=replace(
            job.environment, inputs=digest([job.environment.inputs, number, plan["folds"]]), is_fold=True
        ),
    )


def _train_folds(folds: list[TrainingJob], run_folder: Path) -> None:
    for number, job in enumerate(folds):
        log.info("Fold %d of %d", number + 1, len(folds))
        model = Layout.fold(run_folder, number)
        progress = train_run(job, model)
        if ranks.rank() == 0:
            _write_history(progress, model.parent)


def _run_record(
    experiment: str, plan: TrainPlan, job: TrainingJob, folds: list[TrainingJob], device: str
) -> Values:
    """Returns the part of `run.json` that is known before training."""
    return {
        "dataset": job.dataset,
        "experiment": experiment,
        "seed": job.seed,
        "fingerprint": digest([job.dataset, experiment, job.checkpoint.name]),  # MLflow finds the run by it.
        "data": job.data_digest,
        "code": plan["code"],
        "planned": digest([plan, job.data_digest]),  # It tells `announce_run` that the run is up to date.
        "commit": git_commit(),
        "libraries": library_versions(),
        "device": device,
        "checkpoint": job.checkpoint.name,
        "fold_checkpoints": [fold.checkpoint.name for fold in folds],
        "start": plan["start_from"] or plan["init_from"],
        "recipe": job.config.to_dict(),
    }


def _best_score(progress: TrainingState, column: str) -> float:
    """Returns a column of the history at the epoch that was kept, or 0 if no epoch was trained."""
    return progress.history[progress.best_epoch - 1][column] if progress.best_epoch else 0.0


def _gain_over_start(progress: TrainingState, settings: TrainingConfig) -> float:
    """Returns by how much fine-tuning improved the validation score. It is negative if that got worse."""
    return settings.direction * (
        _best_score(progress, settings.selection_column) - progress.start[settings.selection_column]
    )


def _print_outcome(progress: TrainingState, column: str, *, fine_tuned: bool) -> None:
    """Prints which epoch was kept, and its value in the history's `column`."""
    if not progress.best_epoch:
        return
    score = _best_score(progress, column)
    before = f", from {progress.start[column]:.3f} at step 0" if fine_tuned else ""
    print(f"Kept epoch {progress.best_epoch} of {len(progress.history)}, with {column} {score:.3f}{before}.")


def _write_history(progress: TrainingState, folder: Path) -> None:
    pd.DataFrame(progress.rows or {"epoch": []}).to_csv(folder / "history.csv", index=False)
