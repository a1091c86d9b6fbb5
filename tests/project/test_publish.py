import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
from huggingface_hub import ModelCard, constants
from trained import medreport, trained, untrained  # noqa: F401

from medreport import load
from medreport.errors import MedreportError
from medreport.files import write_json
from medreport.inference.model_card import model_card
from medreport.loading import locate
from medreport.project.layout import Layout
from medreport.project.stages import plan
from medreport.tracking.registry import Registry
from medreport.training.data_origin import Origin

MODEL = Path("data/demo/runs/grounded/0/model")
COMMIT = "a" * 40
OWN_LABELLER = """
class Heart:
    classes = ("heart",)

    def __call__(self, reports):
        return [[float("heart" in report.lower())] for report in reports]
"""


@pytest.mark.xdist_group("scored")
def test_the_card_has_the_pipelines_scores_and_restricted_text_stays_unless_asked(
    scored, tmp_path, monkeypatch
):
    monkeypatch.setattr("medreport.project.publish.DEFAULT_METRICS", ["cider"])
    monkeypatch.chdir(tmp_path)
    medreport("export", scored.folder / MODEL, "open")
    card = ModelCard.load("open/README.md")
    (cider,) = pd.read_csv(scored.folder / "reports/demo/results.csv").query(
        "experiment == 'grounded' and split == 'test' and subset == 'all' and metric == 'cider'"
    )["value"]
    assert card.data.pipeline_tag == "image-to-text"
    for words in (
        f"| {cider:.3f} (",
        "constant",
        "nearest_neighbour",
        "shuffled",
        "synthetic",
        "no diagnosis",
    ):
        assert words in card.text
    assert "collapsed" not in card.text
    assert "model.likely" in card.text
    assert "train.lr" not in card.text  # Grounded ignores it.
    assert "chose its checkpoint" not in card.text  # it is fitted in one go
    assert not any(str(tmp_path).encode() in file.read_bytes() for file in Path("open").iterdir())
    medreport("export", "open", "again")  # a copy still knows that its data is open

    monkeypatch.chdir(scored.folder)
    scored.edit({"datasets.demo.restricted": True})
    plan.run()
    with pytest.raises(MedreportError, match=r"restricted data .* sentences of them.*--with-text"):
        medreport("export", MODEL, "closed")
    assert not Path("closed").exists()
    medreport("export", MODEL, "closed", "--with-text", "--split", "val")
    with pytest.raises(MedreportError, match="restricted"):
        medreport("export", "closed", "further")


@pytest.mark.xdist_group("scored")
def test_the_card_keeps_the_scores_of_an_own_labeller_and_warns_of_collapse(scored, tmp_path, monkeypatch):
    monkeypatch.setattr("medreport.project.publish.DEFAULT_METRICS", ["cider", "clinical"])
    Path("mine.py").write_text(OWN_LABELLER)
    scored.edit({"datasets.demo.labeller": "mine.py:Heart"})
    plan.run()
    constant = scored.folder / "data/demo/runs/constant/0/model"

    def card(name, *options):
        medreport("export", constant, tmp_path / name, *options)
        return (tmp_path / name / "README.md").read_text(encoding="utf-8")

    monkeypatch.chdir("reports")
    for text in (card("own"), card("named", "--studies", "../data/demo/studies.parquet", "--split", "test")):
        assert "| clinical_f1_micro" in text
        assert "| finding_f1" in text
        assert "labeller:Heart-" in text
        assert "**Warning.** The predictions have collapsed: 1 distinct report" in text.partition("##")[0]
        assert str(tmp_path) not in text

    monkeypatch.chdir(tmp_path)  # Here the labeller is another project's code, and must not run.
    (scored.folder / "mine.py").write_text("raise AssertionError")
    assert "There are no clinical scores" in card("outside")


@pytest.mark.parametrize(
    ("note", "words", "base_model"),
    [
        ({"name": "owner/vlm", "revision": COMMIT}, f"owner/vlm, at revision {COMMIT}", ["owner/vlm"]),
        ({"path": "/home/someone/myvlm"}, "myvlm, which its author had as a local copy", None),
    ],
)
def test_the_card_names_a_base_model_that_the_folder_lacks(note, words, base_model, tmp_path):
    folder = untrained(tmp_path / "model")

    def card(*, named):
        write_json(folder / "assets.json", {"vlm": note | {"named": named}})
        return ModelCard(model_card(folder, None, "words", None, scored_on_own_data=False))

    assert f"It needs the base model {words}" in card(named=True).text
    assert card(named=True).data.base_model == base_model
    assert "someone" not in card(named=True).content
    assert "base model" not in card(named=False).text


