from importlib.resources import files

import pytest
from reporting.made_up import ROWS, Page, everything, frame, records, scores, write

from medreport.reporting.scores import Dataset
from medreport.reporting.table import ExperimentInfo, Tables

IU_XRAY = Dataset("mine", False, papers_split="iu_xray", has_board_studies=True, max_length=60, min_count=3)


def published_lines(folder):
    lines = {path.stem: records(path) for path in folder.glob("*.csv")}
    chosen = {
        name: [x for x in each if x.get("source", "").startswith("pub")] for name, each in lines.items()
    }
    return {name: each for name, each in chosen.items() if each}


def test_the_copy_is_the_original(shared_data):
    copy = files("medreport.reporting").joinpath("published.csv")
    assert copy.read_bytes() == (shared_data.parent / "published.csv").read_bytes()


def test_every_comparable_figure_of_a_data_set_is_shown_once(tmp_path):
    mimic = Dataset("mine", False, papers_split="mimic_cxr", max_length=100, min_count=10)
    write(tmp_path / "t", everything(splits=("test",)), dataset=mimic)
    shown = published_lines(tmp_path / "t")
    assert all(name.endswith("_r2gen") for name in shown)
    assert "jima_table4_r2gen" not in shown
    del shown["token_mixer_tables6_7_averages_r2gen"]  # repeats the last lines of the table per class

    ours = [float(v) for each in shown.values() for line in each for v in line.values() if v[:1].isdigit()]
    theirs = [
        float(line["value"])
        for line in records(files("medreport.reporting").joinpath("published.csv"))
        if line["dataset"] == "mimic_cxr" and not line["metric"].startswith(("ce_f1", "token_f1"))
    ]
    assert sorted(ours) == sorted(theirs)


def test_published_rows_are_marked_and_never_ranked(tmp_path):
    runs = scores({"token_mixer": 0.11, "r2gen": 0.1}, protocol="r2gen")
    write(
        tmp_path / "t",
        frame(runs),
        [*ROWS, ExperimentInfo("r2gen", "R2Gen", ("peers",))],
        dataset=IU_XRAY,
    )
    page = Page(tmp_path / "t" / "token_mixer_tables1_to_3.md")
    assert page.cell("Token-Mixer (published)", "BLEU-4") == "0.190"
    assert page.cell("R2Gen (published)", "BLEU-4") == "0.165"
    assert page.cell("KGAE (published, not rerun)", "BLEU-1") == "0.512"
    assert page.bold == ["0.110"]
    assert "Table II of Yang et al." in page.text


@pytest.mark.parametrize(
    "options",
    [{"settings": Tables(split="val")}, {"dataset": Dataset("iu_xray", False)}],
    ids=["validation split", "another split"],
)
def test_published_figures_stay_away_from_unlike_scores(tmp_path, options):
    runs = [
        r for split in ("val", "test") for r in scores({"token_mixer": 0.1}, protocol="r2gen", split=split)
    ]
    write(tmp_path / "t", frame(runs), **{"dataset": IU_XRAY} | options)
    assert (tmp_path / "t" / "token_mixer_table4.csv").exists()
    assert published_lines(tmp_path / "t") == {}


@pytest.mark.parametrize(
    ("split", "dataset", "drawn"),
    [("test", IU_XRAY, True), ("val", IU_XRAY, False), ("test", Dataset("iu_xray", False), False)],
)
def test_the_board_holds_our_runs_in_their_place_on_its_own_studies_alone(tmp_path, split, dataset, drawn):
    values = {"constant": 0.526, "baseline": 0.45, "text_to_text": 0.9}
    runs = scores(values, metric="rexrank_bertscore", split=split)
    runs += scores(dict.fromkeys(values, 590), metric="studies", split=split)
    results = frame(runs).assign(signature="sections:findings|version:1")
    write(tmp_path, results, dataset=dataset, metrics=["rexrank_bertscore"])
    assert (tmp_path / "rexrank_board.csv").exists() == drawn
    if drawn:
        labels = [line["method"] for line in records(tmp_path / "rexrank_board.csv")]
        assert labels[0] == "UniRG-CXR (published)"
        assert labels[5:8] == ["MedVersa (published)", "Constant report (floor)", "MoERad-IU (published)"]
        assert len(labels) == 33
