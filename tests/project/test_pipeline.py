"""The pipeline under DVC, on four dozen synthetic studies. Each test has a copy of one finished project.

Stages are processes of their own only in the first run and in the one that is killed.
"""

import json
import os
import re
import signal
import subprocess
import time
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import urlparse
from urllib.request import url2pathname

import layouts
import pandas as pd
import pytest
from dvc.exceptions import ReproductionError
from projects import ENVIRONMENT, QUICK, Project, stages_run
from trained import medreport

from medreport.errors import MedreportError
from medreport.project import train_command
from medreport.tracking.runs import Tracker
from medreport.tracking.ui import runs_page

pytestmark = [pytest.mark.integration, pytest.mark.xdist_group("pipeline")]
AFTER_TRAINING = ["predict", "score", "track", "tables", "page"]
MARKER = "zqxmarker"


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("pipeline") / "my project")
    project.keep("constant", "token_mixer")
    project.add_empty_store()
    demo = {"studies": 48, "max_length": 24}
    project.edit({"datasets": {"demo": demo}, "scoring": QUICK, "page.cases": 1, "claims": []})
    project.edit({"sizes.tiny.train.epochs": 12, "sizes.tiny.train.select": "bleu4"})
    for setting in (("user.name", "Test"), ("user.email", "test@example.com")):
        project.run("git", "config", *setting)
    project.run("git", "add", ".")
    project.run("git", "commit", "-m", "Start")
    project.first_output = project.run("dvc", "repro")
    return project


@pytest.fixture
def project(finished, tmp_path, monkeypatch, caplog):
    project = finished.copy(tmp_path / "my copy")
    monkeypatch.chdir(project.folder)
    caplog.set_level("INFO", "medreport")
    return project


def sample_reports(run):
    """It goes by the store, since MLflow's client remembers a run's folder from other copies."""
    return Path(url2pathname(urlparse(run.info.artifact_uri).path), "sample_reports.txt")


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
    assert project.stale_stages() == set()


def test_mlflow_holds_the_run_whole(finished):
    (run,) = finished.runs(dataset="demo", experiment="token_mixer", seed=0, current="true")
    history = pd.read_csv(finished.folder / "data/demo/runs/token_mixer/0/history.csv")
    curve = finished.mlflow().get_metric_history(run.info.run_id, "val_bleu4")
    assert [point.value for point in curve] == pytest.approx(list(history["val_bleu4"]))
    assert run.data.metrics["val.strict.bleu4"] == pytest.approx(history["val_bleu4"].max(), abs=1e-5)
    assert (run.info.status, run.data.params["model.decoder"]) == ("FINISHED", "tailored")
    assert run.data.tags["mlflow.source.git.commit"] == finished.run("git", "rev-parse", "HEAD").strip()
    assert run.data.tags["data_fingerprint"]
    assert "prediction:" in sample_reports(run).read_text()


def test_each_part_of_the_loss_is_a_curve_of_its_own(finished):
    (run,) = finished.runs(experiment="token_mixer", current="true")
    history = pd.read_csv(finished.folder / "data/demo/runs/token_mixer/0/history.csv", index_col="epoch")
    parts = history.filter(regex="^loss_")
    assert {"loss_v", "loss_t"} <= set(parts)
    for name, losses in parts.items():
        curve = finished.mlflow().get_metric_history(run.info.run_id, name)
        assert {point.step: point.value for point in curve} == pytest.approx(losses.dropna().to_dict())


def test_headline_scores_come_first_and_sample_reports_are_one_table(project):
    medreport("stage", "track", "demo")  # Logging again must not add rows.
    (run,) = project.runs(experiment="token_mixer", current="true")
    scores = ("bleu4", "cider", "clinical_f1_macro", "distinct")
    headline = {
        f"_{split}.{score}": f"{split}.strict.{score}" for split in ("test", "val") for score in scores
    }
    assert sorted(run.data.metrics)[:9] == [*headline, "best_epoch"]
    assert all(run.data.metrics[short] == run.data.metrics[name] for short, name in headline.items())
    assert run.data.tags["headline_protocol"] == "strict"

    tracker = Tracker(project.folder)
    assert runs_page(tracker).endswith("&viewStateShareKey=headline")
    view = tracker.client.get_experiment(tracker.experiment_id).tags["mlflow.sharedViewState.headline"]
    assert json.loads(json.loads(view)["state"])["selectedColumns"] == [f"metrics.`{n}`" for n in headline]

    assert json.loads(run.data.tags["mlflow.loggedArtifacts"]) == [
        {"path": "sample_reports.json", "type": "table"}
    ]
    table = pd.read_json(sample_reports(run).with_suffix(".json"), orient="split")
    predictions = pd.read_parquet("data/demo/predictions/token_mixer/0/val.parquet")
    assert list(table["prediction"]) == list(predictions["prediction"])
    assert list(table["reference"]) == [references[0] for references in predictions["reference"]]
    assert max(map(len, sample_reports(run).read_text().splitlines())) <= 72


