"""The tables and page stages, on a project folder whose plans, studies and scores are made up."""

import html
import json
import re
from dataclasses import asdict
from pathlib import Path

import pandas as pd
import pytest
from reporting.made_up import Page, frame, records

from medreport.data.studies import write_studies
from medreport.data.vocabulary_builder import build_vocabulary
from medreport.files import read_json, write_json, write_text
from medreport.metrics.evaluation.comparisons import COLUMNS, write_gaps
from medreport.metrics.evaluation.results import read_results, write_results
from medreport.project.layout import Layout
from medreport.project.stages import page, tables
from medreport.reporting.published import papers_split
from medreport.reporting.table import Tables

TABLE4 = ["baseline", "token_mixer"]
OTHERS = [f"variant{number}" for number in range(8)]
CLAIM = {"a": "token_mixer", "b": "baseline", "metric": "bleu4", "table": "table4"}


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def studies_of(ids, splits, reports="The lungs are clear.", patients=None):
    count = len(ids)
    reports = [reports] * count if isinstance(reports, str) else reports
    return pd.DataFrame(
        {"id": ids, "patient": patients or ids, "split": splits, "reports": [[each] for each in reports]}
        | {"images": [["absent.png"]] * count, "image_digests": [["0"]] * count}
    )


def draw(
    name="mine",
    *,
    gap=-0.025,
    seeds=2,
    studies=None,
    max_length=60,
    metric="bleu4",
    rows=(),
    min_count=3,
    **plan,
):
    """Draws the tables. Only Token-Mixer differs from the baseline, by `gap` with a standard error of 0.01.

    The default gap has a p of 0.012. That is significant by itself, and not among nine experiments.
    """
    layout, names = Layout(name), [*TABLE4, *OTHERS]
    if studies is None:
        studies = studies_of(list("abcd"), ["train", "train", "val", "test"])
    write_studies(studies, layout.studies)
    build_vocabulary(studies.head(1000), layout.text, min_count=1, max_length=max_length)

    scores, gaps = [], []
    for experiment in names:
        own = gap if experiment == "token_mixer" else 0.0
        for seed in range(seeds):
            record = {"recipe": {"train": {"select": "bleu4"}}, "best_epoch": 1}
            write_json(layout.run(experiment, seed) / "run.json", record)
            write_text(layout.run(experiment, seed) / "history.csv", "epoch,loss,val_bleu4\n1,1.0,0.1\n")
        for protocol in ("strict", "r2gen"):
            runs = [{"experiment": experiment, "seed": seed, "protocol": protocol} for seed in range(seeds)]
            values = {"bleu4": 0.3, "rexrank_bertscore": 0.5, metric: 0.3 + own}
            values["studies"] = (studies["split"] == "test").sum()
            if experiment != "baseline":
                values[f"{metric}_p_vs_baseline"] = 0.012 if own else 1.0
                pair = {"a": experiment, "b": "baseline", "metric": metric, "subset": "all", "class": ""}
                pair |= {"gap": own, "seeds": seeds, "patients": 10**6, "se_seeds": 0.0, "se_patients": 0.01}
                pair |= {"split": "test", "protocol": protocol, "b_score": 0.3}
                reverse = {"a": "baseline", "b": experiment, "gap": -own}
                gaps += [pair, pair | reverse] if own else [pair]
            scores += [run | {"metric": key, "value": value} for run in runs for key, value in values.items()]
    results, gaps = frame(scores), pd.DataFrame(gaps, columns=COLUMNS)
    for table in (results, gaps):
        table["signature"] = "protocol:" + table["protocol"] + "|sections:findings|version:1"
    write_results(results, layout.results)
    write_gaps(gaps, layout.gaps)

    usual = {"title": "", "ceiling": False, "is_floor": False, "note": "", "own_tokens": False}
    plan = {
        "rows": [
            usual
            | {"name": each, "tables": ["table4" if each in TABLE4 else "table5"]}
            | dict(rows).get(each, {})
            for each in names
        ],
        "seeds": {each: list(range(seeds)) for each in names},
        "settings": {each: {"method": "token_mixer"} for each in names},
        "metrics": ["bleu", "nll"],
        "tables": asdict(Tables()),
        "page": {"cases": 0},
        "claims": [],
        "uncertain": "negative",
        "decodes": {},
        "shown_seed": 0,
    } | plan
    for stage in ("tables", "page"):
        write_json(layout.plans / f"{stage}.json", plan)
    about = {"labeller": "none", "marked_restricted": True, "size": "tiny", "synthetic": False}
    write_json(layout.plans / "dataset.json", about | {"min_count": min_count})
    tables.run(layout)
    (layout.reports / "index.html").unlink(missing_ok=True)
    return layout


