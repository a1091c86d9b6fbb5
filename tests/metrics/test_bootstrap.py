import numpy as np
import pytest

from medreport.stats.bootstrap import FormulaOfSums, Resampler, mean_formula, p_value, percentile_interval

KEY = ("m", "")


def test_interval_of_a_mean_is_the_normal_one():
    values = np.random.default_rng(0).normal(size=3000)  # enough for several blocks of weights
    draws = Resampler(2000, 0).bootstrap(mean_formula("m"), values)[KEY]
    half = 1.96 * values.std() / len(values) ** 0.5
    assert draws[0] == pytest.approx(values.mean())
    assert percentile_interval(draws) == pytest.approx(
        (values.mean() - half, values.mean() + half), abs=0.12 * half
    )


@pytest.mark.parametrize("size", [1, 2, 4])
def test_winning_every_study_gives_the_sign_tests_p(size):
    differences = Resampler(20_000, 0).swapped_differences(mean_formula("m"), np.ones(size), np.zeros(size))[
        KEY
    ]
    assert p_value(differences, two_sided=True) == pytest.approx(2 / 2**size, abs=0.015)
    assert p_value(differences, two_sided=False) == pytest.approx(1 / 2**size, abs=0.015)


def test_a_shuffle_moves_every_prediction():
    for order in Resampler(0, 0).shuffles(7, 20):
        assert sorted(order) == list(range(7))
        assert (order != np.arange(7)).all()


def test_swapping_sums_equals_swapping_studies_even_where_a_side_is_left_with_nothing():
    rng = np.random.default_rng(0)
    first, second = (rng.random((6, 2)) * (rng.random((6, 1)) < 0.3) for _ in range(2))

    def ratio(sums, studies):
        with np.errstate(invalid="ignore"):
            return {("ratio", ""): sums[:, 0] / sums[:, 1], ("mean", ""): sums[:, 0] / studies}

    of_sums = FormulaOfSums(ratio)
    quick = Resampler(500, 0).swapped_differences(of_sums, first, second)
    plain = Resampler(500, 0).swapped_differences(lambda *arguments: of_sums(*arguments), first, second)
    assert np.isnan(plain["ratio", ""]).any()
    for key in plain:
        np.testing.assert_allclose(quick[key], plain[key], atol=1e-12)
