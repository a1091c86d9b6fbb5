import itertools

import numpy as np
import pandas as pd
import pytest

from medreport.data.demo.findings import draw_findings
from medreport.data.demo.wording import write_report
from medreport.metrics.labellers import get_labeller
from medreport.metrics.selection import language_score, study_scores
from medreport.project.retraining.policy import Retrain
from medreport.project.retraining.verdict import Contest

RNG = np.random.default_rng(0)
FINDINGS = [draw_findings(RNG) for _ in range(60)]
TRUE, REWORDED = ([write_report(each, RNG) for each in FINDINGS] for _ in range(2))
UNRELATED = REWORDED[1:] + REWORDED[:1]


def contest(written, patients=None, labeller="rules", **settings):
    count = len(written["candidate"])
    studies = pd.DataFrame({"reports": [[t] for t in TRUE[:count]], "patient": patients or range(count)})
    return Contest(studies, written, Retrain(**settings), get_labeller(labeller))


def outcomes(*args, **options):
    return [check.passed for check in contest(*args, **options).checks()]


def test_only_a_clearly_better_candidate_beats_the_champion():
    assert outcomes({"candidate": REWORDED, "champion": UNRELATED}) == [True, True, True]
    assert outcomes({"candidate": UNRELATED, "champion": REWORDED}) == [False, False, True]
    assert outcomes({"candidate": REWORDED, "champion": REWORDED}) == [False, True, True]
    assert outcomes({"candidate": TRUE[:2] + REWORDED[2:], "champion": REWORDED}) == [False, True, True]


def test_better_words_do_not_excuse_false_findings():
    written = {"candidate": [f"{text} There is a pneumothorax." for text in TRUE], "champion": REWORDED}
    assert outcomes(written, metric="bleu4") == [True, False, True]
    assert outcomes(written, metric="bleu4", tolerance=0.5) == [True, True, True]
    assert outcomes(written, metric="bleu4", labeller="none") == [True, None, True]


def test_a_collapsed_candidate_fails_though_it_scores_more():
    written = {"candidate": [TRUE[0]] * 60, "champion": ["Unreadable."] * 60}
    assert outcomes(written, labeller="none") == [True, None, False]
    templates = pd.DataFrame({"reports": [[text] for text in TRUE[:3] * 20], "patient": range(60)})
    assert [check.passed for check in Contest(templates, written, Retrain(), None).checks()][::2] == [
        True,
        False,
    ]


def test_the_first_champion_must_beat_each_floor():
    floors = {"constant": [TRUE[0]] * 60, "nearest_neighbour": UNRELATED}
    assert outcomes({"candidate": REWORDED, **floors}) == [True] * 4
    assert outcomes({"candidate": REWORDED, **floors, "nearest_neighbour": TRUE}) == [True, True, False, True]
    assert outcomes({"candidate": UNRELATED}, floors=("shuffled",)) == [False, True]


@pytest.mark.parametrize("metric", ["rouge_l", "bleu2"])
def test_the_scores_are_those_of_all_studies_however_patients_group_them(metric):
    patients = [int(n**0.6) for n in range(60)]
    check = contest({"candidate": REWORDED, "champion": UNRELATED}, patients, metric=metric).checks()[0]
    ours, theirs = (language_score(metric, [[t] for t in TRUE], each) for each in (REWORDED, UNRELATED))
    assert check.reason.startswith(f"{metric} {ours:.3f} against {theirs:.3f};")


def test_p_is_that_of_an_exact_test_over_patients():
    patients, references = [0] * 15 + [1, 1, 2, 3, 4], [[text] for text in TRUE[:20]]
    written = {"candidate": TRUE[:17] + UNRELATED[17:20], "champion": REWORDED[:20]}
    ours, theirs = (study_scores("rouge_l", references, each) for each in written.values())
    gains = np.bincount(patients, ours - theirs)
    exact = np.mean([gains @ signs >= gains.sum() - 1e-9 for signs in itertools.product((1, -1), repeat=5)])
    check = contest(written, patients, metric="rouge_l").checks()[0]
    assert float(check.reason.split("p = ")[1].split(",")[0]) == pytest.approx(exact, abs=0.03)
    assert not check.passed
    assert contest(written, metric="rouge_l").checks()[0].passed  # were they twenty patients
