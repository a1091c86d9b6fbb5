"""A copy of a module that follows its weights slowly."""

from copy import deepcopy
from typing import Generic, TypeVar

import torch
from torch import nn

M = TypeVar("M", bound=nn.Module)


class Momentum(nn.Module, Generic[M]):
    """The `copy`'s weights are buffers: they take no gradient, and every checkpoint holds them."""

    def __init__(self, module: M, momentum: float) -> None:
        super().__init__()
        self.copy, self.momentum = deepcopy(module), momentum
        for part in self.copy.modules():
            for name, parameter in list(part.named_parameters(recurse=False)):
                delattr(part, name)
                part.register_buffer(name, parameter.detach())

    @torch.no_grad()
    def follow(self, module: M) -> None:
        """θ' ← mθ' + (1 − m)θ."""
        own = dict(self.copy.named_buffers())
        for name, parameter in module.named_parameters():
            own[name].lerp_(parameter, 1 - self.momentum)
