"""Looks scores up in results.csv, and averages them over seeds."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import NamedTuple, get_args

import pandas as pd

from medreport.data.context import OTHER_IMAGES
from medreport.errors import MedreportError
from medreport.metrics.evaluation.claims import Verdict, Verdicts
from medreport.metrics.evaluation.comparisons import Comparison
from medreport.metrics.evaluation.config import Protocol, ScoringConfig
from medreport.metrics.evaluation.left_out import LEFT_OUT, left_out_notes, left_out_reasons
from medreport.reporting.table import Cell, ExperimentInfo, Tables

COLLAPSED_BELOW = 0.05  # A model whose share of distinct reports is smaller has collapsed.
_SPLIT_TITLES = {"val": "validation split", "cv": "cross-validation outside the test split"}


class Key(NamedTuple):
    """The `metric`, `subset` and `class` that name a score in results.csv."""

    metric: str
    subset: str = "all"
    class_name: str = ""

    def with_suffix(self, suffix: str) -> "Key":
        """Returns the key of a related score, such as `bleu4_shuffled` for `bleu4`."""
        return Key(self.metric + suffix, self.subset, self.class_name)


class _Estimate(NamedTuple):
    """One seed's score, with the ends of its interval."""

    value: float
    low: float
    high: float


@dataclass(frozen=True)
class Dataset:
    """What the tables and the page say about a data set."""

    name: str
    synthetic: bool
    size: str = ""
    # The next three come from the studies themselves, since a user can give a data set any name.
    is_iu_xray: bool = False
    papers_split: str = ""  # This is the data set of published.csv whose split the studies have, if any.
    has_board_studies: bool = False  # The test split is the one on which ReXrank scores IU X-Ray.
    # The r2gen protocol cuts the references and drops rare words by these two settings.
    max_length: int | None = None
    min_count: int | None = None
    notes: tuple[str, ...] = ()  # These sentences on the data stand under every table, and on the page.

    def __str__(self) -> str:
        return f"{self.name} (synthetic data)" if self.synthetic else self.name

    def describe(self) -> str:
        """Returns the start of a caption, which names the data set and the models' size."""
        return f"Data set {self}, size {self.size}" if self.size else f"Data set {self}"

    def facts(self) -> dict[str, str]:
        """Returns the CSV columns that name the data set."""
        return {"dataset": self.name, "synthetic": str(self.synthetic).lower(), "size": self.size}


