"""`results.csv` -> tables, figures, `claims.csv`, and the files behind `dvc metrics` and `dvc plots`."""

import logging
from pathlib import Path
from typing import Any

import pandas as pd

from medreport.data.studies import read_studies
from medreport.files import replacing, write_json, write_text
from medreport.metrics.claims import UNSCORED
from medreport.metrics.comparisons import read_gaps
from medreport.metrics.results import read_results
from medreport.project.histories import lowest_shares, read_histories
from medreport.project.layout import Layout
from medreport.project.scored import Scored
from medreport.reporting.escape import spreadsheet
from medreport.reporting.options import Tables
from medreport.reporting.plans import further_columns
from medreport.reporting.scores import split_and_protocol
from medreport.reporting.write import write_joined, write_tables

HEADLINE = ["bleu4", "meteor", "rouge_l", "cider", "cider_shuffled", "clinical_f1_macro", "distinct"]
FOLLOWED = ["nll", "image_gain", "bleu4", "cider", "clinical_f1_macro"]
CURVES = ["run", "epoch", "loss", "validation", "val_distinct"]

log = logging.getLogger(__name__)


def run(layout: Layout) -> None:
    scored = draw(layout)
    folders = {path.parent.name: path.parent for path in sorted(Path("reports").glob("*/results.csv"))}
    drawn = scored.dataset.synthetic
    write_joined(
        {name: read_results(folder / layout.results.name) for name, folder in folders.items()},
        scored.rows,
        Path("reports", "joined"),
        synthetic=[name for name in folders if (drawn if name == layout.dataset else name == "demo")],
        settings=scored.settings,
        metrics=scored.metrics,
        gaps={name: read_gaps(folder / layout.gaps.name) for name, folder in folders.items()},
    )


def draw(layout: Layout, first: str = "token_mixer_table4") -> Scored:
    """All that is this data set's alone. It prints the table `first`, then those that decide or choose."""
    plan = layout.plan("tables")
    scored, histories = Scored(layout, plan), read_histories(layout, plan)
    write_text(layout.reports / "curves.csv", histories.reindex(columns=CURVES).round(5).to_csv(index=False))
    _write_metrics(scored.results, scored.settings, layout, plan)
    _write_validation(scored.results, scored.settings, layout, plan)
    for metric, klass in scored.verdicts.loc[scored.verdicts["note"] == UNSCORED, ["metric", "class"]].values:
        log.warning(
            "A claim in %s has no verdict, since that was not scored for both sides.",
            f"{metric} {klass}".strip(),
        )
    verdicts = scored.verdicts.map(lambda cell: spreadsheet(cell) if isinstance(cell, str) else cell)
    write_text(
        layout.reports / "claims.csv", verdicts.to_csv(index=False, float_format="%.10g", lineterminator="\n")
    )
    shown = [] if all(row.grid for row in scored.rows) else [first]
    seeded = (scored.verdicts["seeds"] > 1).any()  # one seed decides no claim
    shown += [table.name for table in scored.further if seeded or table.name != "claims"]
    text = write_tables(
        scored.results,
        scored.rows,
        read_studies(layout.studies),
        layout.reports / "tables",
        dataset=layout.dataset,
        synthetic=plan["synthetic"],
        size=plan["size"],
        settings=scored.settings,
        curriculum=lowest_shares(histories),
        metrics=scored.metrics,
        gaps=scored.gaps,
        further=scored.further,
        shown=shown,
    )
    print(f"Every table is in {layout.reports / 'tables'}.\n\n{text}")
    return scored


def _write_metrics(results: pd.DataFrame, settings: Tables, layout: Layout, plan: dict[str, Any]) -> None:
    """One file per experiment, so that `dvc metrics show` gives each a row. Seeds are averaged."""
    split, protocol = split_and_protocol(results, layout.dataset, settings)
    shown = results.query("split == @split and protocol == @protocol and subset == 'all'")
    shown = shown[shown["metric"].isin([*HEADLINE, *(each.key for each in further_columns(plan["metrics"]))])]
    scored_on = f"{'synthetic ' if plan['synthetic'] else ''}{split}, {protocol}"
    with replacing(layout.reports / "metrics") as folder:
        for experiment, own in shown.groupby("experiment"):
            means = own.groupby("metric")["value"].mean().dropna().round(4)
            write_json(folder / f"{experiment}.json", {"scored_on": scored_on, **means})


def _write_validation(results: pd.DataFrame, settings: Tables, layout: Layout, plan: dict[str, Any]) -> None:
    """The columns of `dvc exp show`. People choose among trials by them, so they are never test scores."""
    names = [row["name"] for row in plan["rows"]]
    name = settings.follow if settings.follow in names else names[-1]
    shown = results[(results["experiment"] == name) & (results["split"] == "val")]
    shown = shown[shown["protocol"] == split_and_protocol(results, layout.dataset, settings)[1]]
    means = shown[shown["subset"] == "all"].groupby("metric")["value"].mean().reindex(FOLLOWED).dropna()
    about = f"{name}, {'synthetic ' * plan['synthetic']}val"
    write_json(layout.reports / "validation.json", {"scores_of": about, **means.round(4)})
