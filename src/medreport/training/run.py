"""The training step: from studies and a recipe to a model folder."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

import numpy as np
import pandas as pd
import torch

from medreport.data import ranks
from medreport.data.samples import select
from medreport.data.vocabulary import Vocabulary
from medreport.errors import MedreportError
from medreport.files import digest
from medreport.methods.base import Course, Method
from medreport.methods.registry import get_method
from medreport.metrics.diversity import collapse_warning
from medreport.metrics.selection import language_score
from medreport.training.checkpoints import History, Progress
from medreport.training.hardware import claim
from medreport.training.inputs import loader
from medreport.training.loop import Trainer
from medreport.training.model_folder import save_model
from medreport.training.settings import Hardware, Recipe, Training
from medreport.training.starting import starting_model

CALIBRATION_BATCHES = 64

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Clinic:
    """A labeller, as training needs it."""

    findings: Callable[[Sequence[str]], np.ndarray]  # (reports, classes) truth values
    score: Callable[[str, np.ndarray, np.ndarray], float]  # (metric, true findings, predicted findings)


@dataclass(frozen=True)
class Workplace:
    cache: Path  # of features
    checkpoints: Path
    inputs: str  # a fingerprint of the data and code; with the recipe and seed it names the checkpoints
    hardware: Hardware


def train(
    recipe: Recipe,
    seed: int,
    studies: pd.DataFrame,
    vocabulary: Vocabulary,
    out: Path,
    place: Workplace,
    clinic: Clinic | None = None,
    watch: Callable[[History], None] = lambda history: None,
    start: Path | None = None,
) -> Progress:
    """Trains on the `train` split, selects on `val`, and writes the model folder `out`.

    `start` is a model folder to fine-tune. It must count in `place.inputs`.
    """
    device = claim(place.hardware)
    torch.manual_seed(seed)
    model = starting_model(recipe, vocabulary, start).to(device)
    course = make_course(model, recipe.train, studies, place, clinic)
    if not recipe.trunk.fine_tune and not start:
        batches = islice(course.training.shuffled(np.random.default_rng(0), whole=True), CALIBRATION_BATCHES)
        model.vision.calibrate(batch.images for batch in batches)
    model.prepare(course)

    progress = Progress()
    if any(p.requires_grad for name, p in model.named_parameters() if not name.startswith("vision.")):
        trainer = Trainer(model, course, recipe.train, seed, watch, trained=start is not None)
        progress = trainer.fit(checkpoint_path(recipe, seed, place), _pretraining_path(recipe, seed, place))
        references = [sample.references for sample in course.validation.samples]
        if warning := collapse_warning(progress.best_reports, references):
            log.warning("The selected checkpoint (epoch %d): %s", progress.best_epoch, warning)
    if not ranks.rank():
        save_model(model, recipe, out)
    return progress


def make_course(
    model: Method, settings: Training, studies: pd.DataFrame, place: Workplace, clinic: Clinic | None
) -> Course:
    training, validation = (
        select(studies[studies["split"] == split], settings.views, training=split == "train")
        for split in ("train", "val")
    )
    if not training or not validation:
        split = "val" if training else "train"
        raise MedreportError(f"The {split} split is empty. Add studies or change how they are split.")

    def score(reports: Sequence[str]) -> float:
        if not settings.select.startswith("clinical"):
            return language_score(settings.select, [sample.references for sample in validation], reports)
        if clinic is None:
            raise MedreportError(f"train.select is {settings.select}, and the data set has no labeller.")
        return clinic.score(settings.select, course.truth(validation), clinic.findings(reports))

    course = Course(
        loader(model.vision, training, place.cache, settings.batch_size, augment=True),
        loader(model.vision, validation, place.cache, settings.batch_size, augment=False),
        settings.search,
        place.hardware.decode_batch,
        score,
        clinic.findings if clinic else None,
    )
    return course


def checkpoint_path(recipe: Recipe, seed: int, place: Workplace) -> Path:
    return place.checkpoints / f"{digest([place.inputs, recipe.to_dict(), seed])}.pt"


def _pretraining_path(recipe: Recipe, seed: int, place: Workplace) -> Path:
    shared = replace(
        recipe,
        model=get_method(recipe.method).pretraining_settings(recipe.model),
        train=replace(recipe.train, epochs=1, patience=1.0),
    )
    return place.checkpoints / "pretraining" / checkpoint_path(shared, seed, place).name
