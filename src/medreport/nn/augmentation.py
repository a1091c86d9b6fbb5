"""Augments a batch of images while a trunk is fine-tuned: warped pixels, and patches left out."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# Each of these is the most by which an image changes, either way.
MAX_ROTATION = 0.05  # radians
MAX_ZOOM = 0.1
MAX_SHIFT = 0.05  # of the image's side
MAX_LOG_GAMMA = 0.35


def warp(pixels: Tensor) -> Tensor:
    """Returns (images, 3, size, size) pixels from 0 to 255, each turned, zoomed, moved and toned.

    Nothing is mirrored, since reports name sides.
    """
    with torch.autocast(pixels.device.type, enabled=False):
        angle, zoom, x, y, gamma = 2 * torch.rand(5, len(pixels), device=pixels.device) - 1
        scale = 1 + MAX_ZOOM * zoom
        cos, sin = scale * (MAX_ROTATION * angle).cos(), scale * (MAX_ROTATION * angle).sin()
        matrices = torch.stack([cos, -sin, 2 * MAX_SHIFT * x, sin, cos, 2 * MAX_SHIFT * y], dim=1)
        grid = F.affine_grid(matrices.view(-1, 2, 3), list(pixels.shape), align_corners=False)
        warped = F.grid_sample(pixels / 255, grid, align_corners=False)
        return 255 * warped ** (MAX_LOG_GAMMA * gamma).exp().view(-1, 1, 1, 1)


@contextmanager
def dropping_patches(blocks: list[nn.Module], is_kept: Tensor) -> Iterator[None]:
    """Makes a vision Transformer's `blocks` skip some patches, as in FLIP (Li et al., CVPR 2023).

    `is_kept` is (images, patches), and keeps equally many of each image. The other patches come out of the
    last block as they went into the first. Keeping half halves the cost, and regularises.
    """
    all_tokens = index = torch.zeros(0)

    def drop(_: nn.Module, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
        nonlocal all_tokens, index
        all_tokens, *others = arguments
        # Class and register tokens come before the patches, and are always kept.
        flags = F.pad(is_kept, (all_tokens.shape[1] - is_kept.shape[1], 0), value=True)
        index = flags.nonzero()[:, 1].view(len(flags), -1, 1).expand(-1, -1, all_tokens.shape[2])
        return all_tokens.gather(1, index), *others

    def restore(_: nn.Module, arguments: tuple[Any, ...], tokens: Tensor) -> Tensor:
        return all_tokens.to(tokens.dtype).scatter(1, index, tokens)

    with blocks[0].register_forward_pre_hook(drop), blocks[-1].register_forward_hook(restore):
        yield
