import pandas as pd
import pytest
from PIL import Image

from medreport.metrics.labellers import get_labeller
from medreport.reporting.page.cases import FindingMarker, Overlay, ShownStudy, build_case, choose_studies
from medreport.reporting.table import ExperimentInfo

A, B, C = (ExperimentInfo(name, name, ()) for name in "ABC")
PICTURE = Image.new("L", (8, 8))
RULES = FindingMarker(get_labeller("rules"), "negative")


def study(*references):
    return ShownStudy("s", "abnormal", list(references), ["frontal"], [PICTURE])


@pytest.fixture
def studies(tmp_path):
    PICTURE.save(tmp_path / "zqx.png")
    columns = {"id": [f"s{n}" for n in range(30)], "normal": pd.array([n > 5 for n in range(30)], "boolean")}
    lists = {"images": [str(tmp_path / "zqx.png")], "views": [""], "reports": ["Clear."]}
    return pd.DataFrame(columns | {name: [value] * 30 for name, value in lists.items()})


def test_cases_follow_the_seed_and_not_the_tables_order(studies):
    def ids(table, count, seed):
        return [each.id for each in choose_studies(table, count, seed)]

    kinds = "".join(each.kind[0] for each in choose_studies(studies, 11, 0))
    assert kinds == "aanaanaannn"
    assert ids(studies, 6, 0) == ids(studies[::-1], 9, 0)[:6] != ids(studies, 6, 1)
    assert len(set(ids(studies.assign(normal=pd.array([None] * 30, "boolean")), 99, 0))) == 30


def test_a_lost_image_leaves_the_case_and_stays_out_of_the_log(studies, tmp_path, caplog):
    (tmp_path / "zqx.png").unlink()
    assert choose_studies(studies, 1, 0)[0].images == []
    assert "image missing" in caplog.text
    assert "zqx" not in caplog.text


def test_findings_are_correct_missed_or_invented_and_a_denial_is_none_of_them():
    reference = study("The heart is enlarged. There is a small pneumothorax. No edema.")
    text = "mild cardiomegaly. no pneumothorax. there is a left pleural effusion."
    case = build_case(reference, {A: text, B: "lungs are clear.", C: "Lungs are clear."}, {A: None}, RULES)
    assert [each.mark for each in case.references[0]] == ["finding", "finding", ""]
    (report,), (shared,) = case.featured, case.others
    assert [each.mark for each in report.sentences] == ["correct", "", "invented"]
    assert dict(report.findings) == {
        "correct": "Cardiomegaly",
        "missed": "Pneumothorax",
        "invented": "Pleural Effusion",
    }
    assert shared.authors == ["B", "C"]
    assert shared.findings == [("missed", "Cardiomegaly"), ("missed", "Pneumothorax")]


def test_a_finding_needs_half_of_the_references_and_doubt_follows_the_scoring():
    references = ["Cardiomegaly. Edema.", "Cardiomegaly. Possible pneumonia.", "Possible pneumonia."]
    assert RULES.true_findings(references) == {"Cardiomegaly"}
    assert FindingMarker(get_labeller("rules"), "positive").true_findings(references) == {
        "Cardiomegaly",
        "Pneumonia",
    }


def test_a_map_of_other_words_is_never_pinned_to_the_scored_sentences():
    overlay = Overlay("One. Two.", PICTURE, [PICTURE] * 2)
    case = build_case(study("x"), {A: "one. two.", B: "one. three."}, {A: overlay, B: overlay}, RULES)
    same, other = case.featured
    assert ([bool(each.overlay) for each in same.sentences], same.regenerated) == ([True, True], "")
    assert ([bool(each.overlay) for each in other.sentences], other.regenerated) == (
        [False, False],
        "One. Two.",
    )
