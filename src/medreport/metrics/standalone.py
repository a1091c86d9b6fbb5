"""Scores and compares predictions outside any project, from files or DataFrames."""

import inspect
import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any, get_args

import pandas as pd

from medreport.data.tables import NamedFrame, TableSource
from medreport.data.words import get_splitter
from medreport.errors import MedreportError
from medreport.metrics.clinical import CLASS_COUNT
from medreport.metrics.diversity import collapse_warning
from medreport.metrics.evaluation.config import Protocol, ScoringConfig
from medreport.metrics.evaluation.differences import PairScorer
from medreport.metrics.evaluation.left_out import LEFT_OUT, left_out_notes, left_out_reasons
from medreport.metrics.evaluation.predictions import read_paired_predictions, read_training_reports
from medreport.metrics.evaluation.prepared import TrainingReports
from medreport.metrics.evaluation.results import score_splits, warn_of_left_out
from medreport.metrics.evaluation.score_rows import Run
from medreport.metrics.evaluation.scorer import prefetch_metrics
from medreport.metrics.evaluation.study_rows import Wrapping
from medreport.metrics.evaluation.subgroups import P_BETWEEN
from medreport.metrics.labellers import check_recognises, get_labeller
from medreport.metrics.labelling.base import Labeller, readable_mask
from medreport.metrics.registry import (
    DEFAULT_METRICS,
    DESCRIPTIVE_SCORES,
    expand_metric_names,
    headline_titles,
    metric_name,
    shown_scores,
)
from medreport.plugins import file_of
from medreport.settings import build, unknown
from medreport.stats.bootstrap import Difference

log = logging.getLogger(__name__)

_RUN_A, _RUN_B = ("A", 0), ("B", 0)
_SCORING_OPTIONS = ("uncertain", "resamples", "seed")  # These fields of `ScoringConfig` are options too.


class Options:
    """The options of `medreport score` and `compare`: a `ScoringConfig`, and what a project would supply.

    `metrics` names metrics or single scores, in a list or separated by commas. Empty means the default ones.
    `labeller=None` means `rules`, if it recognises the references. The keywords `uncertain`, `resamples` and
    `seed` go to the `ScoringConfig`, which is kept as `scoring`.
    `words` says how text is split, as a data set's setting of that name does.
    """

    def __init__(
        self,
        protocol: str = "strict",
        metrics: str | Sequence[str] = (),
        *,
        references: str | TableSource | None = None,
        train: str | TableSource | None = None,
        labeller: str | None = None,
        sections: str = "unstated",
        r2gen_max_length: int = 60,
        r2gen_min_count: int = 3,
        words: str = "auto",
        **scoring: Any,
    ) -> None:
        for name in scoring:
            if name not in _SCORING_OPTIONS:
                *parameters, _ = inspect.signature(Options).parameters
                raise unknown("option", name, [*parameters, *_SCORING_OPTIONS])
        if protocol not in get_args(Protocol):
            raise unknown("protocol", protocol, get_args(Protocol))
        if r2gen_max_length < 2 or r2gen_min_count < 1:
            raise MedreportError("--r2gen-max-length must be at least 2, and --r2gen-min-count at least 1.")
        self.protocol = protocol
        self.references = _as_source(references) if references else None
        self.train = _as_source(train) if train else None
        self.labeller = labeller
        self.sections = sections
        self.r2gen_max_length = r2gen_max_length
        self.r2gen_min_count = r2gen_min_count
        self.words = words
        self.splitter = get_splitter(words)

        self.requested_names = _parse_metric_names(metrics)
        names = [
            metric_name(name)
            for name in self.requested_names or DEFAULT_METRICS
            if name not in DESCRIPTIVE_SCORES
        ]
        scoring["metrics"] = list(dict.fromkeys(names)) or ["bleu"]  # The scorer needs at least one.
        self.scoring = build(ScoringConfig, scoring | {"protocols": [protocol], "baseline": None}, "options")

    def training_reports(self, reports: Sequence[str] | None) -> TrainingReports:
        """Returns these reports with the settings that the protocols need."""
        return TrainingReports(reports, self.r2gen_max_length, self.r2gen_min_count, self.splitter)

    def load_labeller(
        self, references: Sequence[str], *, required: bool, device: str = "auto"
    ) -> Labeller | None:
        """Returns the labeller, if a metric needs one.

        It is refused if it does not recognise the references, and was named or is `required`. Otherwise the
        scorer leaves its scores out, with the reason.
        """
        labeller = get_labeller(self.labeller or "rules", device) if self.scoring.needs_labeller else None
        if labeller and (self.labeller or required):
            check_recognises(labeller, references)
        return labeller


