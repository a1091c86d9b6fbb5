"""What a method sees of the images, whether they come as pixels or as cached features."""

from collections.abc import Iterable
from typing import Any, Self

import torch
from torch import Tensor, nn

from medreport.nn.trunks import Trunk, TrunkSettings


class Vision(nn.Module):
    def __init__(self, settings: TrunkSettings, note: dict[str, Any]) -> None:
        super().__init__()
        self.settings = settings
        self.trunk = Trunk(settings, note).requires_grad_(settings.fine_tune)
        self.grid, self.channels = settings.grid, self.trunk.channels
        self.centre: Tensor
        self.spread: Tensor
        self.register_buffer("centre", torch.zeros(self.grid**2, self.channels))
        self.register_buffer("spread", torch.ones(()))

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.trunk.train(mode and self.settings.fine_tune)
        return self

    def forward(self, images: Tensor) -> Tensor:
        """Pixels or cached features -> (images, grid², channels)."""
        if images.ndim == 4:
            images = self.trunk(images) if self.settings.fine_tune else self.cacheable(images)
        return (images.float() - self.centre) / self.spread

    def cacheable(self, pixels: Tensor) -> Tensor:
        """A frozen trunk's output, rounded as the cache holds it, so that both ways give the same report."""
        with torch.autocast(pixels.device.type, enabled=False):
            return self.trunk(pixels).half()

    def calibrate(self, features: Iterable[Tensor]) -> None:
        """Centres cached features on the mean training image, which otherwise drowns what differs."""
        count, total, squares = 0, torch.zeros(()).double(), torch.zeros(()).double()
        for batch in features:
            values = batch.cpu().double()
            count, total, squares = (
                count + len(values),
                total + values.sum(0),
                squares + values.square().sum(0),
            )
        self.centre.copy_(total / count)
        variance = (squares / count - (total / count) ** 2).mean()
        self.spread.fill_(float(variance.sqrt()) if variance > 1e-12 else 1.0)
