import re

import matplotlib
import pandas as pd
import pytest
from PIL import Image
from reporting.made_up import ROWS, Page, everything, frame, records, scores, studies, write

from medreport.errors import MedreportError
from medreport.reporting.scores import Dataset
from medreport.reporting.table import ExperimentInfo, Tables
from medreport.reporting.write import write_joined

TABLES = [
    "token_mixer_tables1_to_3", "token_mixer_table4", "token_mixer_table5", "token_mixer_tables6_7_averages",
    "token_mixer_tables6_7_classes", "token_mixer_table8", "token_mixer_table9", "jima_table2", "jima_table3",
    "jima_table4", "jima_table5", "all_experiments",
]  # fmt: skip


@pytest.fixture(scope="module")
def results():
    return everything(seeds=(0, 1))


@pytest.fixture(scope="module")
def full(results, tmp_path_factory):
    out = tmp_path_factory.mktemp("full") / "tables"
    return out, write(out, results, studies=studies())


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_every_table_is_written_in_three_formats_and_indexed(full):
    out, _ = full
    stems = ["jima_table1", *TABLES, "all_experiments_r2gen"]
    expected = {f"{stem}.{extension}" for stem in stems for extension in ("md", "tex", "csv")}
    expected |= {"jima_token_frequency.png", "token_mixer_lambda_bleu4.png"}
    assert set(contents(out)) == expected | {"README.md"}
    assert set(re.findall(r"\]\((.+?)\)", (out / "README.md").read_text("utf-8"))) == expected
    assert Image.open(out / "token_mixer_lambda_bleu4.png").size == (1200, 600)


@pytest.mark.parametrize("name", TABLES)
def test_every_score_table_carries_its_floors_evidence_and_caption(full, name):
    out, _ = full
    lines = records(out / f"{name}.csv")
    assert {"constant", "nearest_neighbour"} < {line["experiment"] for line in lines}
    for ending in ("distinct", "_sd", "_low", "_high", "_shuffled", "_p_vs_baseline"):
        assert any(value for line in lines for column, value in line.items() if column.endswith(ending))
    caption = "demo (synthetic data), size tiny, test split (n = 60), strict protocol"
    page = Page(out / f"{name}.md")
    assert f"{caption}. Signature: protocol:strict|labeller:rules|ids:test" in page.text
    assert len(page.tables) == 5
    assert caption in (out / f"{name}.tex").read_text("utf-8")


def test_latex_is_one_float_whose_caption_holds_no_signature(full):
    text = (full[0] / "token_mixer_table4.tex").read_text("utf-8")
    assert text.count(r"\begin{table") == 1
    assert [line[0] for line in text.splitlines() if "ids:test" in line] == ["%"]


@pytest.mark.parametrize(
    ("name", "where", "column", "wanted"),
    [
        ("token_mixer_table4", {}, "cider", ("all", "", "cider")),
        ("jima_table3", {"subset": "abnormal"}, "bleu2", ("abnormal", "", "bleu2")),
        ("jima_table4", {}, "token_f1_infrequent_top_1_6", ("all", "top 1/6", "token_f1_infrequent")),
        ("token_mixer_table9", {}, "exposure_bias_cider", ("all", "", "exposure_bias_cider")),
        (
            "token_mixer_tables6_7_classes",
            {"class": "Edema"},
            "clinical_auc",
            ("all", "Edema", "clinical_auc"),
        ),
        (
            "token_mixer_tables6_7_averages",
            {"section": "CheXpert's 5 classes, macro average"},
            "clinical_recall",
            ("all", "", "clinical5_recall_macro"),
        ),
    ],
)
def test_a_cell_is_the_mean_and_deviation_of_its_results(full, results, name, where, column, wanted):
    where = where | {"experiment": "token_mixer"}
    [line] = [line for line in records(full[0] / f"{name}.csv") if where.items() <= line.items()]
    chosen = results.query("experiment == 'token_mixer' and split == 'test' and protocol == 'strict'")
    chosen = chosen[(chosen[["subset", "class", "metric"]] == list(wanted)).all(axis=1)]
    assert len(chosen) == 2
    assert float(line[column]) == pytest.approx(chosen["value"].mean())
    assert float(line[f"{column}_sd"]) == pytest.approx(chosen["value"].std())
    assert float(line[f"{column}_high"]) == pytest.approx(chosen["high"].mean())


def test_the_same_input_gives_the_same_bytes_whatever_the_plot_style(full, results, tmp_path):
    with matplotlib.rc_context({"lines.linewidth": 9, "axes.facecolor": "red"}):
        text = write(tmp_path / "again", results, studies=studies())
    assert (contents(tmp_path / "again"), text) == (contents(full[0]), full[1])