@pytest.mark.parametrize(
    ("edit", "stage", "message"),
    [
        ({"train": {"epoks": 3}}, "plan", "Did you mean 'epochs'"),
        ({"scoring.by": ["drwan"], "train": {"epochs": 1}}, "check", "Did you mean 'drawn'"),
    ],
)
def test_a_mistake_stops_the_pipeline_before_any_training(project, edit, stage, message):
    weights = Path("data/demo/runs/token_mixer/0/model/weights.safetensors")
    before = weights.read_bytes()
    project.edit(edit)
    with pytest.raises(ReproductionError, match=f"{stage}@demo") as error:
        project.repro_in_process()
    assert isinstance(error.value.__cause__, MedreportError)
    assert message in str(error.value.__cause__)
    assert weights.read_bytes() == before


def test_an_edit_reruns_one_experiment_and_a_restored_run_appears_once(project):
    project.edit({"experiments.token_mixer.train": {"epochs": 1}})
    output = project.repro_in_process()
    assert stages_run(output) == ["plan", "train token_mixer 0", *AFTER_TRAINING]
    assert "Predicted with 1 of 2 runs" in output
    assert len(project.runs(dataset="demo", experiment="token_mixer")) == 2

    for run in project.runs(dataset="demo", experiment="token_mixer", current="false"):
        project.mlflow().delete_run(run.info.run_id)
    project.edit({"experiments.token_mixer.train": {}})
    assert stages_run(project.repro_in_process()) == ["plan", *AFTER_TRAINING]
    (restored,) = project.runs(dataset="demo", experiment="token_mixer", current="true")
    assert (restored.data.metrics["epoch"], len(project.runs(dataset="demo"))) == (12, 3)


def test_a_grid_is_trained_and_scored_alone_and_a_further_value_trains_alone(project, monkeypatch, caplog):
    grid = {"method": "token_mixer", "train": {"epochs": 1, "lr": [0.001, 0.002]}}
    project.edit({"experiments.sweep": grid, "experiments.token_mixer.train": {"epochs": 2}})
    results = (project.folder / "reports/demo/results.csv").read_bytes()
    stages = []

    def run_dvc(command, **options):
        stages.extend(stages_run(project.repro_in_process(*command[command.index("repro") + 1 :])))
        return SimpleNamespace(returncode=0)

    monkeypatch.setattr(train_command, "subprocess", SimpleNamespace(run=run_dvc))
    assert "Grid sweep: the winner is train.lr" in medreport("train", "sweep")
    assert stages == ["plan", "features", "train sweep 0"]
    assert set(pd.read_csv(project.folder / "reports/demo/alone/results.csv")["split"]) == {"val"}
    assert (project.folder / "reports/demo/results.csv").read_bytes() == results

    project.edit({"experiments.sweep.train.lr": [0.001, 0.002, 0.003], "experiments.token_mixer.train": {}})
    project.edit({"decode.beam": 1})
    caplog.clear()
    output = project.repro_in_process()
    assert stages_run(output) == ["plan", "features", "train sweep 0", *AFTER_TRAINING]
    assert (caplog.text.count("Resuming after epoch 1"), caplog.text.count("Training epoch 1 of 1")) == (2, 1)
    assert len(project.runs(current="true")) == 5
    assert '"beam": 1' in (project.folder / "data/demo/runs/token_mixer/0/model/decode.json").read_text()
    assert project.stale_stages() == set()


