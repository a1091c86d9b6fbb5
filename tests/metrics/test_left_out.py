"""A score that cannot be right is left out with its reason, and text that cannot be read matches nothing."""

import json

import pandas as pd
import pytest
from sklearn.metrics import f1_score
from trained import medreport as command

import medreport
from medreport.errors import MedreportError
from medreport.metrics.evaluation.config import ScoringConfig
from medreport.metrics.evaluation.results import read_results, score_runs, write_results
from medreport.metrics.labels import get_labels
from medreport.metrics.objective import Objective

TRUE = [
    "No edema. Right basal atelectasis. The heart is normal.",
    "No fracture. Cardiomegaly. Left pleural effusion.",
    "Clear lungs. No effusion.",
    "The lungs show emphysema.",  # abnormal, with no positive class
]
STRIPPED = [text.replace(".", "").lower() for text in TRUE]
CHINESE = ["双肺纹理增多，心影不大。", "左侧少量气胸，肋骨未见骨折。", "主动脉迂曲，膈面光滑。"]
UNRELATED = ["他每天早上去公园跑步。", "这本书的封面是蓝色的。", "明天下午三点开会。"]
CLINICAL = ["clinical_f1_micro", "clinical_f1_macro", "clinical_f1_example", "clinical_f1_macro_hedged"]


def score(predictions, references=TRUE, metrics="rouge,clinical,finding_f1", **options):
    return medreport.score(predictions, references, metrics=metrics, resamples=0, **options)


def pipeline_results(references, runs, **settings):
    """Scores runs as the pipeline does. The training split repeats the references three times."""
    ids = [str(number) for number in range(4 * len(references))]
    splits = ["val"] * len(references) + ["train"] * 3 * len(references)
    studies = pd.DataFrame({"id": ids, "split": splits, "reports": [[text] for text in references] * 4})
    scored = studies[: len(references)].rename(columns={"reports": "reference"})[["id", "reference"]]
    predictions = {(name, 0, "val"): scored.assign(prediction=texts) for name, texts in runs.items()}
    scoring = ScoringConfig(**{"metrics": ("rouge_l", "clinical"), "resamples": 100} | settings)
    return score_runs(predictions, studies, scoring, labeller="rules", r2gen_max_length=60, r2gen_min_count=3)


@pytest.mark.parametrize("side", ["predictions", "references"])
def test_reports_without_full_stops_get_no_clinical_score(side):
    scores = score(**{"predictions": TRUE, "references": TRUE, side: STRIPPED})
    assert scores["rouge_l"] == 1
    assert not [name for name in scores if name.startswith(("clinical", "finding"))]
    assert list(scores.left_out) == [*CLINICAL, "finding_f1"]
    assert all(f"the {side} have no full stops" in reason for reason in scores.left_out.values())


def test_a_last_full_stop_does_not_make_up_for_the_others():
    scores = score([f"{text}." for text in STRIPPED])
    assert list(scores.left_out) == [*CLINICAL, "finding_f1"]


@pytest.mark.parametrize("text", ["no edema large right effusion.", "no acute process stable cardiomegaly."])
def test_a_report_whose_denial_runs_on_is_never_labelled_normal(text):
    with pytest.raises(MedreportError, match="no full stops"):
        medreport.label([text])
    labels = medreport.label([text, *["Clear lungs."] * 10]).drop(columns="id")
    assert labels.notna().any(axis=1).tolist() == [False] + [True] * 10


@pytest.mark.parametrize(
    "text",
    [
        "No sign of edema consolidation or pneumothorax",
        "No tension pneumothorax.",
        "No abnormality of the heart.",
        "Normal study",
        "No interval change.",
        "I cannot see anything wrong with the lungs.",
        "I am unable to give a diagnosis, but the lungs are clear.",
    ],
)
def test_a_short_normal_report_is_labelled_by_itself(text):
    assert medreport.label([text])["No Finding"].tolist() == [1]


def test_a_finding_beside_an_apology_is_read():
    assert medreport.label(["Sorry, the heart is enlarged."])["Cardiomegaly"].tolist() == [1]


def test_bare_verdicts_do_not_make_reports_of_knees_pass_for_chests():
    with pytest.raises(MedreportError, match="recognises 0 of the 2 "):
        medreport.label(["Normal study."] * 8 + ["Fracture of the patella."] * 2)


def test_single_statements_need_no_full_stop():
    statements = ["no pleural effusion or pneumothorax", "cardiomegaly without edema", "no cavitary lesion"]
    assert score(statements, [f"{text}." for text in statements])["clinical_f1_micro"] == 1


def test_asking_only_for_a_score_that_would_be_wrong_is_refused_with_the_reason():
    with pytest.raises(MedreportError, match="predictions have no full stops"):
        score(STRIPPED, metrics="clinical")


def test_the_commands_print_the_reason_in_place_of_the_score(tmp_path, caplog):
    for name, texts in {"a.csv": TRUE, "b.csv": STRIPPED}.items():
        pd.DataFrame({"reference": TRUE, "prediction": texts}).to_csv(tmp_path / name, index=False)
    quick = ["--metrics", "rouge,clinical", "--resamples", 100]
    printed = command("score", tmp_path / "b.csv", "--json", *quick)
    assert "clinical_f1_micro" not in json.loads(printed)
    assert "Clinical scores are left out: the predictions have no full stops" in caplog.text
    compared = command("compare", tmp_path / "a.csv", tmp_path / "b.csv", *quick)
    assert "rouge_l" in compared
    assert "clinical_f1" not in compared
    assert "Clinical scores are left out for B: the predictions have no full stops" in compared


