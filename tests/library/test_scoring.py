import json

import numpy as np
import pandas as pd
import pytest
from pycocoevalcap.bleu.bleu import Bleu
from trained import medreport as command

import medreport
from medreport.errors import MedreportError

REFERENCES = [
    "the heart is mildly enlarged .",
    "the lungs are clear today .",
    "small left pleural effusion .",
]
PREDICTIONS = ["the heart is mildly enlarged today .", "the lungs are clear .", ""]
QUICK = {"metrics": "bleu,clinical", "resamples": 100, "protocol": "raw"}
IDS = ["c", "a", "b"]


def test_lists_score_as_coco_does_and_as_the_command_does(tmp_path):
    scores = medreport.score(predictions=PREDICTIONS, references=REFERENCES, **QUICK)
    texts = ({n: [text] for n, text in enumerate(each)} for each in (REFERENCES, PREDICTIONS))
    assert scores["bleu4"] == pytest.approx(Bleu(4).compute_score(*texts, verbose=0)[0][3], abs=1e-6)
    pd.DataFrame({"prediction": PREDICTIONS, "reference": REFERENCES}).to_csv(
        file := tmp_path / "p.csv", index=False
    )
    flags = [word for name, value in QUICK.items() for word in (f"--{name}", value)]
    assert scores == json.loads(command("score", file, "--json", *flags)) == medreport.score(file, **QUICK)
    assert "protocol:raw" in scores.signature
    assert scores.table.query("metric == 'bleu4' and subset == 'all'")["high"].notna().all()


@pytest.mark.parametrize(
    "given",
    [
        (np.array(PREDICTIONS), tuple(REFERENCES)),
        (iter(PREDICTIONS), [[text] for text in REFERENCES]),
        ([*PREDICTIONS[:2], None], pd.Series(REFERENCES)),
        (PREDICTIONS, pd.Series(REFERENCES, [7, 3, 9])),
        (dict(zip(IDS, PREDICTIONS, strict=True)), dict(zip(IDS[::-1], REFERENCES[::-1], strict=True))),
        (pd.Series(PREDICTIONS)[::-1], pd.Series(REFERENCES)),
        (pd.Series(PREDICTIONS, [0, 0, 1]), pd.Series(REFERENCES, [0, 0, 1])),
        (pd.DataFrame({"id": IDS, "prediction": PREDICTIONS, "reference": REFERENCES}).set_index("id"),),
        ([{"generated": p, "target": r} for p, r in zip(PREDICTIONS, REFERENCES, strict=True)],),
    ],
)
def test_every_form_gives_the_same_score(given):
    expected = medreport.score(PREDICTIONS, REFERENCES, **QUICK)["bleu4"]
    assert medreport.score(*given, **QUICK)["bleu4"] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("given", "options", "message"),
    [
        ((PREDICTIONS[:2], REFERENCES), {}, "2 in predictions, 3 in references"),
        (([*PREDICTIONS, ""], REFERENCES), {}, "4 in predictions, 3 in references"),
        ((PREDICTIONS,), {}, "references"),
        (("the lungs are clear", REFERENCES), {}, "in a list"),
        (([], []), {}, "is empty"),
        ((set(PREDICTIONS), REFERENCES), {}, "not set"),
        (({"a": "x"}, {"b": "x"}), {}, "ids differ"),
        ((PREDICTIONS, REFERENCES), {"resample": 5}, "Did you mean 'resamples'"),
    ],
)
def test_mistakes_are_named(given, options, message):
    with pytest.raises(MedreportError, match=message):
        medreport.score(*given, **QUICK | options)


def test_a_dataframes_cells_may_be_arrays_numbers_dates_or_missing():
    table = pd.DataFrame(
        {
            "id": np.arange(3.0),
            "prediction": pd.array([*PREDICTIONS[:2], pd.NA], dtype="string"),
            "reference": [np.array([text]) for text in REFERENCES],
            "day": pd.to_datetime(["2024-02-01", "2024-02-01", None]),
        }
    )
    scores = medreport.score(table, by="day", **QUICK)
    assert scores["bleu4"] == pytest.approx(medreport.score(PREDICTIONS, REFERENCES, **QUICK)["bleu4"])
    assert (scores["studies[day=2024-02-01]"], scores["studies[day=(blank)]"]) == (2, 1)


def test_the_functions_take_a_files_encoding(tmp_path):
    file = tmp_path / "p.csv"
    file.write_text("reference,prediction\nLarge effusion.,Large effusion.\n", encoding="cp037")
    assert medreport.score(file, metrics="rouge", encoding="cp037")["rouge_l"] == 1
    assert medreport.compare(file, file, metrics="rouge", encoding="cp037").loc["rouge_l", "b"] == 1
    assert medreport.label(file, column="prediction", encoding="cp037")["Pleural Effusion"].tolist() == [1]


def test_compare_is_a_less_b():
    gaps = medreport.compare(REFERENCES, PREDICTIONS, REFERENCES, **QUICK)
    expected = 1 - medreport.score(PREDICTIONS, REFERENCES, **QUICK)["bleu4"]
    assert gaps.loc["bleu4", "difference"] == pytest.approx(expected, abs=1e-6)


def test_every_report_gets_a_row_of_labels_in_order():
    reports = ["No effusion.", "", "Possible effusion.", "Large effusion.", ""]
    assert medreport.label(reports)["Pleural Effusion"].fillna(9).tolist() == [0, 9, -1, 1, 9]
    assert list(medreport.label(dict(zip(IDS, REFERENCES, strict=True)))["id"]) == IDS
    column = pd.Series(reports[:3], [8, 2, 5])
    assert list(medreport.label(column).index) == [8, 2, 5]  # so that it joins its DataFrame
