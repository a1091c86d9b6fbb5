"""Scores every run of a data set into results.csv, from which all tables are drawn."""

import logging
from collections.abc import Collection, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import pandas as pd

from medreport.data.tables import read_table
from medreport.data.words import Splitter
from medreport.errors import MedreportError
from medreport.files import atomic_write, check_version
from medreport.metrics.evaluation.config import ScoringConfig
from medreport.metrics.evaluation.left_out import left_out_notes, left_out_reasons
from medreport.metrics.evaluation.prepared import TrainingReports
from medreport.metrics.evaluation.scorer import VERSION, Run, SplitScorer, prefetch_metrics
from medreport.metrics.labellers import get_labeller
from medreport.metrics.registry import METRICS

log = logging.getLogger(__name__)

COLUMNS = (
    "experiment", "seed", "split", "protocol", "subset", "class", "metric", "value", "low", "high",
    "signature",
)  # fmt: skip
_NUMBER_TYPES = {"seed": "int64", "value": "float64", "low": "float64", "high": "float64"}

Predictions = Mapping[tuple[str, int, str], pd.DataFrame]  # The keys are (experiment, seed, split).


def score_runs(
    predictions: Predictions,
    studies: pd.DataFrame,
    scoring: ScoringConfig,
    *,
    labeller: str,
    r2gen_max_length: int,
    r2gen_min_count: int,
    splitter: Splitter | None = None,
) -> pd.DataFrame:
    """Returns the rows of results.csv for the splits in `scoring.splits`.

    The runs of a split must cover the same studies.
    """
    selected = {key: frame for key, frame in predictions.items() if key[2] in scoring.splits}
    scorers = make_split_scorers(
        selected, studies, scoring, labeller, r2gen_max_length, r2gen_min_count, splitter=splitter
    )
    return score_splits(scorers, scoring)


def check_protocols(
    studies: pd.DataFrame,
    protocols: Sequence[str],
    splits: Sequence[str],
    r2gen_min_count: int,
    splitter: Splitter | None = None,
) -> None:
    """Refuses, before any report is generated, settings whose only protocol would destroy the references."""
    # The maximum length has no bearing on that.
    training = TrainingReports(_reports_of(studies, "train"), 0, r2gen_min_count, splitter)
    for split in splits:
        training.unfit_protocols(protocols, _reports_of(studies, split))


def make_split_scorers(
    predictions: Predictions,
    studies: pd.DataFrame,
    scoring: ScoringConfig,
    labeller: str,
    r2gen_max_length: int,
    r2gen_min_count: int,
    keep: Collection[str] = (),
    device: Any = None,
    splitter: Splitter | None = None,
) -> dict[str, SplitScorer]:
    """Returns a scorer for each split that has predictions.

    `keep` names the scores whose draws are kept. `device` is for any labeller or metric that has a model.
    """
    training = TrainingReports(_reports_of(studies, "train"), r2gen_max_length, r2gen_min_count, splitter)
    loaded_labeller = get_labeller(labeller, device or "auto") if scoring.needs_labeller else None
    runs_by_split: dict[str, dict[Run, pd.DataFrame]] = {split: {} for split in scoring.splits}
    for (experiment, seed, split), frame in predictions.items():
        runs = runs_by_split.setdefault(split, {})
        if len(frame):  # Sorting keeps the order of a run's rows from changing any resample or shuffle.
            runs[experiment, seed] = frame.sort_values("id").reset_index(drop=True)
    scorers = {
        split: SplitScorer(
            _predicted_studies(runs, studies, split),
            runs,
            scoring,
            labeller=loaded_labeller,
            training=training,
            sections=studies.attrs.get("sections") or "unstated",
            unwrapped=studies.attrs.get("unwrapped", ()),
            keep=keep,
            device=device or "cpu",
        )
        for split, runs in runs_by_split.items()
        if runs
    }
    if not scorers:
        raise MedreportError(
            f"There are no predictions for the splits to score: {', '.join(scoring.splits)}."
        )
    return scorers


def score_splits(scorers: Mapping[str, SplitScorer], scoring: ScoringConfig) -> pd.DataFrame:
    """Returns the rows of results.csv, with those of one run, split and protocol together."""
    with prefetch_metrics(scorers.values(), scoring.metrics) as prefetched:
        scores = {split: list(scorer.scores()) for split, scorer in scorers.items()}
        for split, scorer in scorers.items():
            scores[split] += scorer.prefetched_scores(prefetched)

    blocks: dict[tuple[Run, str, str], list[tuple[object, ...]]] = {}
    for split, scorer in scorers.items():
        signatures: dict[str, str] = {protocol: scorer.signature(protocol) for protocol in scoring.protocols}
        for run, protocol, score in chain(scores[split], scorer.left_out()):
            row = (*run, split, protocol, *score, signatures[protocol])
            blocks.setdefault((run, split, protocol), []).append(row)
    results = pd.DataFrame(chain(*blocks.values()), columns=COLUMNS)
    warn_of_left_out(results)
    return results.astype(_NUMBER_TYPES)


def warn_of_left_out(results: pd.DataFrame) -> None:
    """Logs why scores were left out, except those of prefetched metrics, which log their own failures."""
    prefetched = {score for metric in METRICS.values() if metric.prefetches for score in metric.titles()}
    for note in left_out_notes(results, left_out_reasons(results).keys() - prefetched):
        log.warning("%s", note)


def write_results(results: pd.DataFrame, path: Path) -> None:
    """Writes results.csv."""
    with atomic_write(path) as scratch:
        results.to_csv(scratch, columns=COLUMNS, index=False, float_format="%.10g", lineterminator="\n")


def read_results(path: Path) -> pd.DataFrame:
    """Returns the rows of a results.csv, and refuses one of a newer format."""
    table = read_table(path, expect=[[name] for name in COLUMNS]).reset_index(drop=True)
    try:
        columns = {
            name: table[name].replace("", "nan") if name in _NUMBER_TYPES else table[name] for name in COLUMNS
        }
        results = pd.DataFrame(columns).astype(dict.fromkeys(COLUMNS, "str") | _NUMBER_TYPES)
    except (KeyError, ValueError) as error:
        raise MedreportError(
            f"{path} is not as medreport wrote it ({error}). Score the runs again."
        ) from None
    for version in results["signature"].str.extract(r"\bversion:(\d+)")[0].dropna().unique():
        check_version("results table", path, int(version), VERSION)
    return results


def _reports_of(studies: pd.DataFrame, split: str) -> list[str]:
    return list(chain(*studies.loc[studies["split"] == split, "reports"]))


def _predicted_studies(runs: Mapping[Run, pd.DataFrame], studies: pd.DataFrame, split: str) -> pd.DataFrame:
    """Returns the studies that the runs cover, with their `reference`, and refuses runs that disagree."""
    (first_experiment, first_seed), first = next(iter(runs.items()))
    ids = list(first["id"])
    references = list(map(list, first["reference"]))
    subject = f"The {split} predictions of {first_experiment} (seed {first_seed})"
    if repeated := len(ids) - len(set(ids)):
        raise MedreportError(f"{subject} repeat {repeated} ids. Predict again.")
    if unknown := len(set(ids) - set(studies["id"])):
        raise MedreportError(f"{subject} hold {unknown} ids that are not among the studies. Predict again.")
    for (experiment, seed), other in runs.items():
        if list(other["id"]) != ids or list(map(list, other["reference"])) != references:
            raise MedreportError(
                f"{subject} and of {experiment} (seed {seed}) are for different studies or references. "
                "Predict again for both."
            )
    return studies.set_index("id").loc[ids].reset_index().assign(reference=references)
