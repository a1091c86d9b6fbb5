"""What the first release stored opens, whole."""

import base64
import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from released import usage
from released.usage import DATA, REPORTS, assert_holds, folder_of, medreport, stages

from medreport.data.vocabulary import Vocabulary
from medreport.errors import MedreportError
from medreport.loading import load, locate
from medreport.metrics.evaluation.results import read_results
from medreport.project.layout import Layout
from medreport.project.stages import score

pytestmark = pytest.mark.usefixtures("project")


def trained(**experiment):
    """The history of a short run."""
    medreport("upgrade")
    changes = {"experiments": {"new": experiment}, "train": {"epochs": 2}}
    usage.write_yaml(usage.read_yaml("params.yaml") | changes, "params.yaml")
    stages("features")
    medreport("stage", "train", DATA.name, "new", 0)
    return pd.read_csv(folder_of("new").with_name("history.csv"))


def test_models_give_their_logits(release):
    with np.load(release / "logits.npz") as stored:
        for name, logits in stored.items():
            # Features are rounded to half precision, which another processor may round the other way.
            np.testing.assert_allclose(usage.logits(folder_of(name)), logits, atol=5e-3, err_msg=name)


def test_models_write_their_reports(expected):
    for name, reports in expected["models"].items():
        if reports:  # a text-to-text model has none
            writer = load(folder_of(name), device="cpu")
            assert {image: writer.generate(image) for image in reports} == reports, name


@pytest.mark.usefixtures("store")
@pytest.mark.parametrize("name", ["token_mixer", "show_and_tell"])
def test_a_model_is_fine_tuned_from_its_weights(name):
    history = trained(init_from=str(shutil.copytree(folder_of(name), "given")), trust_remote_code=True)
    before = pd.read_csv(folder_of(name).with_name("history.csv"))
    assert list(history["epoch"]) == [0, 1, 2]
    assert history["loss"][1] < 0.6 * before["loss"][0]  # fresh weights would start as high
    assert load(folder_of("new")).generate(usage.IMAGES[0])


@pytest.mark.usefixtures("store")
def test_every_hook_of_a_users_method_is_called():
    history = trained(method="my_methods.py:Hooked")
    assert list(history["pretraining"]) == [1, 0, 0]
    assert list(history["seen"]) == [1, 2, 3]
    assert history[["undone", "still", "loss_words", "loss_calm"]].all(axis=None)
    new, old = (json.loads((folder_of(name) / "assets.json").read_bytes()) for name in ("new", "hooked"))
    assert new["findings"] == old["findings"]
    assert load(folder_of("new")).generate(usage.IMAGES[0]).startswith("Draft.")
    assert "Calmed by 0.01 on tiny, with 0 rewards." in (DATA / "plan/tables.json").read_text()
    with pytest.raises(MedreportError, match="calm is too high for tiny"):
        trained(method="my_methods.py:Hooked", model={"calm": 2})


def test_a_checkpoint_resumes(expected):
    checkpoint, run = usage.resumable()
    checkpoint.parent.mkdir(exist_ok=True)
    shutil.copy("checkpoint.pt", checkpoint)
    shown = []
    history = run(on_epoch_end=lambda rows: shown.append(len(rows))).history
    assert shown == [len(history) - 1, len(history)]
    assert [row["loss"] for row in history] == pytest.approx(expected["losses"], rel=1e-3)


def test_the_studies_and_their_vocabulary_read_whole(expected):
    assert_holds(usage.studies(), expected["studies"])
    stored = json.loads((DATA / "text/vocabulary.json").read_bytes())
    vocabulary = Vocabulary.load(DATA / "text/vocabulary.json")
    assert vocabulary.encode(stored["words"][:3]) == [1, 4, 5, 6, 2]
    assert (vocabulary.tokens[4:], vocabulary.max_length) == (stored["words"], stored["max_length"])


