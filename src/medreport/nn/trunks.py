"""Image trunks: the built-in one, timm's and the Hugging Face hub's, all giving a square grid of patches."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from medreport.errors import MedreportError
from medreport.nn.hub import fetching, load_local_weights, transformers_model
from medreport.settings import Count, Natural

IMAGENET = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}
_CACHED_PIXELS = 4 * 224**2  # with more at once, a CPU waits on memory


@dataclass(frozen=True)
class TrunkSettings:
    name: str = "tiny"  # or timm/NAME, or a hub model's name or folder
    weights: str | None = None  # a local file in place of the name's own weights, or `random`
    image_size: Count = 224
    grid: Count = 7  # patches a side; a finer grid is averaged down to it
    pixel_mean: float | None = None  # null: what the trunk was trained with
    pixel_std: float | None = None
    fine_tune: bool = False  # train the trunk end to end, with no cache
    augmentations: Natural = 0  # random crops cached per training image, beside the whole image

    def __post_init__(self) -> None:
        if self.pixel_std is not None and self.pixel_std <= 0:
            raise MedreportError("pixel_std must be above 0.")

    @property
    def file(self) -> Path | None:
        return None if self.weights in (None, "random") else Path(str(self.weights))


class Trunk(nn.Module):
    """`note` is filled on the first build. Given a filled one, nothing is downloaded or read."""

    def __init__(self, settings: TrunkSettings, note: dict[str, Any]) -> None:
        super().__init__()
        self.grid = settings.grid
        fresh = not note
        with fetching(settings.name), torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)  # random weights are the same for every run, so they share one cache
            self.net = _network(settings.name, note, pretrained=fresh and settings.weights is None)
        if fresh and settings.file:
            load_local_weights(self.net, settings.file)
        self.mean: Tensor
        self.std: Tensor
        for key, given in (("mean", settings.pixel_mean), ("std", settings.pixel_std)):
            self.register_buffer(
                key, 255 * torch.tensor(note[key] if given is None else given).view(-1, 1, 1)
            )
        if fresh:
            note["channels"] = self._probe(settings)
        self.channels: int = note["channels"]

    def forward(self, pixels: Tensor) -> Tensor:
        """(images, 3, size, size) bytes -> (images, grid², channels)."""
        at_once = (
            len(pixels) if self.training or not pixels.is_cpu else _CACHED_PIXELS // pixels.shape[-1] ** 2
        )
        parts = pixels.split(max(1, at_once))
        network = self.network(len(parts))
        return torch.cat([self._patches(part, network) for part in parts])

    def network(self, parts: int) -> Callable[[Tensor], Tensor]:
        """From normalised pixels to feature maps, for so many parts of a batch."""
        return getattr(self.net, "forward_features", self.net)

    def _patches(self, pixels: Tensor, network: Callable[[Tensor], Tensor]) -> Tensor:
        maps = network((pixels.contiguous(memory_format=torch.channels_last) - self.mean) / self.std)
        maps = getattr(maps, "last_hidden_state", maps)
        if getattr(self.net, "output_fmt", None) == "NHWC":
            maps = maps.permute(0, 3, 1, 2)
        if maps.ndim == 3:  # a vision Transformer: class and register tokens come first
            side = math.isqrt(maps.shape[1])
            maps = maps[:, -side * side :].transpose(1, 2).unflatten(2, (side, side))
        if maps.shape[-1] != self.grid:  # as products, since Apple's GPUs lack uneven pooling
            pool = F.adaptive_avg_pool1d(torch.eye(maps.shape[-1]), self.grid).to(maps)
            maps = pool.T @ maps @ pool
        return maps.flatten(2).transpose(1, 2)

    @torch.no_grad()
    def _probe(self, settings: TrunkSettings) -> int:
        size = settings.image_size
        try:
            return self.eval()(torch.zeros(1, 3, size, size)).shape[-1]
        except (RuntimeError, ValueError, AssertionError, TypeError) as error:
            raise MedreportError(f"{settings.name} cannot read images of {size} pixels: {error}") from error


def _network(name: str, note: dict[str, Any], *, pretrained: bool) -> nn.Module:
    if name == "tiny":
        note.update(IMAGENET)
        return nn.Sequential(nn.Conv2d(3, 16, 4, stride=4), nn.ReLU(), nn.Conv2d(16, 32, 2, stride=2))
    if name.startswith("timm/"):
        import timm

        net = timm.create_model(name.removeprefix("timm/"), pretrained=pretrained, num_classes=0)
        config = timm.data.resolve_model_data_config(net)
        note.update(mean=list(config["mean"]), std=list(config["std"]))
        return net
    if not note:
        note.update(_hub_normalisation(name))
    net = transformers_model(name, note, pretrained=pretrained)
    return getattr(net, "vision_model", net)


def _hub_normalisation(name: str) -> dict[str, list[float]]:
    from transformers import AutoImageProcessor

    processor = AutoImageProcessor.from_pretrained(name)
    return {"mean": list(processor.image_mean), "std": list(processor.image_std)}
