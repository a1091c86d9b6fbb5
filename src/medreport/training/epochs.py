"""One epoch's steps, and what a checkpoint must hold to take them up again in the middle."""

import math
import time
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from medreport.data import ranks
from medreport.errors import NonFiniteLossError
from medreport.methods.base import Epoch, Losses
from medreport.training.checkpoints import plain


class Tally:
    """The losses of an epoch's steps. They stay on their device, and are read once in `gap` steps."""

    def __init__(self, epoch: int, gap: int, sums: dict[str, list[float]] | None = None) -> None:
        self.epoch, self.gap = epoch, gap
        self.sums = defaultdict(lambda: [0.0, 0], sums or {})  # by name: the total and the count
        self._unread: list[tuple[list[str], Tensor]] = []

    def add(self, losses: Losses) -> Tensor:
        """Returns their sum."""
        values = torch.stack(list(losses.values()))
        self._unread.append((list(losses), values.detach()))
        if len(self._unread) >= self.gap:
            self.read()
        return values.sum()

    def read(self) -> None:
        unread, self._unread = self._unread, []
        if not unread:
            return
        values = ranks.all_reduce(torch.cat([each for _, each in unread])) / ranks.world_size()
        for name, value in zip((n for names, _ in unread for n in names), values.tolist(), strict=True):
            if not math.isfinite(value):
                raise NonFiniteLossError(
                    f"The loss {name!r} became {value} (NaN or infinite) in epoch {self.epoch}. "
                    "Lower train.lr, set train.clip, or set train.precision to float32."
                )
            total, count = self.sums[name]
            self.sums[name] = [total + value, count + 1]

    def means(self) -> dict[str, float]:
        self.read()
        means = {f"loss_{name}": total / count for name, (total, count) in self.sums.items()}
        return {"loss": float(np.mean(list(means.values()))), **means}


def place_in(epoch: Epoch, tally: Tally) -> dict[str, Any]:
    """All that the steps so far have changed, beside the weights and the optimiser."""
    loader, seeds = epoch.course.training, epoch.rng.bit_generator.seed_seq
    assert loader.bookmark
    assert isinstance(seeds, np.random.SeedSequence)
    tally.read()
    own = {"notes": plain(epoch.notes), "chance": [get() for get, _ in _generators(loader.device)]}
    return {
        "batches": loader.bookmark.batches,
        "mapped": loader.bookmark.mapped,
        "waited": loader.waited,
        "sums": dict(tally.sums),
        "rng": epoch.rng.bit_generator.state,
        "spawned": seeds.n_children_spawned,
        "memory": plain(epoch.memory),
        "log": {name: float(value) for name, value in epoch.log.items()},
        "processes": ranks.all_gather(own),
    }


def own_part(place: dict[str, Any]) -> dict[str, Any]:
    """That of this process. With more processes than there were, the new ones copy the notes of others."""
    return place["processes"][ranks.rank() % len(place["processes"])]


def return_to(place: dict[str, Any], epoch: Epoch) -> None:
    """Once the epoch, run again, has come to where it was stopped."""
    seeds = epoch.rng.bit_generator.seed_seq
    assert isinstance(seeds, np.random.SeedSequence)
    seeds.spawn(place["spawned"] - seeds.n_children_spawned)
    epoch.rng.bit_generator.state = place["rng"]
    for now, then in ((epoch.memory, place["memory"]), (epoch.log, place["log"])):
        now.clear()
        now.update(then)
    if ranks.rank() < len(place["processes"]):
        states = own_part(place)["chance"]
        for (get, put), state in zip(_generators(epoch.course.training.device), states, strict=False):
            if state.shape == get().shape:  # or it was stopped on another kind of device
                put(state)


def _generators(device: torch.device) -> Iterator[tuple[Any, Any]]:
    yield torch.get_rng_state, torch.set_rng_state
    if device.type != "cpu":
        module = torch.get_device_module(device)
        yield (lambda: module.get_rng_state(device)), (lambda state: module.set_rng_state(state, device))


class Stopwatch:
    """Goes on from the seconds that a checkpoint had counted."""

    def __init__(self, seconds: float = 0.0) -> None:
        self._started = time.perf_counter() - seconds

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self._started
