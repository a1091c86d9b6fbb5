"""A labeller as metrics and methods take it."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from medreport.metrics.clinical import positives
from medreport.metrics.labellers import Labeller, get_labeller

_REMEMBERED = 200_000  # reports; training may write millions


class Labels:
    """Reports -> (reports, classes) truth values. A report that comes again is not read again."""

    def __init__(self, labeller: Labeller, uncertain: Literal["negative", "positive"] = "negative") -> None:
        self.labeller, self.classes, self._uncertain = labeller, labeller.classes, uncertain
        self._known: dict[str, np.ndarray] = {}

    def __call__(self, reports: Sequence[str]) -> np.ndarray:
        return positives(self._read(reports), self._uncertain)

    def hedged(self, reports: Sequence[str]) -> np.ndarray:
        """What is only suspected counts as present too."""
        return positives(self._read(reports), "positive")

    def _read(self, reports: Sequence[str]) -> np.ndarray:
        reports = [reports] if isinstance(reports, str) else reports
        if len(self._known) > _REMEMBERED:
            self._known.clear()
        if new := [report for report in dict.fromkeys(reports) if report not in self._known]:
            self._known.update(zip(new, np.asarray(self.labeller(new), dtype=np.float16), strict=True))
        return np.array([self._known[report] for report in reports]).reshape(-1, len(self.classes))


def get_labels(name: str, device: Any = "auto") -> Labels | None:
    """For training. Uncertain findings count as absent, as in both papers, whatever `scoring` says."""
    return Labels(labeller) if (labeller := get_labeller(name, device)) else None
