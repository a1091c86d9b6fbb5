"""Ridge regression, solved in closed form."""

import torch
from torch import Tensor


def ridge(x: Tensor, y: Tensor, penalty: float) -> tuple[Tensor, Tensor]:
    """The W and b that minimise |y - xW - b|² + penalty · |W|²."""
    centred, targets = x - x.mean(0), y - y.mean(0)
    if len(x) < x.shape[1]:  # the same solution, from the smaller system
        weight = centred.T @ _solve(centred @ centred.T, targets, penalty)
    else:
        weight = _solve(centred.T @ centred, centred.T @ targets, penalty)
    return weight, y.mean(0) - x.mean(0) @ weight


def held_out(x: Tensor, y: Tensor, penalty: float, folds: Tensor, shown: Tensor | None = None) -> Tensor:
    """Each row's prediction by a fit to the other folds. With a single fold, the mean.

    `shown`, (..., rows, columns), is what the predictions are made from, if not `x`.
    """
    shown = x if shown is None else shown
    predicted = y.mean(0).repeat(*shown.shape[:-1], 1)
    for fold in folds.unique():
        if (others := folds != fold).any():
            weight, bias = ridge(x[others], y[others], penalty)
            predicted[..., ~others, :] = shown[..., ~others, :] @ weight + bias
    return predicted


def _solve(gram: Tensor, right: Tensor, penalty: float) -> Tensor:
    gram.diagonal().add_(penalty)
    return torch.cholesky_solve(right, torch.linalg.cholesky(gram))
