import codecs
import csv
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from layouts import write_dicom
from PIL import Image
from trained import medreport, trained, untrained  # noqa: F401

from medreport.data.loader import make_samples
from medreport.data.sentences import sentence_case
from medreport.data.studies import write_studies
from medreport.errors import MedreportError
from medreport.inference import batch_generation
from medreport.inference.study_finder import find_studies
from medreport.loading import load
from medreport.notices import NOTICE
from medreport.training.model_folder import load_model
from medreport.training.predict import predict


@pytest.fixture
def model(trained):  # noqa: F811
    return trained()


@pytest.fixture
def pictures(phantoms):
    return [Path(images[0]) for images in phantoms[0]["images"]]


@pytest.fixture
def unlike(model, pictures):
    """Two images that get different reports, by report."""
    generator, found = load(model), {}
    for picture in pictures:
        found.setdefault(generator.generate(picture), picture)
        if len(found) == 2:
            return found
    raise AssertionError("the model writes one report for every image")


def as_dicom(picture, path, **tags):
    path.parent.mkdir(parents=True, exist_ok=True)
    write_dicom(path, np.asarray(Image.open(picture), np.uint16) * 16, **tags)
    return path


def test_sentences_get_capitals_and_nothing_else_changes():
    assert (
        sentence_case("a 1.5 cm nodule. 2 clips. édge of the COPD")
        == "A 1.5 cm nodule. 2 clips. Édge of the COPD"
    )
    assert sentence_case("") == ""


@pytest.mark.parametrize(("views", "fine_tune"), [("first", False), ("each", True), ("fused", False)])
def test_reports_and_views_are_those_of_the_predict_stage(
    views, fine_tune, model, phantoms, tmp_path, monkeypatch
):
    monkeypatch.setattr(batch_generation, "BATCH_SIZE", 5)
    folder = Path(shutil.copytree(model, tmp_path / "model"))
    settings = json.loads((folder / "settings.json").read_text())
    settings["train"]["views"], settings["trunk"]["fine_tune"] = views, fine_tune
    (folder / "settings.json").write_text(json.dumps(settings))
    kinds = [["frontal"], ["lateral", "frontal"], ["", ""], ["lateral", "", "frontal", "frontal"]] * 3
    studies = phantoms[0].iloc[:12].assign(views=kinds)
    for name in ("images", "image_digests"):
        pool = iter(phantoms[0][name])
        studies[name] = [[next(pool)[0] for _ in kind] for kind in kinds]
    write_studies(studies.drop(columns="tokens"), tmp_path / "studies.parquet")

    loaded, config = load_model(folder)
    expected = predict(loaded, studies, views, config.train.search, tmp_path / "cache", 128)
    assert expected["prediction"].nunique() > 1
    rows = json.loads(medreport("generate", folder, tmp_path / "studies.parquet", "--json"))["studies"]
    assert [(r["id"], r["report"].lower(), r["cut_off"]) for r in rows] == list(
        expected[["id", "prediction", "cut_off"]].itertuples(index=False, name=None)
    )
    samples = make_samples(studies, views, training=False)
    assert [row["images"] for row in rows] == [[image.path for image in each.images] for each in samples]
    generator = load(folder)
    alone = [generator.generate(*study.images, views=study.views) for study in studies.itertuples()]
    assert alone == [row["report"] for row in rows]


def test_a_copied_folder_reads_dicom_in_a_new_process_without_mlflow(model, unlike, cli, tmp_path):
    report, picture = next(iter(unlike.items()))
    shutil.copytree(model, tmp_path / "copy")
    as_dicom(picture, tmp_path / "chest")
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "PYTHONPROFILEIMPORTTIME": "1"}
    done = cli("generate", "copy", "chest", cwd=tmp_path, env=offline)
    assert (done.returncode, done.stdout) == (0, f"{report}\n\n{NOTICE}\n")
    assert report[0].isupper()
    assert "torch" in done.stderr
    assert "mlflow" not in done.stderr


def test_the_frontal_view_is_known_by_option_then_header_then_name(model, unlike, tmp_path):
    (first, a), (second, b) = unlike.items()
    generator = load(model)
    assert generator.generate(a, b) == first
    assert generator.generate(a, shutil.copy(b, tmp_path / "x_frontal.png")) == second
    files = (
        as_dicom(a, tmp_path / "pa.dcm", ViewPosition="LL"),
        as_dicom(b, tmp_path / "2", ViewPosition="PA"),
    )
    assert generator.generate(*files) == second
    assert (
        json.loads(medreport("generate", model, *files, "--view=AP", "--view=lat", "--json"))["report"]
        == first
    )


