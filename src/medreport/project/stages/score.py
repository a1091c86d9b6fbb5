"""Predictions -> `results.csv`."""

from itertools import product

import pandas as pd

from medreport.data.studies import read_studies
from medreport.metrics.results import score_runs, write_results
from medreport.metrics.scoring import Scoring
from medreport.project.layout import Layout
from medreport.settings import build


def run(layout: Layout) -> None:
    plan = layout.plan("score")
    scoring = build(Scoring, plan["scoring"], "scoring")
    predictions = {}
    for name, seeds in plan["seeds"].items():
        for key in product([name], seeds, scoring.splits):
            table = pd.read_parquet(layout.prediction(*key))
            predictions[key] = table.assign(reference=table["reference"].map(list))
    results = score_runs(
        predictions,
        read_studies(layout.studies),
        scoring,
        labeller=plan["labeller"],
        r2gen_max_length=plan["max_length"],
        r2gen_min_count=plan["min_count"],
    )
    write_results(results, layout.results)
