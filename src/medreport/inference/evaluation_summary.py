"""Summarises what `medreport evaluate` measured, as plain data and as tables for the terminal."""

import math
from collections.abc import Sequence
from typing import Any

import pandas as pd

from medreport.data.context import OTHER_IMAGES, PRIOR_COPY
from medreport.inference.evaluate import Evaluation
from medreport.inference.evaluation_floors import baseline_floor
from medreport.metrics.evaluation.subgroups import CASE_MIX_NOTE, MIN_PATIENTS, P_BETWEEN
from medreport.metrics.pointing import POINTING_FLOOR, USUAL_PLACE
from medreport.metrics.registry import shown_scores

_UNTITLED_SCORES = ("token_f1_frequent", "token_f1_infrequent", "distinct")  # The summary shows these too.
_FREQUENT_WORDS = "top 1/8"  # The summary's token F1 calls this share of the training vocabulary frequent.
# These floors are not runs of their own. Their scores are among the model's, with their name as a suffix.
_DERIVED_FLOORS = {
    "shuffled": "the model's own reports, dealt out among the studies at random.",
    OTHER_IMAGES: "the model, with each study's own context and another study's images.",
    PRIOR_COPY: "the prior study's report, or else the commonest training report.",
    USUAL_PLACE: "the point that most other patients' boxes of that finding cover. pointing_gain is the "
    "model's lead over it.",
}
# These are the tables that have a row for each class, with the title of each score.
_CLASS_TABLES = (
    {
        "clinical_support": "cases",
        "clinical_f1": "F1",
        "finding_auc": "AUC",
        "finding_probability": "mean probability",
        "finding_frequency": "frequency",
    },
    {"pointing_boxes": "boxed", "pointing_accuracy": "pointing accuracy", POINTING_FLOOR: "usual place"},
)
_COUNTS = ("studies", "clinical_support", "pointing_boxes")


def summarise_evaluation(evaluation: Evaluation) -> dict[str, Any]:
    """Returns the summary that `--json` prints.

    Its `scores` has an entry for the model and for each floor, which gives each score's value and interval.
    `classes` has the model's scores for each class, and `by` those for each group of each --by column,
    with the same for the floor that it is tested against.
    """
    results = evaluation.results
    names = [name for name in shown_scores(evaluation.metrics) if name != POINTING_FLOOR]
    headline = results[(results["subset"] == "all") & results["class"].isin(["", _FREQUENT_WORDS])]
    rows = {(row.experiment, row.metric): row for row in headline.itertuples()}

    def scores_of(experiment: str, suffix: str = "") -> dict[str, dict[str, float]]:
        return {
            metric: _value_and_interval(rows[experiment, metric + suffix])
            for metric in (*names, *_UNTITLED_SCORES)
            if (experiment, metric + suffix) in rows
        }

    scores = {name: scores_of(name) for name in dict.fromkeys(["model", *results["experiment"]])}
    scores |= {floor: scores_of("model", f"_{floor}") for floor in _DERIVED_FLOORS}
    baseline = baseline_floor(labels_alone=evaluation.labels_alone)
    for metric, numbers in scores["model"].items():
        for floor in (baseline, *_DERIVED_FLOORS):
            rival = "baseline" if floor == baseline else floor
            if row := rows.get(("model", f"{metric}_p_vs_{rival}")):
                numbers[f"p_vs_{floor}"] = row.value
    own = results[results["experiment"] == "model"]
    baseline_results = results[results["experiment"] == baseline]
    shows_classes = evaluation.labels_alone or "pointing_accuracy" in evaluation.metrics
    details = {
        "classes": _class_scores(own) if shows_classes else {},
        "by": {
            column: _group_scores(own, column, evaluation.metrics)
            | {baseline: _group_scores(baseline_results, column, evaluation.metrics)}
            for column in evaluation.by
        },
    }
    return {
        "split": results["split"].iloc[0],
        "studies": len(evaluation.predictions),
        "studies_left_out": evaluation.overlapping,
        "synthetic": evaluation.synthetic,
        "scores": {
            name: entry for name, entry in scores.items() if name == "model" or set(entry) - {"distinct"}
        },
        **{name: entry for name, entry in details.items() if entry},
        "notes": evaluation.notes,
        "signature": results["signature"].iloc[0],
    }