def score_file(
    path: str | TableSource,
    options: Options | None = None,
    *,
    by: Sequence[str] = (),
    columns: Mapping[str, str] | None = None,
    header: bool = True,
    encoding: str | None = None,
) -> pd.DataFrame:
    """Returns the scores of one table of predictions, with the columns of results.csv.

    `columns` gives a file's own name for `id`, `reference` or `prediction`. `header=False` says that the
    first row of each file is data. `encoding` is that of every text file, and is detected by default.
    """
    options = options or Options()
    source = _as_source(path)
    scoring = replace(options.scoring, by=tuple(dict.fromkeys(by)))
    (studies,) = _read_studies([source], options, by=by, columns=columns, header=header, encoding=encoding)
    run = (source.stem if isinstance(source, Path) else source.name, 0)
    results = score_splits({"": _make_scorer({run: studies}, options, scoring, encoding)}, scoring)
    warn_of_left_out(results)
    return _select_requested(results, options.requested_names, left_out=results)


def compare_files(
    a: str | TableSource,
    b: str | TableSource,
    options: Options | None = None,
    *,
    by: Sequence[str] = (),
    columns: Mapping[str, str] | None = None,
    header: bool = True,
    encoding: str | None = None,
) -> pd.DataFrame:
    """Returns a paired test of two tables of predictions. The keywords are those of `score_file`.

    Each metric's row has `a`, `b`, `difference` (a − b), its interval `low` to `high`, `p` and `signature`.
    With `by`, there is a row for each `subset`, and `p_between` tests whether a column's groups differ in it.
    `attrs["left_out"]` gives the reason for each metric that is left out, and `attrs["notes"]` as sentences.
    """
    options = options or Options()
    scoring = replace(options.scoring, shuffles=0, by=tuple(dict.fromkeys(by)))
    if not scoring.resamples:
        raise MedreportError("A paired test needs at least 100 resamples.")
    sources = [_as_source(a), _as_source(b)]
    first, second = _read_studies(sources, options, by=by, columns=columns, header=header, encoding=encoding)
    _check_same_references(first, second, sources, options)
    for column in by:
        if not first[column].equals(second[column]):
            raise MedreportError(f"{sources[0]} and {sources[1]} disagree on some study's {column!r}.")
    if "patient" in second and "patient" not in first:
        first = first.assign(patient=second["patient"])

    scorer = _make_scorer({_RUN_A: first, _RUN_B: second}, options, scoring, encoding)
    order = shown_scores(scoring.metrics)
    with prefetch_metrics([scorer], scoring.metrics) as prefetched:
        rows = sorted(
            scorer.differences(_RUN_A, _RUN_B, prefetched), key=lambda row: order.index(row["metric"])
        )
    table = pd.DataFrame(rows, columns=["metric", "subset", *Difference._fields, "p_between"])
    if not by:
        table = table.drop(columns=["subset", "p_between"])

    left_out = pd.DataFrame(
        [(experiment, score.metric, score.class_name) for (experiment, _), _, score in scorer.left_out()],
        columns=["experiment", "metric", "class"],
    )
    # With a row for each run, a note says which of the two it is about.
    both_runs = pd.concat([left_out, pd.DataFrame({"experiment": [_RUN_A[0], _RUN_B[0]]})])
    warn_of_left_out(both_runs)
    table = _select_requested(table, options.requested_names, left_out)
    table = table.assign(signature=scorer.signature(options.protocol))
    table.attrs = {"left_out": left_out_reasons(left_out), "notes": left_out_notes(both_runs)}
    return table


def scores_by_name(results: pd.DataFrame, by: Sequence[str]) -> dict[str, float]:
    """Returns the scores that `--json` prints. A group, a column or a share of words is in brackets."""
    group_prefixes = tuple(f"{column}=" for column in by)
    scores = {}
    for row in results.to_dict("records"):
        metric, subset, class_name = row["metric"], row["subset"], row["class"]
        if subset.startswith(group_prefixes):
            name = f"{metric}[{subset}]"
        elif subset == "all" and not class_name:
            name = metric
        elif subset == "all" and (metric.startswith("token_f1") or metric.endswith(P_BETWEEN)):
            name = f"{metric}[{class_name}]"
        else:
            continue
        scores[name] = int(row["value"]) if metric in ("studies", CLASS_COUNT) else row["value"]
    return scores


def _as_source(source: str | TableSource) -> TableSource:
    return source if isinstance(source, NamedFrame) else Path(source)


def _parse_metric_names(metrics: str | Sequence[str]) -> list[str]:
    """Returns the names in the registry's spelling. Asking for a shuffled floor asks for its metric."""
    names = metrics.replace(",", " ").split() if isinstance(metrics, str) else metrics
    return expand_metric_names(
        name if file_of(name) else name.strip().lower().replace("-", "_").removesuffix("_shuffled")
        for name in names
    )


