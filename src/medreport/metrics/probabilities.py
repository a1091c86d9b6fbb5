"""Scores the probabilities that a model gives to findings, by their AUC and their calibration."""

from collections.abc import Callable
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np

from medreport.metrics.base import Measure, Metric, References
from medreport.metrics.labelling.base import majority_vote
from medreport.stats.bootstrap import ResampledScores

PROBABILITIES = "probabilities"  # This column of a predictions table holds each study's, by class.
BINS = (0, 0.03, 0.1, 0.25, 0.5, 0.75, np.inf)  # These are the edges of the reliability plot's bins.
_MIN_STUDIES_IN_BIN = 5


class FindingAuc(Metric):
    """The AUC of each finding's probability, and their mean without the normal class.

    A finding counts as present if the reference states or suspects it. Its calibration error is the gap
    between its mean probability and its frequency in each of `BINS`, averaged over the studies.
    """

    title = "Finding AUC"
    companions = ("finding_calibration_error",)
    columns = (PROBABILITIES,)
    source = "the column `probabilities`, which grounded or a calibrated consensus gives"
    as_written = True
    needs_labeller = True
    scores_labels = True

    def measure(self, references: References, read: Callable[[str], str] = str) -> Measure:
        """Returns a measure whose statistics are each class's probability, and then each class's truth."""

        def statistics(table: Any) -> np.ndarray:
            # A class that the model does not have becomes NaN.
            probabilities = [[row.get(cls) for cls in self.labels.classes] for row in table[PROBABILITIES]]
            return np.hstack(
                [np.array(probabilities, dtype=float), majority_vote(self.labels.hedged, references)]
            )

        return replace(super().measure(references), statistics=statistics, columns=self.columns)

    def formula(self, statistics: np.ndarray, weights: np.ndarray) -> ResampledScores:
        """Returns each class's scores and calibration bins, and the findings' mean AUC and error."""
        scores: ResampledScores = {}
        findings = []
        with np.errstate(divide="ignore", invalid="ignore"):
            for cls, probabilities, truth in zip(
                self.labels.classes, *np.split(statistics.T, 2), strict=True
            ):
                if not np.isfinite(probabilities).all():
                    continue
                scores["finding_auc", cls] = auc(probabilities, truth, weights)
                scores["finding_cases", cls] = weights @ truth
                scores["finding_probability", cls] = weights @ probabilities / weights.sum(1)
                scores["finding_calibration_error", cls] = _calibration_error(probabilities, truth, weights)
                for name, values in _calibration_bins(probabilities, truth, weights).items():
                    scores[name, cls] = values
                if cls != self.labels.labeller.normal_class:
                    findings.append(cls)
            for name in ("finding_auc", *self.companions):
                by_class = np.reshape([scores[name, cls] for cls in findings], (-1, len(weights)))
                scores[name, ""] = np.nansum(by_class, 0) / np.isfinite(by_class).sum(0)
        return scores


def auc(probabilities: np.ndarray, truth: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Returns, for each row of `weights`, how often a case ranks above a control. A tie counts as half."""
    order = np.argsort(probabilities)
    tie_starts = np.unique(probabilities[order], return_index=True)[1]
    # Both are (resamples, distinct probabilities), in rising order.
    cases = np.add.reduceat((weights * truth)[:, order], tie_starts, axis=1)
    controls = np.add.reduceat((weights * (1 - truth))[:, order], tie_starts, axis=1)
    controls_below = controls.cumsum(1) - controls / 2
    return (cases * controls_below).sum(1) / (cases.sum(1) * controls.sum(1))


def _calibration_error(probabilities: np.ndarray, truth: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Returns the expected calibration error (Naeini et al., AAAI 2015) for each row of `weights`."""
    in_bin = np.digitize(probabilities, BINS[1:])[:, None] == np.arange(len(BINS) - 1)
    return abs(weights @ (in_bin * (probabilities - truth)[:, None])).sum(1) / weights.sum(1)


def _calibration_bins(
    probabilities: np.ndarray, truth: np.ndarray, weights: np.ndarray
) -> dict[str, np.ndarray]:
    """Returns the mean probability and the finding's frequency in each bin that has enough studies."""
    scores = {}
    for number, (low, high) in enumerate(pairwise(BINS), 1):
        in_bin = (probabilities >= low) & (probabilities < high)
        if in_bin.sum() >= _MIN_STUDIES_IN_BIN:
            for name, values in (("probability", probabilities), ("frequency", truth)):
                scores[f"finding_{name}_bin{number}"] = weights @ (in_bin * values) / (weights @ in_bin)
    return scores
