"""A table without ids is split in the same way wherever its images lie."""

import layouts
import pandas as pd
import pyarrow.parquet as pq
import pytest

from medreport.data.ingest import ingest
from medreport.data.source import Source
from medreport.data.studies import read_studies

NAMES = [f"2023/{number}/frontal.png" for number in range(30)]


@pytest.fixture
def ingested(tmp_path):
    """Writes images under a folder, and ingests a table that gives each one's name after `prefix`."""

    def run(folder, names=NAMES, prefix=None, columns=(), **settings):
        for seed, name in enumerate(names):
            layouts.write_image(tmp_path / folder / name, seed)
        paths = [f"{prefix or tmp_path / folder}/{name}" for name in names]
        pd.DataFrame({"image": paths, "report": "Clear.", **dict(columns)}).to_csv(
            tmp_path / "t.csv", index=False
        )
        source = Source(str(tmp_path / "t.csv"), images=str(tmp_path / folder), **settings)
        ingest(source, tmp_path / "studies.parquet")
        return read_studies(tmp_path / "studies.parquet").drop(columns="images")

    return run


@pytest.mark.parametrize("prefix", [None, r"D:\export", r"\\server\share"])
def test_moved_images_keep_their_ids_and_their_split(ingested, prefix):
    here = ingested("here")
    assert (here["id"][0], set(here["split"])) == ("0/frontal", {"train", "val", "test"})
    pd.testing.assert_frame_equal(ingested("else/where", prefix=prefix), here)


def test_images_that_arrive_in_another_folder_move_no_study(ingested):
    before = ingested("here")
    after = ingested("here", [*NAMES, "2024/0/frontal.png"])
    assert after["id"][0] == "2023/0/frontal"
    assert list(after["split"][:30]) == list(before["split"])


def test_relative_names_and_named_patients_stay_as_they_are(ingested):
    relative = ingested("here", prefix=".")
    assert relative["id"][0] == relative["patient"][0] == "./2023/0/frontal"
    patients = [f"p{number // 2}" for number in range(30)]
    assert list(ingested("here", columns={"patient": patients})["patient"]) == patients


def test_priors_and_an_earlier_studies_table_may_name_whole_paths(ingested, tmp_path):
    whole = [f"{tmp_path}/here/{name.removesuffix('.png')}" for name in NAMES]
    assert ingested("here", columns={"prior_study_id": ["", whole[0], *[""] * 28]})["prior"][1] == "0/frontal"

    ingest(Source(str(tmp_path / "t.csv")), tmp_path / "earlier.parquet", whole_path_ids=True)
    earlier = read_studies(tmp_path / "earlier.parquet")
    assert list(earlier["id"]) == whole
    kept = ingested("here", split_file=str(tmp_path / "earlier.parquet"))
    assert list(kept["split"]) == list(earlier["split"])


def test_a_shortened_id_never_becomes_another_studys(tmp_path):
    for seed, name in enumerate(["a.png", "more/a.png", "more/b.png"]):
        layouts.write_image(tmp_path / name, seed)
    images = ["a.png", tmp_path / "more/a.png", tmp_path / "more/b.png"]
    pd.DataFrame({"image": images, "report": "Clear."}).to_csv(tmp_path / "t.csv", index=False)
    assert sum(ingest(Source(str(tmp_path / "t.csv")), tmp_path / "studies.parquet").kept.values()) == 3


def test_an_unchanged_table_keeps_the_bytes_that_another_arrow_wrote(ingested, tmp_path):
    ingested("here")
    file = tmp_path / "studies.parquet"
    pq.write_table(pq.read_table(file), file, compression="gzip")
    stored = file.read_bytes()
    ingested("here")
    assert file.read_bytes() == stored
    assert len(ingested("here", NAMES[:-1])) == 29
