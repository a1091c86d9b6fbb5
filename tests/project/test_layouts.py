import layouts
import pandas as pd
import pytest
from projects import QUICK, Project

MARKER = "zqxmarker"


@pytest.mark.parametrize("layout", layouts.LAYOUTS)
def test_every_layout_goes_through_dvc_repro(layout, tmp_path):
    dataset = {"iu": "iu_xray", "mimic": "mimic_cxr", "bladder": "bladder", "own": "mine"}[
        layout.split("_")[0]
    ]
    (tmp_path / "raw").mkdir()
    source = layouts.LAYOUTS[layout](tmp_path / "raw", MARKER) | {"min_count": 1}
    project = Project(tmp_path / "project")
    project.keep("nearest_neighbour")
    project.edit(
        {"dataset": dataset, "scoring": QUICK} | {f"datasets.{dataset}.{k}": v for k, v in source.items()}
    )
    # The tables and the page read the studies table alone, so one layout of each data set goes that far.
    whole = layout in ("iu_kaggle", "mimic_dicom", "bladder", "own_excel")
    output = project.repro() if whole else project.repro("track")

    studies = pd.read_parquet(project.folder / f"data/{dataset}/studies.parquet")
    results = pd.read_csv(project.folder / f"reports/{dataset}/results.csv")
    scores = results.query("split == 'test' and subset == 'all'").set_index("metric")["value"]
    assert scores["studies"] == (studies["split"] == "test").sum() > 0
    assert scores["bleu1"] > 0.1
    assert "clinical_f1_micro" in scores

    # IU X-Ray is open, so its sample reports reach MLflow. That shows that this search can find them.
    leaks = [path for path in project.shared_files() if MARKER.encode() in path.read_bytes().lower()]
    assert [path.name for path in leaks] == (["sample_reports.txt"] if dataset == "iu_xray" else [])
    assert MARKER not in output
