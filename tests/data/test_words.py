"""Reports in other languages, from their tokens to a trained model and its scores."""

from pathlib import Path

import jieba
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pycocoevalcap.bleu.bleu import Bleu

import medreport
from medreport.data.demo import write_demo
from medreport.data.languages import are_english
from medreport.data.vocabulary import Vocabulary, WrittenVocabulary
from medreport.data.vocabulary_builder import build_vocabulary
from medreport.data.words import get_splitter, join_tokens, written_tokens
from medreport.errors import MedreportError
from medreport.project.publish import export

CHINESE = [
    "甲状腺大小形态正常，实质回声均匀。CDFI：未见异常血流信号。",
    "左叶可见低回声结节，大小约_2DS_，边界清晰；峡部厚_SCM_。双侧颈部未见肿大淋巴结。",
]
REPORTS = {
    "Chinese": CHINESE,
    "Japanese": [
        "両肺野に異常陰影を認めません。心胸郭比は４８％です。",
        "右下肺野にスリガラス影、\u3000ｶﾃｰﾃﾙあり。\n胸水なし。",
    ],
    "Spanish": [
        "¿Neumonía? Índice cardiotorácico (ICT) normal; senos costofrénicos libres, sin derrame pleural.",
        "Nódulo de 1,5 cm en el lóbulo superior derecho: se recomienda TC. ¡Urgente!",
    ],
    "German": [
        "Herzgröße normal, z. B. kein Erguss bzw. kein Pneumothorax. Zwerchfell beidseits glatt begrenzt.",
        "V. a. Infiltrat rechts basal (DD: Atelektase). ZVK-Spitze in Projektion auf die V. cava superior.",
    ],
    "Hindi": ["फेफड़े साफ़ हैं। हृदय का आकार सामान्य है।", "दाहिनी ओर हल्का बहाव है।"],
}


def vocabulary_of(reports, folder, words="auto"):
    table = pd.DataFrame({"id": map(str, range(len(reports))), "reports": [[text] for text in reports]})
    return build_vocabulary(table.assign(split="train"), folder / "text", min_count=1, words=words)


@pytest.mark.parametrize("words", ["auto", "jieba"])
@pytest.mark.parametrize("language", REPORTS)
def test_a_stored_vocabulary_spells_its_reports_to_the_character(tmp_path, language, words):
    built = vocabulary_of(REPORTS[language], tmp_path, words)
    stored = Vocabulary.load(tmp_path / "text" / "vocabulary.json")
    assert stored.splitter is None
    for report in REPORTS[language]:
        assert stored.for_reading(stored.decode(built.encode_text(report))) == report
        assert stored.decode(stored.encode_text(report)) == stored.decode(stored.token_ids(report)) == report


@settings(derandomize=True, max_examples=200, deadline=None)
@given(
    st.text("aÄ1_.,-'(。甲カ\u0301\u3000 ").map(lambda text: " ".join(filter(None, text.split(" "))).strip())
)
def test_written_tokens_lose_nothing(text):
    assert (
        join_tokens(written_tokens(text)) == join_tokens(written_tokens(text, get_splitter("jieba"))) == text
    )


def test_words_and_placeholders_stay_whole():
    assert written_tokens("厚_SCM_，V. cava 1,5 cm") == [
        "厚",
        "_SCM_",
        "，",
        "V",
        ".",
        " cava",
        " 1,5",
        " cm",
    ]
    assert written_tokens("甲状腺厚_SCM_。", get_splitter("jieba")) == ["甲状腺", "厚", "_SCM_", "。"]
    assert written_tokens("फेफड़े साफ़") == [" फेफड़े", " साफ़"]


def test_english_keeps_the_papers_tokens_unless_it_is_told_otherwise(tmp_path):
    reports = ["The lungs are clear, without PTX. " * 5]
    assert vocabulary_of(reports, tmp_path).tokens[4:] == [
        ".",
        "are",
        "clear",
        "lungs",
        "ptx",
        "the",
        "without",
    ]
    assert {",", " PTX"} < set(vocabulary_of(reports, tmp_path, "written").tokens)


def test_terse_english_is_english_and_terse_german_is_not():
    assert are_english(["No acute cardiopulmonary abnormality.", "Benign. BI-RADS 2.", "Normal fundus."] * 9)
    assert are_english(["Known Sjögren syndrome."])
    assert not are_english(["Herz normal, kein Erguss.", "Infiltrat rechts."] * 9)


