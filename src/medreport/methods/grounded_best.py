"""Grounded with a second classifier, a fine-tuned copy of its image encoder, whose log-odds it averages in.

The two err differently. The frozen one reads every view and the indication, and is the better judge of shapes
such as scoliosis. The fine-tuned one reads the first view, and is the better judge of textures.
"""

from collections.abc import Collection, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from medreport.data.devices import send
from medreport.data.loader import Batch
from medreport.data.ranks import batch_mean
from medreport.errors import MedreportError
from medreport.methods.base import Epoch, Losses, Parts, TrainingData
from medreport.methods.grounded.method import Grounded, GroundedSettings
from medreport.nn.augmentation import dropping_patches, warp
from medreport.nn.trunks import TrunkSettings, transformer_blocks
from medreport.nn.vision import Vision
from medreport.settings import Share

FROZEN_GRID = 6  # The frozen features are cached on this grid, so `grounded` shares their cache.
KEPT_PATCHES = 0.5  # A vision Transformer is trained on this share of each image's patches.
REGIONS = 3  # The head also reads the mean of each of so many regions a side.
REGION_SCALE = 0.1  # Their many weights would otherwise learn too fast.
PLACE_SCALE = 10.0  # A place's one weight would otherwise learn too slowly.
CALIBRATION_IMAGES = 128  # The head's inputs are standardised by about so many images.


@dataclass(frozen=True)
class GroundedBestSettings(GroundedSettings):
    """The settings of `grounded_best` under `model`."""

    incidental: bool = True
    tuned_share: Share = 0.5  # This is the fine-tuned network's share of the log-odds.


class AttentionHead(nn.Module):
    """Scores each class in every patch, and pools the patches with a softmax that favours high scores."""

    spread: Tensor  # (channels,) the standard deviation of the features

    def __init__(self, grid: int, channels: int, classes: int) -> None:
        super().__init__()
        self.grid = grid
        self.register_buffer("spread", torch.ones(channels))
        self.patch_weight = nn.Parameter(torch.zeros(channels, 2 * classes))
        self.place = nn.Parameter(torch.zeros(FROZEN_GRID**2, classes))
        self.region_weight = nn.Parameter(torch.zeros(REGIONS**2 * channels, classes))
        self.bias = nn.Parameter(torch.zeros(classes))

    def forward(self, features: Tensor, is_kept: Tensor) -> Tensor:
        """Maps (images, patches, channels) features to (images, classes) logits, from the kept patches."""
        with torch.autocast(features.device.type, enabled=False):
            x = features / self.spread
            scores, salience = (x @ self.patch_weight).chunk(2, dim=-1)
            salience = salience + scores + PLACE_SCALE * self.place[self._cells(FROZEN_GRID)]
            attention = salience.masked_fill(~is_kept[:, :, None], -torch.inf).softmax(1)
            in_region = F.one_hot(self._cells(REGIONS), REGIONS**2).T * is_kept[:, None]
            regions = in_region / in_region.sum(2, keepdim=True).clamp(min=1) @ x
            return (
                (scores * attention).sum(1)
                + REGION_SCALE * regions.flatten(1) @ self.region_weight
                + self.bias
            )

    def _cells(self, side: int) -> Tensor:
        """Returns (patches,): each patch's cell in a coarser grid, which has `side` cells a side."""
        steps = torch.arange(self.grid, device=self.bias.device) * side // self.grid
        return (side * steps[:, None] + steps).flatten()


