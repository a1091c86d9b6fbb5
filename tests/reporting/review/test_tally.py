import csv
import json
from math import comb

import numpy as np
import pytest
from markdown_it import MarkdownIt
from sklearn.metrics import cohen_kappa_score

from medreport.errors import MedreportError
from medreport.reporting.review.key import ReviewCase, ReviewKey, write_key
from medreport.reporting.review.tally import tally_review, tally_text, write_tally

CASES = tuple(ReviewCase(f"s{n}", [True, False, False, None][n % 4], "12"[n % 3 % 2]) for n in range(40))


@pytest.fixture
def key(tmp_path):
    write_key(ReviewKey("r1", "ours", "theirs", 0, True, CASES), tmp_path / "review.key.json")
    return tmp_path / "review.key.json"


def rater_file(key, name, votes, **changes):
    """A vote of 1 is for run A on correctness. Coverage is always a tie."""
    ratings = [
        {"case": n, "coverage": "same"}
        | {"correctness": {1: case.a_is, 0: "same", -1: "21"[int(case.a_is) - 1]}[vote]}
        for n, (case, vote) in enumerate(zip(CASES, votes, strict=False), 1)
    ]
    path = key.with_name(f"{len(list(key.parent.iterdir()))}.json")
    path.write_text(json.dumps({"format": 1, "review": "r1", "rater": name, "ratings": ratings} | changes))
    return path


def test_counts_sign_test_and_kappa_agree_with_plain_sums_and_scikit_learn(key, caplog):
    random = np.random.default_rng(0)
    sizes = {"a": 40, "b": 40, "c": 25}
    votes = {name: random.choice([1, 0, -1], n, p=[0.5, 0.2, 0.3]).tolist() for name, n in sizes.items()}
    tally = tally_review(key, [rater_file(key, *each) for each in votes.items()])
    assert "finishes 25 of the 40" in caplog.text

    kinds = {"all": (True, False, None), "normal": (True,), "abnormal": (False,)}
    assert [each.subset for each in tally.outcomes] == [*kinds, *kinds]
    for outcome in tally.outcomes[:3]:
        members = [n for n, case in enumerate(CASES) if case.normal in kinds[outcome.subset]]
        given = [[own[n] for own in votes.values() if n < len(own)] for n in members]
        counts = [sum(each.count(vote) for each in given) for vote in (1, 0, -1)]
        assert [outcome.win, outcome.tie, outcome.loss] == counts
        won, lost = sum(sum(each) > 0 for each in given), sum(sum(each) < 0 for each in given)
        assert (outcome.studies_won, outcome.studies_lost) == (won, lost)
        tail = sum(comb(won + lost, k) for k in range(min(won, lost) + 1)) / 2 ** (won + lost)
        assert outcome.p == pytest.approx(min(1, 2 * tail))

    assert len(tally.agreement) == 6
    for pair in tally.agreement[:3]:
        first, second = (votes[name][: pair.studies] for name in pair.raters)
        assert pair.studies == min(sizes[name] for name in pair.raters)
        assert pair.kappa == pytest.approx(cohen_kappa_score(first, second))
    assert {(each.win, each.loss, each.p) for each in tally.outcomes[3:]} == {(0, 0, 1)}
    assert {(pair.agreed, pair.kappa) for pair in tally.agreement[3:]} == {(1, None)}


def test_more_raters_of_the_same_mind_do_not_shrink_p(key):
    files = [rater_file(key, name, [1] * 8 + [-1] * 3) for name in "abc"]
    one, three = (tally_review(key, some).outcomes[0] for some in (files[:1], files))
    assert (three.win, three.p) == (3 * one.win, one.p)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"review": "r2"}, "belongs to review 'r2'"),
        ({"rater": " ANN"}, "both from"),
        ({"format": 2}, "Upgrade"),
        ({"ratings": []}, "no rating"),
        ({"ratings": [{"case": 41, "coverage": "1"}]}, "beyond the review's 40"),
        ({"ratings": [{"case": 1, "coverage": "1"}] * 2}, "twice"),
        ({"ratings": [{"case": 1, "coverage": "3"}]}, r"ratings\[0\].coverage must be one of 1, 2, same"),
    ],
)
def test_a_file_that_would_falsify_the_count_is_refused(key, changes, message):
    with pytest.raises(MedreportError, match=message):
        tally_review(key, [rater_file(key, "Ann", [1]), rater_file(key, "Bo", [1], **changes)])


def test_the_key_and_a_raters_file_in_the_wrong_order_are_refused(key):
    with pytest.raises(MedreportError, match="not a review key"):
        tally_review(rater_file(key, "Ann", [1]), [key])


def test_a_raters_name_stays_text_in_every_format(key, tmp_path):
    name = "=1+1 <b>*x*</b> 5%\x1b"
    tally = tally_review(key, [rater_file(key, each, [1, -1, 1, 0]) for each in (name, "Bo")])
    write_tally(tally, tmp_path / "out")
    read = {path.name: path.read_text("utf-8-sig") for path in (tmp_path / "out").iterdir()}
    assert next(csv.DictReader(read["agreement.csv"].splitlines()))["raters"].startswith("'=1+1")
    assert "=1+1 &lt;b&gt;*x*&lt;/b&gt;" in MarkdownIt().enable("table").render(read["agreement.md"])
    assert r"\textless{}b\textgreater{}{*}x{*}" in read["agreement.tex"]
    assert next(csv.DictReader(read["tally.csv"].splitlines()))["win_share"] == "0.5"
    assert "\x1b" not in tally_text(tally)
    assert "synthetic" in tally_text(tally)


def test_a_tally_of_fewer_raters_replaces_the_whole_earlier_one_and_nothing_else(key, tmp_path):
    files, out = [rater_file(key, name, [1, -1, 0]) for name in ("Ann", "Bo")], tmp_path / "out"
    write_tally(tally_review(key, files), out)
    assert len(list(out.glob("agreement.*"))) == 3
    (out / "agreement.pdf").write_text("The user made this.")
    write_tally(tally_review(key, files[:1]), out)
    assert {path.name for path in out.iterdir()} == {"agreement.pdf", "tally.csv", "tally.md", "tally.tex"}
    assert "1 rater." in (out / "tally.md").read_text("utf-8")


def test_a_first_tally_deletes_no_file_that_merely_has_the_name_of_its_table(key, tmp_path):
    (tmp_path / "agreement.md").write_text("The terms of the data.")
    write_tally(tally_review(key, [rater_file(key, "Ann", [1])]), tmp_path)
    assert (tmp_path / "agreement.md").read_text() == "The terms of the data."


def test_the_terminal_gives_a_count_that_is_the_same_in_every_row(key):
    files = [rater_file(key, name, [1, -1, 1, 1, 0]) for name in ("Ann", "Bo")]
    assert "In every row, Studies is 5" in tally_text(tally_review(key, files))
