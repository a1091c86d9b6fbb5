"""Predictions as other projects write them."""

import json

import pandas as pd
import pytest
from trained import medreport as command

from medreport.errors import MedreportError, printable
from medreport.metrics.evaluation.predictions import read_predictions
from medreport.metrics.standalone import Options, compare_files, score_file

IDS = ["s1", "s2", "s3", "s4"]
TRUE = ["Mild edema, no effusion.", '"Tram" lines; old.', "Rib fracture.", "Clear lungs."]
SAID = ['"Wet" lungs, no effusion, no mass.', "", "No fracture.", ""]
QUICK = Options(metrics=["rouge"], resamples=100)


def csv(header=True, index=False, **columns):
    return pd.DataFrame(columns).to_csv(header=header, index=index, lineterminator="\n")


def records(**columns):
    return pd.DataFrame(columns).to_dict("records")


def lines(texts, end="\n"):
    return "".join(text + end for text in texts)


def keyed(values):
    return json.dumps(dict(zip(IDS, values, strict=True)))


TRUTH = csv(study_id=IDS[::-1], report=TRUE[::-1])
COCO = {"images": records(id=IDS), "annotations": records(id=IDS[::-1], image_id=IDS, caption=TRUE)}
FORMS = {
    "r2gen": ("csv", csv(False, a=SAID), csv(False, a=TRUE)),
    "lines": ("txt", lines(SAID), lines(TRUE)),
    "lines with more at the end": ("txt", lines([*SAID, ""], "\r\n"), lines([*TRUE, "", ""], "\r\r\n")),
    "fenced": ("csv", f"```csv\n{csv(pred=SAID)}```\n", "sep=,\n" + csv(False, a=TRUE)),
    "a column each": ("csv", csv(pred=SAID), csv(gt=TRUE)),
    "an index": ("csv", csv(index=True, pred=SAID), csv(False, a=TRUE)),
    "pandas' header": ("csv", csv(**{"0": SAID}), csv(index=True, **{"0": TRUE})),
    "one shared id": ("csv", csv(study_id=IDS, pred=SAID), csv(id=IDS[::-1], study_id=IDS, report=TRUE)),
    "pycocoevalcap": ("json", *(keyed([{"caption": text}] for text in each) for each in (SAID, TRUE))),
    "a list to a column": ("json", json.dumps({"predictions": SAID, "references": TRUE}), None),
    "llava-med": (
        "json",
        json.dumps(records(question_id=IDS, text=SAID)),
        json.dumps(records(question_id=IDS, text="Describe it.", gpt4_answer=TRUE)),
    ),
    "lists by id": ("json", keyed([text] for text in SAID), keyed([text] for text in TRUE)),
    "lists": ("json", json.dumps(SAID), json.dumps(TRUE)),
    "coco": ("json", json.dumps(records(image_id=IDS, caption=SAID)), json.dumps(COCO)),
    "report twice": ("csv", csv(study_id=IDS, report=SAID), TRUTH),
    "llava": ("out", lines(map(json.dumps, records(question_id=IDS, prompt="Say.", text=SAID))), TRUTH),
    "rexrank": ("json", keyed(records(report="Both.", section_findings=TRUE, model_prediction=SAID)), None),
    "rexrank's input": (
        "json",
        keyed(SAID),
        keyed(records(key_image_path="a", report="b", section_findings=TRUE)),
    ),
    "no id": ("csv", "Results,March\n" + csv(ground_truth=TRUE, generated_report=SAID) + ",\n", None),
}


@pytest.fixture
def write(tmp_path):
    def write(name, text):
        if text is not None:
            (tmp_path / name).write_bytes(text.encode())
            return tmp_path / name

    return write


@pytest.fixture
def read(write):
    def read(own, other=None, suffix="csv", **options):
        frame = read_predictions(write(f"p.{suffix}", own), references=write(f"r.{suffix}", other), **options)
        return frame[["reference", "prediction"]].to_numpy().tolist()

    return read


PAIRS = [[[true], said] for true, said in zip(TRUE, SAID, strict=True)]


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_pairs(form, read):
    suffix, own, other = FORMS[form]
    assert read(own, other, suffix) == PAIRS


