"""Divides studies by the values of some columns, and tests whether a score differs between the groups."""

from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd

from medreport.errors import MedreportError
from medreport.metrics.base import Measure
from medreport.settings import unknown
from medreport.stats.bootstrap import ResampledScores, Resampler
from medreport.stats.significance import effective_patients, equality_p

MAX_GROUPS = 50  # A `by` column may have this many different values.
MIN_PATIENTS = 10  # A smaller group is scored, but takes no part in the test.
# A score's name with this suffix is the p of its test between groups. The row's `class` is the column.
P_BETWEEN = "_p_between"
CASE_MIX_NOTE = (
    "Groups can differ because their cases do: F1 rises with a finding's frequency, even for a constant "
    "report. finding_auc does not."
)


class Subgroups:
    """The groups of one split. `resampler` draws its patients, whom `patients` numbers for each study."""

    def __init__(
        self, studies: pd.DataFrame, columns: Sequence[str], resampler: Resampler, patients: np.ndarray
    ) -> None:
        self._resampler = resampler
        self._patients = patients
        self.by_column = {column: group_studies(studies, column) for column in columns}
        self.indices = {name: rows for groups in self.by_column.values() for name, rows in groups.items()}

    def tests(
        self, measure: Measure, statistics: np.ndarray, rival: np.ndarray | None = None
    ) -> Iterator[tuple[str, str, float]]:
        """Yields a column, a headline score, and the p of the claim that its groups all score the same.

        Given a `rival` run's statistics, the claim is that the gap between the runs is the same in them all.
        """
        for column, groups in self.by_column.items():
            tested = [rows for rows in groups.values() if len(set(self._patients[rows])) >= MIN_PATIENTS]
            if len(tested) < 2 or not self._resampler.resamples:
                continue
            patients = min(effective_patients(self._patients[rows]) for rows in tested)
            scores = [self._draws(measure, statistics, rows) for rows in tested]
            rival_scores = [] if rival is None else [self._draws(measure, rival, rows) for rows in tested]
            for name in measure.names:
                draws = np.array([group[name, ""] for group in scores])
                if rival_scores:
                    draws -= [group[name, ""] for group in rival_scores]
                if np.isfinite(p := equality_p(draws, patients)):
                    yield column, name, p

    def _draws(self, measure: Measure, statistics: np.ndarray, rows: np.ndarray) -> ResampledScores:
        """Returns a group's scores in each resample of the whole split, since a patient may be in several."""
        return self._resampler.bootstrap(
            lambda everyone, weights: measure.subset_scores(everyone[rows], weights[:, rows]), statistics
        )


def group_studies(studies: pd.DataFrame, column: str) -> dict[str, np.ndarray]:
    """Returns the indices of the studies that have each value of a column, under `column=value`."""
    if column not in studies:
        raise unknown("column to score by:", column, studies.columns.drop("reference", errors="ignore"))
    cells = studies[column].astype(object).where(studies[column].notna(), "")
    values = np.array([str(cell).strip() or "(blank)" for cell in cells])
    distinct = np.unique(values)
    if len(distinct) > MAX_GROUPS:
        raise MedreportError(
            f"Column {column!r} has {len(distinct)} different values, and scores are given for "
            f"{MAX_GROUPS} at most. Add a column that groups them."
        )
    return {f"{column}={value}": np.flatnonzero(values == value) for value in distinct}