class GroundedBest(Grounded):
    """Grounded, whose log-odds are partly those of a fine-tuned network, which reads `vision`."""

    Settings = GroundedBestSettings
    without_labeller = ""

    def __init__(self, settings: GroundedBestSettings, parts: Parts) -> None:
        super().__init__(settings, parts)
        frozen = replace(parts.trunk, fine_tune=False, grid=min(parts.trunk.grid, FROZEN_GRID))
        self.frozen = Vision(frozen, parts.assets.setdefault("frozen_trunk", {}))
        self.head = self._new_head()
        self._blocks = transformer_blocks(self.vision.trunk.net)
        self._drops_patches = False
        if self._blocks:  # A vision Transformer's embeddings stay as they are.
            self.vision.requires_grad_(False)
            nn.ModuleList(self._blocks).requires_grad_(True)

    @property
    def frozen_vision(self) -> Vision:
        """The image encoder whose features the linear classifier reads."""
        return self.frozen

    def classify(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Returns Grounded's outputs, with each class's log-odds moved towards the network's."""
        log_odds, word_counts = super().classify(batch)
        classes, details = log_odds.tensor_split([len(self.class_info["classes"])], dim=1)
        classes = classes.lerp(self.tuned_logits(batch), self.settings.tuned_share)
        return torch.cat([classes, details], dim=1), word_counts

    def finding_logits(self, batch: Batch, classes: Sequence[str]) -> dict[str, Tensor]:
        """Returns the network's logit of every class."""
        return dict(zip(self.class_info["classes"], self.tuned_logits(batch).T, strict=True))

    def tuned_logits(self, batch: Batch) -> Tensor:
        """Returns the network's (studies, classes) logits. In training, its images are augmented."""
        pixels = batch.by_study(batch.images)[:, 0]
        is_kept = torch.ones(len(pixels), self.vision.grid**2, dtype=torch.bool, device=pixels.device)
        drops_patches = self.training and self._drops_patches
        if drops_patches:
            ranks = torch.rand(is_kept.shape, device=pixels.device).argsort(1)
            is_kept = ranks < KEPT_PATCHES * is_kept.shape[1]
        with dropping_patches(self._blocks, is_kept) if drops_patches else nullcontext():
            features = self.vision(warp(pixels) if self.training else pixels)
        # Under Grad-CAM, `vision` returns every view of one study, and only the first view is read.
        return self.head(features[: len(pixels)], is_kept)

    def losses(self, batch: Batch, epoch: Epoch) -> Losses:
        """Returns the network's cross-entropy of the classes."""
        logits = self.tuned_logits(batch)
        truth = send(self.truth[batch.rows], logits.device)
        losses = F.binary_cross_entropy_with_logits(logits, truth, self.class_weights, reduction="none")
        return {"findings": batch_mean(losses)}

    def prepare(self, course: TrainingData) -> None:
        """Fits Grounded to the frozen features, and readies the network's head for training."""
        if course.findings is None:
            raise MedreportError("grounded_best needs a labeller, and the data set has none. Use grounded.")
        assert course.cached_features
        training = course.training
        targets = self.make_targets(course)
        # Outside studies teach only the network, since they did nothing for the linear classifier.
        self.fit(course.cached_features(self.frozen, training), targets, outside=None)
        for loader in (training, *([course.outside.loader] if course.outside else [])):
            loader.variants = 1  # `warp` takes the place of the loader's crops.
        training.pool = 1  # A report's length tells how abnormal it is, so batches must not go by length.
        # On a coarser grid than the trunk's own, each cell would mix kept and dropped patches.
        self._drops_patches = bool(self._blocks) and self.vision.trunk.own_grid() == self.vision.grid

        names = self.class_info["classes"]
        self.truth = targets.truth[:, : len(names)].numpy()
        rates = torch.from_numpy((self.truth.sum(0) + 0.5) / (len(self.truth) + 1))
        # A rare class counts more, so that it is not drowned. One with a rate of a tenth counts 1.
        self.class_weights = send((rates * (1 - rates) / 0.09) ** -0.25, training.device)
        # A run that starts from a model keeps its head, if that has the same classes.
        if self.parts.assets.get("tuned_classes") != names:
            self.parts.assets["tuned_classes"] = list(names)
            self._reset_head(course, rates)

    def _new_head(self) -> AttentionHead:
        classes = len(self.parts.assets.get("tuned_classes", ()))
        return AttentionHead(self.vision.grid, self.vision.channels, classes).to(self.vision.centre.device)

    @torch.no_grad()
    def _reset_head(self, course: TrainingData, rates: Tensor) -> None:
        """Makes a head that gives every study the classes' `rates`, and standardises its inputs."""
        samples = course.training.samples
        chosen = samples[:: max(1, len(samples) // CALIBRATION_IMAGES)]
        batches = replace(course.training, samples=chosen).in_order()
        trunk = self.vision.trunk.eval()
        features = torch.cat([trunk(batch.by_study(batch.images)[:, 0]) for batch in batches])
        self.vision.calibrate([features])
        self.head = self._new_head()
        self.head.spread.copy_(self.vision(features).std((0, 1), correction=0).clamp(min=1e-3))
        self.head.bias.copy_(rates.logit())

    @classmethod
    def trunk_for(cls, settings: Any, trunk: TrunkSettings) -> TrunkSettings:
        """Returns the trunk's settings with fine-tuning on."""
        return replace(trunk, fine_tune=True)

    @classmethod
    def check(cls, settings: Any, trunk: TrunkSettings) -> None:
        """Accepts any trunk."""

    @classmethod
    def ignores(cls, part: str, key: str) -> bool:
        """Returns true for the search, and for what only self-critical training reads."""
        return part == "train" and key in (
            "search",
            "rewards",
            "nll_weight",
            "group_size",
            "kl_weight",
            "init",
            "batches",
        )

    @classmethod
    def footnote(cls, settings: Any, trunk: TrunkSettings, rewards: Collection[str]) -> str:
        """Returns that its trunk is fine-tuned, as those of the other rows may not be."""
        return "It fine-tunes a copy of its trunk, whatever the size."