def test_a_killed_run_resumes_to_the_same_weights_as_one_mlflow_run(project, caplog):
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

    project.repro_in_process(command[-1], force=True, single_item=True)
    assert "Resuming after epoch" in caplog.text
    assert weights.read_bytes() == before
    assert len(project.runs()) == others + 1
    assert [point.step for point in project.mlflow().get_metric_history(live.info.run_id, "loss")] == [
        *range(1, 13)
    ]


def test_a_continued_run_follows_its_start_from_step_0_in_two_processes(project, capfd):
    settings = {"epochs": 1, "rewards": {"cider": 1}, "select": "reward"}
    project.edit({"continued": [{"name": "more", "start_from": "token_mixer", "train": settings}]})
    project.edit({"hardware.processes": 2})
    output = project.repro_in_process("continue")
    assert stages_run(output) == ["plan", "features", "train more 0"]
    assert capfd.readouterr().out.count("at step 0") == 1
    (run,) = project.runs(experiment="more", started_from="token_mixer")
    assert [point.step for point in project.mlflow().get_metric_history(run.info.run_id, "val_reward")] == [
        0,
        1,
    ]


def test_restricted_data_stays_private_and_switching_back_reruns_nothing(project, tmp_path, caplog):
    source = layouts.LAYOUTS["own_csv"](tmp_path, MARKER)
    project.edit({"datasets.mine": source, "dataset": "mine"})
    project.edit({"scoring.metrics": ["bleu"]})
    start = {"init_from": "data/demo/runs/token_mixer/0/model"}
    project.edit({"experiments.moved": start, "train": {"epochs": 1}})
    output = project.repro_in_process()
    assert MARKER in (project.folder / "data/mine/text/vocabulary.json").read_text()
    assert len(project.runs(dataset="mine")) == 3
    assert MARKER not in output + caplog.text
    shared = project.shared_files()
    assert {"mlflow.db", "results.csv"} < {path.name for path in shared}
    assert [path for path in shared if MARKER.encode() in path.read_bytes().lower()] == []
    joined = (project.folder / "reports/joined/all_datasets.md").read_text()
    assert all(name in joined for name in ("demo", "mine"))
    assert "at step 0" in output.partition("stage train mine moved 0")[2].partition("> medreport")[0]
    words = (project.folder / "data/mine/runs/moved/0/model/vocabulary.json").read_text()
    assert all(word in words for word in (MARKER, "pneumothorax"))

    studies = pd.read_parquet(project.folder / "data/mine/studies.parquet")
    image = studies.loc[studies["split"] == "train", "images"].iloc[0][0]
    layouts.write_image(project.folder / "data/mine" / image, 12345)
    output = project.repro_in_process("train@mine-constant-0")
    assert stages_run(output) == ["ingest", "vocab", "features", "train constant 0"]
    assert ": 1 computed" in output

    project.keep("constant", "token_mixer")
    project.edit({"dataset": "demo", "train": {}, "scoring": QUICK})
    assert stages_run(project.repro_in_process()) == ["plan"]  # params.yaml has gained a data set


def test_a_trial_with_dvc_exp_reaches_mlflow_and_leaves_the_projects_runs_alone(project):
    before = {run.info.run_id: run.data.metrics for run in project.runs(current="true")}
    assert len(before) == 2
    changes = ["+experiments.constant.model.candidates=2", "+decode.beam=1"]
    with project.dvc() as (repo, _):
        repo.experiments.run(params=changes, tmp_dir=True, name="trial")  # dvc exp run --temp -S ...
    (redecoded,) = project.runs(dvc_experiment="trial", experiment="token_mixer")
    assert redecoded.data.tags["decode"].startswith("strategy=beam, beam=1")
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
    assert sample_reports(run).is_relative_to(project.folder)
    assert sample_reports(run).is_file()
    assert {run.info.run_id: run.data.metrics for run in project.runs(current="true")} == before


def test_a_moved_project_reruns_nothing_and_loses_no_artifact(project, monkeypatch):
    Tracker(project.folder)  # From now on, the store's paths are those of this copy.
    old = project.folder
    project.folder = old.rename(old.with_name("moved"))
    monkeypatch.chdir(project.folder)
    assert stages_run(project.repro_in_process()) == []
    Tracker(project.folder)
    files = [sample_reports(run) for run in project.runs(dataset="demo")]
    assert [file.is_file() and file.is_relative_to(project.folder) for file in files] == [True, True]
    assert not old.exists()
