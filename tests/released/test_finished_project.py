"""A project that a release finished opens whole: its model folders, results, runs and record.

Each folder with a `project.tar.xz` is what `write.py` wrote with one release.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from released import usage
from released.usage import DATA, IMAGES, REPORTS, assert_holds, folder_of, stages

import medreport
from medreport.metrics.evaluation.results import read_results
from medreport.project import record
from medreport.project.layout import Layout

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/project.tar.xz"))


@pytest.fixture(params=RELEASES, ids=lambda path: path.name)
def release(request):
    return request.param


@pytest.fixture
def expected(release):
    return json.loads((release / "expected.json").read_bytes())


@pytest.fixture(autouse=True)
def project(release, tmp_path, monkeypatch):
    """A copy of the release's project, as the working folder, with its own stand-in for the hub."""
    usage.unpack_project(release, tmp_path, monkeypatch)


def assert_writes(model, reports):
    assert {image: model.generate(image) for image in reports} == reports


def test_every_kind_of_model_gives_its_logits(release, expected):
    with np.load(release / "logits.npz") as stored:
        assert {"named_trunk", "tuned_trunk", "export", "language_model", "own_method"} <= set(stored)
        for name, logits in stored.items():
            # Features are rounded to half precision, which another processor may round the other way.
            now = usage.logits(Path(expected["folders"][name]))
            np.testing.assert_allclose(now, logits, atol=5e-3, err_msg=name)


def test_every_kind_of_model_writes_its_reports(expected):
    for name, folder in expected["folders"].items():
        assert_writes(medreport.load(folder, device="cpu"), expected["reports"][name])
    findings = medreport.load(folder_of("grounded")).report(IMAGES[0]).findings
    assert dict(findings) == pytest.approx(expected["findings"], abs=1e-3)


@pytest.mark.parametrize("name", ["named_trunk", "tuned_trunk", "grounded", "language_model", "ppked"])
def test_a_stored_model_is_exported_and_then_needs_no_hub(name, expected):
    before = medreport.load(folder_of(name), device="cpu").generate(IMAGES[0])
    usage.medreport("export", folder_of(name), "copy", "--split", "val", "--with-text")
    shutil.rmtree("hub")
    assert medreport.load("copy", device="cpu").generate(IMAGES[0]) == before
    assert_writes(medreport.load("exported", device="cpu"), expected["reports"]["export"])


def test_the_studies_read_whole(expected):
    assert_holds(usage.studies(), expected["studies"])


@pytest.mark.usefixtures("store")
def test_the_store_keeps_its_runs_and_its_champion(expected):
    assert_writes(medreport.load("models:/chest@champion"), expected["reports"]["tuned_trunk"])
    assert_holds(usage.tracked_runs(), expected["runs"])


def test_the_finished_runs_are_scored_and_drawn_again():
    def headline():
        results = read_results(REPORTS / "results.csv").query("subset == 'all' and protocol == 'strict'")
        return results.set_index(["experiment", "seed", "class", "metric"])[["value", "low", "high"]]

    # The random language model writes gibberish, which 0f275d8 took for a report of No Finding.
    stored = headline().query("experiment != 'language_model' or not metric.str.startswith('clinical')")
    stages("score", "tables")
    assert headline().loc[("language_model", 0, "", "clinical_f1_micro"), "value"] == 0
    pd.testing.assert_frame_equal(headline().loc[stored.index], stored, rtol=1e-6)
    table = (REPORTS / "tables/all_experiments.md").read_text(encoding="utf-8")
    assert f"{stored.loc[('constant', 0, '', 'cider'), 'value']:.3f}" in table


def test_a_grouped_record_takes_a_group_again_and_keeps_its_verdicts(monkeypatch):
    results, claims = read_results(Path("record/results.csv")), pd.read_csv("record/claims.csv")
    # A record takes only groups of its own labeller. A later version reads these reports no differently.
    (version,) = results["signature"].str.extract(r"labeller:rules-(\d+)")[0].dropna().unique()
    monkeypatch.setattr("medreport.metrics.labelling.rules.labeller._VERSION", int(version))
    assert claims["gap"].notna().all()
    stages("score")
    record.add_experiments(
        Path("record"), usage.read_yaml("record/params.yaml"), Layout(DATA.name), ["constant"], "new"
    )
    pd.testing.assert_frame_equal(pd.read_csv("record/claims.csv")[claims.columns], claims, rtol=1e-4)
    key = ["experiment", "seed", "split", "protocol", "subset", "metric"]
    stored = results.query("subset == 'all'").set_index(key)["value"]
    now = read_results(Path("record/results.csv")).set_index(key)["value"]
    pd.testing.assert_series_equal(now.loc[stored.index], stored, atol=1e-6)
