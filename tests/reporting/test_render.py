import re
import shutil
import subprocess

import pytest
from reporting.made_up import ROWS, Page, everything, frame, records, scores, write

from medreport.reporting.scores import Dataset
from medreport.reporting.table import ExperimentInfo

AWKWARD = [
    "=1+1",
    "@SUM(A1) | a_b _c_ *d* `e`",
    "- [x](y) <b>z</b> &amp; ~~s~~ ![i](j)",
    r"[1] 50% & $x^2$ #3 {a} \undefined \| λ ≥ Δ é\\",
    "+ two\nlines\x1b",
]
SHOWN = [*AWKWARD[:-1], "+ two lines"]


@pytest.fixture(scope="module")
def awkward(tmp_path_factory):
    """Tables whose titles, notes, subsets, group and data set are all awkward text."""
    rows = [
        *ROWS[:4],
        *(ExperimentInfo(f"e{i}", text, (AWKWARD[3],), note=text) for i, text in enumerate(AWKWARD)),
    ]
    results = everything(rows, seeds=(0, 1), splits=("test",), subsets=AWKWARD).query("protocol == 'strict'")
    out = tmp_path_factory.mktemp("awkward") / "tables"
    return out, write(out, results, rows, dataset=Dataset(AWKWARD[2], True, "tiny", notes=(AWKWARD[1],)))


def test_markdown_shows_users_text_as_written(awkward):
    page = Page(awkward[0] / "subsets.md")
    labels = [line[0] for line in page.tables[0]]
    for marker, text in zip("bcdef", SHOWN, strict=True):
        assert f"{text} ({marker})" in labels
        assert f"{text} (n = 60)" in labels
        assert f"({marker}) {text}" in page.text
    assert not page.tags & {"a", "b", "code", "img", "s"}
    assert AWKWARD[2] in Page(awkward[0] / "README.md").text


def test_no_csv_cell_starts_a_formula(awkward):
    cells = {text for line in records(awkward[0] / "subsets.csv") for text in line.values()}
    assert {"'=1+1", "'+ two lines", AWKWARD[3]} < cells
    negative_gaps = {text for text in cells if re.fullmatch(r"-\d[\d.]*(e-\d+)?", text)}
    assert not [text for text in cells - negative_gaps if text.startswith(("=", "+", "-", "@"))]


def test_a_negative_score_stays_a_number(tmp_path):
    write(tmp_path / "t", frame(scores({"baseline": -0.25}, metric="exposure_bias_bleu4")))
    assert records(tmp_path / "t" / "all_experiments.csv")[0]["exposure_bias_bleu4"] == "-0.25"


def test_no_control_character_reaches_the_terminal(tmp_path):
    text = write(
        tmp_path / "t", frame(scores({"a": 0.1})), [ExperimentInfo("a", AWKWARD[-1], (), note=AWKWARD[-1])]
    )
    assert text.count("+ two lines") == 2
    assert "\x1b" not in text


def test_latex_escapes(awkward):
    text = (awkward[0] / "all_experiments.tex").read_text("utf-8")
    assert r"{[}1{]} 50\% \& \$x\textasciicircum{}2\$ \#3 \{a\} \textbackslash{}undefined" in text


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="pdflatex is absent")
@pytest.mark.integration
def test_latex_compiles_and_fits_the_page(awkward, tmp_path):
    inputs = "".join(rf"\input{{{path.as_posix()}}}\clearpage" for path in sorted(awkward[0].glob("*.tex")))
    preamble = r"\documentclass{article}\usepackage[T1]{fontenc}\usepackage{booktabs,graphicx}"
    (tmp_path / "paper.tex").write_text(rf"{preamble}\begin{{document}}{inputs}\end{{document}}")
    command = ["pdflatex", "-interaction=nonstopmode", "-no-shell-escape", "-draftmode", "paper.tex"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, errors="replace")
    assert done.returncode == 0, done.stdout[-2000:]
    assert "Float too large" not in done.stdout
    assert "Overfull" not in done.stdout


def test_each_group_word_gets_its_own_file_inside_the_folder(tmp_path):
    words = ["mine", "Mine", "mine_r2gen", "../up", "肺", "心"]
    rows = [ExperimentInfo(f"e{i}", f"Run {i}", (word,)) for i, word in enumerate(words)]
    runs = {row.name: 0.1 for row in rows}
    write(tmp_path / "t", frame(scores(runs) + scores(runs, protocol="r2gen")), rows)
    shown = [[line["experiment"] for line in records(path)] for path in (tmp_path / "t").glob("group_*.csv")]
    assert sorted(shown) == sorted([[name] for name in runs])
    assert Page(tmp_path / "t" / "group_mine.md").cell("Run 0", "BLEU-4") == "0.100"
    assert [path.name for path in tmp_path.iterdir()] == ["t"]
