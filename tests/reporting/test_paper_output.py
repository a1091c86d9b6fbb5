"""`medreport table` and `medreport figure`, on the made-up project of the stages' tests."""

import io
import re
import shutil
import subprocess
from pathlib import Path

import pandas as pd
import pytest
from reporting.made_up import Page
from reporting.test_stage import CLAIM, draw

import medreport
from medreport.errors import MedreportError
from medreport.files import write_json
from medreport.project.paper_output import select
from medreport.reporting.featured import featured_experiments
from medreport.reporting.table import ExperimentInfo

PAIR = "baseline,token_mixer"


@pytest.fixture
def layout(tmp_path, monkeypatch):
    """Token-Mixer's BLEU-4 is 0.25 against the baseline's 0.3, and `variant0` is a floor with 0.3."""
    monkeypatch.chdir(tmp_path)
    Path("params.yaml").write_text("dataset: mine\n")
    rows = {"token_mixer": {"title": "50% & more_so"}, "variant0": {"is_floor": True}}
    return draw(gap=-0.05, claims=[CLAIM], rows=rows)


def as_markdown(*arguments, **options):
    Path("table.md").write_text(medreport.table(*arguments, **options), encoding="utf-8")
    return Page(Path("table.md"))


def test_the_table_has_the_chosen_rows_in_order_with_the_best_and_the_verdict(layout):
    page = as_markdown("token_mixer,baseline", "bleu4")
    assert page.tables == [
        [["Method", "BLEU-4"], ["50% & more_so", "0.250 ± 0.000 ↓"], ["baseline", "0.300 ± 0.000"]]
    ]
    assert page.bold == ["0.300 ± 0.000"]
    assert "significantly above or below baseline" in page.text
    table = pd.read_csv(io.StringIO(medreport.table(PAIR, ["bleu4"], format="csv")), keep_default_na=False)
    assert table[["BLEU-4", "BLEU-4 significantly"]].to_numpy().tolist() == [[0.3, ""], [0.25, "below"]]


def test_a_table_may_have_only_the_parameters(layout):
    cost = {"parameters": 3_000_000, "seconds": 0.1}
    write_json(layout.prediction("token_mixer", 0, "test").with_suffix(".cost.json"), cost)
    draw()
    table = pd.read_csv(io.StringIO(medreport.table(PAIR, "parameters", format="csv")))
    assert table["Parameters"].tolist() == [3_000_000]


def test_no_mark_refers_to_a_row_that_is_not_shown(layout):
    text = medreport.table("token_mixer,variant1", "bleu4")
    assert "↓" not in text
    assert "No difference was tested" in text


def test_a_floor_that_is_left_out_and_not_beaten_is_warned_of(layout, caplog):
    medreport.table("token_mixer", "bleu4")
    assert "No model here beats variant0 in BLEU-4 (0.300)" in caplog.text


def test_a_model_with_nearly_one_report_is_warned_of(layout, caplog):
    draw(metric="distinct", gap=-0.29)
    medreport.table(PAIR, "bleu4")
    assert "token_mixer gives nearly every study the same report" in caplog.text
    assert "baseline gives" not in caplog.text