def test_a_model_of_unknown_data_is_restricted_and_so_is_one_tuned_from_it(trained, phantoms, tmp_path):  # noqa: F811
    with pytest.raises(MedreportError, match=r"does not say.*every training report"):
        medreport("export", trained("nearest_neighbour"), tmp_path / "out")
    about = {"dataset": "iu_xray", "marked_restricted": None}
    given = about, phantoms[0], load(trained()).config, 0
    assert (
        Origin.from_studies(*given).restricted,
        Origin.from_studies(*given, start=trained()).restricted,
    ) == (False, True)


@pytest.fixture
def publish(tmp_path, monkeypatch):
    """Puts a folder into an offline hub cache, as `owner/name`."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)

    def publish(folder):
        repository = tmp_path / "hub/models--owner--name"
        (repository / "refs").mkdir(parents=True)
        (repository / "refs/main").write_text(COMMIT)
        return shutil.copytree(folder, repository / "snapshots" / COMMIT)

    return publish


def test_the_hub_gives_the_same_model(trained, publish, phantoms):  # noqa: F811
    publish(trained())
    image = phantoms[0]["images"][0][0]
    assert load("owner/name").generate(image) == load(f"owner/name@{COMMIT}").generate(image)
    assert medreport("generate", "owner/name", image).startswith(load(trained()).generate(image))
    with pytest.raises(MedreportError, match="no folder owner/other, so the hub was asked"):
        load("owner/other")
    Path("owner").mkdir()
    with pytest.raises(MedreportError, match="not a model folder"):
        load("owner/name")


@pytest.mark.parametrize(
    "change",
    [
        {"method": "method.py:Mine"},
        {"train": {"rewards": {"method.py:Mine": 1}}},
        {"model": {"processor": {"trust_remote_code": True}}},
    ],
)
def test_code_from_the_hub_runs_only_when_told_to(change, publish, tmp_path):
    folder = publish(untrained(tmp_path / "model"))
    code = f"open({str(tmp_path / 'ran')!r}, 'w').close()\n"
    (folder / "method.py").write_text(f"{code}from medreport.methods.token_mixer import TokenMixer as Mine")
    settings = json.loads((folder / "settings.json").read_text())
    (folder / "settings.json").write_text(json.dumps(settings | change))
    with pytest.raises(MedreportError, match=f"none was run.*owner/name@{COMMIT}"):
        load("owner/name")
    assert not (tmp_path / "ran").exists()
    if "method" in change:
        load("owner/name", trust_remote_code=True)
        assert (tmp_path / "ran").exists()


def run_of(dataset, restricted):
    layout = Layout(dataset)
    folder = untrained(layout.run("a", 0) / "model")
    about = {"dataset": dataset, "experiment": "a", "data": "d", "code": "c", "commit": None, "device": "cpu"}
    recipe = json.loads((folder / "settings.json").read_text())
    write_json(folder.parent / "run.json", about | {"seed": 0, "fingerprint": dataset, "recipe": recipe})
    facts = {"labeller": "rules", "min_count": 3, "size": "tiny", "synthetic": False}
    write_json(layout.plan_file("dataset"), facts | {"marked_restricted": restricted})
    Origin(dataset, False, restricted, 9, 3, 0, lists_all_images=True).save(folder)
    return folder


def test_only_models_of_open_data_enter_mlflow_and_only_when_asked_become_champion(project):
    alone = untrained(project.folder / "alone")
    for arguments, message in [
        ([alone, "a'b"], "only letters"),
        ([project.folder, "m"], "not a model folder"),
    ]:
        with pytest.raises(MedreportError, match=message):
            medreport("register", *arguments)
    assert not (project.folder / "mlflow.db").exists()
    project.add_empty_store()

    for number, (folder, options, place) in enumerate(
        [
            (run_of("demo", restricted=False), ["--champion"], "mlartifacts"),
            (run_of("ward", restricted=True), ["--champion"], "data/ward/registry"),
            (alone, [], "data/registry"),
            (alone, ["--upload"], "mlartifacts"),
        ],
        1,
    ):
        assert medreport("register", folder, "m", *options) == f"models:/m/{number}\n"
        assert locate(f"models:/m/{number}").is_relative_to(project.folder / place)
    registry = Registry(project.folder, "m")
    assert "decision" not in registry.tracker.client.get_model_version("m", "3").tags
    assert registry.roll_back() == (2, 1)