def test_bad_files_in_a_table_cost_only_their_own_studies(model, unlike, tmp_path):
    (first, a), (second, b) = unlike.items()
    shutil.copy(a, tmp_path / "a.png")
    shutil.copy(b, tmp_path / "b.png")
    (tmp_path / "cut.png").write_bytes(a.read_bytes()[:300])
    rows = ["Fall;Bild", "=1+1;a.png", "Zoë;cut.png", "3;gone.png", "4;cut.png", "4;b.png", "5;"]
    (tmp_path / "list.csv").write_text("\n".join(rows), "utf-8")
    options = "--column", "id=Fall", "--column", "image=Bild", "--out", tmp_path / "out.csv"
    for _ in range(2):  # it may replace its own output
        assert "report: 2 of 5" in medreport("generate", model, tmp_path / "list.csv", *options, status=3)
    assert (tmp_path / "out.csv").read_bytes().startswith(codecs.BOM_UTF8)  # or Excel shows ZoÃ«
    with (tmp_path / "out.csv").open(encoding="utf-8-sig") as stream:
        written = [(r["id"], r["report"], r["problem"].rpartition(": ")[2]) for r in csv.DictReader(stream)]
    assert written == [
        ("'=1+1", first, ""),
        ("Zoë", "", "image truncated or damaged"),
        ("3", "", "image missing"),
        ("4", second, "image truncated or damaged"),
        ("5", "", "no image"),
    ]


@pytest.mark.parametrize("rows", ["1,lateral", "1,frontal\n2,PA", "1,AP\n2,Lateral\n3,LL"])
def test_a_column_of_views_is_not_taken_for_one_of_images(rows, tmp_path):
    (table := tmp_path / "list.csv").write_text(f"id,Ansicht\n{rows}\n")
    with pytest.raises(MedreportError, match=r"no column named 'image_path'.*--column image=NAME"):
        find_studies(table)
    table.write_text("id,lateral\n1,lateral.png\n")
    (tmp_path / "lateral.png").touch()
    assert [study.views for study in find_studies(table)] == [["lateral"]]


def test_a_folder_holds_a_study_in_each_subfolder_and_in_each_loose_image(model, pictures, tmp_path):
    for name in ["one.png", "one.gradcam.png", "notes.txt", "p/s/lateral.png", "p/s/pa.png", ".hidden/x.png"]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(pictures[0], tmp_path / name)
    as_dicom(pictures[0], tmp_path / "q" / "IM0001", ViewPosition="AP")
    for number in range(9):
        as_dicom(pictures[0], tmp_path / "many" / f"{number}.dcm")
    rows = json.loads(medreport("generate", model, tmp_path, "--json"))["studies"]
    assert {row["id"]: (row["views"], list(map(Path, row["images"]))) for row in rows} == {
        "one": ([""], [tmp_path / "one.png"]),
        "p/s": (["frontal"], [tmp_path / "p/s/pa.png"]),
        "q": (["frontal"], [tmp_path / "q/IM0001"]),
        **{f"many/{number}": ([""], [tmp_path / f"many/{number}.dcm"]) for number in range(9)},
    }


def test_dicom_headers_say_which_images_make_a_study_wherever_they_lie(pictures, tmp_path):
    studies = {"s/1/IM1": 1, "s/2/IM1": 1, "mixed/a.dcm": 2, "mixed/b.dcm": 3, "c.dcm": 4, "d.dcm": 4}
    for name, number in studies.items():
        as_dicom(pictures[0], tmp_path / name, StudyInstanceUID=f"1.2.{number}")
    found = {study.id: len(study.images) for study in find_studies(tmp_path)}
    assert found == {"s": 2, "mixed/a": 1, "mixed/b": 1, "c": 2}


def test_overlays_stay_in_their_folder_and_leave_its_files_alone(model, pictures, tmp_path):
    (tmp_path / "list.csv").write_text(f"id,image\n../up,{pictures[0]}\n")
    (maps := tmp_path / "maps").mkdir()
    (maps / "mine.txt").touch()
    (row,) = json.loads(medreport("generate", model, tmp_path / "list.csv", "--overlays", maps, "--json"))[
        "studies"
    ]
    assert set(maps.iterdir()) == {maps / "mine.txt", maps / ".gitignore", Path(row["overlay"])}
    colours = np.asarray(Image.open(row["overlay"]), int)
    assert (colours[..., 0] - colours[..., 2]).max() > 100


def test_mistakes_are_named(model, trained, pictures, tmp_path):  # noqa: F811
    (tmp_path / "text.png").write_text("hello")
    (tmp_path / "list.csv").write_text("id,image\n1,gone.png\n")
    (tmp_path / "other.csv").write_text("id,age\n1,2\n")
    for arguments, message in [
        ([untrained(tmp_path / "t", objective="t"), pictures[0]], "text-to-text"),
        ([trained("constant"), pictures[0], "--overlays", tmp_path], "no Grad-CAM"),
        ([tmp_path, pictures[0]], "not a model folder"),
        (["models:/m", pictures[0]], "not of the form"),
        ([model, pictures[0], tmp_path / "text.png"], "text.png: not a PNG"),
        ([model, pictures[0], "--view", "oblique"], "frontal, PA"),
        ([model, *pictures[:2], "--view", "pa"], "one view for each"),
        ([model, *pictures[:9]], "9 are too many"),
        ([model, pictures[0], "--out", tmp_path / "text.png" / "out.csv"], "not a folder"),
        ([model, pictures[0], "--beam", "0"], "at least 1"),
        ([model, tmp_path / "list.csv"], "No report was written. gone.png: image missing"),
        ([model, tmp_path / "other.csv"], "--column image=NAME"),
        ([model, tmp_path / "list.csv", "--out", tmp_path / "list.csv"], "overwrite"),
        ([model, tmp_path / "t"], "holds no images"),
    ]:
        with pytest.raises(MedreportError, match=message):
            medreport("generate", *arguments)
