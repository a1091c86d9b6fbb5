import socket

import pytest
from flows import free_port
from mlflow import MlflowClient

from medreport.errors import MedreportError
from medreport.project import run_logging
from medreport.project.layout import Layout
from medreport.tracking.runs import Tracker
from medreport.tracking.ui import runs_page, serve_ui


def record(seed=0):
    recipe = {"method": "token_mixer", "model": {"mixing_ratio": 0.25, "unset": None}}
    about = {"dataset": "demo", "experiment": "a", "data": "d", "code": "c", "commit": None, "device": "cpu"}
    return about | {"seed": seed, "fingerprint": f"f{seed}", "recipe": recipe}


def runs(uri):
    client = MlflowClient(uri)
    return client.search_runs([client.get_experiment_by_name("medreport").experiment_id])


def test_seeds_are_nested_under_one_summary_even_as_seeds_are_added(tmp_path):
    (tmp_path / "mlflow.db").write_text("what a kill left half made")
    (tmp_path / "mlflow.db.creating").touch()
    tracker = Tracker(tmp_path)
    for count in (2, 3, 3):
        children = [tracker.open_run(record(seed), {}) for seed in range(count)]
        parent = tracker.group_seeds(children, record(), {}, {"bleu4": 0.2, "bleu4.std": 0.01})
    found = {run.info.run_id: run.data for run in runs(tracker.uri)}
    assert set(found) == {parent, *children}
    assert {found[child].tags["mlflow.parentRunId"] for child in children} == {parent}
    assert found[parent].metrics == {"bleu4": 0.2, "bleu4.std": 0.01}
    assert found[parent].params == {"method": "token_mixer", "model.mixing_ratio": "0.25"}


def test_scores_and_settings_are_logged_under_names_that_mlflow_takes(tmp_path, with_empty_store):
    tracker = Tracker(with_empty_store(tmp_path))
    run_id = tracker.open_run(record() | {"recipe": {"train": {"rewards": {"recall@5": 1}}}}, {})
    scores = {"recall@5": 0.1, "f1 (macro)": 0.2, "a+": 0.3, "a*": 0.4, "a_": 0.5, "n//a": 0.6, "p/r": 0.7}
    for _ in range(2):
        tracker.finish(run_id, [{"epoch": 1, "val_recall@5": 0.8}], scores)
    (run,) = runs(tracker.uri)
    assert run.data.params["train.rewards.recall_5"] == "1"
    named = {"recall_5": 0.1, "f1 _macro_": 0.2, "a_": 0.5, "p/r": 0.7, "val_recall_5": 0.8}
    assert run.data.metrics.items() >= named.items()
    assert sorted(run.data.metrics.values()) == [*scores.values(), 0.8, 1]
    assert len(tracker.client.get_metric_history(run_id, "recall_5")) == 1


def test_an_unreachable_server_does_not_stop_training(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{free_port()}")
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    with pytest.raises(MedreportError, match="MLFLOW_TRACKING_URI"):
        Tracker(tmp_path)
    with run_logging.log_run_live(Layout("demo"), record()) as watch:
        watch([{"epoch": 1}])
        watch([{"epoch": 1}, {"epoch": 2}])
    assert caplog.text.count("Training goes on") == 1


@pytest.mark.parametrize(
    ("losses", "kept"), [([3, 2], True), ([3, 2, 1], True), ([3, 2.5], False), ([3], False)]
)
def test_a_retrain_that_took_another_course_replaces_its_run(tmp_path, with_empty_store, losses, kept):
    tracker = Tracker(with_empty_store(tmp_path))
    first = tracker.open_run(record(), {})
    tracker.log_history(first, [{"epoch": 1, "loss": 3}, {"epoch": 2, "loss": 2}])
    tracker.drop_if_retrained(record(), [{"epoch": n, "loss": loss} for n, loss in enumerate(losses, 1)])
    assert (tracker.open_run(record(), {}) == first) == kept


def test_the_ui_opens_on_the_headline_view_once_there_is_one_and_a_users_edit_stays(
    tmp_path, with_empty_store
):
    tracker = Tracker(with_empty_store(tmp_path))
    key = "mlflow.sharedViewState.headline"

    def view():
        return tracker.client.get_experiment(tracker.experiment_id).tags[key]

    assert "viewStateShareKey" not in runs_page(tracker)
    for name in ("_val.bleu4", "_test.bleu4"):
        tracker.save_headline_view([name])
        assert name in view()
    assert "viewStateShareKey=headline" in runs_page(tracker)

    edited = '{"name":"Headline scores","createdAt":1,"updatedAt":2,"state":"{}"}'
    tracker.client.set_experiment_tag(tracker.experiment_id, key, edited)
    tracker.save_headline_view(["_test.bleu4"])
    assert view() == edited


def test_the_ui_refuses_a_taken_port(tmp_path, capsys):
    (tmp_path / "mlflow.db").touch()
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(MedreportError, match="--port"):
        serve_ui(tmp_path, taken.getsockname()[1])
    assert capsys.readouterr().out == ""
