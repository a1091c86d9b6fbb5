"""Writes the tables, the figures, `claims.csv`, and the files behind `dvc metrics` and `dvc plots`."""

import logging
from dataclasses import replace
from pathlib import Path

import pandas as pd

from medreport.files import atomic_write, write_json, write_text
from medreport.metrics.evaluation.claims import UNSCORED_NOTE, Verdicts
from medreport.metrics.evaluation.comparisons import read_gaps
from medreport.metrics.evaluation.results import read_results
from medreport.project.description import Presentation, read_description, write_presentation
from medreport.project.histories import CURVES_FILE, lowest_shares
from medreport.project.layout import Layout
from medreport.project.results import ProjectResults, TablesPlan
from medreport.reporting.columns import extra_metric_columns
from medreport.reporting.curves import loss_parts
from medreport.reporting.escape import spreadsheet
from medreport.reporting.paper_tables import overall_spec, with_metrics
from medreport.reporting.scores import Dataset
from medreport.reporting.write import write_joined, write_tables

DVC_METRICS = [
    "bleu4", "length_ratio", "meteor", "rouge_l", "cider", "cider_shuffled", "clinical_f1_macro", "distinct",
]  # fmt: skip
DVC_EXP_METRICS = ["nll", "image_gain", "bleu4", "cider", "clinical_f1_macro"]
CURVE_COLUMNS = ["run", "epoch", "loss", "validation", "val_distinct", "experiment", "seed", "select", "kept"]

log = logging.getLogger(__name__)


def run(layout: Layout) -> None:
    """Writes this data set's tables, and then those that join all the project's data sets."""
    project = write_dataset_tables(layout)
    _write_joined_tables(project)


def write_dataset_tables(layout: Layout, first: str = "token_mixer_table4") -> ProjectResults:
    """Writes one data set's tables. It prints the table `first`, then those of claims, grids and folds."""
    project = ProjectResults(layout, layout.read_plan("tables", TablesPlan))
    curves = project.histories.reindex(columns=[*CURVE_COLUMNS, *loss_parts(project.histories).values()])
    write_text(layout.reports / CURVES_FILE, curves.round(5).to_csv(index=False))
    _write_dvc_metrics(project, layout.reports / "metrics")
    _write_validation_scores(project, layout.reports / "validation.json")
    _write_claims(project.claims, layout.reports / "claims.csv")

    printed = [] if all(row.grid for row in project.rows) else [first]
    has_verdicts = (project.claims["seeds"] > 1).any()  # One seed decides no claim.
    printed += [table.name for table in project.selection_tables if has_verdicts or table.name != "claims"]
    text = write_tables(
        project.results,
        project.rows,
        project.studies,
        layout.reports / "tables",
        dataset=project.dataset,
        settings=project.settings,
        curriculum=lowest_shares(project.histories),
        metrics=project.metrics,
        verdicts=project.verdicts,
        further=project.selection_tables,
        shown=printed,
    )
    write_presentation(layout, _presentation(project))
    print(f"Every table is in {layout.reports / 'tables'}.\n\n{text}")
    return project


def _presentation(project: ProjectResults) -> Presentation:
    """Returns what `medreport table` and `medreport figure` need. Of the settings, that is the method."""
    experiments = tuple(replace(row, settings={"method": row.settings["method"]}) for row in project.rows)
    columns = with_metrics(overall_spec(experiments), project.metrics).columns
    return Presentation(project.dataset, project.verdicts.design, experiments, columns, project.settings)


def _write_joined_tables(project: ProjectResults) -> None:
    """Writes `reports/joined` from every `results.csv` in the project, with the current data set's rows."""
    results, verdicts = {}, {}
    for path in sorted(Path("reports").glob("*/results.csv")):
        layout = Layout(path.parent.name)
        if description := read_description(layout):
            dataset, design = description
        else:
            dataset = Dataset(layout.dataset, layout.dataset == "demo")
            design = replace(project.verdicts.design, claims=())
        results[dataset] = read_results(path)
        verdicts[dataset] = Verdicts(read_gaps(layout.gaps), design)
    out = Path("reports", "joined")
    write_joined(
        results, project.rows, out, settings=project.settings, metrics=project.metrics, verdicts=verdicts
    )


def _write_claims(claims: pd.DataFrame, path: Path) -> None:
    """Writes the claims with their verdicts, and warns of any that could not be judged."""
    for metric, class_name in claims.loc[claims["note"] == UNSCORED_NOTE, ["metric", "class"]].values:
        score = f"{metric} {class_name}".strip()
        log.warning("A claim in %s has no verdict, since that was not scored for both sides.", score)
    escaped = claims.map(lambda cell: spreadsheet(cell) if isinstance(cell, str) else cell)
    write_text(path, escaped.to_csv(index=False, float_format="%.10g", lineterminator="\n"))


def _write_dvc_metrics(project: ProjectResults, out: Path) -> None:
    """Writes one file per experiment, so that `dvc metrics show` gives each a row. Seeds are averaged."""
    metrics = [*DVC_METRICS, *(column.key for column in extra_metric_columns(project.metrics))]
    results = _overall_results(project, project.split)
    scored_on = f"{_split_title(project, project.split)}, {project.protocol}"
    with atomic_write(out) as folder:
        for experiment, scores in results[results["metric"].isin(metrics)].groupby("experiment"):
            means = scores.groupby("metric")["value"].mean().dropna().round(4)
            write_json(folder / f"{experiment}.json", {"scored_on": scored_on, **means})


def _write_validation_scores(project: ProjectResults, path: Path) -> None:
    """Writes the columns of `dvc exp show`. People choose trials by them, so they are never test scores."""
    names = [row.name for row in project.rows]
    followed = project.settings.follow if project.settings.follow in names else names[-1]
    results = _overall_results(project, "val")
    means = results[results["experiment"] == followed].groupby("metric")["value"].mean()
    scores = means.reindex(DVC_EXP_METRICS).dropna().round(4)
    write_json(path, {"scores_of": f"{followed}, {_split_title(project, 'val')}", **scores})


def _overall_results(project: ProjectResults, split: str) -> pd.DataFrame:
    """Returns the scores on all the studies of a split, under the tables' protocol."""
    results = project.results
    return results[
        (results["split"] == split) & (results["protocol"] == project.protocol) & (results["subset"] == "all")
    ]


def _split_title(project: ProjectResults, split: str) -> str:
    return f"synthetic {split}" if project.dataset.synthetic else split
