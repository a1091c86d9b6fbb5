"""`medreport evaluate` on studies with labels alone, by subgroup, and against boxes."""

import json

import numpy as np
import pandas as pd
import pytest
import toys
from labelled import write_labelled
from PIL import Image
from sklearn.metrics import f1_score, roc_auc_score
from trained import medreport, trained  # noqa: F401

from medreport.errors import MedreportError
from medreport.inference import pointing
from medreport.inference.pointing import BoxedFinding, usual_places
from medreport.metrics.labels import get_labels
from medreport.training.train import train

RULES = get_labels("rules")


@pytest.fixture(scope="module")
def hospital(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hospital")
    return folder / "studies.csv", *write_labelled(folder)


@pytest.fixture(scope="module")
def grounded(phantoms, tmp_path_factory):
    folder = tmp_path_factory.mktemp("grounded")
    recipe = toys.run_config("grounded", penalty=0.03)
    train(recipe, 0, *phantoms, folder / "model", toys.workplace(folder), RULES)
    return folder / "model"


@pytest.fixture
def decoder(trained):  # noqa: F811
    return trained()


@pytest.fixture(scope="module")
def by_view(grounded, hospital, tmp_path_factory):
    file = tmp_path_factory.mktemp("scored") / "grounded.parquet"
    return evaluated(grounded, hospital[0], "--by", "view", "--predictions", file), file


def evaluated(*arguments):
    return json.loads(medreport("evaluate", *arguments, "--resamples", "100", "--json"))


def stated(predictions, classes):
    return pd.DataFrame(RULES(list(predictions["prediction"])), columns=RULES.classes)[classes]


def test_only_the_labelled_classes_are_scored_and_as_scikit_learn_scores_them(by_view, hospital):
    (found, file), (_, table, truth) = by_view, hospital
    predictions = pd.read_parquet(file)
    probabilities = pd.DataFrame(list(predictions["probabilities"]))
    scores = {
        name: {key: entry["value"] for key, entry in found["scores"][name].items()}
        for name in found["scores"]
    }
    findings = list(truth.columns.drop("No Finding"))
    assert (found["studies"], set(found["classes"])) == (len(table), set(truth))
    for mean in ("micro", "macro"):
        expected = f1_score(truth, stated(predictions, truth.columns), average=mean)
        assert scores["model"][f"clinical_f1_{mean}"] == pytest.approx(expected)
    assert scores["model"]["finding_auc"] == pytest.approx(
        roc_auc_score(truth[findings], probabilities[findings])
    )
    assert scores["model"]["finding_auc"] > 0.7
    everything = f1_score(truth, np.ones(truth.shape), average="macro")
    assert scores["all_classes"]["clinical_f1_macro"] == pytest.approx(everything)
    normal = np.broadcast_to(truth.columns == "No Finding", truth.shape)
    assert scores["constant"]["clinical_f1_micro"] == pytest.approx(f1_score(truth, normal, average="micro"))

    is_ap = table["view"] == "AP"
    group = found["by"]["view"]["groups"]["AP"]
    assert group["finding_auc"]["value"] == pytest.approx(
        roc_auc_score(truth[findings][is_ap], probabilities[findings][is_ap])
    )
    assert group["finding_auc"]["low"] < group["finding_auc"]["value"] <= group["finding_auc"]["high"]
    floor = found["by"]["view"]["all_classes"]["groups"]["AP"]["clinical_f1_micro"]["value"]
    assert floor == pytest.approx(f1_score(truth[is_ap], np.ones(truth[is_ap].shape), average="micro"))
    assert 0.01 < found["by"]["view"]["p"]["finding_auc"] <= 1  # The views were dealt out at random.


def test_a_model_without_probabilities_is_scored_by_its_reports_and_can_be_compared(
    by_view,
    hospital,
    decoder,
    tmp_path,
):
    file = tmp_path / "decoder.parquet"
    found = evaluated(decoder, hospital[0], "--predictions", file, "--by", "view")
    assert "finding_auc" not in found["scores"]["model"]
    compared = json.loads(
        medreport("compare", by_view[1], file, "--by", "view", "--resamples", "100", "--json")
    )
    assert not any("bleu" in name or "meteor" in name for name in compared)
    for side, summary in (("a", by_view[0]), ("b", found)):
        assert compared["clinical_f1_macro"][side] == pytest.approx(
            summary["scores"]["model"]["clinical_f1_macro"]["value"]
        )
        in_pa = summary["by"]["view"]["groups"]["PA"]["clinical_f1_micro"]["value"]
        assert compared["clinical_f1_micro[view=PA]"][side] == pytest.approx(in_pa)
    assert 0 < compared["clinical_f1_micro[view=PA]"]["p_between"] <= 1


def test_the_probabilities_of_two_files_are_compared(by_view, tmp_path):
    found, file = by_view
    table = pd.read_parquet(file)
    flipped = [{name: 1 - p for name, p in row.items()} for row in table["probabilities"]]
    table.assign(probabilities=flipped).to_parquet(tmp_path / "flipped.parquet")
    options = "--metrics", "finding_auc", "--resamples", "100", "--json"
    row = json.loads(medreport("compare", file, tmp_path / "flipped.parquet", *options))["finding_auc"]
    auc = found["scores"]["model"]["finding_auc"]["value"]
    assert (row["a"], row["b"]) == pytest.approx((auc, 1 - auc))
    assert row["p"] < 0.05


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--by", "ward"), "ward"),
        (("--classes", "Efusion=Edema"), "Effusion"),
        (("--classes", "Effusion"), "LABEL=CLASS"),
        (("--labeller", "bladder"), "None of the data's labels"),
        (("--labeller", "none"), "cannot be none"),
        (("--metrics", "pointing_accuracy"), "needs boxes"),
        (("--metrics", "bleu"), "labels and no reports"),
    ],
)
def test_a_mistake_is_named_before_any_report_is_generated(options, message, grounded, hospital, monkeypatch):
    monkeypatch.setattr("medreport.inference.evaluate.predict", None)
    with pytest.raises(MedreportError, match=message):
        evaluated(grounded, hospital[0], *options)