def _read_studies(sources: Sequence[TableSource], options: Options, **keywords: Any) -> list[pd.DataFrame]:
    """Returns each table's studies, ready to be scored. The keywords go to `read_paired_predictions`."""
    # The raw protocol scores text exactly as it is given.
    wrapping: Wrapping = "warn" if options.protocol == "raw" else "remove"
    frames = read_paired_predictions(sources, references=options.references, wrapping=wrapping, **keywords)
    for source, frame in zip(sources, frames, strict=True):
        if warning := collapse_warning(list(frame["prediction"]), list(frame["reference"])):
            log.warning("%s: %s", source, warning)
    return frames


def _check_same_references(
    first: pd.DataFrame, second: pd.DataFrame, sources: Sequence[TableSource], options: Options
) -> None:
    """Refuses two tables whose references for a study differ even after the protocol."""
    normalise = options.training_reports(None).protocol(options.protocol).reference
    for row, a, b in zip(first["file row"], first["reference"], second["reference"], strict=True):
        if a != b and set(map(normalise, a)) != set(map(normalise, b)):
            raise MedreportError(
                f"The study in row {row} of {sources[0]} has another reference in {sources[1]}, so their "
                "scores cannot be compared. Use --references to score both against one file's references."
            )


def _make_scorer(
    runs: Mapping[Run, pd.DataFrame], options: Options, scoring: ScoringConfig, encoding: str | None
) -> PairScorer:
    """Returns the scorer of runs that hold their own references, and warns of texts that will score badly."""
    studies = next(iter(runs.values()))
    references = list(chain(*studies["reference"]))
    plain = options.protocol != "raw"
    training_reports = read_training_reports(options.train, encoding, plain=plain) if options.train else None
    labeller = options.load_labeller(references, required=bool(options.requested_names))
    _warn_of_tokenised_text(references, "references", scoring.metrics)
    for frame in runs.values():
        _warn_of_tokenised_text(list(frame["prediction"]), "predictions", scoring.metrics)
    scorer = PairScorer(
        studies,
        runs,
        scoring,
        labeller=labeller,
        training=options.training_reports(training_reports),
        sections=options.sections,
        unwrapped=studies.attrs["unwrapped"],
    )
    if scorer.labeller:
        for (experiment, _), frame in runs.items():
            _warn_of_unreadable(scorer.labeller, frame, experiment)
    return scorer


def _warn_of_tokenised_text(texts: Sequence[str], side: str, metrics: Sequence[str]) -> None:
    """Warns if most texts have a space before a full stop, which ReXrank's and RadEval's metrics punish."""
    affected = [name for name in metrics if name.startswith(("rexrank", "radeval"))]
    if affected and 2 * sum(" ." in text for text in texts) > len(texts):
        log.warning(
            "The %s have a space before their full stops. %s reads text as it is, and scores natural text "
            "higher.",
            side,
            "ReXrank" if affected[0].startswith("rexrank") else "RadEval",
        )


def _warn_of_unreadable(labeller: Labeller, studies: pd.DataFrame, experiment: str) -> None:
    """Warns of the predictions that are not empty and that the labeller cannot read."""
    studies = studies[studies["prediction"] != ""]
    rows = studies.loc[~readable_mask(labeller, list(studies["prediction"])), "file row"]
    if len(rows):
        log.warning(
            "%s: predictions that the labeller cannot read match no finding: %d, the first in row %d.",
            experiment,
            len(rows),
            rows.min(),
        )


def _select_requested(table: pd.DataFrame, requested: Sequence[str], left_out: pd.DataFrame) -> pd.DataFrame:
    """Returns the rows of the requested metrics, with their floors and tests, and the reports' diversity.

    If there are none, the error gives the reasons that `left_out` holds.
    """
    if not requested:
        return table.reset_index(drop=True)
    names = [score for name in requested for score in (headline_titles([name]) if file_of(name) else [name])]
    names = ["radeval_" if name.startswith("radeval:") else name for name in names]
    if any(name.startswith("bleu") for name in names):
        names.append("length_ratio")
    if "finding_auc" in names:
        names.append("finding_calibration_error")
    if "false_findings" in names:
        names.append("stated_findings")
    if any(name.startswith("clinical_f1") for name in names):
        names.append(CLASS_COUNT)
    is_requested = table["metric"].map(lambda metric: any(name in metric for name in names)).astype(bool)
    if not is_requested.any():
        problem = f"None of the metrics asked for is available here: {', '.join(names)}."
        raise MedreportError(" ".join([problem, *left_out_notes(left_out)]))
    return table[is_requested | table["metric"].isin([*DESCRIPTIVE_SCORES, LEFT_OUT])].reset_index(drop=True)
