"""After Wang et al. (IEEE TMI 2022): word weights, diagnosis and matching supervise a model with no CNN."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from medreport.data.devices import send
from medreport.data.loader import Batch
from medreport.data.ranks import batch_mean, gather_rows
from medreport.methods.base import Epoch, Losses, Parts, TrainingData
from medreport.methods.r2gen import MemoryLayer, R2Gen, R2GenSettings
from medreport.methods.shared.approximation import Approximation, batch_rows
from medreport.methods.shared.layers import EMBEDDING_STD, prepend
from medreport.methods.shared.losses import bce, hinge
from medreport.nn.state import State
from medreport.settings import Count, NonNegative, Share


@dataclass(frozen=True)
class PureTransformerSettings(R2GenSettings):
    """The pure Transformer's settings under `model`."""

    patch_dropout: Share = 0.1
    tags: Count = 100  # They are the labels where there is no labeller.
    word_weights: bool = True  # If true, rare words count more in the cross-entropy.
    diagnosis: NonNegative = 2.0  # The weight of the classification loss.
    matching: NonNegative = 5.0  # The weight of the image-report matching loss.
    margin: NonNegative = 0.05
    score_penalty: NonNegative = 0.025  # The weight of the squared matching scores.


def word_weights(counts: np.ndarray) -> np.ndarray:
    """Returns 1 + ln(tokens / (1 + count)) for each word, scaled to average 1 over the training tokens."""
    weights = 1 + np.log(counts.sum() / (1 + counts))
    return (weights / np.average(weights, weights=counts)).astype(np.float32)


def position_weights(present: Tensor) -> Tensor:
    """Returns l_t = (n − t + 1)^-0.5 for each of a report's n positions, scaled to sum to 1."""
    remaining = present.flip(1).cumsum(1).flip(1)
    weights = remaining.clamp(min=1) ** -0.5 * present
    return weights / weights.sum(1, keepdim=True)


class PureTransformer(Approximation, R2Gen):
    """R2Gen with a class token, which also classifies the study and is matched with its report."""

    Settings = PureTransformerSettings

    def __init__(self, settings: PureTransformerSettings, parts: Parts) -> None:
        super().__init__(settings, parts)
        width = settings.width
        self.class_token = nn.Parameter(EMBEDDING_STD * torch.randn(1, width))
        self.places = nn.Parameter(EMBEDDING_STD * torch.randn(self.vision.grid**2, width))
        self.classifier = nn.Linear(width, settings.tags)
        self.image_head = nn.Linear(width, width)
        self.text_head = nn.Linear(width, width)

    def prepare(self, course: TrainingData) -> None:
        """Labels the training reports, and weighs each word by its rarity in them."""
        course.training.pool = 1  # Batches by length would give a report much the same negatives every time.
        self.truth = self.labels(course)
        words = np.concatenate([sample.tokens[1:] for sample in course.training.samples])
        weights = word_weights(np.bincount(words, minlength=len(self.vocabulary)))
        if not self.settings.word_weights:
            weights = np.ones_like(weights)
        self.weights = send(weights, self.places.device)

    def encode_images(self, batch: Batch) -> tuple[Tensor, Tensor | None]:
        """Returns the encoded class token and patches, in that order, and their mask."""
        x, present = batch.patches(self.project(self.vision(batch.images)) + self.places)
        x, present = prepend(self.class_token, x, present)
        return self.encoder(x, present), present

    def text_only_and_final_states(self, state: State, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the words' states before any cross-attention, and after the last layer.

        Matching uses the former, since it would be trivial with states that have seen the image.
        """
        first, *others = self.layers
        assert isinstance(first, MemoryLayer)
        x = self.embedding(tokens)
        m = self.memory(x, state)
        text_only = first.attend_to_words(x, m, state)
        x = first.attend_to_image(text_only, m, state)
        for layer in others:
            x = layer(x, m, state)
        return text_only, self.norm(x)

    def finding_logits(self, batch: Batch, classes: Sequence[str]) -> dict[str, Tensor]:
        """Returns the classifier's logits of the labeller's classes."""
        logits = self.classifier(self.encode_images(batch)[0][:, 0])
        return dict(zip(classes, logits.T, strict=False))

    def losses(self, batch: Batch, epoch: Epoch) -> Losses:
        """Returns the word-weighted cross-entropy, the classification loss and the matching loss."""
        settings = self.settings
        targets = batch.tokens[:, 1:]
        is_target = targets != self.vocabulary.pad
        patches, present = self.encode_images(batch)
        state = self.start_decoder(patches, present)
        text_only, states = self.text_only_and_final_states(state, batch.tokens[:, :-1])
        token_losses = F.cross_entropy(self.head(states).flatten(0, 1), targets.flatten(), reduction="none")

        # A weighted mean of cosines is one product with the weighted mean of the unit vectors.
        images = F.normalize(self.image_head(patches[:, 0]).float(), dim=-1)
        words = F.normalize(self.text_head(text_only).float(), dim=-1)
        reports = (words * position_weights(is_target)[:, :, None]).sum(1)
        scores = (gather_rows(images, batch.size) @ gather_rows(reports, batch.size).T).float()
        return {
            "report": batch_mean(self.weights[targets.flatten()] * token_losses, is_target.flatten()),
            "diagnosis": settings.diagnosis
            * bce(self.classifier(patches[:, 0]), batch_rows(self.truth, batch)),
            "matching": settings.matching
            * (hinge(scores, settings.margin) + settings.score_penalty * scores.square().mean()),
        }

    @classmethod
    def uses_labeller(cls, settings: PureTransformerSettings) -> bool:
        """Returns true, since the class token predicts the labeller's findings."""
        return True
