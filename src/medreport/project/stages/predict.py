"""Generates every run's reports for the scored splits, in one process. A file that is up to date is kept."""

from collections.abc import Sequence
from pathlib import Path
from typing import TypedDict

import pandas as pd

from medreport.data.context import PRIOR_COPY
from medreport.data.studies import assign_folds
from medreport.files import atomic_write, digest, file_digest, read_json, write_json, write_text
from medreport.progress import progress
from medreport.project.layout import CV_SPLIT, Layout
from medreport.settings import Values
from medreport.training.config import HardwareConfig
from medreport.training.decode_fitting import fit_and_save_decode
from medreport.training.hardware import select_device
from medreport.training.loaders import read_tokenised_studies
from medreport.training.model_folder import load_model, save_decode_settings, weights_stamp
from medreport.training.predict import predict


class PredictPlan(TypedDict):
    """The settings of the predict stage. Its dictionaries are keyed by experiment."""

    seeds: dict[str, list[int]]
    splits_of: dict[str, list[str]]
    decodes: dict[str, Values]  # the values that replace those of a run's `train.search`
    likelihood: bool  # whether a metric needs the likelihood of each reference
    labeller: str  # Its classes are those that a consensus gives probabilities of.
    code: str  # the fingerprint of the stage's code


def run(layout: Layout) -> None:
    """Brings `predictions/` up to date, and deletes the checkpoints of the finished runs."""
    plan = layout.read_plan("predict", PredictPlan)
    studies = read_tokenised_studies(layout.studies, layout.tokens)
    runs = [(experiment, seed) for experiment, seeds in plan["seeds"].items() for seed in seeds]
    # A grid keeps its checkpoints, so that a further value, or the winner by itself, trains nothing twice.
    grid_checkpoints = {
        name for path in layout.data.glob("runs/*/*/*/run.json") for name in _checkpoints(read_json(path))
    }
    updated = 0
    for experiment, seed in progress(runs, "Predicting", "runs"):
        record = read_json(layout.run(experiment, seed) / "run.json")
        # Only now has DVC recorded the run. A stage that was killed just after training needs its checkpoint.
        for name in _checkpoints(record) - grid_checkpoints:
            (layout.checkpoints / name).unlink(missing_ok=True)
        if _update_predictions(layout, plan, studies, experiment, seed, record):
            updated += 1
    print(f"Predicted with {updated} of {len(runs)} runs; the others were up to date.")


def _checkpoints(record: Values) -> set[str]:
    """Returns the file names of the checkpoints of a run and its folds. One with `model_of` has none."""
    return set(filter(None, [record.get("checkpoint"), *record.get("fold_checkpoints", [])]))


def fit_run_decode(layout: Layout, experiment: str, model: Path, studies: pd.DataFrame) -> Values:
    """Stores an experiment's `decode` with one of its models, fitted on the `val` studies, and returns it."""
    plan = layout.read_plan("predict", PredictPlan)
    hardware = HardwareConfig(**layout.read_hardware())
    decode = plan["decodes"][experiment]
    return fit_and_save_decode(model, decode, studies, plan["labeller"], layout.cache, hardware)


def _update_predictions(
    layout: Layout, plan: PredictPlan, studies: pd.DataFrame, experiment: str, seed: int, record: Values
) -> bool:
    """Generates those of a run's predictions that are stale, and returns whether there were any."""
    folder = layout.run(experiment, seed)
    folds = [Layout.fold(folder, number) for number in range(len(list(folder.glob("folds/*"))))]
    weights = [weights_stamp(model) for model in (folder / "model", *folds)]
    settings = [plan["decodes"][experiment], plan["labeller"], plan["likelihood"], plan["code"]]
    inputs = digest([record["fingerprint"], weights, settings])

    decode_file = layout.decode_settings(experiment, seed)
    if not _is_current(decode_file, inputs):
        write_json(decode_file, fit_run_decode(layout, experiment, folder / "model", studies))
        _stamp(decode_file, inputs)
    save_decode_settings(folder / "model", read_json(decode_file))

    updated = False
    for split in plan["splits_of"][experiment]:
        out = layout.prediction(experiment, seed, split)
        if _is_current(out, inputs):
            continue
        if split == CV_SPLIT:
            studies_by_model = _prepare_folds(layout, experiment, folds, studies)
        else:
            studies_by_model = {folder / "model": studies[studies["split"] == split]}
        _write_predictions(layout, studies_by_model, out, likelihood=plan["likelihood"])
        _stamp(out, inputs)
        updated = True
    return updated


def _stamp(out: Path, inputs: str) -> None:
    """Notes beside the file `out` what it was made from, and what it holds."""
    write_text(out.with_suffix(".stamp"), inputs + file_digest(out))


def _is_current(out: Path, inputs: str) -> bool:
    """Returns whether the file `out` was made from these inputs, and has not been changed since."""
    stamp = out.with_suffix(".stamp")
    return out.exists() and stamp.exists() and stamp.read_text() == inputs + file_digest(out)


def _prepare_folds(
    layout: Layout, experiment: str, models: Sequence[Path], studies: pd.DataFrame
) -> dict[Path, pd.DataFrame]:
    """Returns the studies that each fold's model left out, after fitting its decoding without them."""
    fold = assign_folds(studies, len(models))
    for number, model in enumerate(models):
        fit_run_decode(layout, experiment, model, studies[fold != number])
    return {model: studies[fold == number] for number, model in enumerate(models)}


def _write_predictions(
    layout: Layout, studies_by_model: dict[Path, pd.DataFrame], out: Path, *, likelihood: bool
) -> None:
    """Writes the models' reports to `out`, and beside it the parameter count and the seconds per report."""
    hardware = HardwareConfig(**layout.read_hardware())
    tables = []
    seconds = 0.0
    for folder, studies in studies_by_model.items():
        model, config = load_model(folder)
        model.to(select_device(hardware))
        views, search = config.train.views, config.train.search
        table = predict(
            model, studies, views, search, layout.cache, hardware.decode_batch, likelihood=likelihood
        )
        seconds += table.attrs.pop("seconds")
        tables.append(
            table.assign(
                prediction=table["prediction"].map(model.vocabulary.for_reading),
                patient=list(studies["patient"]),
            )
        )
    table = pd.concat(tables).fillna({PRIOR_COPY: ""})  # A fold may have no priors.

    cost = {}
    if any(not name.startswith("vision.") for name, _ in model.named_parameters()):  # A floor has no others.
        parameters = sum(parameter.numel() for parameter in model.parameters())
        cost = {"parameters": parameters, "seconds": seconds / len(table)}
    write_json(out.with_suffix(".cost.json"), cost)
    with atomic_write(out) as scratch:
        table.to_parquet(scratch, index=False)
