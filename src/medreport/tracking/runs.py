"""Logs training runs to MLflow. A run is found by its fingerprint, so logging it twice adds nothing."""

import functools
import json
import logging
import math
import os
import re
import sqlite3
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

from filelock import FileLock

from medreport.errors import MedreportError
from medreport.files import digest
from medreport.runtime import disable_telemetry
from medreport.settings import flattened
from medreport.tracking.secret import asks_for_secret, secret_to_send

if TYPE_CHECKING:
    import pandas as pd
    from mlflow.entities import Run

History = list[dict[str, float]]  # Each epoch has its values by name, "epoch" among them.
EXPERIMENT = "medreport"
# Without this tag, the UI takes an experiment for a GenAI application.
EXPERIMENT_TAGS = {"mlflow.experimentKind": "custom_model_development"}
HEADLINE_VIEW = "headline"  # This is the key of a saved view of the list of runs.
_VIEW_TAG = f"mlflow.sharedViewState.{HEADLINE_VIEW}"  # The UI keeps a saved view in this experiment tag.
# In these tables of its store, MLflow keeps the absolute path of artifacts in this column.
_ARTIFACT_COLUMNS = {
    "experiments": "artifact_location",
    "runs": "artifact_uri",
    "logged_models": "artifact_location",
    "model_versions": "storage_location",
}

P = ParamSpec("P")
T = TypeVar("T")


def translate_errors(method: Callable[P, T]) -> Callable[P, T]:
    """Wraps a function so that any error of MLflow, SQLAlchemy or the network becomes a `MedreportError`."""

    @functools.wraps(method)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> T:
        try:
            return method(*args, **kwargs)
        except MedreportError:
            raise
        except Exception as error:
            store = "MLFLOW_TRACKING_URI" if os.environ.get("MLFLOW_TRACKING_URI") else "mlflow.db"
            reason = str(error).strip().partition("\n")[0][:400] or type(error).__name__
            raise MedreportError(f"Cannot log to MLflow ({store}): {reason}") from error

    return wrapper


