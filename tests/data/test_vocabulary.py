import pandas as pd
import pytest

from medreport.data.vocabulary import END, START, UNK, Vocabulary, frequent_words
from medreport.data.vocabulary_builder import build_vocabulary, tokenise
from medreport.errors import MedreportError


@pytest.mark.parametrize(
    ("report", "tokens"),
    [
        ("Heart NORMAL.Lungs clear", "heart normal . lungs clear ."),
        ("A 1.5 cm nodule, left-sided (new)... Stable?", "a 1.5 cm nodule left-sided new . stable ."),
        ("1. No effusion.\r\n2. Scar and/or\tfluid.", "no effusion . scar and/or fluid ."),
        ("Seen on ___. ", "seen on ."),
        ("E\u0301panchement à droite. Сердце в норме.", "épanchement à droite . сердце в норме ."),
        ("हृदय सामान्य है।", "हृदय सामान्य है ."),
        ("心影正常。", "心 影 正 常 ."),
        (" . ", ""),
    ],
)
def test_tokens(report, tokens):
    assert tokenise(report) == tokens.split()


@pytest.mark.parametrize("text", ["a 1.5 cm nodule. no left-sided effusion.", "心影正常."])
def test_decoding_gives_the_sentences_back(text):
    vocabulary = Vocabulary(frequent_words([tokenise(text)], 1), 60)
    assert vocabulary.decode(vocabulary.encode(tokenise(text))) == text


def test_only_a_whole_report_gets_an_end():
    vocabulary = Vocabulary(["a"], max_length=3)
    assert vocabulary.encode(["a", "b"]) == [START, 4, UNK, END]
    assert vocabulary.encode(["a"] * 3) == [START, 4, 4, 4]


def test_the_vocabulary_comes_from_the_training_split(tmp_path):
    reports = [["clear clear rare", "clear lungs lungs"], ["leak leak"], ["leak leak"]]
    studies = pd.DataFrame({"id": list("abc"), "split": ["train", "val", "test"], "reports": reports})
    build_vocabulary(studies, tmp_path / "text", min_count=2, max_length=9)
    assert Vocabulary.load(tmp_path / "text" / "vocabulary.json").tokens[4:] == ["clear", ".", "lungs"]
    with pytest.raises(MedreportError, match="min_count"):
        build_vocabulary(studies, tmp_path / "text", min_count=9, max_length=9)
