"""A trunk is an image encoder that gives a square grid of patch features.

It may be the tiny built-in one, or come from timm, TorchXRayVision or the Hugging Face hub.
"""

import math
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from medreport.data.devices import send
from medreport.data.transforms import Fit
from medreport.errors import MedreportError
from medreport.nn.hub import (
    Pretrained,
    config_to_dict,
    explain_load_errors,
    load_local_weights,
    quiet_transformers,
    transformers_model,
)
from medreport.nn.medical import NOTES
from medreport.nn.tensor_budget import outside_budget
from medreport.settings import Count, Natural, Range

IMAGENET = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}
ImageSize = Annotated[int, Range(1, 4096)]
_HUB_PREFIX = "hf://"
_MAX_CPU_PIXELS = 4 * 224**2  # With more at once, a CPU waits on memory.
_MAX_DISCARDED_NUMBERS = 2**31  # DINOv2's largest network has half as many.


@dataclass(frozen=True)
class TrunkSettings:
    """The `trunk` section of an experiment's settings."""

    name: str = "tiny"  # It may also be timm/NAME, xrv/NAME, or a hub model's name or folder.
    weights: str | None = None  # A file, hf://OWNER/NAME/FILE or `random` replaces the name's own weights.
    image_size: ImageSize = 224
    grid: Annotated[int, Range(1, 256)] = 7  # It counts patches a side. A finer grid is averaged down to it.
    pixel_mean: float | tuple[float, ...] | None = None  # Null means what the trunk was trained with.
    pixel_std: float | tuple[float, ...] | None = None
    fine_tune: bool = False  # The trunk is then trained end to end, with no cache.
    augmentations: Natural = 0  # So many random crops of each training image are cached, beside the whole.
    fit: Fit = "stretch"
    bicubic: bool = False  # Otherwise images are resized bilinearly.
    blocks: Count | None = None  # A vision Transformer is cut after so many blocks. Null leaves it whole.

    def __post_init__(self) -> None:
        if any(isinstance(value, tuple) and len(value) != 3 for value in (self.pixel_mean, self.pixel_std)):
            raise MedreportError("pixel_mean and pixel_std take one number, or three: red, green and blue.")
        if self.pixel_std is not None and np.min(self.pixel_std) <= 0:
            raise MedreportError("pixel_std must be above 0.")

    @property
    def file(self) -> Path | None:
        """The local file that `weights` names, if it names one."""
        if not self.weights or self.weights == "random" or self.weights.startswith(_HUB_PREFIX):
            return None
        return Path(self.weights)

    @property
    def framing(self) -> dict[str, Any]:
        """The keyword arguments with which `data/transforms.py` fits an image to this trunk's square."""
        return {"size": self.image_size, "fit": self.fit, "bicubic": self.bicubic}


