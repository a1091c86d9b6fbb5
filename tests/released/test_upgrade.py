"""`medreport upgrade` on the projects that earlier releases stored."""

import json
import shutil
import zipfile
from pathlib import Path

import pandas as pd
import pytest
from dvc.repo import Repo
from released import usage
from released.usage import DATA, IMAGES, folder_of, medreport

from medreport import load
from medreport.data.ingest import ingest
from medreport.data.source import Source
from medreport.errors import MedreportError
from medreport.plugins import load_class
from medreport.project.init import template_files
from medreport.project.provenance import find_run

AFTER_TRAINING = {f"{stage}@phantoms" for stage in ("predict", "score", "track", "tables", "page")}


def outdated_stages():
    """The stages that `dvc repro` would run, by DVC's own account."""
    with Repo() as repo:
        return set(repo.status())


def weights():
    return {path: path.read_bytes() for path in DATA.glob("runs/*/*/model/weights.safetensors")}


def edit(path, old, new):
    text = Path(path).read_text(encoding="utf-8")
    assert old in text
    Path(path).write_text(text.replace(old, new), encoding="utf-8")


@pytest.mark.usefixtures("finished_project")
def test_a_finished_project_is_sent_to_the_upgrade_and_retrains_nothing():
    before, presets = weights(), Path("presets.yaml").read_text(encoding="utf-8")
    with pytest.raises(MedreportError, match="Run `medreport upgrade` first"):
        medreport("stage", "plan")

    assert "Kept 9 of 9 finished runs on phantoms." in medreport("upgrade")
    assert outdated_stages() == AFTER_TRAINING
    assert len(before) == 9
    assert weights() == before
    assert find_run(folder_of("baseline")).data_unchanged

    template = template_files()
    flows = {path.as_posix(): path.read_text(encoding="utf-8") for path in Path("pipeline").iterdir()}
    assert flows == {name: text for name, text in template.items() if name.startswith("pipeline/")}
    assert Path("pipeline.old/tether.py").is_file()
    assert Path("dvc.yaml").read_text(encoding="utf-8") == template["dvc.yaml"]
    upgraded = Path("presets.yaml").read_text(encoding="utf-8")
    assert "writer: composer" in presets
    assert "writer:" not in upgraded
    assert upgraded.count("#") == presets.count("#")

    assert "whole_path_ids" not in Path("params.yaml").read_text(encoding="utf-8")
    assert Path("requirements.txt").read_text(encoding="utf-8").startswith("./vendor/medreport-")

    assert medreport("upgrade") == "This project is up to date.\n"
    medreport("stage", "plan")


@pytest.mark.usefixtures("finished_project")
def test_only_the_runs_that_changed_are_trained_again_also_after_a_failed_upgrade():
    params = usage.read_yaml("params.yaml")
    params["experiments"]["baseline"] = {"train": {"lr": 0.5}}
    usage.write_yaml(params, "params.yaml")
    edit("my_methods.py", "width: int = 256", "width: int = 255")
    edit(DATA / "plan/train/ppked.json", '"folds": 0', '"folds":  0')  # It was planned anew, but not trained.

    Path("raw").rename("elsewhere")
    with pytest.raises(MedreportError, match=r"(?s)raw does not exist.*`medreport upgrade` again"):
        medreport("upgrade")
    Path("elsewhere").rename("raw")
    with pytest.raises(MedreportError, match="Run `medreport upgrade` first"):
        medreport("stage", "plan")

    summary = medreport("upgrade")
    assert "Kept 5 of 9" in summary
    assert "baseline, seed 1, will be trained again: its settings have changed: train.lr." in summary
    assert "own_method, seed 0, will be trained again: a file of yours" in summary
    assert outdated_stages() - AFTER_TRAINING == {
        "train@phantoms-baseline-0",
        "repeat@phantoms-baseline-1",
        "train@phantoms-own_method-0",
        "train@phantoms-ppked-0",
    }
    assert not Path("pipeline.old2").exists()


@pytest.mark.usefixtures("project")
@pytest.mark.parametrize(("split", "kept"), [("train", 0), ("test", 3)])
def test_a_changed_image_retrains_unless_it_is_of_the_test_split(split, kept):
    studies = pd.read_parquet(DATA / "studies.parquet")
    image = Path("raw/images", studies.query("split == @split")["id"].iloc[0] + ".png")
    image.write_bytes(image.read_bytes() + b"\0")
    assert f"Kept {kept} of 3" in medreport("upgrade")


