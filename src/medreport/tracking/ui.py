"""MLflow's server for a project's store, behind the project's secret."""

import os
import warnings
from pathlib import Path

from medreport.errors import MedreportError
from medreport.tracking.guard import HOST, listen, serve
from medreport.tracking.runs import HEADLINE_VIEW, Tracker
from medreport.tracking.secret import login_address, project_secret


def serve_ui(home: Path, port: int) -> None:
    """Serves MLflow's pages and API on loopback, until the process is stopped."""
    uri = os.environ.get("MLFLOW_TRACKING_URI", "")
    if uri.startswith(("http:", "https:")):
        raise MedreportError("MLFLOW_TRACKING_URI names a server, which has its own UI. Open that address.")
    if not uri and not (home / "mlflow.db").exists():
        raise MedreportError("There is no mlflow.db here. Run `dvc repro` in a project folder first.")
    with listen(port) as listener:
        secret = project_secret(home)
        tracker = Tracker(home)
        # `mlflow server` takes no middleware. These are the variables that it passes to its own application.
        os.environ.update(
            _MLFLOW_SERVER_FILE_STORE=tracker.uri,
            _MLFLOW_SERVER_REGISTRY_STORE=tracker.uri,
            _MLFLOW_SERVER_SERVE_ARTIFACTS="true",
            _MLFLOW_SERVER_ARTIFACT_ROOT="mlflow-artifacts:/",
            _MLFLOW_SERVER_ARTIFACT_DESTINATION=str(home.resolve() / "mlartifacts"),
            MLFLOW_SERVER_ENABLE_JOB_EXECUTION="false",
        )
        warnings.filterwarnings("ignore", "starlette.middleware.wsgi is deprecated")  # MLflow imports it.
        from mlflow.server.fastapi_app import app

        address = login_address(f"http://{HOST}:{port}", secret)
        print(f"The runs are at {address}#{runs_page(tracker)}", flush=True)
        print("That address holds the project's secret. Ctrl-C stops the server.", flush=True)
        serve(app, listener, secret)


def runs_page(tracker: Tracker) -> str:
    """Returns the path of the UI's list of runs, with the headline scores as columns if there are any yet."""
    view = f"&viewStateShareKey={HEADLINE_VIEW}" if tracker.has_headline_view() else ""
    # Without the first parameter, the UI opens with its menus for GenAI applications.
    return f"/experiments/{tracker.experiment_id}/runs?workflowType=machine_learning{view}"
