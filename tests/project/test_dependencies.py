"""Nothing in a project outlives the images, the settings or the reports that it was made from."""

import shutil
from pathlib import Path

import layouts
import pandas as pd
import pytest
from projects import stages_run

import medreport
from medreport.data.demo import write_demo
from medreport.data.studies import read_studies
from medreport.data.vocabulary import END, Vocabulary
from medreport.errors import MedreportError
from medreport.project.in_process import run_pipeline
from medreport.project.layout import Layout
from medreport.project.run_logging import NO_LIVE_CURVES_VARIABLE
from medreport.project.stages import fetch, ingest, plan
from medreport.training.model_folder import load_model


@pytest.fixture
def project(project, monkeypatch):
    monkeypatch.setenv(NO_LIVE_CURVES_VARIABLE, "1")
    project.edit({"experiments": {"constant": {}}, "claims": []})
    return project


@pytest.mark.integration
@pytest.mark.parametrize("loose", [False, True], ids=["in a folder", "beside the table"])
def test_an_image_in_the_projects_own_folder_is_watched(project, tmp_path, loose):
    def digests():
        return set(read_studies(Path("data/mine/studies.parquet"))["image_digests"].explode())

    write_demo(tmp_path / "raw", 12)
    images = shutil.copytree(tmp_path / "raw/images", Path("." if loose else "images"), dirs_exist_ok=True)
    table = pd.read_csv(shutil.copy(tmp_path / "raw/reports.csv", "."))
    project.edit({"dataset": "mine", "datasets.mine": {"path": "reports.csv"}})
    project.repro_in_process("ingest")
    assert stages_run(project.repro_in_process("ingest")) == []

    before = digests()
    layouts.write_image(images / "synthetic00003.png", 12345)
    assert stages_run(project.repro_in_process("ingest")) == ["ingest"]
    assert len(digests() - before) == 1

    (images / "synthetic00000.png").unlink()
    table[1:].to_csv("reports.csv", index=False)
    project.repro_in_process("ingest")
    assert len(digests()) == 11


@pytest.mark.integration
def test_watching_the_tables_sees_an_edited_table_and_hashes_no_image(project, tmp_path):
    write_demo(raw := tmp_path / "raw", 12)
    project.edit({"dataset": "mine", "datasets.mine": {"path": str(raw), "watch": "tables"}})
    project.repro_in_process("ingest")

    layouts.write_image(raw / "images/unlisted.png", 12345)
    assert stages_run(project.repro_in_process("ingest")) == []
    pd.read_csv(raw / "reports.csv")[1:].to_csv(raw / "reports.csv", index=False)
    assert stages_run(project.repro_in_process("ingest")) == ["ingest"]
    assert len(read_studies(Path("data/mine/studies.parquet"))) == 11


@pytest.mark.xdist_group("scored")
def test_a_restored_run_generates_the_reports_that_were_scored(scored):
    model = Path("data/demo/runs/baseline/0/model")
    (model / "decode.json").unlink()  # DVC keeps neither this file nor the plans.
    shutil.rmtree("data/demo/plan")

    search = load_model(model)[1].train.search
    assert (search.beam, search.length_penalty) == (1, 2.0)
    predictions = pd.read_parquet("data/demo/predictions/baseline/0/val.parquet")
    loaded = medreport.load(model)
    written = [loaded.generate(f"data/demo/fetched/images/{name}.png") for name in predictions["id"]]
    assert written == list(predictions["prediction"])


def test_the_default_length_fits_the_training_reports_and_no_outlier(project, tmp_path):
    write_demo(tmp_path / "raw", 200)
    table = pd.read_csv(tmp_path / "raw/reports.csv").assign(split=["train"] * 180 + ["val", "test"] * 10)
    table["patient"] = table["id"]
    lengths = [500, *[100 + row % 40 for row in range(179)], *[700] * 20]
    table.assign(report=["clear " * length for length in lengths]).to_csv(tmp_path / "raw/reports.csv")
    project.edit({"dataset": "mine", "datasets.mine": {"path": str(tmp_path / "raw"), "labeller": "none"}})
    run_pipeline(until="vocab")
    assert Vocabulary.load(Path("data/mine/text/vocabulary.json")).max_length == 139 + 2  # a stop, the end
    tokens = pd.read_parquet("data/mine/text/tokens.parquet")["tokens"][:180]
    assert sum(reports[0][-1] != END for reports in tokens) == 1


def test_a_system_without_links_is_refused_since_dvc_would_miss_changes(project, tmp_path, monkeypatch):
    def refuse(*arguments, **options):
        raise OSError(1, "Operation not permitted")

    write_demo(tmp_path / "raw", 4)
    project.edit({"datasets.demo.path": str(tmp_path / "raw")})
    monkeypatch.setattr(Path, "symlink_to", refuse)
    with pytest.raises(MedreportError, match="Developer Mode"):
        plan.run()


def test_a_model_that_has_seen_the_test_images_is_no_start(project, tmp_path):
    write_demo(tmp_path / "raw", 40)
    data = {"path": str(tmp_path / "raw")}
    project.edit({"datasets": {"first": data, "second": data | {"shares": [0.3, 0.2, 0.5]}}})
    project.edit({"dataset": "first", "experiments": {"baseline": {}}, "train.epochs": 1})
    run_pipeline(until="train")
    start = {"init_from": "data/first/runs/baseline/0/model"}
    project.edit({"dataset": "second", "experiments": {"tuned": start}})
    with pytest.raises(MedreportError, match=r"trained on the images or patients of \d+ studies"):
        run_pipeline(until="train")
    with pytest.raises(MedreportError, match=r"trained on the images or patients of \d+ studies"):
        medreport.train("baseline", "data/second/studies.parquet", "tuned", size="tiny", settings=start)


def test_iu_xray_without_a_path_is_ingested_from_the_download(project, monkeypatch):
    def download(folder):
        folder.mkdir(parents=True)
        layouts.iu_openi_packed(folder)

    monkeypatch.setattr("medreport.data.download.download_iu_xray", download)
    project.edit({"dataset": "iu_xray"})
    plan.run()
    for stage in (fetch, ingest):
        stage.run(Layout("iu_xray"))
    studies = read_studies(Layout("iu_xray").studies)
    assert len(studies) == layouts.COUNT
    assert all(Path(image).is_file() for images in studies["images"] for image in images)
