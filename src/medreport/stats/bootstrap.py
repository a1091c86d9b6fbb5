"""Computes intervals, shuffles and paired tests, all by weighting each study's statistics."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

ScoreKey = tuple[str, str]  # It holds a score's name, and a class or "".
ResampledScores = dict[ScoreKey, np.ndarray]  # Each score has one value per draw.
# A formula maps (studies, any) statistics and (draws, studies) weights to the scores of each draw.
Formula = Callable[[np.ndarray, np.ndarray], ResampledScores]
# This is a formula with its statistics filled in, so that it takes only the weights.
_BoundFormula = Callable[[np.ndarray], ResampledScores]

_MAX_BLOCK_WEIGHTS = 1 << 22
_TIE_TOLERANCE = 1e-12


@dataclass(frozen=True)
class FormulaOfSums:
    """A formula that needs only each draw's sums of the statistics, and its number of studies."""

    score: Callable[[np.ndarray, np.ndarray], ResampledScores]

    def __call__(self, statistics: np.ndarray, weights: np.ndarray) -> ResampledScores:
        """Returns the scores of each draw."""
        return self.score(weights @ statistics, weights.sum(axis=1))


class Difference(NamedTuple):
    """Two scores, their difference a − b with its 95% interval, and the paired test's p."""

    a: float
    b: float
    difference: float
    low: float
    high: float
    p: float


class Resampler:
    """Makes the same random draws for every run, so that runs stay paired. Draw 0 is the observed data.

    `patients` numbers each study's patient from 0. One patient's studies are then drawn or swapped together.
    """

    def __init__(self, resamples: int, seed: int, patients: np.ndarray | None = None) -> None:
        self.resamples = resamples
        self._seed = seed
        self._patients = patients
        # Both hold (draws, studies) weights, by the number of clusters.
        self._bootstrap_weights: dict[int, np.ndarray] = {}
        self._swap_weights: dict[int, np.ndarray] = {}

    def shuffles(self, size: int, count: int) -> list[np.ndarray]:
        """Returns `count` orders of `size` studies, in which none keeps its place. A lone study has none."""
        if size < 2:
            return []
        rng = np.random.default_rng([self._seed, 0])
        orders = []
        for _ in range(count):
            cycle = rng.permutation(size)
            orders.append(np.roll(cycle, 1)[np.argsort(cycle)])  # Each takes the one before it in the cycle.
        return orders

    def bootstrap(self, formula: Formula, statistics: np.ndarray) -> ResampledScores:
        """Returns the scores of the studies, and then of each resample of them with replacement."""
        clusters, cluster_of_study = self._clusters(len(statistics))
        if clusters not in self._bootstrap_weights:
            rng = np.random.default_rng([self._seed, 1])
            resamples = self.resamples if clusters > 1 else 0
            counts = np.ones((1 + resamples, clusters), dtype=np.uint8)
            for row in counts[1:]:
                row[:] = np.bincount(rng.integers(clusters, size=clusters), minlength=clusters)
            self._bootstrap_weights[clusters] = counts[:, cluster_of_study]
        return _apply_in_blocks(partial(formula, statistics), self._bootstrap_weights[clusters])

    def swapped_differences(self, formula: Formula, first: np.ndarray, second: np.ndarray) -> ResampledScores:
        """Returns `first`'s scores minus `second`'s, and then the same with sides swapped at random.

        This is the paired randomisation test. Unlike a bootstrap test it stays valid for a few studies.
        """
        clusters, cluster_of_study = self._clusters(len(first))
        if clusters not in self._swap_weights:
            rng = np.random.default_rng([self._seed, 2])
            is_swapped = rng.integers(2, size=(1 + self.resamples, clusters), dtype=bool)[:, cluster_of_study]
            is_swapped[0] = False
            self._swap_weights[clusters] = is_swapped
        if isinstance(formula, FormulaOfSums):
            difference = _swap_sums(formula, first, second)
        else:
            difference = _swap_studies(formula, first, second)
        return _apply_in_blocks(difference, self._swap_weights[clusters])

    def paired_test(
        self, formula: Formula, statistics: np.ndarray, others: Sequence[np.ndarray], direction: int = 0
    ) -> dict[ScoreKey, float]:
        """Returns each score's p for one run's `statistics` against the mean of the `others`.

        `direction` asks whether the run scores higher (1), lower (-1), or differently either way (0).
        """
        differences = mean_scores([self.swapped_differences(formula, statistics, other) for other in others])
        if direction == 0:
            return {key: p_value(draws, two_sided=True) for key, draws in differences.items()}
        return {key: p_value(draws * direction, two_sided=False) for key, draws in differences.items()}

    def difference(
        self, formula: Formula, first: np.ndarray, second: np.ndarray, direction: int = 0
    ) -> dict[ScoreKey, Difference]:
        """Returns, for each score of two runs, their difference with its interval and the paired test."""
        first_scores = self.bootstrap(formula, first)
        second_scores = self.bootstrap(formula, second)
        differences = {}
        for key, p in self.paired_test(formula, first, [second], direction).items():
            a, b = first_scores[key], second_scores[key]
            low, high = percentile_interval(a - b)
            differences[key] = Difference(a=a[0], b=b[0], difference=a[0] - b[0], low=low, high=high, p=p)
        return differences

    def _clusters(self, studies: int) -> tuple[int, np.ndarray | slice]:
        """Returns the number of units that are drawn, patients or else studies, and each study's unit."""
        if self._patients is None:
            return studies, slice(None)
        return self._patients.max() + 1, self._patients


