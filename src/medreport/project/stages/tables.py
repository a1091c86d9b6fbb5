"""`results.csv` -> tables and figures, and the small files behind `dvc metrics show` and `dvc plots show`."""

from pathlib import Path
from typing import Any

import pandas as pd

from medreport.data.studies import read_studies
from medreport.files import replacing, write_json, write_text
from medreport.metrics.results import read_results
from medreport.project.histories import lowest_shares, read_histories
from medreport.project.layout import Layout
from medreport.project.rows import read_rows
from medreport.reporting.options import Tables
from medreport.reporting.plans import further_columns
from medreport.reporting.scores import split_and_protocol
from medreport.reporting.write import write_joined, write_tables

HEADLINE = ["bleu4", "meteor", "rouge_l", "cider", "cider_shuffled", "clinical_f1_macro", "distinct"]
CURVES = ["run", "epoch", "loss", "validation", "val_distinct"]


def run(layout: Layout) -> None:
    plan, results = layout.plan("tables"), read_results(layout.results)
    settings = Tables(**plan["tables"])
    rows = read_rows(layout, plan, split_and_protocol(results, layout.dataset, settings)[0])
    histories = read_histories(layout, plan)
    write_text(layout.reports / "curves.csv", histories.reindex(columns=CURVES).round(5).to_csv(index=False))
    _write_metrics(results, settings, layout, plan)
    text = write_tables(
        results,
        rows,
        read_studies(layout.studies),
        layout.reports / "tables",
        dataset=layout.dataset,
        synthetic=plan["synthetic"],
        size=plan["size"],
        settings=settings,
        curriculum=lowest_shares(histories),
        metrics=plan["metrics"],
    )
    every = {path.parent.name: read_results(path) for path in sorted(Path("reports").glob("*/results.csv"))}
    synthetic = [name for name in every if (plan["synthetic"] if name == layout.dataset else name == "demo")]
    write_joined(
        every,
        rows,
        Path("reports", "joined"),
        synthetic=synthetic,
        settings=settings,
        metrics=plan["metrics"],
    )
    print(f"Every table is in {layout.reports / 'tables'}.\n\n{text}")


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
