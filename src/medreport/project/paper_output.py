"""The work of `medreport table` and `medreport figure`, which need only a data set's `reports` folder."""

import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path

import pandas as pd

from medreport.errors import MedreportError
from medreport.files import atomic_write
from medreport.metrics.evaluation.claims import Verdicts
from medreport.metrics.evaluation.comparisons import read_gaps
from medreport.metrics.evaluation.results import read_results
from medreport.project.description import ALONE, read_presentation
from medreport.project.histories import CURVES_FILE
from medreport.project.layout import Layout, entry_name
from medreport.project.presets import read_values
from medreport.reporting import custom_table, latex, render
from medreport.reporting.columns import unlisted_column
from medreport.reporting.featured import featured_experiments
from medreport.reporting.panels import score_panel
from medreport.reporting.scores import Key, choose_results
from medreport.reporting.table import Column, ExperimentInfo
from medreport.settings import Values, unknown

_DEFAULT_SCORES = ("bleu4", "rouge_l", "cider", "clinical_f1_macro")
_RENDERERS = {"markdown": render.brief_markdown, "latex": latex.render_latex, "csv": render.brief_csv}
# In the name of a grid's point, a comma is followed by a further setting, as in `grid@a=1,b=2`.
_NAME_SEPARATOR = re.compile(r",(?![^,@]*=)")
_FIGURES = ("curves", "gaps", "findings")

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Selection:
    """Which scores a table or a figure shows. Whatever is empty is as in the project's own tables."""

    experiments: Sequence[str]
    metrics: Sequence[str]
    split: str | None
    protocol: str | None
    results: Path | None  # the folder of results.csv


def select(
    experiments: str | Sequence[str],
    metrics: str | Sequence[str],
    split: str | None = None,
    protocol: str | None = None,
    results: str | PathLike[str] | None = None,
) -> Selection:
    """Returns a selection from a user's arguments, in which names may also be one text with commas."""

    def names(given: str | Sequence[str]) -> list[str]:
        parts = _NAME_SEPARATOR.split(given) if isinstance(given, str) else given
        return [name.strip() for name in parts if name.strip()]

    folder = None if results is None else Path(results).expanduser()
    return Selection(names(experiments), names(metrics), split, protocol, folder)


def make_table(
    selection: Selection, file_format: str, subset: str, published: Path | None, label: str
) -> str:
    """Returns the text of one table, and warns of whatever its readers should also be told."""
    if file_format not in _RENDERERS:
        raise unknown("format", file_format, _RENDERERS)
    shown = _ShownResults(selection, prefer_papers_protocol=published is not None)
    scores, digits = shown.scores, shown.digits
    if subset not in (subsets := dict.fromkeys(key.subset for key in scores.keys)):
        raise unknown("subset", subset, subsets)
    experiments = shown.chosen or shown.experiments
    columns = shown.columns()
    shown.compare_within(experiments, columns)
    table = custom_table.custom_table(
        scores, experiments, columns, label=label, subset=subset, digits=digits, published=published
    )

    floors = [experiment for experiment in shown.experiments if experiment.is_floor]
    custom_table.warn_of_floors(scores, table, floors, subset, digits)
    for model in scores.collapsed(experiments):
        log.warning("%s gives nearly every study the same report. Show the score `distinct` too.", model.name)
    for note in (*scores.dataset.notes, *scores.left_out_notes(experiments, [each.key for each in columns])):
        log.warning("%s", note)
    if published and (scores.split, scores.protocol, subset) != ("test", "r2gen", "all"):
        log.warning(
            "Published scores are usually of the whole test split under r2gen. Ours are of %s (%s) under %s.",
            scores.split,
            subset,
            scores.protocol,
        )
    if file_format == "csv":
        log.info("%s %s", table.brief_caption, score_panel(table, digits).shared)  # CSV has no caption.
    return _RENDERERS[file_format](table, digits)


