"""The scores that a scorer yields, each of which becomes a row of results.csv."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from medreport.metrics.clinical import CLASS_COUNT
from medreport.stats.bootstrap import ResampledScores, percentile_interval

_COUNTS = ("clinical_support", "finding_cases", "pointing_boxes", CLASS_COUNT)  # These get no interval.

Run = tuple[str, int]  # A run is an experiment and a seed.


class Score(NamedTuple):
    """One number of results.csv, with its 95% interval."""

    subset: str
    class_name: str
    metric: str
    value: float
    low: float = np.nan
    high: float = np.nan


class RunScore(NamedTuple):
    """A score, with the run and the protocol that it belongs to."""

    run: Run
    protocol: str
    score: Score


def with_intervals(scores: ResampledScores, subset: str = "all") -> Iterator[Score]:
    """Yields each score's value, which is its first draw, with the interval of its other draws."""
    for (metric, class_name), draws in scores.items():
        bounds = () if metric in _COUNTS else percentile_interval(draws)
        yield Score(subset, class_name, metric, float(draws[0]), *bounds)
