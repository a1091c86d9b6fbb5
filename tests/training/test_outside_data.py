"""Training on outside studies, which have labels and no reports."""

import numpy as np
import pandas as pd
import pytest
import torch
import toys
from labelled import write_labelled
from sklearn.linear_model import Ridge
from sklearn.metrics import roc_auc_score

import medreport
from medreport.data.studies import write_studies
from medreport.errors import MedreportError
from medreport.methods.grounded.classifier import Classifier, OutsideRows
from medreport.methods.registry import get_method, method_names
from medreport.metrics.labels import get_labels
from medreport.training import train as run
from medreport.training.data_origin import Origin
from medreport.training.loaders import make_model_loader
from medreport.training.model_folder import load_model
from medreport.training.outside_data import read_outside_studies

RULES = get_labels("rules")
TRAINED_CLASSIFIERS = [
    name for name in method_names() if get_method(name).has_classifier() and get_method(name).has_objective()
]


@pytest.fixture(scope="module")
def outside(tmp_path_factory):
    folder = tmp_path_factory.mktemp("outside")
    _, truth = write_labelled(folder)
    return (
        folder / "studies.parquet",
        medreport.ingest(folder / "studies.csv", folder / "studies.parquet"),
        truth,
    )


def test_ridge_with_outside_rows_equals_scikit_learns_weighted_fit_of_centred_groups():
    rng = np.random.default_rng(0)
    x, other = (torch.tensor(rng.normal(size=(rows, 5)), dtype=torch.float32) for rows in (40, 30))
    y, other_y = (x[:, :2] > 0).float(), (other[:, 2:4] > 0).float()
    other_y[:, 1] = torch.nan
    groups = torch.arange(30) % 2
    other += 9 * groups[:, None]

    def reader(rows_of):
        return lambda rows: ([rows_of[rows]], torch.ones(len(rows), 1, dtype=torch.bool))

    classifier = Classifier({})
    classifier.fit(
        reader(x), [x.mean(0)], [torch.ones(5)], y, torch.zeros(40, 1), torch.zeros(2, 2),
        torch.arange(40) % 5, 2.0,
        OutsideRows(reader(other), other_y, groups, 0.3),
    )  # fmt: skip

    def centred(values, by):
        return pd.DataFrame(values.numpy()).groupby(by).transform(lambda column: column - column.mean())

    sources = np.r_[np.full(40, -1), groups]
    both = Ridge(2.0).fit(
        centred(torch.cat([x, other]), sources),
        centred(torch.cat([y, other_y])[:, 0], sources),
        np.where(sources < 0, 1, 0.3),
    )
    for column, expected in enumerate([both.coef_.ravel(), Ridge(2.0).fit(x, y[:, 1]).coef_]):
        weight = classifier.weight[:, column].numpy()  # It is scaled by the spread of its held-out scores.
        assert weight / np.linalg.norm(weight) == pytest.approx(expected / np.linalg.norm(expected), abs=1e-4)


@pytest.mark.parametrize("method", TRAINED_CLASSIFIERS)
def test_a_classifier_learns_what_only_the_outside_labels_say(
    method, phantoms, outside, tmp_path, monkeypatch
):
    """The outside studies call a chest without an effusion Cardiomegaly. The own reports are arbitrary."""
    monkeypatch.setattr("medreport.training.outside_data.OUTSIDE_WEIGHT", 4)  # so that a few steps are enough
    _, studies, truth = outside
    own = pd.concat(
        [phantoms[0].query("split == 'train'").head(16), phantoms[0].query("split == 'val'").head(1)]
    )
    reports = [
        ["There is cardiomegaly." if number % 2 else "The lungs are clear."] for number in range(len(own))
    ]
    own = own.assign(reports=reports).drop(columns="tokens")
    is_marked = ~truth["Pleural Effusion"]
    studies = studies.assign(labels=[["Cardiomegaly"] * marked for marked in is_marked])
    studies.attrs["label_names"] = ["Cardiomegaly"]
    training = {"epochs": 12, "batch_size": 4, "lr": 0.003, "keep": "last", "search": {"beam": 1}}
    recipe = toys.run_config(method, train=training | {"outside_data": "given below"})
    place = toys.workplace(tmp_path)
    history = run.train(
        recipe, 0, own, phantoms[1], tmp_path / "model", place, RULES, outside=studies
    ).history
    assert "loss_outside_labels" in history[-1]

    model, _ = load_model(tmp_path / "model")
    table = studies.assign(reports=[[""]] * len(studies))
    (batch,) = make_model_loader(model, table, "first", place.cache, 200, training=False).in_order()
    with torch.no_grad():
        assert roc_auc_score(is_marked, model.finding_logits(batch, RULES.classes)["Cardiomegaly"]) > 0.65


def test_outside_studies_that_the_data_set_has_or_that_are_held_out_are_left_out(outside, tmp_path):
    file, studies, _ = outside
    own = studies.iloc[[0, 10]].assign(patient=["someone", "person7"], split="test")
    kept = read_outside_studies(file, own)
    # The first two share an image, and each has a fellow study of the same patient.
    assert set(studies["id"]) - set(kept["id"]) == {f"film{n}" for n in (0, 1, 10, 11, 14, 15)}
    write_studies(
        studies.assign(split=np.where(studies.index < 20, "train", "test")), tmp_path / "split.parquet"
    )
    assert len(read_outside_studies(tmp_path / "split.parquet", own.head(0))) == 20


def test_the_model_records_its_outside_studies_and_is_never_scored_on_them(phantoms, outside, tmp_path):
    file, studies, _ = outside
    options = {
        "size": "tiny",
        "cache": tmp_path / "cache",
        "settings": {"train": {"outside_data": str(file)}},
    }
    own = phantoms[0].drop(columns="tokens")
    medreport.train("grounded", own, tmp_path / "model", **options)
    origin = Origin.load(tmp_path / "model")
    assert (origin.outside_studies, origin.public, origin.trained_on(studies).all()) == (120, False, True)
    with pytest.raises(MedreportError, match="token_mixer has none"):
        medreport.train("token_mixer", own, tmp_path / "other", **options)
    options["settings"]["train"]["outside_data"] = str(file.with_name("studies.csv"))
    with pytest.raises(MedreportError, match="no studies table"):
        medreport.train("grounded", own, tmp_path / "other", **options)
