"""Gives a method its images' features, whether the images come as pixels or from the feature cache."""

from collections.abc import Iterable
from typing import Any, Self

import torch
from torch import Tensor, nn

from medreport.nn.trunks import Trunk, TrunkSettings


class Vision(nn.Module):
    """A trunk, followed by the standardisation of its features."""

    def __init__(self, settings: TrunkSettings, note: dict[str, Any]) -> None:
        super().__init__()
        self.settings = settings
        self.trunk = Trunk(settings, note).requires_grad_(settings.fine_tune)
        self.grid = settings.grid
        self.patches = settings.grid**2
        self.channels = self.trunk.channels
        self.centre: Tensor
        self.spread: Tensor
        self.register_buffer("centre", torch.zeros(self.grid**2, self.channels))
        self.register_buffer("spread", torch.ones(()))

    def train(self, mode: bool = True) -> Self:
        """Sets the training mode, in which a frozen trunk takes no part."""
        super().train(mode)
        self.trunk.train(mode and self.settings.fine_tune)
        return self

    def forward(self, images: Tensor) -> Tensor:
        """Maps (images, 3, size, size) pixels, or cached features, to (images, grid², channels)."""
        if images.ndim == 4:
            images = self.encode(images) if self.settings.fine_tune else self.frozen_features(images)
        return (images.float() - self.centre) / self.spread

    def encode(self, pixels: Tensor) -> Tensor:
        """Returns the trunk's own output for (images, 3, size, size) bytes."""
        return self.trunk(pixels)

    def cache_identity(self) -> tuple[str, bytes]:
        """Returns the trunk's name, and all that decides its features except for the preprocessing."""
        weights = sorted(self.trunk.state_dict().items())
        parts = [name.encode() + tensor.cpu().numpy().tobytes() for name, tensor in weights]
        return self.settings.name, b"".join([f"{self.grid}".encode(), *parts])

    def frozen_features(self, pixels: Tensor) -> Tensor:
        """Returns a frozen trunk's output, rounded as in the cache, so both give the same report."""
        with torch.autocast(pixels.device.type, enabled=False):
            return self.encode(pixels).half()

    def calibrate(self, features: Iterable[Tensor]) -> None:
        """Sets the mean and the scale of the features, from batches of the training images' features.

        Without centring, the mean image would drown what differs between images.
        """
        count = 0
        total = squares = torch.zeros(()).double()
        for batch in features:
            values = batch.cpu().double()
            count += len(values)
            total = total + values.sum(0)
            squares = squares + values.square().sum(0)
        self.centre.copy_(total / count)
        variance = (squares / count - (total / count) ** 2).mean()
        self.spread.fill_(float(variance.sqrt()) if variance > 1e-12 else 1.0)
