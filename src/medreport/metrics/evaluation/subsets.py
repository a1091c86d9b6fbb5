"""Divides a split into the subsets that are scored, and resamples the patients of each."""

from collections.abc import Sequence
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd

from medreport.metrics.base import Measure
from medreport.metrics.evaluation.config import ScoringConfig
from medreport.metrics.evaluation.subgroups import Subgroups
from medreport.metrics.labelling.base import majority_vote, readable_mask, why_unpunctuated
from medreport.metrics.labels import Labels
from medreport.stats.bootstrap import ResampledScores, Resampler
from medreport.stats.significance import effective_patients


class Subsets:
    """The normal studies of a split, the abnormal ones, and the `by` groups. "all" names the whole split.

    If `studies` does not say which are normal, `labels` reads that from the references.
    """

    def __init__(self, studies: pd.DataFrame, scoring: ScoringConfig, labels: Labels | None) -> None:
        self._studies = studies
        self._scoring = scoring
        self._labels = labels
        self._resamplers: dict[str, Resampler] = {}
        self.groups = Subgroups(studies, scoring.by, self.resampler(), self._patients())

    @cached_property
    def indices(self) -> dict[str, np.ndarray]:
        """Returns the indices of each subset's studies, without "all" and without empty subsets."""
        normal = pd.array(self._studies.get("normal", [None] * len(self._studies)), dtype="boolean")
        if normal.isna().all() and self._labels and self._labels.labeller.normal_class:
            normal = _label_normal_studies(self._labels, list(map(list, self._studies["reference"])))
        subsets = {}
        for name, mask in (("normal", normal), ("abnormal", ~normal)):
            indices = np.flatnonzero(mask.to_numpy(dtype=bool, na_value=False))
            if len(indices):
                subsets[name] = indices
        return subsets | self.groups.indices

    def resampler(self, subset: str = "all") -> Resampler:
        """Returns the one resampler of a subset's patients, which keeps all runs paired."""
        if subset not in self._resamplers:
            scoring = self._scoring
            self._resamplers[subset] = Resampler(scoring.resamples, scoring.seed, self._patients(subset))
        return self._resamplers[subset]

    def bootstrap(self, measure: Measure, statistics: np.ndarray) -> dict[str, ResampledScores]:
        """Returns the resampled scores of the split, under "all", and the headline ones of each subset."""
        scores = {"all": self.resampler().bootstrap(measure.formula, statistics)}
        if measure.names:
            for subset, indices in self.indices.items():
                scores[subset] = self.resampler(subset).bootstrap(measure.subset_scores, statistics[indices])
        return scores

    def patient_counts(self) -> dict[str, int]:
        """Returns the `effective_patients` of the split, under "all", and of each subset."""
        return {subset: effective_patients(self._patients(subset)) for subset in ("all", *self.indices)}

    def _patients(self, subset: str = "all") -> np.ndarray:
        """Returns each study's patient, numbered from 0. Without that column, each study is a patient."""
        patients = self._studies.get("patient", self._studies["id"]).to_numpy()
        return pd.factorize(patients if subset == "all" else patients[self.indices[subset]])[0]


def _label_normal_studies(labels: Labels, references: Sequence[Sequence[str]]) -> Any:
    """Returns whether each study is normal. That is unknown where its references would be mislabelled."""
    labeller = labels.labeller
    normal_column = labels.classes.index(labeller.normal_class)
    normal = pd.array(majority_vote(labels, references)[:, normal_column], "boolean")
    is_readable = majority_vote(lambda texts: readable_mask(labeller, texts)[:, None], references)[:, 0]
    normal[~is_readable] = pd.NA
    if why_unpunctuated(labeller, list(chain(*references)), "references"):
        normal[:] = pd.NA
    return normal
