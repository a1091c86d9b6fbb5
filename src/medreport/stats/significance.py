"""Tests the gap between two experiments against both sources of chance: the seeds and the patients.

Each source gets its own Student's t, and the two widths add in squares (Banerjee's rule). With three seeds,
the usual pooled degrees of freedom would call too many gaps real.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import fdtrc, nctdtrinc, stdtrit

ALPHA = 0.05
POWER = 0.8

# Each seed has its observed score, and then its score on each resample of the patients. All runs share those.
Draws = Mapping[int, np.ndarray]

_MIN_P = 1e-12
_TIE_TOLERANCE = 1e-12


@dataclass(frozen=True)
class Gap:
    """The difference between two experiments' scores, with its standard errors from seeds and patients."""

    gap: float  # It is a − b.
    seeds: int
    patients: int  # It is counted by `effective_patients`.
    se_seeds: float  # It is 0 with one seed, which says nothing of the luck of training.
    se_patients: float

    @classmethod
    def between(cls, a: Draws, b: Draws, patients: int) -> "Gap | None":
        """Returns the gap a − b, or None if it is undefined.

        Runs are paired by seed. Where fewer than two seeds are shared, the side with fewer runs is taken to
        vary as the other does.
        """
        shared_seeds = sorted(a.keys() & b.keys())
        # `runs` is (seeds, draws). Its variance over the seeds, times `variance_factor`, is that of the gap.
        if len(shared_seeds) > 1:
            runs = np.array([a[seed] - b[seed] for seed in shared_seeds])
            gaps = runs.mean(0)
            variance_factor = 1 / len(runs)
        else:
            a_runs, b_runs = np.array(list(a.values())), np.array(list(b.values()))
            runs = max(a_runs, b_runs, key=len)
            gaps = a_runs.mean(0) - b_runs.mean(0)
            variance_factor = 1 / len(a_runs) + 1 / len(b_runs)
        resampled = gaps[1:][np.isfinite(gaps[1:])]
        if not np.isfinite(gaps[0]) or len(resampled) < 2 or patients < 2:
            return None
        seed_variance = runs[:, 0].var(ddof=1) * variance_factor if len(runs) > 1 else 0.0
        patient_variance = resampled.var() * patients / (patients - 1)
        return cls(
            gap=float(gaps[0]),
            seeds=len(runs),
            patients=patients,
            se_seeds=math.sqrt(seed_variance),
            se_patients=math.sqrt(patient_variance),
        )

    def half_width(self, alpha: float = ALPHA) -> float:
        """Returns half the width of an interval that misses the true gap with at most the chance `alpha`."""
        return math.hypot(*(se * stdtrit(df, alpha / 2) for df, se in self._error_sources))

    @property
    def interval(self) -> tuple[float, float]:
        """The bounds of the gap's 95% interval."""
        return self.gap - self.half_width(), self.gap + self.half_width()

    def p(self, null: float = 0.0) -> float:
        """Returns the two-sided p, which is the level at which the interval just reaches `null`."""
        distance = abs(self.gap - null)
        if distance < _TIE_TOLERANCE:
            return 1.0
        if distance >= self.half_width(_MIN_P):
            return _MIN_P
        from scipy.optimize import brentq  # This takes half a second, which most stages need not spend.

        return math.exp(
            brentq(lambda log_p: self.half_width(math.exp(log_p)) - distance, math.log(_MIN_P), 0)
        )

    def detectable(self, tests: int = 1) -> float:
        """Returns the least true gap that is found with the chance `POWER`.

        The level is the strictest that Holm's correction applies among so many `tests`.
        """
        shifts = []
        for df, se in self._error_sources:
            critical_t = -stdtrit(df, ALPHA / tests / 2)
            shifts.append(se * nctdtrinc(df, 1 - POWER, critical_t))
        return math.hypot(*shifts)

    @property
    def _error_sources(self) -> list[tuple[int, float]]:
        """The degrees of freedom and the standard error of each source of chance that has any freedom."""
        sources = (self.seeds - 1, self.se_seeds), (self.patients - 1, self.se_patients)
        return [(df, se) for df, se in sources if df]


def effective_patients(patients: np.ndarray) -> int:
    """Returns the effective number of patients, given each study's patient as a number from 0.

    Where a few patients have most of the studies, a variance rests on those few.
    """
    squares = np.bincount(patients).astype(float) ** 2
    return max(round(squares.sum() ** 2 / (squares**2).sum()), min(2, len(squares)))


def equality_p(draws: np.ndarray, patients: int) -> float:
    """Returns the p of the claim that several groups have the same score, or NaN if it cannot be tested.

    `draws` is (groups, 1 + resamples), with the observed scores first. This is Wald's test, with the
    resamples' covariance. An F distribution allows for the smallest group having few `patients`.
    """
    draws = draws[np.isfinite(draws[:, 0])]
    gaps = draws[1:] - draws[:1]
    resampled = gaps[:, 1:][:, np.isfinite(gaps[:, 1:]).all(0)]
    if not len(gaps) or resampled.shape[1] <= 2 * len(gaps):
        return math.nan
    covariance = np.atleast_2d(np.cov(resampled)) * patients / (patients - 1)
    wald = gaps[:, 0] @ np.linalg.solve(covariance + _TIE_TOLERANCE * np.eye(len(gaps)), gaps[:, 0])
    return max(float(fdtrc(len(gaps), patients - 1, wald / len(gaps))), _MIN_P)


def holm(p: Sequence[float]) -> list[float]:
    """Returns p-values with Holm's correction, which bounds the chance of any false finding among them."""
    adjusted = np.empty(len(p))
    adjusted[np.argsort(p)] = np.maximum.accumulate(np.sort(p) * np.arange(len(p), 0, -1))
    return adjusted.clip(max=1).tolist()
