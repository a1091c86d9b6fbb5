"""Times contenders in turns, so that changes in a machine's speed affect all of them alike."""

import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import torch

from medreport.progress import progress
from medreport.training.hardware import has_bfloat16

# A contender's first item warms it up. Each later item is one turn's work, and counts the units done.
Contender = Iterator[int]
TIMED_TURNS = 2


@dataclass(frozen=True)
class Timing:
    """One row of the benchmark: the baseline's seconds per `unit` and ours, or a `note` on why there are
    none.
    """

    name: str
    unit: str = ""
    baseline: float | None = None
    ours: float | None = None
    note: str = ""

    @property
    def ratio(self) -> float | None:
        """How many times as fast as the baseline we are."""
        return self.baseline / self.ours if self.baseline and self.ours else None


@dataclass(frozen=True)
class Stopwatch:
    """Times work on a device, and waits for an accelerator to finish it."""

    device: torch.device
    clock: Callable[[], float] = time.perf_counter

    def seconds(self, work: Callable[[], object]) -> float:
        """Returns the time that one call of `work` takes."""
        started = self._now()
        work()
        return self._now() - started

    def race(self, title: str, contenders: Mapping[str, Contender]) -> dict[str, float]:
        """Runs the contenders in turns after a warm-up, and returns each one's seconds per unit of work."""
        seconds, items = dict.fromkeys(contenders, 0.0), dict.fromkeys(contenders, 0)
        order = [(turn, name) for turn in range(1 + TIMED_TURNS) for name in contenders]
        for turn, name in progress(order, title, "turns"):
            started = self._now()
            done = next(contenders[name])
            if turn:
                seconds[name] += self._now() - started
                items[name] += done
        return {name: seconds[name] / items[name] for name in contenders}

    def _now(self) -> float:
        if self.device.type == "cuda":  # An accelerator's calls return before its work is done.
            torch.cuda.synchronize(self.device)
        elif self.device.type == "mps":
            torch.mps.synchronize()
        return self.clock()


def repeated_runs(work: Callable[[], int], warm_up: Callable[[], object] | None = None) -> Contender:
    """Makes a contender that warms up, and then calls `work` once in each turn."""
    (warm_up or work)()
    yield 0
    while True:
        yield work()


def why_no_bfloat16(device: torch.device) -> str:
    """Returns the reason why bfloat16 is not timed on this device, or "" if it is."""
    if device.type == "cuda":
        present = has_bfloat16(device)
    else:
        present = device.type == "cpu" and getattr(torch.cpu, "_is_avx512_bf16_supported", bool)()
    return "" if present else "no bfloat16 instructions were found on this device"
