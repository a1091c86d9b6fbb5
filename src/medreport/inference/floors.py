"""The floors for a model on a data set of any kind. They come from studies that are not scored, if any."""

from itertools import chain
from pathlib import Path

import numpy as np
import pandas as pd

from medreport.methods.base import Course, Method, Parts
from medreport.methods.constant import ConstantSettings, best_of_commonest
from medreport.methods.nearest_neighbour import NearestNeighbour, NoSettings
from medreport.metrics.selection import SELECTION_METRICS, language_score
from medreport.training.inputs import loader_for
from medreport.training.recipe import Recipe

MAX_JUDGED = 2000  # studies on which the constant report is chosen
BATCH = 32


def at_most(studies: pd.DataFrame, count: int) -> pd.DataFrame:
    """A seeded sample, in the studies' own order."""
    return studies.iloc[np.sort(np.random.default_rng(0).permutation(len(studies))[:count])]


def constant_report(scored: pd.DataFrame, unscored: pd.DataFrame, recipe: Recipe) -> tuple[str, str]:
    """The best of the commonest reports, and a sentence that says where it was chosen."""
    train, val = (unscored[unscored["split"] == name] for name in ("train", "val"))
    pool = next(part for part in (train, val, scored) if len(part))
    judged = next(part for part in (val, train, scored) if len(part))
    metric = recipe.train.select if recipe.train.select in SELECTION_METRICS else "bleu4"
    references = list(at_most(judged, MAX_JUDGED)["reports"])
    best = best_of_commonest(
        chain(*pool["reports"]),
        ConstantSettings().candidates,
        lambda report: language_score(metric, references, [report] * len(references)),
    )
    where = "the scored studies themselves, which flatters it"
    if judged is not scored:
        where = f"the {judged['split'].iloc[0]} split"
    return best, f"constant: one report, chosen by {metric} on {where}."


def nearest_neighbour(model: Method, known: pd.DataFrame, recipe: Recipe, cache: Path) -> Method:
    """Retrieval among the `known` studies, through the model's own trunk."""
    parts = Parts(model.parts.vocabulary, recipe.trunk, {"trunk": model.parts.assets["trunk"]})
    floor = NearestNeighbour(NoSettings(), parts)
    floor.vision = model.vision
    batches = loader_for(floor, known, recipe.train.views, cache, BATCH, training=True, augment=False)
    floor.prepare(Course(batches, batches, recipe.train.search, BATCH, lambda reports: 0.0, None))
    return floor