class ResultSet:
    """The results of one data set, split, protocol and signature, which may all be ranked together.

    Without `verdicts`, no difference between two experiments is tested.
    """

    def __init__(self, dataset: Dataset, results: pd.DataFrame, verdicts: Verdicts | None = None) -> None:
        self.dataset = dataset
        self.split, self.protocol, self.signature = results.iloc[0][["split", "protocol", "signature"]]
        self.seeds: dict[str, set[int]] = defaultdict(set)  # These are the seeds of each scored experiment.
        self._estimates: dict[tuple[str, Key], dict[int, _Estimate]] = defaultdict(dict)
        names = ["experiment", "seed", "metric", "subset", "class", "value", "low", "high"]
        columns = [results[name].tolist() for name in names]
        for experiment, seed, metric, subset, class_name, value, low, high in zip(*columns, strict=True):
            by_seed = self._estimates[experiment, Key(metric, subset, class_name)]
            if seed in by_seed:
                raise MedreportError(
                    f"The results of {dataset.name} hold {metric} twice for {experiment}, seed {seed}. "
                    "Remove the repeated rows, or score the runs again."
                )
            if math.isfinite(value):
                by_seed[seed] = _Estimate(value, low, high)
            self.seeds[experiment].add(seed)
        self.keys = list(dict.fromkeys(key for _, key in self._estimates))
        self.left_out = left_out_reasons(results)
        # One row of each experiment is kept too, so that a note can tell "some" from "all".
        self._left_out_rows = results[(results["metric"] == LEFT_OUT) | ~results["experiment"].duplicated()]
        self.baseline = self._find_baseline()
        self._verdicts = verdicts if verdicts and self.signature in verdicts.signatures else None

    @property
    def is_tested(self) -> bool:
        """Whether the experiments were compared with a baseline."""
        return bool(self._verdicts and self.baseline)

    def cell(self, experiment: str, key: Key) -> Cell | None:
        """Returns an experiment's score, averaged over its seeds, or None if it has no such score."""
        estimates = self._estimates.get((experiment, key))
        if not estimates:
            return None
        values, lows, highs = zip(*estimates.values(), strict=True)
        has_interval = all(map(math.isfinite, lows + highs))
        shuffled = self._values(experiment, key.with_suffix("_shuffled"))
        # Context alone can beat shuffled reports, so a run that had any must also beat its shuffled images.
        p_values = self._values(experiment, key.with_suffix("_p_vs_shuffled"))
        p_values += self._values(experiment, key.with_suffix(f"_p_vs_{OTHER_IMAGES}"))
        verdict = self.verdict(experiment, self.baseline, key) if self.baseline else None
        return Cell(
            value=fmean(values),
            sd=stdev(values) if len(values) > 1 else None,
            low=fmean(lows) if has_interval else None,
            high=fmean(highs) if has_interval else None,
            shuffled=fmean(shuffled) if shuffled else None,
            p_vs_shuffled=max(p_values, default=None),
            verdict=verdict,
            remark=self._seeds_remark(experiment, len(values)),
        )

    def verdict(self, experiment: str, rival: str, key: Key) -> Verdict | None:
        """Returns the verdict on whether `experiment` differs from `rival` in a score, if that was tested."""
        comparison = Comparison(experiment, rival, *key, self.split, self.protocol)
        return self._verdicts.verdict_on(comparison) if self._verdicts else None

    def count_studies(self, subset: str = "all") -> int | None:
        """Returns the number of scored studies in a subset, if the results hold it."""
        cells = (self.cell(experiment, Key("studies", subset)) for experiment in self.seeds)
        return next((round(cell.value) for cell in cells if cell), None)

    def class_names(self, metric: str) -> list[str]:
        """Returns the classes for which a per-class metric was scored."""
        return [key.class_name for key in self.keys if key.metric == metric]

    def collapsed(self, experiments: Sequence[ExperimentInfo]) -> list[ExperimentInfo]:
        """Returns the models among `experiments` that generate nearly the same report for every study."""
        shares = {each: self.cell(each.name, Key("distinct")) for each in experiments if each.role == "model"}
        return [model for model, share in shares.items() if share and share.value < COLLAPSED_BELOW]

    def class_support(self) -> dict[str, int]:
        """Returns the number of studies that have each class of finding, commonest first."""
        any_experiment = next(iter(self.seeds))
        cells = {key: self.cell(any_experiment, key) for key in self.keys if key.metric == "clinical_support"}
        support = {key.class_name: round(cell.value) for key, cell in cells.items() if cell}
        return dict(sorted(support.items(), key=lambda item: -item[1]))

    def left_out_notes(self, experiments: Sequence[ExperimentInfo], shown: Iterable[str]) -> list[str]:
        """Returns the reasons why a protocol, or a score in the family of one in `shown`, is left out."""
        families = {family_of(name) for name in (*shown, *get_args(Protocol))}
        names = [name for name in self.left_out if family_of(name) in families]
        titles = {experiment.name: experiment.display_name for experiment in experiments}
        return left_out_notes(self._left_out_rows, names, titles)

    def source(self) -> str:
        """Returns a phrase that names the data set, the split and the protocol."""
        split = split_title(self.split)
        if count := self.count_studies():
            split += f" (n = {count:,})"
        return f"{self.dataset.describe()}, {split}, {self.protocol} protocol"

    def describe(self) -> str:
        """Returns a caption with the `source` of the scores and their signature."""
        return f"{self.source()}. Signature: {self.signature}"

    def facts(self) -> dict[str, str]:
        """Returns the CSV columns that say where these scores come from."""
        scoring = {"split": self.split, "protocol": self.protocol, "signature": self.signature}
        return self.dataset.facts() | scoring

    def _values(self, experiment: str, key: Key) -> list[float]:
        """Returns each seed's value of a score."""
        return [estimate.value for estimate in self._estimates.get((experiment, key), {}).values()]

    def _seeds_remark(self, experiment: str, scored_seeds: int) -> str:
        """Returns a remark if a score rests on only some of the seeds, or else ""."""
        seeds = len(self.seeds[experiment])
        return f"{scored_seeds} of {seeds} seeds" if scored_seeds < seeds else ""

    def _find_baseline(self) -> str | None:
        """Returns the experiment that the others were tested against, which results.csv does not name.

        It is the untested experiment that has every tested seed. If there are several, only the default of
        `scoring.baseline` is taken to be it.
        """
        tested: dict[str, set[int]] = defaultdict(set)
        for (experiment, key), by_seed in self._estimates.items():
            if key.metric.endswith("_p_vs_baseline"):
                tested[experiment].update(by_seed)
        if not tested:
            return None
        seeds = set().union(*tested.values())
        candidates = [name for name in self.seeds if name not in tested and seeds <= self.seeds[name]]
        if ScoringConfig.baseline in candidates:
            return ScoringConfig.baseline
        return candidates[0] if len(candidates) == 1 else None


