"""A metric that is better when low, added in one short file."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import toys
from projects import QUICK, Project
from scipy import stats
from trained import medreport

from medreport.data.loader import Sample
from medreport.errors import MedreportError
from medreport.methods.base import Report, TrainingData
from medreport.metrics.standalone import Options, compare_files, score_file
from medreport.project.in_process import run_pipeline
from medreport.training.model_folder import load_model
from medreport.training.self_critical import make_reward
from medreport.training.train import train

FILE = Path(__file__).with_name("length_error.py")
METRIC = f"{FILE}:LengthError"
TRUE = np.random.default_rng(0).integers(5, 40, 40)
CLOSE, FURTHER = (TRUE + np.random.default_rng(n).integers(-n, n + 1, 40) for n in (3, 4))


def error(written, true=TRUE):
    return abs(written - true).sum() / true.sum()


def predictions(path, lengths):
    texts = {"reference": ["word " * n for n in TRUE], "prediction": ["other " * n for n in lengths]}
    pd.DataFrame({"id": [f"{n:02}" for n in range(40)], **texts}).to_csv(path, index=False)
    return path


def test_it_gets_an_interval_a_floor_a_paired_test_and_a_signature(tmp_path):
    a, b = predictions(tmp_path / "a.csv", CLOSE), predictions(tmp_path / "b.csv", FURTHER)
    options = Options(metrics=[METRIC], resamples=4000)
    scores = score_file(a, options).set_index("metric")
    own = scores.loc["length_error"]
    assert own["value"] == pytest.approx(error(CLOSE))
    drawn = stats.bootstrap((CLOSE, TRUE), error, paired=True, method="percentile", n_resamples=4000, rng=0)
    assert (own["low"], own["high"]) == pytest.approx(drawn.confidence_interval, abs=0.004)
    assert scores.loc["length_error_shuffled", "value"] > 3 * own["value"]
    assert scores.loc["length_error_p_vs_shuffled", "value"] < 0.001, "it beats its floor by lying below it"
    assert "|length_error:" in own["signature"]

    (row,) = compare_files(a, b, options).itertuples()
    swapped = stats.permutation_test(
        (CLOSE, FURTHER),
        lambda x, y: error(x) - error(y),
        permutation_type="samples",
        n_resamples=4000,
        rng=0,
    )
    assert (row.difference, row.p) == pytest.approx((swapped.statistic, swapped.pvalue), abs=0.02)
    shown = medreport("score", a, "--metrics", METRIC).splitlines()[1]
    assert shown.split()[:2] == ["length_error", f"{own['value']:.4f}"]


def test_it_selects_the_checkpoint_and_the_constant_report(phantoms, tmp_path):
    metric = f"{shutil.copy(FILE, tmp_path)}:LengthError"
    recipe = toys.run_config(train={"select": metric, "epochs": 6}, objective="v")
    progress = train(recipe, 0, *phantoms, tmp_path / "model", toys.workplace(tmp_path))
    errors = [row["val_length_error"] for row in progress.history]
    assert progress.best_epoch - 1 == np.argmin(errors) != np.argmax(errors)

    train(
        toys.run_config("constant", train={"select": metric}),
        0,
        *phantoms,
        tmp_path / "floor",
        toys.workplace(tmp_path),
    )
    (tmp_path / FILE.name).unlink()  # a model does without it
    chosen, studies = load_model(tmp_path / "floor")[0].parts.assets["report"], phantoms[0]
    true = np.array([len(each[0].split()) for each in studies.loc[studies["split"] == "val", "reports"]])
    assert error(len(chosen.split()), true) < np.median(
        [error(len(each[0].split()), true) for each in studies["reports"]]
    )


def test_as_a_reward_it_is_earned_as_its_negative():
    sample = Sample((), np.array(toys.VOCABULARY.encode([*"abc"])), ["a b c"], None)
    course = TrainingData(SimpleNamespace(samples=[sample], device="cpu"), None, None, 1, None, None)
    reward = make_reward({METRIC: 2.0}, toys.VOCABULARY, course)
    assert reward([Report("c b a"), Report("a")], [sample] * 2) == pytest.approx(
        [0, -2 * 2 / 4]
    )  # with the end


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("class Mine: pass", "subclass"),
        ("class Mine(Metric):\n def statistics(self, p, r): return [1]", "for each of 40 studies"),
        ("class Mine(Metric):\n def statistics(self, p, r): return [None] * len(p)", "finite number"),
        ("class Mine(Metric):\n def statistics(self, p, r): return [[1, 2]] * len(p)", "Mine.score"),
        ("class Mine(Metric):\n titles = classmethod(lambda _: {'mine': '', 'cider': ''})", "built-in name"),
    ],
)
def test_a_faulty_one_is_refused(body, message, tmp_path):
    (tmp_path / "mine.py").write_text(f"from medreport.metrics.base import Metric\n{body}")
    with pytest.raises(MedreportError, match=message):
        score_file(predictions(tmp_path / "a.csv", CLOSE), Options(metrics=[f"{tmp_path / 'mine.py'}:Mine"]))


@pytest.mark.integration
def test_it_reaches_the_tables_the_page_and_mlflow(tmp_path, monkeypatch, capsys):
    project = Project(tmp_path / "project")
    monkeypatch.chdir(project.folder)
    shutil.copy(FILE, ".")
    metric = "length_error.py:LengthError"
    project.keep("constant", "baseline", "tailored_decoder")
    project.edit({"datasets.demo.studies": 80, "train": {"epochs": 2, "select": metric}})
    project.edit({"scoring": QUICK | {"metrics": ["bleu", metric]}})
    run_pipeline()
    assert "Length" in capsys.readouterr().out

    results = pd.read_csv("reports/demo/results.csv").query("split == 'test' and subset == 'all'")
    errors = results[results["metric"] == "length_error"].set_index("experiment")["value"]
    assert "length_error_p_vs_baseline" in set(results["metric"])
    table = Path("reports/demo/tables/all_experiments.md").read_text()
    assert f"**{errors.min():.3f}" in table
    assert f"**{errors.max():.3f}" not in table
    assert "Length error" in table
    assert "Length error" in Path("reports/demo/index.html").read_text()
    assert "length_error" in json.loads(Path("reports/demo/metrics/baseline.json").read_text())
    (run,) = project.runs(experiment="baseline")
    assert run.data.metrics["test.strict.length_error"] == pytest.approx(errors["baseline"])
    assert {"val_length_error", "test.strict.length_error_shuffled"} <= run.data.metrics.keys()
    assert run.data.tags["library.numpy"] == np.__version__
