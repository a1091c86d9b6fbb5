"""Draws the figures as PNG bytes, which depend on their input alone."""

import io
import textwrap
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import matplotlib.style
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from medreport.files import digest
from medreport.reporting.columns import FREQUENT_DIVISORS
from medreport.reporting.escape import one_line
from medreport.reporting.paper_tables import MIXING_COMPARISONS
from medreport.reporting.scores import Dataset, Key, ResultSet
from medreport.reporting.table import Cell, ExperimentInfo

_MIXING_RATIO = "model.mixing_ratio"  # This setting fixes λ.
STYLE = {
    "text.parse_math": False,  # Titles are users' text, and may hold a dollar sign.
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
}
# These are Okabe and Ito's colours, which readers with colour blindness can tell apart.
_BLUE, _RED, _GREEN, _ORANGE, _PINK = "#0072B2", "#D55E00", "#009E73", "#E69F00", "#CC79A7"
PALETTE = (_BLUE, _RED, _GREEN, _PINK, _ORANGE, "#56B4E9", "black")
_SUBSET_COLOURS = {"all": "black", "normal": _BLUE, "abnormal": _RED}


class MixingCurve(NamedTuple):
    """A score against λ, the share of tokens that Token-Mixer takes from the other modality."""

    points: dict[float, Cell]  # These are by λ in percent, in rising order.
    levels: list[tuple[str, float]]  # Each is the label and the score of an experiment to compare with.
    seed_counts: list[int]  # The points are means of this many seeds.


def mixing_curve(scores: ResultSet, experiments: Sequence[ExperimentInfo], metric: str) -> MixingCurve | None:
    """Returns a metric's curve, or None unless it was scored at two or more fixed values of λ."""
    key = Key(metric)
    cells = {experiment: cell for experiment in experiments if (cell := scores.cell(experiment.name, key))}
    sweep = _find_mixing_sweep(list(cells))
    if len(sweep) < 2:
        return None
    return MixingCurve(
        points={percent: cells[sweep[percent]] for percent in sorted(sweep)},
        levels=[
            (one_line(experiment.display_name) + MIXING_COMPARISONS.get(experiment.name, ""), cell.value)
            for experiment, cell in cells.items()
            if (experiment.is_floor or experiment.name in MIXING_COMPARISONS)
            and experiment not in sweep.values()
        ],
        seed_counts=sorted({len(scores.seeds[experiment.name]) for experiment in sweep.values()}),
    )


def mixing_png(curve: MixingCurve, scores: ResultSet) -> bytes:
    """Returns the figure of BLEU-4 against a fixed λ."""
    counts = curve.seed_counts
    seeds = "A single seed." if counts == [1] else f"Means of {' or '.join(map(str, counts))} seeds."
    return _render_png(partial(_draw_mixing, curve), f"{seeds} {scores.describe()}")


def word_frequency_png(counts: Mapping[str, Sequence[int]], dataset: Dataset) -> bytes:
    """Returns the figure of word frequency by rank, and of the share of infrequent words.

    `counts` come from `DataStatistics.word_counts`. They are only numbers, so no word can reach the picture.
    """
    caption = f"Data set {dataset}, training split. The top of the vocabulary counts as frequent."
    return _render_png(partial(_draw_word_frequency, counts), caption)


def _find_mixing_sweep(experiments: Sequence[ExperimentInfo]) -> dict[float, ExperimentInfo]:
    """Returns the largest set of experiments whose models differ only in a fixed λ, by λ in percent.

    Where two have the same model and the same λ, as a run and its continuation do, the first is taken.
    """
    sweeps: dict[str, dict[float, ExperimentInfo]] = {}
    for experiment in experiments:
        model = {
            key: value
            for key, value in experiment.settings.items()
            if key == "method" or key.startswith("model.")
        }
        ratio = model.pop(_MIXING_RATIO, None)
        if isinstance(ratio, int | float):
            sweeps.setdefault(digest(model), {}).setdefault(round(100 * ratio, 4), experiment)
    return max(sweeps.values(), key=len, default={})


