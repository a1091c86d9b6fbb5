"""Scores and compares predictions files outside any pipeline."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import pandas as pd

from medreport.errors import MedreportError
from medreport.metrics.diversity import collapse_warning
from medreport.metrics.labellers import Labeller, check_recognises, get_labeller
from medreport.metrics.labelling.table import warn_if_unpunctuated
from medreport.metrics.measures import BLEU, CLINICAL_F1, HEADLINE
from medreport.metrics.meteor import Meteor
from medreport.metrics.predictions import check_same_ids, read_predictions, read_training_reports
from medreport.metrics.prepared import Training
from medreport.metrics.results import score_splits
from medreport.metrics.settings import Scoring
from medreport.metrics.split import Split
from medreport.settings import build, unknown

log = logging.getLogger(__name__)

# The names that `metrics` accepts, and the part of `Scoring.metrics` that computes each.
_FAMILIES = {
    **dict.fromkeys(("bleu", *BLEU), "bleu"),
    "meteor": "meteor",
    **dict.fromkeys(("rouge", "rouge_l"), "rouge_l"),
    "cider": "cider",
    **dict.fromkeys(("clinical", *CLINICAL_F1), "clinical"),
    "token_f1": "token_f1",
}
_ALWAYS = ("distinct", "repetitive", "cut_off", "studies")


@dataclass(frozen=True)
class Options:
    """How files are scored. The fields are the options of `medreport score` and `medreport compare`."""

    protocol: str = "strict"
    metrics: Sequence[str] = ()  # empty means all
    references: Path | None = None
    train: Path | None = None
    labeller: str | None = None  # None means `rules`, if it recognises the references
    uncertain: str = "negative"
    sections: str = "unstated"
    resamples: int = 1000
    seed: int = 0
    r2gen_max_length: int = 60
    r2gen_min_count: int = 3


def score_file(path: Path, options: Options | None = None, *, by: Sequence[str] = ()) -> pd.DataFrame:
    """The scores of one predictions file, with the columns of results.csv."""
    options = options or Options()
    scoring = _scoring(options, by)
    frame = _read(path, options, by)
    results = score_splits({"": _split([frame], options, scoring)}, scoring).assign(
        experiment=Path(path).stem
    )
    return _picked(results, options)


def compare_files(a: Path, b: Path, options: Options | None = None) -> pd.DataFrame:
    """One row per metric: `a`, `b`, `difference` (a − b), its interval `low` to `high`, `p`, `signature`."""
    options = options or Options()
    scoring = _scoring(options)
    if not scoring.resamples:
        raise MedreportError("A paired test needs at least 100 resamples.")
    first, second = _read(a, options), _read(b, options)
    check_same_ids(_rows_by_id(first), _rows_by_id(second), a, b)
    protocol = Training(None, options.r2gen_max_length, options.r2gen_min_count).protocol(options.protocol)
    for row, ours, theirs in zip(first["file row"], first["reference"], second["reference"], strict=True):
        if ours != theirs and set(map(protocol.reference, ours)) != set(map(protocol.reference, theirs)):
            raise MedreportError(
                f"The study in row {row} of {a} has another reference in {b}, so their scores cannot be "
                "compared. Use --references to score both against one file's references."
            )
    split = _split([first, second], options, replace(scoring, shuffles=0))
    with Meteor() as aligner:
        if "meteor" in scoring.metrics:
            split.request_meteor(aligner)
        aligner.start()
        rows = sorted(split.differences(("", 0), ("", 1), aligner), key=lambda row: HEADLINE.index(row[0]))
    table = pd.DataFrame(rows, columns=["metric", "a", "b", "difference", "low", "high", "p"])
    return _picked(table.dropna(subset="p"), options).assign(signature=split.signature(options.protocol))


def _scoring(options: Options, by: Sequence[str] = ()) -> Scoring:
    for what, name, valid in [
        ("protocol", options.protocol, ("strict", "r2gen", "raw")),
        ("policy for uncertain labels", options.uncertain, ("negative", "positive")),
        *(("metric", name, (*_FAMILIES, *_ALWAYS)) for name in _names(options)),
    ]:
        if name not in valid:
            raise unknown(what, name, valid)
    if options.r2gen_max_length < 2 or options.r2gen_min_count < 1:
        raise MedreportError("--r2gen-max-length must be at least 2, and --r2gen-min-count at least 1.")
    families = [_FAMILIES[name] for name in _names(options) or _FAMILIES if name in _FAMILIES]
    values = {
        "protocols": [options.protocol],
        "metrics": list(dict.fromkeys(families)) or ["bleu"],
        "by": list(dict.fromkeys(by)),
        "baseline": None,
    }
    values_given = {name: getattr(options, name) for name in ("uncertain", "resamples", "seed")}
    return build(Scoring, values | values_given, "options")


def _names(options: Options) -> list[str]:
    """A shuffled floor comes with its metric, so asking for one asks for the metric."""
    return [name.strip().lower().replace("-", "_").removesuffix("_shuffled") for name in options.metrics]


def _read(path: Path, options: Options, by: Sequence[str] = ()) -> pd.DataFrame:
    frame = read_predictions(Path(path), references=options.references and Path(options.references), by=by)
    if warning := collapse_warning(list(frame["prediction"]), list(frame["reference"])):
        log.warning("%s: %s", path, warning)
    return frame


def _rows_by_id(frame: pd.DataFrame) -> dict[str, int]:
    return dict(zip(frame["id"], frame["file row"], strict=True))


def _split(frames: Sequence[pd.DataFrame], options: Options, scoring: Scoring) -> Split:
    reports = read_training_reports(Path(options.train)) if options.train else None
    training = Training(reports, options.r2gen_max_length, options.r2gen_min_count)
    labeller = _labeller(frames[0], options) if "clinical" in scoring.metrics else None
    warn_if_unpunctuated(labeller, [text for each in frames[0]["reference"] for text in each], "references")
    for frame in frames:
        warn_if_unpunctuated(labeller, list(frame["prediction"]), "predictions")
        _warn_of_unread(labeller, frame)
    runs = {("", number): frame for number, frame in enumerate(frames)}
    return Split(frames[0], runs, scoring, labeller, training, options.sections)


def _labeller(frame: pd.DataFrame, options: Options) -> Labeller | None:
    labeller = get_labeller(options.labeller or "rules")
    try:
        if labeller:
            check_recognises(labeller, [report for each in frame["reference"] for report in each])
    except MedreportError as error:
        if options.labeller or options.metrics:
            raise
        log.warning("Clinical scores are left out. %s", error)
        return None
    return labeller


def _warn_of_unread(labeller: Labeller | None, frame: pd.DataFrame) -> None:
    if recognises := getattr(labeller, "recognises", None):
        unread = {text for text in set(frame["prediction"]) if text and not recognises(text)}
        if len(rows := frame.loc[frame["prediction"].isin(unread), "file row"]):
            log.warning(
                "Predictions that the labeller does not recognise: %d, the first in row %d. "
                "They can count as normal and raise the clinical scores.",
                len(rows),
                rows.min(),
            )


def _picked(table: pd.DataFrame, options: Options) -> pd.DataFrame:
    """The rows of the metrics asked for, with their floors and tests, and the diversity of the reports."""
    names = _names(options)
    if not names:
        return table.reset_index(drop=True)
    asked = table["metric"].map(lambda metric: any(name in metric for name in names)).astype(bool)
    if not asked.any():
        raise MedreportError(f"None of the metrics asked for is available here: {', '.join(names)}.")
    return table[asked | table["metric"].isin(_ALWAYS)].reset_index(drop=True)
