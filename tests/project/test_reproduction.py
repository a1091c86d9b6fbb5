import re
from pathlib import Path

import pandas as pd
import pytest
from ruamel.yaml import YAML

from medreport.errors import MedreportError
from medreport.metrics.evaluation.claims import Verdicts, judge_claims
from medreport.metrics.evaluation.results import read_results
from medreport.metrics.registry import score_directions
from medreport.project.init import init_project
from medreport.project.params import read_params
from medreport.project.record import gaps_from_draws, is_headline, select_groups
from medreport.project.reproduction import Reproduction
from medreport.project.results import build_design
from medreport.project.stages import plan

ROOT = Path(__file__).parents[2]
RECORD = ROOT / "reports/iu_xray"
PLAN = YAML(typ="safe").load(RECORD / "params.yaml")
VALUES = YAML(typ="safe").load(Path(__file__).with_name("record_without_groups.yaml"))


def prepare(folder, *only, values=VALUES):
    """Returns a reproduction of a record of `values`, which has checked them in `folder / "project"`."""
    (folder / "record").mkdir(exist_ok=True)
    YAML(typ="safe").dump(values, folder / "record/params.yaml")
    reproduction = Reproduction(folder / "record", folder, folder, only)
    with reproduction.enter_project(folder / "project"):
        reproduction.prepare(comparing=False)
    return reproduction


def group_params(folder, *only, values=VALUES):
    """Returns the settings that the last group is run with."""
    prepare(folder, *only, values=values)
    return read_params(folder / "project/params.yaml")


def test_the_plan_is_valid_and_each_of_its_experiments_is_recorded_with_all_its_seeds(tmp_path):
    groups, results = prepare(tmp_path, values=PLAN).groups, read_results(RECORD / "results.csv")
    seeds = {name: {*range(g.seeds)} for g in groups.values() for name in g.experiments}
    seeds["token_mixer_pooled"] = {0}  # It pools the models of all the seeds in one run.
    assert set(select_groups(PLAN | {"record": None})["all"].experiments) - set(seeds) == {"cmm", "rrg_nll"}
    assert is_headline(results, PLAN).all()
    assert results.groupby("experiment")["seed"].agg(set).to_dict() == seeds
    assert sum(file.stat().st_size for file in RECORD.iterdir()) < 4e6


def test_only_names_groups_or_their_experiments():
    chosen = select_groups(PLAN, ["floors", "baseline"])
    assert {name: (group.experiments, group.seeds) for name, group in chosen.items()} == {
        "floors": (("constant", "constant_of_all", "nearest_neighbour"), 1),
        "plain": (("baseline",), 5),
    }
    with pytest.raises(MedreportError, match="Did you mean 'table5'"):
        select_groups(PLAN, ["tabel5"])


def test_a_run_does_not_write_over_a_record(tmp_path, monkeypatch):
    init_project(tmp_path)
    monkeypatch.chdir(tmp_path)
    Path("reports/demo").mkdir(parents=True)
    Path("reports/demo/params.yaml").touch()
    with pytest.raises(MedreportError, match="mv reports/demo record"):
        plan.run()


def test_the_readme_repeats_the_recorded_scores():
    results = read_results(RECORD / "results.csv").query("protocol == 'r2gen' and subset == 'all'")
    means = results.groupby(["experiment", "metric"])["value"].mean()
    rows = re.findall(r"^\| `(\w+)`[^|]*((?:\| [\d.]+ ){3})\|", (ROOT / "README.md").read_text(), re.M)
    assert rows
    for name, cells in rows:
        expected = [f"{means[name, metric]:.3f}" for metric in ("bleu4", "cider", "finding_f1")]
        assert cells.replace("|", "").split() == expected


@pytest.mark.parametrize(
    ("name", "table", "method"),
    [("baseline", "IV", "baseline"), ("token_mixer", "IV", "Token-Mixer"), ("jima", "2", "JIMA")],
)
def test_the_readme_repeats_the_published_scores(name, table, method):
    published = pd.read_csv(ROOT / "src/medreport/reporting/published.csv", dtype={"table": str})
    values = published.set_index(["table", "dataset", "method", "subset", "metric"])["value"].to_dict()
    (shown,) = re.findall(rf"^\| `{name}`.* ([\d.]+) \|$", (ROOT / "README.md").read_text(), re.M)
    assert shown == f"{values[table, 'iu_xray', method, 'all', 'bleu4']:.3f}"


def test_only_keeps_what_an_experiment_starts_from_and_its_seeds(tmp_path):
    values = VALUES | {
        "experiments": VALUES["experiments"] | {"r2gen": {"method": "r2gen"}},
        "continued": [{"name": "wcl", "start_from": "r2gen", "method": "wcl"}],
    }
    made = group_params(tmp_path, "wcl", "jima", values=values)
    assert {name: made.seeds_of(name) for name in made.experiments} == {
        "r2gen": [0],
        "wcl": [0],
        "jima": [0, 1, 2],
    }
    assert list(group_params(tmp_path, "constant").experiments) == ["constant"]  # in the same folder


def test_mistakes_are_refused_and_another_project_is_left_alone(tmp_path):
    with pytest.raises(MedreportError, match=r"--split-file.*annotation\.json"):
        Reproduction(RECORD, tmp_path)
    with pytest.raises(MedreportError, match="nowhere does not exist"):
        Reproduction(RECORD, tmp_path / "nowhere", tmp_path)
    with pytest.raises(MedreportError, match="Did you mean 'grounded'"):
        prepare(tmp_path, "gronded")
    with pytest.raises(MedreportError, match="needs `experiments`"):
        prepare(tmp_path, values=VALUES | {"experiments": ["constant"]})
    (tmp_path / "project").mkdir()
    (tmp_path / "project/params.yaml").write_text("mine")
    with pytest.raises(MedreportError, match=r"already has params\.yaml"):
        prepare(tmp_path)
    assert (tmp_path / "project/params.yaml").read_text() == "mine"


def test_the_recorded_verdicts_follow_from_the_recorded_draws():
    design = build_design(PLAN["claims"], [], "test", "strict")
    gaps = gaps_from_draws(
        pd.read_parquet(RECORD / "draws.parquet"), [each for _, each in design.claimed_comparisons()]
    )
    judged = judge_claims(Verdicts(gaps, design), score_directions(PLAN["scoring"]["metrics"]), {})
    recorded = pd.read_csv(RECORD / "claims.csv")
    assert list(judged["verdict"]) == list(recorded["verdict"])
    # A claim whose runs are not recorded yet has no p on either side.
    assert list(judged["p"]) == pytest.approx(list(recorded["p"]), rel=1e-4, nan_ok=True)


def test_a_short_record_gains_what_dvc_reads_and_loses_a_baseline_that_is_left_out(tmp_path):
    short = {key: value for key, value in VALUES.items() if key not in ("repeat", "continued")}
    prepare(tmp_path, "constant", values=short | {"scoring": {"baseline": "jima"}})
    values = YAML(typ="safe").load(tmp_path / "project/params.yaml")
    assert (values["repeat"]["seeds"], values["continued"], values["scoring"]) == ([], [], {"baseline": None})