def _render_png(draw: Callable[[Figure], None], caption: str) -> bytes:
    """Returns the PNG of what `draw` puts on a figure, in our style whatever the user's own is."""
    stream = io.BytesIO()
    with matplotlib.style.context(["default", STYLE]):
        figure = Figure(figsize=(8, 4), dpi=150)
        figure.subplots_adjust(left=0.09, right=0.97, top=0.92, bottom=0.24, wspace=0.3)
        draw(figure)
        figure.text(0.02, 0.11, textwrap.fill(one_line(caption), 135), va="top", fontsize=7, color="0.3")
        figure.savefig(stream, format="png", metadata={"Software": None})
    return stream.getvalue()


def _draw_word_frequency(counts: Mapping[str, Sequence[int]], figure: Figure) -> None:
    """Draws each word's count against its rank, and beside it the infrequent words' share of the text."""
    curve, bars = figure.subplots(1, 2, width_ratios=(3, 2))
    word_count = len(counts["all"])
    curve.plot(range(1, word_count + 1), counts["all"], color="black", marker="." if word_count < 50 else "")
    curve.set(title="Word frequency", xlabel="Word, by rank", ylabel="Occurrences", yscale="log")
    curve.yaxis.set_major_formatter("{x:,g}")
    curve.minorticks_off()
    for divisor, dashes in zip(FREQUENT_DIVISORS, (":", "--", "-."), strict=True):
        label = f"top 1/{divisor}"
        curve.axvline(word_count / divisor, color="0.5", linestyle=dashes, linewidth=0.8, label=label)
    curve.legend()

    ticks = range(len(FREQUENT_DIVISORS))
    width = 0.8 / len(counts)
    for index, (subset, by_rank) in enumerate(counts.items()):
        shares = [sum(by_rank[word_count // divisor :]) / sum(by_rank) for divisor in FREQUENT_DIVISORS]
        positions = [tick - 0.4 + width * (index + 0.5) for tick in ticks]
        bars.bar(positions, shares, width, color=_SUBSET_COLOURS[subset], label=f"{subset} studies")
    bars.set_xticks(ticks, [f"top 1/{divisor}" for divisor in FREQUENT_DIVISORS])
    bars.set(title="Infrequent words", xlabel="Frequent words", ylabel="Share of the text")
    bars.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    bars.margins(y=0.3)
    bars.legend()


def _draw_mixing(curve: MixingCurve, figure: Figure) -> None:
    """Draws the curve with its intervals and its shuffled floor, and a dashed line for each level."""
    figure.subplots_adjust(right=0.7)
    axes = figure.subplots()
    points = curve.points
    axes.plot(list(points), [cell.value for cell in points.values()], "o-", color=_BLUE, label="Fixed λ")
    intervals, deviations, shuffled = [], [], []
    for percent, cell in points.items():
        if cell.low is not None and cell.high is not None:
            intervals.append((percent, cell.low, cell.high))
        if cell.sd is not None:
            deviations.append((percent, cell.value - cell.sd, cell.value + cell.sd))
        if cell.shuffled is not None:
            shuffled.append((percent, cell.shuffled))
    if intervals:
        percents, lows, highs = zip(*intervals, strict=True)
        axes.fill_between(percents, lows, highs, color=_BLUE, alpha=0.12, linewidth=0, label="95% interval")
    if deviations:
        axes.vlines(*zip(*deviations, strict=True), color=_BLUE, label="± standard deviation")
    if shuffled:
        axes.plot(*zip(*shuffled, strict=True), "x:", color="0.4", label="Fixed λ, shuffled")
    for index, (label, value) in enumerate(curve.levels):
        colour = (_ORANGE, _PINK, _GREEN, _RED)[index % 4]
        axes.axhline(value, color=colour, linestyle="--", linewidth=1.1, label=textwrap.fill(label, 25))
    axes.set_xticks(list(points), [f"{percent:g}%" for percent in points])
    axes.set(
        title="BLEU-4 against λ", xlabel="λ, the share of tokens from the other modality", ylabel="BLEU-4"
    )
    axes.legend(loc="upper left", bbox_to_anchor=(1.02, 1))
