"""Logs whatever MLflow lacks of the current runs, those that DVC restored from its cache included."""

import re
import textwrap
from typing import TypedDict

import pandas as pd
from filelock import FileLock

from medreport.data.context import OTHER_IMAGES, PRIOR_COPY
from medreport.decoding.config import Search
from medreport.files import digest, file_digest, read_json, write_text
from medreport.metrics.evaluation.results import read_results
from medreport.metrics.registry import headline_titles, shown_scores
from medreport.project.dataset_plan import data_is_restricted, read_dataset_plan
from medreport.project.histories import read_epochs
from medreport.project.layout import Layout, in_temporary_copy, project_home
from medreport.settings import Values
from medreport.tracking.runs import Tracker

SAMPLE_REPORTS = 20
_TEXT_WIDTH = 72
# These are logged beside the scores of `scoring.metrics` and their floors.
DIAGNOSTICS_PATTERN = r"distinct|repetitive|cut_off|exposure_bias_.*"
# MLflow lists metrics by name, so the headline scores are logged once more, under names that sort first.
# Those names are short, as in `_test.bleu4`, since a column of its list of runs is narrow.
HEADLINE_SCORES = ("bleu4", "cider", "clinical_f1_macro")  # Other scores stand in for any that are missing.


class TrackPlan(TypedDict):
    """The settings of the track stage."""

    seeds: dict[str, list[int]]  # by experiment, like the next three
    splits_of: dict[str, list[str]]
    tags: dict[str, dict[str, str]]
    decodes: dict[str, Values]
    decode: Values  # the top level's
    metrics: list[str]
    evaluation: str  # a digest of the top level's decoding, the scoring settings and the labeller


def run(layout: Layout) -> None:
    """Logs the runs, and leaves a note of that. DVC runs the stage wherever the note is missing."""
    with FileLock(layout.tracked_note.with_suffix(".lock")):  # `medreport ui` may be logging them too.
        layout.tracked_note.unlink(missing_ok=True)
        _log_current_runs(layout)
        write_text(layout.tracked_note, _note(layout))


def is_tracked(layout: Layout) -> bool:
    """Returns whether this stage has run to its end here, on the present results."""
    return layout.tracked_note.exists() and layout.tracked_note.read_text(encoding="utf-8") == _note(layout)


def _note(layout: Layout) -> str:
    results = file_digest(layout.results)
    return f"The runs of the results {results} are in MLflow. Delete this, and `dvc repro` logs them again.\n"


def _log_current_runs(layout: Layout) -> None:
    """Logs each run, and the mean of each experiment's seeds, and marks them as the current ones."""
    plan = layout.read_plan("track", TrackPlan)
    results = _logged_results(read_results(layout.results), plan["metrics"])
    headline = _headline_results(results, plan["metrics"])
    results = pd.concat([headline, results])
    signatures = {f"signature.{row.split}.{row.protocol}": row.signature for row in results.itertuples()}
    signatures["headline_protocol"] = headline["protocol"].iloc[0]
    restricted = data_is_restricted(layout)
    tracker = Tracker(project_home())
    current = []
    for experiment, experiment_tags in plan["tags"].items():
        tags = experiment_tags | signatures
        scores = results[results["experiment"] == experiment]
        seeds = plan["seeds"][experiment]
        run_ids = [
            _log_run(tracker, layout, plan, experiment, seed, tags, scores, with_samples=not restricted)
            for seed in seeds
        ]
        current += run_ids
        if len(seeds) > 1:
            over_seeds = scores.groupby("name")["value"].agg(["mean", "std"])
            deviations = over_seeds["std"].drop(headline["name"], errors="ignore").dropna()
            summary = {**over_seeds["mean"], **deviations.add_suffix(".std")}
            record = read_json(layout.run(experiment, seeds[0]) / "run.json")
            current.append(tracker.group_seeds(run_ids, record, tags, summary))
    if not in_temporary_copy():  # A trial must leave the project's own runs alone.
        tracker.mark_current(layout.dataset, current)
        tracker.save_headline_view(list(headline["name"].unique()))
    count = sum(len(seeds) for seeds in plan["seeds"].values())
    print(f"MLflow holds the {count} current runs. `medreport ui` shows them.")


