"""Works out what each chart of the report page shows. `templates/charts.html` draws them.

Values are placed along an axis in percent, so a chart takes any width while its text keeps its size. Most
charts give each experiment a row, which stays legible however many there are.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd
from matplotlib.ticker import MaxNLocator

from medreport.metrics import registry
from medreport.metrics.probabilities import BINS
from medreport.reporting.curves import loss_parts, settled_values
from medreport.reporting.figures import MixingCurve, mixing_curve
from medreport.reporting.page.ranking import METRIC_TITLES, group_experiments, headline_metrics, rank
from medreport.reporting.scores import Key, ResultSet
from medreport.reporting.table import Cell, ExperimentInfo

Points = list[tuple[float, float]]  # Each point is an epoch and a value.

_PAIRED_METRICS = ("bleu4", "cider")  # The charts of subsets and of exposure bias show these.


class Axis:
    """A linear axis between two round numbers that enclose all the `values` that are not None."""

    def __init__(self, values: Iterable[float | None], steps: int = 4, *, integer: bool = False) -> None:
        known = [value for value in values if value is not None] or [0]
        low, high = min(known), max(known)
        if high - low < 1e-4:
            high = low + (1 if integer else 0.1)
        ticks = MaxNLocator(steps, steps=[1, 2, 2.5, 5, 10], integer=integer).tick_values(low, high)
        self._low, self._high = ticks[0], ticks[-1]
        self.ticks = [(self.position(tick), f"{round(tick, 10):zg}") for tick in ticks]

    def position(self, value: float) -> float:
        """Returns how far along the axis a value lies, in percent."""
        return round(float(100 * (value - self._low) / (self._high - self._low)), 2)

    def contains(self, *values: float | None) -> bool:
        """Returns whether all the values that are not None lie on the axis."""
        return all(value is None or 0 <= self.position(value) <= 100 for value in values)


class SquareRootAxis(Axis):
    """An axis from 0 to 1 on a square-root scale, which spreads out small probabilities."""

    def __init__(self) -> None:
        self.ticks = [(self.position(tick), f"{tick:g}") for tick in (0, 0.25, 1)]

    def position(self, value: float) -> float:
        """Returns how far along the axis a probability lies, in percent."""
        return round(100 * value**0.5, 2)


@dataclass(frozen=True)
class LineChart:
    """An experiment's loss or validation score against the epoch."""

    title: str
    axis: Axis
    lines: list[Points]  # Each seed has a line.
    kept: Points  # These mark the checkpoints that were kept.
    baseline: Points  # This is the mean over the baseline's seeds.


@dataclass(frozen=True)
class LearningCurves:
    """An experiment's charts of its validation score and its loss, which share an axis of epochs."""

    experiment: ExperimentInfo
    epochs: Axis
    charts: list[LineChart]
    parts: list[LineChart]  # If the loss has several named parts, each has a chart.


class Dot(NamedTuple):
    """An experiment's score in a dot chart, and a second score that is drawn beside it as a ring."""

    cell: Cell
    ring: float | None


@dataclass(frozen=True)
class DotPanel:
    """One metric's panel of a dot chart."""

    title: str
    axis: Axis
    dots: dict[ExperimentInfo, Dot]
    floor: float | None  # A line is ruled at this score of the best floor.


@dataclass(frozen=True)
class DotChart:
    """A chart with a row for each experiment, under the heading of its group, and a panel for each metric."""

    groups: dict[str, list[ExperimentInfo]]
    panels: list[DotPanel]


@dataclass(frozen=True)
class MixingPanel:
    """One metric's panel of the chart of scores against λ."""

    title: str
    axis: Axis
    curve: MixingCurve


@dataclass(frozen=True)
class FindingGrid:
    """A heat map of each experiment's F1 for each class of finding."""

    support: dict[str, int]  # This counts each class's positive studies, commonest first.
    absent: list[str]  # No reference has these classes, so they have no column.
    groups: dict[str, list[ExperimentInfo]]
    cells: dict[ExperimentInfo, list[Cell | None]]  # These are in the order of `support`.


@dataclass(frozen=True)
class ReliabilityDiagram:
    """How well one experiment's probabilities of one finding are calibrated."""

    name: str
    cases: int  # This many studies have the finding.
    auc: Cell
    bins: list[tuple[float, Cell]]  # Each has its mean probability, and the share that has the finding.


