"""Which stages a change reaches, read off the plan files that they depend on."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from ruamel.yaml import YAML

from medreport import fingerprint
from medreport.errors import MedreportError
from medreport.files import write_json
from medreport.fingerprint import content_digest
from medreport.project.dataset_plan import read_dataset_plan
from medreport.project.layout import Layout
from medreport.project.links import linked_digest
from medreport.project.stages import fetch, plan, train

ROOT = Path(__file__).parents[2]
NAMES = ("constant", "baseline", "token_mixer", "jima")
TRAIN = {f"train/{name}" for name in NAMES}


@pytest.fixture
def project(project):
    project.edit({"experiments": {name: {} for name in NAMES}, "claims": []})
    return project


@pytest.fixture
def package(tmp_path, monkeypatch):
    """A copy of medreport's source, which the plan stage fingerprints in place of the real one."""
    copy = shutil.copytree(fingerprint.PACKAGE, tmp_path / "medreport")
    monkeypatch.setattr(fingerprint, "PACKAGE", copy)
    return copy


def plans():
    plan.run()
    folder = Path("data/demo/plan")
    return {p.relative_to(folder).with_suffix("").as_posix(): p.read_bytes() for p in folder.rglob("*.json")}


def changed_by(change):
    before = plans()
    change()
    changed = {name for name, content in plans().items() if before.get(name) != content}
    if "dataset" not in changed:
        return changed
    stages = YAML(typ="safe").load(Path("dvc.yaml"))["stages"]
    dependency = "data/${item.data}/plan/dataset.json"
    return changed - {"dataset"} | {name for name in stages if dependency in stages[name].get("deps", ())}


@pytest.mark.parametrize(
    ("edit", "expected"),
    [
        ({"experiments.baseline.train.lr": 0.5}, {"train/baseline", "tables", "page"}),
        ({"experiments.baseline.title": "Other"}, {"runs", "track", "tables", "page"}),
        ({"scoring.resamples": 200}, {"score", "track"}),
        ({"scoring.splits": ["val"]}, {"check", "predict", "score", "track"}),
        ({"tables.digits": 2}, {"tables", "page"}),
        ({"decode.beam": 5}, {"predict", "track", "tables", "page"}),
        ({"hardware.decode_batch": 7}, {"hardware"}),  # No stage depends on it, or on `runs`.
        (
            {"datasets.demo.labeller": "none"},
            {"check", "predict", "score", "track", "tables", "page", "runs", "train/jima"},
        ),
        ({"datasets.iu_xray.min_count": 9, "sizes.paper.train.epochs": 9}, set()),
        ({"train.epochs": 2}, TRAIN | {"tables", "page"}),
        (
            {"repeat": {"experiments": ["jima"], "seeds": [1]}},
            {"runs", "predict", "score", "track", "tables", "page"},
        ),
        ({"datasets.demo.restricted": True}, {"ingest", "check", "score", "track", "tables", "page"}),
    ],
)
def test_a_setting_reaches_only_the_stages_that_use_it(project, edit, expected):
    assert changed_by(lambda: project.edit(edit)) == expected


@pytest.mark.parametrize(
    ("file", "expected"),
    [
        ("methods/jima.py", {"train/jima"}),
        ("methods/brand_new.py", set()),
        ("training/loop.py", TRAIN),
        ("reporting/write.py", {"tables", "page"}),
        ("reporting/published.csv", {"tables", "page"}),
        ("tracking/runs.py", {"track"}),
        ("project/results.py", {"tables", "page"}),
        ("project/stages/score.py", {"score"}),
        ("project/progress.py", set()),
        ("metrics/registry.py", {"check", "score", "track", "tables", "page"}),
        ("metrics/meteor.py", {"check", "score", "track", "tables", "page"}),
        (
            "metrics/labelling/rules/labeller.py",
            {"check", "predict", "score", "track", "tables", "page", "train/jima"},
        ),
        ("decoding/editing.py", {"predict", "page"}),
    ],
)
def test_code_reaches_only_the_stages_that_use_it(project, package, file, expected):
    def edit():
        with (package / file).open("a") as stream:
            stream.write("\nchanged = True\n")
        fingerprint._imports_of.cache_clear()

    assert changed_by(edit) == expected