def mean_formula(name: str) -> Formula:
    """Returns a formula whose one score, `name`, is the mean of the studies' statistics."""
    return lambda statistics, weights: {(name, ""): weights @ statistics / weights.sum(axis=1)}


def select_scores(formula: Formula, names: Collection[str]) -> Formula:
    """Returns a formula that gives only the named scores of this one."""

    def named(scores: ResampledScores) -> ResampledScores:
        return {(name, cls): values for (name, cls), values in scores.items() if name in names}

    if isinstance(formula, FormulaOfSums):
        return FormulaOfSums(lambda sums, studies: named(formula.score(sums, studies)))
    return lambda statistics, weights: named(formula(statistics, weights))


def mean_scores(runs: Sequence[ResampledScores]) -> ResampledScores:
    """Returns the mean of several runs' scores, draw by draw."""
    return {key: np.mean([scores[key] for scores in runs], axis=0) for key in runs[0]}


def percentile_interval(draws: np.ndarray) -> tuple[float, float]:
    """Returns the bounds of the central 95% of the resamples on which the score is defined."""
    resamples = np.sort(draws[1:][np.isfinite(draws[1:])])
    if not len(resamples):
        return np.nan, np.nan
    tail = len(resamples) // 40  # That is 2.5% at each end.
    return float(resamples[tail]), float(resamples[-1 - tail])


def p_value(differences: np.ndarray, *, two_sided: bool) -> float:
    """Returns the share of draws that are at least as extreme as the observed one, which counts too."""
    if not np.isfinite(differences[0]):
        return np.nan
    draws = differences[np.isfinite(differences)]
    if two_sided:
        draws = abs(draws)
    return float(np.mean(draws >= draws[0] - _TIE_TOLERANCE))


def _swap_studies(formula: Formula, first: np.ndarray, second: np.ndarray) -> _BoundFormula:
    """Returns a formula of the difference between two runs, whose weights say which studies are swapped."""
    ours, theirs = np.concatenate([first, second]), np.concatenate([second, first])

    def difference(is_swapped: np.ndarray) -> ResampledScores:
        weights = np.hstack([1 - is_swapped, is_swapped])  # They pick one side for each study.
        return _subtract(formula(ours, weights), formula(theirs, weights))

    return difference


def _swap_sums(formula: FormulaOfSums, first: np.ndarray, second: np.ndarray) -> _BoundFormula:
    """Does what `_swap_studies` does in a quarter of the work, since one side gains what the other loses."""
    gains = second - first
    first_total, second_total = first.sum(axis=0), second.sum(axis=0)
    rounding = _TIE_TOLERANCE * (abs(first).sum(axis=0) + abs(second).sum(axis=0))

    def score(sums: np.ndarray) -> ResampledScores:
        # A sum of nothing must be exactly 0, or a score would divide by a rounding error.
        return formula.score(np.where(abs(sums) <= rounding, 0, sums), np.full(len(sums), float(len(first))))

    def difference(is_swapped: np.ndarray) -> ResampledScores:
        gained = is_swapped @ gains
        return _subtract(score(first_total + gained), score(second_total - gained))

    return difference


def _subtract(first: ResampledScores, second: ResampledScores) -> ResampledScores:
    return {key: first[key] - second[key] for key in first}


def _apply_in_blocks(formula: _BoundFormula, weights: np.ndarray) -> ResampledScores:
    """Applies `formula` to a block of draws at a time, so that the weights are never all held as floats."""
    step = max(1, _MAX_BLOCK_WEIGHTS // weights.shape[1])
    blocks = [formula(weights[i : i + step].astype(float)) for i in range(0, len(weights), step)]
    return {key: np.concatenate([block[key] for block in blocks]) for key in blocks[0]}
