"""Counts wins, ties and losses of run A over run B (Token-Mixer's Table X, JIMA's Table 6)."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path
from typing import get_args

import numpy as np
from scipy.stats import binomtest

from medreport.reporting.review.key import Criterion, Rater, ReviewKey, read_key, read_raters

log = logging.getLogger(__name__)

_WIN_TIE_LOSS = (1, 0, -1)


@dataclass(frozen=True)
class Outcome:
    criterion: str
    subset: str
    win: int  # these three count ratings
    tie: int
    loss: int
    studies_won: int  # these three count each study once, by the balance of its raters
    studies_tied: int
    studies_lost: int
    p: float


@dataclass(frozen=True)
class Agreement:
    criterion: str
    raters: tuple[str, str]
    studies: int
    agreed: float
    kappa: float | None  # undefined where both gave one and the same answer throughout


@dataclass(frozen=True)
class Tally:
    review: str
    a: str
    b: str
    synthetic: bool
    cases: int
    raters: list[str]
    outcomes: list[Outcome]
    agreement: list[Agreement]


def tally_review(key_file: Path, rater_files: Sequence[Path]) -> Tally:
    key = read_key(key_file)
    raters = read_raters(rater_files, key)
    for path, rater in zip(rater_files, raters, strict=True):
        done = sum(bool(rating.correctness and rating.coverage) for rating in rater.ratings)
        if done < len(key.cases):
            log.warning(
                "%s finishes %d of the %d cases. What it rates is counted.", path, done, len(key.cases)
            )
    raters.sort(key=lambda rater: rater.rater)
    names = [rater.rater for rater in raters]
    subsets = {
        "all": [True] * len(key.cases),
        "normal": [case.normal is True for case in key.cases],
        "abnormal": [case.normal is False for case in key.cases],
    }
    outcomes, agreement = [], []
    for criterion in get_args(Criterion):
        votes = np.array([_votes(rater, key, criterion) for rater in raters])  # (raters, cases)
        rated = np.isfinite(votes).any(axis=0)
        for subset, members in subsets.items():
            if (chosen := rated & members).any():
                outcomes.append(_outcome(criterion, subset, votes[:, chosen]))
        for i, j in combinations(range(len(raters)), 2):
            if (both := np.isfinite(votes[i] + votes[j])).any():
                agreement.append(_agreement(criterion, (names[i], names[j]), votes[i, both], votes[j, both]))
    return Tally(key.review, key.a, key.b, key.synthetic, len(key.cases), names, outcomes, agreement)


def _votes(rater: Rater, key: ReviewKey, criterion: str) -> np.ndarray:
    """For each case 1 if A is better, 0 if neither, -1 if B, and NaN if it was not rated."""
    votes = np.full(len(key.cases), np.nan)
    for rating in rater.ratings:
        if choice := getattr(rating, criterion):
            a_is = key.cases[rating.case - 1].a_is
            votes[rating.case - 1] = 0 if choice == "same" else 1 if choice == a_is else -1
    return votes


def _counts(votes: np.ndarray) -> list[int]:
    return [int((votes == value).sum()) for value in _WIN_TIE_LOSS]


def _outcome(criterion: str, subset: str, votes: np.ndarray) -> Outcome:
    """Raters of one study judge the same two reports, so the sign test gives a study one vote."""
    win, tie, loss = _counts(votes)
    won, tied, lost = _counts(np.sign(np.nansum(votes, axis=0)))
    p = float(binomtest(won, won + lost).pvalue) if won + lost else 1.0
    return Outcome(criterion, subset, win, tie, loss, won, tied, lost, p)


def _agreement(criterion: str, names: tuple[str, str], first: np.ndarray, second: np.ndarray) -> Agreement:
    """Cohen's kappa."""
    agreed = float(np.mean(first == second))
    chance = float(np.dot(_counts(first), _counts(second))) / len(first) ** 2
    return Agreement(
        criterion, names, len(first), agreed, (agreed - chance) / (1 - chance) if chance < 1 else None
    )
