"""Fits the parts of decoding that depend on a model, on validation: the length bonus and the calibration."""

import logging
import math
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import cache
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import pandas as pd
import torch

from medreport.data.loader import Loader
from medreport.data.views import Views
from medreport.decoding.calibration import draw_labels, draw_log_odds
from medreport.decoding.config import Calibration, Search
from medreport.methods.base import Method, Report, pooled_draws
from medreport.metrics.labellers import why_unrecognised
from medreport.metrics.labelling.base import majority_vote
from medreport.metrics.protocols import strict_words
from medreport.nn.platt import fit_platt_scaling
from medreport.progress import progress
from medreport.settings import Values
from medreport.training.config import HardwareConfig
from medreport.training.hardware import select_device
from medreport.training.loaders import make_model_loader
from medreport.training.model_folder import load_model, read_run_config, save_decode_settings, weights_stamp

MAX_STUDIES = 1000  # A larger validation split is thinned evenly.
MIN_CALIBRATION_STUDIES = 20
BONUS_RANGE = (-4.0, 4.0)
LENGTH_TOLERANCE = 0.02
MAX_FURTHER_CUT_OFF = 0.02  # A bonus may raise the share of reports that are cut off by this much.
MAX_BONUS_TRIALS = 8  # Each decodes the validation studies once.
# The draws are read by the labeller on the right, which needs no files and so goes wherever the model does.
_DRAW_LABELLERS = {"rules": "rules", "chexbert": "rules", "bladder": "bladder"}

log = logging.getLogger(__name__)


def fit_and_save_decode(
    folder: Path, decode: Values, studies: pd.DataFrame, labeller: str, cache: Path, hardware: HardwareConfig
) -> Values:
    """Stores `decode` with the model in `folder`, completed on the `val` studies, and returns it so."""
    config = read_run_config(folder, decode)
    search = config.train.search
    if config.method_class.can_draw() and (search.length_bonus == "auto" or search.strategy == "consensus"):
        model = load_model(folder, decode=decode)[0].to(select_device(hardware))
        loader = _validation_loader(model, studies, config.train.views, cache, hardware.decode_batch)
        if fitted := _fit(model, loader, search, labeller):
            decode = decode | {"fitted": fitted | {"weights": weights_stamp(folder)}}
    save_decode_settings(folder, decode)
    return decode


def _validation_loader(
    model: Method, studies: pd.DataFrame, views: Views, cache: Path, batch_size: int
) -> Loader:
    """Returns a loader of the validation studies to fit on, `MAX_STUDIES` at most."""
    validation = studies[studies["split"] == "val"]
    thinned = validation.iloc[:: math.ceil(len(validation) / MAX_STUDIES)]
    return make_model_loader(model, thinned, views, cache, batch_size, training=False)


@torch.no_grad()
def _fit(model: Method, validation: Loader, search: Search, labeller: str) -> Values:
    """Returns a number for `length_bonus: auto`, and a consensus's `calibration`, where they apply."""
    fitted: Values = {}
    if search.length_bonus == "auto":
        fitted["length_bonus"] = fit_length_bonus(model, validation, search)
        search = replace(search, **fitted)
    if search.strategy == "consensus" and (
        calibration := _fit_calibration(model, validation, search, labeller)
    ):
        fitted["calibration"] = asdict(calibration)
    return fitted


def fit_length_bonus(model: Method, validation: Loader, search: Search) -> float:
    """Returns the bonus with which the reports have as many words as the references.

    Of a reference, only as much counts as the model could write within its length limit. A bonus counts as
    too large if it runs more reports into that limit.
    """
    tokenizer = model.vocabulary
    wanted = sum(len(strict_words(tokenizer.decode(sample.tokens))) for sample in validation.samples)

    @cache
    def generate(bonus: float) -> list[Report]:
        trial = replace(search, length_bonus=bonus)
        title = f"Trying a length bonus of {bonus:g}"
        return validation.map(lambda batch: model.write(batch, trial), validation.batch_size, title)

    def length_ratio(bonus: float) -> float:
        cut_off, without_bonus = (fmean(report.cut_off for report in generate(each)) for each in (bonus, 0.0))
        if cut_off > without_bonus + MAX_FURTHER_CUT_OFF:
            return math.inf
        return sum(len(strict_words(report.text)) for report in generate(bonus)) / max(1, wanted)

    bonus = bisect_to_one(length_ratio)
    if abs(length_ratio(bonus) - 1) > 2 * LENGTH_TOLERANCE:
        log.warning(
            "No length bonus matches the references. With %g, the ratio is %.2f.", bonus, length_ratio(bonus)
        )
    return bonus


def bisect_to_one(ratio: Callable[[float], float]) -> float:
    """Returns the bonus, of those tried, whose ratio is nearest to 1. The ratio must rise with it."""
    low, high = BONUS_RANGE
    errors: dict[float, float] = {}
    for _ in range(MAX_BONUS_TRIALS):
        bonus = (low + high) / 2
        errors[bonus] = ratio(bonus) - 1
        if abs(errors[bonus]) <= LENGTH_TOLERANCE:
            break
        low, high = (low, bonus) if errors[bonus] > 0 else (bonus, high)
    return min(errors, key=lambda bonus: abs(errors[bonus]))


def _fit_calibration(model: Method, validation: Loader, search: Search, labeller: str) -> Calibration | None:
    """Returns the Platt scaling of the draws' shares. If there can be none, it logs why and returns None."""
    references = [sample.references for sample in validation.samples]
    reader: Any = _DRAW_LABELLERS.get(labeller.partition(":")[0])
    if reader is None:
        problem = "its labeller is not a built-in one"
    elif len(references) < MIN_CALIBRATION_STUDIES:
        problem = f"there are fewer than {MIN_CALIBRATION_STUDIES} validation studies"
    else:
        problem = why_unrecognised(draw_labels(reader).labeller, [texts[0] for texts in references])
    if problem:
        log.info("This consensus gives no probabilities of findings: %s.", problem)
        return None

    log_odds = []
    for batch in progress(validation.in_order(), "Calibrating", "batches", total=len(validation)):
        for draws in pooled_draws(model, batch, search):
            log_odds.append(draw_log_odds([draw.text for draw in draws], reader))
    labels = draw_labels(reader)
    truth = majority_vote(labels.hedged, references)
    weights = fit_platt_scaling(torch.from_numpy(np.stack(log_odds)), torch.from_numpy(truth).double())
    return Calibration(reader, dict(zip(labels.classes, map(tuple, weights.tolist()), strict=True)))
