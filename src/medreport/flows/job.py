"""Runs one stage as a Slurm job. This is the only module of the flows that a compute node imports."""

import os
import shlex
import signal
import subprocess
import time
import uuid
from contextlib import suppress

from submitit.helpers import DelayedSubmission

from medreport.runtime import MEETING_VARIABLE

WARNING_SECONDS = 120  # This long before its time is up, a job is told to write a checkpoint.
_TERMINATED = (-signal.SIGTERM, 128 + signal.SIGTERM)  # These are the exit statuses after SIGTERM.


class StageJob:
    """A stage's command, as a callable that submitit runs on a node and can requeue."""

    def __init__(self, command: str, env: dict[str, str]) -> None:
        self.command = command
        self.env = env | {MEETING_VARIABLE: str(uuid.uuid4())}  # Every try gets a new one.
        self._child: subprocess.Popen[bytes] | None = None

    def __call__(self) -> int:
        """Runs the command, and returns its exit status."""
        # Slurm warns every process of a job with SIGUSR2, which would end one that does not expect it.
        command = ["sh", "-c", 'trap "" USR2; exec "$@"', "sh", *shlex.split(self.command)]
        self._child = subprocess.Popen(command, env=os.environ | self.env)
        # `checkpoint` runs in a signal handler, and could not wait for the child during `Popen.wait`.
        os.waitid(os.P_PID, self._child.pid, os.WEXITED | os.WNOWAIT)
        status = self._child.wait()
        if status in _TERMINATED:
            # Slurm is stopping the job. A result written now would be taken for that of the next try.
            time.sleep(WARNING_SECONDS)
        return status

    def checkpoint(self) -> DelayedSubmission:
        """Has the stage write a checkpoint and stop, and returns the job to requeue.

        submitit calls this on pre-emption, and near the time limit. It does so on the job's first node alone,
        whose processes pass the signal on to the others.
        """
        if self._child:
            self._child.terminate()
            with suppress(subprocess.TimeoutExpired):
                self._child.wait(WARNING_SECONDS * 0.9)
        return DelayedSubmission(StageJob(self.command, self.env))
