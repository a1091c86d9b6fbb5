"""Ties a flow's processes to its Prefect run."""

import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from prefect import get_client
from prefect.client.schemas import FlowRun, State
from prefect.context import FlowRunContext
from prefect.states import Cancelled

from pipeline.processes import Processes, StoppedError

HEARTBEAT = 3  # seconds


def supervise(work: Callable[[Processes], State[Any]]) -> State[Any]:
    """Does a flow's work, until its run is cancelled or the worker or schedule that started it dies."""
    context, processes = FlowRunContext.get(), Processes()
    assert context
    assert context.flow_run
    watcher = threading.Thread(target=_watch, args=(context.flow_run, os.getppid(), processes), daemon=True)
    watcher.start()
    try:
        return work(processes)
    except StoppedError:
        return Cancelled(message="Stopped. The same command goes on from the last checkpoint.")
    finally:
        processes.stop()


def _watch(run: FlowRun, parent: int, processes: Processes) -> None:
    with get_client(sync_client=True) as client:
        while not processes.stopped.wait(HEARTBEAT):
            if run.deployment_id and os.getppid() != parent:
                return processes.stop()
            with suppress(Exception):  # training goes on while the server is away
                state = client.read_flow_run(run.id).state
                if state and (state.is_cancelling() or state.is_final()):
                    return processes.stop()
                if run.deployment_id:
                    client.update_flow_run_labels(run.id, {"heartbeat": int(time.time())})
