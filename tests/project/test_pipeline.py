"""Real `dvc repro` runs on four dozen synthetic studies. Each leaves their project built, or uses a copy."""

import copy
import os
import re
import shutil
import signal
import subprocess
import time
from pathlib import Path

import layouts
import pandas as pd
import pytest
from projects import ENVIRONMENT, QUICK, Project, stages_run

pytestmark = [pytest.mark.integration, pytest.mark.xdist_group("pipeline")]
AFTER_TRAINING = ["predict", "score", "track", "tables", "page"]
MARKER = "zqxmarker"


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("pipeline") / "my project")
    project.keep("constant", "token_mixer")
    project.edit({"datasets.demo.studies": 48, "scoring": QUICK, "page.cases": 1})
    project.edit({"sizes.tiny.train.epochs": 12, "sizes.tiny.train.select": "bleu4"})
    for setting in (("user.name", "Test"), ("user.email", "test@example.com")):
        project.run("git", "config", *setting)
    project.run("git", "add", ".")
    project.run("git", "commit", "-m", "Start")
    project.first_output = project.run("dvc", "repro")
    return project


@pytest.fixture
def spare(project, tmp_path):
    """A copy of the project, which need not be built again afterwards."""
    spare = copy.copy(project)
    spare.folder = shutil.copytree(project.folder, tmp_path / "my copy", symlinks=True)
    return spare


def test_it_ends_in_table_iv_with_metrics_and_plots(project):
    *_, ending, last = project.first_output.split("> medreport stage ")
    # The page is drawn after the tables, and says one line, so the table stays on the screen.
    assert ending.startswith("tables demo\n")
    assert last.partition("Updating lock file")[0].splitlines() == [
        "page demo",
        "The report page is reports/demo/index.html.",
    ]
    assert all(word in ending for word in ("Table IV", "synthetic", "Token-Mixer", "Constant report"))
    results = pd.read_csv(project.folder / "reports/demo/results.csv")
    assert ",".join(results) == "experiment,seed,split,protocol,subset,class,metric,value,low,high,signature"
    (bleu,) = results.query(
        "experiment == 'token_mixer' and split == 'test' and subset == 'all' and metric == 'bleu4'"
    )["value"]
    assert str(round(bleu, 4)) in project.run("dvc", "metrics", "show", "-R", "reports/demo/metrics")
    assert re.findall(r"Run (\d) of 2", project.first_output) == ["1", "2"]
    project.run("dvc", "plots", "show")
    assert "token_mixer-0" in (project.folder / "dvc_plots/index.html").read_text()
    assert "up to date" in project.run("dvc", "status")


def test_mlflow_holds_the_run_whole(project):
    (run,) = project.runs(dataset="demo", experiment="token_mixer", seed=0, current="true")
    history = pd.read_csv(project.folder / "data/demo/runs/token_mixer/0/history.csv")
    curve = project.mlflow().get_metric_history(run.info.run_id, "val_bleu4")
    assert [point.value for point in curve] == pytest.approx(list(history["val_bleu4"]))
    assert run.data.metrics["val.strict.bleu4"] == pytest.approx(history["val_bleu4"].max(), abs=1e-5)
    assert (run.info.status, run.data.params["model.decoder"]) == ("FINISHED", "tailored")
    assert run.data.tags["mlflow.source.git.commit"] == project.run("git", "rev-parse", "HEAD").strip()
    assert run.data.tags["data_fingerprint"]
    samples = project.mlflow().download_artifacts(run.info.run_id, "sample_reports.txt")
    assert "prediction:" in Path(samples).read_text()


def test_a_wrong_key_stops_everything(project):
    project.edit({"train": {"epoks": 3}})
    output = project.run("dvc", "repro", check=False)
    project.edit({"train": {}})
    assert stages_run(output) == ["plan"]
    assert "Did you mean 'epochs'" in output
    assert "Traceback" not in output


