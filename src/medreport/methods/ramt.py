"""After RAMT (Zhang et al., IEEE TMM 2023): a mean teacher keeps graph-guided features steady under noise."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Annotated

import numpy as np
import torch
from torch import Tensor, nn

from medreport.data.loader import Batch
from medreport.data.ranks import batch_mean
from medreport.methods.base import Epoch, Losses, Parts, TrainingData, nll
from medreport.methods.shared.approximation import Approximation, batch_rows, sample_reports, study_reports
from medreport.methods.shared.graph import FindingGraph
from medreport.methods.shared.layers import EMBEDDING_STD, PatchEmbedding, prepend
from medreport.methods.shared.losses import bce
from medreport.methods.shared.momentum import Momentum
from medreport.methods.shared.topics import TOPIC_COUNT
from medreport.nn.decoders import CrossAttentionDecoder
from medreport.nn.layers import Dimensions, Encoder
from medreport.nn.state import State
from medreport.nn.vision import Vision
from medreport.settings import Count, NonNegative, Range, Share


@dataclass(frozen=True)
class RamtSettings(Dimensions):
    """RAMT's settings under `model`."""

    reported: Annotated[float, Range(0.001, 1)] = 1.0  # It may read the reports of this share of patients.
    graph_layers: Count = 3
    momentum: Share = 0.99
    patch_dropout: Share = 0.1  # This is the noise, which student and teacher each draw for themselves.
    consistency: NonNegative = 1.0  # The full weight of the consistency loss.
    ramp: Share = 0.25  # That weight is reached after this share of the epochs.


class HybridEncoder(nn.Module):
    """Encodes graph nodes g, a dictionary D weighted by the topics' probabilities p, and patches v."""

    def __init__(self, vision: Vision, settings: RamtSettings) -> None:
        super().__init__()
        self.noise = nn.Dropout(settings.patch_dropout)
        self.patches = PatchEmbedding(vision, settings)
        self.graph = FindingGraph(settings.width, settings.graph_layers)
        self.encoder = Encoder(settings)
        self.classifier = nn.Linear(settings.width, TOPIC_COUNT)  # Topic k's row reads g_k alone.
        self.dictionary = nn.Parameter(torch.randn(TOPIC_COUNT, settings.width))
        self.types = nn.Parameter(EMBEDDING_STD * torch.randn(3, settings.width))

    def forward(self, features: Tensor, batch: Batch) -> tuple[Tensor, Tensor | None, Tensor]:
        """Returns H = Encoder([g; p D; v]), its mask, and the (studies, topics) logits of p."""
        v, present = self.patches(self.noise(features), batch)
        g = self.graph(v, present)[:, 1:]
        logits = (g * self.classifier.weight).sum(-1) + self.classifier.bias
        nodes = g + self.types[0]
        entries = logits.sigmoid()[:, :, None] * self.dictionary + self.types[1]
        x, present = prepend(torch.cat([nodes, entries], 1), v + self.types[2], present)
        return self.encoder(x, present), present, logits


def ramp_up(progress: float) -> float:
    """Returns the mean teacher's Gaussian ramp, which rises from about 0 to 1 as `progress` does."""
    return math.exp(-5 * (1 - min(progress, 1)) ** 2)


class Ramt(Approximation):
    """A semi-supervised model, whose encoder must agree with its own moving average on every image."""

    Settings = RamtSettings

    def __init__(self, settings: RamtSettings, parts: Parts) -> None:
        super().__init__(settings, parts)
        self.student = HybridEncoder(self.vision, settings)
        self.teacher = Momentum(self.student, settings.momentum)
        self.decoder = CrossAttentionDecoder(len(self.vocabulary), settings, self.vocabulary.pad)

    def prepare(self, course: TrainingData) -> None:
        """Chooses the patients whose reports it may read, and builds the graph and labels from those.

        They are the same in every run, and a larger share includes the patients of a smaller one.
        """
        patients = [sample.patient or str(row) for row, sample in enumerate(course.training.samples)]
        distinct, patient_index = np.unique(patients, return_inverse=True)
        ranks = np.random.default_rng(0).permutation(len(distinct))
        self.is_reported = ranks[patient_index] < self.settings.reported * len(distinct)
        if not self.is_reported.all():
            course.training.pool = 1  # Batches by length would depend on the withheld reports.

        samples = list(compress(course.training.samples, self.is_reported))
        topics = self.topics(samples)
        edges = topics.edges(study_reports(samples))
        for encoder in (self.student, self.teacher.copy):
            encoder.graph.set_edges(edges)
        self.truth = np.zeros((len(patients), TOPIC_COUNT), bool)
        self.truth[self.is_reported] = topics.label(sample_reports(samples))

    def start(self, batch: Batch) -> State:
        """Returns the decoder's state after the student's encoding of the images."""
        h, present, _ = self.student(self.vision(batch.images), batch)
        return self.decoder.start(h, present)

    def forward(self, state: State, tokens: Tensor) -> Tensor:
        """Returns the decoder's (rows, length, words) logits."""
        return self.decoder(state, tokens)

    def finding_logits(self, batch: Batch, classes: Sequence[str]) -> dict[str, Tensor]:
        """Returns the classifier's logits of the classes that are topics."""
        return self.topic_logits(self.student(self.vision(batch.images), batch)[2], classes)

    def losses(self, batch: Batch, epoch: Epoch) -> Losses:
        """Updates the teacher, and returns two losses on the reported studies and consistency on all."""
        settings = self.settings
        pad = self.vocabulary.pad
        features = self.vision(batch.images)
        self.teacher.update(self.student)
        h, present, logits = self.student(features, batch)
        with torch.no_grad():
            target, _, _ = self.teacher.copy(features, batch)
        is_reported = batch_rows(self.is_reported, batch)
        tokens = batch.tokens.where(is_reported[:, None], pad)
        progress = (epoch.number - 1) / (settings.ramp * epoch.total) if settings.ramp else 1
        weight = settings.consistency * ramp_up(progress)
        return {
            "report": nll(self(self.decoder.start(h, present), tokens[:, :-1]), tokens, pad),
            "topics": bce(logits, batch_rows(self.truth, batch), is_reported),
            "consistency": weight * batch_mean((h - target).float().square().mean(-1), present),
        }

    @classmethod
    def takes_rewards(cls, settings: RamtSettings) -> bool:
        """Returns false if some reports are withheld, since rewards would read them."""
        return settings.reported == 1
