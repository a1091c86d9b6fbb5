"""Scores and compares predictions files outside any pipeline."""

import logging
import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, get_args

import pandas as pd

from medreport.errors import MedreportError
from medreport.metrics.diversity import collapse_warning
from medreport.metrics.labellers import Labeller, check_recognises, get_labeller
from medreport.metrics.labelling.table import warn_if_unpunctuated
from medreport.metrics.meteor import Meteor
from medreport.metrics.predictions import read_together, read_training_reports
from medreport.metrics.prepared import TrainingReports
from medreport.metrics.protocols import UNKNOWN, Raw, strict_words
from medreport.metrics.registry import ALWAYS, DEFAULT, expanded, metric_name, titles
from medreport.metrics.results import score_splits
from medreport.metrics.scoring import Protocol, Scoring
from medreport.metrics.split import Split
from medreport.plugins import file_of
from medreport.settings import build, unknown

log = logging.getLogger(__name__)

_SPECIAL_TOKEN = re.compile(
    r"</?(?:s|bos|eos|sos|pad|start|end|(?:start|end)_of_turn)>|<\|\w{1,20}\|>|\[(?:CLS|SEP|PAD|BOS|EOS)\]",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Options:
    """How files are scored. The fields are the options of `medreport score` and `medreport compare`."""

    protocol: str = "strict"
    metrics: Sequence[str] = ()  # empty means the default ones
    references: Path | None = None
    train: Path | None = None
    labeller: str | None = None  # None means `rules`, if it recognises the references
    uncertain: str = "negative"
    sections: str = "unstated"
    resamples: int = 1000
    seed: int = 0
    r2gen_max_length: int = 60
    r2gen_min_count: int = 3

    def scoring(self, **fixed: object) -> Scoring:
        """These options, checked. `fixed` are further fields."""
        for what, name, valid in [
            ("protocol", self.protocol, get_args(Protocol)),
            ("policy for uncertain labels", self.uncertain, ("negative", "positive")),
        ]:
            if name not in valid:
                raise unknown(what, name, valid)
        if self.r2gen_max_length < 2 or self.r2gen_min_count < 1:
            raise MedreportError("--r2gen-max-length must be at least 2, and --r2gen-min-count at least 1.")
        metrics = dict.fromkeys(metric_name(name) for name in self.names or DEFAULT if name not in ALWAYS)
        values = {"protocols": [self.protocol], "metrics": list(metrics) or ["bleu"], "baseline": None}
        values |= {name: getattr(self, name) for name in ("uncertain", "resamples", "seed")}
        return build(Scoring, values | fixed, "options")

    @property
    def names(self) -> list[str]:
        """A shuffled floor comes with its metric, so asking for one asks for the metric."""
        return expanded(
            name if file_of(name) else name.strip().lower().replace("-", "_").removesuffix("_shuffled")
            for name in self.metrics
        )

    def labeller_for(
        self, references: Sequence[str], *, insist: bool, device: str = "auto"
    ) -> Labeller | None:
        """Unless it was asked for, one that cannot read the references is left out with a warning."""
        labeller = get_labeller(self.labeller or "rules", device) if self.scoring().needs_labeller else None
        try:
            if labeller:
                check_recognises(labeller, references)
        except MedreportError as error:
            if self.labeller or insist:
                raise
            log.warning("Clinical scores are left out. %s", error)
            return None
        return labeller


def score_file(
    path: Path,
    options: Options | None = None,
    *,
    by: Sequence[str] = (),
    columns: Mapping[str, str] | None = None,
    header: bool = True,
) -> pd.DataFrame:
    """The scores of one predictions file, with the columns of results.csv.

    `columns` gives a file's own name for `id`, `reference` or `prediction`.
    `header=False` says that the first row of each file is data.
    """
    options = options or Options()
    scoring = options.scoring(by=list(dict.fromkeys(by)))
    frames = _read([path], options, by, columns, header)
    results = score_splits({"": _split(frames, options, scoring)}, scoring)
    return _picked(results.assign(experiment=Path(path).stem), options)


def compare_files(
    a: Path,
    b: Path,
    options: Options | None = None,
    *,
    columns: Mapping[str, str] | None = None,
    header: bool = True,
) -> pd.DataFrame:
    """One row per metric: `a`, `b`, `difference` (a − b), its interval `low` to `high`, `p`, `signature`."""
    options = options or Options()
    scoring = options.scoring()
    if not scoring.resamples:
        raise MedreportError("A paired test needs at least 100 resamples.")
    first, second = _read([a, b], options, (), columns, header)
    protocol = TrainingReports(None, options.r2gen_max_length, options.r2gen_min_count).protocol(
        options.protocol
    )
    for row, ours, theirs in zip(first["file row"], first["reference"], second["reference"], strict=True):
        if ours != theirs and set(map(protocol.reference, ours)) != set(map(protocol.reference, theirs)):
            raise MedreportError(
                f"The study in row {row} of {a} has another reference in {b}, so their scores cannot be "
                "compared. Use --references to score both against one file's references."
            )
    first = first.join(second.filter(["patient"]).drop(columns=first.columns, errors="ignore"))
    split = _split([first, second], options, replace(scoring, shuffles=0))
    with Meteor() as aligner:
        if "meteor" in scoring.metrics:
            split.request_meteor(aligner)
        aligner.start()
        order = list(titles(scoring.metrics))
        rows = sorted(split.differences(("", 0), ("", 1), aligner), key=lambda row: order.index(str(row[0])))
    table = pd.DataFrame(rows, columns=["metric", "a", "b", "difference", "low", "high", "p"])
    for name in table.loc[table["p"].isna(), "metric"]:
        log.warning("%s is undefined for one of the two files, and is left out.", name)
    return _picked(table.dropna(subset="p"), options).assign(signature=split.signature(options.protocol))


def _read(
    paths: Sequence[Path],
    options: Options,
    by: Sequence[str],
    columns: Mapping[str, str] | None,
    header: bool,
) -> list[pd.DataFrame]:
    references = options.references and _path(options.references)
    frames = read_together(list(map(_path, paths)), references, by, columns or {}, header)
    for path, frame in zip(paths, frames, strict=True):
        if warning := collapse_warning(list(frame["prediction"]), list(frame["reference"])):
            log.warning("%s: %s", path, warning)
        _warn_of_special_tokens(frame["prediction"], f"predictions of {path}")
        _warn_of_special_tokens(frame["reference"].map(" ".join), f"references of {references or path}")
    return frames


def _path(given: str | Path) -> Path:
    return given if isinstance(given, Path) else Path(given)  # a table in memory would not survive a copy


def _warn_of_special_tokens(texts: Sequence[str], what: str) -> None:
    if found := [tokens for text in texts if (tokens := _SPECIAL_TOKEN.findall(text))]:
        log.warning(
            "Special tokens are scored as words in %d of the %s: %s. Decode the texts without them.",
            len(found),
            what,
            ", ".join(sorted({token for tokens in found for token in tokens})[:10]),
        )


def _warn_of_emptied(protocol: Raw, texts: Sequence[str]) -> None:
    """R2Gen's code splits at spaces and knows only its vocabulary, and `<unk>` matches `<unk>`."""

    def is_lost(text: str) -> bool:
        letters = [unicodedata.name(char, "") for char in text if char.isalpha()]
        if 2 * sum(name.startswith("LATIN") for name in letters) >= len(letters):
            return False
        words = [word for word in protocol.prediction(text).split() if word not in (UNKNOWN, ".")]
        return 2 * len(words) < len(strict_words(text))

    if lost := sum(is_lost(text) for text in texts if not text.isascii()):
        log.warning(
            "The r2gen protocol empties %d texts in a non-Latin script of most of their words, so their "
            "scores mean nothing. Use --protocol strict.",
            lost,
        )


def _split(frames: Sequence[pd.DataFrame], options: Options, scoring: Scoring) -> Split:
    reports = read_training_reports(_path(options.train)) if options.train else None
    training = TrainingReports(reports, options.r2gen_max_length, options.r2gen_min_count)
    references = [text for each in frames[0]["reference"] for text in each]
    if options.protocol == "r2gen":
        predictions = [text for frame in frames for text in frame["prediction"]]
        _warn_of_emptied(training.protocol("r2gen"), references + predictions)
    labeller = options.labeller_for(references, insist=bool(options.metrics))
    warn_if_unpunctuated(labeller, references, "references")
    if cased := [name for name in scoring.metrics if name.startswith(("rexrank", "radeval"))]:
        for what, texts in [("references", references), *(("predictions", f["prediction"]) for f in frames)]:
            if 2 * sum(" ." in text for text in texts) > len(texts):
                log.warning(
                    "The %s have a space before their full stops. %s reads text as it is, and scores natural "
                    "text higher.",
                    what,
                    "ReXrank" if cased[0].startswith("rexrank") else "RadEval",
                )
    for frame in frames:
        warn_if_unpunctuated(labeller, list(frame["prediction"]), "predictions")
        _warn_of_unread(labeller, frame)
    runs = {("", number): frame for number, frame in enumerate(frames)}
    return Split(frames[0], runs, scoring, labeller, training, options.sections)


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
    names = [each for name in options.names for each in (titles([name]) if file_of(name) else [name])]
    names = ["radeval_" if name.startswith("radeval:") else name for name in names]
    names += ["stated_findings"] * ("false_findings" in names)
    if not names:
        return table.reset_index(drop=True)
    asked = table["metric"].map(lambda metric: any(name in metric for name in names)).astype(bool)
    if not asked.any():
        raise MedreportError(f"None of the metrics asked for is available here: {', '.join(names)}.")
    return table[asked | table["metric"].isin(ALWAYS)].reset_index(drop=True)


def plain_scores(rows: Sequence[dict[str, Any]], by: Sequence[str]) -> dict[str, float]:
    """The whole file's scores by name. A score of a class or of a `--by` group has it in brackets."""
    scores = {}
    for row in rows:
        grouped = row["subset"].startswith(tuple(f"{column}=" for column in by))
        if grouped or (row["subset"] == "all" and (not row["class"] or row["metric"].startswith("token_f1"))):
            part = row["subset"] if grouped else row["class"]
            name = f"{row['metric']}[{part}]" if part else row["metric"]
            scores[name] = int(row["value"]) if row["metric"] == "studies" else row["value"]
    return scores
