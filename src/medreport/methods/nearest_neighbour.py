"""A floor, or trivial baseline: the report of the most similar training study."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from medreport.data.loader import Batch
from medreport.decoding.config import Search
from medreport.methods.base import Method, Parts, Report, TrainingData
from medreport.progress import progress


@dataclass(frozen=True)
class NoSettings:
    """The settings of a method that has none."""


class NearestNeighbour(Method):
    """A baseline that retrieves a training report by the cosine of the trunk's mean features."""

    Settings = NoSettings
    is_floor = True
    holds = "every training report"
    retrieves = True
    known: Tensor  # (training studies, channels) Their embeddings.

    def __init__(self, settings: NoSettings, parts: Parts) -> None:
        super().__init__(settings, parts)
        self.register_buffer("known", torch.zeros(len(parts.assets.get("reports", [])), self.vision.channels))

    def embed(self, batch: Batch) -> Tensor:
        """Returns (studies, channels): the mean patch at unit length, so that a dot product is a cosine."""
        return F.normalize(batch.mean_of_views(self.vision(batch.images).mean(1)), dim=-1)

    @torch.no_grad()
    def prepare(self, course: TrainingData) -> None:
        """Stores every training study's embedding and report."""
        self.eval()
        batches = progress(course.training.in_order(), "Embedding", "batches", total=len(course.training))
        self.known = torch.cat([self.embed(batch) for batch in batches])
        self.parts.assets["reports"] = [sample.references[0] for sample in course.training.samples]

    def write(self, batch: Batch, search: Search) -> list[Report]:
        """Returns the report of each study's nearest training study."""
        nearest = (self.embed(batch) @ self.known.T).argmax(1)
        return [Report(self.parts.assets["reports"][row]) for row in nearest.tolist()]

    @classmethod
    def ignores(cls, part: str, key: str) -> bool:
        """Returns true for the optimiser's settings and for `train.search`, which a subclass may use."""
        return super().ignores(part, key) or (cls is NearestNeighbour and key == "search")