class Calibration(NamedTuple):
    """An experiment's mean AUC, and its reliability diagram for each finding, commonest first."""

    mean_auc: Cell
    diagrams: list[ReliabilityDiagram]


def overview_chart(scores: ResultSet, experiments: Sequence[ExperimentInfo]) -> DotChart | None:
    """Returns the chart of the headline scores, each beside its shuffled floor and the best floor."""
    keys = {METRIC_TITLES[name]: (Key(name), Key(f"{name}_shuffled")) for name in headline_metrics(scores)}
    return _dot_chart(scores, experiments, keys, show_floor=True)


def subset_chart(scores: ResultSet, experiments: Sequence[ExperimentInfo]) -> DotChart | None:
    """Returns the chart of the scores on abnormal studies, beside those on normal ones."""
    keys = {METRIC_TITLES[name]: (Key(name, "abnormal"), Key(name, "normal")) for name in _PAIRED_METRICS}
    return _dot_chart(scores, experiments, keys, needs_ring=True)


def token_f1_chart(scores: ResultSet, experiments: Sequence[ExperimentInfo]) -> DotChart | None:
    """Returns the chart of token F1 on infrequent words, beside that on frequent ones."""
    keys = {
        f"Frequent: {share}": (
            Key("token_f1_infrequent", class_name=share),
            Key("token_f1_frequent", class_name=share),
        )
        for share in scores.class_names("token_f1_infrequent")
    }
    return _dot_chart(scores, experiments, keys)


def exposure_chart(scores: ResultSet, experiments: Sequence[ExperimentInfo]) -> DotChart | None:
    """Returns the chart of the free-running scores, beside the teacher-forced ones."""
    keys = {METRIC_TITLES[name]: (Key(name), Key(f"{name}_teacher_forced")) for name in _PAIRED_METRICS}
    return _dot_chart(scores, experiments, keys, needs_ring=True)


def mixing_panels(scores: ResultSet, experiments: Sequence[ExperimentInfo]) -> list[MixingPanel]:
    """Returns a panel for each headline metric that was scored at two or more fixed values of λ."""
    panels = []
    for metric in headline_metrics(scores):
        if curve := mixing_curve(scores, experiments, metric):
            values = [value for cell in curve.points.values() for value in (cell.value, cell.low, cell.high)]
            values += [value for _, value in curve.levels]
            panels.append(MixingPanel(METRIC_TITLES[metric], Axis(values, steps=6), curve))
    return panels


def finding_grid(scores: ResultSet, experiments: Sequence[ExperimentInfo]) -> FindingGrid | None:
    """Returns the heat map of F1 by finding, or None if no reference was found to have any."""
    support = scores.class_support()
    present = {name: count for name, count in support.items() if count}
    if not present:
        return None
    cells = {
        experiment: [scores.cell(experiment.name, Key("clinical_f1", class_name=name)) for name in present]
        for experiment in experiments
    }
    absent = [name for name in support if name not in present]
    return FindingGrid(present, absent, group_experiments(experiments), cells)


def calibration_charts(
    scores: ResultSet, experiments: Sequence[ExperimentInfo]
) -> dict[ExperimentInfo, Calibration]:
    """Returns the calibration of each experiment that gives probabilities of the findings."""
    findings = scores.class_names("finding_cases")
    calibrations = {}
    for experiment in experiments:
        if mean_auc := scores.cell(experiment.name, Key("finding_auc")):
            diagrams = filter(None, (_reliability_diagram(scores, experiment, name) for name in findings))
            calibrations[experiment] = Calibration(mean_auc, sorted(diagrams, key=lambda item: -item.cases))
    return calibrations


def learning_curves(
    histories: pd.DataFrame, experiments: Sequence[ExperimentInfo], baseline: str | None
) -> list[LearningCurves]:
    """Returns the learning curves of each experiment that has a history.

    Every chart has its own axis, which spans the later epochs, so that no other run can flatten it.
    """
    required = ["experiment", "seed", "epoch", "select", "kept", "loss", "validation"]
    histories = histories.reindex(columns=list(dict.fromkeys([*required, *histories.columns])))
    baseline_runs = histories[histories["experiment"] == baseline]
    curves = []
    for experiment in experiments:
        history = histories[histories["experiment"] == experiment.name]
        if history.empty:
            continue
        is_compared = experiment.name != baseline and not experiment.ceiling
        score = _validation_chart(history, baseline_runs if is_compared else baseline_runs[:0])
        charts = [chart for chart in (score, _loss_chart("Training loss", history, "loss")) if chart.lines]
        parts = [
            _loss_chart(f"Loss: {name}", history, column) for name, column in loss_parts(history).items()
        ]
        epochs = Axis([0, history["epoch"].max()], integer=True)
        curves.append(LearningCurves(experiment, epochs, charts, parts if len(parts) > 1 else []))
    return curves