def test_fine_tuning_finds_the_papers_words_among_written_ones():
    papers, written = Vocabulary(["edema", ".", "肺"], 9), WrittenVocabulary([], 9, "written")
    assert [written.respell(token, papers) for token in papers.tokens[3:]] == ["<unk>", " edema", ".", "肺"]
    assert papers.respell(" edema", written) == "edema"


@pytest.mark.parametrize("protocol", ["strict", "raw"])
def test_bleu_with_jieba_equals_pycocoevalcaps_on_text_that_jieba_has_split(protocol):
    references = ["甲状腺大小形态正常，实质回声均匀，未见明显结节。", "双侧颈部未见肿大淋巴结，气管居中。"]
    predictions = ["甲状腺大小形态正常，实质回声不均，未见结节。", "双侧颈部未见肿大淋巴结。"]

    def split(texts):
        keeps = (lambda word: True) if protocol == "raw" else str.isalnum
        return {n: [" ".join(filter(keeps, jieba.cut(text)))] for n, text in enumerate(texts)}

    scores = medreport.score(predictions, references, metrics="bleu", protocol=protocol, words="jieba")
    expected, _ = Bleu(4).compute_score(split(references), split(predictions), verbose=0)
    assert scores["bleu4"] == pytest.approx(expected[3], abs=1e-6)
    assert f"|words:jieba-{jieba.__version__}|" in scores.signature


def test_a_users_function_splits_for_scores_and_its_mistakes_are_named(tmp_path):
    file = tmp_path / "mine.py"
    file.write_text(
        "import re\ndef pairs(text): return re.findall('..?', text)\ndef wrong(text): return text\n"
    )
    scores = medreport.score(["甲乙丙丁"], ["甲乙丁丙"], metrics="bleu", words=f"{file}:pairs")
    assert scores["bleu1"] == pytest.approx(0.5)
    assert "|words:pairs-" in scores.signature
    for words, message in [
        (f"{file}:wrong", "return a list"),
        (f"{file}:pair", "function in"),
        ("mecab", "jieba"),
    ]:
        with pytest.raises(MedreportError, match=message):
            medreport.score(["甲乙"], ["甲乙"], metrics="bleu", words=words)


@pytest.mark.parametrize("language", ["Chinese", "Spanish", "German"])
def test_metrics_for_english_are_left_out_with_the_reason(language):
    scores = medreport.score(REPORTS[language], REPORTS[language])
    assert scores["bleu4"] == pytest.approx(1)
    assert "English" in scores.left_out["meteor"]
    assert "clinical_f1_micro" in scores.left_out
    assert not {"meteor", "clinical_f1_micro"} & set(scores)


@pytest.fixture(scope="module")
def chinese_studies(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chinese")
    write_demo(folder, 40)
    images = sorted(folder.rglob("*.png"))[:40]
    # Without ids, the split would follow the images' paths, which differ from one run to the next.
    rows = [
        {"id": image.stem, "image": str(image), "report": CHINESE[number % 4 > 0]}
        for number, image in enumerate(images)
    ]
    return medreport.ingest(rows, folder / "studies.parquet"), folder


@pytest.mark.parametrize("words", ["auto", "jieba", "mine.py:pairs"])
def test_a_tiny_model_writes_a_chinese_training_report_back(
    chinese_studies, tmp_path, monkeypatch, cli, words
):
    studies, folder = chinese_studies
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text("import re\ndef pairs(text): return re.findall('..?', text)\n")
    entry = {"train": {"epochs": 25, "batch_size": 8}}
    data = {"labeller": "none", "words": words}
    model = medreport.train("baseline", studies, "model", size="tiny", settings=entry, data=data)
    (tmp_path / "mine.py").unlink()  # A stored model needs no splitter to generate.
    image = studies["images"][0][0]
    assert model.generate(image) in CHINESE
    consensus = medreport.load("model", strategy="consensus").generate(image)
    assert set(consensus.split("。")) <= set("".join(CHINESE).split("。"))
    explanation = model.explain(image)
    assert "".join(explanation.sentences) == explanation.report == model.generate(image)

    if words == "mine.py:pairs":
        export(Path("model"), Path("shared"), folder / "studies.parquet", with_text=True)
        assert "| bleu4" in Path("shared/README.md").read_text(encoding="utf-8")
    if words != "auto":
        done = cli("evaluate", "model", folder / "studies.parquet", "--metrics", "bleu", "--json")
        assert ("words:jieba" in done.stdout) if words == "jieba" else ("--words FILE.py:name" in done.stderr)
