"""After Clinical-BERT (Yan and Pei, AAAI 2022): one BERT over patches and words, pretrained on four tasks."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from medreport.data.devices import send
from medreport.data.loader import Batch
from medreport.data.ranks import batch_mean
from medreport.data.vocabulary import SPECIALS
from medreport.methods.base import Epoch, Losses, Parts, TrainingData, word_vocabulary
from medreport.methods.shared.approximation import Approximation, batch_rows
from medreport.methods.shared.layers import EMBEDDING_STD, PatchEmbedding, prepend
from medreport.methods.shared.losses import bce, hinge
from medreport.nn.layers import Dimensions, Encoder, EncoderLayer, WordEmbedding
from medreport.nn.state import State
from medreport.settings import Count, Natural, NonNegative, Share


@dataclass(frozen=True)
class ClinicalBertSettings(Dimensions):
    """Clinical-BERT's settings under `model`."""

    pretraining_epochs: Natural = 20
    tags: Count = 100  # The tags' words stand in for MeSH words.
    masked: Share = 0.15  # This share of the words, and of the MeSH words, is predicted in pretraining.
    causal_share: Share = 0.75  # This share of the batches takes the sequence-to-sequence mask.
    nearest_patches: Count = 8
    margin: NonNegative = 0.2


def corrupt_tokens(
    tokens: Tensor, eligible: Tensor, share: float, replacements: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Applies BERT's masking to a `share` of the `eligible` tokens.

    It returns the tokens with a tenth of the chosen ones replaced at random, which tokens are chosen, and
    which eight tenths of those must be shown as [MASK].
    """
    choice_draw, action_draw, word_draw = send(torch.rand(3, *tokens.shape), tokens.device)
    chosen = eligible & (choice_draw < share)
    random_words = replacements[(word_draw * len(replacements)).long() % len(replacements)]
    return random_words.where(chosen & (action_draw > 0.9), tokens), chosen, chosen & (action_draw < 0.8)


def matching_scores(patches: Tensor, present: Tensor, words: Tensor, is_mesh: Tensor, nearest: int) -> Tensor:
    """Returns (images, reports): the mean cosine of each MeSH word with a mixture of its nearest patches."""
    words = F.normalize(words.float(), dim=-1).flatten(0, 1)
    cosines = (words @ F.normalize(patches.float(), dim=-1).mT).float()  # (images, all words, patches)
    cosines = cosines.masked_fill(~present[:, None], -torch.inf)
    best, indices = cosines.topk(min(nearest, patches.shape[1]))
    mixed = torch.zeros_like(cosines).scatter(2, indices, best.softmax(-1)) @ patches.float()
    scores = (F.normalize(mixed.float(), dim=-1) * words).sum(-1).unflatten(1, is_mesh.shape)
    return (scores * is_mesh).sum(2) / is_mesh.sum(1).clamp(min=1)


class ClinicalBert(Approximation):
    """A BERT over [CLS; SEP; patches; words], which generates by predicting a [MASK] after the last word."""

    Settings = ClinicalBertSettings

    def __init__(self, settings: ClinicalBertSettings, parts: Parts) -> None:
        super().__init__(settings, parts)
        words = word_vocabulary(self)
        self.patches = PatchEmbedding(self.vision, settings)
        self.embedding = WordEmbedding(len(words), settings, words.pad)
        self.cls_sep = nn.Parameter(torch.randn(2, settings.width))
        self.mask = nn.Parameter(torch.zeros(settings.width))
        self.types = nn.Parameter(EMBEDDING_STD * torch.randn(2, settings.width))
        self.bert = Encoder(
            replace(settings, encoder_layers=settings.layers, encoder_feed_forward=settings.feed_forward)
        )
        self.head = nn.Linear(settings.width, len(words))
        self.classifier = nn.Linear(settings.width, settings.tags)

    def prepare(self, course: TrainingData) -> None:
        """Labels the training reports, and finds the tokens that stand in for MeSH words."""
        course.training.pool = 1  # Batches by length would give a report much the same negatives every time.
        all_tokens = np.arange(len(self.vocabulary))
        is_word = all_tokens >= len(SPECIALS)
        tag_tokens = self.vocabulary.token_ids(" ".join(self.tags(course.training.samples)))
        is_mesh = is_word & np.isin(all_tokens, tag_tokens)
        device = course.training.device
        self.truth = self.labels(course)
        self.is_mesh = send(is_mesh, device)
        self.words = send(all_tokens[is_word], device)
        self.mesh_words = send(all_tokens[is_mesh], device) if is_mesh.any() else self.words

    def embed_images(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Returns the embeddings of [CLS], [SEP] and the patches, and their mask."""
        # Attention does not care where [SEP] lies, so it comes before the patches.
        x, present = prepend(self.cls_sep, *self.patches(self.vision(batch.images), batch))
        if present is None:
            present = x.new_ones(x.shape[:2], dtype=torch.bool)
        return x + self.types[0], present

    def embed_words(self, tokens: Tensor, first: int = 0, is_masked: Tensor | None = None) -> Tensor:
        """Returns the embeddings of tokens that begin at position `first`, with [MASK] where `is_masked`."""
        x = self.embedding.table(tokens) * self.embedding.scale
        if is_masked is not None:
            x = self.mask.where(is_masked[:, :, None], x)
        return self.embedding.dropout(self.embedding.positions(x, first) + self.types[1])

    def run_layers(self, x: Tensor, cached: int, visible: Tensor, state: State) -> Tensor:
        """Returns BERT's states for `x`, and caches the keys of its first `cached` positions in `state`.

        `visible` is (rows, queries, keys), where the keys are those already cached and then those of `x`.
        """
        for layer in self.bert.layers:
            assert isinstance(layer, EncoderLayer)

            def attend(h: Tensor, layer: EncoderLayer = layer) -> Tensor:
                kept = layer.attention.cache_keys_values(h[:, :cached], state)
                transient = layer.attention.keys_values(h[:, cached:])
                return layer.attention(h, torch.cat([kept, transient], dim=3), visible[:, None])

            x = layer.around_feed_forward(layer.around_attention(x, attend), layer.feed_forward)
        return self.bert.norm(x)

    def start(self, batch: Batch) -> State:
        """Returns a state that holds every layer's keys and values for the images."""
        x, present = self.embed_images(batch)
        state = State(own={"present": present})
        self.run_layers(x, x.shape[1], present[:, None], state)
        return state

    def forward(self, state: State, tokens: Tensor) -> Tensor:
        """Returns the logits of a [MASK] after each token, which sees the image and the words so far."""
        first = state.position
        length = tokens.shape[1]
        state.position += length
        all_masked = torch.ones_like(tokens, dtype=torch.bool)
        x = torch.cat(
            [self.embed_words(tokens, first), self.embed_words(tokens, first + 1, all_masked)], dim=1
        )

        # The queries are the words and then their [MASK]s.
        causal = torch.ones(length, first + length, dtype=torch.bool, device=x.device).tril(first)
        sees_itself = torch.eye(2 * length, dtype=torch.bool, device=x.device)[:, length:]
        sees_text = torch.cat([causal.repeat(2, 1), sees_itself], dim=1)
        sees_image = state.own["present"][:, None].expand(-1, 2 * length, -1)
        visible = torch.cat([sees_image, sees_text.expand(len(x), -1, -1)], dim=2)
        return self.head(self.run_layers(x, length, visible, state)[:, length:])

    def masked_loss(self, batch: Batch, image: tuple[Tensor, Tensor], *, mesh: bool, causal: bool) -> Tensor:
        """Returns the loss of predicting masked words, or masked MeSH words. `image` is `embed_images`'s."""
        tokens = batch.tokens
        patches, present = image
        is_token = tokens != self.vocabulary.pad
        if mesh:
            eligible, replacements = self.is_mesh[tokens], self.mesh_words
        else:
            eligible, replacements = is_token & (tokens != self.vocabulary.start), self.words
        corrupted, chosen, is_masked = corrupt_tokens(tokens, eligible, self.settings.masked, replacements)
        x = torch.cat([patches, self.embed_words(corrupted, 0, is_masked)], 1)
        visible = torch.cat([present, is_token], 1)[:, None]
        if causal:  # The whole image has one position, before the words.
            positions = (torch.arange(x.shape[1], device=x.device) - patches.shape[1]).clamp(min=-1)
            visible = visible & (positions <= positions[:, None])
        logits = self.head(self.run_layers(x, x.shape[1], visible, State())[:, patches.shape[1] :])
        token_losses = F.cross_entropy(logits.flatten(0, 1), tokens.flatten(), reduction="none")
        return batch_mean(token_losses, chosen.flatten())

    def finding_logits(self, batch: Batch, classes: Sequence[str]) -> dict[str, Tensor]:
        """Returns the classifier's logits of the labeller's classes."""
        logits = self.classifier(self.bert(*self.embed_images(batch))[:, 0])
        return dict(zip(classes, logits.T, strict=False))

    def losses(self, batch: Batch, epoch: Epoch) -> Losses:
        """Returns the four losses of pretraining, and after it the reports' cross-entropy."""
        if not epoch.pretraining:
            return super().losses(batch, epoch)
        settings = self.settings
        is_mesh = self.is_mesh[batch.tokens]
        causal = bool(torch.rand(()) < settings.causal_share)
        x, present = image = self.embed_images(batch)
        scores = matching_scores(
            x[:, 2:], present[:, 2:], self.embed_words(batch.tokens), is_mesh, settings.nearest_patches
        )
        return {
            "masked_words": self.masked_loss(batch, image, mesh=False, causal=causal),
            "masked_mesh": self.masked_loss(batch, image, mesh=True, causal=causal),
            "diagnosis": bce(self.classifier(self.bert(x, present)[:, 0]), batch_rows(self.truth, batch)),
            "matching": hinge(scores, settings.margin, is_mesh.any(1)),
        }

    @property
    def pretraining_epochs(self) -> int:
        """The number of epochs on the four pretraining tasks."""
        return self.settings.pretraining_epochs

    @classmethod
    def uses_labeller(cls, settings: ClinicalBertSettings) -> bool:
        """Returns true, since the diagnosis task predicts the labeller's findings."""
        return True
