"""Finds the studies of a table that cannot test a model, because it was trained on them or their patients."""

from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import pandas as pd

from medreport.data.studies import EXTRA_SPLIT
from medreport.training.data_origin import Origin, image_identities, patient_keys


@dataclass(frozen=True)
class TrainingSet:
    """What is known of the images and the patients that a model was trained on."""

    origin: Origin | None  # It lists the images.
    patients: frozenset[str] = frozenset()  # as `patient_keys` gives them
    patients_checked: bool = False  # The studies table that the model was trained on was at hand.


class Overlap(NamedTuple):
    """The studies that overlap a training set. Each field holds one truth value for each study."""

    by_image: pd.Series
    by_patient: pd.Series  # true only where `by_image` is false

    @property
    def either(self) -> pd.Series:
        """Whether each study overlaps by an image or by its patient."""
        return self.by_image | self.by_patient


def find_overlap(studies: pd.DataFrame, scored: pd.Series, training: TrainingSet) -> Overlap:
    """Returns which of the `scored` studies have a training image, and which a training patient."""
    none = pd.Series(False, index=studies.index)
    if training.origin is None:
        return Overlap(none, none)
    seen = training.origin.trained_on(studies)
    in_training_split = studies["split"].isin(["train", EXTRA_SPLIT]) & ~scored
    if studies.attrs.get("published_split") and _trained_only_on(studies, seen, in_training_split):
        # A published split is scored whole, as in the tables. The table's notes count what its parts share.
        return Overlap(none, none)
    same_patient = studies["patient"].isin(studies.loc[seen, "patient"])
    same_patient |= patient_keys(studies).map(lambda keys: not training.patients.isdisjoint(keys))
    return Overlap(by_image=scored & seen, by_patient=scored & same_patient & ~seen)


def overlap_notes(overlap: Overlap, training: TrainingSet) -> list[str]:
    """Returns sentences that say which studies were left out, and what overlap could not be checked."""
    notes = []
    if overlap.either.any():
        notes.append(
            f"Studies left out because the model was trained on them: {overlap.either.sum():,} "
            f"({overlap.by_image.sum():,} with a training image, and {overlap.by_patient.sum():,} more "
            "with a training patient's id)."
        )
    if overlap.by_patient.any():
        notes.append("If equal ids name different people here, give this table's patient ids a prefix.")
    if not (training.origin and training.origin.lists_all_images):
        notes.append(
            "The model's folder does not list all its training images, so some of the scored studies may be "
            "among them."
        )
    elif not training.patients_checked:
        notes.append(
            "The model holds no patient ids and is not in its project, so a patient whose training image "
            "is not in this table cannot be recognised."
        )
    return notes


def _trained_only_on(studies: pd.DataFrame, seen: pd.Series, training: pd.Series) -> bool:
    """Returns whether the model was trained on the table's `training` studies, and on no others of it.

    `seen` marks the studies that have one of the model's training images.
    """
    images = set(chain.from_iterable(image_identities(studies[training])))
    shares_one = image_identities(studies[seen]).map(lambda digests: not images.isdisjoint(digests))
    return bool(seen.any() and shares_one.all())
