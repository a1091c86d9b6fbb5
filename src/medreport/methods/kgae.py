"""After KGAE (Liu et al., NeurIPS 2021): images and reports both become mixtures of one graph's nodes."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from medreport.data.loader import Batch
from medreport.methods.base import Epoch, Losses, Parts, TrainingData, nll
from medreport.methods.shared.approximation import Approximation, batch_rows, study_reports
from medreport.methods.shared.layers import PatchEmbedding, masked_mean
from medreport.methods.shared.losses import bce
from medreport.methods.shared.terms import commonest_mentions, cooccurrence, mention_matrix
from medreport.nn.attention import Attention
from medreport.nn.decoders import CrossAttentionDecoder
from medreport.nn.layers import Dimensions, Encoder, WordEmbedding, feed_forward
from medreport.nn.state import State
from medreport.settings import Count, Natural


@dataclass(frozen=True)
class KgaeSettings(Dimensions):
    """KGAE's settings under `model`."""

    nodes: Count = 200
    bank: Count = 10_000  # The knowledge bank has this many rows.
    tags: Count = 100  # They are the labels where there is no labeller.
    alignment_epochs: Count = 10  # In phase 1, both encoders learn the labels.
    reconstruction_epochs: Natural = 10  # In phase 2, the decoder reconstructs reports.
    supervised: bool = True  # In phase 3, it generates from images. If this is false, phase 2 goes on.


class Kgae(Approximation):
    """An auto-encoder of reports through a knowledge graph, into which an image encoder maps images too."""

    Settings = KgaeSettings
    edges: Tensor  # (nodes, nodes) Each row holds a node's share of its co-occurrences with the others.

    def __init__(self, settings: KgaeSettings, parts: Parts) -> None:
        super().__init__(settings, parts)
        width = settings.width
        self.patches = PatchEmbedding(self.vision, settings)
        self.embedding = WordEmbedding(len(self.vocabulary), settings, self.vocabulary.pad)
        self.report_encoder = Encoder(settings)
        self.nodes = nn.Parameter(torch.randn(settings.nodes, width))
        self.pass_on = nn.Linear(width, width, bias=False)
        self.register_buffer("edges", torch.zeros(settings.nodes, settings.nodes))
        self.from_image = Attention(width, settings.heads, settings.dropout)
        self.from_report = Attention(width, settings.heads, settings.dropout)
        self.map = nn.Sequential(
            feed_forward(width, settings.encoder_feed_forward, settings.dropout), nn.LayerNorm(width)
        )
        self.classifier = nn.Linear(width, settings.tags)
        self.bank = nn.Parameter(torch.randn(settings.bank, width))
        self.decoder = CrossAttentionDecoder(len(self.vocabulary), settings, self.vocabulary.pad)

    def prepare(self, course: TrainingData) -> None:
        """Builds the graph from the reports' commonest affirmed and denied terms, and labels the reports."""
        reports = study_reports(course.training.samples)
        size = self.settings.nodes
        nodes = self.cached_asset("nodes", lambda: commonest_mentions(reports, size, include_denied=True))
        mentions = [(term, affirmed) for term, affirmed in nodes]  # A stored model has them as lists.
        counts = cooccurrence(mention_matrix(reports, mentions), size)
        self.edges.copy_(torch.from_numpy(counts / np.maximum(counts.sum(1, keepdims=True), 1)))
        self.truth = self.labels(course)

    def project_onto_graph(self, x: Tensor, attention: Attention) -> Tensor:
        """Returns G, a mixture of the graph's nodes for each vector of `x`. Nothing else of `x` passes."""
        nodes = self.nodes + (self.edges @ self.pass_on(self.nodes)).relu()
        return self.map(attention(x, attention.keys_values(nodes[None])))

    def encode_images(self, batch: Batch) -> tuple[Tensor, Tensor | None]:
        """Returns the patches' G as (studies, patches, width), and its mask."""
        x, present = self.patches(self.vision(batch.images), batch)
        return self.project_onto_graph(x, self.from_image), present

    def encode_reports(self, batch: Batch) -> tuple[Tensor, Tensor | None]:
        """Returns the reference reports' G as (studies, length, width), and its mask."""
        present = batch.tokens != self.vocabulary.pad
        x = self.report_encoder(self.embedding(batch.tokens), present)
        return self.project_onto_graph(x, self.from_report), present

    def start_decoder(self, g: Tensor, present: Tensor | None) -> State:
        """Returns the decoder's state after K = softmax(G Bᵀ / √width) B, where B is the bank."""
        # Without the scale, every G soon picks one of a few rows for good.
        weights = (g @ self.bank.T * g.shape[-1] ** -0.5).softmax(-1)
        return self.decoder.start(weights @ self.bank, present)

    def start(self, batch: Batch) -> State:
        """Returns the decoder's state after the images."""
        return self.start_decoder(*self.encode_images(batch))

    def forward(self, state: State, tokens: Tensor) -> Tensor:
        """Returns the decoder's (rows, length, words) logits."""
        return self.decoder(state, tokens)

    def phase(self, epoch: Epoch) -> int:
        """Returns the epoch's phase: 1 for alignment, 2 for reconstruction and 3 for supervised training."""
        if epoch.pretraining:
            return 1 if epoch.number <= self.settings.alignment_epochs else 2
        return 3 if self.settings.supervised else 2

    def finding_logits(self, batch: Batch, classes: Sequence[str]) -> dict[str, Tensor]:
        """Returns the classifier's logits of the labeller's classes."""
        logits = self.classifier(masked_mean(*self.encode_images(batch)))
        return dict(zip(classes, logits.T, strict=False))

    def losses(self, batch: Batch, epoch: Epoch) -> Losses:
        """Returns the losses of the epoch's phase."""
        if self.phase(epoch) == 1:
            encodings = {
                "image_labels": self.encode_images(batch),
                "report_labels": self.encode_reports(batch),
            }
            truth = batch_rows(self.truth, batch)
            return {
                name: bce(self.classifier(masked_mean(g, present)), truth)
                for name, (g, present) in encodings.items()
            }
        if self.phase(epoch) == 3:
            return super().losses(batch, epoch)
        with torch.no_grad():
            g, present = self.encode_reports(batch)
        logits = self(self.start_decoder(g, present), batch.tokens[:, :-1])
        return {"reconstruction": nll(logits, batch.tokens, self.vocabulary.pad)}

    def needs_images(self, epoch: Epoch) -> bool:
        """Returns false while the decoder reconstructs reports."""
        return self.phase(epoch) != 2

    @property
    def pretraining_epochs(self) -> int:
        """The number of epochs in phases 1 and 2."""
        return self.settings.alignment_epochs + self.settings.reconstruction_epochs

    @classmethod
    def uses_labeller(cls, settings: KgaeSettings) -> bool:
        """Returns true, since phase 1 predicts the labeller's findings."""
        return True
