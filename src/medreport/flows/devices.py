"""Gives each stage free GPUs of its own, or its share of the CPU's cores."""

import logging
import os
import platform
import subprocess
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from medreport.errors import MedreportError
from medreport.flows.state import try_lock
from medreport.runtime import usable_cores

BUSY_MEMORY_SHARE = 0.1  # With more of its memory in use, a GPU counts as taken by another program.
POLL_SECONDS = 5  # A stage that waits for GPUs looks again this often.

log = logging.getLogger(__name__)


class Devices:
    """This machine's GPUs or cores, divided into `slots` that each run one stage at a time.

    `hardware` is that section of `params.yaml`, and `max_slots` is the user's `--slots`.
    """

    def __init__(self, hardware: Mapping[str, Any], max_slots: int | None = None) -> None:
        device = hardware.get("device", "auto")
        self._processes_per_run = hardware.get("processes") or 1
        self._gpus = _visible_gpus() if device in ("auto", "cuda") else []
        self._threads = hardware.get("threads") or _omp_threads()
        self._choosing_gpus = threading.Lock()
        self.slots = self._count_slots(device, max_slots)

        self._training_env: dict[str, str] = {}
        if self.slots > 1 and not self._threads:  # Otherwise every run would take all the cores.
            self._threads = max(1, usable_cores() // (self.slots * self._processes_per_run))
            self._training_env["OMP_NUM_THREADS"] = str(self._threads)

    def __str__(self) -> str:
        where = f"{len(self._gpus)} GPUs" if self._gpus else "this machine"
        text = f"{self.slots} at a time on {where}"
        if self._threads:
            text += f", with {self._threads} CPU {'thread' if self._threads == 1 else 'threads'} each"
        return text

    @contextmanager
    def reserve(self, sleep: Callable[[float], None], *, training: bool) -> Iterator[dict[str, str]]:
        """Waits for free devices, and yields the environment variables that confine a stage to them.

        A training stage gets one GPU for each of its processes, and any other stage gets one.
        """
        env = dict(self._training_env) if training else {}
        with ExitStack() as locks:
            if self._gpus:
                count = self._processes_per_run if training else 1
                env["CUDA_VISIBLE_DEVICES"] = ",".join(self._wait_for_gpus(count, locks, sleep))
            yield env

    def _count_slots(self, device: str, max_slots: int | None) -> int:
        """Returns how many runs can train at once."""
        if self._gpus:
            if self._processes_per_run > len(self._gpus):
                raise MedreportError(
                    f"hardware.processes is {self._processes_per_run}, and this machine shows "
                    f"{len(self._gpus)} GPUs."
                )
            return min(len(self._gpus) // self._processes_per_run, max_slots or len(self._gpus))
        has_apple_gpu = (platform.system(), platform.machine()) == ("Darwin", "arm64")
        if device == "cpu" or (device == "auto" and not has_apple_gpu):
            cores_per_run = (self._threads or 1) * self._processes_per_run
            return max_slots or max(1, usable_cores() // cores_per_run)
        return 1

    def _wait_for_gpus(self, count: int, locks: ExitStack, sleep: Callable[[float], None]) -> list[str]:
        """Returns `count` GPUs as soon as that many are free. They stay locked until `locks` closes."""
        if not (gpus := self._try_lock_gpus(count, locks)):
            log.info("Waiting for %d free %s.", count, "GPU" if count == 1 else "GPUs")
        while not gpus:
            sleep(POLL_SECONDS)
            gpus = self._try_lock_gpus(count, locks)
        return gpus

    def _try_lock_gpus(self, count: int, locks: ExitStack) -> list[str]:
        """Locks `count` free GPUs or none, so that two stages never each hold half of what both need."""
        with self._choosing_gpus:
            # The GPUs that the user or a cluster's scheduler names are ours, whatever else runs on them.
            memory_shares = {} if "CUDA_VISIBLE_DEVICES" in os.environ else _gpu_memory_shares()
            gpus = []
            for gpu in self._gpus:
                if memory_shares.get(gpu, 0) <= BUSY_MEMORY_SHARE and try_lock(f"gpu-{gpu}", locks):
                    gpus.append(gpu)
                if len(gpus) == count:
                    return gpus
            locks.close()
            return []


def _visible_gpus() -> list[str]:
    """Returns the GPUs that CUDA_VISIBLE_DEVICES names, or else all that nvidia-smi lists."""
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return list(_gpu_memory_shares())
    return [gpu for gpu in visible.replace(" ", "").split(",") if gpu and not gpu.startswith("-")]


def _gpu_memory_shares() -> dict[str, float]:
    """Returns the share of each GPU's memory that is in use.

    The keys are UUIDs, because CUDA and nvidia-smi can number the GPUs differently.
    """
    query = ["nvidia-smi", "--query-gpu=uuid,memory.used,memory.total", "--format=csv,noheader,nounits"]
    try:
        rows = subprocess.run(query, capture_output=True, text=True, check=True).stdout.strip().splitlines()
    except (OSError, subprocess.CalledProcessError):
        return {}
    shares = {}
    for row in rows:
        uuid, used, total = row.split(", ")
        shares[uuid] = int(used) / int(total) if used.isdigit() and total.isdigit() else 0.0
    return shares


def _omp_threads() -> int | None:
    """Returns the thread count that OMP_NUM_THREADS sets, if it sets one."""
    value = os.environ.get("OMP_NUM_THREADS", "")
    return int(value) if value.isdigit() else None
