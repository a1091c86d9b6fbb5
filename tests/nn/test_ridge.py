import numpy as np
import pytest
import torch
from sklearn.linear_model import Ridge

from medreport.nn.ridge import cross_validated_ridge, ridge


def problem(rows, columns):
    rng = np.random.default_rng(0)
    return rng.normal(2, 1, (rows, columns)), rng.normal(5, 1, (rows, 3))


@pytest.mark.parametrize("shape", [(30, 8), (8, 30)])
def test_equals_scikit_learn(shape):
    x, y = problem(*shape)
    weight, bias = ridge(torch.tensor(x), torch.tensor(y), 2.5)
    theirs = Ridge(2.5).fit(x, y)
    np.testing.assert_allclose(weight.T, theirs.coef_, atol=1e-10)
    np.testing.assert_allclose(bias, theirs.intercept_, atol=1e-10)


@pytest.mark.parametrize("shape", [(60, 8), (2500, 600)], ids=["at once", "in chunks and blocks"])
def test_cross_validation_equals_scikit_learn_on_the_rows_outside_each_fold(shape):
    x, y = (torch.tensor(values - values.mean(), dtype=torch.float32) for values in problem(*shape))
    folds = torch.arange(len(x)) % 4 - 1
    whole, without = cross_validated_ridge(lambda rows: (x[rows], y[rows]), folds, shape[1], 2.5, 2)
    np.testing.assert_allclose(whole.T, Ridge(2.5).fit(x, y).coef_, atol=1e-5)
    assert list(without) == [0, 1, 2]
    for fold, weight in without.items():
        theirs = Ridge(2.5).fit(x[folds != fold], y[folds != fold, :2])
        np.testing.assert_allclose(weight.T, theirs.coef_, atol=1e-5)
