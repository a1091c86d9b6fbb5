import numpy as np
import pandas as pd
import pytest

from medreport.metrics.labelling.attributes import findings_of
from medreport.metrics.selection import language_score
from medreport.metrics.standalone import Options, score_file

EFFUSION, ATELECTASIS = "Pleural Effusion", "Atelectasis"


@pytest.mark.parametrize(
    ("report", "expected"),
    [
        ("No left effusion. The heart is normal.", {}),
        ("Small left pleural effusion.", {EFFUSION: "left mild"}),
        ("The effusion on the right is large.", {EFFUSION: "right severe"}),
        ("Small left and moderate right effusions.", {EFFUSION: "left mild moderate right"}),
        (
            "Left basal atelectasis and a tiny right effusion.",
            {ATELECTASIS: "left lower", EFFUSION: "mild right"},
        ),
        (
            "Opacity at the right apex with a left effusion.",
            {"Lung Opacity": "right upper", EFFUSION: "left"},
        ),
        ("No right pneumothorax, but bibasilar atelectasis.", {ATELECTASIS: "left lower right"}),
        ("The heart is mildly enlarged.", {"Cardiomegaly": "mild"}),
        ("The heart is large.", {"Cardiomegaly": ""}),
        ("Mild scoliosis and a right effusion.", {EFFUSION: "right"}),
        ("A 1.5 cm nodule in the RUL.", {"Lung Lesion": "moderate right upper"}),
        ("Left catheter with its tip 4 cm above the carina.", {"Support Devices": "left"}),
        ("History: left pneumonia. Findings: Right effusion.", {EFFUSION: "right"}),
    ],
)
def test_each_finding_gets_its_own_words(report, expected):
    assert {name: " ".join(sorted(each.attributes)) for name, each in findings_of(report).items()} == expected


@pytest.mark.parametrize(
    ("written", "f1", "false"),
    [
        ("There is a trace effusion on the left.", 1, 0),
        ("Left effusion.", 4 / 5, 0),
        ("Large left effusion.", 2 / 3, 0),
        ("Small right effusion.", 0, 1),
        ("Small left effusion. Cardiomegaly.", 2 / 3, 1 / 2),
        ("Possible small left effusion.", 2 / 3, np.nan),
        ("No small left pleural effusion.", 0, np.nan),
    ],
)
def test_against_a_small_left_effusion(written, f1, false):
    scores = [language_score(name, [["Small left pleural effusion."]], [written]) for name in NAMES]
    assert scores == pytest.approx([f1, false], nan_ok=True)


NAMES = ("finding_f1", "false_findings")


def test_a_constant_normal_report_earns_nothing_and_unlike_rare_findings_do_not_match():
    assert language_score("finding_f1", [["Lungs are clear."]] * 9 + [["Edema."]], ["No edema."] * 10) == 0
    assert language_score("finding_f1", [["Lungs are clear."]], ["No edema."]) == 1
    assert language_score("finding_f1", [["Emphysema."]], ["Hiatal hernia."]) == 0
    assert language_score("finding_f1", [["Left edema.", "Right edema."]], ["Right edema."]) == 1


def test_reports_that_it_cannot_read_get_no_score(tmp_path, caplog):
    texts = ["Kleiner Erguss links.", "Unauffälliger Befund."]
    pd.DataFrame({"id": [1, 2], "reference": texts, "prediction": texts}).to_csv(
        tmp_path / "p.csv", index=False
    )
    found = score_file(tmp_path / "p.csv", Options(metrics=["finding_f1", "bleu"], resamples=0))
    assert "finding_f1" not in set(found["metric"])
    assert "chest X-ray reports in English" in caplog.text
