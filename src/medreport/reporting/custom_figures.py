"""Draws the figures of `medreport figure`, each as wide as one column of a paper."""

import io
import logging
import textwrap
from collections.abc import Callable, Sequence
from functools import partial
from itertools import cycle

import matplotlib.style
import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from medreport.errors import MedreportError
from medreport.metrics.registry import METRICS, headline_titles
from medreport.reporting.curves import loss_parts, settled_values
from medreport.reporting.escape import one_line
from medreport.reporting.figures import PALETTE, STYLE
from medreport.reporting.scores import Dataset, Key, ResultSet, split_title
from medreport.reporting.table import Column, ExperimentInfo

Drawing = Callable[[Figure], None]

# For each format, this takes the date out of the file, so that the same results give the same bytes.
FORMATS: dict[str, dict[str, None]] = {"pdf": {"CreationDate": None}, "svg": {"Date": None}, "png": {}}
MAX_SERIES = len(PALETTE)
_WIDTH = 3.3  # This and every height are in inches.
_MAX_HEIGHT = 8.5
_MAX_SQUEEZE = 0.7  # To fit a page, a figure may shrink to this share of its height.
_PAPER_STYLE = {
    "font.size": 8,
    "axes.titlesize": 8,
    "pdf.fonttype": 42,  # Publishers refuse the default, Type 3.
    "svg.hashsalt": "medreport",
}
_MARKERS = "osD^v<>"  # They tell the series apart in print, without colour.
_DASHES = ("-", "--", "-.", ":")

log = logging.getLogger(__name__)


def render_figure(draw: Drawing, file_format: str, dataset: Dataset) -> bytes:
    """Returns the file of a drawing, in our style whatever the user's own is."""
    stream = io.BytesIO()
    with matplotlib.style.context(["default", STYLE, _PAPER_STYLE]):
        figure = Figure(layout="constrained", dpi=300)
        draw(figure)
        if (height := figure.get_figheight()) > _MAX_HEIGHT:
            figure.set_figheight(max(_MAX_HEIGHT, _MAX_SQUEEZE * height))
        if figure.get_figheight() > _MAX_HEIGHT:
            log.warning("The figure is taller than a page. Name fewer experiments or scores.")
        if dataset.synthetic:
            figure.suptitle("Synthetic data", fontsize=7, color="0.4")
        figure.savefig(stream, format=file_format, metadata=FORMATS[file_format])
    return stream.getvalue()


def curves(histories: pd.DataFrame, experiments: Sequence[ExperimentInfo], *, losses: bool) -> Drawing:
    """Returns the drawing of the validation score by epoch. With `losses`, each part of the loss follows."""
    histories = histories[histories["experiment"].isin([experiment.name for experiment in experiments])]
    if histories.empty:
        raise MedreportError("None of these experiments is trained in epochs, so there is no learning curve.")
    if absent := [each.name for each in experiments if each.name not in set(histories["experiment"])]:
        log.warning("Left out, for lack of a learning curve: %s.", ", ".join(absent))
    titles = headline_titles(METRICS)
    panels = [
        (f"Validation {titles.get(metric, metric)}", runs, "validation")
        for metric, runs in histories.groupby("select", sort=False)
    ]
    if losses:
        panels += [(f"Loss: {name}", histories, column) for name, column in loss_parts(histories).items()]

    def draw(figure: Figure) -> None:
        figure.set_size_inches(_WIDTH, 0.7 + 0.08 * len(experiments) + 1.3 * len(panels))
        all_axes = figure.subplots(len(panels), sharex=True, squeeze=False)[:, 0]
        for axes, (title, runs, column) in zip(all_axes, panels, strict=True):
            _draw_curves(axes, runs, column, experiments)
            axes.set_ylabel(one_line(title))
        all_axes[-1].set_xlabel("Epoch")
        all_axes[-1].xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        _add_legend(figure)

    return draw


