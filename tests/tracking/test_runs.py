import socket
import subprocess
import time

import pytest
import requests
from mlflow import MlflowClient
from projects import ENVIRONMENT

from medreport.errors import MedreportError
from medreport.project import recording
from medreport.project.layout import Layout
from medreport.tracking.runs import Tracker


def record(seed=0):
    recipe = {"method": "token_mixer", "model": {"mixing_ratio": 0.25, "unset": None}}
    about = {"dataset": "demo", "experiment": "a", "data": "d", "code": "c", "commit": None, "device": "cpu"}
    return about | {"seed": seed, "fingerprint": f"f{seed}", "recipe": recipe}


def runs(uri):
    client = MlflowClient(uri)
    return client.search_runs([client.get_experiment_by_name("medreport").experiment_id])


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def test_seeds_are_nested_under_one_summary_even_as_seeds_are_added(tmp_path):
    (tmp_path / "mlflow.db").write_text("what a kill left half made")
    (tmp_path / "mlflow.db.creating").touch()
    tracker = Tracker(tmp_path)
    for count in (2, 3, 3):
        children = [tracker.open_run(record(seed), {}) for seed in range(count)]
        parent = tracker.group(children, record(), {}, {"bleu4": 0.2, "bleu4.std": 0.01})
    found = {run.info.run_id: run.data for run in runs(tracker.uri)}
    assert set(found) == {parent, *children}
    assert {found[child].tags["mlflow.parentRunId"] for child in children} == {parent}
    assert found[parent].metrics == {"bleu4": 0.2, "bleu4.std": 0.01}
    assert found[parent].params == {"method": "token_mixer", "model.mixing_ratio": "0.25"}


@pytest.mark.integration
def test_the_ui_serves_on_loopback_and_a_project_can_log_to_such_a_server(tmp_path, monkeypatch):
    team, mine, port = tmp_path / "team", tmp_path / "mine", free_port()
    team.mkdir()
    store, address = Tracker(team).uri, f"http://127.0.0.1:{port}"
    with subprocess.Popen(["medreport", "ui", "--port", str(port)], cwd=team, env=ENVIRONMENT) as server:
        try:
            for _ in range(240):
                try:
                    requests.get(f"{address}/health", timeout=5)
                    break
                except requests.ConnectionError:
                    time.sleep(0.5)
            monkeypatch.setenv("MLFLOW_TRACKING_URI", address)
            tracker = Tracker(mine)
            tracker.log_history(tracker.open_run(record(), {}), [{"epoch": 1, "loss": 2.5}])
        finally:
            server.terminate()
    assert [run.data.metrics["loss"] for run in runs(store)] == [2.5]
    assert not (mine / "mlflow.db").exists()


def test_an_unreachable_server_does_not_stop_training(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{free_port()}")
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    with pytest.raises(MedreportError, match="MLFLOW_TRACKING_URI"):
        Tracker(tmp_path)
    with recording.recording(Layout("demo"), record()) as watch:
        watch([{"epoch": 1}])
        watch([{"epoch": 1}, {"epoch": 2}])
    assert caplog.text.count("Training goes on") == 1


@pytest.mark.parametrize(
    ("losses", "kept"), [([3, 2], True), ([3, 2, 1], True), ([3, 2.5], False), ([3], False)]
)
def test_a_retrain_that_took_another_course_replaces_its_run(tmp_path, losses, kept):
    tracker = Tracker(tmp_path)
    first = tracker.open_run(record(), {})
    tracker.log_history(first, [{"epoch": 1, "loss": 3}, {"epoch": 2, "loss": 2}])
    tracker.drop_if_retrained(record(), [{"epoch": n, "loss": loss} for n, loss in enumerate(losses, 1)])
    assert (tracker.open_run(record(), {}) == first) == kept


def test_the_ui_refuses_a_taken_port(tmp_path, cli):
    (tmp_path / "mlflow.db").touch()
    with socket.create_server(("127.0.0.1", 0)) as taken:
        done = cli("ui", "--port", taken.getsockname()[1], cwd=tmp_path)
    assert (done.returncode, done.stdout) == (2, "")
    assert "--port" in done.stderr
