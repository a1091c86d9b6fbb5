"""Averages an epoch's losses, and stops a run whose loss is not finite."""

import math
from collections import defaultdict

import numpy as np
import torch
from torch import Tensor

from medreport.data import ranks
from medreport.errors import MedreportError, NonFiniteLossError
from medreport.methods.base import Losses


class LossMeter:
    """Averages each loss over an epoch's steps. Losses stay on their device for up to `sync_steps` steps."""

    def __init__(self, epoch: int, sync_steps: int, sums: dict[str, list[float]] | None = None) -> None:
        self._epoch = epoch
        self._sync_steps = sync_steps
        self._sums = defaultdict(lambda: [0.0, 0], sums or {})
        self._unread: list[tuple[list[str], Tensor]] = []  # each step's names and values

    def add(self, losses: Losses) -> Tensor:
        """Records one step's losses, and returns their sum for the backward pass."""
        for name, loss in losses.items():
            if not isinstance(loss, Tensor) or loss.ndim:
                raise MedreportError(f"The loss {name!r} must be a tensor of one number, as `.mean()` gives.")
        values = torch.stack(list(losses.values()))
        self._unread.append((list(losses), values.detach()))
        if len(self._unread) >= self._sync_steps:
            self._sync()
        return values.sum()

    def sums(self) -> dict[str, list[float]]:
        """Returns each loss's total so far and its count of steps."""
        self._sync()
        return dict(self._sums)

    def means(self) -> dict[str, float]:
        """Returns each loss's mean as `loss_<name>`, and the mean of those as `loss`."""
        means = {f"loss_{name}": total / count for name, (total, count) in self.sums().items()}
        return {"loss": float(np.mean(list(means.values()))), **means}

    def _sync(self) -> None:
        """Adds the unread losses, averaged over the processes, to the sums. Raises if one is not finite."""
        unread, self._unread = self._unread, []
        if not unread:
            return
        names = [name for step_names, _ in unread for name in step_names]
        values = ranks.all_reduce(torch.cat([step_values for _, step_values in unread])) / ranks.world_size()
        for name, value in zip(names, values.tolist(), strict=True):
            if not math.isfinite(value):
                raise NonFiniteLossError(
                    f"The loss {name!r} became {value} (NaN or infinite) in epoch {self._epoch}. "
                    "Lower train.lr, set train.clip, or set train.precision to float32."
                )
            total, count = self._sums[name]
            self._sums[name] = [total + value, count + 1]
