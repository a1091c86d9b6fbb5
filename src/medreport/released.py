"""Released functions and classes whose work has passed to others. `renamed.py` leads their old names here."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import repeat, takewhile
from typing import Any, Literal

import numpy as np

from medreport.data.threads import worked_ahead
from medreport.metrics import overlap
from medreport.metrics.base import Measure, References
from medreport.metrics.clinical import Clinical, clinical_scores, majority
from medreport.metrics.labellers import Labeller
from medreport.metrics.labels import Labels, get_labels
from medreport.metrics.language import Corpus
from medreport.metrics.meteor import Meteor, MeteorScore
from medreport.metrics.registry import DEFAULT, METRICS, titles
from medreport.project.retraining import policy

Words = Sequence[str]
Metric = Literal["bleu", "meteor", "rouge_l", "cider", "clinical", "token_f1"]
RewardName = Literal["bleu4", "cider", "clinical_f1", "bertscore", "radgraph"]
Selection = Literal[policy.Language, policy.Clinical, "reward"]
BLEU, CLINICAL_F1, HEADLINE = (tuple(titles(names)) for names in (["bleu"], ["clinical"], DEFAULT))
TITLES = {"bleu4": "BLEU-4", "cider": "CIDEr", "clinical_f1": "clinical F1"}
TITLES |= {"bertscore": "BERTScore", "radgraph": "RadGraph F1"}
OUTSIDE_MODELS = {name: METRICS[name] for name in ("bertscore", "radgraph")}


def bleu(corpus: Corpus) -> Measure:
    return Measure(corpus.bleu, overlap.Bleu().formula)


def rouge_l(corpus: Corpus) -> Measure:
    return Measure(corpus.rouge_l, overlap.RougeL().formula)


def cider(corpus: Corpus) -> Measure:
    return Measure(corpus.cider, overlap.Cider().formula)


def meteor(aligner: Meteor, references: Sequence[Sequence[str]]) -> Measure:
    return Measure(partial(aligner.statistics, references), MeteorScore().formula)


def token_f1(corpus: Corpus, vocabulary: Counter[str], texts: Iterable[str]) -> Measure:
    groups = overlap.word_groups(vocabulary, texts)
    return Measure(partial(corpus.token_overlap, groups=groups), overlap.TokenF1().formula)


class Findings:
    def __init__(
        self, labeller: Labeller, references: Any, predictions: Iterable[str], uncertain: Any
    ) -> None:
        self._metric = Clinical(labels=Labels(labeller, uncertain))
        self._references = References(references, ())
        self.truth = majority(self._metric.labels, references)

    def measure(self) -> Measure:
        return self._metric.measure(self._references)


class Cider:
    def __init__(self, corpus: Sequence[Sequence[str]]) -> None:
        self.size, self._documents = len(corpus), Corpus([[" ".join(words)] for words in corpus], ())

    def __call__(self, written: Sequence[Sequence[str]], true: Sequence[Sequence[str]]) -> np.ndarray:
        texts = list(map(" ".join, written))
        return Corpus([[" ".join(words)] for words in true], texts, self._documents).cider(texts)


@dataclass(frozen=True)
class Clinic:
    findings: Callable[[Sequence[str]], np.ndarray]
    score: Callable[[str, np.ndarray, np.ndarray], float]

    def __call__(self, reports: Sequence[str]) -> np.ndarray:
        return self.findings(reports)


def make_clinic(name: str) -> Clinic | None:
    def score(metric: str, truth: np.ndarray, predicted: np.ndarray) -> float:
        scores = clinical_scores(truth, predicted, [""] * truth.shape[1], np.ones((1, len(truth))))
        return float(scores[metric, ""][0])

    return Clinic(labels, score) if (labels := get_labels(name)) else None


def read_ahead(items: Iterator[Any]) -> Iterator[Any]:
    """Makes the next item in a thread while the caller works on this one."""
    return takewhile(lambda item: item is not None, worked_ahead(lambda _: next(items, None), repeat(0), 1))