def gaps(scores: ResultSet, experiments: Sequence[ExperimentInfo], columns: Sequence[Column]) -> Drawing:
    """Returns the drawing of each experiment's gap to `scores.baseline`, with a panel for each score."""
    panels = {}
    for column in columns:
        cells = {each: scores.cell(each.name, Key(column.key)) for each in experiments if each.is_ranked}
        if verdicts := {each: cell.verdict for each, cell in cells.items() if cell and cell.verdict}:
            panels[column] = verdicts
    if not panels:
        raise MedreportError(
            "None of these experiments was tested against another in these scores. Include the baseline "
            "(scoring.baseline), or two experiments that a claim compares."
        )
    baseline = next(each.display_name for each in experiments if each.name == scores.baseline)

    def draw(figure: Figure) -> None:
        heights = [0.3 + 0.17 * len(verdicts) for verdicts in panels.values()]
        figure.set_size_inches(_WIDTH, 0.6 + sum(heights) + 0.2 * len(panels))
        all_axes = figure.subplots(len(panels), height_ratios=heights, squeeze=False)[:, 0]
        for axes, (column, verdicts) in zip(all_axes, panels.items(), strict=True):
            axes.axvline(0, color="0.5", linewidth=0.8)
            for place, verdict in enumerate(verdicts.values()):
                axes.hlines(place, *verdict.gap.interval, color=PALETTE[0])
                fill = PALETTE[0] if verdict.change else "white"
                axes.plot(verdict.gap.gap, place, "o", color=PALETTE[0], markerfacecolor=fill, markersize=4)
            _label_rows(axes, [each.display_name for each in verdicts])
            axes.xaxis.set_major_locator(MaxNLocator(4))
            axes.set_title(one_line(column.title) + ("" if column.higher_is_better else " (lower is better)"))
        label = f"Gap to {baseline} on the {split_title(scores.split)}, with its 95% interval."
        if any(verdict.gap.seeds == 1 for verdicts in panels.values() for verdict in verdicts.values()):
            label += " With one seed, that leaves out the luck of training."
        figure.supxlabel(textwrap.fill(one_line(f"{label} Filled: significant."), 58), fontsize=7)

    return draw


def findings(scores: ResultSet, experiments: Sequence[ExperimentInfo]) -> Drawing:
    """Returns the drawing of each experiment's F1 for every class that some reference has."""
    support = {name: count for name, count in scores.class_support().items() if count}
    if not support:
        raise MedreportError(
            "No finding was scored. That needs a labeller, and `clinical` in scoring.metrics."
        )
    return partial(_draw_findings, scores, experiments, support)


def _draw_findings(
    scores: ResultSet, experiments: Sequence[ExperimentInfo], support: dict[str, int], figure: Figure
) -> None:
    figure.set_size_inches(_WIDTH, 0.8 + len(support) * (0.14 + 0.06 * len(experiments)))
    axes = figure.subplots()
    for index, experiment in enumerate(experiments):
        offset = 0.7 * ((index + 0.5) / len(experiments) - 0.5)
        colour, label = PALETTE[index], _series_label(experiment)
        for place, name in enumerate(support):
            if cell := scores.cell(experiment.name, Key("clinical_f1", class_name=name)):
                axes.plot(
                    cell.value,
                    place + offset,
                    _MARKERS[index],
                    color=colour,
                    ms=3,
                    label=label,
                    clip_on=False,
                )
                if cell.low is not None and cell.high is not None:
                    axes.hlines(place + offset, cell.low, cell.high, color=colour, linewidth=0.7)
    for place in range(0, len(support), 2):
        axes.axhspan(place - 0.5, place + 0.5, color="0.95", zorder=0, linewidth=0)
    _label_rows(axes, [f"{name} ({count:,})" for name, count in support.items()])
    axes.set_xlim(left=0, right=min(1, axes.get_xlim()[1]))
    axes.set_xlabel(f"F1 with its 95% interval,\n{split_title(scores.split)}")
    axes.set_ylabel("Finding (studies that have it)")
    _add_legend(figure)


def _draw_curves(axes: Axes, runs: pd.DataFrame, column: str, experiments: Sequence[ExperimentInfo]) -> None:
    """Draws each experiment's mean over its seeds, in a band from the lowest seed to the highest."""
    for experiment, colour, dashes in zip(experiments, PALETTE, cycle(_DASHES), strict=False):
        own = runs[runs["experiment"] == experiment.name].dropna(subset=column)
        if own.empty:
            continue
        by_epoch = own.groupby("epoch")[column].agg(["mean", "min", "max"])
        style = "." + dashes if len(by_epoch) < 3 else dashes  # A line alone would hardly show.
        axes.plot(
            by_epoch.index, by_epoch["mean"], style, color=colour, lw=1.1, label=_series_label(experiment)
        )
        axes.fill_between(
            by_epoch.index, by_epoch["min"], by_epoch["max"], color=colour, alpha=0.15, linewidth=0
        )
    values = settled_values(runs, column)
    if values and (margin := 0.08 * (max(values) - min(values))):
        axes.set_ylim(min(values) - margin, max(values) + margin)


def _series_label(experiment: ExperimentInfo) -> str:
    # Matplotlib hides a label that starts with an underscore, so each starts with a space.
    return " " + textwrap.fill(one_line(experiment.display_name), 24)


def _label_rows(axes: Axes, labels: Sequence[str]) -> None:
    """Names the rows of a dot plot, from the top down."""
    axes.set_yticks(range(len(labels)), [textwrap.fill(one_line(label), 26) for label in labels])
    axes.set_ylim(len(labels) - 0.5, -0.5)
    axes.tick_params(axis="y", length=0)


def _add_legend(figure: Figure) -> None:
    """Puts one legend under all the panels, with each series once."""
    handles: dict[str, Artist] = {}
    for axes in figure.axes:
        handles |= {label: handle for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)}
    figure.legend(
        handles.values(), handles, loc="outside lower center", ncols=2, fontsize=7, handletextpad=0.3
    )
