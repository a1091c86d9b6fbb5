"""Computes one score with no interval, for selection, curricula and rewards."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from medreport.data.sentences import sentence_case
from medreport.data.words import Splitter
from medreport.errors import MedreportError
from medreport.metrics.base import References
from medreport.metrics.overlap import Bleu, Cider, RougeL
from medreport.metrics.protocols import RawProtocol, StrictProtocol, with_splitter
from medreport.metrics.registry import get_metric, score_name

# These scores are quick, and need nothing but the texts.
SELECTION_METRICS = (*Bleu.titles(), *RougeL.titles(), *Cider.titles())


class Objective:
    """One score that training aims at.

    `name` is a score's name or `my_file.py:Name`. `device` and `labels` are passed to the `Metric`.
    The protocol is `strict` unless another is given.
    """

    def __init__(
        self, name: str, device: Any = "cpu", labels: Any = None, protocol: RawProtocol | None = None
    ) -> None:
        self.protocol = protocol or StrictProtocol()
        self.name = score_name(name)
        metric = get_metric(name)
        if metric.needs_labeller and labels is None:
            raise MedreportError(f"The score {name} needs a labeller, and the data set has none.")
        if metric.columns:
            raise MedreportError(
                f"The score {name} comes from a model, and not from the texts that it generated."
            )
        self.metric = metric(device, labels)

    def corpus_score(self, predictions: Sequence[str], references: References) -> float:
        """Returns the score of all the studies together. The texts must have been through the protocol."""
        return self.metric.measure(references).value(self.name, predictions)

    def study_scores(self, predictions: Sequence[str], references: References) -> np.ndarray:
        """Returns each study's score, as if it stood alone. The texts must have been through the protocol."""
        statistics = self.metric.measure(references).statistics(predictions)
        scores = self.metric.named_scores(statistics, np.ones(len(predictions)))[self.name, ""]
        if not np.isfinite(scores).all():
            raise MedreportError(f"{self.name} is undefined for a study by itself, so it cannot be a reward.")
        return scores

    def prepare(
        self, predictions: Sequence[str], references: Sequence[Sequence[str]]
    ) -> tuple[Sequence[str], References]:
        """Checks raw texts, and returns them in the form that the metric scores."""
        if len(references) != len(predictions) or not len(predictions):
            raise MedreportError(
                f"Cannot score {len(predictions)} predictions for {len(references)} studies."
            )
        if any(isinstance(texts, str) or not len(texts) for texts in references):
            raise MedreportError("Each study needs a list of one or more references.")
        if self.metric.as_written:
            predictions = list(map(sentence_case, predictions))  # They would be stored in this form.
        else:
            predictions = [self.protocol.prediction(text) for text in predictions]
            references = [[self.protocol.reference(text) for text in texts] for texts in references]
        return predictions, References(references, predictions)


def language_score(
    metric: str,
    references: Sequence[Sequence[str]],
    predictions: Sequence[str],
    splitter: Splitter | None = None,
) -> float:
    """Returns the score of all the studies together. Each has one prediction and a list of references."""
    objective = Objective(metric, protocol=with_splitter(StrictProtocol(), splitter))
    return objective.corpus_score(*objective.prepare(predictions, references))


def study_scores(
    metric: str,
    references: Sequence[Sequence[str]],
    predictions: Sequence[str],
    splitter: Splitter | None = None,
) -> np.ndarray:
    """Returns each study's own score. CIDEr's document frequencies come from these references."""
    objective = Objective(metric, protocol=with_splitter(StrictProtocol(), splitter))
    return objective.study_scores(*objective.prepare(predictions, references))
