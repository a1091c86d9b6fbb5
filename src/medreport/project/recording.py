"""Shows a run in MLflow while it trains. The files are the record, so nothing here can change a run."""

import logging
import os
import platform
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import metadata
from typing import Any

from medreport.errors import MedreportError
from medreport.project.layout import Layout, home
from medreport.tracking.runs import History, Tracker

NOT_LIVE = "MEDREPORT_NO_LIVE_CURVES"  # if set, a run waits for the track stage to log it
RETRY = 60  # seconds after a failed call before MLflow is tried again
_LIBRARIES = "medreport torch torchvision timm transformers tokenizers numpy pillow pydicom"

log = logging.getLogger(__name__)


def git_commit() -> str | None:
    try:
        done = subprocess.run(["git", "rev-parse", "HEAD"], capture_output=True, text=True, check=True)
    except (OSError, subprocess.CalledProcessError):
        return None
    return done.stdout.strip()


def library_versions() -> dict[str, str]:
    """Of those that decide a run's numbers. They are recorded, and an upgrade retrains nothing."""
    found = {name: each.version for name in _LIBRARIES.split() for each in metadata.distributions(name=name)}
    return {"python": platform.python_version(), **found}


def labels_of(plan: dict[str, Any], experiment: str) -> dict[str, str]:
    """The tags that say where a run stands in the tables. They can change without a retrain."""
    row = next(row for row in plan["rows"] if row["name"] == experiment)
    changes = ", ".join(f"{key}={value}" for key, value in plan["changes"][experiment].items())
    return {
        "title": row["title"],
        "note": row["note"],
        "tables": ",".join(row["tables"]),
        "ablation": changes or "none",
        "size": plan["size"],
        "synthetic": str(plan["synthetic"]).lower(),
    }


@contextmanager
def recording(layout: Layout, record: dict[str, Any]) -> Iterator[Callable[[History], None]]:
    """Yields a function to show the history to after each epoch."""
    tracker, run_id, retry_at = None, "", 0.0

    def report(history: History, status: str | None = None) -> None:
        nonlocal tracker, run_id, retry_at
        if NOT_LIVE in os.environ or (not run_id if status else time.monotonic() < retry_at):
            return
        try:
            tracker = tracker or Tracker(home())
            if not run_id:
                run_id = tracker.open_run(record, labels_of(layout.plan("track"), record["experiment"]))
                tracker.set_status(run_id, "RUNNING")
            tracker.log_history(run_id, history)
            if status:
                tracker.set_status(run_id, status)
        except MedreportError as error:
            retry_at = time.monotonic() + RETRY
            log.warning(
                "%s Training goes on. What is missing will be logged later, or by the track stage.", error
            )

    try:
        yield report
    except BaseException as error:
        report([], "KILLED" if isinstance(error, KeyboardInterrupt | SystemExit) else "FAILED")
        raise
    report([], "FINISHED")
