"""Trains one run, from a table of studies and its settings to a model folder."""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import islice
from pathlib import Path

import numpy as np
import pandas as pd
import torch

from medreport.data import ranks
from medreport.data.chest_detector import TRAINED_ON_CHESTS, are_chest_radiographs
from medreport.data.loader import Loader
from medreport.data.studies import EXTRA_SPLIT
from medreport.data.vocabulary import Vocabulary
from medreport.errors import MedreportError
from medreport.files import digest
from medreport.methods.base import Findings, Method, Parts, TrainingData
from medreport.metrics.diversity import collapse_warning
from medreport.metrics.objective import Objective
from medreport.metrics.protocols import R2GenProtocol, RawProtocol, StrictProtocol, with_splitter
from medreport.nn.initialisation import init_xavier
from medreport.nn.ood import OodDetector, image_descriptors
from medreport.nn.speed import speed_up
from medreport.training.checkpoints import History, TrainingState
from medreport.training.config import HardwareConfig, RunConfig, TrainingConfig
from medreport.training.fine_tuning import load_for_fine_tuning
from medreport.training.hardware import select_device
from medreport.training.loaders import make_cached_loader, make_model_loader
from medreport.training.loop import Trainer
from medreport.training.model_folder import save_model
from medreport.training.outside_data import make_outside_data

CALIBRATION_BATCHES = 64  # A frozen trunk's features are centred on the mean of so many batches.
MAX_OOD_SAMPLES = 1000  # The out-of-distribution detector is fitted on at most so many of each split.

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RunEnvironment:
    """The folders and the hardware that a run uses."""

    cache: Path  # the folder of cached features and pixels
    checkpoints: Path
    inputs: str  # A digest of the data and the code. With the settings and the seed, it names checkpoints.
    hardware: HardwareConfig
    is_fold: bool = False  # A fold's model only predicts its fold, so it needs no check of new images.


def train(
    config: RunConfig,
    seed: int,
    studies: pd.DataFrame,
    vocabulary: Vocabulary,
    out: Path,
    environment: RunEnvironment,
    findings: Findings | None = None,
    on_epoch_end: Callable[[History], None] = lambda history: None,
    start: Path | None = None,
    outside: pd.DataFrame | None = None,
) -> TrainingState:
    """Trains on the `train` split, selects the best epoch on `val`, and saves the model folder `out`.

    `findings` is the data set's labeller. `on_epoch_end` gets the whole history after each epoch.
    `start` is a model folder to fine-tune, and must count in the digest `environment.inputs`. So must
    `outside`, the studies that `train.outside_data` names.
    """
    device = select_device(environment.hardware)
    torch.manual_seed(seed)
    model = initial_model(config, vocabulary, start).to(device)
    data = make_training_data(model, config.train, studies, environment, findings)
    if outside is not None:
        data.outside = make_outside_data(model, config.train, outside, environment.cache, findings)
    if not config.trunk.fine_tune and not start:
        batches = data.training.shuffled(np.random.default_rng(0), whole=True)
        model.vision.calibrate(batch.images for batch in islice(batches, CALIBRATION_BATCHES))
    model.prepare(data)

    state = TrainingState()
    if _has_trainable_head(model):
        trainer = Trainer(
            model,
            data,
            config.train,
            seed,
            on_epoch_end,
            fine_tuning=start is not None,
            checkpoint_seconds=environment.hardware.checkpoint_seconds,
        )
        state = trainer.fit(
            checkpoint_path(config, seed, environment), _pretraining_path(config, seed, environment)
        )
        references = [sample.references for sample in data.validation.samples]
        if warning := collapse_warning(state.best_reports, references):
            log.warning("The selected checkpoint (epoch %d): %s", state.best_epoch, warning)

    if ranks.rank() == 0:
        ood_detector = None
        if model.reads_images(config.model) and not environment.is_fold:
            paths = [image.path for sample in data.training.samples for image in sample.images]
            model.parts.assets[TRAINED_ON_CHESTS] = are_chest_radiographs(paths)
            ood_detector = _fit_ood_detector(model, data)
        save_model(model, config, out, ood_detector)
    return state


