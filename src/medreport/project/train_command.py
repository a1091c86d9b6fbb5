"""The work of `medreport train`: it trains some of a project's experiments, and scores them on validation."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from medreport.errors import MedreportError
from medreport.project.config import Params, Repeat
from medreport.project.description import ALONE
from medreport.project.layout import CV_SPLIT, Layout, entry_name
from medreport.project.params import build_params
from medreport.project.plans import write_plans
from medreport.project.presets import read_values
from medreport.project.progress import SELECTED_VARIABLE
from medreport.project.stages import predict, score, tables
from medreport.project.subset import select_experiments
from medreport.project.version import check_up_to_date
from medreport.runtime import path_with_python
from medreport.settings import unknown


def train_and_score(names: Sequence[str]) -> None:
    """Trains the named experiments through DVC, and scores them with any that they start from.

    The runs and predictions are the project's own. The scores and tables go to `reports/<dataset>/alone/`,
    and never touch the test split.
    """
    check_up_to_date()
    values = read_values(Path("params.yaml"))
    known = dict.fromkeys(map(entry_name, build_params(values).experiments))
    for name in names:
        if name not in known:
            raise unknown("experiment", name, known)
    params = _without_test_split(build_params(select_experiments(values, names)))
    # A continued run needs only the common seeds of its start. One with `model_of` may need them all.
    sources = [source for experiment in params.experiments.values() for source in experiment.sources]
    repeated = tuple(name for name in params.repeat.experiments if name in (*names, *sources))
    params = replace(params, repeat=Repeat(repeated, params.repeat.seeds))
    _train_with_dvc(params)

    with tempfile.TemporaryDirectory(prefix="medreport-") as scratch:
        reports = Layout(params.dataset).reports / ALONE
        layout = Layout(params.dataset, plans=Path(scratch, "plan"), reports=reports)
        write_plans(params, layout)
        predict.run(layout)
        score.run(layout)
        tables.write_dataset_tables(layout, first="all_experiments")


def _without_test_split(params: Params) -> Params:
    """Returns the settings with every score, table and claim on validation, or on the folds."""
    return replace(
        params,
        scoring=replace(params.scoring, splits=("val",)),
        tables=replace(params.tables, split=None),
        claims=tuple(
            claim if claim.split == CV_SPLIT else replace(claim, split="val") for claim in params.claims
        ),
    )


def _train_with_dvc(params: Params) -> None:
    """Has DVC check the settings against the studies, and bring all the runs of `params` up to date."""
    seeds = {entry_name(name): params.seeds_of(name) for name in params.experiments}
    names = list(seeds)
    layout = Layout(params.dataset)
    folders = [layout.run(name, seed) for name in names for seed in seeds[name]]
    command = [sys.executable, "-m", "dvc", "repro", f"check@{params.dataset}", *_stages_writing(folders)]
    environment = os.environ | {"PATH": path_with_python(), SELECTED_VARIABLE: " ".join(names)}
    if subprocess.run(command, env=environment, stdout=sys.stderr).returncode:
        raise MedreportError("A stage failed, and says why above. What had finished is kept.")


def _stages_writing(folders: Sequence[Path]) -> list[str]:
    """Returns the names of the DVC stages that have these folders as outputs."""
    from dvc.exceptions import DvcException
    from dvc.repo import Repo

    try:
        with Repo() as repo:
            stages = {
                Path(out.def_path): stage.addressing for stage in repo.index.stages for out in stage.outs
            }
    except DvcException as error:
        raise MedreportError(f"DVC cannot read this project: {error}") from None
    if missing := [folder for folder in folders if folder not in stages]:
        raise MedreportError(f"No stage of dvc.yaml writes {missing[0]}. Compare it with `medreport init`'s.")
    return [stages[folder] for folder in folders]
