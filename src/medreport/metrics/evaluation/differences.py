"""Tests the differences between two runs, over the whole split and in each of its groups."""

from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

import numpy as np

from medreport.metrics.base import Measure, Metric
from medreport.metrics.evaluation.score_rows import Run
from medreport.metrics.evaluation.scorer import SplitScorer


class PairScorer(SplitScorer):
    """A scorer that also compares two of its runs, on the same resamples."""

    def differences(self, a: Run, b: Run, prefetched: Iterable[Metric]) -> Iterator[dict[str, Any]]:
        """Yields a `Difference` for each headline score, with its name under `metric` and its `subset`.

        The subsets are "all" and the `by` groups. A group also has `p_between`, which tests whether the
        difference is the same in all the groups of its column.
        """
        for _, measure in self._measures(chain(self._direct_metrics(), self._wait_for(prefetched))):
            statistics = self._statistics(measure, list(self._prepared))
            if a in statistics and b in statistics:
                first, second = statistics[a], statistics[b]
                differences = self.subsets.resampler().difference(measure.with_companions, first, second)
                for (name, cls), difference in differences.items():
                    if not cls and np.isfinite(difference.p):
                        yield {"metric": name, "subset": "all", **difference._asdict()}
                    elif not cls:
                        self._leave_out([name], "it is undefined for one of the two files")
                yield from self._group_differences(measure, first, second)
            elif statistics and measure.columns:
                self._leave_out(measure.names, "only one of the two files has it")

    def _group_differences(
        self, measure: Measure, first: np.ndarray, second: np.ndarray
    ) -> Iterator[dict[str, Any]]:
        """Yields the rows of `differences` for the `by` groups, given two runs' statistics."""
        tests = {(column, name): p for column, name, p in self.subsets.groups.tests(measure, first, second)}
        for column, groups in self.subsets.groups.by_column.items():
            for subset, rows in groups.items():
                differences = self.subsets.resampler(subset).difference(
                    measure.subset_scores, first[rows], second[rows]
                )
                for (name, cls), difference in differences.items():
                    if (
                        name in (*measure.names, *measure.companions)
                        and not cls
                        and np.isfinite(difference.p)
                    ):
                        p_between = tests.get((column, name), np.nan)
                        yield {
                            "metric": name,
                            "subset": subset,
                            **difference._asdict(),
                            "p_between": p_between,
                        }