def test_results_keep_the_reason_for_the_one_run_that_lacks_a_score(tmp_path):
    write_results(pipeline_results(TRUE, {"baseline": TRUE, "bare": STRIPPED}), tmp_path / "results.csv")
    results = read_results(tmp_path / "results.csv")
    assert set(results.loc[results["metric"].str.startswith("clinical"), "experiment"]) == {"baseline"}
    reasons = results[results["metric"] == "left_out"]
    assert set(reasons["experiment"]) == {"bare"}
    assert reasons["value"].isna().all()
    assert {cell.split(": ")[0] for cell in reasons["class"]} == set(CLINICAL)
    assert reasons["class"].str.contains("no full stops").all()


@pytest.mark.parametrize(
    "text",
    [
        "Bananas are yellow.",
        "Keine Atelektase, kein Pneumothorax.",
        "",
        "no no no",
        "No.",
        "lung lung lung",
        "I cannot help with reading this chest image.",
        "I’m sorry. A chest radiograph should be read by a doctor.",
        "I can't tell whether this chest film is normal.",
    ],
)
def test_unreadable_predictions_match_nothing(text):
    references = [*TRUE, "Left pneumothorax."]
    scores = score([text] * len(references), references)
    assert [scores[name] for name in [*CLINICAL, "finding_f1"]] == [0] * 5


def test_unreadable_predictions_are_counted_and_short_ones_are_not(caplog):
    scores = score(["Normal study.", "Bananas are yellow."], ["Clear lungs.", "Clear lungs."])
    assert scores["clinical_f1_example"] == 0.5
    assert "cannot read match no finding: 1, the first in row 2" in caplog.text


@pytest.mark.parametrize("name", ["clinical_f1", "finding_f1"])
def test_unreadable_text_earns_no_reward(name):
    objective = Objective(name, labels=get_labels("rules"))
    texts = objective.prepare(["the the of the.", "the heart is normal."], [["Clear lungs."]] * 2)
    assert objective.study_scores(*texts).tolist() == [0, 1]


def test_references_that_are_partly_unreadable_are_no_truth():
    references = [*TRUE, "Großer Pleuraerguss rechts.", "Keine Stauung."]
    scores = score(references, references)
    assert "clinical_f1_micro" not in scores
    assert scores.left_out["clinical_f1_micro"] == "the labeller cannot read 2 of the 6 references"


def test_a_subsets_macro_f1_is_over_its_own_classes():
    sentences = ["Pulmonary edema.", "Cardiomegaly.", "Left pneumothorax.", "Rib fracture."]
    truth = [0, 0, 0, 1, 1, 2, 2, 3]
    said = [0, 0, 0, 1, 2, 2, 0, 3]
    table = {
        "reference": [sentences[each] for each in truth],
        "prediction": [sentences[each] for each in said],
        "site": ["north"] * 3 + ["south"] * 5,
    }
    scores = medreport.score(table, metrics="clinical", by="site", resamples=100)
    south = f1_score(truth[3:], said[3:], labels=[1, 2, 3], average="macro")
    for name in ("clinical_f1_macro", "clinical_f1_macro_hedged"):
        assert [scores[f"{name}[site={site}]"] for site in ("north", "south")] == pytest.approx([1, south])
        assert scores[name] == pytest.approx(f1_score(truth, said, average=None).sum() / 14)
    counts = [scores[f"clinical_classes{part}"] for part in ("", "[site=north]", "[site=south]")]
    assert counts == [14, 1, 3]


def test_the_pipeline_leaves_out_a_protocol_that_destroys_the_text(caplog):
    results = pipeline_results(CHINESE, {"baseline": UNRELATED}, metrics=("rouge_l",))
    assert set(results["protocol"]) == {"strict"}
    (reason,) = results.loc[results["metric"] == "left_out", "class"]
    assert reason.startswith("r2gen: it splits words only at spaces")
    assert "The r2gen protocol is left out" in caplog.text


@pytest.mark.parametrize(
    ("text", "train"),
    [(CHINESE[0], None), ("Лёгкие без теней.", "Clear lungs."), ("Cœur élargi.", "Clear lungs.")],
)
def test_r2gen_is_refused_for_text_that_it_empties(text, train):
    with pytest.raises(MedreportError, match=r"r2gen protocol cannot score.*unrelated reports would match"):
        score([text], [text], "rouge", protocol="r2gen", train=train and [train] * 3)


@pytest.mark.parametrize("text", ["Лёгкие без теней.", "双肺 纹理 增多 心影 不大"])
def test_r2gen_scores_any_script_whose_words_it_knows(text):
    scores = score([text.split()[0]], [text], "rouge", protocol="r2gen", train=[text] * 3)
    assert 0 < scores["rouge_l"] < 1


def test_a_metric_for_english_is_left_out_for_another_script():
    scores = score(CHINESE, CHINESE, "rouge,rexrank_bleu2")
    assert "rexrank_bleu2" not in scores
    assert "script" in scores.left_out["rexrank_bleu2"]


def test_the_reason_for_a_missing_meteor_is_stored(broken_java):
    results = pipeline_results(TRUE, {"baseline": TRUE}, metrics=("rouge_l", "meteor"), protocols=("strict",))
    assert results["class"].str.startswith("meteor: Java stopped").sum() == 1
