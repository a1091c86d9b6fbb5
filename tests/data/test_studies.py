import json

import pandas as pd
import pyarrow.parquet as pq
import pytest

from medreport.data.studies import read_studies, write_studies
from medreport.errors import MedreportError


def write(project, outside):
    project.mkdir()
    (project / "dvc.yaml").touch()
    images = [[str(project / "raw" / "a.png"), str(project / "data" / ".b.png")], [str(outside)]]
    frame = pd.DataFrame({"id": ["01", "2"], "patient": "p", "split": "train", "images": images})
    frame = frame.assign(image_digests=[["a", "b"], ["c"]], reports=[["x"], ["y", "z"]], normal=[True, None])
    frame.attrs["sections"] = "findings"
    write_studies(frame, project / "data" / "studies.parquet")
    return project / "data" / "studies.parquet"


def test_a_moved_project_has_the_same_table_and_finds_its_images(tmp_path):
    outside = tmp_path / "c.png"
    assert write(tmp_path / "a", outside).read_bytes() == write(tmp_path / "b", outside).read_bytes()
    moved = (tmp_path / "a").rename(tmp_path / "moved")
    studies = read_studies(moved / "data" / "studies.parquet")
    assert studies.images.tolist() == [[str(moved / "raw/a.png"), str(moved / "data/.b.png")], [str(outside)]]
    assert studies.views.tolist() == [["", ""], [""]]
    assert studies.labels.tolist() == [None, None]
    assert studies.normal.tolist() == [True, pd.NA]
    assert studies.attrs == {"sections": "findings"}


def test_a_newer_or_foreign_file_is_refused(tmp_path):
    path = write(tmp_path / "a", tmp_path / "c.png")
    for metadata, message in [
        ({"medreport": json.dumps({"format": 99})}, "format 99"),
        ({}, "not a medreport"),
    ]:
        pq.write_table(pq.read_table(path).replace_schema_metadata(metadata), path)
        with pytest.raises(MedreportError, match=message):
            read_studies(path)
    path.write_text("id\n")
    with pytest.raises(MedreportError, match="not a whole Parquet file"):
        read_studies(path)
