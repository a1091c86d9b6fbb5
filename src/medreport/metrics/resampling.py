"""Intervals, shuffles and paired tests, all as weights on per-study statistics."""

from collections.abc import Callable, Sequence

import numpy as np

Key = tuple[str, str]  # a metric, and a class or ""
Scores = dict[Key, np.ndarray]
# From statistics (studies × anything) and weights (draws × studies) to one value per draw.
Formula = Callable[[np.ndarray, np.ndarray], Scores]

_BLOCK_CELLS = 1 << 22
_TIE = 1e-12


class Resampler:
    """Makes the same draws for every run, so that runs stay paired. Draw 0 is the data as it is."""

    def __init__(self, resamples: int, seed: int) -> None:
        self.resamples = resamples
        self._seed = seed
        self._counts: dict[int, np.ndarray] = {}
        self._swaps: dict[int, np.ndarray] = {}

    def shuffles(self, size: int, count: int) -> list[np.ndarray]:
        """Orders in which no study keeps its own prediction. A lone study has none."""
        rng, orders = np.random.default_rng([self._seed, 0]), []
        for _ in range(count if size > 1 else 0):
            ring = rng.permutation(size)
            orders.append(np.roll(ring, 1)[np.argsort(ring)])
        return orders

    def bootstrap(self, formula: Formula, statistics: np.ndarray) -> Scores:
        """The scores of the studies, then of each resample of them with replacement."""
        size = len(statistics)
        if size not in self._counts:
            rng = np.random.default_rng([self._seed, 1])
            counts = np.ones((1 + (self.resamples if size > 1 else 0), size), dtype=np.uint8)
            for row in counts[1:]:
                row[:] = np.bincount(rng.integers(size, size=size), minlength=size)
            self._counts[size] = counts
        return _apply(formula, statistics, self._counts[size])

    def swapped_differences(self, formula: Formula, first: np.ndarray, second: np.ndarray) -> Scores:
        """`first` minus `second`, then the same with each study's two sides swapped at random.

        This is the paired randomisation test. Unlike a bootstrap test it stays valid for a few studies.
        """
        size = len(first)
        if size not in self._swaps:
            swapped = np.random.default_rng([self._seed, 2]).integers(
                2, size=(1 + self.resamples, size), dtype=bool
            )
            swapped[0] = False
            self._swaps[size] = np.hstack([~swapped, swapped])
        ours = _apply(formula, np.concatenate([first, second]), self._swaps[size])
        theirs = _apply(formula, np.concatenate([second, first]), self._swaps[size])
        return {key: ours[key] - theirs[key] for key in ours}


def mean_scores(several: Sequence[Scores]) -> Scores:
    return {key: np.mean([scores[key] for scores in several], axis=0) for key in several[0]}


def interval(draws: np.ndarray) -> tuple[float, float]:
    """The central 95% of the resamples on which the score is defined."""
    resamples = np.sort(draws[1:][np.isfinite(draws[1:])])
    if not len(resamples):
        return np.nan, np.nan
    tail = len(resamples) // 40
    return float(resamples[tail]), float(resamples[-1 - tail])


def p_value(differences: np.ndarray, *, two_sided: bool) -> float:
    """The share of draws, the observed one included, at least as extreme as the observed one."""
    if not np.isfinite(differences[0]):
        return np.nan
    sizes = differences[np.isfinite(differences)]
    sizes = abs(sizes) if two_sided else sizes
    return float(np.mean(sizes >= sizes[0] - _TIE))


def _apply(formula: Formula, statistics: np.ndarray, weights: np.ndarray) -> Scores:
    """Weights are stored as bytes and widened a block at a time, which bounds memory on large files."""
    step = max(1, _BLOCK_CELLS // weights.shape[1])
    blocks = [formula(statistics, weights[i : i + step].astype(float)) for i in range(0, len(weights), step)]
    return {key: np.concatenate([block[key] for block in blocks]) for key in blocks[0]}