class Tracker:
    """A client of a project's MLflow store: `mlflow.db` in `home`, or what `MLFLOW_TRACKING_URI` names."""

    @translate_errors
    def __init__(self, home: Path) -> None:
        disable_telemetry()
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "2")
        os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")
        from mlflow import MlflowClient

        for name in ("mlflow", "alembic"):
            logging.getLogger(name).setLevel(logging.WARNING)
        database = home.resolve() / "mlflow.db"
        external_uri = os.environ.get("MLFLOW_TRACKING_URI")
        self.uri = external_uri or f"sqlite:///{database.as_posix()}"
        if (secret := secret_to_send(self.uri, home)) and asks_for_secret(self.uri):
            os.environ.setdefault("MLFLOW_TRACKING_TOKEN", secret)
        # A store is broken if two processes create it together, or if a kill interrupts its creation. The
        # lock prevents the first, and after the second the marker file is still there.
        self._lock = FileLock(f"{database}.lock")
        creating_marker = Path(f"{database}.creating")
        with self._lock:
            if not external_uri and (creating_marker.exists() or not database.exists()):
                creating_marker.touch()
                database.unlink(missing_ok=True)
            self.client = MlflowClient(self.uri)
            experiment = self.client.get_experiment_by_name(EXPERIMENT)
            if not external_uri:
                creating_marker.unlink(missing_ok=True)

            artifacts = database.with_name("mlartifacts").as_uri()
            if experiment is None:
                location = artifacts if self.uri.startswith("sqlite:") else None
                self.experiment_id = self.client.create_experiment(EXPERIMENT, location, EXPERIMENT_TAGS)
                return
            self.experiment_id = experiment.experiment_id
            if experiment.lifecycle_stage == "deleted":
                self.client.restore_experiment(self.experiment_id)
            if not external_uri and experiment.artifact_location != artifacts:
                _rewrite_artifact_paths(database, experiment.artifact_location, artifacts)

    @translate_errors
    def open_run(self, record: Mapping[str, Any], tags: Mapping[str, str]) -> str:
        """Returns the id of the run that `record` (a run.json) describes, and creates the run if need be."""
        run_tags = {key: str(record[key]) for key in ("dataset", "experiment", "seed")}
        run_tags |= {
            "data_fingerprint": record["data"],
            "code_fingerprint": record["code"],
            "device": record["device"],
        }
        run_tags |= {f"library.{name}": version for name, version in record.get("libraries", {}).items()}
        if record.get("start"):
            run_tags["started_from"] = record["start"]
        if record.get("model_of"):
            run_tags["model_of"] = ",".join(record["model_of"])
        origin = {
            "mlflow.source.git.commit": record["commit"],
            "dvc_experiment": os.environ.get("DVC_EXP_NAME"),
        }
        return self._find_or_create(
            record["fingerprint"],
            name=f"{record['experiment']} ({record['dataset']}, seed {record['seed']})",
            tags={**tags, **run_tags},
            params={**_as_params(record["recipe"]), "seed": str(record["seed"])},
            creation_tags={key: value for key, value in origin.items() if value},
        )

    @translate_errors
    def get_tag(self, record: Mapping[str, Any], key: str) -> str | None:
        """Returns a tag of the run that `record` describes, or None if there is no such run or tag."""
        run = self._find(record["fingerprint"])
        return run.data.tags.get(key) if run else None

    @translate_errors
    def drop_if_retrained(self, record: Mapping[str, Any], history: History) -> None:
        """Deletes the logged run of `record` if its last loss is not the one in `history`.

        A forced retrain can give other numbers, as on a GPU, and its scores must not join the old curves.
        """
        run = self._find(record["fingerprint"])
        if run and (epoch := int(run.data.metrics.get("epoch", 0))):
            loss = next((row["loss"] for row in history if row["epoch"] == epoch), math.nan)
            if not math.isclose(loss, run.data.metrics["loss"], rel_tol=1e-9):
                self.client.delete_run(run.info.run_id)

    @translate_errors
    def group_seeds(
        self,
        run_ids: Sequence[str],
        record: Mapping[str, Any],
        tags: Mapping[str, str],
        scores: Mapping[str, float],
    ) -> str:
        """Nests an experiment's seeds under a run with their mean and spread, and returns its id."""
        parent_tags = {key: record[key] for key in ("dataset", "experiment")} | {"seeds": str(len(run_ids))}
        parent = self._find_or_create(
            digest(sorted(run_ids)),
            name=f"{record['experiment']} ({record['dataset']}, mean of {len(run_ids)} seeds)",
            tags={**tags, **parent_tags},
            params=_as_params(record["recipe"]),
            creation_tags={},
        )
        self.finish(parent, [], scores)
        old_parents = {self.client.get_run(run_id).data.tags.get("mlflow.parentRunId") for run_id in run_ids}
        for run_id in run_ids:
            self.client.set_tag(run_id, "mlflow.parentRunId", parent)
        # An earlier parent is deleted once all its seeds have moved.
        for run_id in filter(None, old_parents - {parent}):
            if not self._search(f"tags.`mlflow.parentRunId` = '{run_id}'"):
                self.client.delete_run(run_id)
        return parent

    @translate_errors
    def log_history(self, run_id: str, history: History) -> None:
        """Logs those epochs of `history` that the run does not have yet."""
        from mlflow.entities import Metric

        last_epoch = self.client.get_run(run_id).data.metrics.get("epoch", -1)
        now = int(1000 * time.time())
        rows = [_with_valid_names(row) for row in history if row["epoch"] > last_epoch]
        metrics = [Metric(key, value, now, int(row["epoch"])) for row in rows for key, value in row.items()]
        if metrics:
            # The epochs go last, so that a call which breaks off is made good by the next.
            self.client.log_batch(run_id, sorted(metrics, key=lambda metric: metric.key == "epoch"))

    @translate_errors
    def log_scores(self, run_id: str, scores: Mapping[str, float]) -> None:
        """Logs those scores that are new or have changed."""
        from mlflow.entities import Metric

        logged = self.client.get_run(run_id).data.metrics
        now = int(1000 * time.time())
        changed = {key: value for key, value in _with_valid_names(scores).items() if logged.get(key) != value}
        if changed:
            self.client.log_batch(
                run_id, [Metric(key, float(value), now, 0) for key, value in changed.items()]
            )

    def finish(self, run_id: str, history: History, scores: Mapping[str, float]) -> None:
        """Logs a run's history and scores, and marks it as finished."""
        self.log_history(run_id, history)
        self.log_scores(run_id, scores)
        self.set_status(run_id, "FINISHED")

    @translate_errors
    def log_text(self, run_id: str, text: str, name: str) -> None:
        """Stores a text as the run's artifact `name`."""
        self.client.log_text(run_id, text, name)

    @translate_errors
    def log_table(self, run_id: str, table: "pd.DataFrame", name: str) -> None:
        """Stores the run's one table as the JSON artifact `name`, which the UI shows beside other runs'.

        MLflow's own `log_table` would append to the rows that were logged before.
        """
        self.client.log_dict(run_id, dict(table.to_dict("split", index=False)), name)
        self.client.set_tag(run_id, "mlflow.loggedArtifacts", json.dumps([{"path": name, "type": "table"}]))

    @translate_errors
    def save_headline_view(self, metrics: Sequence[str]) -> None:
        """Saves a view of the list of runs with these metrics as columns, unless a user has edited it."""
        saved = self.client.get_experiment(self.experiment_id).tags.get(_VIEW_TAG, "")
        if '"updatedAt"' in saved:  # The UI adds this key when it saves a view.
            return
        state = {"selectedColumns": [f"metrics.`{_valid_name(name)}`" for name in metrics]}
        view = {"name": "Headline scores", "createdAt": int(1000 * time.time()), "state": json.dumps(state)}
        self.client.set_experiment_tag(self.experiment_id, _VIEW_TAG, json.dumps(view))

    @translate_errors
    def has_headline_view(self) -> bool:
        """Returns whether that view is there. It is saved with the first scores, and a user may delete it."""
        return _VIEW_TAG in self.client.get_experiment(self.experiment_id).tags

    @translate_errors
    def set_status(self, run_id: str, status: str) -> None:
        """Sets a run's status. Any status except "RUNNING" also sets its end time."""
        if self.client.get_run(run_id).info.status == status:
            return
        if status == "RUNNING":
            self.client.update_run(run_id, status)
        else:
            self.client.set_terminated(run_id, status)

    @translate_errors
    def mark_current(self, dataset: str, run_ids: Sequence[str]) -> None:
        """Tags the runs behind the data set's latest tables, and no others, `current = true`."""
        for run in self._search(f"tags.dataset = '{dataset}'"):
            current = str(run.info.run_id in run_ids).lower()
            if run.data.tags.get("current") != current:
                self.client.set_tag(run.info.run_id, "current", current)

    def _find_or_create(
        self,
        fingerprint: str,
        *,
        name: str,
        tags: dict[str, str],
        params: dict[str, str],
        creation_tags: dict[str, str],
    ) -> str:
        """Returns the id of the run with this fingerprint, after giving it any new tags and parameters.

        `creation_tags` are set only if the run is created now.
        """
        from mlflow.entities import Param, RunTag

        params = _with_valid_names(params)
        tags = _with_valid_names(tags)
        with self._lock:
            run = self._find(fingerprint)
            if run is None:
                all_tags = {**tags, **creation_tags, "fingerprint": fingerprint}
                run = self.client.create_run(self.experiment_id, tags=all_tags, run_name=name)
        new_params = [Param(key, value) for key, value in params.items() if key not in run.data.params]
        new_tags = [RunTag(key, value) for key, value in tags.items() if run.data.tags.get(key) != value]
        if new_params or new_tags:
            self.client.log_batch(run.info.run_id, params=new_params, tags=new_tags)
        return run.info.run_id

    def _find(self, fingerprint: str) -> "Run | None":
        """Returns the run with this fingerprint, if there is one."""
        return next(iter(self._search(f"tags.fingerprint = '{fingerprint}'")), None)

    def _search(self, condition: str) -> "list[Run]":
        """Returns all the runs that meet a condition in MLflow's search syntax."""
        runs, token = [], None
        while True:
            page = self.client.search_runs([self.experiment_id], condition, page_token=token)
            runs += list(page)
            if not (token := page.token):
                return runs


