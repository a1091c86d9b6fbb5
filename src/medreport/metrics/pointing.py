"""Scores a model's maps by the pointing game (Zhang et al., ECCV 2016): does a map peak inside its box?"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from medreport.metrics.base import Measure, Metric, References
from medreport.stats.bootstrap import ResampledScores

# For each study, this column of a predictions table lists its boxed findings. Each has its class under
# `finding`, and says whether the map's peak (`hit`) and the finding's usual place (`usual_hit`) lie in a box.
POINTING = "pointing"
USUAL_PLACE = "usual_place"  # This floor ignores the image.
POINTING_FLOOR = f"pointing_accuracy_{USUAL_PLACE}"  # This is the name of its score.


class PointingAccuracy(Metric):
    """The share of boxed findings whose map peaks inside a box, with its floor and its gain over that."""

    title = "Pointing accuracy"
    companions = (POINTING_FLOOR, "pointing_gain")
    columns = (POINTING,)
    source = "boxes, which only `medreport evaluate --boxes` reads"
    as_written = True
    scores_labels = True

    def measure(self, references: References, read: Callable[[str], str] = str) -> Measure:
        """Returns a measure whose statistics count each class's hits, the floor's hits, and its boxes."""

        def statistics(table: Any) -> np.ndarray:
            self._classes = sorted({item["finding"] for items in table[POINTING] for item in items})
            counts = np.zeros((len(table), 3, len(self._classes)))
            for study_counts, items in zip(counts, table[POINTING], strict=True):
                for item in items:
                    study_counts[:, self._classes.index(item["finding"])] += item["hit"], item["usual_hit"], 1
            return counts.reshape(len(table), -1)

        return replace(super().measure(references), statistics=statistics, columns=self.columns)

    def score(self, sums: np.ndarray, studies: np.ndarray) -> ResampledScores:
        """Returns the scores of all the boxed findings together, and of each class."""
        by_class = sums.reshape(len(sums), 3, -1).T  # (classes, 3, resamples)
        scores = {}
        for cls, (hits, usual_hits, boxes) in [
            ("", by_class.sum(0)),
            *zip(self._classes, by_class, strict=True),
        ]:
            scores["pointing_accuracy", cls] = hits / boxes
            scores[POINTING_FLOOR, cls] = usual_hits / boxes
            scores["pointing_gain", cls] = (hits - usual_hits) / boxes
            scores["pointing_boxes", cls] = boxes
        return scores
