"""After PPKED (Liu et al., CVPR 2021): a decoder mixes topics' regions, similar reports and a graph."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from medreport.data.devices import send
from medreport.data.loader import Batch
from medreport.errors import MedreportError
from medreport.methods.base import Epoch, Losses, Parts, TrainingData, word_vocabulary
from medreport.methods.shared.approximation import Approximation, batch_rows, sample_reports, study_reports
from medreport.methods.shared.graph import FindingGraph
from medreport.methods.shared.layers import CrossAttentionBlock, PatchEmbedding, masked_mean
from medreport.methods.shared.losses import bce
from medreport.methods.shared.retrieval import Index, batch_owners
from medreport.methods.shared.topics import TOPIC_COUNT
from medreport.nn.attention import Attention
from medreport.nn.decoders import CrossAttentionDecoder
from medreport.nn.layers import Dimensions
from medreport.nn.state import State
from medreport.nn.trunks import TrunkSettings
from medreport.settings import Count, Natural


@dataclass(frozen=True)
class PpkedSettings(Dimensions):
    """PPKED's settings under `model`."""

    retrieved: Count = 100  # This many similar reports are retrieved for a study.
    graph_layers: Count = 3
    pretraining_epochs: Natural = 5  # Pretraining classifies the topics.


class DistillingAttention(Attention):
    """Cross-attention to three gated sources, MHA(h, I' + λ1 G' + λ2 R'), with gates for each word and patch.

    Keys and values are linear in the three sources, so each is projected once, and the gates are applied to
    the scores and to the attention weights.
    """

    def __init__(self, settings: PpkedSettings) -> None:
        super().__init__(settings.width, settings.heads, settings.dropout)
        self.word_gates = nn.Linear(settings.width, 2)
        self.patch_gates = nn.Linear(3 * settings.width, 2, bias=False)

    def keys_values(self, x: Tensor) -> Tensor:
        """Returns each patch's two gate logits, followed by each source's keys and values.

        `x` is (studies, patches, 3, width).
        """
        projected = self.key_value(x)
        # The sum of the sources must have the bias only once.
        projected = torch.cat([projected[:, :, :1], projected[:, :, 1:] - self.key_value.bias], dim=2)
        return torch.cat([self.patch_gates(x.flatten(2)), projected.flatten(2)], dim=2)

    def forward(
        self, x: Tensor, keys_values: Tensor, mask: Tensor | None = None, *, fused: bool = True
    ) -> Tensor:
        """Returns what the (rows, length, width) words read from the gated sum of the sources."""
        h = x.reshape(len(keys_values), -1, x.shape[-1])
        gates = (self.word_gates(h)[:, :, None] + keys_values[:, None, :, :2]).sigmoid()
        gates = F.pad(gates, (1, 0), value=1.0)  # I' is never gated.
        gates = gates.permute(0, 3, 1, 2)[:, :, None]  # (studies, 3, 1, words, patches)
        keys, values = keys_values[:, :, 2:].unflatten(2, (3, 2, self.heads, -1)).permute(3, 0, 2, 4, 1, 5)
        query = self.query(h).unflatten(2, (self.heads, -1)).transpose(1, 2)[:, None]
        scores = (gates * (query @ keys.mT)).sum(1) * keys.shape[-1] ** -0.5
        if mask is not None:
            scores = scores.masked_fill(~mask, -torch.inf)
        weights = F.dropout(scores.softmax(-1), self.dropout, self.training)
        mixed = ((gates * weights[:, None]) @ values).sum(1)
        return self.out(mixed.transpose(1, 2).reshape(x.shape))


