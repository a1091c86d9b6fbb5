"""A model folder keeps the search that it was validated with, while a project may score it with another."""

import logging
from pathlib import Path

from medreport.files import read_json
from medreport.project.layout import Layout
from medreport.training.model_folder import read_recipe

log = logging.getLogger(__name__)


def warn_of_other_search(folder: Path, beam: int | None = None) -> None:
    """`folder` is any model folder. Only one that lies in a project's `runs` has a plan above it."""
    plan = Layout.plans_above(folder) / "predict.json"
    if not plan.is_file():
        return
    used = vars(read_recipe(folder).train.search) | ({"beam": beam} if beam else {})
    for name, value in read_json(plan)["decode"].items():
        if used[name] != value:
            log.warning(
                "The project's tables score this model with decode.%s %s, but here it writes with %s, so "
                "its reports may differ. Only train.search is kept with a model.",
                name,
                value,
                used[name],
            )
