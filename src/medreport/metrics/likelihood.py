"""Scores of how likely a model finds the references. They need no search, so they vary less than BLEU."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from medreport.metrics.base import Measure, Metric, References


class _FromModel(Metric):
    """Its statistics are columns that `training/likelihood.py` puts beside the predictions."""

    as_written, source = True, "the likelihoods of a model that writes word by word"

    def measure(self, references: References, read: Callable[[str], str] = str) -> Measure:
        own = super().measure(references)
        return replace(own, statistics=lambda cells: np.asarray(cells, float), columns=self.columns)


class Nll(_FromModel):
    title, higher_is_better = "NLL", False
    columns = ("reference_nats", "reference_words")

    def score(self, sums: np.ndarray, studies: np.ndarray) -> np.ndarray:
        return sums[:, 0] / sums[:, 1]


class ImageGain(_FromModel):
    title, columns = "Image gain", ("image_gain",)


class ImageMatch(_FromModel):
    title, columns = "Image match", ("image_match",)


COLUMNS = (*Nll.columns, *ImageGain.columns, *ImageMatch.columns)