def page_file(layout):
    """Runs the page stage, only for the tests that read the page."""
    if not (layout.reports / "index.html").exists():
        page.run(layout)
    return layout.reports / "index.html"


def page_text(layout, section="body"):
    pattern = "<body.*</body>" if section == "body" else f'<section id="{section}">.*?</section>'
    found = re.search(pattern, page_file(layout).read_text("utf-8"), re.S)
    return " ".join(html.unescape(re.sub("<[^>]*>", " ", found[0])).split())


def marks(column="BLEU-4"):
    """Returns Token-Mixer's arrows in every table of the project that has the column."""
    found = {}
    for path in Path("reports").rglob("*.md"):
        for header, *lines in Page(path).tables[:1]:
            for line in lines:
                if line[0] == "token_mixer" and column in header:
                    found.setdefault(path.stem, []).append(line[header.index(column)].strip("0123456789.± "))
    return found


def p_values(layout, metric="bleu4"):
    paths = [*layout.reports.glob("tables/*.csv"), Path("reports/joined/all_datasets.csv")]
    lines = (line for path in paths for line in records(path) if line.get("protocol") == "strict")
    return {line.get(f"{metric}_p_vs_baseline") for line in lines if line["experiment"] == "token_mixer"} - {
        None
    }


def test_a_small_table_and_the_summary_correct_over_the_same_experiments():
    layout = draw()
    found = marks()
    assert {"token_mixer_table4", "token_mixer_table5", "all_experiments", "all_datasets"} < found.keys()
    assert {arrow for arrows in found.values() for arrow in arrows} == {""}
    assert "no score differs significantly. token_mixer scores BLEU-4 0.275 against 0.300" in page_text(
        layout, "summary"
    )
    (p,) = p_values(layout)
    assert float(p) == pytest.approx(9 * 0.01242, rel=0.001)  # Holm's first step, from a normal table


@pytest.mark.parametrize(
    ("claim", "verdict"), [(CLAIM, "reversed"), (CLAIM | {"a": "baseline", "b": "token_mixer"}, "held")]
)
def test_a_claims_verdict_is_the_one_that_every_table_and_the_summary_show(claim, verdict):
    layout = draw(claims=[claim])
    (judged,) = records(layout.reports / "claims.csv")
    assert judged["verdict"] == verdict
    assert p_values(layout) == {judged["p"]}
    assert all(arrows == ["↓"] for name, arrows in marks().items() if not name.endswith("_r2gen"))
    assert "significantly worse in BLEU-4" in page_text(layout, "summary")


def test_a_score_that_no_protocol_changes_has_one_verdict_under_both():
    draw(metric="nll", claims=[CLAIM | {"metric": "nll"}])
    found = marks("NLL")
    assert found["all_experiments"] == found["all_experiments_r2gen"] == ["↓"]


def test_the_summary_names_every_score_that_a_table_marks_and_knows_that_a_low_nll_is_good():
    layout = draw(metric="nll", claims=[CLAIM | {"metric": "nll"}])
    assert "It is significantly better in NLL." in page_text(layout, "summary")


def test_a_comparison_that_is_claimed_twice_has_one_verdict():
    crowded = [CLAIM | {"table": "table5", "a": name} for name in ("token_mixer", *OTHERS)]
    layout = draw(claims=[CLAIM, *crowded])
    first, second = records(layout.reports / "claims.csv")[:2]
    assert (first["verdict"], second["verdict"]) == ("undecided", "undecided")
    assert p_values(layout) == {first["p"]} == {second["p"]}


def test_one_seed_decides_nothing_in_any_table_or_on_the_page():
    layout = draw(gap=-0.2, seeds=1, claims=[CLAIM])
    assert records(layout.reports / "claims.csv")[0]["verdict"] == "undecided"
    assert {arrow for arrows in marks().values() for arrow in arrows} == {""}
    summary = page_text(layout, "summary")
    assert "That is undecided." in summary
    assert "BLEU-4 0.100 against 0.300" in summary
    assert "significantly" not in summary


def test_the_joined_table_keeps_the_verdicts_and_notes_of_an_earlier_data_set():
    studies = studies_of(list("abcd"), ["train", "train", "val", "test"])
    studies.attrs["notes"] = ["No patient is known."]
    draw("first", claims=[CLAIM], studies=studies)
    draw("second")
    assert marks()["all_datasets"] == ["↓", ""]
    text = Page(Path("reports/joined/all_datasets.md")).text
    assert ("first: No patient is known." in text, "second: No patient" in text) == (True, False)