def test_comments_docstrings_and_line_ends_reach_no_stage(project, package):
    def edit():
        for file in [*package.rglob("*.py"), *package.rglob("*.toml")]:
            text = file.read_text(encoding="utf-8")
            text = re.sub(r'(?m)^( *""")(?=[A-Z])', r"\1Reworded. ", text) if file.suffix == ".py" else text
            file.write_text(f"# A comment.\n\n{text}\n# Another.\n", encoding="utf-8", newline="\r\n")
        fingerprint._imports_of.cache_clear()

    assert changed_by(edit) == set()


def test_a_users_files_are_watched_through_links_and_not_through_the_plan(project):
    Path("mine.py").write_text("from medreport.methods.constant import Constant as Mine\n")
    Path("vit").mkdir()
    Path("vit/config.json").write_text("{}")
    project.edit({"experiments": {"mine": {"method": "mine.py:Mine", "trunk": {"name": "vit"}}}})
    for file in (Path("mine.py"), Path("vit/config.json")):
        before, linked = plans(), linked_digest(Path("data/demo/links/train/mine"))
        file.write_text(file.read_text() + ("edited = True\n" if file.suffix == ".py" else "\n"))
        assert linked_digest(Path("data/demo/links/train/mine")) != linked
        assert plans() == before


@pytest.mark.parametrize(
    ("modules", "absent"),
    [
        ("medreport.commands.main", "torch pandas numpy mlflow starlette"),
        (
            "medreport.training.train, medreport.training.predict, medreport.methods.jima",
            "dvc mlflow prefect nltk pycocoevalcap pydantic",
        ),
    ],
)
@pytest.mark.integration
def test_imports_stay_light(modules, absent):
    script = f"import sys, {modules}; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert set(loaded.split()) & set(absent.split()) == set()


def test_a_fingerprint_is_the_same_in_every_python_and_sees_every_constant(tmp_path):
    def fingerprint(text):
        (tmp_path / "a.py").write_text(text)
        return content_digest(tmp_path / "a.py")

    assert (
        fingerprint("def f(d, n):\n    return f'{d[\"a\"]:>{n}} x'") == "03be396b43913bae"
    )  # as 3.11, 3.12 and 3.13 gave
    values = ["0", "0.0", "False", "None", "''", "'0'", "[]", "()", "[0]", "f'{x}'", "f'{x!r}'", "{**x}"]
    assert len({fingerprint(f"y = {value}") for value in values}) == len(values)


def test_training_before_the_earlier_stages_says_what_to_run(project):
    plan.run()
    with pytest.raises(MedreportError, match=r"no data/demo/studies.parquet. `medreport train baseline`"):
        train.run(Layout("demo"), "baseline", 0)


def test_a_plan_of_another_version_says_what_to_run(project):
    write_json(Layout("demo").plan_file("fetch"), {"fetch": "demo"})
    with pytest.raises(MedreportError, match=r"lacks studies.*`medreport stage plan`"):
        fetch.run(Layout("demo"))


@pytest.mark.parametrize(
    ("stored", "marked"),
    [({"restricted": True}, True), ({"restricted": False}, None), ({"marked_restricted": False}, False)],
)
def test_the_plans_of_a_release_still_say_whether_data_is_restricted(stored, marked, tmp_path):
    layout = Layout("ward", tmp_path)
    write_json(layout.plan_file("track"), stored | {"size": "small", "synthetic": False})
    write_json(layout.plan_file("score"), {"labeller": "rules", "min_count": 3})
    assert read_dataset_plan(layout)["marked_restricted"] is marked
