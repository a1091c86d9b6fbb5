"""A module whose tensors are worked out from the training set, so that their sizes depend on it."""

from typing import Any

import torch
from torch import Tensor, nn


class Fitted(nn.Module):
    """`note` is saved with the model, and keeps the sizes that its weights will be loaded into."""

    def __init__(self, note: dict[str, Any], **blank: Tensor) -> None:
        super().__init__()
        self.note = note
        for name, value in blank.items():
            self.register_buffer(name, value.new_zeros(note.get(name, value.shape)))

    def keep(self, **tensors: Tensor) -> None:
        for name, value in tensors.items():
            setattr(self, name, value.to(self.get_buffer(name)).contiguous())
            self.note[name] = list(value.shape)


def blank(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.zeros(shape, dtype=dtype)