@pytest.mark.parametrize(
    ("own", "other", "message", "options"),
    [
        (csv(dicom_id=IDS, report=SAID), TRUTH, "'dicom_id', 'report'.*--column id=", {"id": "dicom_id"}),
        (csv(key=IDS, pred=SAID), csv(key=IDS[::-1], gt=TRUE[::-1]), "'key' may hold ids", {"id": "key"}),
        (csv(id=IDS, pred=SAID, hyp="x"), TRUTH, "not clear which.*'pred', 'hyp'", {"prediction": "pred"}),
        (csv(id=IDS, report=TRUE, out=SAID), TRUTH, "the references themselves", {"prediction": "out"}),
        (csv(report=TRUE, pred=SAID), None, "'report', 'pred'.*--column reference=", {"reference": "report"}),
        (
            csv(Ausgabe=SAID),
            csv(Befund=TRUE),
            "'Ausgabe'.*--no-header",
            {"prediction": "Ausgabe", "reference": "Befund"},
        ),
        (
            csv(id=IDS, study_id=IDS, pred=SAID),
            csv(id=IDS, study_id=IDS[::-1], gt=TRUE[::-1]),
            "'id' and 'study_id' pair the rows",
            {"id": "study_id"},
        ),
        (
            json.dumps(records(gt=TRUE, out=[{"a": x} for x in SAID])),
            None,
            "'out.a'",
            {"prediction": "out.a"},
        ),
    ],
)
def test_a_doubt_lists_the_columns_and_a_name_settles_it(read, own, other, message, options):
    with pytest.raises(MedreportError, match=message):
        read(own, other)
    assert read(own, other, columns=options) == PAIRS


@pytest.mark.parametrize(("suffix", "between"), [("csv", ","), ("txt", "\t"), ("txt", "|")])
def test_ids_in_files_without_a_header_are_never_scored_as_text(read, suffix, between):
    own, other = (lines(f"s{n}{between}Film {n}." for n in order) for order in ("12", "21"))
    with pytest.raises(MedreportError, match=r"2 columns.*--no-header"):
        read(own, other, suffix)
    found = read(own, other, suffix, header=False, columns={"id": "1", "prediction": "2", "reference": "2"})
    assert found == [[["Film 1."], "Film 1."], [["Film 2."], "Film 2."]]


def test_a_parquet_files_shuffled_index_is_not_paired_in_order(write, tmp_path):
    pd.DataFrame({"pred": SAID}).iloc[[2, 0, 3, 1]].to_parquet(tmp_path / "p.parquet")
    with pytest.raises(MedreportError, match="may hold ids"):
        read_predictions(tmp_path / "p.parquet", references=write("r.txt", lines(TRUE)))


def test_a_short_first_row_is_data_if_the_other_file_or_the_user_says_so(read):
    assert read("normal\nb\n", "Clear lungs.\nb\n")[0] == [["Clear lungs."], "normal"]
    with pytest.raises(MedreportError, match="--no-header"):
        read("normal\nb\n", "clear\nb\n")
    assert read("normal\nb\n", "clear\nb\n", header=False)[0] == [["clear"], "normal"]


@pytest.mark.parametrize(
    ("own", "other", "options", "message"),
    [
        (csv(False, a=SAID[:3]), csv(False, a=TRUE), {}, "differ: 3 in .* 4 in"),
        (csv(False, a=TRUE), csv(False, a=TRUE[:3]), {}, "differ: 4 in .* 3 in"),
        (csv(False, a=SAID), csv(id=list("1234"), report=TRUE), {}, "only if no file has ids"),
        ("One.\nTwo.\nSix.\n", "One.\n\nSix.\n", {}, "row 2: the reference is empty"),
        (csv(who=list("2211"), pred=SAID), csv(who=list("1122"), gt=TRUE), {}, "'who' may hold ids"),
        (TRUTH, None, {}, "--references"),
        (TRUTH, None, {"reference": "report", "prediction": "report"}, "cannot have two roles"),
        (csv(gt=TRUE, pred=SAID), None, {"prediction": "prod"}, "no column named 'prod'"),
        (csv(gt=TRUE, pred=SAID), None, {"truth": "gt"}, "Unknown role"),
        (csv(id=["a", "NULL", "b", "NULL"], gt=TRUE, pred=SAID), None, {}, "rows 3, 5: the id is empty"),
        (csv(id=["7.65432E+10"], gt="a", pred="b"), None, {}, "row 2: a spreadsheet has rounded"),
        ('{"s1": ["a"], "s1": ["b"]}', '{"s1": ["c"]}', {}, "more than one prediction"),
    ],
)
def test_what_cannot_be_paired_is_refused(read, own, other, options, message):
    with pytest.raises(MedreportError, match=message):
        read(own, other, columns=options)


