"""Scores every run of a data set into results.csv, from which all tables are drawn."""

import logging
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import pandas as pd

from medreport.data.tables import read_table
from medreport.data.words import Splitter
from medreport.errors import MedreportError
from medreport.files import atomic_write, check_version, digest
from medreport.metrics.evaluation.config import ScoringConfig
from medreport.metrics.evaluation.left_out import left_out_notes, left_out_reasons
from medreport.metrics.evaluation.prepared import TrainingReports
from medreport.metrics.evaluation.score_rows import Run
from medreport.metrics.evaluation.scorer import VERSION, BaselineStatistics, SplitScorer, prefetch_metrics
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
    setup = ScoringSetup(studies, scoring, labeller, r2gen_max_length, r2gen_min_count, splitter=splitter)
    results = score_splits(setup.scorers(selected), scoring)
    warn_of_left_out(results)
    return results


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


class ScoringSetup:
    """What all the scorers of one data set share: its studies, its training reports and its labeller.

    `keep` names the scores whose draws are kept. `device` is for any labeller or metric that has a model.
    """

    def __init__(
        self,
        studies: pd.DataFrame,
        scoring: ScoringConfig,
        labeller: str,
        r2gen_max_length: int,
        r2gen_min_count: int,
        *,
        keep: Collection[str] = (),
        device: Any = None,
        splitter: Splitter | None = None,
    ) -> None:
        self._studies = studies
        self._scoring = scoring
        self._keep = keep
        self._device = device
        reports = _reports_of(studies, "train")
        self._training = TrainingReports(reports, r2gen_max_length, r2gen_min_count, splitter)
        self._labeller = get_labeller(labeller, device or "auto") if scoring.needs_labeller else None

    def scorers(
        self, predictions: Predictions, baselines: Mapping[str, BaselineStatistics] | None = None
    ) -> dict[str, SplitScorer]:
        """Returns a scorer for each split that has predictions. `baselines` is by split too."""
        runs_by_split: dict[str, dict[Run, pd.DataFrame]] = {split: {} for split in self._scoring.splits}
        for (experiment, seed, split), frame in predictions.items():
            runs = runs_by_split.setdefault(split, {})
            if len(frame):  # Sorting keeps the order of a run's rows from changing any resample or shuffle.
                runs[experiment, seed] = frame.sort_values("id").reset_index(drop=True)
        if not any(runs_by_split.values()):
            raise MedreportError(
                f"There are no predictions for the splits to score: {', '.join(self._scoring.splits)}."
            )
        return {
            split: SplitScorer(
                _predicted_studies(runs, self._studies, split),
                runs,
                self._scoring,
                labeller=self._labeller,
                training=self._training,
                sections=self._studies.attrs.get("sections") or "unstated",
                unwrapped=self._studies.attrs.get("unwrapped", ()),
                keep=self._keep,
                device=self._device or "cpu",
                baseline_statistics=(baselines or {}).get(split),
            )
            for split, runs in runs_by_split.items()
            if runs
        }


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
    return results_table(chain(*blocks.values()))


def results_table(rows: Iterable[Sequence[object]]) -> pd.DataFrame:
    """Returns rows that have the `COLUMNS` of results.csv as a table."""
    return pd.DataFrame(rows, columns=COLUMNS).astype(_NUMBER_TYPES)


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


def studies_digest(predictions: pd.DataFrame) -> str:
    """Returns a digest of the ids and the references of a run's predictions, in any order."""
    return digest(sorted(zip(predictions["id"], map(list, predictions["reference"]), strict=True)))


def check_same_studies(digests: Mapping[Run, str], split: str) -> None:
    """Refuses runs that differ in their `studies_digest`."""
    if len(run_with := {value: run for run, value in digests.items()}) > 1:
        first, second, *_ = (f"{experiment} (seed {seed})" for experiment, seed in run_with.values())
        raise MedreportError(
            f"The {split} predictions of {first} and of {second} are for different studies or references. "
            "Predict again for both."
        )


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
    check_same_studies({run: studies_digest(frame) for run, frame in runs.items()}, split)
    return studies.set_index("id").loc[ids].reset_index().assign(reference=references)
