"""Shares a batch among the processes of one run. With one process, each function changes nothing."""

from typing import TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from medreport.data.devices import send

T = TypeVar("T")


def rank() -> int:
    return dist.get_rank() if dist.is_available() and dist.is_initialized() else 0


def world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def own_part(size: int) -> np.ndarray:
    """This process's places in a batch. One that is too small to share goes whole to every process."""
    places = np.arange(size)
    return places if size < world_size() else np.array_split(places, world_size())[rank()]


def all_reduce(value: Tensor) -> Tensor:
    """The sum over the processes, without a gradient."""
    value = value.detach().clone()
    if world_size() > 1:
        dist.all_reduce(value)
    return value


def batch_mean(values: Tensor, counted: Tensor | None = None) -> Tensor:
    """The mean of `values` where `counted` holds, weighted so that its average over the processes, which
    the gradient follows, is the mean over the whole batch. It is 0 if none counts."""
    counted = torch.ones_like(values, dtype=torch.bool) if counted is None else counted
    return values.where(counted, 0).sum() * world_size() / all_reduce(counted.sum()).clamp(min=1)


def all_gather(item: T) -> list[T]:
    """Every process's `item`, by rank."""
    items = [item] * world_size()
    if len(items) > 1:
        dist.all_gather_object(items, item)
    return items


def barrier() -> None:
    all_gather(None)


def joined(rows: Tensor, size: int) -> Tensor:
    """The rows of all processes, for a loss that compares the `size` studies of a batch with each other.

    Every process then computes the whole loss but reaches only its own rows, so their gradient is scaled up.
    """
    if len(rows) == size:
        return rows
    whole = rows.new_zeros(size, *rows.shape[1:]).index_copy(0, send(own_part(size), rows.device), rows)
    return all_reduce(whole) + world_size() * (whole - whole.detach())
