"""Spreads one run over several devices: starts its processes with torchrun, and joins them in a group."""

import logging
import os
import shlex
import signal
import socket
import sys
import tempfile
import threading
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from medreport.errors import MedreportError
from medreport.files import digest
from medreport.runtime import MEETING_VARIABLE
from medreport.training.config import HardwareConfig

FOLDER_VARIABLE = "MEDREPORT_MEETING_FOLDER"  # `launch` tells its processes through it where they meet.
JOIN_SECONDS = 600  # The first machine of a run waits so long for the last.
_FAILED = "failed"  # This file in the meeting's folder tells the other machines to give up.
# A run may wait this long for another's pretraining. A dead process is noticed sooner, by torchrun.
TIMEOUT = timedelta(days=2)


def is_under_torchrun() -> bool:
    """Returns whether torchrun started this process."""
    return "LOCAL_RANK" in os.environ and "WORLD_SIZE" in os.environ


def launch(hardware: HardwareConfig, arguments: Sequence[str], meetings: Path) -> None:
    """Runs this machine's processes of `medreport ARGUMENTS` under torchrun, and waits for them.

    They meet through files, since torchrun's usual TCP store listens on every network interface. Those of
    several machines meet in the shared folder `meetings`.
    """
    from torch.distributed import run
    from torch.distributed.elastic.multiprocessing import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.elastic.rendezvous import RendezvousTimeoutError

    if hardware.nodes == 1:
        for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            os.environ.setdefault(name, "lo0" if sys.platform == "darwin" else "lo")
    os.environ.setdefault("PET_SHUTDOWN_TIMEOUT", "100")  # seconds to save a checkpoint after a signal
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, torch.get_num_threads() // hardware.processes)))
    with tempfile.TemporaryDirectory() as scratch:
        meeting = Path(scratch) if hardware.nodes == 1 else _join_meeting(meetings, hardware.nodes, arguments)
        os.environ[FOLDER_VARIABLE] = str(meeting)
        os.environ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
        options = {
            "nnodes": hardware.nodes,
            "nproc-per-node": hardware.processes,
            "rdzv-backend": "c10d",
            "rdzv-conf": f"store_type=file,join_timeout={JOIN_SECONDS}",
            "rdzv-endpoint": meeting / "agent",
            "local-addr": "127.0.0.1" if hardware.nodes == 1 else socket.gethostname(),
            "log-dir": Path(scratch, "logs"),
        }
        count = hardware.nodes * hardware.processes
        try:
            run.main([*(f"--{key}={value}" for key, value in options.items()), "-m", "medreport", *arguments])
        except SignalException as error:  # torchrun has passed the signal on, and waited.
            sys.exit(128 + error.sigval)
        except RendezvousTimeoutError:
            raise MedreportError(
                f"Not all {hardware.nodes} machines of hardware.nodes joined in {JOIN_SECONDS} seconds."
            ) from None
        except ChildFailedError as error:
            _, failure = error.get_first_failure()
            if failure.exitcode == 128 + signal.SIGTERM:  # The signal came to another machine.
                sys.exit(failure.exitcode)
            (meeting / _FAILED).touch()
            if failure.exitcode != 2:  # A user's mistake exits with 2, so this is a crash.
                sys.exit(f"One of the {count} training processes ended with the code {failure.exitcode}.")
            raise MedreportError(f"One of the {count} training processes failed, as it says above.") from None


def _join_meeting(meetings: Path, nodes: int, arguments: Sequence[str]) -> Path:
    """Returns the folder in which the machines of this start meet, and notes there that one has come.

    Every start needs a new folder, since the files of an earlier one would pass for machines that are there.
    """
    name = os.environ.get(MEETING_VARIABLE)
    if not name:
        raise MedreportError(
            f"With hardware.nodes at {nodes}, a run starts on that many machines at once. Use `python -m "
            f"pipeline sweep --slurm`, or run this on each: {MEETING_VARIABLE}=NEW_NAME medreport "
            f"{shlex.join(arguments)}"
        )
    folder = meetings.resolve() / digest([name, os.environ.get("SLURM_RESTART_COUNT"), arguments])
    folder.mkdir(parents=True, exist_ok=True)
    (folder / f"{uuid.uuid4()}.node").touch()
    if len(list(folder.glob("*.node"))) > nodes:
        raise MedreportError(
            f"{nodes} machines have used this {MEETING_VARIABLE} already. Choose a new name."
        )
    return folder


@contextmanager
def process_group(device: torch.device) -> Iterator[None]:
    """Makes `device` the current GPU and, if torchrun started this process, joins the process group."""
    if device.type == "cuda" and device.index is not None:  # Otherwise a context would open on GPU 0 too.
        torch.cuda.set_device(device)
    if not is_under_torchrun():
        yield
        return
    # There is no meeting's folder if the user has called torchrun.
    meeting = Path(os.environ[FOLDER_VARIABLE]) if FOLDER_VARIABLE in os.environ else None
    threading.Thread(target=_exit_when_abandoned, args=[os.getppid(), meeting], daemon=True).start()
    rank = int(os.environ["RANK"])
    if rank > 0:
        logging.getLogger("medreport").setLevel(logging.ERROR)
    backend = "nccl" if device.type == "cuda" else "gloo"
    world_size = int(os.environ["WORLD_SIZE"])
    store = dist.FileStore(str(meeting / "group"), world_size) if meeting else None
    dist.init_process_group(backend, timeout=TIMEOUT, world_size=world_size, rank=rank, store=store)
    yield
    dist.destroy_process_group()  # An error skips this, since the others may be waiting inside a step.


def _exit_when_abandoned(parent_pid: int, meeting: Path | None) -> None:
    """Ends this process once its parent has died, or a process on another machine has failed.

    torchrun gives each process a session of its own, which a kill of torchrun's process group would miss.
    And NCCL would wait for a failed machine until `TIMEOUT`.
    """
    while os.getppid() == parent_pid and not (meeting and (meeting / _FAILED).exists()):
        time.sleep(0.2)
    os._exit(1)
