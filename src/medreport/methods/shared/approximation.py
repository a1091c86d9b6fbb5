"""The base class and helpers of the approximated peers, which are built from their papers' descriptions."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeVar

import numpy as np
from torch import Tensor

from medreport.data.devices import send
from medreport.data.loader import Batch, Sample
from medreport.errors import MedreportError
from medreport.methods.base import Method, TrainingData
from medreport.methods.shared.terms import mine_tags, tag_matrix
from medreport.methods.shared.topics import TOPIC_OF_CLASS, TOPICS, Topics
from medreport.nn.trunks import TrunkSettings

T = TypeVar("T")


class Approximation(Method):
    """A base class for methods that are built from a paper's description, with departures from it."""

    holds = "the words of its training reports, and their commonest pairs"
    without_labeller = "With no labeller, its labels are the reports' commonest terms."

    def cached_asset(self, name: str, compute: Callable[[], T]) -> T:
        """Returns an asset, computing it if it is new. A fine-tuned model keeps the one its weights suit."""
        if name not in self.parts.assets:
            self.parts.assets[name] = compute()
        return self.parts.assets[name]

    def tags(self, samples: Sequence[Sample]) -> list[str]:
        """Returns the model's tags, which are the terms that the training reports affirm most often."""
        return self.cached_asset("tags", lambda: mine_tags(study_reports(samples), self.settings.tags))

    def topics(self, samples: Sequence[Sample]) -> Topics:
        """Returns the model's topics: the chest's, or on other data the commonest tags."""
        return Topics(self.cached_asset("topics", lambda: Topics.from_reports(study_reports(samples)).tags))

    def labels(self, course: TrainingData) -> np.ndarray:
        """Returns (samples, classes) targets for a classifier: the labeller's findings, or else the tags."""
        samples = course.training.samples
        if course.findings is None:
            return tag_matrix(sample_reports(samples), self.tags(samples))
        truth = course.truth(samples)
        if truth.shape[1] > self.settings.tags:
            raise MedreportError(
                f"The labeller has {truth.shape[1]} classes, so model.tags must be no fewer."
            )
        return truth

    def topic_logits(self, logits: Tensor, classes: Sequence[str]) -> dict[str, Tensor]:
        """Returns `finding_logits`, given the (studies, topics) logits of a classifier of topics."""
        if (tags := self.parts.assets.get("topics")) is not None:
            return tag_logits(logits, tags, classes)
        columns = list(TOPICS)
        return {
            cls: logits[:, columns.index(TOPIC_OF_CLASS[cls])] for cls in classes if cls in TOPIC_OF_CLASS
        }

    @classmethod
    def footnote(cls, settings: Any, trunk: TrunkSettings, rewards: Collection[str]) -> str:
        """Returns the warning that these are not the authors' results."""
        return (
            "An approximation of the published method, with departures. These are not its authors' results."
        )


def tag_logits(logits: Tensor, tags: Sequence[str], classes: Sequence[str]) -> dict[str, Tensor]:
    """Returns `finding_logits`, given the (studies, tags) logits. A class needs a tag of its own name."""
    # The tag "normal" says that one organ is, and not that the study is.
    names = {
        cls: (cls.lower(), TOPIC_OF_CLASS.get(cls)) for cls in classes if TOPIC_OF_CLASS.get(cls) != "normal"
    }
    return {cls: logits[:, tags.index(tag)] for cls in names for tag in names[cls] if tag and tag in tags}


def sample_reports(samples: Sequence[Sample]) -> list[str]:
    """Returns each sample's first reference report."""
    return [sample.references[0] for sample in samples]


def study_reports(samples: Sequence[Sample]) -> list[str]:
    """Returns each patient's distinct reports, for counting.

    With `views: each`, a study is several samples.
    """
    pairs = ((sample.patient or row, sample.references[0]) for row, sample in enumerate(samples))
    return [report for _, report in dict.fromkeys(pairs)]


def batch_rows(values: np.ndarray, batch: Batch) -> Tensor:
    """Returns the batch's rows of an array that has one row per training sample, on the batch's device."""
    return send(values[batch.rows], batch.present.device)