def test_nll_over_other_tokens_gets_no_verdict_in_a_claim_either():
    rows = {"token_mixer": {"own_tokens": True}}
    layout = draw(gap=0.2, metric="nll", rows=rows, claims=[CLAIM | {"metric": "nll"}])
    (judged,) = records(layout.reports / "claims.csv")
    assert (judged["verdict"], judged["gap"]) == ("undecided", "")
    assert "different tokens" in judged["note"]
    assert marks("NLL")["all_experiments"] == [""]


def test_nll_is_per_word_so_two_tokenizers_get_a_verdict():
    rows = {name: {"own_tokens": True} for name in TABLE4}
    layout = draw(gap=-0.2, metric="nll", rows=rows, claims=[CLAIM | {"metric": "nll"}])
    assert [each["verdict"] for each in records(layout.reports / "claims.csv")] == ["held"]


def test_a_claim_lists_every_setting_in_which_its_sides_differ():
    shared = {"method": "token_mixer", "train.lr": 0.001, "model.prompt_dropout": 0.1}
    settings = dict.fromkeys([*TABLE4, *OTHERS], shared)
    settings["token_mixer"] = shared | {"model.prompt_dropout": 0.5, "train.rewards.cider": 1}
    settings["variant2"] = {"method": "constant", "train.lr": 0.1, "model.length": 30}
    settings["variant0"] = shared | {"train.lr": 0.01}
    several = CLAIM | {"a": "baseline", "b": ["variant0", "variant1"]}
    layout = draw(
        settings=settings, claims=[CLAIM, several, CLAIM | {"a": "variant1"}, CLAIM | {"b": "variant2"}]
    )
    listed = "model.prompt_dropout: 0.5 against 0.1; train.rewards.cider: 1 against unset"
    assert listed in page_text(layout, "claims")
    assert listed in Page(layout.reports / "tables/claims.md").text
    claims = records(layout.reports / "claims.csv")
    assert list(claims[0])[:7] == ["a", "b", "metric", "gap", "low", "high", "verdict"]
    assert [each["differences"] for each in claims] == [
        listed,
        "train.lr: 0.001 against 0.01 / 0.001",
        "none",
        "method: token_mixer against constant; train.lr: 0.001 against 0.1",
    ]


def test_experiments_with_a_fixed_lambda_are_in_its_figure_under_any_name():
    settings = {name: {"method": "token_mixer", "model.mixing_ratio": None} for name in (*TABLE4, *OTHERS)}
    settings["variant0"]["model.mixing_ratio"] = 0.125
    settings["variant1"]["model.mixing_ratio"] = 0.5
    layout = draw(settings=settings)
    assert (layout.reports / "tables/token_mixer_lambda_bleu4.png").is_file()
    assert "12.5% 50%" in page_text(layout, "mixing")


def files_without(layout, sentence, at_least=20):
    paths = [*layout.reports.glob("tables/*"), *Path("reports/joined").iterdir()]
    texts = [path for path in paths if path.suffix in (".md", ".tex", ".csv")]
    assert len(texts) >= at_least
    return [path.name for path in texts if sentence not in path.read_text("utf-8")]


def test_the_notes_of_the_studies_stand_under_every_table_and_on_the_page():
    studies = studies_of(list("abcd"), ["train", "train", "val", "test"])
    studies.attrs["notes"] = ["No patient is known."]
    layout = draw(studies=studies, claims=[CLAIM], rows={"variant0": {"tables": ["jima"]}})
    assert files_without(layout, "No patient is known.") == []
    assert "No patient is known." in page_text(layout, "summary")


@pytest.mark.parametrize(("long", "noted"), [(3, True), (2, False)])
def test_a_length_limit_that_cuts_over_a_tenth_of_the_training_reports_is_noted(long, noted):
    reports = ["word " * 30] * long + ["Clear lungs."] * (20 - long) + ["word " * 30] * 10
    studies = studies_of([f"s{n}" for n in range(30)], ["train"] * 20 + ["val", "test"] * 5, reports)
    layout = draw(studies=studies, max_length=10)
    assert ("length limit" in page_text(layout)) == noted
    if noted:
        assert files_without(layout, "cuts 3 of the 20 training reports") == []