@pytest.mark.parametrize("digits", [3, 6])
def test_the_terminal_form_fits_120_columns(results, tmp_path, digits):
    rows = [*ROWS[:6], ExperimentInfo("token_mixer", "A very long title " * 12, ("table4",))]
    chosen = results[results["experiment"].isin(row.name for row in rows) & (results["protocol"] == "strict")]
    text = write(tmp_path / "t", chosen, rows, settings=Tables(digits=digits))
    assert max(map(len, text.splitlines())) <= 120
    for word in ("Table IV", "synthetic", "BLEU-4", "CIDEr", "Distinct", "95% interval", "shuffled", "±"):
        assert word in text


def test_tables_without_rows_are_not_written_and_old_ones_go(tmp_path):
    out = tmp_path / "t"
    write(out, frame(scores({"baseline": 0.1, "jima": 0.2})))
    assert (out / "jima_table2.md").exists()
    rows = [*ROWS, ExperimentInfo("mine", "Mine", ())]
    text = write(out, frame(scores({"constant": 0.1, "baseline": 0.3, "mine": 0.2})), rows, studies=studies())
    assert {path.stem for path in out.iterdir()} == {"README", "all_experiments"}
    assert text.startswith("All experiments")
    assert "Mine" in text


def test_no_papers_table_is_written_for_a_baseline_and_an_idea(tmp_path):
    rows = [ROWS[0], ROWS[3], ExperimentInfo("mine", "Mine", ())]
    write(tmp_path / "t", everything(rows), rows, studies=studies())
    stems = {path.stem for path in (tmp_path / "t").iterdir()}
    assert stems == {"README", "all_experiments", "all_experiments_r2gen"}


def test_a_split_that_was_not_scored_is_refused_and_nothing_is_lost(tmp_path):
    results = frame(scores({"baseline": 0.1}, split="val"))
    assert "validation split" in write(tmp_path / "t", results)
    before = contents(tmp_path / "t")
    with pytest.raises(MedreportError, match=r"split 'test'.*only with: val"):
        write(tmp_path / "t", results, settings=Tables(split="test"))
    with pytest.raises(MedreportError, match="bleu4 twice for baseline"):
        write(tmp_path / "t", pd.concat([results, results]))
    with pytest.raises(MedreportError, match="no rows"):
        write(tmp_path / "t", results[:0])
    assert contents(tmp_path / "t") == before


def test_table_1_counts_and_holds_no_word(tmp_path):
    write(tmp_path / "t", frame(scores({"jima": 0.1})), studies=studies())
    page = Page(tmp_path / "t" / "jima_table1.md")
    # Training reports have 2 (normal), 6, 5 and 3 words, 9 of them different.
    assert page.tables[0][1] == ["Training", "3", "2", "4", "4", "9", "33.3%", "66.7%", "4.0", "2.0", "4.7"]
    assert page.cell("Validation", "Normal") == ""
    assert page.cell("All", "Normal") == "25.0%"
    assert "whether 1 of its 5 studies" in page.text

    renamed = studies()
    renamed["reports"] = [[text.replace("zebrawood", "zinc") for text in each] for each in renamed["reports"]]
    write(tmp_path / "u", frame(scores({"jima": 0.1})), studies=renamed)
    assert contents(tmp_path / "u") == contents(tmp_path / "t")


def test_the_joined_table_ranks_within_each_data_set(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    (tmp_path / "all_datasets_r2gen.md").write_text("stale")
    both = {
        Dataset("demo", True): frame(scores({"baseline": 0.5, "token_mixer": 0.6, "forgotten": 0.9})),
        Dataset("iu_xray", False): frame(scores({"baseline": 0.2, "token_mixer": 0.1}, split="val")),
    }
    write_joined(both, ROWS, tmp_path, settings=Tables())
    page = Page(tmp_path / "all_datasets.md")
    assert page.bold == ["0.600", "0.200"]
    assert page.cell("forgotten (a)", "BLEU-4") == "0.900"
    assert "(1) demo (synthetic data), test split" in page.text
    assert "(2) iu_xray, val split" in page.text
    assert sorted(contents(tmp_path)) == [*(f"all_datasets.{e}" for e in ("csv", "md", "tex")), "notes.txt"]

    write_joined(both, ROWS, tmp_path, settings=Tables(split="val"))
    assert "demo is left out" in Page(tmp_path / "all_datasets.md").text