def format_evaluation(evaluation: Evaluation) -> str:
    """Returns the summary as tables with their notes, for the terminal."""
    summary = summarise_evaluation(evaluation)
    noun = "synthetic studies" if summary["synthetic"] else "studies"
    intervals = ", with 95% intervals in brackets" if evaluation.results["low"].notna().any() else ""
    blocks = [f"{summary['studies']:,} {noun} (split: {summary['split']}){intervals}."]
    blocks.append(summary_table(summary).to_string())
    for titles in _CLASS_TABLES:
        table = _text_table(summary.get("classes", {})).reindex(list(titles)).dropna(how="all")
        if len(table):
            table = table.rename(titles).T
            blocks.append(table[(table != "").any(axis=1)].to_string())
    for column, entry in summary.get("by", {}).items():
        for run, scores in _runs_in(entry):
            p_values = pd.Series({name: f"{p:.3g}" for name, p in scores["p"].items()}, dtype=object)
            table = _text_table(scores["groups"]).assign(**{"p between": p_values}).fillna("")
            blocks.append(f"{run}, by {column}:\n{table.to_string()}")
    return "\n\n".join([*blocks, "\n".join(summary_notes(summary))])


def summary_table(summary: dict[str, Any]) -> pd.DataFrame:
    """Returns a summary's scores as text, with a column for the model and one for each floor."""
    return _text_table(summary["scores"])


def summary_notes(summary: dict[str, Any]) -> list[str]:
    """Returns the lines that go below a summary's table, the last of which is the signature."""
    scores = summary["scores"]
    notes = [f"{floor}: {meaning}" for floor, meaning in _DERIVED_FLOORS.items() if floor in scores]
    if "token_f1_frequent" in scores["model"]:
        notes.append(f"token_f1: frequent words are the {_FREQUENT_WORDS} of the vocabulary.")
    if "by" in summary:
        notes.append(
            f"p between: whether the groups score the same. A group of under {MIN_PATIENTS} patients takes "
            "no part, and a mean over classes covers only those that the group has. "
            f"{CASE_MIX_NOTE}"
        )
    return [*summary["notes"], *notes, f"Signature: {summary['signature']}"]


def _runs_in(entry: dict[str, Any]) -> list[tuple[str, dict[str, Any]]]:
    """Returns the model's part of a column's entry under `by`, and then its baseline's."""
    return [("model", entry), *((name, entry[name]) for name in entry if name not in ("groups", "p"))]


def _class_scores(results: pd.DataFrame) -> dict[str, Any]:
    """Returns, from one run's results, the scores of each class that `_CLASS_TABLES` shows."""
    shown = ["finding_cases", *(name for titles in _CLASS_TABLES for name in titles)]
    rows = results[(results["subset"] == "all") & (results["class"] != "") & results["metric"].isin(shown)]
    scores = {
        cls: {row.metric: _value_and_interval(row) for row in group.itertuples()}
        for cls, group in rows.groupby("class", sort=False)
    }
    studies = results.loc[(results["subset"] == "all") & (results["metric"] == "studies"), "value"].item()
    for entry in scores.values():
        if "finding_cases" in entry:
            entry["finding_frequency"] = {"value": entry["finding_cases"]["value"] / studies}
    return scores


def _group_scores(results: pd.DataFrame, column: str, metrics: Sequence[str]) -> dict[str, Any]:
    """Returns, from one run's results, the scores of each of a column's `groups`, and each score's `p`."""
    rows = results[results["subset"].str.startswith(f"{column}=") & (results["class"] == "")]
    groups = {}
    for subset, group in rows.groupby("subset"):
        scores = {row.metric: _value_and_interval(row) for row in group.itertuples()}
        names = [name for name in ("studies", *shown_scores(metrics), "distinct") if name in scores]
        groups[str(subset).removeprefix(f"{column}=")] = {name: scores[name] for name in names}
    tests = results[(results["class"] == column) & results["metric"].str.endswith(P_BETWEEN)]
    return {
        "groups": groups,
        "p": dict(zip(tests["metric"].str.removesuffix(P_BETWEEN), tests["value"], strict=True)),
    }


def _text_table(columns: dict[str, dict[str, dict[str, float]]]) -> pd.DataFrame:
    """Returns a table of text with a row for each score, given each column's scores."""
    cells = {
        name: {metric: _format_score(metric, numbers) for metric, numbers in scores.items()}
        for name, scores in columns.items()
    }
    return pd.DataFrame(cells).fillna("")


def _value_and_interval(row: Any) -> dict[str, float]:
    numbers = {"value": row.value, "low": row.low, "high": row.high}
    return {key: number for key, number in numbers.items() if not math.isnan(number)}


def _format_score(metric: str, numbers: dict[str, float]) -> str:
    if metric in _COUNTS:
        return f"{numbers['value']:,.0f}"
    interval = f" ({numbers['low']:.3f}, {numbers['high']:.3f})" if "low" in numbers else ""
    return f"{numbers['value']:.3f}{interval}"