def test_rexranks_studies_without_findings_are_left_out_aloud(read, caplog):
    assert (
        read(keyed(records(section_findings=[*TRUE[:3], float("nan")], model_prediction=SAID))) == PAIRS[:3]
    )
    assert "1 of 4 studies lack that section" in caplog.text


def test_compare_reads_each_file_by_its_own_names(write):
    a, b = write("a.csv", csv(out=TRUE)), write("b.txt", lines(SAID))
    flags = ["--references", write("r.txt", lines(TRUE)), "--column", "prediction=out"]
    found = json.loads(command("compare", a, b, *flags, "--json", "--metrics", "rouge"))["rouge_l"]
    assert found["a"] == 1 > found["b"]
    with_ids = write("c.csv", csv(id=list("1234"), gt=TRUE, pred=SAID))
    with pytest.raises(MedreportError, match="only if no file has ids"):
        compare_files(with_ids, write("d.csv", csv(gt=TRUE, pred=SAID)), QUICK)


def test_files_without_ids_are_signed_by_their_references(write):
    tables = [csv(gt=TRUE, pred=SAID), csv(gt=TRUE, pred=TRUE), csv(gt=["Mass.", *TRUE[1:]], pred=SAID)]
    first, same, other = (score_file(write("p.csv", text), QUICK)["signature"][0] for text in tables)
    assert first == same != other


def test_special_tokens_are_words_only_under_the_raw_protocol(write, caplog):
    def bleu1(true, said, protocol="strict"):
        found = score_file(write("p.csv", csv(gt=[true], pred=[said])), Options(protocol, ["bleu"]))
        return found.query("metric == 'bleu1'")["value"].iloc[0]

    assert bleu1("[CLS] a b [SEP]", "<s>a b</s> <pad>") == pytest.approx(1)
    assert bleu1("a <5 mm> [b]", "a 5 mm b") == pytest.approx(1)
    assert bleu1("a b", "a b <unk> <unk>") == pytest.approx(0.5)
    assert "would remove special tokens" not in caplog.text
    assert bleu1("a b", "a b </s> <pad>", "raw") == pytest.approx(0.5)
    assert "would remove special tokens" in caplog.text
    with pytest.raises(MedreportError, match="row 2: the reference holds nothing but special tokens"):
        bleu1("<s> </s>", "a b")


def test_no_escape_character_reaches_the_terminal(write, cli):
    odd = "\x1b]0;x\x07\x9b2J"
    path = write(f"{odd}.csv", csv(gt=TRUE, pred=SAID, site=[odd, odd, "b", "b"], **{odd: "x"}))
    quick = ["--metrics", "rouge", "--resamples", "100", "--encoding", "utf-8"]
    outputs = [
        command("score", path, "--by", "site", *quick),
        command("compare", path, path, *quick),
        cli("score", path, "--by", "absent", *quick).stderr,  # It has a warning and an error.
        cli("label", path, path).stderr,
    ]
    for output in outputs:
        assert "\\x1b]0;x" in output
        assert set("\x1b\x07\x9b").isdisjoint(output)


def test_ordinary_text_is_printed_as_it_is():
    assert printable("é\t肺 می\u200cشود\n") == "é\t肺 می\u200cشود\n"
    assert printable("a\rb\u202e") == "a\\rb\\u202e"
