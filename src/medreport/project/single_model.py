"""The work of `medreport.train`: it trains one model with a project's settings and checks, but no project."""

import os
import tempfile
from pathlib import Path
from typing import Any

import pandas as pd

from medreport.data.public_data import recognise
from medreport.data.studies import REQUIRED_COLUMNS, read_studies, write_studies
from medreport.data.vocabulary_builder import build_vocabulary
from medreport.errors import MedreportError
from medreport.files import check_unused
from medreport.methods.registry import method_names
from medreport.privacy import ignore_in_git, keep_out_of_git
from medreport.project.config import Params
from medreport.project.dependencies import training_files
from medreport.project.init import sources
from medreport.project.layout import Layout
from medreport.project.links import files_digest
from medreport.project.params import build_params
from medreport.project.plans import train_plan
from medreport.project.presets import PRESETS_FILE, overlay, with_presets
from medreport.project.train_run import prepare_job, train_run
from medreport.settings import Values, unknown
from medreport.training.decode_fitting import fit_and_save_decode
from medreport.trust import remember_as_own

PLACEHOLDER_NAME = "own"  # It names the data set, and an experiment that is given by its method.


def train_single_model(
    experiment: str,
    studies: Any,
    out: Path,
    size: str,
    seed: int,
    settings: Values,
    data: Values,
    device: str,
    cache: Path,
) -> None:
    """Trains one model into the new folder `out`. `medreport.train` describes the arguments."""
    check_unused(out)
    common = {"size": size, "seeds": [seed], "hardware": {"device": device}}
    params = _params_for(experiment, settings, data, common)
    name = _only_experiment(params, experiment)
    table = _studies_table(studies)

    with tempfile.TemporaryDirectory(prefix="medreport-") as scratch:
        layout = Layout(params.dataset, Path(scratch), cache=cache, checkpoints=cache / "checkpoints")
        write_studies(table, layout.studies)
        build_vocabulary(
            table,
            layout.text,
            min_count=params.data.min_count,
            max_length=params.data.max_length,
            words=params.data.located_words,
        )
        job = prepare_job(
            layout,
            experiment,
            seed,
            train_plan(params, name),
            hardware=params.hardware,
            dataset=recognise(table) or "its author's data",
            marked_restricted=params.data.restricted,
            other_inputs=[files_digest(training_files(params, name))],
        )
    ignore_in_git(layout.checkpoints, "*")
    keep_out_of_git(out)
    train_run(job, out)
    remember_as_own(out, cache)
    fit_and_save_decode(out, params.decode_of(name), table, params.data.labeller, cache, params.hardware)
    job.checkpoint.unlink(missing_ok=True)


def _params_for(experiment: str, settings: Values, data: Values, common: Values) -> Params:
    """Returns the settings of a project with one experiment: a preset, or a method, under `settings`."""
    presets_file = sources()[PRESETS_FILE]
    values = common | {"dataset": PLACEHOLDER_NAME, "datasets": {PLACEHOLDER_NAME: data}}
    defaults = with_presets(values, presets_file)
    presets = {name: preset for group in defaults["groups"] for name, preset in group.items()}
    continued_presets = {run.pop("name"): run for group in defaults["continued_groups"] for run in group}

    if "model_of" in settings:
        raise MedreportError('model_of needs a project. Here, decode with `medreport.load(…, strategy="…")`.')
    if "model_of" in presets.get(experiment, {}):  # The model is trained here, and keeps the preset's search.
        settings = overlay({"decode": presets[experiment]["decode"]}, settings)
        experiment = presets[experiment]["model_of"]
    elif experiment in continued_presets:
        preset = continued_presets[experiment]
        start = preset.pop("start_from")
        if "init_from" not in settings:
            raise MedreportError(
                f"{experiment} starts from a trained {start}. Train that first, and name its folder, as in "
                'settings={"init_from": "my_folder"}.'
            )
        settings = overlay(preset, settings)
    elif experiment not in presets:
        if ":" not in experiment and experiment not in method_names():
            valid = dict.fromkeys([*presets, *method_names(), "my_file.py:Name"])
            raise unknown("experiment", experiment, valid)
        settings = {"method": experiment} | settings
        experiment = PLACEHOLDER_NAME
    if isinstance(settings.get("init_from"), os.PathLike):
        settings = settings | {"init_from": str(settings["init_from"])}
    if isinstance(outside := (settings.get("train") or {}).get("outside_data"), os.PathLike):
        settings = overlay(settings, {"train": {"outside_data": str(outside)}})
    return build_params(with_presets(values | {"experiments": {experiment: settings}}, presets_file))


def _only_experiment(params: Params, title: str) -> str:
    """Returns the one experiment's name, and refuses it if it needs a project. Messages call it `title`."""
    name = next(iter(params.experiments))
    if params.grids or params.folds_of(name):
        raise MedreportError("This trains one model. Grids and folds need a project: `medreport init DIR`.")
    config = params.run_config(name)
    if config.method_class.reads_report(config.model):
        raise MedreportError(f"{title} reads the true report, so it is of use only in a project's tables.")
    return name


def _studies_table(studies: Any) -> pd.DataFrame:
    """Reads a studies table from a path, or checks that a DataFrame still is one."""
    if isinstance(studies, str | os.PathLike):
        return read_studies(Path(studies).expanduser())
    if not isinstance(studies, pd.DataFrame) or not set(REQUIRED_COLUMNS) <= set(studies):
        raise MedreportError("`studies` is no studies table. Give it to `medreport.ingest` first.")
    shares_patients = (studies.groupby("patient")["split"].nunique() > 1).any()
    if (shares_patients and not studies.attrs.get("published_split")) or studies["id"].duplicated().any():
        raise MedreportError("`studies` repeats an id, or has a patient in two splits. Ingest it again.")
    return studies
