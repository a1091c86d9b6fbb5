import pytest

from medreport.metrics.diversity import collapse_warning, diversity

VARIED = [[f"report {i}"] for i in range(40)]


def test_shares():
    reports = ["Clear lungs.", "clear  lungs", "no mass. big heart. no mass.", "a the end the end the end."]
    assert diversity(reports) == {"distinct": 0.75, "repetitive": 0.5, "cut_off": 0.25}
    assert diversity(reports, [True, True, True, False])["cut_off"] == 0.75


def test_a_system_that_writes_no_full_stops_is_not_cut_off():
    assert diversity(["a b", "c d"])["cut_off"] == 0


@pytest.mark.parametrize(
    ("predictions", "references", "collapsed"),
    [
        ([f"text {i % 4}" for i in range(40)], VARIED, True),
        ([f"text {max(i, 32)}" for i in range(40)], VARIED, True),
        ([f"text {i % 15}" for i in range(40)], VARIED, False),
        (["same"] * 40, [["same"]] * 40, False),
    ],
)
def test_collapse_is_judged_against_the_references(predictions, references, collapsed):
    assert (collapse_warning(predictions, references) is not None) == collapsed
