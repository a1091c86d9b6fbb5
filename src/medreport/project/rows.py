"""The tables' rows: what the plan says of each experiment, and what its runs and predictions showed."""

from statistics import fmean
from typing import Any

from medreport.files import read_json
from medreport.project.layout import Layout
from medreport.reporting.rows import Row


def read_rows(layout: Layout, plan: dict[str, Any], split: str) -> list[Row]:
    rows = []
    for row in plan["rows"]:
        seeds = plan["seeds"][row["name"]]
        files = (layout.prediction(row["name"], seed, split).with_suffix(".cost.json") for seed in seeds)
        cost = {}
        if costs := [found for file in files if file.exists() and (found := read_json(file))]:
            cost = {"parameters": costs[0]["parameters"], "seconds": fmean(each["seconds"] for each in costs)}
        note = " ".join(filter(None, [row["note"], _no_gain(layout, row["name"], seeds)]))
        fixed = {"tables": tuple(row["tables"]), "varied": tuple(map(tuple, row.get("varied", ())))}
        rows.append(Row(**{**row, **fixed, "note": note, **cost}))
    return rows


def _no_gain(layout: Layout, experiment: str, seeds: list[int]) -> str:
    gains = [read_json(layout.run(experiment, seed) / "run.json").get("gain") for seed in seeds]
    if not (lost := sum(gain is not None and gain <= 0 for gain in gains)):
        return ""
    where = f" with {lost} of {len(seeds)} seeds" if len(seeds) > 1 else ""
    return f"On validation it never beat the model that it started from{where}."