def _valid_name(name: str) -> str:
    """Returns the name of a metric or parameter with `_` for each character that MLflow refuses.

    MLflow also refuses a name that is not a normalised path, so a slash stays only between two words.
    """
    return re.sub(r"[^\w./: -]|(?<!\w)/|/(?!\w)", "_", name)


def _with_valid_names(values: Mapping[str, T]) -> dict[str, T]:
    """Returns `values` under names that MLflow takes. Names that would become equal are kept apart."""
    counts = Counter(_valid_name(name) for name in values)
    renamed = {}
    for name, value in values.items():
        valid = _valid_name(name)
        if valid != name and counts[valid] > 1:
            valid = f"{valid}_{digest(name)[:6]}"
        renamed[valid] = value
    return renamed


def _rewrite_artifact_paths(database: Path, old: str, new: str) -> None:
    """Updates the absolute artifact paths in the store of a project that has been moved."""
    homes = {"old": old.removesuffix("mlartifacts"), "new": new.removesuffix("mlartifacts")}
    with closing(sqlite3.connect(database, timeout=60)) as connection, connection:
        for table, column in _ARTIFACT_COLUMNS.items():
            connection.execute(
                f"UPDATE {table} SET {column} = :new || substr({column}, length(:old) + 1) "
                f"WHERE substr({column}, 1, length(:old)) = :old",
                homes,
            )


def _as_params(settings: Mapping[str, Any]) -> dict[str, str]:
    """Returns nested settings as MLflow's parameters, by dotted keys.

    Unset values are left out, so that a numeric column such as λ stays numeric. A list is written as a
    tuple, which it was before it went through `run.json`, so a run reads the same whenever it is logged.
    """
    values = {key: value for key, value in flattened(settings).items() if value is not None}
    return {key: str(tuple(value) if isinstance(value, list) else value) for key, value in values.items()}
