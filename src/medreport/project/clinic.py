"""Puts a data set's labeller into the form that training takes."""

from collections.abc import Sequence

import numpy as np

from medreport.metrics.clinical import clinical_scores, positives
from medreport.metrics.labellers import get_labeller
from medreport.training.run import Clinic


def make_clinic(name: str) -> Clinic | None:
    """Uncertain findings count as absent, as in both papers, whatever `scoring.uncertain` says."""
    labeller = get_labeller(name)
    if labeller is None:
        return None

    def findings(reports: Sequence[str]) -> np.ndarray:
        distinct = {report: row for row, report in enumerate(dict.fromkeys(reports))}
        return positives(labeller(list(distinct)))[[distinct[report] for report in reports]]

    def score(metric: str, truth: np.ndarray, predicted: np.ndarray) -> float:
        return float(
            clinical_scores(truth, predicted, labeller.classes, np.ones((1, len(truth))))[metric, ""][0]
        )

    return Clinic(findings, score)