def test_a_left_out_score_or_protocol_gives_its_reason_and_not_a_wrong_hint():
    layout = draw(claims=[CLAIM | {"metric": "clinical_f1_macro", "protocol": "r2gen"}])
    results = read_results(layout.results).query("protocol == 'strict'")
    reasons = {"r2gen": "it deletes Chinese", "clinical_f1_macro": "the references lack full stops"}
    runs = results.query("metric == 'bleu4'").assign(metric="left_out", value=float("nan"))
    cells = [*(f"{name}: {reason}" for name, reason in reasons.items()), "false_findings: none is stated"]
    left_out = [runs.assign(**{"class": cell}) for cell in cells]
    write_results(pd.concat([results, *left_out]), layout.results)
    plan = read_json(layout.plan_file("tables")) | {"tables": asdict(Tables(protocol="r2gen"))}
    write_json(layout.plans / "tables.json", plan)
    tables.run(layout)
    for reason in reasons.values():
        assert files_without(layout, reason, at_least=10) == ["README.md"]
        assert reason in page_text(layout, "summary")
    assert "They need a labeller" not in page_text(layout)
    assert "none is stated" not in page_text(layout)  # No table has that score.


def published_in(layout):
    """Returns the names of the files that hold a published row."""
    paths = [page_file(layout), *Path("reports").rglob("*.csv")]
    return {path.stem for path in paths if "(published" in path.read_text("utf-8")}


@pytest.mark.parametrize("name", ["iu_xray", "mimic_cxr", "bladder"])
def test_a_name_alone_brings_no_published_row_and_no_credit(name):
    layout = draw(name, studies=studies_of([f"s{n}" for n in range(600)], ["train"] * 10 + ["test"] * 590))
    assert published_in(layout) == set()
    assert "Open-i" not in page_text(layout)


def test_the_papers_split_of_iu_xray_brings_them_under_any_name(shared_data):
    annotation = json.loads((shared_data / "iu_xray_r2gen/annotation.json").read_text("utf-8"))
    entries = [(each["id"], split, each["report"]) for split in annotation for each in annotation[split]]
    ids, splits, reports = map(list, zip(*entries, strict=True))
    layout = draw("indiana", studies=studies_of(ids, splits, reports))
    assert published_in(layout) > {"index", "token_mixer_table4_r2gen", "rexrank_board"}
    assert "Open-i" in page_text(layout)

    layout = draw("indiana", studies=studies_of(ids, splits[::-1], reports))
    assert published_in(layout) == set()
    assert "not the papers' studies and split" in Page(layout.reports / "tables/token_mixer_table4.md").text


@pytest.mark.parametrize("settings", [{"max_length": 87}, {"min_count": 10}])
def test_other_text_settings_than_the_papers_bring_a_note_in_their_place(monkeypatch, settings):
    monkeypatch.setattr("medreport.project.description.papers_split", lambda studies: "iu_xray")
    layout = draw(**settings)
    assert published_in(layout) == set()
    for text in (Page(layout.reports / "tables/token_mixer_table4.md").text, page_text(layout)):
        assert "give the data set max_length: 60 and min_count: 3" in text.replace("\\_", "_")


def test_the_bladder_sets_own_split_brings_them_under_any_name(shared_data):
    captions = json.loads((shared_data / "bladder/test_captions.json").read_text("utf-8"))
    test = [each["image_id"] for each in captions if "insufficient" not in each["caption"][0]]
    ids = [*(f"patch{n}" for n in range(2076)), *test]
    splits = ["train"] * 1800 + ["val"] * 276 + ["test"] * 1734
    assert "token_mixer_table4_r2gen" in published_in(draw("slides", studies=studies_of(ids, splits)))
    assert published_in(draw("slides", studies=studies_of(ids[::-1], splits))) == set()


@pytest.mark.parametrize(
    ("sizes", "first_id", "sections", "expected"),
    [
        ((222_758, 1_808, 3_269), 50_000_000, "both", "mimic_cxr"),
        ((150_000, 1_200, 2_350), 50_000_000, "findings", "mimic_cxr"),
        ((150_000, 1_200, 2_350), 50_000_000, "impression", ""),
        ((150_000, 1_200, 2_350), 1, "findings", ""),
        ((140_000, 20_000, 40_000), 50_000_000, "findings", ""),
        ((15_000, 1_200, 2_350), 50_000_000, "findings", ""),
    ],
    ids=["whole", "with findings", "other text", "other ids", "split anew", "a tenth of the training"],
)
def test_mimics_official_split_is_known_by_its_sizes_and_ids(sizes, first_id, sections, expected):
    numbers = pd.Series(range(sum(sizes)))
    studies = pd.DataFrame(
        {"id": (numbers + first_id).astype(str), "patient": (numbers // 4 + 10_000_000).astype(str)}
        | {"split": pd.Series(["train", "val", "test"]).repeat(sizes).to_numpy(), "reports": None}
    )
    studies.attrs["sections"] = sections
    assert papers_split(studies) == expected