class ChosenResults(NamedTuple):
    """The results that the tables show, as a `ResultSet` for each signature."""

    main: list[ResultSet]  # These are in the protocol that the settings ask for.
    r2gen: list[ResultSet]  # These are in the papers' protocol, unless that is the main one.


def choose_results(
    results: pd.DataFrame, dataset: Dataset, settings: Tables, verdicts: Verdicts | None = None
) -> ChosenResults:
    """Returns the results of the split that `settings` asks for, in its protocol and in the papers'."""
    if results.empty:
        raise MedreportError(f"The results of {dataset.name} have no rows. Score at least one run first.")
    split, protocol = split_and_protocol(results, dataset.name, settings)
    results = results[results["split"] == split]
    results = results.assign(
        **{name: pd.to_numeric(results[name], errors="coerce") for name in ("value", "low", "high")},
        **{"class": results["class"].astype(object).fillna("")},
    )

    def result_sets(protocol: str) -> list[ResultSet]:
        by_signature = results[results["protocol"] == protocol].groupby("signature")
        return [ResultSet(dataset, group, verdicts) for _, group in by_signature]

    return ChosenResults(result_sets(protocol), [] if protocol == "r2gen" else result_sets("r2gen"))


def split_and_protocol(results: pd.DataFrame, dataset: str, settings: Tables) -> tuple[str, str]:
    """Returns the split and the protocol that the tables show."""
    default_split = "test" if (results["split"] == "test").any() else "val"
    split = _pick_scored(results, dataset, "split", settings.split, default_split)
    results = results[results["split"] == split]
    # A protocol that would destroy the text was not scored. The tables show another, and say why.
    requested = None if settings.protocol in left_out_reasons(results) else settings.protocol
    return split, _pick_scored(results, dataset, "protocol", requested, "strict")


def split_title(split: str) -> str:
    """Returns a split's name as captions give it, such as "validation split"."""
    return _SPLIT_TITLES.get(split, f"{split} split")


def family_of(score: str) -> str:
    """Returns the first word of a score's name, which all the clinical scores share, for example."""
    return score.split("_")[0]


def _pick_scored(
    results: pd.DataFrame, dataset: str, column: str, requested: str | None, default: str
) -> str:
    """Returns the `requested` value of a column, and raises if it was not scored.

    If none is requested, it returns `default`, or the first value by name if that was not scored.
    """
    scored = sorted(results[column].unique())
    if requested is None:
        return default if default in scored else scored[0]
    if requested not in scored:
        raise MedreportError(
            f"The tables are set to show the {column} {requested!r}, but {dataset} was scored only with: "
            f"{', '.join(scored)}. Choose one of those, or add it to the scoring settings."
        )
    return requested