def test_an_unknown_column_is_refused_before_any_training(project):
    project.edit({"scoring.by": ["drwan"], "train": {"epochs": 1}})
    output = project.run("dvc", "repro", check=False)
    project.edit({"scoring.by": [], "train": {}})
    assert stages_run(output) == ["plan", "check"]
    assert "Did you mean 'drawn'" in output


def test_an_edit_reruns_one_experiment_and_a_restored_run_appears_once(project):
    project.edit({"experiments.token_mixer.train": {"epochs": 1}})
    output = project.repro()
    assert stages_run(output) == ["plan", "train token_mixer 0", *AFTER_TRAINING]
    assert "Predicted with 1 of 2 runs" in output
    assert len(project.runs(dataset="demo", experiment="token_mixer")) == 2

    for run in project.runs(dataset="demo", experiment="token_mixer", current="false"):
        project.mlflow().delete_run(run.info.run_id)
    project.edit({"experiments.token_mixer.train": {}})
    assert stages_run(project.repro()) == ["plan", *AFTER_TRAINING]
    (restored,) = project.runs(dataset="demo", experiment="token_mixer", current="true")
    assert (restored.data.metrics["epoch"], len(project.runs(dataset="demo"))) == (12, 3)


def test_a_grid_is_trained_and_scored_alone_and_a_further_value_trains_alone(spare):
    grid = {"method": "token_mixer", "train": {"epochs": 1, "lr": [0.001, 0.002]}}
    spare.edit({"experiments.sweep": grid, "experiments.token_mixer.train": {"epochs": 2}})
    results = (spare.folder / "reports/demo/results.csv").read_bytes()
    output = spare.run("medreport", "train", "sweep")
    assert stages_run(output) == ["plan", "features", "train sweep 0"]
    assert "Grid sweep: the winner is train.lr" in output
    assert set(pd.read_csv(spare.folder / "reports/demo/alone/results.csv")["split"]) == {"val"}
    assert (spare.folder / "reports/demo/results.csv").read_bytes() == results

    spare.edit({"experiments.sweep.train.lr": [0.001, 0.002, 0.003], "experiments.token_mixer.train": {}})
    spare.edit({"decode.beam": 1})
    output = spare.repro()
    assert stages_run(output) == ["plan", "features", "train sweep 0", *AFTER_TRAINING]
    assert (output.count("Resuming after epoch 1"), output.count("Training epoch 1 of 1")) == (2, 1)
    assert len(spare.runs(current="true")) == 5
    assert '"beam": 1' in (spare.folder / "data/demo/runs/token_mixer/0/model/decode.json").read_text()
    assert "up to date" in spare.run("dvc", "status")