def write_boxes(hospital, file, rows):
    with Image.open(hospital[0].parent / hospital[1]["image"][0]) as image:
        side = image.width
    table = pd.DataFrame(rows, columns=["id", "finding", "x", "y", "width", "height"])
    table[["x", "y", "width", "height"]] *= side
    table.to_csv(file, index=False)
    return file


def test_a_peak_counts_only_inside_its_own_findings_box(grounded, hospital, tmp_path, monkeypatch):
    top_right = np.zeros((7, 7))
    top_right[1, 5] = 1
    monkeypatch.setattr(pointing, "finding_maps", lambda _, __, findings, ___: [top_right] * len(findings))
    rows = [
        ("film0", "Effusion", 0.6, 0.1, 0.3, 0.3),  # the map's hit
        ("film0", "Effusion", 0.0, 0.0, 0.1, 0.1),  # a second box of the same finding
        ("film2", "Effusion", 0.1, 0.6, 0.3, 0.3),  # These two are each other's usual place.
        ("film4", "Effusion", 0.1, 0.6, 0.3, 0.3),
        ("film6", "Effusion", 0.1, 0.6, 0.3, 0.3),
        ("film4", "Mass", 0.6, 0.1, 0.3, 0.3),  # the map's hit, far from the centre
        ("film4", "Hernia", 0.6, 0.1, 0.3, 0.3),
    ]
    found = evaluated(grounded, hospital[0], "--boxes", write_boxes(hospital, tmp_path / "boxes.csv", rows))
    assert found["scores"]["model"]["pointing_accuracy"]["value"] == pytest.approx(2 / 5)
    assert found["scores"]["usual_place"]["pointing_accuracy"]["value"] == pytest.approx(3 / 5)
    assert found["classes"]["Lung Lesion"]["pointing_accuracy"]["value"] == 1
    assert any("Hernia" in note for note in found["notes"])


def test_the_usual_place_never_comes_from_the_patients_own_boxes():
    left, right = np.array([[0.0, 0.4, 0.2, 0.6]]), np.array([[0.8, 0.4, 1.0, 0.6]])
    found = [BoxedFinding("", patient, "Edema", boxes, np.zeros(2)) for patient, boxes in
             [("a", left), ("a", left), ("a", left), ("b", right)]]  # fmt: skip
    assert [place[0] > 0.8 for place in usual_places(found)] == [True, True, True, False]


@pytest.mark.parametrize("kind", ["grounded", "decoder"])
def test_real_maps_are_scored_and_a_box_of_a_larger_image_is_refused(
    kind, grounded, decoder, hospital, tmp_path
):
    model = grounded if kind == "grounded" else decoder
    whole = [(f"film{number}", "Cardiomegaly", 0.0, 0.0, 1.0, 1.0) for number in range(4)]
    text = medreport(
        "evaluate",
        model,
        hospital[0],
        "--boxes",
        write_boxes(hospital, tmp_path / "b.csv", whole),
        "--resamples",
        "0",
    )
    assert ["Cardiomegaly", "4", "1.000", "1.000"] in map(str.split, text.splitlines())
    with pytest.raises(MedreportError, match="row 2 lies outside its image"):
        evaluated(
            model,
            hospital[0],
            "--boxes",
            write_boxes(hospital, tmp_path / "b.csv", [("film0", "Mass", 2, 2, 1, 1)]),
        )