def _validation_chart(history: pd.DataFrame, baseline_runs: pd.DataFrame) -> LineChart:
    """Returns the chart of the validation score by which an experiment's checkpoints were selected.

    The mean of the baseline's runs is drawn too, if they were selected by the same score.
    """
    metric = history["select"].iloc[0]
    is_drawn = (baseline_runs["select"] == metric) & (baseline_runs["epoch"] <= history["epoch"].max())
    baseline_runs = baseline_runs[is_drawn].astype({"validation": float})
    return LineChart(
        title=f"Validation {registry.headline_titles(registry.METRICS).get(metric, metric)}",
        axis=Axis(settled_values(pd.concat([history, baseline_runs]), "validation"), steps=3),
        lines=_seed_lines(history, "validation"),
        kept=_points(history[history["kept"].astype(bool)], "validation"),
        baseline=_points(baseline_runs.groupby("epoch", as_index=False)["validation"].mean(), "validation"),
    )


def _loss_chart(title: str, history: pd.DataFrame, column: str) -> LineChart:
    axis = Axis(settled_values(history, column), steps=3)
    return LineChart(title, axis, _seed_lines(history, column), kept=[], baseline=[])


def _seed_lines(history: pd.DataFrame, column: str) -> list[Points]:
    """Returns a column's points for each seed that has any."""
    return [points for _, run in history.groupby("seed") if (points := _points(run, column))]


def _points(history: pd.DataFrame, column: str) -> Points:
    """Returns a column's value at each epoch that has one. A continued run has no loss at epoch 0."""
    pairs = history[["epoch", column]].to_numpy(float)
    return [(epoch, value) for epoch, value in pairs[np.isfinite(pairs[:, 1])].tolist()]


def _reliability_diagram(
    scores: ResultSet, experiment: ExperimentInfo, finding: str
) -> ReliabilityDiagram | None:
    """Returns an experiment's diagram for one finding, or None if it has no AUC for that finding."""

    def cell(metric: str) -> Cell | None:
        return scores.cell(experiment.name, Key(f"finding_{metric}", class_name=finding))

    auc = cell("auc")
    cases = cell("cases")
    if not (auc and cases):
        return None
    bins = []
    for number in range(1, len(BINS)):
        probability = cell(f"probability_bin{number}")
        frequency = cell(f"frequency_bin{number}")
        if probability and frequency:
            bins.append((probability.value, frequency))
    return ReliabilityDiagram(finding, round(cases.value), auc, bins)


def _dot_chart(
    scores: ResultSet,
    experiments: Sequence[ExperimentInfo],
    keys: Mapping[str, tuple[Key, Key]],
    *,
    needs_ring: bool = False,
    show_floor: bool = False,
) -> DotChart | None:
    """Returns a dot chart, or None if it would be empty.

    `keys` has the dot's score and the ring's for each panel, by its title. With `needs_ring`, an experiment
    is shown only if it has both. With `show_floor`, a line is ruled at the best floor.
    """
    panels = []
    for title, (dot_key, ring_key) in keys.items():
        dots = {}
        for experiment in experiments:
            cell = scores.cell(experiment.name, dot_key)
            ring = scores.cell(experiment.name, ring_key)
            if cell and (ring or not needs_ring):
                dots[experiment] = Dot(cell, ring.value if ring else None)
        if not dots:
            continue
        # On real data a ceiling is so high that it would squeeze every other row against the left edge.
        spanned = [dot for experiment, dot in dots.items() if not experiment.ceiling] or dots.values()
        axis = Axis(
            value for dot in spanned for value in (dot.cell.value, dot.cell.low, dot.cell.high, dot.ring)
        )
        floors = rank(scores, experiments, dot_key, "floor") if show_floor else []
        panels.append(DotPanel(title, axis, dots, floors[0].cell.value if floors else None))
    shown = [experiment for experiment in experiments if any(experiment in panel.dots for panel in panels)]
    return DotChart(group_experiments(shown), panels) if panels else None
