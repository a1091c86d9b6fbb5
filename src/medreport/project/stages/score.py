"""Scores the predictions, and measures the gaps between the experiments that are compared.

Each run's scores are stored, so that only new and changed predictions are scored. Those go a batch at a time,
so that memory does not grow with the runs.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import lru_cache, partial
from importlib import metadata
from itertools import permutations, product
from typing import NotRequired, TypedDict

import pandas as pd
import pyarrow.parquet as pq

from medreport.data.studies import read_studies
from medreport.data.vocabulary import Vocabulary
from medreport.data.words import get_splitter
from medreport.files import digest, file_digest
from medreport.metrics.evaluation.claims import Claim
from medreport.metrics.evaluation.comparisons import Pair, ScoredSplit, compare_pairs, write_gaps
from medreport.metrics.evaluation.config import ScoringConfig
from medreport.metrics.evaluation.results import (
    Predictions,
    ScoringSetup,
    check_same_studies,
    results_table,
    score_splits,
    studies_digest,
    warn_of_left_out,
    write_results,
)
from medreport.metrics.evaluation.scorer import BaselineStatistics
from medreport.metrics.evaluation.stored_scores import (
    Arrays,
    Summary,
    read_arrays,
    read_rows,
    read_summary,
    store_scores,
)
from medreport.metrics.registry import get_metric, headline_titles, metric_signature
from medreport.plugins import file_of
from medreport.progress import progress
from medreport.project.dataset_plan import read_dataset_plan
from medreport.project.layout import Layout
from medreport.project.links import linked_digest
from medreport.project.stages.check import check_subset_columns
from medreport.settings import Values, build

BATCH_REPORTS = 20_000  # Up to so many reports are scored together, so that Java starts once for them.
EXPERIMENTS_IN_MEMORY = 8  # The draws of so many are held while gaps are measured.

Key = tuple[str, int, str]  # It names a file of predictions by its experiment, seed and split.


class ScorePlan(TypedDict):
    """The settings of the score stage."""

    seeds: dict[str, list[int]]  # by experiment
    splits_of: dict[str, list[str]]  # by experiment
    max_length: int | None  # None: the vocabulary's
    words: str
    scoring: Values  # a `ScoringConfig`
    claims: list[Values]  # each a `Claim`
    grids: list[tuple[str, list[str]]]  # for each grid, the score that ranks it, and its points
    code: NotRequired[str]  # the fingerprint of the stage's code, which every plan gets


def run(layout: Layout) -> None:
    """Writes `results.csv` and `gaps.csv`."""
    plan = layout.read_plan("score", ScorePlan)
    scoring = build(ScoringConfig, plan["scoring"], "scoring")
    pairs = _compared_pairs(plan, scoring)
    keep = sorted({*headline_titles(scoring.metrics), *(pair.metric for pair in pairs)})
    sizes = {key: pq.read_metadata(layout.prediction(*key)).num_rows for key in prediction_keys(plan)}
    sizes = {key: size for key, size in sizes.items() if size}
    inputs = _input_digests(layout, plan, scoring, keep, sizes)

    stored = {key: read_summary(layout.stored_scores(*key)) for key in sizes}
    summaries = {key: summary for key, summary in stored.items() if summary and summary.inputs == inputs[key]}
    # The baseline comes first, since the others are tested against it.
    stale = sorted((key for key in sizes if key not in summaries), key=lambda key: key[0] != scoring.baseline)
    if stale or not sizes:  # With no predictions at all, scoring raises the error that says so.
        setup = load_setup(layout, scoring, keep)
        for batch in progress(_batches(stale, sizes), "Scoring", "batches of runs"):
            _score_batch(layout, setup, scoring, {key: inputs[key] for key in batch}, summaries)

    splits = _scored_splits(layout, scoring, {key: summaries[key] for key in sizes})
    keys = [key for split in splits for key in sizes if key[2] == split]
    results = pd.concat([results_table(read_rows(layout.stored_scores(*key))) for key in keys])
    warn_of_left_out(results)
    write_gaps(compare_pairs(splits, scoring.protocols, pairs), layout.gaps)
    write_results(results, layout.results)
    scored_runs, runs = ({key[:2] for key in each} for each in (stale, sizes))
    print(f"Scored {len(scored_runs)} of {len(runs)} runs; the others were up to date.")


def prediction_keys(plan: ScorePlan) -> list[Key]:
    """Returns the experiment, the seed and the split of every file of predictions."""
    return [
        (experiment, seed, split)
        for experiment, seeds in plan["seeds"].items()
        for seed, split in product(seeds, plan["splits_of"][experiment])
    ]


def load_predictions(layout: Layout, keys: Iterable[Key]) -> Predictions:
    """Returns these files of predictions."""
    tables = {key: pd.read_parquet(layout.prediction(*key)) for key in keys}
    return {key: table.assign(reference=table["reference"].map(list)) for key, table in tables.items()}


def load_setup(layout: Layout, scoring: ScoringConfig, keep: Collection[str]) -> ScoringSetup:
    """Returns what the scorers share. They will keep their bootstrap draws of the scores in `keep`."""
    plan = layout.read_plan("score", ScorePlan)
    dataset = read_dataset_plan(layout)
    device = layout.read_hardware()["device"]
    if any(file_of(name) or get_metric(name).needs_device for name in scoring.metrics):
        from medreport.data.devices import (
            resolve_device,  # It imports PyTorch, which most metrics do not need.
        )

        device = resolve_device(device)
    studies = read_studies(layout.studies)
    check_subset_columns(layout, studies, scoring.by)  # DVC can run this stage without `check`.
    return ScoringSetup(
        studies,
        scoring,
        dataset["labeller"],
        _max_length(layout, plan),
        dataset["min_count"],
        keep=keep,
        device=device,
        splitter=get_splitter(plan["words"]),
    )


def _max_length(layout: Layout, plan: ScorePlan) -> int:
    return plan["max_length"] or Vocabulary.load(layout.vocabulary).max_length


def _input_digests(
    layout: Layout, plan: ScorePlan, scoring: ScoringConfig, keep: Sequence[str], keys: Collection[Key]
) -> dict[Key, str]:
    """Returns, for each file of predictions, a digest of all that decides its scores."""
    shared = [
        plan["code"],
        plan["words"],
        plan["scoring"] | {"splits": None},
        _max_length(layout, plan),
        read_dataset_plan(layout),
        file_digest(layout.studies),
        linked_digest(layout.links / "labeller"),
        list(map(metric_signature, scoring.metrics)),
        keep,
        sorted({str(package.name) + package.version for package in metadata.distributions()}),
    ]
    files: dict[tuple[object, ...], str] = {key: file_digest(layout.prediction(*key)) for key in keys}
    return {key: digest([shared, files[key], files.get((scoring.baseline, *key[1:]))]) for key in keys}


def _batches(keys: Sequence[Key], sizes: Mapping[Key, int]) -> list[list[Key]]:
    """Divides the files of predictions, in their order, into batches that fit in memory together."""
    batches: list[list[Key]] = [[]]
    for key in keys:
        if batches[-1] and sum(map(sizes.__getitem__, [*batches[-1], key])) > BATCH_REPORTS:
            batches.append([])
        batches[-1].append(key)
    return batches


def _score_batch(
    layout: Layout,
    setup: ScoringSetup,
    scoring: ScoringConfig,
    inputs: Mapping[Key, str],
    summaries: dict[Key, Summary],
) -> None:
    """Scores the predictions that `inputs` names, stores their scores, and adds them to `summaries`."""
    predictions = load_predictions(layout, inputs)
    covered = {key: summary.studies for key, summary in summaries.items()}
    covered |= {key: studies_digest(table) for key, table in predictions.items()}
    baselines: dict[str, BaselineStatistics] = defaultdict(dict)
    for seed, split in {key[1:] for key in inputs}:
        check_same_studies({key[:2]: value for key, value in covered.items() if key[2] == split}, split)
        if scoring.baseline and (scoring.baseline, seed, split) in summaries:
            path = layout.stored_scores(scoring.baseline, seed, split)
            baselines[split][seed] = read_arrays(path, "statistics")

    scorers = setup.scorers(predictions, baselines)
    rows = score_splits(scorers, scoring).groupby(["experiment", "seed", "split"])
    for key in inputs:
        experiment, seed, split = key
        scorer = scorers[split]
        # Scores are made again if a metric failed, for this run or for its baseline.
        baseline = summaries.get((scoring.baseline or "", seed, split))
        is_whole = not scorer.has_failed_metric and (baseline is None or baseline.inputs)
        signatures: dict[str, str] = {protocol: scorer.signature(protocol) for protocol in scoring.protocols}
        summaries[key] = Summary(
            inputs[key] if is_whole else "", covered[key], signatures, scorer.subsets.patient_counts()
        )
        store_scores(
            layout.stored_scores(*key),
            summaries[key],
            rows.get_group(key).to_numpy().tolist(),
            scorer.draws[experiment, seed],
            scorer.baseline_statistics[seed] if experiment == scoring.baseline else {},
        )


def _scored_splits(
    layout: Layout, scoring: ScoringConfig, summaries: Mapping[Key, Summary]
) -> dict[str, ScoredSplit]:
    """Returns the splits that have scores. Each reads an experiment's draws when it is asked for them."""

    @lru_cache(maxsize=EXPERIMENTS_IN_MEMORY)
    def read_draws(split: str, experiment: str) -> dict[int, Arrays]:
        seeds = [seed for name, seed, its_split in summaries if (name, its_split) == (experiment, split)]
        return {seed: read_arrays(layout.stored_scores(experiment, seed, split), "draws") for seed in seeds}

    summary_of = {split: summary for (_, _, split), summary in summaries.items()}
    return {
        split: ScoredSplit(summary.signatures, summary.patients, partial(read_draws, split))
        for split in dict.fromkeys([*scoring.splits, *summary_of])
        if (summary := summary_of.get(split))
    }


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
