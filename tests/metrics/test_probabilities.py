import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import f1_score, roc_auc_score

from medreport.metrics.evaluation.config import ScoringConfig
from medreport.metrics.evaluation.results import score_runs
from medreport.metrics.probabilities import auc

WORDING = {1: "There is {}.", -1: "There may be {}.", 0: "No {}."}
NAMES = ["Cardiomegaly", "Atelectasis"]


def scored(truth, said, metric, **columns):
    """By metric and class."""

    def write(row):
        return " ".join(["The trachea is midline.", *map(str.format, map(WORDING.get, row), NAMES)])

    ids, references = [f"{n:03}" for n in range(len(truth))], [[write(row)] for row in truth]
    studies = pd.DataFrame({"id": ids, "split": "val", "reports": references})
    run = pd.DataFrame({"id": ids, "reference": references, "prediction": map(write, said), **columns})
    scoring = ScoringConfig(metrics=(metric,), protocols=("strict",), resamples=100)
    results = score_runs(
        {("a", 0, "val"): run}, studies, scoring, labeller="rules", r2gen_max_length=60, r2gen_min_count=3
    )
    return results[results["subset"] == "all"].set_index(["metric", "class"])


def test_auc_is_scikit_learns_with_ties_and_resampling_weights():
    rng = np.random.default_rng(0)
    truth, weights = rng.integers(2, size=50), rng.integers(3, size=(4, 50))
    chances = (truth + rng.normal(size=50)).round()
    expected = [roc_auc_score(truth, chances, sample_weight=row) for row in weights]
    assert auc(chances, truth, weights) == pytest.approx(expected)


def test_the_mean_auc_is_of_the_findings_that_occur_and_bins_hold_their_studies():
    rng = np.random.default_rng(0)
    chances = rng.random((200, 2))
    truth = (rng.random((200, 2)) < chances) * rng.choice([1, -1], (200, 2))
    given = [dict(zip(NAMES, row, strict=True)) | {"No Finding": row[0], "Edema": 0.2} for row in chances]
    found = scored(truth, truth, "finding_auc", probabilities=given)
    mean = found.loc["finding_auc", ""]
    assert mean["low"] < mean["value"] == pytest.approx(roc_auc_score(truth != 0, chances))
    inside = (chances[:, 1] >= 0.25) & (chances[:, 1] < 0.5)
    values = found["value"].xs("Atelectasis", level="class")
    assert values["finding_probability_bin4"] == pytest.approx(chances[inside, 1].mean())
    assert values["finding_frequency_bin4"] == pytest.approx((truth[inside, 1] != 0).mean())
    assert values["finding_cases"] == (truth[:, 1] != 0).sum()


def test_hedged_f1_counts_a_suspicion_on_both_sides():
    truth, said = np.random.default_rng(0).integers(-1, 2, (2, 100, 2))
    found = scored(truth, said, "clinical")["value"]

    def macro(present):
        sides = (np.column_stack([present(each), ~each.any(1)]) for each in (truth, said))
        return f1_score(*sides, average=None).sum() / 14

    assert found["clinical_f1_macro_hedged", ""] == pytest.approx(macro(lambda labels: labels != 0))
    assert found["clinical_f1_macro", ""] == pytest.approx(macro(lambda labels: labels == 1))


def test_the_calibration_error_is_the_mean_gap_in_the_bins():
    truth = np.array([[1, 0]] * 3 + [[0, 0]] * 7)
    given = [{"Cardiomegaly": 0.9 if row < 4 else 0.2} for row in range(10)]
    found = scored(truth, truth, "finding_auc", probabilities=given)["value"]
    assert found["finding_calibration_error", ""] == pytest.approx(0.4 * (0.9 - 3 / 4) + 0.6 * (0.2 - 0))


def test_a_baseline_with_probabilities_gives_one_test_for_the_mean_and_one_for_each_class():
    rng = np.random.default_rng(0)
    ids, references = list(map(str, range(30))), [["Cardiomegaly."], ["Atelectasis."], ["Clear lungs."]] * 10
    run = pd.DataFrame({"id": ids, "reference": references, "prediction": "Clear lungs."})
    runs = {
        (name, 0, "val"): run.assign(
            probabilities=[dict(zip(NAMES, rng.random(2), strict=True)) for _ in ids]
        )
        for name in ("a", "baseline")
    }
    studies = pd.DataFrame({"id": ids, "split": "val", "reports": references})
    scoring = ScoringConfig(metrics=("finding_auc",), protocols=("strict",), resamples=100)
    results = score_runs(runs, studies, scoring, labeller="rules", r2gen_max_length=60, r2gen_min_count=3)
    assert list(results.query("metric == 'finding_auc_p_vs_baseline'")["class"]) == [*NAMES, ""]
