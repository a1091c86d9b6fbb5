"""Ridge regression, solved in closed form."""

from collections.abc import Callable
from copy import deepcopy

import torch
from torch import Tensor

from medreport.nn.speed import linear
from medreport.progress import progress

CHUNK_ROWS = 2048  # So many rows are in memory at once.
_GRAM_BLOCK = 512  # So many columns of xᵀx are one product.

RowReader = Callable[[Tensor], tuple[Tensor, Tensor]]  # It returns x and y for the rows at some indices.


def ridge(x: Tensor, y: Tensor, penalty: float) -> tuple[Tensor, Tensor]:
    """Returns the W and b that minimise |y - xW - b|² + penalty · |W|²."""
    centred, targets = x - x.mean(0), y - y.mean(0)
    if len(x) < x.shape[1]:  # The dual form gives the same solution from a smaller system.
        weight = centred.T @ _solve_penalised(centred @ centred.T, targets, penalty)
    else:
        weight = _solve_penalised(centred.T @ centred, centred.T @ targets, penalty)
    return weight, y.mean(0) - x.mean(0) @ weight


def cross_validated_ridge(
    read: RowReader, folds: Tensor, columns: int, penalty: float, held_out_targets: int
) -> tuple[Tensor, dict[int, Tensor]]:
    """Returns the W of `ridge` for all rows, and for each fold the W of the other rows.

    `folds` gives each row's fold, or -1 for a row that is never held out. A fold's W has only the first
    `held_out_targets` columns. Memory depends on the `columns` of x and not on its rows. Both x and y should
    be roughly centred, or rounding takes over.
    """
    rows = torch.arange(len(folds))
    numbers = folds[folds >= 0].unique().tolist()
    if len(numbers) == 1:  # Without the only fold, nothing would be left to learn from.
        numbers = []
    if len(rows) <= max(columns, CHUNK_ROWS):
        x, y = read(rows)
        without = {n: ridge(x[folds != n], y[folds != n, :held_out_targets], penalty)[0] for n in numbers}
        return ridge(x, y, penalty)[0], without

    # Taking a fold's rows out of the sums of all is a quarter of the work of summing the other four again.
    with progress(None, "Fitting a regression", "rows", total=len(rows) + int((folds >= 0).sum())) as bar:

        def add(sums: _Sums, rows: Tensor, sign: int) -> _Sums:
            for chunk in rows.split(CHUNK_ROWS):
                sums.add(*read(chunk), sign)
                bar.update(len(chunk))
            return sums

        total = add(_Sums(columns), rows, 1)
        without = {
            n: add(deepcopy(total), rows[folds == n], -1).solve(penalty, held_out_targets) for n in numbers
        }
    return total.solve(penalty), without


class _Sums:
    """The sums over rows that decide a regression. Of the symmetric xᵀx, only the lower half is kept."""

    def __init__(self, columns: int) -> None:
        self.gram = torch.zeros(columns, columns)
        self.cross = self.x = self.y = torch.zeros(())
        self.rows = 0

    def add(self, x: Tensor, y: Tensor, sign: int) -> None:
        """Adds these rows or, with the sign -1, takes them out."""
        by_column = x.T.contiguous()
        for start in range(0, len(by_column), _GRAM_BLOCK):
            block = slice(start, start + _GRAM_BLOCK)
            self.gram[start:, block].add_(linear(by_column[start:], by_column[block]), alpha=sign)
        self.cross = self.cross + sign * linear(by_column, y.T.contiguous())
        self.x = self.x + sign * x.sum(0)
        self.y = self.y + sign * y.sum(0)
        self.rows += sign * len(x)

    def solve(self, penalty: float, targets: int | None = None) -> Tensor:
        """Returns the weights of the first `targets`, or of all. It overwrites `gram`, so call it once."""
        self.gram.addr_(self.x, self.x, alpha=-1 / self.rows)  # This centres it.
        cross = self.cross - self.x.outer(self.y) / self.rows
        return _solve_penalised(self.gram, cross[:, :targets], penalty)


def column_means(table: Tensor) -> Tensor:
    """Returns the means of a table of truth values or counts, with no copy of it all as floats."""
    return torch.stack([chunk.float().sum(0) for chunk in table.split(CHUNK_ROWS)]).sum(0) / len(table)


def _solve_penalised(gram: Tensor, right_side: Tensor, penalty: float) -> Tensor:
    """Solves (gram + penalty · I) w = right_side by Cholesky's method, which reads `gram`'s lower half.

    It changes `gram` in place.
    """
    gram.diagonal().add_(penalty)
    return torch.cholesky_solve(right_side, torch.linalg.cholesky(gram))
