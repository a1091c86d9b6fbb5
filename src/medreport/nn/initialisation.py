"""Draws a Transformer's initial weights as R2Gen's code and its forks do."""

import torch
from torch import nn


@torch.no_grad()
def init_xavier(module: nn.Module) -> None:
    """Redraws the matrix of every linear map and embedding in `module` from Xavier's uniform distribution."""
    for name, layer in module.named_modules():
        if isinstance(layer, nn.Linear | nn.Embedding):
            # An attention's `key_value` is two maps in one, and each has its own fan-out.
            for matrix in layer.weight.chunk(2 if name.endswith("key_value") else 1):
                nn.init.xavier_uniform_(matrix)
