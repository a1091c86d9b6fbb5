"""Looks scores up in results.csv and combines them over seeds."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from statistics import fmean, stdev
from typing import NamedTuple

import pandas as pd

from medreport.data.context import OTHER_IMAGES
from medreport.errors import MedreportError
from medreport.metrics.comparisons import Pair, gap_of
from medreport.metrics.gaps import ALPHA as ALPHA
from medreport.metrics.gaps import holm
from medreport.reporting.options import Tables
from medreport.reporting.table import Cell

SPLITS = {"val": "validation split", "cv": "cross-validation outside the test split"}


class Key(NamedTuple):
    metric: str
    subset: str = "all"
    klass: str = ""


class _Reading(NamedTuple):
    value: float
    low: float
    high: float


@dataclass(frozen=True)
class Dataset:
    name: str
    synthetic: bool
    size: str = ""

    def __str__(self) -> str:
        return f"{self.name} (synthetic data)" if self.synthetic else self.name

    def facts(self) -> dict[str, str]:
        return {"dataset": self.name, "synthetic": str(self.synthetic).lower(), "size": self.size}


class Scores:
    """The results of one data set, split, protocol and signature: all that may be ranked together.

    `gaps` are the rows of gaps.csv. Without them, seeds are tested one by one.
    """

    def __init__(self, dataset: Dataset, results: pd.DataFrame, gaps: pd.DataFrame | None = None) -> None:
        self.dataset = dataset
        self.split, self.protocol, self.signature = results.iloc[0][["split", "protocol", "signature"]]
        self._readings: dict[tuple[str, Key], dict[int, _Reading]] = defaultdict(dict)
        self.seeds: dict[str, set[int]] = defaultdict(set)
        names = ["experiment", "seed", "metric", "subset", "class", "value", "low", "high"]
        for name, seed, metric, subset, klass, *numbers in zip(
            *(results[n].tolist() for n in names), strict=True
        ):
            readings = self._readings[name, Key(metric, subset, klass)]
            if seed in readings:
                raise MedreportError(
                    f"The results of {dataset.name} hold {metric} twice for {name}, seed {seed}. "
                    "Remove the repeated rows, or score the runs again."
                )
            if math.isfinite(numbers[0]):
                readings[seed] = _Reading(*numbers)
            self.seeds[name].add(seed)
        self.keys = list(dict.fromkeys(key for _, key in self._readings))
        self.baseline = self._find_baseline()
        self.gaps = {
            Pair.cells_of(row): gap_of(row)
            for row in ([] if gaps is None else gaps.to_dict("records"))
            if (row["split"], row["signature"]) == (self.split, self.signature)
        }

    def studies(self, subset: str = "all") -> int | None:
        cells = (self.cell(name, Key("studies", subset)) for name in self.seeds)
        return next((round(cell.value) for cell in cells if cell), None)

    def describe(self) -> str:
        count = self.studies()
        return (
            f"Data set {self.dataset}"
            + (f", size {self.dataset.size}" if self.dataset.size else "")
            + f", {SPLITS.get(self.split, f'{self.split} split')}"
            + (f" (n = {count:,})" if count else "")
            + f", {self.protocol} protocol. Signature: {self.signature}"
        )

    def facts(self) -> dict[str, str]:
        scoring = {"split": self.split, "protocol": self.protocol, "signature": self.signature}
        return self.dataset.facts() | scoring

    def cell(self, experiment: str, key: Key) -> Cell | None:
        readings = self._readings.get((experiment, key))
        if not readings:
            return None
        values, lows, highs = zip(*readings.values(), strict=True)
        shuffled = self._values(experiment, key, "_shuffled")
        tests = self._values(experiment, key, "_p_vs_baseline")
        # Context alone can beat shuffled reports, so a run that had any must also beat its shuffled images.
        floors = ("shuffled", OTHER_IMAGES)
        blind = [p for floor in floors for p in self._values(experiment, key, f"_p_vs_{floor}").values()]
        bounded = all(map(math.isfinite, lows + highs))
        seeds = len(self.seeds[experiment])
        p, change = max(tests.values(), default=None), self._change(experiment, key, tests)
        gap = self.gaps.get((experiment, self.baseline or "", *key)) if tests else None
        remark = f"{len(values)} of {seeds} seeds" if len(values) < seeds else ""
        if gap and gap.seeds > 1:
            if gap.seeds < max(seeds, len(self.seeds[self.baseline or ""])):
                remark = f"tested on {gap.seeds} shared seeds"
            p = gap.p()
            change = (1 if gap.gap > 0 else -1) * (p < ALPHA)
        return Cell(
            value=fmean(values),
            sd=stdev(values) if len(values) > 1 else None,
            low=fmean(lows) if bounded else None,
            high=fmean(highs) if bounded else None,
            shuffled=fmean(shuffled.values()) if shuffled else None,
            p_vs_shuffled=max(blind, default=None),
            p_vs_baseline=p,
            change=change,
            gap=gap,
            remark=remark,
        )

    def column(self, experiments: Iterable[str], key: Key) -> dict[str, Cell]:
        """The cells of those that have one, with their tests corrected for each other by Holm's method."""
        cells = {name: cell for name in experiments if (cell := self.cell(name, key))}
        tests = {name: cell.p_vs_baseline for name, cell in cells.items() if cell.p_vs_baseline is not None}
        for name, p in zip(tests, holm(list(tests.values())), strict=True):
            cell = cells[name]
            detectable = cell.gap.detectable(len(tests)) if cell.gap else None
            cells[name] = replace(
                cell, p_vs_baseline=p, change=cell.change * (p < ALPHA), detectable=detectable
            )
        return cells

    def _values(self, experiment: str, key: Key, suffix: str = "") -> dict[int, float]:
        readings = self._readings.get((experiment, Key(key.metric + suffix, key.subset, key.klass)), {})
        return {seed: reading.value for seed, reading in readings.items()}

    def _change(self, experiment: str, key: Key, tests: dict[int, float]) -> int:
        """A difference counts only if every tested seed finds it, and all in one direction."""
        if not tests or self.baseline is None or max(tests.values()) >= ALPHA:
            return 0
        ours, theirs = self._values(experiment, key), self._values(self.baseline, key)
        above = {ours[seed] > theirs[seed] for seed in tests if seed in ours and seed in theirs}
        return 1 if above == {True} else -1 if above == {False} else 0

    def _find_baseline(self) -> str | None:
        """results.csv does not name it: it is the one untested experiment that has every tested seed."""
        tested: dict[str, set[int]] = defaultdict(set)
        for (name, key), readings in self._readings.items():
            if key.metric.endswith("_p_vs_baseline"):
                tested[name].update(readings)
        seeds = set().union(*tested.values())
        untested = [name for name in self.seeds if name not in tested and seeds <= self.seeds[name]]
        if tested and "baseline" in untested:
            return "baseline"
        return untested[0] if tested and len(untested) == 1 else None


