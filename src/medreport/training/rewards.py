"""What self-critical training earns for a report: a weighted sum of scores, one per study."""

import importlib.util
import math
import re
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Literal

import numpy as np

from medreport.data.samples import Sample
from medreport.data.vocabulary import END, Vocabulary
from medreport.errors import MedreportError
from medreport.methods.base import Course, Report
from medreport.metrics.clinical import example_f1
from medreport.metrics.language import Corpus, bleu_from
from medreport.metrics.protocols import strict_words
from medreport.training.bertscore import BertScore
from medreport.training.radgraph import RadGraphF1

RewardName = Literal["bleu4", "cider", "clinical_f1", "bertscore", "radgraph"]
Reward = Callable[[Sequence[Report], Sequence[Sample]], np.ndarray]
Words = Sequence[str]
TITLES = {
    "bleu4": "BLEU-4",
    "cider": "CIDEr",
    "clinical_f1": "clinical F1",
    "bertscore": "BERTScore",
    "radgraph": "RadGraph F1",
}
OUTSIDE_MODELS: dict[str, type[BertScore | RadGraphF1]] = {"bertscore": BertScore, "radgraph": RadGraphF1}


def check_rewards(names: Collection[str]) -> None:
    if "radgraph" in names and importlib.util.find_spec("radgraph") is None:
        raise MedreportError(
            "The reward radgraph needs the radgraph package, which is medreport's extra of that name. "
            "Install it, or choose other train.rewards; the tables will say which."
        )


def make_reward(weights: Mapping[RewardName, float], vocabulary: Vocabulary, course: Course) -> Reward:
    parts = [(weight, _reward(name, vocabulary, course)) for name, weight in weights.items()]
    return lambda reports, samples: np.sum(
        [weight * part(reports, samples) for weight, part in parts], axis=0
    )


def _reward(name: RewardName, vocabulary: Vocabulary, course: Course) -> Reward:
    def taught(samples: Sequence[Sample]) -> list[Words]:
        return [_words(Report(vocabulary.decode(s.tokens), END not in s.tokens)) for s in samples]

    if name in ("bleu4", "cider"):
        score = _bleu4 if name == "bleu4" else Cider(taught(course.training.samples))
        return lambda reports, samples: score([_words(report) for report in reports], taught(samples))
    if name == "clinical_f1":
        if (findings := course.findings) is None:
            raise MedreportError("The reward clinical_f1 needs a labeller, and the data set has none.")
        return lambda reports, samples: example_f1(course.truth(samples), findings([r.text for r in reports]))
    model = OUTSIDE_MODELS[name](course.training.device)
    return lambda reports, samples: model([r.text for r in reports], [s.references[0] for s in samples])


def _words(report: Report) -> Words:
    """Sentence ends and the report's end count as words, or training would unlearn them."""
    return strict_words(re.sub(r"\.(?!\d)", " fullstop ", report.text)) + ["theend"] * (not report.cut_off)


def _bleu4(written: Sequence[Words], true: Sequence[Words]) -> np.ndarray:
    texts = [" ".join(words) for words in written]
    return bleu_from(Corpus([[" ".join(words)] for words in true], texts).bleu(texts))[:, 3]


class Cider:
    """CIDEr-D with the document frequencies of a fixed corpus. A batch's own would be too few."""

    def __init__(self, corpus: Sequence[Words]) -> None:
        self.size = len(corpus)
        self.frequency = Counter(gram for words in corpus for n in range(1, 5) for gram in _grams(words, n))

    def __call__(self, written: Sequence[Words], true: Sequence[Words]) -> np.ndarray:
        return np.array([self._score(*pair) for pair in zip(written, true, strict=True)])

    def _score(self, written: Words, true: Words) -> float:
        similarity = 0.0
        for n in range(1, 5):
            ours, theirs = self._weights(written, n), self._weights(true, n)
            if norms := math.hypot(*ours.values()) * math.hypot(*theirs.values()):
                similarity += sum(min(ours.get(gram, 0), w) * w for gram, w in theirs.items()) / norms
        return 10 / 4 * similarity * math.exp(-((len(written) - len(true)) ** 2) / 72)

    def _weights(self, words: Words, n: int) -> dict[tuple[str, ...], float]:
        counts = _grams(words, n)
        return {g: count * math.log(self.size / max(1, self.frequency[g])) for g, count in counts.items()}


def _grams(words: Words, n: int) -> Counter[tuple[str, ...]]:
    return Counter(zip(*(words[first:] for first in range(n)), strict=False))