def test_the_feature_cache_is_hit():
    def cached():
        return {path: path.read_bytes() for path in Path("data/cache").glob("*/features.f16")}

    before = cached()
    stages("features")
    scored = ("--metrics", "bleu", "--resamples", 0, "--cache", "data/cache")
    medreport("evaluate", folder_of("token_mixer"), DATA / "studies.parquet", *scored)
    assert before
    assert cached() == before


def test_results_read_whole_and_draw_tables():
    stored = pd.read_csv(REPORTS / "results.csv").fillna({"class": ""})
    pd.testing.assert_frame_equal(read_results(REPORTS / "results.csv")[stored.columns], stored)
    stages("tables")
    table = (REPORTS / "tables/token_mixer_table4.md").read_text(encoding="utf-8")
    shown = stored.query("protocol == 'strict' and subset == 'all' and metric in ('bleu1', 'cider')")
    assert all(f"{value:.3f}" in table for value in shown["value"])
    history = pd.read_csv(folder_of("token_mixer").with_name("history.csv"))
    curve = pd.read_csv(REPORTS / "curves.csv").query("run.str.startswith('token_mixer')")
    assert list(curve["loss"]) == pytest.approx(list(history["loss"]), abs=1e-5)


def test_stored_predictions_get_their_scores_and_signatures(monkeypatch):
    def results():
        key = ["experiment", "seed", "split", "protocol", "subset", "class", "metric"]
        frame = read_results(REPORTS / "results.csv").set_index(key)
        # The rule labeller's version moves with its rules. Its scores must not.
        return frame.replace({"signature": {r"labeller:rules-\d+-\w{8}": "labeller:rules"}}, regex=True)

    # A subset's macro F1 is now over its own classes, where the release took all of the labeller's.
    stored = results().query("subset == 'all' or not metric.str.startswith('clinical_f1_macro')")
    (REPORTS / "results.csv").unlink()
    stages("score")
    scores = stored.loc[
        ~stored.index.get_level_values("metric").str.contains("_p_vs_"), ["value", "signature"]
    ]
    pd.testing.assert_frame_equal(results().loc[scores.index, scores.columns], scores, rtol=1e-6)

    # The release took one patient's studies as independent. Nothing else may move an interval or a p.
    studies = score.read_studies(Layout("phantoms").studies)
    monkeypatch.setattr(score, "read_studies", lambda path: studies.assign(patient=studies["id"]))
    shutil.rmtree(Layout("phantoms").scores)  # No file has changed, so the stage would keep them.
    stages("score")
    pd.testing.assert_frame_equal(results().loc[stored.index, stored.columns], stored, rtol=1e-6)


def test_ratings_give_their_tally(expected):
    assert_holds(usage.tally(), expected["tally"])


def test_params_mean_what_they_meant_once_upgraded_except_for_grounded(release, expected):
    shutil.copy(release / "params.yaml", "params.yaml")
    shutil.copy(release / "dvc.yaml.in", "dvc.yaml")
    medreport("upgrade")
    meant = expected["settings"] | {
        size: {name: recipe for name, recipe in expected["settings"][size].items() if name != "grounded"}
        for size in ("tiny", "small", "paper")
    }
    assert_holds(usage.settings(Path("params.yaml")), meant)


@pytest.mark.usefixtures("store")
def test_a_moved_store_keeps_its_champion_and_its_runs(expected):
    from mlflow import pyfunc

    image, report = next(iter(expected["models"]["token_mixer"].items()))
    assert load("models:/chest@champion").generate(image) == report
    assert_holds(usage.tracked_runs(), expected["runs"])

    package = locate("models:/chest/1").parents[1]
    (package / "code").mkdir()  # its copy of medreport is left out, so the installed one serves
    request = pd.DataFrame({"images": [[base64.b64encode(Path(image).read_bytes()).decode()]]})
    assert list(pyfunc.load_model(str(package)).predict(request)["report"]) == [report]

    stages("track")
    assert usage.tracked_runs().keys() == expected["runs"].keys()
