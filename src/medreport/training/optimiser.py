"""The optimiser and its schedule."""

import math
from collections import defaultdict

import torch

from medreport.methods.base import Method
from medreport.nn.adamw import AdamW
from medreport.training.recipe import Training


def make_optimiser(model: Method, train: Training) -> torch.optim.Optimizer:
    """AdamW. Pretrained parts, which by convention are modules named `trunk`, take `trunk_lr`.

    LoRA's weights lie among them, but are new.
    """
    special = {p: rate for module, rate in model.learning_rates().items() for p in module.parameters()}
    groups = defaultdict(list)
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            default = train.trunk_lr if "trunk" in name.split(".") and ".lora_" not in name else train.lr
            groups[special.get(parameter, default)].append(parameter)
    return AdamW(
        [{"params": parameters, "lr": rate, "initial_lr": rate} for rate, parameters in groups.items()],
        betas=(0.9, train.beta2),
        weight_decay=train.weight_decay,
        amsgrad=train.amsgrad,
        fused=True,
    )


def rate_factor(epoch: int, epochs: int, train: Training, done: float = 1.0) -> float:
    """What the rates are multiplied by in an epoch, counted from 1, when the share `done` of it is over."""
    warmth = (epoch - 1 + done) / train.warmup if train.warmup else 1.0
    factor = 1.0
    if train.schedule == "cosine":
        factor = (1 + math.cos(math.pi * (epoch - 1) / epochs)) / 2
    elif train.schedule == "step":
        factor = train.decay ** ((epoch - 1) // math.ceil(epochs / (train.decay_stages or epochs)))
    elif train.schedule == "noam":
        factor = min(1, warmth**-0.5)
    return factor * min(1, warmth)
