"""Scores the predictions, and measures the gaps between the experiments that are compared."""

from collections.abc import Collection
from itertools import permutations, product
from typing import TypedDict

import pandas as pd

from medreport.data.studies import read_studies
from medreport.data.vocabulary import Vocabulary
from medreport.data.words import get_splitter
from medreport.metrics.evaluation.claims import Claim
from medreport.metrics.evaluation.comparisons import Pair, compare_pairs, write_gaps
from medreport.metrics.evaluation.config import ScoringConfig
from medreport.metrics.evaluation.results import make_split_scorers, score_splits, write_results
from medreport.metrics.evaluation.scorer import SplitScorer
from medreport.metrics.registry import get_metric, headline_titles
from medreport.plugins import file_of
from medreport.project.dataset_plan import read_dataset_plan
from medreport.project.layout import Layout
from medreport.project.stages.check import check_subset_columns
from medreport.settings import Values, build


class ScorePlan(TypedDict):
    """The settings of the score stage."""

    seeds: dict[str, list[int]]  # by experiment
    splits_of: dict[str, list[str]]  # by experiment
    max_length: int | None  # None: the vocabulary's
    words: str
    scoring: Values  # a `ScoringConfig`
    claims: list[Values]  # each a `Claim`
    grids: list[tuple[str, list[str]]]  # for each grid, the score that ranks it, and its points


def run(layout: Layout) -> None:
    """Writes `results.csv` and `gaps.csv`."""
    plan = layout.read_plan("score", ScorePlan)
    scoring = build(ScoringConfig, plan["scoring"], "scoring")
    pairs = _compared_pairs(plan, scoring)
    scorers = load_scorers(layout, scoring, keep={pair.metric for pair in pairs})
    results = score_splits(scorers, scoring)
    write_gaps(compare_pairs(scorers, scoring.protocols, pairs), layout.gaps)
    write_results(results, layout.results)


def load_scorers(layout: Layout, scoring: ScoringConfig, keep: Collection[str]) -> dict[str, SplitScorer]:
    """Returns a scorer for each split, loaded with every run's predictions.

    The scorers keep their bootstrap draws of the scores in `keep`, so that runs can be compared in those.
    """
    plan = layout.read_plan("score", ScorePlan)
    dataset = read_dataset_plan(layout)
    predictions = {}
    for experiment, seeds in plan["seeds"].items():
        for seed, split in product(seeds, plan["splits_of"][experiment]):
            table = pd.read_parquet(layout.prediction(experiment, seed, split))
            predictions[experiment, seed, split] = table.assign(reference=table["reference"].map(list))

    device = layout.read_hardware()["device"]
    if any(file_of(name) or get_metric(name).needs_device for name in scoring.metrics):
        from medreport.data.devices import (
            resolve_device,  # It imports PyTorch, which most metrics do not need.
        )

        device = resolve_device(device)
    studies = read_studies(layout.studies)
    check_subset_columns(layout, studies, scoring.by)  # DVC can run this stage without `check`.
    max_length = plan["max_length"] or Vocabulary.load(layout.vocabulary).max_length
    labeller, min_count = dataset["labeller"], dataset["min_count"]
    return make_split_scorers(
        predictions,
        studies,
        scoring,
        labeller,
        max_length,
        min_count,
        keep=keep,
        device=device,
        splitter=get_splitter(plan["words"]),
    )


def _compared_pairs(plan: ScorePlan, scoring: ScoringConfig) -> list[Pair]:
    """Returns each experiment against the baseline, the pairs of the claims, and those within each grid."""
    pairs = []
    if scoring.baseline is not None:
        others = [name for name in plan["seeds"] if name != scoring.baseline]
        for name, metric in product(others, headline_titles(scoring.metrics)):
            pairs.append(Pair(name, (scoring.baseline,), metric))
    for claim in plan["claims"]:
        pairs += build(Claim, claim, "claims").pairs
    for metric, points in plan["grids"]:
        pairs += [Pair(a, (b,), metric) for a, b in permutations(points, 2)]
    return pairs
