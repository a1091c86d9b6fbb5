"""The tables' rows: what the plan says of each experiment, and what its predictions cost."""

from statistics import fmean
from typing import Any

from medreport.files import read_json
from medreport.project.layout import Layout
from medreport.reporting.rows import Row


def read_rows(layout: Layout, plan: dict[str, Any], split: str) -> list[Row]:
    rows = []
    for row in plan["rows"]:
        files = (
            layout.prediction(row["name"], seed, split).with_suffix(".cost.json") for seed in plan["seeds"]
        )
        cost = {}
        if costs := [found for file in files if file.exists() and (found := read_json(file))]:
            cost = {"parameters": costs[0]["parameters"], "seconds": fmean(each["seconds"] for each in costs)}
        rows.append(Row(**{**row, "tables": tuple(row["tables"]), **cost}))
    return rows