def _headline_results(results: pd.DataFrame, metrics: list[str]) -> pd.DataFrame:
    """Returns the rows of the few scores that are to come first, under one protocol, with their names."""
    scored = set(results["metric"])
    ranked = dict.fromkeys(name for name in (*HEADLINE_SCORES, *headline_titles(metrics)) if name in scored)
    names = [*list(ranked)[: len(HEADLINE_SCORES)], "distinct"]
    protocol = min(results["protocol"], key=lambda name: name != "strict")
    rows = results[results["metric"].isin(names) & (results["protocol"] == protocol)]
    return rows.assign(name="_" + rows["split"] + "." + rows["metric"]).sort_values("name")


def _logged_results(results: pd.DataFrame, metrics: list[str]) -> pd.DataFrame:
    """Returns the rows of `results.csv` that go to MLflow, with each score's name there as `name`."""
    floors = f"(_shuffled|_{OTHER_IMAGES}|_{PRIOR_COPY})?"
    pattern = "|".join([DIAGNOSTICS_PATTERN, *(re.escape(name) + floors for name in shown_scores(metrics))])
    overall = (results["subset"] == "all") & (results["class"] == "")
    logged = results[overall & results["metric"].str.fullmatch(pattern)].dropna(subset="value")
    return logged.assign(name=logged["split"] + "." + logged["protocol"] + "." + logged["metric"])


def _log_run(
    tracker: Tracker,
    layout: Layout,
    plan: TrackPlan,
    experiment: str,
    seed: int,
    tags: dict[str, str],
    results: pd.DataFrame,
    *,
    with_samples: bool,
) -> str:
    """Logs a run's settings, history and scores, and returns its id. `results` are its experiment's."""
    folder = layout.run(experiment, seed)
    record = read_json(folder / "run.json")
    history = read_epochs(folder)
    decode = plan["decodes"][experiment]
    evaluation = plan["evaluation"] if decode == plan["decode"] else digest([plan["evaluation"], decode])
    if in_temporary_copy() and tracker.get_tag(record, "evaluation") not in (None, evaluation):
        # The trial decodes or scores the same weights another way, and the project's run keeps its scores.
        record["fingerprint"] += evaluation
    tracker.drop_if_retrained(record, history)
    search = record["recipe"]["train"]["search"] | decode
    if search.get("length_bonus") == "auto":  # The tag shows the number that was fitted.
        fitted = read_json(layout.decode_settings(experiment, seed)).get("fitted", {})
        search["length_bonus"] = fitted.get("length_bonus", 0.0)
    decode_tag = ", ".join(f"{key}={value}" for key, value in Search(**search).in_use().items())
    run_id = tracker.open_run(record, tags | {"evaluation": evaluation, "decode": decode_tag})
    if with_samples:
        split = "val" if "val" in plan["splits_of"][experiment] else "test"
        samples = _sample_reports(layout, experiment, seed, split)
        tracker.log_table(run_id, samples, "sample_reports.json")
        tracker.log_text(run_id, _as_text(samples), "sample_reports.txt")
    scores = results[results["seed"] == seed].set_index("name")["value"]
    tracker.finish(run_id, history, {"best_epoch": record["best_epoch"], **scores})
    return run_id


def _sample_reports(layout: Layout, experiment: str, seed: int, split: str) -> pd.DataFrame:
    """Returns a run's first few reports for a split, each beside its reference."""
    synthetic = " (synthetic)" if read_dataset_plan(layout)["synthetic"] else ""
    studies = pd.read_parquet(layout.prediction(experiment, seed, split)).head(SAMPLE_REPORTS)
    # The UI lines runs up by the first column, and compares the second.
    return studies[["id", "prediction", "reference"]].assign(
        reference=studies["reference"].str[0], data=f"{layout.dataset}{synthetic}, {split} split"
    )


def _as_text(samples: pd.DataFrame) -> str:
    """Returns sample reports as text, each under its reference, in lines that fit a narrow window."""
    lines = [samples["data"].iloc[0]]
    for study in samples.itertuples():
        lines += ["", str(study.id)]
        for label, report in (("  reference:  ", study.reference), ("  prediction: ", study.prediction)):
            lines.append(textwrap.fill(f"{label}{report}", _TEXT_WIDTH, subsequent_indent=" " * len(label)))
    return "\n".join(lines) + "\n"
