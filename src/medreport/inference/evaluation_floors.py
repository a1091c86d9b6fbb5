"""Makes the predictions of the trivial baselines that `medreport evaluate` scores beside a model."""

from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from medreport.data.words import Splitter
from medreport.methods.base import Method, Parts, TrainingData
from medreport.methods.constant import ConstantSettings, best_of_commonest
from medreport.methods.nearest_neighbour import NearestNeighbour, NoSettings
from medreport.metrics.labelling.base import Labeller
from medreport.metrics.labelling.given import labels_as_reference
from medreport.metrics.objective import SELECTION_METRICS, language_score
from medreport.training.config import RunConfig
from medreport.training.loaders import make_model_loader
from medreport.training.predict import predict

_BATCH_SIZE = 32
_MAX_SELECTION_STUDIES = 2000  # The constant report is chosen on at most this many studies.


class Floor(NamedTuple):
    """The predictions of one trivial baseline, and a sentence that says what it is."""

    reports: list[str] | None  # There is one for each scored study, or it is None if the floor is left out.
    note: str


def baseline_floor(*, labels_alone: bool) -> str:
    """Returns the name of the floor that a model's scores are tested against."""
    return "all_classes" if labels_alone else "constant"


def report_floors(
    model: Method,
    config: RunConfig,
    scored: pd.DataFrame,
    unscored: pd.DataFrame,
    splitter: Splitter | None,
    neighbours: int,
    cache: Path,
) -> dict[str, Floor]:
    """Returns the floors of studies that have reports: a constant report and the nearest neighbour's."""
    report, constant_note = _choose_constant_report(scored, unscored, config, splitter)
    train = unscored[unscored["split"] == "train"]
    return {
        "constant": Floor([model.vocabulary.for_reading(report)] * len(scored), constant_note),
        "nearest_neighbour": _predict_nearest_neighbour(model, config, scored, train, neighbours, cache),
    }


def label_floors(labeller: Labeller, studies: int) -> dict[str, Floor]:
    """Returns the floors of studies that have labels alone. Each gives every study the same labels."""
    is_normal_class = np.array([cls == labeller.normal_class for cls in labeller.classes], dtype=float)
    floors = {
        "constant": (is_normal_class, "every study is called normal."),
        "all_classes": (
            np.ones_like(is_normal_class),
            "every class is stated for every study, which gives the best macro F1 that needs no image.",
        ),
    }
    return {
        name: Floor([labels_as_reference(labeller.classes, labels)] * studies, f"{name}: {meaning}")
        for name, (labels, meaning) in floors.items()
    }


def _choose_constant_report(
    scored: pd.DataFrame, unscored: pd.DataFrame, config: RunConfig, splitter: Splitter | None
) -> tuple[str, str]:
    """Returns the best of the commonest reports, and a note that says where it was chosen.

    It comes from studies that are not scored, if there are any.
    """
    train = unscored[unscored["split"] == "train"]
    val = unscored[unscored["split"] == "val"]
    candidates = next(studies for studies in (train, val, scored) if len(studies))
    selection = next(studies for studies in (val, train, scored) if len(studies))
    metric = config.train.select if config.train.select in SELECTION_METRICS else "bleu4"
    references = list(_sample(selection, _MAX_SELECTION_STUDIES)["reports"])
    best = best_of_commonest(
        chain(*candidates["reports"]),
        ConstantSettings().candidates,
        lambda report: language_score(metric, references, [report] * len(references), splitter),
    )
    if selection is scored:
        chosen_on = "the scored studies themselves, which flatters it"
    else:
        chosen_on = f"the {selection['split'].iloc[0]} split"
    return best, f"constant: one report, chosen by {metric} on {chosen_on}."


def _predict_nearest_neighbour(
    model: Method, config: RunConfig, scored: pd.DataFrame, train: pd.DataFrame, neighbours: int, cache: Path
) -> Floor:
    """Returns the training reports that the model's own trunk retrieves."""
    if not model.uses_trunk:
        return Floor(None, "nearest_neighbour: left out, since this model has no trunk to search with.")
    gallery = _sample(train, neighbours)
    if gallery.empty:
        return Floor(None, "nearest_neighbour: left out, since it needs unscored training studies.")
    views, search = config.train.views, config.train.search
    parts = Parts(model.parts.vocabulary, config.trunk, {"trunk": model.parts.assets["trunk"]})
    floor = NearestNeighbour(NoSettings(), parts)
    floor.vision = model.vision
    batches = make_model_loader(floor, gallery, views, cache, _BATCH_SIZE, training=True, augment=False)
    floor.prepare(TrainingData(batches, batches, search, _BATCH_SIZE, lambda reports: 0.0, None))
    predictions = predict(floor, scored, views, search, cache, _BATCH_SIZE)
    note = f"nearest_neighbour: among {len(gallery):,} of the {len(train):,} training studies."
    return Floor(list(map(model.vocabulary.for_reading, predictions["prediction"])), note)


def _sample(studies: pd.DataFrame, count: int) -> pd.DataFrame:
    """Returns a seeded sample of at most `count` studies, in their own order."""
    return studies.iloc[np.sort(np.random.default_rng(0).permutation(len(studies))[:count])]
