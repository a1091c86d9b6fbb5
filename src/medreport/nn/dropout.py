"""Dropout whose mask is cheap on a CPU, where PyTorch's own costs ten times as much."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

_LEVELS = 2**16  # the share is rounded to this many
_WORTHWHILE = 2**13  # elements; fewer do not repay seeding a generator


class Dropout(nn.Dropout):
    def forward(self, x: Tensor) -> Tensor:
        return dropout(x, self.p) if self.training else x


def dropout(x: Tensor, share: float) -> Tensor:
    """Follows `torch.manual_seed`, from which each mask takes its own seed."""
    dropped = round(share * _LEVELS)
    if torch.compiler.is_compiling() or not (x.is_cpu and x.numel() >= _WORTHWHILE and 0 < dropped < _LEVELS):
        return F.dropout(x, share)
    bits = np.random.SFC64(int(torch.randint(2**62, ()))).random_raw(-(-x.numel() // 4))
    draws = torch.from_numpy(bits.view(np.int16)[: x.numel()]).view(x.shape)
    kept = torch.ge(draws, dropped - _LEVELS // 2, out=x.new_empty(x.shape))
    return x * kept.mul_(_LEVELS / (_LEVELS - dropped))
