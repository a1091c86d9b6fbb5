"""Writes a record: a folder of published scores, with the `params.yaml` that reproduces them.

A record grows group by group, on any machines. It keeps the bootstrap draws of each claimed score, so that a
claim across two groups can be tested without their predictions.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd
from filelock import FileLock

from medreport.data.tables import read_table
from medreport.errors import MedreportError
from medreport.files import atomic_write, check_version, read_json, write_json, write_text
from medreport.metrics.evaluation.claims import Verdicts, judge_claims
from medreport.metrics.evaluation.comparisons import COLUMNS, EXPERIMENT_SEPARATOR, Comparison, Pair, gap_row
from medreport.metrics.evaluation.config import ScoringConfig
from medreport.metrics.evaluation.left_out import LEFT_OUT
from medreport.metrics.evaluation.results import read_results, score_splits, write_results
from medreport.metrics.registry import DESCRIPTIVE_SCORES, score_directions, shown_scores
from medreport.project.histories import read_epochs
from medreport.project.layout import Layout
from medreport.project.results import TablesPlan, build_design
from medreport.project.stages.score import ScorePlan, load_predictions, load_setup, prediction_keys
from medreport.reporting.scores import split_and_protocol
from medreport.reporting.table import Tables
from medreport.settings import Count, Values, build, unknown

GROUPS_KEY = "record"  # This key of a record's params.yaml lists the groups.
IMPLICIT_GROUP = "all"  # A record that lists no groups has this one, with all its experiments.

RESULTS_FILE = "results.csv"
CLAIMS_FILE = "claims.csv"
DRAWS_FILE = "draws.parquet"
RUNS_FILE = "runs.csv"
EXPERIMENTS_FILE = "experiments.json"
RECORD_FILES = (RESULTS_FILE, CLAIMS_FILE, DRAWS_FILE, RUNS_FILE, EXPERIMENTS_FILE)

_EXPERIMENTS_FORMAT = 1
_SCORE_COLUMNS = ["split", "protocol", "subset", "class", "metric"]  # Together they name one score of a run.
_RUN_COLUMNS = ["experiment", "seed", "kept_epoch", "seconds", "machine", "torch", "code"]
# To keep a record small, few metrics come with their shuffled floor, and fewer still for each subset.
_METRICS_WITH_FLOOR = ("bleu4", "cider", "clinical_f1_macro", "finding_f1")
_METRICS_BY_SUBSET = ("bleu4", "studies")


@dataclass(frozen=True)
class Group:
    """Experiments of a record that are run and scored together."""

    experiments: tuple[str, ...]
    seeds: Count | None = 1  # This many, from 0. With null, the record's `seeds` and `repeat` decide.


def select_groups(values: Values, only: Sequence[str] = ()) -> dict[str, Group]:
    """Returns a record's groups by name.

    If `only` names groups or experiments, the groups are cut down to those.
    """
    groups = _read_groups(values)
    known = [*groups, *(experiment for group in groups.values() for experiment in group.experiments)]
    for name in only:
        if name not in known:
            raise unknown("group or experiment", name, known)
    selected = {}
    for name, group in groups.items():
        experiments = group.experiments
        if only and name not in only:
            experiments = tuple(experiment for experiment in experiments if experiment in only)
        if experiments:
            selected[name] = replace(group, experiments=experiments)
    return selected


def is_headline(results: pd.DataFrame, values: Values) -> pd.Series:
    """Marks the rows of results that a record keeps. None depends on which other runs were scored."""
    metrics = [
        *shown_scores(_scoring_config(values).metrics),
        *DESCRIPTIVE_SCORES,
        "exposure_bias_bleu4",
        "exposure_bias_cider",
    ]
    for name in _METRICS_WITH_FLOOR:
        metrics += [f"{name}_shuffled", f"{name}_p_vs_shuffled"]
    of_all_studies = (results["subset"] == "all") & results["metric"].isin(metrics)
    of_subset = (results["subset"] != "all") & results["metric"].isin(_METRICS_BY_SUBSET)
    return ((of_all_studies | of_subset) & (results["class"] == "")) | (results["metric"] == LEFT_OUT)


def add_experiments(
    record: Path, values: Values, layout: Layout, experiments: Collection[str], machine: str
) -> None:
    """Puts a scored project's experiments in a record, in place of any of the same names.

    The record's claims are then judged anew. `values` are its settings, and `machine` names the processor.
    """
    scoring = _scoring_config(values)
    results = read_results(layout.results)
    results = results[is_headline(results, values) & results["experiment"].isin(experiments)]
    tables = build(Tables, values.get("tables"), "tables")
    split, protocol = split_and_protocol(results, layout.dataset, tables)
    claims = values.get("claims") or ()
    comparisons = [
        comparison for _, comparison in build_design(claims, [], split, protocol).claimed_comparisons()
    ]
    draws = _bootstrap_draws(layout, scoring, comparisons, experiments)
    runs = _describe_runs(layout, experiments, machine)

    with FileLock(record / ".lock"):  # Another group may finish meanwhile.
        if (record / RESULTS_FILE).exists():
            results = _replace_rows(read_results(record / RESULTS_FILE), results, experiments)
        if (record / DRAWS_FILE).exists():
            draws = _replace_rows(pd.read_parquet(record / DRAWS_FILE), draws, experiments)
            runs = _replace_rows(read_table(record / RUNS_FILE, expect=[["experiment"]]), runs, experiments)
        for _, rows in results.groupby(["split", "protocol"]):
            _check_groups_agree(record, rows["signature"], "scored other studies, or by other rules")
        _check_groups_agree(record, draws["resampling"], "resampled the patients another way")

        descriptions = _describe_experiments(record, layout, experiments)
        verdicts = Verdicts(
            gaps_from_draws(draws, comparisons), build_design(claims, descriptions, split, protocol)
        )
        settings = {description["name"]: description["settings"] for description in descriptions}
        judged_claims = judge_claims(verdicts, score_directions(scoring.metrics), settings)

        write_json(record / EXPERIMENTS_FILE, {"format": _EXPERIMENTS_FORMAT, "experiments": descriptions})
        _write_draws(draws, record / DRAWS_FILE)
        _write_csv(runs, record / RUNS_FILE)
        _write_csv(judged_claims, record / CLAIMS_FILE)
        write_results(results.round(7), record / RESULTS_FILE)


def gaps_from_draws(draws: pd.DataFrame, comparisons: Sequence[Comparison]) -> pd.DataFrame:
    """Returns the rows of gaps.csv for those comparisons whose two sides both have recorded draws."""
    draws_by_score = dict(iter(draws.groupby(_SCORE_COLUMNS)))
    gaps = []
    for comparison in comparisons:
        rows = draws_by_score.get(_score_key(comparison))
        if rows is None:
            continue
        runs: dict[str, dict[int, np.ndarray]] = {}
        for experiment, seed, scores in zip(rows["experiment"], rows["seed"], rows["draws"], strict=True):
            runs.setdefault(experiment, {})[seed] = scores.astype(float)
        rivals = tuple(comparison.b.split(EXPERIMENT_SEPARATOR))
        pair = Pair(comparison.a, rivals, comparison.metric, comparison.subset, comparison.class_name)
        if gap := gap_row(pair, runs, int(rows["patients"].iloc[0])):
            gaps.append(gap | {"split": comparison.split, "protocol": comparison.protocol})
    return pd.DataFrame(gaps, columns=COLUMNS)


def _read_groups(values: Values) -> dict[str, Group]:
    """Returns the groups that a record lists, or else its one implicit group."""
    if not (section := values.get(GROUPS_KEY)):
        try:
            continued = [run["name"] for run in values.get("continued") or ()]
            experiments = [*values["experiments"].keys(), *continued]
        except (AttributeError, KeyError, TypeError):
            experiments = []
        if not experiments:
            raise MedreportError(
                "A record's params.yaml needs `experiments`, and a name for each continued run."
            )
        return {IMPLICIT_GROUP: Group(tuple(experiments), seeds=None)}
    if not isinstance(section, dict):
        raise MedreportError(
            f"`{GROUPS_KEY}` names groups, as in {{first: {{experiments: [baseline], seeds: 3}}}}."
        )
    groups = {name: build(Group, group, f"{GROUPS_KEY}.{name}") for name, group in section.items()}
    experiments = [experiment for group in groups.values() for experiment in group.experiments]
    if len(set(experiments)) < len(experiments):
        raise MedreportError(f"`{GROUPS_KEY}` puts an experiment in two groups.")
    return groups


def _scoring_config(values: Values) -> ScoringConfig:
    return build(ScoringConfig, values.get("scoring"), "scoring")


def _score_key(comparison: Comparison) -> tuple[str, str, str, str, str]:
    """Returns the score that a comparison is about, as values of `_SCORE_COLUMNS`."""
    return comparison.split, comparison.protocol, comparison.subset, comparison.class_name, comparison.metric


def _bootstrap_draws(
    layout: Layout, scoring: ScoringConfig, comparisons: Sequence[Comparison], experiments: Collection[str]
) -> pd.DataFrame:
    """Returns a row for each claimed score of each run of `experiments`.

    Its `draws` are the score itself, and then the score on each resample of the patients.
    """
    wanted = {
        (experiment, *_score_key(comparison))
        for comparison in comparisons
        for experiment in comparison.experiments
        if experiment in experiments
    }
    claimed_metrics = {metric for *_, metric in wanted}
    # BERTScore and METEOR are slow, so each is computed again only if a claim names it.
    metrics = tuple(name for name in scoring.metrics if "bertscore" not in name or name in claimed_metrics)
    setup = load_setup(layout, replace(scoring, metrics=metrics, shuffles=0, baseline=None), claimed_metrics)
    splits = setup.scorers(load_predictions(layout, prediction_keys(layout.read_plan("score", ScorePlan))))
    if wanted:
        metrics = tuple(name for name in metrics if name != "meteor" or name in claimed_metrics)
        score_splits(splits, replace(scoring, metrics=metrics))

    rows = []
    for experiment, split, protocol, subset, class_name, metric in sorted(wanted):
        if split not in splits:
            continue
        score = (protocol, subset, class_name, metric)
        patients = splits[split].subsets.patient_counts()[subset]
        for (name, seed), draws in splits[split].draws.items():
            if name == experiment and score in draws:
                rows.append([experiment, seed, split, *score, patients, draws[score].astype(np.float32)])
    table = pd.DataFrame(rows, columns=["experiment", "seed", *_SCORE_COLUMNS, "patients", "draws"])
    return table.assign(resampling=f"resamples: {scoring.resamples}, seed: {scoring.seed}")


def _describe_runs(layout: Layout, experiments: Collection[str], machine: str) -> pd.DataFrame:
    """Returns the rows of runs.csv, which hold what a reader needs to weigh a run and repeat its rounding."""
    seeds = layout.read_plan("score", ScorePlan)["seeds"]
    rows = []
    for name in experiments:
        for seed in seeds[name]:
            folder = layout.run(name, seed)
            run = read_json(folder / "run.json")
            seconds = round(sum(epoch.get("seconds", 0) for epoch in read_epochs(folder)))
            torch_version = run["libraries"]["torch"]
            rows.append([name, seed, run["best_epoch"], seconds, machine, torch_version, run["code"]])
    return pd.DataFrame(rows, columns=_RUN_COLUMNS)


def _describe_experiments(record: Path, layout: Layout, experiments: Collection[str]) -> list[Values]:
    """Returns what the claims need to know of these experiments, and of those recorded before."""
    descriptions = {}
    if (path := record / EXPERIMENTS_FILE).exists():
        stored = read_json(path)
        check_version("list of experiments", path, stored.get("format"), _EXPERIMENTS_FORMAT)
        descriptions = {description["name"]: description for description in stored["experiments"]}
    plan = layout.read_plan("tables", TablesPlan)
    for row in plan["rows"]:
        if (name := row["name"]) in experiments:
            descriptions[name] = {
                "name": name,
                "ceiling": row["ceiling"],
                "own_tokens": row["own_tokens"],
                "settings": plan["settings"][name],
            }
    return [descriptions[name] for name in sorted(descriptions)]


def _replace_rows(stored: pd.DataFrame, new: pd.DataFrame, experiments: Collection[str]) -> pd.DataFrame:
    """Returns the stored table with `new` in place of the rows of `experiments`, sorted by experiment."""
    table = pd.concat([stored[~stored["experiment"].isin(experiments)], new])
    return table.sort_values("experiment", kind="stable", ignore_index=True)


def _check_groups_agree(record: Path, column: pd.Series, difference: str) -> None:
    """Raises if `column` has more than one value. `difference` says what that means of the groups."""
    if column.nunique() > 1:
        listing = "".join(f"\n  {value}" for value in column.dropna().unique())
        raise MedreportError(
            f"Nothing was recorded: the groups in {record} {difference}.{listing}\n"
            f"To start the record anew, delete {', '.join(RECORD_FILES)} there. Finished runs are kept."
        )


def _write_draws(draws: pd.DataFrame, path: Path) -> None:
    # Draws seldom repeat, but they share their leading bytes. So these options nearly halve the file.
    encoding = {"draws.list.element": "BYTE_STREAM_SPLIT"}
    with atomic_write(path) as scratch:
        draws.to_parquet(
            scratch, index=False, compression="zstd", use_dictionary=False, column_encoding=encoding
        )


def _write_csv(table: pd.DataFrame, path: Path) -> None:
    write_text(path, table.to_csv(index=False, float_format="%.6g", lineterminator="\n"))
