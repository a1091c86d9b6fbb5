"""Finds a metric by its name, by the name of one of its scores, or as `my_file.py:Name`."""

import inspect
from collections.abc import Iterable

from medreport.errors import MedreportError
from medreport.metrics import rad_eval, rexrank
from medreport.metrics.base import Metric, direction, snake_case
from medreport.metrics.bertscore import BertScore
from medreport.metrics.clinical import Clinical
from medreport.metrics.findings import FalseFindings, FindingF1
from medreport.metrics.likelihood import ImageGain, ImageMatch, Nll
from medreport.metrics.meteor import MeteorScore
from medreport.metrics.overlap import Bleu, Cider, RougeL, TokenF1
from medreport.metrics.probabilities import FindingAuc
from medreport.metrics.radgraph import RadGraphF1
from medreport.plugins import file_of, load_class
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
    "false_findings": FalseFindings,
    "finding_auc": FindingAuc,
    "rexrank_bleu2": rexrank.RexrankBleu2,
    "rexrank_bertscore": rexrank.RexrankBertscore,
    "rexrank_sembscore": rexrank.RexrankSembscore,
    "rexrank_radgraph": rexrank.RexrankRadgraph,
    "rexrank_radcliq": rexrank.RexrankRadcliq,
    **rad_eval.METRICS,
}
DEFAULT = ("bleu", "meteor", "rouge_l", "cider", "clinical", "token_f1")
ALWAYS = ("distinct", "repetitive", "cut_off", "studies")  # these describe the reports, whatever is scored
_SCORES = {score: name for name, metric in METRICS.items() for score in metric.titles()}
_TAKEN = {*METRICS, *_SCORES, *ALWAYS, "reward"}
_SHORT = {"rouge": "rouge_l", "clinical_f1": "clinical_f1_example", "radgraph": "radgraph_partial"}
_SHORT |= {name: next(iter(metric.titles())) for name, metric in rad_eval.METRICS.items()}


def expanded(names: Iterable[str]) -> list[str]:
    """With `rexrank` replaced by the metrics that it stands for."""
    names = list(names)
    board = [name for name in rexrank.at_hand() if name not in names] if "rexrank" in names else []
    return [each for name in names for each in (board if name == "rexrank" else [name])]


def metric_name(name: str) -> str:
    """As `scoring.metrics` has it: `bleu` for `bleu4`."""
    if file_of(name) or name in METRICS:
        return name
    if name.startswith(rad_eval.PREFIX):
        raise unknown("metric of RadEval:", name, rad_eval.METRICS)
    if _SHORT.get(name, name) not in _SCORES:
        raise unknown(
            "metric", name, [*_offered(METRICS | _SCORES), "rexrank", "radeval:NAME", "my_file.py:Name"]
        )
    return _SCORES[_SHORT.get(name, name)]


def score_name(name: str) -> str:
    """The one score that a setting names. No file is read, so a model can do without its metric's."""
    if file_of(name):
        return snake_case(name.rpartition(":")[2])
    if _SHORT.get(name, name) not in _SCORES:
        raise unknown("score", name, [*_offered(_SCORES), "radeval:NAME", "my_file.py:Name"])
    return _SHORT.get(name, name)


def _offered(names: Iterable[str]) -> list[str]:
    return [name for name in names if not name.startswith("radeval")]


def get_metric(name: str) -> type[Metric]:
    if not file_of(name):
        return METRICS[metric_name(name)]
    found = load_class(name)
    if not issubclass(found, Metric):
        raise MedreportError(f"{name} does not name a subclass of medreport.metrics.base.Metric.")
    if not inspect.signature(found).parameters:
        raise MedreportError(f"{name} must take and pass on Metric's arguments: device='cpu', labels=None.")
    if score_name(name) not in found.titles() or _TAKEN.intersection(found.titles()):
        raise MedreportError(
            f"{name} must give a score named after its class, and none with a built-in name."
        )
    return found


def titles(names: Iterable[str]) -> dict[str, str]:
    """The headline scores of these metrics: the default ones' first, in the order of the papers' tables."""
    metrics = map(get_metric, sorted(names, key=lambda name: [*DEFAULT, name].index(name)))
    return {score: title for metric in metrics for score, title in metric.titles().items()}


def directions(names: Iterable[str]) -> dict[str, int]:
    """For the headline scores of these metrics, and exposure bias: -1 if lower is better, otherwise 1."""
    found = {score: direction(metric) for metric in map(get_metric, names) for score in metric.titles()}
    return found | {"exposure_bias_bleu4": -1, "exposure_bias_cider": -1}
