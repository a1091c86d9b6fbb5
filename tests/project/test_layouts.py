"""No layout of raw data lets a patient's text or id reach a log, git or MLflow."""

import logging
import shutil

import layouts
import pandas as pd
import pytest
from projects import QUICK, Project

from medreport.project.in_process import run_pipeline
from medreport.tracking.runs import Tracker

pytestmark = pytest.mark.integration
MARKER = "zqxmarker"
# The stages after ingest read the studies table alone, so one layout of each data set goes through them.
WHOLE_PIPELINE = ["iu_kaggle", "mimic_dicom", "bladder", "own_excel"]


@pytest.fixture(scope="module")
def empty_store(tmp_path_factory):
    """Making one takes as long as a layout's whole pipeline."""
    Tracker(folder := tmp_path_factory.mktemp("mlflow"))
    return folder / "mlflow.db"


@pytest.fixture
def run_layout(empty_store, tmp_path, monkeypatch, capfd, caplog, recwarn):
    """Returns the project, and all that its run printed, logged or warned of."""

    def run(layout, until, **settings):
        (tmp_path / "raw").mkdir()
        source = layouts.LAYOUTS[layout](tmp_path / "raw", MARKER) | {"min_count": 1} | settings
        project, dataset = Project(tmp_path / "project"), dataset_of(layout)
        shutil.copy(empty_store, project.folder)
        project.keep("nearest_neighbour")
        project.edit(
            {"dataset": dataset, "scoring": QUICK} | {f"datasets.{dataset}.{k}": v for k, v in source.items()}
        )
        monkeypatch.chdir(project.folder)
        with caplog.at_level(logging.INFO, "medreport"):
            run_pipeline(until=until)
        output = "\n".join([*capfd.readouterr(), caplog.text, *(str(each.message) for each in recwarn)])
        assert "params.yaml is valid" in output
        return project, output

    return run


def dataset_of(layout):
    return {"iu": "iu_xray", "mimic": "mimic_cxr", "bladder": "bladder"}.get(layout.split("_")[0], "mine")


def leaks_in(project):
    return [path.name for path in project.shared_files() if MARKER.encode() in path.read_bytes().lower()]


@pytest.mark.parametrize("layout", WHOLE_PIPELINE)
def test_each_data_set_goes_through_the_pipeline_and_leaks_nothing(layout, run_layout):
    project, output = run_layout(layout, "page")
    assert "MLflow holds" in output
    # DVC follows this layout's links and finds every output. Its dvc.lock is among the shared files.
    output += project.run("dvc", "commit", "--force", "--with-deps", "page")
    assert project.folder / "dvc.lock" in project.shared_files()

    studies = pd.read_parquet(project.folder / f"data/{dataset_of(layout)}/studies.parquet")
    results = pd.read_csv(project.folder / f"reports/{dataset_of(layout)}/results.csv")
    scores = results.query("split == 'test' and subset == 'all'").set_index("metric")["value"]
    assert scores["studies"] == (studies["split"] == "test").sum() > 0
    assert scores["bleu1"] > 0.1
    assert "clinical_f1_micro" in scores
    assert leaks_in(project) == []
    assert MARKER not in output


@pytest.mark.parametrize("layout", [name for name in layouts.LAYOUTS if name not in WHOLE_PIPELINE])
def test_every_other_layout_is_ingested_and_leaks_nothing(layout, run_layout):
    project, output = run_layout(layout, "ingest")
    studies = pd.read_parquet(project.folder / f"data/{dataset_of(layout)}/studies.parquet")
    assert len(studies) == layouts.COUNT
    assert leaks_in(project) == []
    assert MARKER not in output


def test_the_search_for_leaks_finds_the_sample_reports_of_data_that_is_marked_as_open(run_layout):
    project, output = run_layout("iu_openi", "track", restricted=False)
    assert sorted(leaks_in(project)) == ["sample_reports.json", "sample_reports.txt"]
    assert MARKER not in output
