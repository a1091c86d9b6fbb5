"""The score stage scores only what has changed, and gives what scoring everything together would."""

import shutil

import pandas as pd
import pytest

from medreport.errors import MedreportError
from medreport.files import read_json, write_json
from medreport.project.layout import Layout
from medreport.project.stages import score

pytestmark = pytest.mark.xdist_group("scored")
LAYOUT = Layout("demo")


def tables():
    return LAYOUT.results.read_text(), LAYOUT.gaps.read_text()


def edit_plan(edit):
    plan = read_json(LAYOUT.plan_file("score"))
    edit(plan)
    write_json(LAYOUT.plan_file("score"), plan)


def edit_predictions(experiment, **columns):
    for path in (LAYOUT.predictions / experiment).rglob("*.parquet"):
        pd.read_parquet(path).assign(**columns).to_parquet(path)


def add_experiment(name):
    shutil.copytree(LAYOUT.predictions / "baseline", LAYOUT.predictions / name)
    edit_predictions(name, prediction=lambda table: [texts[0] for texts in table["reference"]])
    edit_plan(
        lambda plan: [plan[key].update({name: plan[key]["baseline"]}) for key in ("seeds", "splits_of")]
    )


def test_an_added_experiment_is_scored_alone_and_as_if_all_were_scored_together(scored, capsys):
    add_experiment("added")
    score.run(LAYOUT)
    assert "Scored 1 of" in capsys.readouterr().out
    one_by_one = tables()
    results = pd.read_csv(LAYOUT.results)
    assert results.query("experiment == 'added' and metric == 'bleu4_p_vs_baseline'")["value"].max() < 0.2

    shutil.rmtree(LAYOUT.scores)
    score.run(LAYOUT)
    assert tables() == one_by_one


def test_the_size_of_a_batch_changes_no_score(scored, monkeypatch):
    together = tables()
    shutil.rmtree(LAYOUT.scores)
    monkeypatch.setattr(score, "BATCH_REPORTS", 1)
    score.run(LAYOUT)
    assert tables() == together


@pytest.mark.parametrize(
    "change",
    [
        lambda: edit_predictions("baseline", prediction="There is a large left pneumothorax."),
        lambda: edit_plan(lambda plan: plan["scoring"].update(seed=5)),
        lambda: edit_plan(lambda plan: plan.update(code="edited")),
        lambda: (LAYOUT.links / "labeller" / "metric.mine").write_text("edited"),
        lambda: [path.write_bytes(b"cut") for path in LAYOUT.scores.rglob("*.safetensors")],
    ],
    ids=["baseline", "settings", "code", "user's file", "damage"],
)
def test_what_decides_every_score_rescores_every_run(scored, capsys, change):
    runs = len(read_json(LAYOUT.plan_file("score"))["seeds"])
    change()
    score.run(LAYOUT)
    assert f"Scored {runs} of {runs} runs" in capsys.readouterr().out


def test_a_metric_that_failed_is_tried_again(scored, broken_java, capsys):
    edit_plan(lambda plan: plan["scoring"].update(metrics=["meteor"]))
    for _ in range(2):
        score.run(LAYOUT)
        assert "Scored 0 of" not in capsys.readouterr().out


def test_a_run_with_other_references_than_the_stored_ones_is_refused(scored):
    add_experiment("added")
    edit_predictions("added", reference=lambda table: [["Other words."]] * len(table))
    with pytest.raises(MedreportError, match=r"and of added .* different studies or references"):
        score.run(LAYOUT)
