"""The charts of scores. Most give each experiment a row, which stays legible however many there are."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from medreport.metrics.probabilities import BINS
from medreport.reporting.figures import mixing_levels, mixing_points
from medreport.reporting.page.axes import Axis
from medreport.reporting.page.lineup import METRICS, grouped, headlines, ranked
from medreport.reporting.rows import Row
from medreport.reporting.scores import Key, Scores
from medreport.reporting.table import Cell


class Dot(NamedTuple):
    cell: Cell
    other: float | None  # what it is compared with


@dataclass(frozen=True)
class DotPanel:
    title: str
    axis: Axis
    dots: dict[Row, Dot]
    floor: float | None


@dataclass(frozen=True)
class DotChart:
    groups: dict[str, list[Row]]
    panels: list[DotPanel]


@dataclass(frozen=True)
class MixingPanel:
    title: str
    axis: Axis
    points: dict[int, Cell]
    levels: list[tuple[str, float]]


@dataclass(frozen=True)
class FindingGrid:
    support: dict[str, int]  # positive studies of each class, commonest first
    absent: list[str]
    groups: dict[str, list[Row]]
    cells: dict[Row, list[Cell | None]]


@dataclass(frozen=True)
class Reliability:
    """Of one finding."""

    name: str
    cases: int
    auc: Cell
    bins: list[tuple[float, Cell]]  # the mean probability, and the share that has the finding


def overview(scores: Scores, rows: Sequence[Row]) -> DotChart | None:
    pairs = {METRICS[name]: (Key(name), Key(f"{name}_shuffled")) for name in headlines(scores)}
    return _dots(scores, rows, pairs, floors=True)


def subsets(scores: Scores, rows: Sequence[Row]) -> DotChart | None:
    pairs = {METRICS[name]: (Key(name, "abnormal"), Key(name, "normal")) for name in ("bleu4", "cider")}
    return _dots(scores, rows, pairs, paired=True)


def tokens(scores: Scores, rows: Sequence[Row]) -> DotChart | None:
    parts = dict.fromkeys(key.klass for key in scores.keys if key.metric == "token_f1_infrequent")
    pairs = {
        f"Frequent: {part}": (Key("token_f1_infrequent", klass=part), Key("token_f1_frequent", klass=part))
        for part in parts
    }
    return _dots(scores, rows, pairs)


def exposure(scores: Scores, rows: Sequence[Row]) -> DotChart | None:
    pairs = {METRICS[name]: (Key(name), Key(f"{name}_teacher_forced")) for name in ("bleu4", "cider")}
    return _dots(scores, rows, pairs, paired=True)


def mixing(scores: Scores, rows: Sequence[Row]) -> list[MixingPanel]:
    panels = []
    for metric in headlines(scores):
        if points := mixing_points(scores, metric):
            levels = mixing_levels(scores, rows, metric)
            ends = [end for cell in points.values() for end in (cell.value, cell.low, cell.high)]
            axis = Axis([*ends, *(value for _, value in levels)], steps=6)
            panels.append(MixingPanel(METRICS[metric], axis, points, levels))
    return panels


def findings(scores: Scores, rows: Sequence[Row]) -> FindingGrid | None:
    counted = next(iter(scores.seeds))
    support = {
        key.klass: round(cell.value)
        for key in scores.keys
        if key.metric == "clinical_support" and (cell := scores.cell(counted, key))
    }
    present = {name: support[name] for name in sorted(support, key=lambda n: -support[n]) if support[name]}
    cells = {row: [scores.cell(row.name, Key("clinical_f1", klass=name)) for name in present] for row in rows}
    absent = [name for name in support if name not in present]
    return FindingGrid(present, absent, grouped(rows), cells) if present else None


def reliability(scores: Scores, rows: Sequence[Row]) -> dict[Row, tuple[Cell, list[Reliability]]]:
    """For the rows that give probabilities: the mean AUC, and each finding, commonest first."""

    def finding(row: Row, name: str) -> Reliability | None:
        def cell(metric: str) -> Cell | None:
            return scores.cell(row.name, Key(f"finding_{metric}", klass=name))

        pairs = ((cell(f"probability_bin{n}"), cell(f"frequency_bin{n}")) for n in range(1, len(BINS)))
        bins = [(said.value, found) for said, found in pairs if said and found]
        auc, cases = cell("auc"), cell("cases")
        return Reliability(name, round(cases.value), auc, bins) if auc and cases else None

    names = [key.klass for key in scores.keys if key.metric == "finding_cases"]
    return {
        row: (mean, sorted(filter(None, (finding(row, name) for name in names)), key=lambda f: -f.cases))
        for row in rows
        if (mean := scores.cell(row.name, Key("finding_auc")))
    }


def _dots(
    scores: Scores,
    rows: Sequence[Row],
    pairs: Mapping[str, tuple[Key, Key]],
    *,
    paired: bool = False,
    floors: bool = False,
) -> DotChart | None:
    """With `paired`, a row needs both scores. With `floors`, the best floor is ruled across each panel."""
    panels = []
    for title, (key, beside) in pairs.items():
        dots = {}
        for row in rows:
            cell, other = scores.cell(row.name, key), scores.cell(row.name, beside)
            if cell and (other or not paired):
                dots[row] = Dot(cell, other.value if other else None)
        if dots:
            # On real data a ceiling is so high that it would squeeze every other row against the left edge.
            spanned = [dot for row, dot in dots.items() if not row.ceiling] or dots.values()
            axis = Axis(end for c, other in spanned for end in (c.value, c.low, c.high, other))
            best = ranked(scores, rows, key, "floor") if floors else []
            panels.append(DotPanel(title, axis, dots, best[0].cell.value if best else None))
    shown = [row for row in rows if any(row in panel.dots for panel in panels)]
    return DotChart(grouped(shown), panels) if panels else None