class Trunk(Pretrained):
    """An image encoder, with its pixel normalisation and the pooling to `settings.grid`.

    The first build fills `note`. Later builds fetch weights only if the note says that they are not stored.
    """

    def __init__(self, settings: TrunkSettings, note: dict[str, Any]) -> None:
        super().__init__(note)
        self.grid = settings.grid
        self._image_size = settings.image_size
        is_first_build = not note
        weights = settings.weights
        unstored = self._unstored_numbers(settings)
        with explain_load_errors(settings.name), outside_budget(unstored), torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)  # Random weights are the same for every run, so they share one cache.
            self.net = self._build_network(settings.name, pretrained=self.must_fetch and weights is None)
        if self.must_fetch and weights and weights != "random":
            load_local_weights(self.net, self._weights_file(weights))
        if settings.blocks:
            _truncate_blocks(self.net, settings.blocks, settings.name)
        if self.must_fetch and weights != "random" and (weights or settings.name != "tiny"):
            self.mark_fetched(self.net)
        self.mean: Tensor
        self.std: Tensor
        for key, setting in (("mean", settings.pixel_mean), ("std", settings.pixel_std)):
            value = note[key] if setting is None else setting
            self.register_buffer(key, 255 * torch.tensor(value).view(-1, 1, 1))
        if is_first_build:
            note["channels"] = self._count_channels(settings)
        self.channels: int = note["channels"]

    def forward(self, pixels: Tensor) -> Tensor:
        """Maps (images, 3, size, size) bytes to (images, grid², channels) features."""
        if self.training or not pixels.is_cpu:
            images_per_part = len(pixels)
        else:
            images_per_part = _MAX_CPU_PIXELS // pixels.shape[-1] ** 2
        parts = pixels.split(max(1, images_per_part))
        network = self.network(len(parts))
        return torch.cat([self._encode_patches(part, network) for part in parts])

    def network(self, parts: int) -> Callable[[Tensor], Tensor]:
        """Returns the function from normalised pixels to feature maps, for a batch of so many `parts`."""
        return getattr(self.net, "forward_features", self.net)

    @torch.no_grad()
    def own_grid(self) -> int:
        """Returns how many patches a side the network gives, before they are pooled to `grid`."""
        blank = self.mean.new_zeros(1, 3, self._image_size, self._image_size)
        return self._feature_maps(blank, self.network(1)).shape[-1]

    def _encode_patches(self, pixels: Tensor, network: Callable[[Tensor], Tensor]) -> Tensor:
        """Returns the (images, grid², channels) features of one part of a batch."""
        return pool_to_grid(self._feature_maps(pixels, network), self.grid).flatten(2).transpose(1, 2)

    def _feature_maps(self, pixels: Tensor, network: Callable[[Tensor], Tensor]) -> Tensor:
        """Returns the network's output as (images, channels, side, side), whatever its own layout."""
        maps = network((pixels.contiguous(memory_format=torch.channels_last) - self.mean) / self.std)
        maps = getattr(maps, "last_hidden_state", maps)
        if getattr(self.net, "output_fmt", None) == "NHWC":
            maps = maps.permute(0, 3, 1, 2)
        if maps.ndim == 3:  # It is a vision Transformer, whose class and register tokens come first.
            side = math.isqrt(maps.shape[1])
            maps = maps[:, -side * side :].transpose(1, 2).unflatten(2, (side, side))
        return maps

    @torch.no_grad()
    def _count_channels(self, settings: TrunkSettings) -> int:
        """Returns the number of output channels, from a blank image that also tests `image_size`."""
        size = settings.image_size
        try:
            return self.eval()(torch.zeros(1, 3, size, size)).shape[-1]
        except (RuntimeError, ValueError, AssertionError, TypeError) as error:
            raise MedreportError(f"{settings.name} cannot read images of {size} pixels: {error}") from error

    def _unstored_numbers(self, settings: TrunkSettings) -> float:
        """Returns how many numbers its network may have beyond those that a model folder holds."""
        is_fetched = self.must_fetch and settings.weights != "random"
        if is_fetched or settings.name.startswith(("timm/", "xrv/")):  # Those names fix the size.
            return math.inf
        # The last blocks, and the text tower of a model such as CLIP, are built and then discarded.
        if settings.blocks or "vision_config" in self.note.get("config", {}):
            return _MAX_DISCARDED_NUMBERS
        return 0

    def _build_network(self, name: str, *, pretrained: bool) -> nn.Module:
        """Returns the network that `name` stands for, and notes the pixel statistics that it expects."""
        if name == "tiny":
            self.note.update(IMAGENET)
            return nn.Sequential(nn.Conv2d(3, 16, 4, stride=4), nn.ReLU(), nn.Conv2d(16, 32, 2, stride=2))
        if name.startswith("timm/"):
            return self._build_timm(name.removeprefix("timm/"), pretrained=pretrained)
        if name.startswith("xrv/"):
            self.note.update(mean=0.5, std=0.5 / 1024)  # Its pixels run from -1024 to 1024.
            return _XRayVision(name.removeprefix("xrv/"), pretrained=pretrained)
        return self._build_transformers(name, pretrained=pretrained)

    def _build_transformers(self, name: str, *, pretrained: bool) -> nn.Module:
        """Returns a hub model's image network, and notes its configuration and pixel statistics."""
        transformers = quiet_transformers()
        note = self.note
        if not note and not pretrained:
            note.update(NOTES.get(name, {}))
        source = self.source(name) if pretrained else {"pretrained_model_name_or_path": name}
        if "mean" not in note:
            _check_reads_images(
                name, transformers.AutoConfig.from_pretrained(**source, trust_remote_code=False)
            )
            processor = transformers.AutoImageProcessor.from_pretrained(**source, trust_remote_code=False)
            note.update(mean=list(processor.image_mean), std=list(processor.image_std))
        if pretrained:
            net = transformers.AutoModel.from_pretrained(
                **source, dtype=torch.float32, trust_remote_code=False
            )
            note["config"] = config_to_dict(net.config)
        else:
            net = transformers_model(name, note, pretrained=False)
        return getattr(net, "vision_model", net)

    def _build_timm(self, name: str, *, pretrained: bool) -> nn.Module:
        """Returns one of timm's networks without its classifier, from a pinned commit if it is pretrained."""
        import timm

        is_vit = name.startswith("vit_")
        defaults = timm.get_pretrained_cfg(name) if (pretrained or is_vit) and timm.is_model(name) else None
        pinned = {}
        if pretrained and defaults and defaults.hf_hub_id:
            revision = self.revision(defaults.hf_hub_id, defaults.hf_hub_filename or "model.safetensors")
            pinned["hf_hub_id"] = f"{defaults.hf_hub_id}@{revision}"
        options: dict[str, Any] = {}
        if is_vit and defaults and defaults.input_size[-1] != self._image_size:
            options["img_size"] = self._image_size
        net = timm.create_model(name, pretrained, pretrained_cfg_overlay=pinned, num_classes=0, **options)
        config = timm.data.resolve_model_data_config(net)
        self.note.update(mean=list(config["mean"]), std=list(config["std"]))
        return net

    def _weights_file(self, weights: str) -> Path:
        """Returns the local path of `trunk.weights`, after downloading it if it lies on the hub."""
        if not weights.startswith(_HUB_PREFIX):
            return self.local(Path(weights))
        from huggingface_hub import hf_hub_download

        with explain_load_errors(weights):
            owner, name, file = weights.removeprefix(_HUB_PREFIX).split("/", 2)
            repository = f"{owner}/{name}"
            return Path(hf_hub_download(repository, file, revision=self.revision(repository, file)))