def write_figure(kind: str, out: Path, selection: Selection, *, losses: bool) -> None:
    """Writes a figure in the format that the suffix of `out` names."""
    from medreport.reporting import custom_figures as figures

    if kind not in _FIGURES:
        raise unknown("figure", kind, _FIGURES)
    if (file_format := out.suffix.lower().removeprefix(".")) not in figures.FORMATS:
        raise MedreportError(f"{out} must end in one of .{', .'.join(figures.FORMATS)}.")
    if (losses and kind != "curves") or (selection.metrics and kind != "gaps"):
        raise MedreportError("Only the figure `curves` takes --losses, and only `gaps` takes --metrics.")
    shown = _ShownResults(selection)
    featured = featured_experiments(shown.experiments, shown.scores.baseline, figures.MAX_SERIES)
    experiments = shown.chosen or featured or shown.experiments
    if kind == "gaps":
        columns = shown.columns()
        shown.compare_within(experiments, columns)
        drawing = figures.gaps(shown.scores, experiments, columns)
    else:
        if len(experiments) > figures.MAX_SERIES:
            raise MedreportError(f"This figure can tell {figures.MAX_SERIES} experiments apart, and no more.")
        if kind == "curves":
            histories = pd.read_csv(shown.layout.reports / CURVES_FILE, converters={"experiment": str})
            drawing = figures.curves(histories, experiments, losses=losses)
        else:
            drawing = figures.findings(shown.scores, experiments)
    content = figures.render_figure(drawing, file_format, shown.scores.dataset)
    with atomic_write(out) as scratch:
        scratch.write_bytes(content)


class _ShownResults:
    """The stored scores of one split and protocol, with the experiments that a `Selection` names."""

    def __init__(self, selection: Selection, *, prefer_papers_protocol: bool = False) -> None:
        folder = selection.results or _default_folder()
        self.layout = Layout(folder.name, reports=folder)
        self._selection = selection
        self._presentation = presentation = read_presentation(self.layout)
        self.digits = presentation.settings.digits

        results = read_results(self.layout.results)
        protocol = selection.protocol
        if not protocol and prefer_papers_protocol and (results["protocol"] == "r2gen").any():
            protocol = "r2gen"
        for column, value in (("split", selection.split), ("protocol", protocol)):
            if value and value not in (scored := results[column].unique()):
                raise unknown(f"{column} in {self.layout.results}:", value, scored)
        asked: Values = {
            key: value for key, value in (("split", selection.split), ("protocol", protocol)) if value
        }
        verdicts = Verdicts(read_gaps(self.layout.gaps), presentation.design)
        settings = replace(presentation.settings, **asked)
        self.scores = choose_results(results, presentation.dataset, settings, verdicts).main[0]

        self.experiments = [each for each in presentation.experiments if each.name in self.scores.seeds]
        self.chosen = list(
            dict.fromkeys(each for name in selection.experiments for each in self._named(name))
        )

    def columns(self) -> list[Column]:
        """Returns the columns of the chosen scores, or of a few usual ones."""
        scored = {key.metric for key in self.scores.keys if not key.class_name}
        known = {
            column.key: column
            for column in self._presentation.columns
            if column.key in scored or column.kind in ("count", "seconds")
        }
        for name in self._selection.metrics:
            if name not in known and name not in scored:
                raise unknown(f"score in {self.layout.results}:", name, known)
        names = self._selection.metrics or [name for name in _DEFAULT_SCORES if name in known] or [*known][:4]
        return [known.get(name) or unlisted_column(name) for name in dict.fromkeys(names)]

    def compare_within(self, experiments: Sequence[ExperimentInfo], columns: Sequence[Column]) -> None:
        """Makes the baseline one of `experiments`, so that no mark refers to a row that is not shown.

        If the project's baseline is not among them, it is the first that a claim compares with another.
        """
        names = [experiment.name for experiment in experiments]
        if self.scores.baseline in names:
            return
        keys = [Key(column.key) for column in columns]
        compared = (b for b in names if any(self.scores.verdict(a, b, key) for a in names for key in keys))
        self.scores.baseline = next(compared, None)

    def _named(self, name: str) -> list[ExperimentInfo]:
        """Returns the experiment of this name, or all the points of such a grid."""
        if found := [each for each in self.experiments if name in (each.name, entry_name(each.name))]:
            return found
        if any(name in (each.name, entry_name(each.name)) for each in self._presentation.experiments):
            raise MedreportError(f"{name} has no {self.scores.split} scores. For a grid, add --split val.")
        where = f"experiment with {self.scores.split} scores in {self.layout.reports}:"
        raise unknown(where, name, [experiment.name for experiment in self.experiments])


def _default_folder() -> Path:
    """Returns the folder that `dvc repro` has scored into, or else the one that `medreport train` has."""
    layout = Layout(str(read_values(Path("params.yaml")).get("dataset")))
    alone = layout.reports / ALONE / layout.results.name
    if alone.exists() and not layout.results.exists():
        return alone.parent
    if alone.exists() and alone.stat().st_mtime > layout.results.stat().st_mtime:
        log.warning(
            "`medreport train` has scored since `dvc repro`. For its scores, add --results %s.", alone.parent
        )
    return layout.reports
