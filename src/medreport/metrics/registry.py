"""Lists the built-in metrics, and finds one by its name, by one of its scores, or as `my_file.py:Name`.

To add a metric, subclass `Metric` (`base.py` shows how) and give it a line in `METRICS`. Its key then works
in `--metrics` and `scoring.metrics`, and its scores in `train.select` and `train.rewards`. To have it scored
by default, add the key to `DEFAULT_METRICS` for the commands, and to `scoring.metrics` in params.yaml for the
pipeline.

A *metric* may give several *scores*: the metric `bleu` gives `bleu1` to `bleu4`.
"""

import inspect
from collections.abc import Iterable

from medreport.errors import MedreportError
from medreport.metrics import rad_eval, rexrank
from medreport.metrics.base import Metric, direction, snake_case
from medreport.metrics.bertscore import BertScore
from medreport.metrics.clinical import Clinical
from medreport.metrics.findings import FalseFindings, FindingCredit, FindingF1
from medreport.metrics.likelihood import ImageGain, ImageMatch, Nll
from medreport.metrics.meteor import MeteorScore
from medreport.metrics.overlap import Bleu, Cider, RougeL, TokenF1
from medreport.metrics.pointing import PointingAccuracy
from medreport.metrics.probabilities import FindingAuc
from medreport.metrics.radgraph import RadGraphF1
from medreport.plugins import file_of, load_class, user_code_digest
from medreport.settings import unknown

METRICS: dict[str, type[Metric]] = {
    "bleu": Bleu,
    "meteor": MeteorScore,
    "rouge_l": RougeL,
    "cider": Cider,
    "clinical": Clinical,
    "token_f1": TokenF1,
    "bertscore": BertScore,
    "radgraph": RadGraphF1,
    "nll": Nll,
    "image_gain": ImageGain,
    "image_match": ImageMatch,
    "finding_f1": FindingF1,
    "finding_credit": FindingCredit,
    "false_findings": FalseFindings,
    "finding_auc": FindingAuc,
    "pointing_accuracy": PointingAccuracy,
    "rexrank_bleu2": rexrank.RexrankBleu2,
    "rexrank_bertscore": rexrank.RexrankBertscore,
    "rexrank_sembscore": rexrank.RexrankSembscore,
    "rexrank_radgraph": rexrank.RexrankRadgraph,
    "rexrank_radcliq": rexrank.RexrankRadcliq,
    **rad_eval.METRICS,
}
DEFAULT_METRICS = ("bleu", "meteor", "rouge_l", "cider", "clinical", "token_f1")
# These scores describe the reports, and are given whichever metrics are chosen.
DESCRIPTIVE_SCORES = ("distinct", "repetitive", "cut_off", "studies")

_METRIC_OF_SCORE = {score: name for name, metric in METRICS.items() for score in metric.titles()}
_METRIC_OF_COMPANION = {score: name for name, metric in METRICS.items() for score in metric.companions}
_RESERVED_NAMES = {*METRICS, *_METRIC_OF_SCORE, *_METRIC_OF_COMPANION, *DESCRIPTIVE_SCORES, "reward"}
_SCORE_ALIASES = {
    "rouge": "rouge_l",
    "clinical_f1": "clinical_f1_example",
    "radgraph": "radgraph_partial",
    **{name: next(iter(metric.titles())) for name, metric in rad_eval.METRICS.items()},
}


def get_metric(name: str) -> type[Metric]:
    """Returns the metric that has this name or gives this score, or that `my_file.py:Name` defines."""
    if not file_of(name):
        return METRICS[metric_name(name)]
    metric = load_class(name)
    if not issubclass(metric, Metric):
        raise MedreportError(f"{name} does not name a subclass of medreport.metrics.base.Metric.")
    if not inspect.signature(metric).parameters:
        raise MedreportError(f"{name} must take and pass on Metric's arguments: device='cpu', labels=None.")
    if score_name(name) not in metric.titles() or _RESERVED_NAMES.intersection(metric.titles()):
        raise MedreportError(
            f"{name} must give a score named after its class, and none with a built-in name."
        )
    return metric


def metric_name(name: str) -> str:
    """Returns the name under which `scoring.metrics` lists a metric or a score: `bleu` for `bleu4`."""
    if file_of(name) or name in METRICS:
        return name
    if name in _METRIC_OF_COMPANION:
        return _METRIC_OF_COMPANION[name]
    if name.startswith(rad_eval.PREFIX):
        raise unknown("metric of RadEval:", name, rad_eval.METRICS)
    score = _SCORE_ALIASES.get(name, name)
    if score not in _METRIC_OF_SCORE:
        valid = _without_radeval(METRICS | _METRIC_OF_SCORE)
        raise unknown("metric", name, [*valid, "rexrank", "radeval:NAME", "my_file.py:Name"])
    return _METRIC_OF_SCORE[score]


def score_name(name: str) -> str:
    """Returns the one score that a setting such as `train.select` names: `rouge_l` for `rouge`.

    No file is read, so a stored model opens without the file of the metric that it was trained by.
    """
    if file_of(name):
        return snake_case(name.rpartition(":")[2])
    score = _SCORE_ALIASES.get(name, name)
    if score not in _METRIC_OF_SCORE:
        raise unknown("score", name, [*_without_radeval(_METRIC_OF_SCORE), "radeval:NAME", "my_file.py:Name"])
    return score


def metric_signature(name: str) -> str:
    """Returns a metric's own signature, followed by a digest of its code if it is the user's."""
    file = file_of(name)
    code_digest = user_code_digest(file)[:8] if file else ""
    return "-".join(filter(None, [get_metric(name).signature, code_digest]))


def expand_metric_names(names: Iterable[str]) -> list[str]:
    """Returns the names, with `rexrank` replaced by those of ReXrank's metrics that can run here."""
    names = list(names)
    result = []
    for name in names:
        if name == "rexrank":
            result += [metric for metric in rexrank.available_metrics() if metric not in names]
        else:
            result.append(name)
    return result


def headline_titles(names: Iterable[str]) -> dict[str, str]:
    """Returns the title of each headline score of these metrics.

    The default metrics come first, in the order of the papers' tables.
    """
    return {score: title for metric in _in_table_order(names) for score, title in metric.titles().items()}


def shown_scores(names: Iterable[str]) -> list[str]:
    """Returns the headline scores of these metrics, in the same order, with each metric's companions."""
    return [score for metric in _in_table_order(names) for score in (*metric.titles(), *metric.companions)]


def score_directions(names: Iterable[str]) -> dict[str, int]:
    """Returns -1 for each score that is better when lower, and otherwise 1.

    The scores are the headline scores of these metrics, and the two of exposure bias.
    """
    signs = {score: direction(metric) for metric in map(get_metric, names) for score in metric.titles()}
    return signs | {"exposure_bias_bleu4": -1, "exposure_bias_cider": -1}


def _in_table_order(names: Iterable[str]) -> list[type[Metric]]:
    """Returns the named metrics, with the default ones first."""
    ordered = sorted(
        names,
        key=lambda name: DEFAULT_METRICS.index(name) if name in DEFAULT_METRICS else len(DEFAULT_METRICS),
    )
    return [get_metric(name) for name in ordered]


def _without_radeval(names: Iterable[str]) -> list[str]:
    """Returns the names other than RadEval's, which are too many for an error message to list."""
    return [name for name in names if not name.startswith("radeval")]
