import json

import pandas as pd
import pytest
from trained import medreport as command

from medreport.errors import MedreportError
from medreport.metrics.evaluation.predictions import read_predictions
from medreport.metrics.standalone import Options, compare_files, score_file

HEADER = "id,reference,prediction\n"
QUICK = Options(metrics=["bleu", "rouge_l", "cider"], resamples=200)


@pytest.fixture
def write(tmp_path):
    def write(text, name="p.csv"):
        (tmp_path / name).write_text(text, encoding="utf-8")
        return tmp_path / name

    return write


def scores(path, options=QUICK):
    return dict(score_file(path, options).query("subset == 'all'")[["metric", "value"]].to_numpy())


@pytest.mark.parametrize(
    "text",
    [
        HEADER + "1,a b,x\n1,c d,x\n",
        HEADER + "1,\"['a b', 'c d']\",x\n",
        HEADER + "1,['a b' 'c d'],x\n",
        '{"id": 1, "reference": ["a b", "c d"], "prediction": "x"}\n',
    ],
)
def test_several_references_however_they_are_written(write, text):
    assert read_predictions(write(text))["reference"].tolist() == [["a b", "c d"]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"protocol": "strikt"}, "Did you mean 'strict'"),
        ({"uncertain": "maybe"}, "negative"),
        ({"resamples": 5}, "at least 100"),
        ({"r2gen_min_count": 0}, "at least 1"),
        ({"labeler": "none"}, "Did you mean 'labeller'"),
    ],
)
def test_a_bad_option_is_refused(options, message):
    with pytest.raises(MedreportError, match=message):
        Options(**options)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (HEADER, "no studies"),
        ("id,reference\n1,a\n", "no column named 'prediction'"),
        (HEADER + "1,a,x\n1,a,y\n", "rows 2, 3: one id has more than one prediction"),
        (HEADER + "1,a,x\n2,,y\n", "row 3: the reference is empty"),
        (HEADER + ",a,x\n", "row 2: the id is empty"),
        pytest.param(HEADER + f"1,a,{'xx ' * 2001}\n", "more than 2000 words", id="long"),
    ],
)
def test_a_bad_file_is_refused(write, text, message):
    with pytest.raises(MedreportError, match=message):
        score_file(write(text), QUICK)


def test_records_on_one_line_stay_apart(write):
    records = [json.dumps({"id": i, "reference": "a", "prediction": f"p{i}"}) for i in range(3)]
    assert read_predictions(write(" ".join(records)))["prediction"].tolist() == ["p0", "p1", "p2"]


def test_references_join_by_id_and_none_may_be_missing(write):
    predictions = write("id,prediction\n1,a b\n2,c d\n")
    options = Options(metrics=["rouge"], references=write("id,reference\n2,c d\n1,a b\n", "r.csv"))
    assert scores(predictions, options)["rouge_l"] == 1
    write("id,reference\n3,c d\n1,a b\n", "r.csv")
    with pytest.raises(MedreportError, match=r"\(row 3\) missing from .*\(row 2\) missing from"):
        score_file(predictions, options)


def test_an_empty_prediction_counts_and_is_announced(write, caplog):
    assert scores(write(HEADER + "1,a b,a b\n2,c d,\n"))["rouge_l"] == 0.5
    assert "1 of 2 predictions are empty" in caplog.text


def test_one_row_has_no_cider_and_says_why(write, caplog):
    path = write(HEADER + "1,a b c d,a b c d\n")
    assert scores(path)["bleu4"] == pytest.approx(1)
    assert "cider" not in scores(path)
    assert "CIDEr is left out" in caplog.text
    with pytest.raises(MedreportError, match="None of the metrics"):
        score_file(path, Options(metrics=["cider"]))


def test_r2gen_signs_whether_it_had_a_vocabulary(write):
    path, train = write(HEADER + "1,a odd,a rare\n"), write("report\na a\na\na\n", "t.csv")
    for reports, size, rouge in ((None, "none", 2 / 3), (train, 2, 1)):
        options = Options("r2gen", ["rouge"], train=reports)
        assert f"vocabulary:{size}|" in score_file(path, options)["signature"][0]
        assert scores(path, options)["rouge_l"] == pytest.approx(rouge)


def test_token_f1_clips_and_pools(write):
    train = write("report\na a a b b c d e f g h\n", "t.csv")
    path = write(HEADER + "1,a b c,a a c z\n2,a d,b\n")
    results = score_file(path, Options(metrics=["token_f1"], train=train)).set_index(["class", "metric"])[
        "value"
    ]
    assert results["top 1/8", "token_f1_frequent"] == pytest.approx(2 * 1 / (2 + 2))
    assert results["top 1/8", "token_f1_infrequent"] == pytest.approx(2 * 1 / (3 + 3))
    assert results["top 1/4", "token_f1_frequent"] == pytest.approx(2 * 1 / (3 + 3))


def test_a_labeller_that_cannot_read_the_reports_gives_no_score(write, monkeypatch):
    monkeypatch.setenv("PATH", "")
    path = write(HEADER + "1,красный дом,дом\n2,синий кот,кот\n")
    assert {"bleu1", "clinical_f1_micro"} & set(scores(path, Options())) == {"bleu1"}
    with pytest.raises(MedreportError, match="recognises 0 of"):
        score_file(path, Options(labeller="rules"))


