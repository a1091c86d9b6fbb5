"""Says where a run stands among the project's. Each run is a process of its own, so the files must tell."""

import logging
import os
import time
from statistics import fmean

import pandas as pd
import psutil

from medreport.files import digest, read_json
from medreport.project.layout import POINT, Layout

ONLY = "MEDREPORT_EXPERIMENTS"  # those that `medreport train` was given, with spaces between

log = logging.getLogger(__name__)


def announce(layout: Layout, experiment: str, seed: int, data: str) -> None:
    """`data` is the digest of the studies and their text, as `run.json` has it."""
    only, this = os.environ.get(ONLY, "").split(), (experiment, seed)
    runs = [
        (name, each)
        for name, seeds in layout.plan("predict")["seeds"].items()
        for each in seeds
        if not only or name.partition(POINT)[0] in only or name == experiment
    ]
    left = [this, *(run for run in runs if run != this and not _finished(layout, *run, data))]
    total, ending = len({this, *runs}), ""
    known = {run: seconds for run in runs if (seconds := _seconds(layout, *run)) is not None}
    if any(known.values()):
        usual = fmean(filter(None, known.values()))  # a floor has no epochs, and says nothing of the others
        start = time.time() - psutil.Process().create_time() if POINT not in experiment else 0
        ending = f", {time_left(sum(known.get(run, usual) + min(start, 10) for run in left))}"
    log.info("Run %d of %d%s: %s, seed %d.", total - len(left) + 1, total, ending, experiment, seed)


def time_left(seconds: float) -> str:
    if (minutes := round(seconds / 60)) <= 1:
        return "about a minute left"
    return f"about {minutes} minutes left" if minutes < 120 else f"about {minutes / 60:.0f} hours left"


def _finished(layout: Layout, experiment: str, seed: int, data: str) -> bool:
    path = layout.run(experiment, seed) / "run.json"
    planned = digest([layout.plan(f"train/{experiment}"), data])
    return path.is_file() and read_json(path).get("planned") == planned


def _seconds(layout: Layout, experiment: str, seed: int) -> float | None:
    """Of its last training, whatever has changed since."""
    try:
        history = pd.read_csv(layout.run(experiment, seed) / "history.csv")
    except FileNotFoundError:
        return None
    return float(history["seconds"].sum()) if "seconds" in history else 0.0