def _check_reads_images(name: str, config: Any) -> None:
    """Raises an error if a hub model's configuration is that of a text model."""
    reads_images = hasattr(config, "vision_config") or hasattr(config, "num_channels")
    if hasattr(config, "vocab_size") and not reads_images:
        raise MedreportError(
            f"{name} is the wrong kind of model for a trunk: {config.model_type} reads text, not images."
        )


def transformer_blocks(net: nn.Module) -> list[nn.Module]:
    """Returns the blocks of a plain vision Transformer, and none for any other network."""
    return list(_block_stack(net) or ())


def _block_stack(net: nn.Module) -> nn.ModuleList | nn.Sequential | None:
    """Returns the container of a plain vision Transformer's blocks."""
    stacks = [
        module
        for key, module in net.named_modules()
        if key.rpartition(".")[2] in ("blocks", "layer", "layers")
        and isinstance(module, nn.ModuleList | nn.Sequential)
    ]
    if len(stacks) != 1 or not any("Attention" in type(part).__name__ for part in stacks[0].modules()):
        return None
    return stacks[0]


def _truncate_blocks(net: nn.Module, blocks: int, name: str) -> None:
    """Deletes a vision Transformer's blocks after the first `blocks`.

    Its last normalisation stays, as in DINOv2's `get_intermediate_layers`.
    """
    stack = _block_stack(net)
    if stack is None:
        raise MedreportError(f"trunk.blocks cuts a plain vision Transformer. For {name}, set it to null.")
    if blocks > len(stack):
        raise MedreportError(f"trunk.blocks is {blocks}, and {name} has {len(stack)}.")
    del stack[blocks:]


def pool_to_grid(maps: Tensor, grid: int) -> Tensor:
    """Averages (..., side, side) maps down to (..., grid, grid).

    It uses matrix products, since Apple's GPUs lack uneven pooling.
    """
    if maps.shape[-1] == grid:
        return maps
    pool = send(F.adaptive_avg_pool1d(torch.eye(maps.shape[-1]), grid), maps.device).to(maps.dtype)
    return pool.T @ maps @ pool


class _XRayVision(nn.Module):
    """One of TorchXRayVision's DenseNets, which read one grey channel."""

    def __init__(self, name: str, *, pretrained: bool) -> None:
        super().__init__()
        try:
            from torchxrayvision.models import DenseNet
        except ImportError:
            raise MedreportError("This trunk needs TorchXRayVision: install the extra `xrv`.") from None
        with redirect_stdout(sys.stderr):  # It prints as it downloads.
            self.features = DenseNet(weights=name if pretrained else None).features

    def forward(self, pixels: Tensor) -> Tensor:
        """Maps (images, 3, size, size) normalised pixels to feature maps."""
        return self.features(pixels.mean(1, keepdim=True)).relu()
