"""Fills a clone's MLflow store from the runs that `dvc pull` brought, so that no raw data is needed."""

import os
import tempfile
from pathlib import Path

from medreport.project.layout import Layout
from medreport.project.params import read_params
from medreport.project.version import current_dataset


def log_pulled_runs() -> None:
    """Logs the finished runs of the project in the working folder, if it has them and no store yet."""
    if os.environ.get("MLFLOW_TRACKING_URI") or Path("mlflow.db").exists() or not Path("dvc.yaml").exists():
        return
    finished = Layout(current_dataset())
    if not (finished.predictions.is_dir() and finished.results.is_file()):
        return

    from medreport.project.plans import write_track_plans  # It imports PyTorch.
    from medreport.project.stages.track import log_current_runs

    # These few plans stay out of the project, where they would pass for those of an earlier release.
    with tempfile.TemporaryDirectory(prefix="medreport-") as plans:
        layout = Layout(finished.dataset, plans=Path(plans))
        write_track_plans(read_params(Path("params.yaml")), layout)
        log_current_runs(layout)
