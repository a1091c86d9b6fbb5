"""A user's own method: what it inherits, and how the files that it is made of are watched and saved."""

import re
import shutil
from pathlib import Path

import pytest
from projects import stages_run
from trained import medreport as run_command

import medreport
from medreport.files import read_json
from medreport.project.dependencies import training_files
from medreport.project.in_process import run_pipeline
from medreport.project.params import read_params
from medreport.project.run_logging import NO_LIVE_CURVES_VARIABLE
from medreport.training.model_folder import load_model

SUBCLASS = "from medreport.methods.token_mixer import TokenMixer\nclass Mine(TokenMixer): pass\n"
SIGNED = """
from medreport.methods.base import Report
from medreport.methods.constant import Constant

import wording


class Mine(Constant):
    def write(self, batch, search):
        from parts.names import NAME

        return [Report(f"{wording.GREETING} {NAME}.") for _ in super().write(batch, search)]

    @classmethod
    def footnote(cls, settings, trunk, rewards):
        return wording.GREETING
"""
IMAGE = "data/demo/fetched/images/synthetic00000.png"


@pytest.fixture
def project(project, monkeypatch):
    monkeypatch.setenv(NO_LIVE_CURVES_VARIABLE, "1")
    monkeypatch.syspath_prepend(project.folder)
    experiments = {"mine": {"method": "mine.py:Mine"}}
    project.edit({"datasets": {"demo": {"studies": 24}}, "experiments": experiments, "claims": []})
    return project


def write_signed_method(greeting, name):
    Path("parts").mkdir(exist_ok=True)
    Path("mine.py").write_text(SIGNED)
    Path("wording.py").write_text(f"GREETING = {greeting!r}\n")
    Path("parts/names.py").write_text("from .first import NAME\n")
    Path("parts/first.py").write_text(f"NAME = {name!r}\n")


@pytest.mark.parametrize("size", ["tiny", "paper"])
@pytest.mark.parametrize(("parent", "name"), [("token_mixer", "TokenMixer"), ("jima", "Jima")])
def test_a_subclass_has_its_parents_presets(project, size, parent, name):
    Path("mine.py").write_text(SUBCLASS.replace("token_mixer", parent).replace("TokenMixer", name))
    project.edit({f"experiments.{parent}": {}, "size": size})
    params = read_params(Path("params.yaml"))
    assert params.run_config("mine").to_dict() == params.run_config(parent).to_dict() | {
        "method": "mine.py:Mine"
    }


def test_a_subclass_of_ones_own_class_lays_its_presets_over_both_parents(project):
    Path("first.py").write_text(SUBCLASS)
    Path("mine.py").write_text("import first\nclass Mine(first.Mine): pass\n")
    own = {"first.py:Mine": {"train": {"lr": 0.5, "epochs": 3}}, "mine.py:Mine": {"train": {"epochs": 2}}}
    project.edit({"sizes.tiny.methods": own})
    recipe = read_params(Path("params.yaml")).run_config("mine")
    assert (recipe.model.prompt_dropout, recipe.train.lr, recipe.train.epochs) == (0.1, 0.5, 2)


def test_a_default_that_a_subclass_declares_beats_its_parents_preset(project):
    Path("mine.py").write_text(
        f"import dataclasses\n{SUBCLASS}"
        "@dataclasses.dataclass(frozen=True)\n"
        "class Own(TokenMixer.Settings):\n    prompt_dropout: float = 0.9\n"
        "Mine.Settings = Own\n"
    )
    assert read_params(Path("params.yaml")).run_config("mine").model.prompt_dropout == 0.9


def test_a_package_that_is_imported_with_a_star_is_watched_whole(project):
    Path("parts").mkdir()
    Path("parts/__init__.py").write_text("__all__ = ['names']\n")
    Path("parts/names.py").write_text("NAME = 'one'\n")
    Path("mine.py").write_text(f"from parts import *\nassert names.NAME == 'one'\n{SUBCLASS}")
    watched = training_files(read_params(Path("params.yaml")), "mine").values()
    assert Path("parts/names.py").resolve() in watched


