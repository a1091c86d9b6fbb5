"""Makes gaps.csv, which holds what pairs of experiments differ by, with the standard errors for any test."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, fields
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from medreport.data.tables import read_table
from medreport.errors import MedreportError
from medreport.files import write_text
from medreport.stats.significance import Draws, Gap

EXPERIMENT_SEPARATOR = " & "  # It joins the names of experiments that stand for their mean.
_PAIR_COLUMNS = ("a", "b", "metric", "subset", "class")
_NUMBER_TYPES = {field.name: field.type for field in fields(Gap)} | {"b_score": float}
COLUMNS = [*_PAIR_COLUMNS, "split", "protocol", *_NUMBER_TYPES, "signature"]


class Pair(NamedTuple):
    """Two sides to compare in one score, on every split and under every protocol."""

    a: str
    b: tuple[str, ...]  # Several experiments stand for their mean.
    metric: str
    subset: str = "all"
    class_name: str = ""

    @property
    def cells(self) -> dict[str, str]:
        """Returns the cells that name this pair in gaps.csv."""
        values = (self.a, EXPERIMENT_SEPARATOR.join(self.b), self.metric, self.subset, self.class_name)
        return dict(zip(_PAIR_COLUMNS, values, strict=True))


class Comparison(NamedTuple):
    """A comparison asks whether `a` differs from `b` in one score. It names one row of gaps.csv."""

    a: str
    b: str  # Several experiments stand for their mean, and are joined by `EXPERIMENT_SEPARATOR`.
    metric: str
    subset: str
    class_name: str
    split: str
    protocol: str

    @classmethod
    def from_row(cls, row: Mapping[Any, Any]) -> "Comparison":
        """Returns the comparison that a row of gaps.csv or claims.csv is about."""
        return cls(*(row[name] for name in (*_PAIR_COLUMNS, "split", "protocol")))

    @property
    def experiments(self) -> list[str]:
        """Returns the experiments of both sides."""
        return [self.a, *self.b.split(EXPERIMENT_SEPARATOR)]


class ScoredSplit(NamedTuple):
    """What `compare_pairs` needs to know of one split."""

    signatures: Mapping[str, str]  # Each protocol has one.
    patients: Mapping[str, int]  # Each subset has its `effective_patients`.
    # It returns an experiment's draws by seed, and then by (protocol, subset, class, metric).
    draws_of: Callable[[str], Mapping[int, Mapping[tuple[str, ...], np.ndarray]]]


def compare_pairs(
    splits: Mapping[str, ScoredSplit], protocols: Iterable[str], pairs: Iterable[Pair]
) -> pd.DataFrame:
    """Returns the rows of gaps.csv. A pair is left out where either side lacks the score."""
    pairs = list(dict.fromkeys(pairs))
    rows = []
    for protocol, (split, scored) in product(protocols, splits.items()):
        shared_cells = {"split": split, "protocol": protocol, "signature": scored.signatures[protocol]}
        for pair in pairs:
            score = (protocol, pair.subset, pair.class_name, pair.metric)
            draws: dict[str, dict[int, np.ndarray]] = {}
            for experiment in (pair.a, *pair.b):
                for seed, run_draws in scored.draws_of(experiment).items():
                    if score in run_draws:
                        draws.setdefault(experiment, {})[seed] = run_draws[score]
            if draws and (row := gap_row(pair, draws, scored.patients[pair.subset])):
                rows.append(row | shared_cells)
    return pd.DataFrame(rows, columns=COLUMNS)


def gap_row(pair: Pair, draws: Mapping[str, Draws], patients: int) -> dict[str, Any] | None:
    """Returns a pair's cells of gaps.csv from each experiment's draws, or None if it cannot be measured."""
    if not {pair.a, *pair.b} <= draws.keys():
        return None
    seeds = sorted(set.intersection(*(set(draws[name]) for name in pair.b)))
    b_draws = {seed: np.mean([draws[name][seed] for name in pair.b], axis=0) for seed in seeds}
    gap = Gap.between(draws[pair.a], b_draws, patients)
    if not gap:
        return None
    b_score = np.mean([seed_draws[0] for seed_draws in b_draws.values()])
    return pair.cells | asdict(gap) | {"b_score": b_score}


def gap_from_row(row: Mapping[Any, Any]) -> Gap:
    """Returns the gap that a row of gaps.csv holds."""
    return Gap(*(row[field.name] for field in fields(Gap)))


def write_gaps(gaps: pd.DataFrame, path: Path) -> None:
    """Writes gaps.csv."""
    write_text(path, gaps.to_csv(index=False, float_format="%.10g", lineterminator="\n"))


def read_gaps(path: Path) -> pd.DataFrame:
    """Returns the rows of gaps.csv, or none if the results were stored without that file."""
    if not path.exists():
        return pd.DataFrame(columns=COLUMNS)
    try:
        return read_table(path, expect=[[name] for name in COLUMNS])[COLUMNS].astype(_NUMBER_TYPES)
    except (KeyError, ValueError) as error:
        raise MedreportError(
            f"{path} is not as medreport wrote it ({error}). Score the runs again."
        ) from None