@pytest.mark.usefixtures("project")
def test_the_first_release_keeps_its_own_stage_its_own_method_and_its_decoder(release, expected):
    with zipfile.ZipFile(release / "pipeline.zip") as flows:
        flows.extractall()
    own_stage = "\nstages:\n  mine:\n    cmd: echo ${greeting}\n"
    old = (release / "dvc.yaml.in").read_text(encoding="utf-8").replace("\nstages:\n", own_stage)
    Path("dvc.yaml").write_text(old.replace("\nvars:\n", "\nvars:\n  - greeting: hello\n"), encoding="utf-8")
    params = usage.read_yaml("params.yaml")
    for name in ("grounded", "hooked"):
        recipe = json.loads(folder_of(name).with_name("run.json").read_bytes())["recipe"]
        params["experiments"][name] = recipe
    (DATA / "plan/train/hooked.json").write_text('{"labeller": "rules"}')  # The fixture left it out.
    usage.write_yaml(params, "params.yaml")

    summary = medreport("upgrade")
    assert "Kept 4 of 5" in summary
    assert "Grounded's decoder can no longer be trained" in summary
    assert outdated_stages() - AFTER_TRAINING == {"train@phantoms-grounded-0", "mine"}
    with Repo() as repo:
        assert repo.stage.get_target("mine").cmd == "echo hello"
    assert "from medreport.nn.speed import Linear" in Path("my_methods.py").read_text(encoding="utf-8")

    shutil.rmtree(folder_of("grounded").parent)  # DVC does so before it trains.
    medreport("stage", "train", DATA.name, "grounded", 0)
    assert load(folder_of("grounded")).report(IMAGES[0]).findings
    retired, reports = load(DATA / "retired/grounded/0/model"), expected["models"]["grounded"]
    assert reports
    assert {image: retired.generate(image) for image in reports} == reports


@pytest.mark.usefixtures("project")
def test_a_data_set_keeps_the_max_length_that_it_had_by_default():
    edit("params.yaml", "    max_length: 20\n", "")
    assert "its studies or their vocabulary have changed" in medreport("upgrade")
    assert usage.read_yaml("params.yaml")["datasets"]["phantoms"]["max_length"] == 60


@pytest.mark.usefixtures("project")
def test_a_table_without_ids_keeps_the_ids_and_the_split_that_its_absolute_paths_gave():
    table = pd.read_csv("raw/reports.csv")
    paths = [str(Path("raw", image).resolve()) for image in table["image"]]
    table.assign(image=paths)[["image", "report"]].to_csv("raw/reports.csv", index=False)
    source = Source("raw", shares=usage.read_yaml("params.yaml")["datasets"]["phantoms"]["shares"])
    ingest(source, DATA / "studies.parquet", whole_path_ids=True)  # The release named them so.
    before = pd.read_parquet(DATA / "studies.parquet")[["id", "patient", "split"]]
    assert list(before["patient"]) == [path.removesuffix(".png") for path in paths]

    medreport("upgrade")
    assert usage.read_yaml("params.yaml")["datasets"]["phantoms"]["whole_path_ids"] is True
    after = pd.read_parquet(DATA / "studies.parquet")
    assert after["images"][0][0].startswith("./.images/")  # It has been ingested again.
    pd.testing.assert_frame_equal(after[list(before)], before)


@pytest.mark.parametrize(
    ("statement", "advice"),
    [
        (
            "from medreport.metrics.resampling import Resampler",
            "Resampler is now in medreport.stats.bootstrap",
        ),
        ("from medreport.methods.base import Course", "Course has been renamed or removed"),
    ],
)
def test_any_other_old_import_is_an_error_that_says_what_became_of_the_name(statement, advice, tmp_path):
    (tmp_path / "method.py").write_text(statement)
    with pytest.raises(MedreportError, match=advice):
        load_class(f"{tmp_path}/method.py:Mine")


def test_a_project_of_a_later_release_is_refused_by_name(tmp_path, monkeypatch):
    medreport("init", tmp_path)
    monkeypatch.chdir(tmp_path)
    edit("dvc.yaml", "project_format: 2", "project_format: 3")
    with pytest.raises(MedreportError, match="a project of format 3"):
        medreport("upgrade")
