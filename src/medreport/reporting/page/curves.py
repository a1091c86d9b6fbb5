"""Learning curves, as a small pair of charts for each experiment."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from medreport.metrics.registry import METRICS, titles
from medreport.reporting.page.axes import Axis
from medreport.reporting.rows import Row

Points = list[tuple[float, float]]  # epoch and value


@dataclass(frozen=True)
class Chart:
    title: str
    axis: Axis
    lines: list[Points]  # one for each seed
    kept: Points
    baseline: Points


@dataclass(frozen=True)
class Curves:
    row: Row
    epochs: Axis
    charts: list[Chart]


def learning_curves(histories: pd.DataFrame, rows: Sequence[Row], baseline: str | None) -> list[Curves]:
    """Runs that select on one metric share its axis; a ceiling has its own. Losses are not comparable."""
    table = histories.reindex(columns=["experiment", "seed", "epoch", "select", "kept", "loss", "validation"])
    ceilings = [row.name for row in rows if row.ceiling]
    curves = []
    for row in rows:
        own = table[table["experiment"] == row.name]
        if own.empty:
            continue
        select = own["select"].iloc[0]
        alike = table[(table["select"] == select) & ~table["experiment"].isin(ceilings)]
        alike = own if row.ceiling else alike
        compared = alike[(alike["experiment"] == baseline) & (row.name != baseline)]
        means = compared.astype({"validation": float}).groupby("epoch", as_index=False)["validation"].mean()
        score = Chart(
            f"Validation {titles(METRICS).get(select, select)}",
            Axis((value for _, value in _points(alike, "validation")), steps=3),
            _lines(own, "validation"),
            _points(own[own["kept"].astype(bool)], "validation"),
            _points(means[means["epoch"] <= own["epoch"].max()], "validation"),
        )
        losses = (value for _, value in _points(own, "loss"))
        loss = Chart("Training loss", Axis(losses, steps=3), _lines(own, "loss"), [], [])
        epochs = Axis([0, own["epoch"].max()], whole=True)
        curves.append(Curves(row, epochs, [chart for chart in (score, loss) if chart.lines]))
    return curves


def _lines(table: pd.DataFrame, column: str) -> list[Points]:
    return [points for _, run in table.groupby("seed") if (points := _points(run, column))]


def _points(table: pd.DataFrame, column: str) -> Points:
    """A continued run's epoch 0 has no loss, and an epoch may lack a score."""
    pairs = table[["epoch", column]].to_numpy(float)
    return [(epoch, value) for epoch, value in pairs[np.isfinite(pairs[:, 1])].tolist()]
