"""What self-critical training earns for a report: a weighted sum of scores, one per study."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence

import numpy as np

from medreport.data.prose import readable
from medreport.data.samples import Sample
from medreport.data.tokenizer import Tokenizer
from medreport.methods.base import Course, Report
from medreport.metrics.base import References, direction
from medreport.metrics.language import Corpus
from medreport.metrics.protocols import strict_words
from medreport.metrics.registry import get_metric
from medreport.metrics.selection import Objective

Reward = Callable[[Sequence[Report], Sequence[Sample]], np.ndarray]


def check_rewards(names: Collection[str]) -> None:
    for name in names:
        get_metric(name).check()


def make_reward(weights: Mapping[str, float], vocabulary: Tokenizer, course: Course) -> Reward:
    """A score that is better when low is earned as its negative."""
    parts = [
        (w * direction(get_metric(name)), _reward(name, vocabulary, course)) for name, w in weights.items()
    ]
    return lambda reports, samples: np.sum(
        [weight * part(reports, samples) for weight, part in parts], axis=0
    )


def _reward(name: str, vocabulary: Tokenizer, course: Course) -> Reward:
    objective = Objective(name, course.training.device, course.findings)

    def taught(samples: Sequence[Sample]) -> list[list[str]]:
        return [[_words(vocabulary.decode(s.tokens), s.tokens[-1] != vocabulary.end)] for s in samples]

    def as_written(reports: Sequence[Report], samples: Sequence[Sample]) -> np.ndarray:
        texts, count = (
            [readable(each.text) for each in reports],
            None if objective.metric.needs_labeller else 1,
        )
        references = [sample.references[:count] for sample in samples]
        if name.startswith("radgraph"):  # it compares by case, and a model of words cannot write "PICC"
            references = [[readable(text.lower()) for text in each] for each in references]
        return objective.each(texts, References(references, texts))

    def by_words(reports: Sequence[Report], samples: Sequence[Sample]) -> np.ndarray:
        texts = [_words(*report) for report in reports]
        return objective.each(texts, References(taught(samples), texts, documents=documents))

    if objective.metric.as_written:
        return as_written
    documents = Corpus(taught(course.training.samples), ())  # for CIDEr: a batch's own would be too few
    return by_words


def _words(text: str, cut_off: bool) -> str:
    """Sentence ends and the report's end count as words, or training would unlearn them."""
    return " ".join(strict_words(re.sub(r"\.(?!\d)", " fullstop ", text)) + ["theend"] * (not cut_off))
