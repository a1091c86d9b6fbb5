"""A sweep on a cluster whose nodes share the project's folder. DVC itself runs only where the sweep does."""

import logging
import os
import shutil
import sys
from collections.abc import Sequence
from typing import IO, Any

import submitit
from submitit.core.utils import FailedJobError, UncompletedJobError

from medreport.errors import MedreportError
from medreport.files import digest
from medreport.flows.backends import Backend
from medreport.flows.job import WARNING_SECONDS, StageJob
from medreport.flows.processes import ERROR_PREFIX, CrashError
from medreport.flows.state import read_settings, state_folder
from medreport.flows.workspace import Stage, Workspace
from medreport.project.run_logging import NO_LIVE_CURVES_VARIABLE
from medreport.runtime import path_with_python

LOCAL_JOBS_VARIABLE = "MEDREPORT_LOCAL_JOBS"  # If it is set, submitit's local executor stands in for Slurm.
_JOB_STAGES = ("features", "predict", "score")  # These are jobs too, beside the stages that train.

# A job is requeued this often at its time limit. Pre-emptions are not counted.
_MAX_REQUEUES = 1000
_MAX_REQUEUES_BY_STAGE = {"score": 10, "predict": 10}  # These resume only between runs, not inside one.
_MIN_MINUTES = 5  # Slurm's warning comes up to three minutes before the end.

_DEFAULT_OPTIONS = {"time": 240, "cpus-per-task": 4, "mem": "32G"}
_RESERVED_OPTIONS = ("job-name", "dependency", "output", "error", "signal", "array", "chdir")
# sbatch refuses one of these options together with the default that it stands under.
_ALTERNATIVE_OPTIONS = {"mem": {"mem-per-cpu", "mem-per-gpu"}, "cpus-per-task": {"cpus-per-gpu"}}

log = logging.getLogger(__name__)
# On a cluster without accounting, submitit warns each time that it asks about a job.
logging.getLogger("submitit").setLevel(logging.ERROR)


class SlurmBackend(Backend):
    """Runs training and the other heavy stages as Slurm jobs. `slots` limits how many are queued at once."""

    def __init__(self, workspace: Workspace, slots: int | None = None) -> None:
        if LOCAL_JOBS_VARIABLE not in os.environ and not shutil.which("sbatch"):
            raise MedreportError("There is no sbatch here. Run this on the cluster's login node.")
        self.workspace = workspace
        self.slots = slots
        settings = read_settings(workspace.folder)
        self._options = _sbatch_options(settings.get("slurm") or {})
        workspace.check_settings({"CUDA_VISIBLE_DEVICES": ""})  # The login node's GPUs are not the cluster's.

        hardware = settings.get("hardware") or {}
        options_name_gpus = any(key.startswith(("gpus", "gres")) for key in self._options)
        self._asks_for_gpus = hardware.get("device") != "cpu" and not options_name_gpus
        self._processes_per_run = hardware.get("processes") or 1
        self._nodes_per_run = hardware.get("nodes") or 1

    def __str__(self) -> str:
        return "as Slurm jobs"

    def update(self, stages: Sequence[Stage], label: str, out: IO[str] | None = None) -> None:
        for stage in stages:
            if stage.kind not in _JOB_STAGES:
                self.workspace.update([stage], label, out=out)
            elif self.workspace.stale([stage]):
                self._run_as_job(stage)

    def train(self, stage: Stage) -> None:
        self._run_as_job(stage)

    def _run_as_job(self, stage: Stage) -> None:
        """Runs a stage's command as a job, unless DVC has its outputs cached, and commits them to DVC."""
        if not self.workspace.restore_from_cache(stage):
            before = self.workspace.dependency_hashes(stage)
            job = self._submit(stage)
            self._wait_for(stage, job)
            _report_outcome(stage, job)
            after = self.workspace.dependency_hashes(stage)
            if changed := [path for path in after if after[path] != before.get(path)]:
                raise MedreportError(f"{changed[0]} changed while {stage} was a job. Run the sweep again.")
        self.workspace.run_dvc(str(stage), "commit", "--force", stage.name)

    def _submit(self, stage: Stage) -> submitit.Job[int]:
        # With DVC_STAGE set, a stage ends when its parent process does.
        env = {"PATH": path_with_python(), "DVC_STAGE": stage.name}
        if os.environ.get("MLFLOW_TRACKING_URI", "sqlite:").startswith("sqlite:"):
            env[NO_LIVE_CURVES_VARIABLE] = "1"  # Several machines cannot safely write one SQLite file.
        job = StageJob(self.workspace.command_of(stage), env)
        try:
            return self._make_executor(stage).submit(job)
        except FailedJobError as error:
            raise MedreportError(f"Slurm refused {stage}. Check `slurm` in params.yaml. {error}") from None

    def _make_executor(self, stage: Stage) -> submitit.Executor:
        """Returns a submitit executor that has the stage's options for sbatch."""
        folder = state_folder() / "slurm"
        max_requeues = _MAX_REQUEUES_BY_STAGE.get(stage.kind, _MAX_REQUEUES)
        options = dict(self._options)
        minutes = options.pop("time")
        nodes = self._nodes_per_run if stage.experiment else 1
        if LOCAL_JOBS_VARIABLE in os.environ:
            local = submitit.LocalExecutor(folder, max_requeues)
            local.update_parameters(
                timeout_min=minutes,
                tasks_per_node=nodes,
                signal_delay_s=WARNING_SECONDS,
                stderr_to_stdout=True,
            )
            return local

        if self._asks_for_gpus:
            options["gpus-per-node"] = self._processes_per_run if stage.experiment else 1
        options = {key: value for key, value in options.items() if value is not None and value is not False}
        executor = submitit.SlurmExecutor(folder, max_requeues)
        executor.update_parameters(
            # A job that a killed sweep left has the same name, so this one waits and goes on from its work.
            job_name=f"{stage}.{digest([str(self.workspace.folder), stage.name])[:8]}",
            dependency="singleton",
            time=minutes,
            nodes=nodes,
            ntasks_per_node=1,  # Otherwise srun starts many copies on a partition that gives out whole nodes.
            signal_delay_s=WARNING_SECONDS,
            stderr_to_stdout=True,
            additional_parameters={"requeue": True} | options,
        )
        return executor

    def _wait_for(self, stage: Stage, job: submitit.Job[int]) -> None:
        """Waits until the job has ended. Cancels it if the sweep is stopped first."""
        log.info("%s is the job %s. Its output goes to %s.", stage, job.job_id, job.paths.stdout)
        try:
            while not job.done():
                self.workspace.processes.sleep(1)
        except BaseException:
            job.cancel(check=False)
            raise


