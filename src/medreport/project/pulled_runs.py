"""Fills a clone's MLflow store from the runs that `dvc pull` brought, so that no raw data is needed."""

import logging
import os
import tempfile
from pathlib import Path

from medreport.errors import MedreportError
from medreport.project.layout import Layout
from medreport.project.params import read_params
from medreport.project.stages import track
from medreport.project.version import current_dataset, has_old_files

log = logging.getLogger(__name__)


def log_pulled_runs() -> None:
    """Logs the finished runs of the project in the working folder, unless its store has them already."""
    if os.environ.get("MLFLOW_TRACKING_URI") or not Path("dvc.yaml").exists() or has_old_files():
        return
    finished = Layout(current_dataset())
    if not (finished.predictions.is_dir() and finished.results.is_file()):
        return
    if Path("mlflow.db").exists() and track.is_tracked(finished):
        return

    from medreport.project.plans import write_track_plans  # It imports PyTorch.

    log.info("Logging the project's runs, which MLflow lacks.")
    # These few plans stay out of the project, where they would pass for those of an earlier release.
    with tempfile.TemporaryDirectory(prefix="medreport-") as plans:
        layout = Layout(finished.dataset, plans=Path(plans))
        try:
            write_track_plans(read_params(Path("params.yaml")), layout)
            track.run(layout)
        except (
            MedreportError,
            FileNotFoundError,
        ) as error:  # The settings may name runs that are yet to come.
            log.warning("Some runs may be missing until `dvc repro` has run. %s", error)
