"""A model folder gets its project's `decode` settings from `predict`, and may be used before that."""

import logging
from pathlib import Path

from medreport.files import read_json
from medreport.project.layout import Layout
from medreport.training.model_folder import read_recipe

log = logging.getLogger(__name__)


def warn_of_other_search(folder: Path, beam: int | None = None) -> None:
    """`folder` is any model folder. Only one that lies in a project's `runs` has a plan above it."""
    plan, record = Layout.plans_above(folder) / "predict.json", folder.resolve().parent / "run.json"
    if not plan.is_file() and record.is_file():
        plan = Layout.plans_above(record.parent) / plan.name  # a grid's point lies one folder deeper
    if not plan.is_file():
        return
    used = vars(read_recipe(folder).train.search) | ({"beam": beam} if beam else {})
    planned, experiment = read_json(plan), read_json(record)["experiment"] if record.is_file() else ""
    for name, value in planned.get("decodes", {}).get(experiment, planned["decode"]).items():
        if used[name] != value:
            log.warning(
                "The project's tables score this model with decode.%s %s, but here it writes with %s, so "
                "its reports may differ.%s",
                name,
                value,
                used[name],
                ""
                if beam and name == "beam"
                else " `medreport stage predict DATASET` gives the model that setting.",
            )