def test_a_killed_run_resumes_to_the_same_weights_as_one_mlflow_run(spare):
    project = spare
    weights = project.folder / "data/demo/runs/token_mixer/0/model/weights.safetensors"
    before = weights.read_bytes()
    project.mlflow().delete_run(
        project.runs(dataset="demo", experiment="token_mixer", current="true")[0].info.run_id
    )
    others = len(project.runs())
    command = ["dvc", "repro", "--force", "--single-item", "train@demo-token_mixer-0"]
    with subprocess.Popen(
        command,
        cwd=project.folder,
        env=ENVIRONMENT,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as process:
        assert any("epoch 2 of 12" in line for line in process.stderr)
        os.killpg(process.pid, signal.SIGKILL)
    time.sleep(0.5)  # until the stage's own process is gone too
    (live,) = [run for run in project.runs() if run.info.status == "RUNNING"]
    assert 2 <= live.data.metrics["epoch"] < 12

    assert "Resuming after epoch" in project.run(*command)
    assert weights.read_bytes() == before
    assert len(project.runs()) == others + 1
    assert [point.step for point in project.mlflow().get_metric_history(live.info.run_id, "loss")] == [
        *range(1, 13)
    ]


def test_a_continued_run_follows_its_start_from_step_0_in_two_processes(spare):
    project = spare
    settings = {"epochs": 1, "rewards": {"cider": 1}, "select": "reward"}
    project.edit({"continued": [{"name": "more", "start_from": "token_mixer", "train": settings}]})
    project.edit({"hardware.processes": 2})
    output = project.repro("continue")
    graph = project.run("dvc", "dag", "--dot")
    assert stages_run(output) == ["plan", "features", "train more 0"]
    assert '"train@demo-token_mixer-0" -> "continue@demo-run0-0"' in graph
    assert output.count("at step 0") == 1
    (run,) = project.runs(experiment="more", started_from="token_mixer")
    assert [point.step for point in project.mlflow().get_metric_history(run.info.run_id, "val_reward")] == [
        0,
        1,
    ]


def test_restricted_data_stays_private_and_switching_back_reruns_nothing(project, tmp_path):
    source = layouts.LAYOUTS["own_csv"](tmp_path, MARKER)
    project.edit({"datasets.mine": source, "dataset": "mine"})
    project.edit({"experiments.moved": {"init_from": "data/demo/runs/token_mixer/0/model"}})
    output = project.repro()
    assert MARKER in (project.folder / "data/mine/text/vocabulary.json").read_text()
    assert len(project.runs(dataset="mine")) == 3
    assert MARKER not in output
    assert [path for path in project.shared_files() if MARKER.encode() in path.read_bytes().lower()] == []
    joined = (project.folder / "reports/joined/all_datasets.md").read_text()
    assert all(name in joined for name in ("demo", "mine"))
    assert "at step 0" in output.partition("stage train mine moved 0")[2].partition("> medreport")[0]
    words = (project.folder / "data/mine/runs/moved/0/model/vocabulary.json").read_text()
    assert all(word in words for word in (MARKER, "pneumothorax"))

    studies = pd.read_parquet(project.folder / "data/mine/studies.parquet")
    image = studies.loc[studies["split"] == "train", "images"].iloc[0][0]
    layouts.write_image(project.folder / "data/mine" / image, 12345)
    output = project.repro("train@mine-constant-0")
    assert stages_run(output) == ["ingest", "vocab", "features", "train constant 0"]
    assert ": 1 computed" in output

    project.keep("constant", "token_mixer")
    project.edit({"dataset": "demo"})
    assert stages_run(project.repro()) == ["plan"]  # params.yaml has gained a data set


def test_a_trial_with_dvc_exp_reaches_mlflow_and_leaves_the_projects_runs_alone(project):
    before = {run.info.run_id: run.data.metrics for run in project.runs(current="true")}
    project.run("git", "commit", "-m", "The settings so far", "params.yaml", "--allow-empty")
    changes = ["-S", "+experiments.constant.model.candidates=2", "-S", "+decode.beam=1"]
    project.run("dvc", "exp", "run", "--temp", "--name", "trial", *changes)
    (redecoded,) = project.runs(dvc_experiment="trial", experiment="token_mixer")
    assert redecoded.data.tags["decode"].startswith("beam=1")
    (run,) = project.runs(dvc_experiment="trial", experiment="constant")
    assert run.data.params["model.candidates"] == "2"
    shown = project.run(
        "dvc", "exp", "show", "--only-changed", "--drop", "data/|reports/|src/|presets|Created", "--md"
    )
    assert max(map(len, shown.splitlines())) < 160
    (row,) = (line for line in shown.splitlines() if "[trial]" in line)
    assert f" {round(redecoded.data.metrics['val.strict.cider'], 4)} " in row
    committed = project.run("git", "log", "--all", "--name-only", "--format=").split()
    assert "reports/demo/results.csv" in committed
    assert [name for name in committed if name.startswith("data/")] == []
    assert project.mlflow().list_artifacts(run.info.run_id)
    assert {run.info.run_id: run.data.metrics for run in project.runs(current="true")} == before


def test_a_moved_project_reruns_nothing_and_loses_no_artifact(project):
    old = project.folder
    project.folder = old.rename(old.with_name("moved"))
    assert stages_run(project.repro()) == []
    project.run("medreport", "stage", "track", "demo")
    assert all(project.mlflow().list_artifacts(run.info.run_id) for run in project.runs(dataset="demo"))
    assert not old.exists()