def choose(
    results: pd.DataFrame, dataset: Dataset, settings: Tables, gaps: pd.DataFrame | None = None
) -> tuple[list[Scores], list[Scores]]:
    """The scores that `settings` asks for, and the same split's `r2gen` ones where those are others."""
    if results.empty:
        raise MedreportError(f"The results of {dataset.name} have no rows. Score at least one run first.")
    split, protocol = split_and_protocol(results, dataset.name, settings)
    results = results[results["split"] == split]
    results = results.assign(
        **{name: pd.to_numeric(results[name], errors="coerce") for name in ("value", "low", "high")},
        **{"class": results["class"].astype(object).fillna("")},
    )

    def by_signature(name: str) -> list[Scores]:
        groups = results[results["protocol"] == name].groupby("signature")
        return [Scores(dataset, group, gaps) for _, group in groups]

    return by_signature(protocol), [] if protocol == "r2gen" else by_signature("r2gen")


def split_and_protocol(results: pd.DataFrame, dataset: str, settings: Tables) -> tuple[str, str]:
    """The two that the tables show."""
    usual = "test" if (results["split"] == "test").any() else "val"
    split = _pick(results, dataset, "split", settings.split, usual)
    return split, _pick(results[results["split"] == split], dataset, "protocol", settings.protocol, "strict")


def _pick(results: pd.DataFrame, dataset: str, column: str, asked: str | None, preferred: str) -> str:
    scored = sorted(results[column].unique())
    if asked is None:
        return preferred if preferred in scored else scored[0]
    if asked not in scored:
        raise MedreportError(
            f"The tables are set to show the {column} {asked!r}, but {dataset} was scored only with: "
            f"{', '.join(scored)}. Choose one of those, or add it to the scoring settings."
        )
    return asked