class Ppked(Approximation):
    """A decoder on three sources: topic-aligned patches I', a finding graph G' and retrieved reports R'."""

    Settings = PpkedSettings
    holds = "every training report"
    retrieves = True

    def __init__(self, settings: PpkedSettings, parts: Parts) -> None:
        super().__init__(settings, parts)
        words = word_vocabulary(self)
        self.patches = PatchEmbedding(self.vision, settings)
        self.graph = FindingGraph(settings.width, settings.graph_layers)
        self.topic_embedding = nn.Parameter(torch.randn(TOPIC_COUNT, settings.width))
        self.read_topics = CrossAttentionBlock(settings)
        self.read_patches = CrossAttentionBlock(settings)
        self.read_reports = CrossAttentionBlock(settings)
        self.read_graph = CrossAttentionBlock(settings)
        self.norm = nn.LayerNorm(settings.width)
        self.classifier = nn.Linear(settings.width, TOPIC_COUNT)
        self.report_words = nn.EmbeddingBag(len(words), settings.width, mode="max", padding_idx=words.pad)
        self.index = self._empty_index()
        self.decoder = CrossAttentionDecoder(len(words), settings, words.pad)
        for layer in self.decoder.layers:
            layer.cross = DistillingAttention(settings)

    @torch.no_grad()
    def prepare(self, course: TrainingData) -> None:
        """Labels the topics, builds their graph, and indexes every training report by its images."""
        samples = course.training.samples
        topics = self.topics(samples)
        self.graph.set_edges(topics.edges(study_reports(samples)))
        self.truth = topics.label(sample_reports(samples))
        pos_weight = (1 + (~self.truth).sum(0)) / (1 + self.truth.sum(0))
        self.pos_weight = send(pos_weight.astype(np.float32), course.training.device)

        length = max(len(sample.tokens) for sample in samples)
        self.parts.assets["index"] = [len(samples), length]
        self.index = self._empty_index()
        for batch in course.training.in_order():
            vectors = batch.mean_of_views(self.vision(batch.images).mean(1))
            tokens = F.pad(batch.tokens, (0, length - batch.tokens.shape[1]))
            self.index.push(vectors, tokens, batch_owners(batch))

    def align_with_topics(self, i: Tensor, present: Tensor | None) -> Tensor:
        """Returns I', in which the patches I have attended to the topics, and the result to the patches."""
        t = self.read_topics(i, self.topic_embedding.expand(len(i), -1, -1))
        return self.norm(t + self.read_patches(t, i, present))

    def start(self, batch: Batch) -> State:
        """Retrieves similar reports, and returns the decoder's state after I', G' and R'."""
        features = self.vision(batch.images)
        i, present = self.patches(features, batch)
        similar = self.index(
            batch.mean_of_views(features.mean(1)), batch_owners(batch), self.settings.retrieved
        )
        reports = self.report_words(similar.flatten(0, 1)).unflatten(0, similar.shape[:2])
        aligned = self.align_with_topics(i, present)
        from_graph = self.read_graph(aligned, self.graph(i, present))
        from_reports = self.read_reports(aligned, reports)
        return self.decoder.start(torch.stack([aligned, from_graph, from_reports], dim=2), present)

    def forward(self, state: State, tokens: Tensor) -> Tensor:
        """Returns the decoder's (rows, length, words) logits."""
        return self.decoder(state, tokens)

    def classify(self, batch: Batch) -> Tensor:
        """Returns the (studies, topics) logits."""
        i, present = self.patches(self.vision(batch.images), batch)
        return self.classifier(masked_mean(self.align_with_topics(i, present), present))

    def finding_logits(self, batch: Batch, classes: Sequence[str]) -> dict[str, Tensor]:
        """Returns the classifier's logits of the classes that are topics."""
        return self.topic_logits(self.classify(batch), classes)

    def losses(self, batch: Batch, epoch: Epoch) -> Losses:
        """Returns the topic classifier's loss in pretraining, and after it the reports' cross-entropy."""
        if not epoch.pretraining:
            return super().losses(batch, epoch)
        return {
            "topics": bce(self.classify(batch), batch_rows(self.truth, batch), pos_weight=self.pos_weight)
        }

    @property
    def pretraining_epochs(self) -> int:
        """The number of epochs in which the model learns to classify the topics."""
        return self.settings.pretraining_epochs

    @classmethod
    def check(cls, settings: PpkedSettings, trunk: TrunkSettings) -> None:
        """Raises `MedreportError` unless the trunk is frozen."""
        if trunk.fine_tune:
            raise MedreportError("PPKED indexes the trunk's features once, so trunk.fine_tune must be false.")

    def _empty_index(self) -> Index:
        """Returns an index of the size that the assets record, on the model's device."""
        size, length = self.parts.assets.get("index", (1, 1))
        return Index(size, self.vision.channels, length, fixed=True).to(self.vision.centre.device)
