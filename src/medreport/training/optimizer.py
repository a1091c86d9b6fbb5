"""Updates a model's weights: the optimizer, the learning-rate schedule and the mixed-precision step."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from copy import deepcopy
from inspect import unwrap

import torch
from torch import Tensor, nn

from medreport.data import ranks
from medreport.methods.base import Losses, Method
from medreport.training.checkpoints import copy_trainable_state
from medreport.training.config import TrainingConfig
from medreport.training.hardware import compute_dtype


class Updater:
    """Turns losses into weight updates, with mixed precision, gradient accumulation and clipping.

    If the run has several processes, their gradients are averaged.
    """

    def __init__(self, model: Method, config: TrainingConfig, device: torch.device) -> None:
        self.model = model
        self.config = config
        self.device = device
        self.dtype = compute_dtype(config.precision, device)
        self.optimizer = make_optimizer(model, config)
        self.scaler = torch.amp.GradScaler(device.type, enabled=self.dtype == torch.float16)
        self.accumulated = 0  # batches whose gradients have not been applied yet
        self._forward: nn.Module = _StepModule(model)
        if ranks.world_size() > 1:
            # The parameters that a step reaches change with the epoch or the task.
            self._forward = nn.parallel.DistributedDataParallel(self._forward, find_unused_parameters=True)

    def next_losses(self, steps: Iterator[Losses]) -> Losses | None:
        """Runs the next step's forward pass under autocast. Returns its losses, or None after the last."""
        mixed = self.dtype != torch.float32
        # A step may decode without gradients, or roll the weights back, and cached casts would outlive both.
        with torch.autocast(self.device.type, self.dtype, enabled=mixed, cache_enabled=False):
            return self._forward(steps)

    def update(self, loss: Tensor, lr_scale: float = 1.0) -> None:
        """Backpropagates a loss, and steps the optimizer once `train.accumulation` losses have come.

        `lr_scale` multiplies every initial learning rate.
        """
        for group in self.optimizer.param_groups:
            group["lr"] = group["initial_lr"] * lr_scale
        if not self.accumulated:
            # Gradients become None, so Adam leaves alone the parameters that this step does not reach.
            self.optimizer.zero_grad()
        self.scaler.scale(loss).backward()
        self.accumulated += 1
        if self.accumulated == self.config.accumulation:
            self.flush()

    def flush(self) -> None:
        """Steps the optimizer on the mean of the accumulated gradients, if there are any."""
        count, self.accumulated = self.accumulated, 0
        if not count:
            return
        if count > 1:
            for parameter in self.model.parameters():
                if parameter.grad is not None:
                    parameter.grad /= count
        if self.config.clip or self.config.clip_value:
            self.scaler.unscale_(self.optimizer)
        if self.config.clip_value:
            torch.nn.utils.clip_grad_value_(self.model.parameters(), self.config.clip_value)
        if self.config.clip:
            torch.nn.utils.clip_grad_norm_(self.model.parameters(), self.config.clip)
        self.scaler.step(self.optimizer)
        self.scaler.update()

    def snapshot(self) -> Callable[[], None]:
        """Copies the weights and the optimizer's state, and returns a function that restores them."""
        weights = copy_trainable_state(self.model, self.optimizer, self.device)
        optimizer_state = deepcopy(self.optimizer.state_dict())

        def restore() -> None:
            self.model.load_state_dict(weights, strict=False)
            self.optimizer.load_state_dict(deepcopy(optimizer_state))

        return restore


def make_optimizer(model: Method, config: TrainingConfig) -> torch.optim.Optimizer:
    """Returns Adam or AdamW for the trainable parameters, with one group for each learning rate.

    The method's `learning_rates` come first. Otherwise pretrained parts, which by convention are modules
    named `trunk`, take `trunk_lr`. LoRA's weights lie inside those but are new, so they take `lr`.
    """
    overrides = {
        parameter: lr for module, lr in model.learning_rates().items() for parameter in module.parameters()
    }
    groups = defaultdict(list)
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            is_pretrained = "trunk" in name.split(".") and ".lora_" not in name
            lr = overrides.get(parameter, config.trunk_lr if is_pretrained else config.lr)
            groups[lr].append(parameter)
    return Adam(
        [{"params": parameters, "lr": lr, "initial_lr": lr} for lr, parameters in groups.items()],
        betas=(0.9, config.beta2),
        weight_decay=config.weight_decay,
        decoupled_weight_decay=config.optimizer == "adamw",
        amsgrad=config.amsgrad,
        fused=True,
    )


def lr_factor(
    epoch: int, epochs: int, config: TrainingConfig, share_done: float = 1.0, update_share: float = 0.0
) -> float:
    """Returns the factor that the schedule and the warm-up apply to every learning rate.

    `epoch` counts from 1 to `epochs`, and `share_done` is how much of that epoch is over. One
    update takes `update_share` of an epoch.
    """
    warmup_progress = (epoch - 1 + share_done) / config.warmup if config.warmup else 1.0
    factor = 1.0
    if config.schedule == "cosine":
        factor = (1 + math.cos(math.pi * (epoch - 1) / epochs)) / 2
    elif config.schedule == "linear":  # Unlike the others, it falls at every step, but never to 0.
        factor = max(epochs - epoch + 1 - share_done, update_share) / epochs
    elif config.schedule == "step":
        stage_epochs = math.ceil(epochs / (config.decay_stages or epochs))
        factor = config.decay ** ((epoch - 1) // stage_epochs)
    elif config.schedule == "noam":
        factor = min(1, warmup_progress**-0.5)
    return factor * min(1, warmup_progress)


class Adam(torch.optim.Adam):
    """PyTorch's Adam without the wrappers that import its compiler, which costs every run two seconds.

    The wrappers matter only to an optimizer that is itself compiled or differentiated.
    """

    add_param_group = unwrap(torch.optim.Adam.add_param_group)
    zero_grad = unwrap(torch.optim.Adam.zero_grad)
    state_dict = unwrap(torch.optim.Adam.state_dict)
    load_state_dict = unwrap(torch.optim.Adam.load_state_dict)
    step = torch.no_grad()(unwrap(torch.optim.Adam.step))


class _StepModule(nn.Module):
    """A module whose forward pass is one whole training step of a method.

    DistributedDataParallel expects one forward call for each backward pass, and a step may make many.
    """

    def __init__(self, model: Method) -> None:
        super().__init__()
        self.model = model

    def forward(self, steps: Iterator[Losses]) -> Losses | None:
        """Returns the next step's losses, or None after the last."""
        return next(steps, None)
