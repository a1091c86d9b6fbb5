import json

import pytest

from medreport.metrics.protocols import R2GenProtocol, r2gen_vocabulary, r2gen_words, strict_words


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("A 1.5 cm X-ray spot,left.No. 2.", "a 1.5 cm x ray spot left no 2"),
        ("Сердце: НЕ увеличено.", "сердце не увеличено"),
        ("हृदय सामान्य है।", "हृदय सामान्य है"),
        ("心影正常。", "心 影 正 常"),
        ("E\u0301pan\u00adchement", "épanchement"),
    ],
)
def test_strict_keeps_the_words_of_any_script(text, words):
    assert strict_words(text) == words.split()


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("1. Big heart.. 2. A 1.5 cm spot and/or X-ray.", "big heart . a 15 cm spot andor x-ray ."),
        ("Seen at T11. Stable", "seen at t1stable ."),
        ("one. . a <unk> [two].", "one . . a <unk> two ."),
        (" ", ""),
    ],
)
def test_r2gen_cleans_with_its_oddities(text, words):
    assert r2gen_words(text) == words.split()


def test_r2gen_cuts_references_only_and_hides_rare_words():
    protocol = R2GenProtocol(4, r2gen_vocabulary(["a b.", "a b.", "rare"], min_count=2))
    assert protocol.reference("A rare b a.") == "a <unk> b"
    assert protocol.prediction("a <unk> b a.") == "a <unk> b a ."


def test_r2gen_vocabulary_of_iu_has_its_published_size(shared_data):
    studies = json.loads((shared_data / "iu_xray_r2gen" / "annotation.json").read_text())["train"]
    assert len(r2gen_vocabulary([study["report"] for study in studies], 3)) == 759
