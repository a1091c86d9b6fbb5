"""Moves tensors without making the host wait for a card, which would leave the card idle afterwards."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor


def send(values: Tensor | np.ndarray | Sequence[Any], device: torch.device) -> Tensor:
    """`values` on `device`. Neither copy may be changed in place until the device has used its own."""
    host = torch.as_tensor(values)
    if device.type == "cpu" or not host.is_cpu:
        return host.to(device)
    moved = host.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else host.to(device)
    if not moved.is_inference():
        vars(moved)["_sent"] = host, moved._version
    return moved


def on_host(values: Tensor) -> Tensor:
    """`values.cpu()`, which is free for what `send` gave."""
    host, version = vars(values).get("_sent", (None, None))
    return host if host is not None and version == values._version else values.cpu()


def reading_gap(device: torch.device, steps: int) -> int:
    """After how many steps a loop reads its results: `steps` where that makes the host wait, else one."""
    return 1 if device.type == "cpu" else steps


def resolved(name: str | torch.device) -> torch.device:
    """`auto` takes CUDA, then Apple's GPU, then the CPU."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    return torch.device(name)
