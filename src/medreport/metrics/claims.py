"""A claim that one experiment is better than another, and the verdict on it."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import pandas as pd

from medreport.errors import MedreportError
from medreport.metrics.comparisons import Pair, gap_of
from medreport.metrics.gaps import ALPHA, Gap, holm
from medreport.metrics.scoring import Protocol
from medreport.settings import NonNegative

COLUMNS = [
    "a", "b", "metric", "gap", "low", "high", "verdict", "p", "margin", "published", "detectable", "seeds",
    "table", "split", "protocol", "subset", "class", "note",
]  # fmt: skip
UNSCORED = "It was not scored for both."
Margin = NonNegative | str | None  # "1%" is of b's score


@dataclass(frozen=True)
class Claim:
    """That `a` is better than `b`, or than the mean of several. A list of metrics makes a claim of each."""

    a: str
    b: str | tuple[str, ...]
    metric: str | tuple[str, ...]
    published: float | None = None  # a − b, as a paper gives it
    margin: Margin | dict[str, Margin] = None  # the least gain that matters, or one for each metric
    table: str = ""  # the claims of one table and metric are corrected for each other
    subset: str = "all"
    of_class: str = ""
    split: Literal["val", "test", "cv"] | None = None  # null, like `protocol`: that of the tables
    protocol: Protocol | None = None

    def __post_init__(self) -> None:
        for margin in self.margin.values() if isinstance(self.margin, dict) else [self.margin]:
            if isinstance(margin, str) and not re.fullmatch(r"\d*\.?\d+ ?%", margin):
                raise MedreportError(f"margin must be a number, or a share such as 1%, not {margin!r}.")
        if not self.others or not self.metrics or self.a in self.others:
            raise MedreportError("a claim needs a metric, and an `a` that is not among its `b`.")
        if len(self.metrics) > 1 and (self.published is not None or isinstance(self.margin, float)):
            raise MedreportError(
                "published and a margin in numbers are of one metric. Write a claim for each."
            )

    @property
    def others(self) -> tuple[str, ...]:
        return (self.b,) if isinstance(self.b, str) else self.b

    @property
    def metrics(self) -> tuple[str, ...]:
        return (self.metric,) if isinstance(self.metric, str) else self.metric

    @property
    def pairs(self) -> list[Pair]:
        return [Pair(self.a, self.others, metric, self.subset, self.of_class) for metric in self.metrics]

    def least_gain(self, metric: str, b_score: float) -> float | None:
        """By default, the published one."""
        margin = self.margin.get(metric) if isinstance(self.margin, dict) else self.margin
        if isinstance(margin, str):
            return abs(b_score) * float(margin.rstrip("%")) / 100
        return abs(self.published) if margin is None and self.published else margin


def judge(
    claims: Sequence[Claim], gaps: pd.DataFrame, directions: Mapping[str, int], split: str, protocol: str
) -> pd.DataFrame:
    """The rows of claims.csv. `directions` is -1 for a metric that is better when lower."""
    found = {(*Pair.cells_of(row), row["split"], row["protocol"]): row for row in gaps.to_dict("records")}
    rows, families = [], defaultdict(list)
    for claim in claims:
        where = {"split": claim.split or split, "protocol": claim.protocol or protocol}
        for pair in claim.pairs:
            row: dict[str, Any] = {**pair.cells, **where, "table": claim.table, "published": claim.published}
            row |= {"verdict": "undecided", "note": UNSCORED}
            rows.append(row)
            if measured := found.get((*pair.cells.values(), *where.values())):
                row["margin"] = claim.least_gain(pair.metric, measured["b_score"])
                families[pair.metric, claim.table, *where.values()].append((row, gap_of(measured)))
    for (metric, *_), family in families.items():
        _decide(family, directions.get(metric, 1))
    return pd.DataFrame(rows, columns=COLUMNS).astype({"seeds": "Int64"})


def _decide(family: Sequence[tuple[dict[str, Any], Gap]], sign: int) -> None:
    """Fills in the rows. Each of the two questions gets its own correction."""
    short = [
        row["margin"] is not None and sign * gap.gap + gap.reach() < row["margin"] for row, gap in family
    ]
    one_sided = [
        gap.p(sign * row["margin"]) / 2 if s else 1 for (row, gap), s in zip(family, short, strict=True)
    ]
    differs = holm([gap.p() for _, gap in family])
    for (row, gap), p, p_short in zip(family, differs, holm(one_sided), strict=True):
        row |= dict(zip(("low", "high"), gap.interval, strict=True))
        row |= {
            "gap": gap.gap,
            "p": p,
            "seeds": gap.seeds,
            "detectable": gap.detectable(len(family)),
            "note": "",
        }
        if gap.seeds == 1:
            row["note"] = "One seed cannot tell a better method from a lucky run."
        elif p < ALPHA:
            row["verdict"] = "held" if sign * gap.gap > 0 else "reversed"
        elif p_short < ALPHA:
            row["verdict"] = "below margin"