def _sbatch_options(section: object) -> dict[str, Any]:
    """Checks the `slurm` section of `params.yaml`, and returns it with our defaults, spelt as sbatch does."""
    if not isinstance(section, dict):
        raise MedreportError("`slurm` holds sbatch's options, as in {partition: gpu, time: 240}.")
    options = {str(key).lstrip("-").replace("_", "-"): value for key, value in section.items()}
    if "nodes" in options:
        raise MedreportError("Move slurm.nodes to hardware.nodes, so that one run's processes join up.")
    for key in options:
        if key in _RESERVED_OPTIONS or key.startswith("ntasks"):
            raise MedreportError(f"The sweep sets slurm.{key} itself. Remove it.")
    minutes = options.get("time", _DEFAULT_OPTIONS["time"])
    if type(minutes) is not int or minutes < _MIN_MINUTES:
        raise MedreportError(
            f"slurm.time is a whole number of minutes, {_MIN_MINUTES} or more, not {minutes!r}."
        )
    defaults = {
        key: value
        for key, value in _DEFAULT_OPTIONS.items()
        if options.keys().isdisjoint(_ALTERNATIVE_OPTIONS.get(key, ()))
    }
    return defaults | options


def _report_outcome(stage: Stage, job: submitit.Job[int]) -> None:
    """Raises if a job that has ended failed. Otherwise prints its warnings and the epoch that it kept."""
    try:
        statuses = job.results()  # Each node has one.
    except (UncompletedJobError, FailedJobError) as error:
        if "timed-out too many times" in str(error):
            raise MedreportError(
                f"{stage} does not finish in the time that it gets. Raise slurm.time."
            ) from None
        if job.state.startswith("CANCELLED"):
            raise MedreportError(f"The job {job.job_id} was cancelled.") from None
        raise CrashError(f"The job {job.job_id} ended as {job.state}. See {job.paths.stdout}.") from None
    lines = (job.stdout() or "").splitlines()
    error_lines = [line for line in lines if line.startswith(ERROR_PREFIX)]
    if 2 in statuses and error_lines:
        raise MedreportError(error_lines[-1].removeprefix(ERROR_PREFIX))
    status = next(filter(None, statuses), 0)
    if status:  # Its traceback may hold a patient's data, so it stays in the file.
        raise CrashError(f"{stage} crashed, with the status {status}. See {job.paths.stdout}.")
    for line in lines:
        if line.startswith(("Warning: ", "Kept epoch ")):
            print(f"[{stage}] {line}", file=sys.stderr)
