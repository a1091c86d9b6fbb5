"""Trains a method's classifier on outside studies too, which have labels and no reports."""

import logging
import math
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F

from medreport.data.context import source_columns
from medreport.data.devices import send
from medreport.data.ranks import batch_mean
from medreport.data.studies import EXTRA_SPLIT, is_studies_table, read_studies
from medreport.data.study_labels import has_labels_alone, study_labels
from medreport.data.views import Views
from medreport.errors import MedreportError
from medreport.methods.base import Epoch, Findings, Losses, Method, OutsideData, TrainingData
from medreport.training.config import TrainingConfig
from medreport.training.data_origin import image_identities, patient_keys
from medreport.training.loaders import make_model_loader

OUTSIDE_WEIGHT = 0.3  # The outside studies count this much, where the data set's count 1.

log = logging.getLogger(__name__)


def read_outside_studies(path: Path, own_studies: pd.DataFrame) -> pd.DataFrame:
    """Returns the outside studies that may be trained on. `own_studies` are all the data set's.

    An outside study is left out if it shares an image or a patient's id with the data set, since any of the
    data set's studies may be scored. So is one that its own table holds out for validation or test.
    """
    if not is_studies_table(path):
        problem = "is no studies table" if path.exists() else "does not exist"
        raise MedreportError(f"train.outside_data: {path} {problem}. `medreport ingest` writes one.")
    studies = read_studies(path)
    if not has_labels_alone(studies):
        raise MedreportError(f"train.outside_data takes studies with labels alone, and {path} has reports.")
    studies = studies[studies["split"].isin(["train", EXTRA_SPLIT])]
    own_images = set(chain.from_iterable(image_identities(own_studies)))
    own_patients = set(chain.from_iterable(patient_keys(own_studies)))
    is_shared = ~image_identities(studies).map(own_images.isdisjoint).astype(bool)
    is_shared |= ~patient_keys(studies).map(own_patients.isdisjoint).astype(bool)
    is_shared = studies["patient"].isin(studies.loc[is_shared, "patient"])
    if is_shared.any():
        log.warning(
            "Outside studies that are left out, since they share an image or a patient's id with the data "
            "set: %d. If equal ids name different people, give the outside table's patient ids a prefix.",
            is_shared.sum(),
        )
    if is_shared.all():
        raise MedreportError(f"train.outside_data: {path} has no study left to train on.")
    return studies[~is_shared]


def make_outside_data(
    model: Method, config: TrainingConfig, studies: pd.DataFrame, cache: Path, findings: Findings | None
) -> OutsideData:
    """Returns a loader of the outside studies, with their labels in the classes of the labeller."""
    classes = getattr(findings, "classes", None)
    if not classes:
        raise MedreportError("train.outside_data needs a labeller, to whose classes its labels are matched.")
    labels = study_labels(studies, classes)
    log.info("Outside data: %s studies. %s", f"{len(studies):,}", " ".join(labels.notes))
    context = source_columns(model.reads_context(model.settings))
    table = studies.assign(
        reports=[[""]] * len(studies), **{name: "" for name in context if name not in studies}
    )
    views: Views = "fused" if config.views == "fused" else "first"  # Each study is then one sample.
    batch_size = math.ceil(OUTSIDE_WEIGHT * config.batch_size)
    return OutsideData(
        loader=make_model_loader(model, table, views, cache, batch_size, training=True),
        classes=list(classes),
        truth=abs(labels.values),
        groups=pd.factorize(studies.get("view", pd.Series("", studies.index)).str.upper())[0],
        weight=OUTSIDE_WEIGHT,
    )


def with_outside_losses(steps: Iterator[Losses], model: Method, epoch: Epoch) -> Iterator[Losses]:
    """Adds to each step the classifier's loss on a random batch of the outside studies, if there are any."""
    outside = epoch.course.outside
    if outside is None or not model.needs_images(epoch):
        yield from steps
        return
    shifts = _prevalence_shifts(outside, epoch.course)
    for losses in steps:
        batch = outside.loader.random_batch(epoch.rng)
        logits = model.finding_logits(batch, outside.classes)
        columns = [index for index in np.flatnonzero(outside.is_labelled) if outside.classes[index] in logits]
        if not columns:
            raise MedreportError("The outside data labels none of the classes that this model predicts.")
        shift, truth = (
            send(values[:, columns].astype(np.float32), outside.loader.device)
            for values in (shifts[outside.groups[batch.rows]], outside.truth[batch.rows])
        )
        shifted = torch.stack([logits[outside.classes[index]] for index in columns], dim=1).float() + shift
        loss = batch_mean(F.binary_cross_entropy_with_logits(shifted, truth, reduction="none"))
        yield losses | {"outside_labels": outside.weight * loss}


def _prevalence_shifts(outside: OutsideData, course: TrainingData) -> np.ndarray:
    """Returns (groups, classes): by how much a class's log-odds in each outside group exceed the data set's.

    With this added to its logits, a classifier gains nothing by recognising the source or the view.
    """

    def log_odds(truth: np.ndarray) -> np.ndarray:
        return np.log((truth.sum(0) + 0.5) / ((1 - truth).sum(0) + 0.5))

    own = log_odds(course.truth(course.training.samples).astype(float))
    return np.array(
        [log_odds(outside.truth[outside.groups == group]) - own for group in np.unique(outside.groups)]
    )