def test_a_subclass_of_grounded_generates_the_same_reports(project, phantoms):
    source = "from medreport.methods.grounded import Grounded\nclass Mine(Grounded): pass"
    Path("mine.py").write_text(source)
    studies, settings = phantoms[0].drop(columns="tokens"), {"train": {"views": "fused"}}
    mine, built_in = (
        medreport.train(name, studies, out, size="tiny", settings=settings).report(studies["images"][0][0])
        for name, out in (("mine.py:Mine", "own"), ("grounded", "built_in"))
    )
    assert mine.findings
    assert (mine.text, mine.findings) == (built_in.text, built_in.findings)


def test_each_model_keeps_the_files_that_its_method_imported(project, monkeypatch):
    monkeypatch.setattr("medreport.project.publish.DEFAULT_METRICS", ["bleu"])
    model = Path("data/demo/runs/mine/0/model")
    fingerprints = []
    for number, words in enumerate([("Hello", "one"), ("Hello", "two")]):
        write_signed_method(*words)
        run_pipeline(until="train")
        fingerprints.append(read_json(model.with_name("run.json"))["fingerprint"])
        run_command("export", model, f"export{number}", "--split", "val")
    assert fingerprints[0] != fingerprints[1]

    write_signed_method("Edited", "since")
    assert medreport.load(model).generate(IMAGE) == "Hello two."
    shutil.rmtree("parts")
    first, second = (medreport.load(f"export{number}", trust_remote_code=True) for number in range(2))
    assert (first.generate(IMAGE), second.generate(IMAGE)) == ("Hello one.", "Hello two.")


def test_a_method_that_is_edited_while_it_trains_is_saved_as_it_was(project):
    write_signed_method("Hello", "one")
    editing = """
    def prepare(self, course):
        super().prepare(course)
        open("wording.py", "w").write("GREETING = 'Edited'")
"""
    Path("mine.py").write_text(SIGNED + editing)
    run_pipeline(until="train")
    assert medreport.load("data/demo/runs/mine/0/model").generate(IMAGE) == "Hello one."


def test_a_file_that_is_named_like_a_library_does_not_replace_it(project):
    Path("numpy.py").write_text("raise RuntimeError('the wrong numpy')\n")
    Path("mine.py").write_text(f"import numpy\nassert numpy.pi > 3\n{SUBCLASS}")
    assert read_params(Path("params.yaml")).run_config("mine").method == "mine.py:Mine"


@pytest.mark.integration
def test_dvc_plans_again_when_a_method_or_a_file_that_it_imports_changes(project):
    def row():
        assert "plan" in stages_run(project.repro_in_process("plan"))
        (found,) = read_json(Path("data/demo/plan/tables.json"))["rows"]
        return found["note"], found["ceiling"]

    ceiling = f"{SUBCLASS}Mine.reads_report = classmethod(lambda cls, settings: True)\n"
    Path("mine.py").write_text(SUBCLASS)
    assert row() == ("", False)
    assert stages_run(project.repro_in_process("plan")) == []
    Path("mine.py").write_text(ceiling)
    assert row() == ("", True)

    write_signed_method("Hello", "one")
    assert row() == ("Hello", False)
    Path("wording.py").write_text("GREETING = 'Good morning'\n")
    assert row() == ("Good morning", False)

    Path("wording.py").unlink()
    Path("mine.py").write_text(SUBCLASS)
    assert row() == ("", False)


@pytest.mark.integration
def test_the_method_in_the_docs_trains_and_reruns_when_its_file_changes(project):
    _, example = re.findall(
        r"```python\n(.*?)```", (Path(__file__).parents[2] / "docs/new-method.md").read_text(), re.S
    )
    assert len(example.splitlines()) < 60
    Path("my_file.py").write_text(example)
    project.edit({"experiments": {"mine": {"method": "my_file.py:ShowAndTell"}}, "datasets.demo.studies": 48})
    project.edit({"train.epochs": 2})
    assert "Kept epoch" in project.repro_in_process("train")
    for ending, retrains in (("# A comment.", False), ("edited = True", True)):
        Path("my_file.py").write_text(f"{example}\n{ending}\n")
        assert "features" in stages_run(project.repro_in_process("features"))
        assert ("train@demo-mine-0" in project.stale_stages()) == retrains

    Path("my_file.py").unlink()
    assert type(load_model(Path("data/demo/runs/mine/0/model"))[0]).__name__ == "ShowAndTell"
