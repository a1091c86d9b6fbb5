"""A sweep over several machines. Each worker has a checkout, and sends its runs through DVC's remote."""

import asyncio
import logging
import os
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any
from uuid import UUID

from prefect import flow, get_client
from prefect.client.schemas import State, StateType
from prefect.client.schemas.actions import WorkPoolCreate
from prefect.client.schemas.filters import FlowRunFilter
from prefect.deployments import run_deployment
from prefect.exceptions import ObjectAlreadyExists
from prefect.states import Cancelled, Completed, Failed
from prefect.types.entrypoint import EntrypointType
from prefect.workers.process import ProcessWorker

from medreport.errors import MedreportError
from medreport.files import digest
from medreport.project.retraining.narrowing import data_paths
from pipeline.checkout import check_out
from pipeline.commits import fetch, resolve, uncommitted
from pipeline.processes import CrashError, Processes, own_path
from pipeline.state import read_settings
from pipeline.supervision import supervise
from pipeline.workspace import Stage, Workspace

STARTING = 300  # seconds that a worker may take to start a run that it has claimed
_REFUSED = "Refused"  # the state of a run that another try would not mend
_UNFINISHED = [StateType.SCHEDULED, StateType.PENDING, StateType.RUNNING]

log = logging.getLogger(__name__)


class Pool:
    """The sweep's side. A worker that is silent for `patience` seconds loses its run to another."""

    def __init__(self, name: str, project: Workspace, patience: float) -> None:
        self._name, self._project, self._patience = name, project, patience
        self._commit = resolve("HEAD")
        self._reading = threading.Lock()
        if edited := uncommitted(self._commit):
            raise MedreportError(f"Workers train from a commit. Commit and push {', '.join(edited)} first.")
        for key, path in data_paths(read_settings(project.folder)).items():
            if not path.is_absolute() or path.is_relative_to(project.folder):
                raise MedreportError(
                    f"Workers must find the data at the same place. Make the data set's `{key}` an absolute "
                    "path outside the project."
                )
        _check_shared(project)
        self._deployment = _deploy(name)

    def __str__(self) -> str:
        return f"on the workers of the pool {self._name}"

    def share(self, stages: list[Stage]) -> None:
        """Spares the workers what is done already."""
        self._project.dvc("push", "push", "--run-cache", *(stage.name for stage in stages))

    def train(self, stage: Stage) -> None:
        with self._reading:
            inputs = self._project.inputs(stage.name)
        state = self._follow(stage, self._send(stage, inputs))
        if state.name == _REFUSED:
            raise MedreportError(state.message)
        if not state.is_completed():
            raise CrashError(f"{stage} ended as {state.name} on its worker. That terminal shows why.")
        self._project.dvc(str(stage), "repro", "--single-item", "--pull", stage.name)

    def _send(self, stage: Stage, inputs: dict[str, str]) -> UUID:
        """Adopts the run that a killed sweep left to a worker, so that none is trained twice at once."""
        tag = f"run-{digest([self._name, stage.name, inputs])}"
        same = FlowRunFilter.model_validate(
            {"tags": {"all_": [tag]}, "state": {"type": {"any_": _UNFINISHED}}}
        )
        with get_client(sync_client=True) as client:
            if left := client.read_flow_runs(flow_run_filter=same):
                return left[0].id
        sent: Any = run_deployment(
            self._deployment,
            parameters={"commit": self._commit, "stage": stage.name, "inputs": inputs},
            flow_run_name=str(stage),
            tags=[tag],
            timeout=0,
            as_subflow=False,
        )
        return sent.id

    def _follow(self, stage: Stage, run_id: UUID) -> State[Any]:
        sign, heard = None, time.monotonic()
        with get_client(sync_client=True) as client:
            while True:
                run = client.read_flow_run(run_id)
                assert run.state
                if run.state.is_final():
                    return run.state
                if run.state.is_scheduled() or sign != (run.state.id, run.labels):
                    sign, heard = (run.state.id, run.labels), time.monotonic()
                limit = self._patience if run.state.is_running() else max(self._patience, STARTING)
                lost = time.monotonic() - heard > limit
                if lost or self._project.processes.stopped.wait(1):
                    # A worker that is still alive sees this at its next heartbeat, and stops.
                    why = f"The worker of {stage} was silent for {limit:g} s." if lost else "Stopped."
                    client.set_flow_run_state(run_id, Cancelled(message=why), force=True)
                    self._project.processes.pause(0)
                    raise CrashError(why)


@flow(name="train")
def train_on_worker(commit: str, stage: str, inputs: dict[str, str]) -> State[Any]:
    """Trains one stage of a commit, if its inputs come out here as they did for the sweep."""

    def work(processes: Processes) -> State[Any]:
        fetch(commit)
        checkout = check_out(f"worker-{os.environ['MEDREPORT_WORKER']}", commit, processes)
        local = Path(".dvc", "config.local")  # where a remote's credentials lie
        if local.exists():
            (checkout.folder / local).unlink(missing_ok=True)
            (checkout.folder / local).symlink_to(local.resolve())
        devices = checkout.prepare(1)
        stages = {each.name: each for each in checkout.stages()}
        needed = [each for each in stages.values() if each.name in stages[stage].after]
        checkout.update(needed, "prepare", "--pull", devices=devices)
        if differing := [path for path, found in checkout.inputs(stage).items() if inputs.get(path) != found]:
            raise MedreportError(
                f"The worker {os.environ['MEDREPORT_WORKER']} has another {', '.join(differing)} than the "
                "sweep. Give both the same data and the same versions of medreport and its libraries."
            )
        checkout.train(stages[stage], devices, "--pull")
        checkout.dvc("push", "push", "--run-cache", stage)
        return Completed()

    try:
        return supervise(work)
    except MedreportError as error:
        log.error("%s", error)
        return Failed(message=str(error), name="Failed" if isinstance(error, CrashError) else _REFUSED)


def serve_pool(pool: str, name: str) -> None:
    """Trains the pool's runs, one at a time, until it is stopped."""
    _check_shared(Workspace(Path.cwd(), Processes()))
    _deploy(pool)
    os.environ.update(MEDREPORT_WORKER=name, PATH=own_path())
    log.info("The worker %s waits for runs of the pool %s. Ctrl-C stops it.", name, pool)
    asyncio.run(ProcessWorker(pool, name=name, limit=1).start(printer=log.debug))


def _check_shared(project: Workspace) -> None:
    if not os.environ.get("MLFLOW_TRACKING_URI"):
        raise MedreportError("A pool logs to one MLflow server. Set MLFLOW_TRACKING_URI on every machine.")
    if not project.has_remote():
        raise MedreportError("A pool sends runs through a DVC remote. Add one: `dvc remote add -d NAME URL`.")


def _deploy(pool: str) -> UUID:
    template = ProcessWorker.get_default_base_job_template()
    with get_client(sync_client=True) as client, suppress(ObjectAlreadyExists):
        client.create_work_pool(WorkPoolCreate(name=pool, type="process", base_job_template=template))
    deployment: Any = train_on_worker.to_deployment(
        pool,
        work_pool_name=pool,
        entrypoint_type=EntrypointType.MODULE_PATH,
        job_variables={"working_dir": ".", "command": "python -m prefect.engine"},  # each worker's own
    )
    return deployment.apply()
