"""The test between subgroups, against SciPy's and against its own promise."""

import numpy as np
import pandas as pd
import pytest
from scipy.stats import ttest_ind

from medreport.metrics.base import Measure
from medreport.metrics.evaluation.subgroups import Subgroups
from medreport.stats.bootstrap import Resampler, mean_formula

MEAN = Measure(statistics=np.array, formula=mean_formula("mean"), names=("mean",))


def subgroups_of(groups, patients=None, resamples=1000):
    patients = np.arange(len(groups)) if patients is None else patients
    return Subgroups(pd.DataFrame({"site": groups}), ["site"], Resampler(resamples, 0, patients), patients)


def p_of(subgroups, *statistics):
    return next((p for _, _, p in subgroups.tests(MEAN, *statistics)), None)


@pytest.mark.parametrize("gap", [0, 0.3, 0.6])
def test_two_groups_give_about_welchs_p(gap):
    groups = np.repeat(["a", "b"], [150, 100])
    values = np.random.default_rng(1).normal(size=250) * np.where(groups == "a", 1, 2) + gap * (groups == "b")
    expected = ttest_ind(values[:150], values[150:], equal_var=False).pvalue
    assert np.log(p_of(subgroups_of(groups, resamples=4000), values)) == pytest.approx(
        np.log(expected), rel=0.15, abs=0.05
    )


def test_groups_that_do_not_differ_are_rarely_called_different_although_patients_repeat():
    rng = np.random.default_rng(0)
    patients = np.repeat(np.arange(60), 4)
    subgroups = subgroups_of(patients % 3, patients, resamples=200)
    p = [p_of(subgroups, rng.normal(size=60)[patients] + 0.1 * rng.normal(size=240)) for _ in range(300)]
    assert 0.01 < np.mean(np.less(p, 0.05)) < 0.08


def test_a_gap_between_two_runs_is_tested_and_not_the_scores():
    rng = np.random.default_rng(0)
    groups = np.repeat([0, 1], 50)
    subgroups, first = subgroups_of(groups), 5 * groups + rng.normal(size=100)
    noise = 0.2 * rng.normal(size=100)
    assert p_of(subgroups, first) < 1e-6
    assert p_of(subgroups, first, first + 1 + noise) > 0.05
    assert p_of(subgroups, first, first + groups + noise) < 1e-6
    assert p_of(subgroups, first, first) == 1


def test_a_group_of_a_few_patients_is_not_tested():
    assert p_of(subgroups_of(np.repeat([0, 1], [50, 9])), np.arange(59.0)) is None