@pytest.mark.parametrize("text", ["method,bleu4\nTheirs,0.9\n", "Method;BLEU-4;Year\r\nTheirs;0,9;2020\r\n"])
def test_published_rows_are_marked_unranked_and_set_beside_the_papers_protocol(layout, text):
    Path("theirs.csv").write_text(text)
    page = as_markdown(PAIR, "bleu4", published="theirs.csv")
    assert page.cell("Theirs (published)", "BLEU-4") == "0.900"
    assert page.bold == ["0.300 ± 0.000"]
    assert "r2gen protocol" in page.text


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("method,bleu4\nTheirs,18.7\n", "Divide a percentage by 100"),
        ("method,bleu4\nTheirs,high\n", "'high', which is not a number"),
        ("method,bleu4\n,0.1\n", "a row with no method"),
        ("method,spice\nTheirs,0.1\n", "at least one of bleu4"),
    ],
)
def test_a_published_figure_that_cannot_be_right_is_refused(layout, text, message):
    Path("theirs.csv").write_text(text)
    with pytest.raises(MedreportError, match=message):
        medreport.table(PAIR, "bleu4", published="theirs.csv")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"experiments": "baselin"}, "Did you mean 'baseline'"),
        ({"metrics": "bleu"}, "Did you mean 'bleu4'"),
        ({"format": "tex"}, "Valid: markdown, latex, csv"),
        ({"split": "val"}, "Valid: test"),
        ({"label": "a}\\input"}, "may hold only letters"),
        ({"subset": "old"}, "Valid: all"),
        ({"results": "elsewhere"}, "There is no elsewhere"),
    ],
)
def test_a_mistake_names_what_is_valid(layout, options, message):
    with pytest.raises(MedreportError, match=message):
        medreport.table(**options)


def test_a_published_row_is_cited_and_a_column_that_matches_nothing_is_named(layout, caplog):
    Path("theirs.csv").write_text("method,cite,bleu4,bert\nTheirs,doe_2020,0.2,0.5\n")
    options = {"format": "latex", "published": "theirs.csv", "label": "tab:main"}
    latex = medreport.table(PAIR, "bleu4,rexrank_bertscore", **options)
    assert r"Theirs (published)~\cite{doe_2020} & 0.200" in latex
    assert r"\label{tab:main}" in latex
    assert "no column rexrank_bertscore, and its bert went unused" in caplog.text


def test_the_name_of_a_grids_point_may_hold_commas():
    assert select("a,grid@x=1,y.z=2,other@x=3, b", "").experiments == [
        "a",
        "grid@x=1,y.z=2",
        "other@x=3",
        "b",
    ]


def test_results_that_are_newer_than_their_tables_are_refused(layout):
    layout.results.write_text(layout.results.read_text().replace("0.25", "0.26"))
    with pytest.raises(MedreportError, match="out of date"):
        medreport.table()


def test_a_figure_is_vector_text_and_the_same_each_time(layout):
    for name in ("one.svg", "two.svg"):
        medreport.figure("gaps", name, PAIR, "bleu4")
    text = Path("one.svg").read_text("utf-8")
    assert text == Path("two.svg").read_text("utf-8")
    assert "<image" not in text
    assert "more_so" in text
    with pytest.raises(MedreportError, match="No finding was scored"):
        medreport.figure("findings", "three.svg")
    assert not Path("three.svg").exists()


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="pdflatex is absent")
@pytest.mark.integration
def test_the_table_and_a_figure_compile_and_fit_one_of_two_columns(layout):
    latex = medreport.table(PAIR, "bleu4", format="latex")
    assert re.findall(r"\\begin{table\*?}", latex) == [r"\begin{table}"]
    medreport.figure("curves", "curves.pdf", PAIR)
    figure = r"\noindent\includegraphics[width=\linewidth]{curves.pdf}"
    preamble = r"\documentclass[twocolumn]{article}\usepackage{booktabs,graphicx}"
    Path("paper.tex").write_text(f"{preamble}\\begin{{document}}\n{latex}{figure}\\end{{document}}", "utf-8")
    command = ["pdflatex", "-interaction=nonstopmode", "-no-shell-escape", "paper.tex"]
    done = subprocess.run(command, capture_output=True, errors="replace")
    assert done.returncode == 0, done.stdout[-2000:]
    assert "Overfull" not in done.stdout


def test_the_baseline_and_a_users_own_method_are_featured_before_the_built_in_ones():
    methods = {"jima": "jima", "cmn": "cmn", "wide": "cmn", "mine": "mine.py:Mine", "baseline": "token_mixer"}
    rows = [ExperimentInfo(name, "", (), settings={"method": method}) for name, method in methods.items()]
    assert [row.name for row in featured_experiments(rows, "baseline", 3)] == ["baseline", "mine", "jima"]
