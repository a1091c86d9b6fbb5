"""Brings the project in the working folder up to date, without retraining what has not changed.

Every stage's code fingerprint changes with a release, so DVC alone would train all runs again. The upgrade
runs the stages before training, and then tells DVC that the unchanged runs are current.
"""

import shutil
from collections.abc import Collection
from pathlib import Path

from dvc.exceptions import DvcException
from dvc.repo import Repo

from medreport.errors import MedreportError
from medreport.files import digest, read_json, write_json
from medreport.project.config import Params
from medreport.project.in_process import STAGES, run_stages
from medreport.project.init import is_linked, renew_requirements
from medreport.project.layout import Layout
from medreport.project.params import read_params
from medreport.project.upgrade.files import upgrade_files
from medreport.project.upgrade.runs import (
    DECODER_IS_GONE,
    OldProject,
    inspect_runs,
    training_data_digest,
    why_retrain,
)
from medreport.project.upgrade.settings import upgrade_settings
from medreport.project.version import current_dataset, has_old_files, has_old_runs, upgrade_notes

_BEFORE_TRAINING = ("link", "plan", *STAGES[: STAGES.index("train")])

Run = tuple[str, int]  # An experiment and a seed.


def upgrade_project() -> str:
    """Upgrades the project's files and the runs of its current data set. Returns a summary for the user.

    If it stops, at an error or otherwise, calling it again goes on.
    """
    layout = Layout(current_dataset())
    old_files = has_old_files()
    if not old_files and not has_old_runs(layout):
        if _renew_requirements():
            return "requirements.txt now names the medreport and the libraries that are installed. Commit it."
        return "This project is up to date."

    notes = upgrade_notes(layout)
    if not notes.exists():
        write_json(notes, inspect_runs(layout))
    old: OldProject = read_json(notes)
    upgrade_settings(layout.dataset, has_runs=bool(old["runs"]))
    if old_files or not Path("dvc.yaml").exists():
        upgrade_files()
    _renew_requirements()

    if old["runs"]:
        try:
            summary = _adopt_runs(layout, old)
        except MedreportError as error:
            raise MedreportError(f"{error}\nMend that, and run `medreport upgrade` again.") from error
    else:
        shutil.rmtree(layout.plans, ignore_errors=True)
        summary = f"There are no finished runs on {layout.dataset} to keep."
    notes.unlink()
    return f"{summary}\nThe project is up to date. Commit its files, and run `dvc repro`."


def _renew_requirements() -> bool:
    """Renews `requirements.txt` and returns whether it has changed. A clone of medreport keeps its own."""
    return is_linked() and renew_requirements(Path())


def _adopt_runs(layout: Layout, old: OldProject) -> str:
    """Prepares the data again, and records the unchanged runs as current. Returns what became of each run."""
    run_stages(until="features")
    params = read_params(Path("params.yaml"))
    reasons = _reasons_to_retrain(params, layout, old)
    kept = [run for run, reason in reasons.items() if not reason]
    data = layout.data_digest()
    for name, seed in kept:
        _update_record(layout, name, seed, data)
    _commit_to_dvc([layout.run(*run) for run in kept])

    lines = [f"Kept {len(kept)} of {len(reasons)} finished runs on {layout.dataset}."]
    for (name, seed), reason in reasons.items():
        if reason:
            lines.append(f"{name}, seed {seed}, will be trained again: {reason}.")
        if reason == DECODER_IS_GONE:
            copy = layout.data / "retired" / layout.run(name, seed).relative_to(layout.data / "runs")
            shutil.copytree(layout.run(name, seed), copy, dirs_exist_ok=True)
            lines.append(f"  Its model still generates reports. A copy is in {copy.as_posix()}.")
    if unlisted := len(old["runs"]) - len(reasons):
        lines.append(f"Runs that params.yaml does not list are left as they are: {unlisted}.")
    return "\n".join(lines)


def _reasons_to_retrain(params: Params, layout: Layout, old: OldProject) -> dict[Run, str]:
    """Returns, for each finished run that `params` lists, why it must be trained again, or "" to keep it."""
    data_changed = training_data_digest(layout, old["columns"]) != old["training_data"]
    reasons: dict[Run, str] = {}
    for name, experiment in params.experiments.items():  # A continued run comes after the one it starts from.
        for seed in params.seeds_of(name):
            folder = layout.run(name, seed)
            if folder.as_posix() not in old["runs"]:
                continue
            reason = why_retrain(params, name, folder, old["runs"][folder.as_posix()])
            if not reason and data_changed:
                reason = "its studies or their vocabulary have changed"
            if not reason and experiment.start_from and reasons.get((experiment.start_from, seed)) != "":
                reason = f"it starts from {experiment.start_from}, which will be trained"
            reasons[name, seed] = reason
    for points in params.grids.values():  # DVC knows a grid as one stage.
        for seed in params.seeds_of(points[0]):
            if any(reasons.get((point, seed)) != "" for point in points):
                kept = [(point, seed) for point in points if reasons.get((point, seed)) == ""]
                reasons |= dict.fromkeys(kept, "another point of its grid has changed")
    return reasons


def _update_record(layout: Layout, name: str, seed: int, data: str) -> None:
    """Makes a kept run's `run.json` name the new studies table, which holds the same training data."""
    path = layout.run(name, seed) / "run.json"
    plan = read_json(layout.plan_file(f"train/{name}"))
    write_json(path, read_json(path) | {"data": data, "planned": digest([plan, data])})


def _commit_to_dvc(kept: Collection[Path]) -> None:
    """Records in `dvc.lock` that the stages before training, and those of the `kept` runs, are current."""
    outputs = {folder.absolute() for run in kept for folder in (run, run.parent)}  # A grid holds its points.
    try:
        with Repo() as repo:
            for stage in repo.index.stages:
                is_preparation = stage.addressing.partition("@")[0] in _BEFORE_TRAINING
                if is_preparation or any(Path(output.fs_path) in outputs for output in stage.outs):
                    repo.commit(stage.addressing, force=True)
    except DvcException as error:
        raise MedreportError(f"DVC could not record the runs: {error}") from error
