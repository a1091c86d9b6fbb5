"""What may leave a project: only recognised data is public, and no model folder holds an id."""

import hashlib
import json
import shutil
from pathlib import Path

import pytest
import torch
import toys
from clinic import SECRET, write_clinic
from PIL import Image, ImageOps
from projects import QUICK, Project
from safetensors.torch import load_file, save_file
from trained import medreport, untrained

from medreport import ingest, load, train
from medreport.errors import MedreportError
from medreport.loading import locate
from medreport.project.in_process import run_pipeline
from medreport.training import train as run

ONE_EPOCH = {"train": {"epochs": 1}}


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(
        "medreport.project.publish.DEFAULT_METRICS", ["bleu"]
    )  # An export is scored for its card.


def holders_of_secret(project):
    files = project.shared_files()
    assert project.folder / "mlflow.db" in files
    return [file for file in files if SECRET.encode() in file.read_bytes()]


def as_released(folder, **values):
    """Gives a model the origin.json that earlier releases wrote."""
    origin = {
        "synthetic": False,
        "restricted": False,
        "training_studies": 9,
        "validation_studies": 3,
        "seed": 0,
    }
    (folder / "origin.json").write_text(json.dumps(origin | values))
    (folder / "training_images.bin").unlink(missing_ok=True)


def test_a_clinics_data_under_the_name_iu_xray_stays_private(tmp_path, monkeypatch):
    write_clinic(tmp_path / "raw")
    project = Project(tmp_path / "project")
    project.keep("constant")
    project.edit({"dataset": "iu_xray", "datasets.iu_xray": {"path": "../raw"}, "scoring": QUICK})
    project.add_empty_store()
    monkeypatch.chdir(project.folder)
    run_pipeline()
    model = Path("data/iu_xray/runs/constant/0/model")
    as_released(model, dataset="iu_xray")
    medreport("register", model, "m")
    assert holders_of_secret(project) == []
    assert SECRET not in Path("reports/iu_xray/index.html").read_text()
    for folder in (model, shutil.copytree(model, tmp_path / "copy")):
        with pytest.raises(MedreportError, match="--with-text"):
            medreport("export", folder, "out")


def test_ids_that_start_with_synthetic_make_nothing_public(tmp_path):
    write_clinic(tmp_path / "raw", prefix="synthetic")
    model = train("constant", ingest("raw"), "model", size="tiny").folder
    with pytest.raises(MedreportError, match="restricted data"):
        medreport("export", model, "out")
    as_released(model, dataset="demo", synthetic=True)
    with pytest.raises(MedreportError, match="called demo, but cannot be checked"):
        medreport("export", model, "out")


def test_a_stored_model_of_the_real_demo_stays_public(phantoms):
    model = train("constant", phantoms[0].drop(columns="tokens"), "model", size="tiny").folder
    as_released(model, dataset="demo", synthetic=True)
    medreport("export", model, "out")
    assert "restricted" not in Path("out/README.md").read_text()


def test_a_submission_of_a_restricted_model_is_refused_like_its_export(tmp_path):
    write_clinic(tmp_path / "raw")
    train("constant", ingest("raw"), "model", size="tiny")
    with pytest.raises(MedreportError, match=r"restricted data.*a whole training report.*--with-text"):
        medreport("rexrank", "model", "--submission", "entry")
    assert not Path("entry").exists()
    medreport("rexrank", "model", "--submission", "entry", "--with-text")
    assert SECRET in Path("entry/model/assets.json").read_text()


def test_a_public_run_that_started_from_a_restricted_model_stays_out_of_mlflow(tmp_path, monkeypatch):
    write_clinic(tmp_path / "raw")
    for image in tmp_path.glob("raw/images/*"):  # Otherwise they are the demo's own, test images included.
        ImageOps.mirror(Image.open(image)).save(image)
    train("baseline", ingest("raw"), "clinics", size="tiny", settings=ONE_EPOCH)
    project = Project(tmp_path / "project")
    tuned = {"tuned": {"init_from": str(tmp_path / "clinics"), **ONE_EPOCH}}
    project.edit({"experiments": tuned, "datasets.demo.studies": 40, "scoring": QUICK})
    project.add_empty_store()
    monkeypatch.chdir(project.folder)
    run_pipeline(until="track")
    medreport("register", "data/demo/runs/tuned/0/model", "m")
    assert SECRET in (locate("models:/m/1") / "vocabulary.json").read_text()
    assert holders_of_secret(project) == []
    assert not list(Path().glob("mlartifacts/**/sample_reports.*"))


def plain_hash(patient):
    return 1 + int.from_bytes(hashlib.sha256(patient.encode()).digest()[:6])


@pytest.mark.parametrize("method", ["ppked", "dcl"])
def test_a_folder_is_the_same_whatever_the_patients_are_called(method, phantoms, tmp_path):
    studies, vocabulary = phantoms
    recipe = toys.run_config(method, train={"epochs": 1})
    contents = []
    for prefix in ("a", "b"):
        renamed = studies[:24].assign(patient=prefix + studies["patient"][:24])
        run.train(recipe, 0, renamed, vocabulary, tmp_path / prefix, toys.workplace(tmp_path, prefix))
        contents.append({file.name: file.read_bytes() for file in (tmp_path / prefix).iterdir()})
    assert "weights.safetensors" in contents[0]
    assert [name for name in contents[0] if contents[0][name] != contents[1][name]] == []


@pytest.mark.parametrize("method", ["ppked", "dcl"])
def test_a_stored_folders_hashes_are_dropped_from_its_export(method, phantoms, tmp_path):
    file = untrained(tmp_path / "model", method) / "weights.safetensors"
    weights = load_file(file)
    owners = [name for name in weights if name.endswith(".owners")]
    save_file(weights | {name: torch.full_like(weights[name], plain_hash("MRN7")) for name in owners}, file)
    medreport("export", "model", "out", "--with-text")
    stored = plain_hash("MRN7").to_bytes(8, "little")
    assert stored in file.read_bytes()
    assert stored not in Path("out/weights.safetensors").read_bytes()
    image = phantoms[0]["images"][0][0]
    assert load("out").generate(image) == load("model").generate(image)
