import random

import pandas as pd
import pytest
from pycocoevalcap.bleu.bleu import Bleu
from pycocoevalcap.cider.cider import Cider

from medreport.errors import MedreportError
from medreport.metrics.evaluation.config import ScoringConfig
from medreport.metrics.evaluation.results import read_results, score_runs, write_results

FINDINGS = [
    "there is cardiomegaly",
    "there is a pleural effusion",
    "a pneumothorax is seen",
    "both lungs look clear",
]
FAST = ("bleu", "rouge_l", "cider", "clinical", "token_f1")
_rng = random.Random(0)
REPORTS = [f"{FINDINGS[i % 4]}. no edema. view {_rng.choice('abcdef')} was taken." for i in range(60)]
STUDIES = pd.DataFrame(
    {
        "id": [f"{i:03}" for i in range(60)],
        "split": ["val"] * 40 + ["train"] * 20,
        "reports": [[report] for report in REPORTS],
        "normal": pd.array([None, *(i % 4 == 3 for i in range(1, 60))], dtype="boolean"),
        "site": ["north", "south"] * 30,
    }
)
NOISY = [report if i % 3 else REPORTS[i + 1] for i, report in enumerate(REPORTS[:40])]


def run(predictions, **columns):
    val = STUDIES[:40]
    return pd.DataFrame(
        {"id": val["id"], "reference": val["reports"], "prediction": predictions, "cut_off": False, **columns}
    )


def score(runs, labeller="rules", **settings):
    scoring = ScoringConfig(**{"metrics": FAST, "resamples": 200, "by": ("site",)} | settings)
    return score_runs(runs, STUDIES, scoring, labeller=labeller, r2gen_max_length=60, r2gen_min_count=3)


RUNS = {
    ("baseline", 1, "val"): run([REPORTS[3]] * 40),
    ("good", 1, "val"): run(NOISY, teacher_forced=REPORTS[:40]),
    ("good", 2, "val"): run(NOISY)[::-1],
}


@pytest.fixture(scope="module")
def results():
    return score(RUNS)


def values(results, experiment, seed=1, protocol="strict", subset="all", cls=""):
    keys = results[["experiment", "seed", "protocol", "subset", "class"]]
    rows = results[(keys == [experiment, seed, protocol, subset, cls]).all(axis=1)]
    return dict(zip(rows["metric"], rows["value"], strict=True))


def test_subsets_equal_pycocoevalcap_with_the_splits_document_frequencies(results):
    truth = {i: [REPORTS[i].replace(".", "")] for i in range(40)}
    written = {i: [NOISY[i].replace(".", "")] for i in range(40)}
    south = values(results, "good", subset="site=south")
    odd = [{i: side[i] for i in range(1, 40, 2)} for side in (truth, written)]
    assert south["bleu4"] == pytest.approx(Bleu(4).compute_score(*odd, verbose=0)[0][3])
    assert south["cider"] == pytest.approx(Cider().compute_score(truth, written)[1][1::2].mean())
    assert [values(results, "good", subset=each)["studies"] for each in ("normal", "abnormal")] == [10, 29]


def test_floors_and_tests_tell_a_constant_report_from_a_model(results):
    constant, good = values(results, "baseline"), values(results, "good")
    for metric in ("bleu4", "rouge_l", "cider", "clinical_f1_micro"):
        assert constant[f"{metric}_shuffled"] == pytest.approx(constant[metric])
        assert constant[f"{metric}_p_vs_shuffled"] == 1
        assert good[f"{metric}_shuffled"] < good[metric]
        assert max(good[f"{metric}_p_vs_shuffled"], good[f"{metric}_p_vs_baseline"]) < 0.05
        assert f"{metric}_p_vs_baseline" not in constant | values(results, "good", seed=2)
    assert constant["distinct"] == 1 / 40


def test_exposure_bias(results):
    good = values(results, "good")
    assert good["bleu4_teacher_forced"] == pytest.approx(1)
    assert good["exposure_bias_bleu4"] == pytest.approx(1 - good["bleu4"])


def test_the_labeller_sees_sentence_ends_and_five_classes_are_scored(results):
    assert values(results, "good", cls="Cardiomegaly")["clinical_support"] == 10
    assert (
        values(results, "baseline")["clinical5_f1_micro"] == 0 < values(results, "good")["clinical5_f1_micro"]
    )
    after_a_negation = score({("a", 1, "val"): run(["no edema. cardiomegaly."] * 40)})
    assert values(after_a_negation, "a", cls="Cardiomegaly")["clinical_recall"] == 1


def test_row_order_changes_nothing_and_rows_are_unique(results):
    assert values(results, "good", seed=2).items() <= values(results, "good").items()
    assert not results.duplicated(list(results.columns[:7])).any()
    assert results.groupby("protocol")["signature"].nunique().tolist() == [1, 1]


def test_results_survive_their_file_and_a_newer_format_is_refused(results, tmp_path):
    path = tmp_path / "results.csv"
    write_results(results, path)
    pd.testing.assert_frame_equal(read_results(path), results)
    path.write_text(path.read_text().replace("version:1", "version:99"))
    with pytest.raises(MedreportError, match="format 99"):
        read_results(path)


def test_with_a_broken_java_and_no_labeller_their_rows_are_absent(broken_java, caplog):
    results = score(RUNS, labeller="none", metrics=("bleu", "meteor", "clinical"))
    assert caplog.text.count("Java stopped") == 1
    assert {"bleu4", "meteor", "clinical_f1_micro"} & set(results["metric"]) == {"bleu4"}


def test_mistakes_are_named():
    with pytest.raises(MedreportError, match="different studies"):
        score(RUNS | {("short", 1, "val"): run(NOISY)[1:]})
    with pytest.raises(MedreportError, match="Did you mean 'site'"):
        score(RUNS, by=("sites",))
