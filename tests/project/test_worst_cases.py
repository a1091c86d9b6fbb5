"""`medreport cases`, on the runs of a small project."""

import pytest

import medreport
from medreport.errors import MedreportError
from medreport.metrics.evaluation.results import read_results
from medreport.project.layout import Layout

pytestmark = pytest.mark.xdist_group("scored")


@pytest.mark.parametrize("experiment", ["constant", "baseline"])
def test_the_missed_findings_are_those_that_recall_counts(scored, experiment):
    results = read_results(Layout("demo").results)
    results = results.query("experiment == @experiment and split == 'test' and protocol == 'strict'")
    by_class = results.query("subset == 'all'").pivot(index="class", columns="metric", values="value")
    missed = (by_class["clinical_support"] * (1 - by_class["clinical_recall"])).round().drop("No Finding")

    cases = medreport.cases(experiment, split="test")
    assert (
        cases.query("error == 'missed'")["finding"].value_counts().to_dict() == missed[missed > 0].to_dict()
    )
    assert missed.sum() > 0
    assert all(rows.is_monotonic_decreasing for _, rows in cases.groupby("finding")["wrong_findings"])


def test_the_command_prints_one_findings_worst_study_with_both_reports(scored, cli):
    worst = medreport.cases("constant").iloc[0]
    done = cli("cases", "constant", "--finding", worst["finding"].lower(), "--count", "1")
    printed = " ".join(done.stdout.split())
    assert printed.count("Generated:") == 1
    assert all(text in printed for text in (worst["id"], worst["reference"][0], worst["prediction"]))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"finding": "Cardiomegally"}, "Did you mean 'Cardiomegaly'"),
        ({"seed": 5}, "Valid: 0"),
        ({"split": "cv"}, "Valid: test, val"),
    ],
)
def test_a_mistake_names_what_is_valid(scored, options, message):
    with pytest.raises(MedreportError, match=message):
        medreport.cases("constant", **options)
