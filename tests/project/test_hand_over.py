"""A project of restricted data goes to a colleague, as docs/sharing.md says."""

import shutil
from pathlib import Path

import pandas as pd
import pytest
from projects import QUICK, Project, stages_run
from trained import untrained

import medreport
from medreport.data.demo import write_demo
from medreport.data.studies import read_studies
from medreport.project.pulled_runs import log_pulled_runs

pytestmark = pytest.mark.integration
MARKER = "zqxmarker"


def write_table(rows, table, images):
    """The table has no ids or patients, and names the images by their absolute paths."""
    rows.assign(image=[str(images / name) for name in rows["image"]]).to_csv(table, index=False)
    return str(table)


def take_over(project, folder, monkeypatch):
    clone = project.clone(folder)
    clone.run("dvc", "pull")
    monkeypatch.chdir(folder)
    return clone


def logged(project):
    """Values are rounded, since some have gone through a CSV file."""
    client = project.mlflow()
    return {
        run.data.tags["fingerprint"]: (
            run.data.params,
            {name: round(value, 6) for name, value in run.data.metrics.items()},
            [round(point.value, 6) for point in client.get_metric_history(run.info.run_id, "loss")],
        )
        for run in project.runs(current="true")
    }


def test_a_colleague_gets_the_runs_and_retrains_nothing_with_the_images_elsewhere(tmp_path, monkeypatch):
    write_demo(tmp_path / "raw", 60)
    rows = pd.read_csv(tmp_path / "raw/reports.csv")[["image", "report"]]
    rows["report"] += f" It is {MARKER}."
    rows["image"] = [f"{MARKER}{Path(name).name}" for name in rows["image"]]
    for image in list((tmp_path / "raw/images").iterdir()):
        image.rename(image.with_name(f"{MARKER}{image.name}"))
    table = write_table(rows, tmp_path / "raw/reports.csv", tmp_path / "raw/images")

    mine = Project(tmp_path / "mine")
    mine.add_empty_store()
    untrained(mine.folder / "start")
    mine.edit({"experiments": {"baseline": {}, "tuned": {"init_from": "start"}}, "train.epochs": 1})
    mine.edit({"dataset": "clinic", "datasets.clinic.path": table, "scoring": QUICK, "claims": []})
    mine.repro_in_process()
    mine.run("dvc", "remote", "add", "--default", "store", tmp_path / "remote")
    mine.run("dvc", "push")
    mine.commit()
    runs = logged(mine)
    assert len(runs) == 2

    # The remote gets the reports and the ids, as the docs warn, and no image.
    pushed = [file.read_bytes() for file in (tmp_path / "remote").rglob("*") if file.is_file()]
    assert any(MARKER.encode() in content for content in pushed)
    assert not any(content.startswith(b"\x89PNG") for content in pushed)

    scans = shutil.move(tmp_path / "raw/images", tmp_path / "scans")
    shutil.rmtree(tmp_path / "raw")
    reader = take_over(mine, tmp_path / "reader", monkeypatch)
    assert "dvc pull" in Path("README.md").read_text(encoding="utf-8")
    assert Path(Path("requirements.txt").read_text(encoding="utf-8").split()[0]).is_file()
    reader.add_empty_store()  # An earlier start that was interrupted leaves one.
    log_pulled_runs()  # `medreport ui` does this first, and needs no raw data for it.
    assert logged(reader) == runs
    assert "missed" in set(medreport.cases("baseline")["error"])

    theirs = take_over(mine, tmp_path / "theirs", monkeypatch)
    theirs.add_empty_store()
    (tmp_path / "tables").mkdir()
    theirs.edit({"datasets.clinic.path": write_table(rows, tmp_path / "tables/reports.csv", scans)})
    assert sorted(stages_run(theirs.repro_in_process())) == [
        "fetch",
        "ingest",
        "link",
        "page",
        "plan",
        "track",
    ]
    assert logged(theirs) == runs
    assert theirs.stale_stages() == set()

    # The table may also stay as it is, if `images` says where they have gone.
    moved = shutil.move(scans, tmp_path / "moved")
    theirs.edit({"datasets.clinic.images": str(moved)})
    assert stages_run(theirs.repro_in_process()) == ["plan", "ingest"]
    studies = read_studies(Path("data/clinic/studies.parquet"))
    assert [images[0] for images in studies["images"]] == [str(moved / name) for name in rows["image"]]

    for project in (mine, reader, theirs):
        assert [file for file in project.shared_files() if MARKER.encode() in file.read_bytes()] == []
