"""Every metric in one shape: predictions → statistics per study → scores under any weights."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal

import numpy as np

from medreport.metrics.clinical import CHEXPERT_FIVE, clinical_scores, positives
from medreport.metrics.labellers import Labeller
from medreport.metrics.language import Corpus, bleu_from
from medreport.metrics.meteor import Meteor, meteor_from
from medreport.metrics.protocols import UNKNOWN
from medreport.metrics.resampling import Formula, Scores

BLEU = ("bleu1", "bleu2", "bleu3", "bleu4")
CLINICAL_F1 = ("clinical_f1_micro", "clinical_f1_macro", "clinical_f1_example")
# These are given for every subset, with a shuffled floor and with paired tests.
HEADLINE = (*BLEU, "meteor", "rouge_l", "cider", *CLINICAL_F1)

_FREQUENT_PARTS = (8, 6, 4)


@dataclass(frozen=True)
class Measure:
    statistics: Callable[[Sequence[str]], np.ndarray]
    formula: Formula
    # Whether the statistics of several shuffles can be averaged, which is quicker than averaging scores.
    additive: bool = True


def bleu(corpus: Corpus) -> Measure:
    def formula(statistics: np.ndarray, weights: np.ndarray) -> Scores:
        return {(name, ""): each for name, each in zip(BLEU, bleu_from(weights @ statistics).T, strict=True)}

    return Measure(corpus.bleu, formula)


def rouge_l(corpus: Corpus) -> Measure:
    return Measure(corpus.rouge_l, mean_of("rouge_l"))


def cider(corpus: Corpus) -> Measure:
    return Measure(corpus.cider, mean_of("cider"))


def meteor(aligner: Meteor, references: Sequence[Sequence[str]]) -> Measure:
    def formula(statistics: np.ndarray, weights: np.ndarray) -> Scores:
        return {("meteor", ""): meteor_from(weights @ statistics)}

    return Measure(partial(aligner.statistics, references), formula)


def mean_of(name: str) -> Formula:
    return lambda statistics, weights: {(name, ""): weights @ statistics / weights.sum(axis=1)}


def token_f1(corpus: Corpus, vocabulary: Counter[str], texts: Iterable[str]) -> Measure:
    """F1 of the most frequent 1/8, 1/6 and 1/4 of `vocabulary`, and of every other word in `texts`."""
    ranked = sorted(vocabulary.keys() - {".", UNKNOWN}, key=lambda word: (-vocabulary[word], word))
    words = {word for text in texts for word in text.split()} - {"."}
    groups = {}
    for part in _FREQUENT_PARTS:
        frequent = set(ranked[: len(ranked) // part])
        groups["token_f1_frequent", f"top 1/{part}"] = frequent
        groups["token_f1_infrequent", f"top 1/{part}"] = words - frequent

    def formula(statistics: np.ndarray, weights: np.ndarray) -> Scores:
        totals = weights @ statistics
        with np.errstate(invalid="ignore"):
            return dict(zip(groups, (totals[:, ::2] / totals[:, 1::2]).T, strict=True))

    return Measure(partial(corpus.token_overlap, groups=list(groups.values())), formula)


class Findings:
    """What a labeller finds in reports as they were written. Each distinct report is read once."""

    def __init__(
        self,
        labeller: Labeller,
        references: Sequence[Sequence[str]],
        predictions: Iterable[str],
        uncertain: Literal["negative", "positive"],
    ) -> None:
        reports = list(dict.fromkeys([*(text for each in references for text in each), *predictions]))
        self._labeller = labeller
        self._rows = {report: row for row, report in enumerate(reports)}
        self._found = positives(labeller(reports), uncertain)
        # A study has a finding if at least half of its references do.
        self.truth = np.array([self._of(each).mean(axis=0) >= 0.5 for each in references])

    def measure(self) -> Measure:
        classes = self._labeller.classes
        five = [classes.index(name) for name in CHEXPERT_FIVE if name in classes]

        def formula(statistics: np.ndarray, weights: np.ndarray) -> Scores:
            truth, predicted = statistics[:, 0], statistics[:, 1]
            scores = clinical_scores(truth, predicted, classes, weights)
            if len(five) == len(CHEXPERT_FIVE):
                part = clinical_scores(truth[:, five], predicted[:, five], CHEXPERT_FIVE, weights)
                for (metric, cls), draws in part.items():
                    if not cls:
                        scores[metric.replace("clinical", "clinical5"), ""] = draws
            return scores

        return Measure(lambda texts: np.stack([self.truth, self._of(texts)], axis=1), formula, additive=False)

    def _of(self, reports: Sequence[str]) -> np.ndarray:
        return self._found[[self._rows[report] for report in reports]]