def test_compare(write):
    good = write(HEADER + "".join(f"{i},a w{i},a w{i}\n" for i in range(20)), "a.csv")
    poor = write(HEADER + "".join(f"{i},A w{i}.,a z\n" for i in reversed(range(20))), "b.csv")
    found = json.loads(command("compare", good, poor, "--json", "--metrics", "rouge"))["rouge_l"]
    assert found == pytest.approx(
        {"a": 1, "b": 0.5, "difference": 0.5, "low": 0.5, "high": 0.5, "p": 1 / 1001}
    )
    assert (compare_files(good, good, QUICK)["p"] == 1).all()
    with pytest.raises(MedreportError, match="another reference"):
        compare_files(good, write(poor.read_text().replace("w7", "q"), "c.csv"), QUICK)


def test_score_command_prints_numbers_and_writes_intervals(write, cli, tmp_path):
    path = write("id,reference,prediction,Site\n1,a b,a b,x\n2,c d,c e,y\n")
    done = cli(
        "score", path, "--json", "--metrics", "bleu,rouge", "--by", "site", "--out", tmp_path / "o.csv"
    )
    found = json.loads(done.stdout)
    assert (found["rouge_l"], found["rouge_l[site=y]"]) == pytest.approx((0.75, 0.5))
    assert "cider" not in found
    assert "protocol:strict" in done.stderr
    row = pd.read_csv(tmp_path / "o.csv").query("metric == 'rouge_l' and subset == 'all'").iloc[0]
    assert (row["low"], row["high"]) == (0.5, 1)
    with pytest.raises(MedreportError, match="would overwrite the input"):
        command("score", path, "--out", path)


def test_a_named_encoding_applies_to_every_file(tmp_path):
    files = {"p": "prediction\nHile élargi.\n", "r": "reference\nHile élargi.\n", "t": "report\nÉlargi.\n"}
    for name, text in files.items():
        (tmp_path / name).write_text(text, encoding="cp037")  # No detector is asked for this one.
    flags = ["--references", tmp_path / "r", "--train", tmp_path / "t", "--metrics", "rouge", "--json"]
    flags += ["--encoding", "cp037"]
    assert json.loads(command("score", tmp_path / "p", *flags))["rouge_l"] == 1
    assert json.loads(command("compare", tmp_path / "p", tmp_path / "p", *flags))["rouge_l"]["a"] == 1


def test_published_scores_of_a_collapsed_model(shared_data, caplog, monkeypatch):
    monkeypatch.setenv("PATH", "")  # METEOR needs no Java of the machine's.
    path = shared_data / "scoring" / "cvt2distilgpt2_iu_test.csv"
    flags = ["--protocol", "raw", "--metrics", "bleu,meteor,rouge,cider", "--resamples", 0, "--json"]
    found = json.loads(command("score", path, *flags))
    names = ["bleu1", "bleu2", "bleu3", "bleu4", "meteor", "rouge_l", "cider"]
    published = [0.47341, 0.30362, 0.22399, 0.17524, 0.19991, 0.37611, 0.69411]
    assert [found[name] for name in names] == pytest.approx(published, abs=1e-5)
    assert "collapsed: 4 distinct reports" in caplog.text


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (HEADER + "1,a b,x\n2,#N/A,x\n3,nan,x\n", "rows 3, 4: the reference is empty"),
        ('{"id": 1, "reference": ["a", "b", "c", "d", "."], "prediction": "a b"}', "a list of words"),
        ('{"id": [1, 2], "reference": ["a b", "c d"], "prediction": "x"}', "the id is a list"),
    ],
)
def test_what_only_looks_like_references_is_refused(write, text, message):
    with pytest.raises(MedreportError, match=message):
        read_predictions(write(text))


def test_r2gens_annotation_gives_the_training_vocabulary(write):
    train = write(json.dumps({"train": [{"report": "a b."}] * 3, "test": [{"report": "c."}] * 3}), "a.json")
    options = Options(protocol="r2gen", metrics=["bleu"], train=train, resamples=0)
    signature = score_file(write(HEADER + "1,a b,a\n"), options)["signature"][0]
    assert "vocabulary:3|" in signature
    assert "training:3|" in signature


def test_patients_are_recognised_as_ingest_recognises_them(write):
    path = write("id,reference,prediction,Patient Number\n1,a,a,007\n2,b,b,7\n3,c,c,8\n4,d,d,\n5,e,e,\n")
    assert pd.factorize(read_predictions(path)["patient"])[0].tolist() == [0, 0, 1, 2, 3]


def test_the_length_ratio_stands_beside_bleu_in_scores_subsets_and_comparisons(write):
    path = write("id,reference,prediction,site\n1,a b c d,a b,x\n2,e f,e f g,y\n")
    found = json.loads(command("score", path, "--json", "--metrics", "bleu4", "--by", "site"))
    ratios = [found[f"length_ratio{subset}"] for subset in ("", "[site=x]", "[site=y]")]
    assert ratios == pytest.approx([5 / 6, 2 / 4, 3 / 2])
    assert "length_ratio" in json.loads(command("score", path, "--json", "--metrics", "length_ratio"))
    assert "length_ratio" in json.loads(command("compare", path, path, "--json", "--metrics", "bleu"))
