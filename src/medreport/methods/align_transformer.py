"""After AlignTransformer (You et al., MICCAI 2021): tags and regions query each other, round after round."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from medreport.data.loader import Batch
from medreport.errors import MedreportError
from medreport.methods.base import Epoch, Losses, Parts, TrainingData, nll
from medreport.methods.r2gen import R2Gen, R2GenSettings
from medreport.methods.shared.approximation import Approximation, batch_rows, sample_reports, tag_logits
from medreport.methods.shared.layers import CrossAttentionBlock, masked_mean
from medreport.methods.shared.losses import bce
from medreport.methods.shared.terms import tag_matrix
from medreport.nn.attention import Attention
from medreport.settings import Count, Natural, Share


@dataclass(frozen=True)
class AlignTransformerSettings(R2GenSettings):
    """AlignTransformer's settings under `model`."""

    patch_dropout: Share = 0.1
    tags: Count = 100
    chosen_tags: Count = 10  # Each study is aligned with this many of its likeliest tags.
    rounds: Count = 3
    pretraining_epochs: Natural = 5  # Only the tag classifier is pretrained.

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.chosen_tags > self.tags:
            raise MedreportError(f"chosen_tags ({self.chosen_tags}) cannot exceed tags ({self.tags}).")


class AlignmentRound(nn.Module):
    """One round, in which the tags attend to the regions, and the result attends to the tags."""

    def __init__(self, settings: AlignTransformerSettings) -> None:
        super().__init__()
        self.regions = CrossAttentionBlock(settings)
        self.tags = CrossAttentionBlock(settings)
        self.norm = nn.LayerNorm(settings.width)

    def forward(self, v: Tensor, t: Tensor, present: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the regions V_i, the tags T_i and their sum, the grain G_i, each (studies, tags, width)."""
        v = self.regions(t, v, present)
        t = self.tags(v, t)
        return v, t, self.norm(v + t)


class GatedAttention(nn.Module):
    """A decoder's cross-attention to every round's grain, summed as Σ_i σ(W_i [h; c_i] + b_i) * c_i."""

    def __init__(self, settings: AlignTransformerSettings) -> None:
        super().__init__()
        width = settings.width
        self.attention = Attention(width, settings.heads, settings.dropout)
        self.gates = nn.ModuleList(nn.Linear(2 * width, width) for _ in range(settings.rounds))

    def keys_values(self, grains: Tensor) -> Tensor:
        """Returns the keys and values of (studies, rounds, tags, width) grains, stacked by round."""
        return torch.stack([self.attention.keys_values(grain) for grain in grains.unbind(1)], dim=1)

    def forward(self, h: Tensor, keys_values: Tensor, mask: None) -> Tensor:
        """Returns the gated sum of what the words `h` read from each grain. Grains have no padding."""
        gated = []
        for gate, grain_keys_values in zip(self.gates, keys_values.unbind(1), strict=True):
            c = self.attention(h, grain_keys_values)
            gated.append(gate(torch.cat([h, c], -1)).sigmoid() * c)
        return torch.stack(gated).sum(0)


class AlignTransformer(Approximation, R2Gen):
    """R2Gen's decoder on image regions that have been aligned with the study's predicted tags."""

    Settings = AlignTransformerSettings

    def __init__(self, settings: AlignTransformerSettings, parts: Parts) -> None:
        super().__init__(settings, parts)
        del self.encoder
        self.classifier = nn.Linear(settings.width, settings.tags)
        self.tag_embedding = nn.Embedding(settings.tags, settings.width)
        self.rounds = nn.ModuleList(AlignmentRound(settings) for _ in range(settings.rounds))
        for layer in self.layers:
            layer.cross = GatedAttention(settings)

    def prepare(self, course: TrainingData) -> None:
        """Mines the tags, and labels each training report with them."""
        samples = course.training.samples
        self.truth = tag_matrix(sample_reports(samples), self.tags(samples))

    def encode_images(self, batch: Batch) -> tuple[Tensor, None]:
        """Returns the (studies, rounds, tags, width) grains, which need no mask."""
        logits, v, present = self.classify(batch)
        return self.align(self.top_tags(logits), v, present), None

    def classify(self, batch: Batch) -> tuple[Tensor, Tensor, Tensor | None]:
        """Returns the (studies, tags) logits, the patches and their mask."""
        v, present = batch.patches(self.project(self.vision(batch.images)))
        return self.classifier(masked_mean(v, present)), v, present

    def top_tags(self, logits: Tensor) -> Tensor:
        """Returns the indices of each study's likeliest tags."""
        # A small data set gives fewer tags than the classifier has outputs.
        tag_count = len(self.parts.assets.get("tags", ())) or self.settings.tags
        return logits[:, :tag_count].topk(min(tag_count, self.settings.chosen_tags)).indices

    def align(self, tags: Tensor, v: Tensor, present: Tensor | None) -> Tensor:
        """Runs every round on the tags and the patches, and returns (studies, rounds, tags, width) grains."""
        t = self.tag_embedding(tags)
        grains = []
        for alignment_round in self.rounds:
            v, t, grain = alignment_round(v, t, present)
            present = None  # From now on `v` has one row per tag, and no padding.
            grains.append(grain)
        return torch.stack(grains, dim=1)

    def finding_logits(self, batch: Batch, classes: Sequence[str]) -> dict[str, Tensor]:
        """Returns the classifier's logits of the classes that are among the tags."""
        return tag_logits(self.classify(batch)[0], self.parts.assets["tags"], classes)

    def losses(self, batch: Batch, epoch: Epoch) -> Losses:
        """Returns the tag classifier's loss, and after pretraining the reports' cross-entropy too."""
        logits, v, present = self.classify(batch)
        losses = {"tags": bce(logits, batch_rows(self.truth, batch))}
        if epoch.pretraining:
            return losses
        state = self.start_decoder(self.align(self.top_tags(logits), v, present), None)
        return losses | {"report": nll(self(state, batch.tokens[:, :-1]), batch.tokens, self.vocabulary.pad)}

    @property
    def pretraining_epochs(self) -> int:
        """The number of epochs in which only the tag classifier trains."""
        return self.settings.pretraining_epochs