def initial_model(config: RunConfig, vocabulary: Vocabulary, start: Path | None) -> Method:
    """Returns the model that a run begins with: a new one, or one with the weights in the folder `start`."""
    if start is not None:
        return load_for_fine_tuning(config, vocabulary, start)
    model = config.method_class(config.model, Parts(vocabulary, config.trunk))
    if config.train.init == "xavier":
        for module in model.transformer_modules():
            init_xavier(module)
    return speed_up(model)


def make_training_data(
    model: Method,
    config: TrainingConfig,
    studies: pd.DataFrame,
    environment: RunEnvironment,
    findings: Findings | None = None,
) -> TrainingData:
    """Returns a run's training and validation loaders, with the function that scores validation reports."""
    for split in ("train", "val"):
        if not (studies["split"] == split).any():
            raise MedreportError(f"The {split} split is empty. Add studies or change how they are split.")

    def split_loader(splits: list[str], *, training: bool) -> Loader:
        rows = studies[studies["split"].isin(splits)]
        return make_model_loader(
            model, rows, config.views, environment.cache, config.batch_size, training=training
        )

    training = split_loader(["train", EXTRA_SPLIT] if config.extra_data else ["train"], training=True)
    if config.batches == "random":
        training.pool = 1
    validation = split_loader(["val"], training=False)
    references = [sample.references for sample in validation.samples]
    if config.select == "nll":
        # `score` is given only texts, such as a floor's candidates. The loop computes `nll` itself.
        config = replace(config, select="bleu4")

    @cache
    def objective() -> Objective:  # It is built on first use, since `select: reward` names no metric.
        protocol = _selection_protocol(config, model.parts.vocabulary, references)
        return Objective(config.select, training.device, findings, protocol)

    def score(reports: Sequence[str]) -> float:
        return objective().corpus_score(*objective().prepare(reports, references))

    return TrainingData(
        training=training,
        validation=validation,
        search=config.search,
        decode_batch=environment.hardware.decode_batch,
        score=score,
        findings=findings,
        direction=config.direction,
        splitter=model.parts.vocabulary.splitter,
        cached_features=lambda vision, loader: make_cached_loader(
            vision, loader.samples, environment.cache, loader.batch_size, augment=False
        ),
    )


def checkpoint_path(config: RunConfig, seed: int, environment: RunEnvironment) -> Path:
    """Returns the path of a run's checkpoint, which is named by a digest of all that decides its weights."""
    return environment.checkpoints / f"{digest([environment.inputs, config.to_dict(), seed])}.pt"


def _selection_protocol(
    config: TrainingConfig, vocabulary: Vocabulary, references: Sequence[Sequence[str]]
) -> RawProtocol:
    """Returns the protocol that scores validation reports. `r2gen` gives way where it would destroy them."""
    strict = with_splitter(StrictProtocol(), vocabulary.splitter)
    if config.select_protocol == "strict":
        return strict
    # The search never writes the unknown word, so closing the references' vocabulary would change no match.
    r2gen = with_splitter(R2GenProtocol(vocabulary.max_length, vocabulary=None), vocabulary.splitter)
    if reason := r2gen.why_unfit([text for texts in references for text in texts]):
        log.warning("The epoch is selected under the protocol strict, and not r2gen: %s.", reason)
        return strict
    return r2gen


def _pretraining_path(config: RunConfig, seed: int, environment: RunEnvironment) -> Path:
    """Returns the path of the checkpoint that all runs share whose pretraining would be the same."""
    shared = replace(
        config,
        model=config.method_class.pretraining_settings(config.model),
        train=replace(config.train, epochs=1, patience=1.0),
    )
    return environment.checkpoints / "pretraining" / checkpoint_path(shared, seed, environment).name


def _has_trainable_head(model: Method) -> bool:
    """Returns whether a model has any trainable parameter outside its image encoder. A floor has none."""
    return any(
        parameter.requires_grad
        for name, parameter in model.named_parameters()
        if not name.startswith("vision.")
    )


@torch.no_grad()
def _fit_ood_detector(model: Method, data: TrainingData) -> OodDetector:
    """Fits the detector of unfamiliar images to evenly spaced training and validation samples."""

    def embed(loader: Loader) -> torch.Tensor:
        stride = math.ceil(len(loader.samples) / MAX_OOD_SAMPLES)
        batches = replace(loader, samples=loader.samples[::stride]).in_order()
        return torch.cat([image_descriptors(model.vision.eval()(batch.images)) for batch in batches])

    return OodDetector.fit(embed(data.training), embed(data.validation))
