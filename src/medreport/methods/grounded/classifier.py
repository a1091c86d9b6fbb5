"""Calibrated probabilities from frozen features: ridge regression, and Platt scaling of held-out scores."""

from collections.abc import Callable, Sequence
from itertools import product
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from medreport.methods.grounded.fitted import Fitted
from medreport.nn.platt import fit_platt_scaling
from medreport.nn.ridge import CHUNK_ROWS, column_means, cross_validated_ridge
from medreport.progress import progress

# It takes the indices of some training studies, and returns their sources and their `present` flags.
SourceReader = Callable[[Tensor], tuple[Sequence[Tensor], Tensor]]


class OutsideRows(NamedTuple):
    """Studies of another source, which inform the regression of some targets and not the calibration."""

    read_sources: SourceReader
    truth: Tensor  # (studies, targets) The column of a target that the source does not label is NaN.
    groups: Tensor  # (studies,) Each group is centred by itself, so that nothing is learnt from its look.
    weight: float


class Classifier(Fitted):
    """A linear model that predicts calibrated log-odds of binary targets, and expected word counts.

    It reads several sources, such as views, each as (studies, columns). Every study has the first source.
    A target's log-odds are linear in its own score and in a broader score, which is fitted to more cases.
    """

    centre: Tensor  # (columns,) of all the sources, side by side
    weight: Tensor  # (columns, targets + counts)
    bias: Tensor  # (counts,)
    broader: Tensor  # (targets, targets) It maps all the scores to each target's broader score.
    slopes: Tensor  # (combinations, targets, 2) Each combination of sources has its own calibration.
    intercepts: Tensor  # (combinations, targets)

    def __init__(self, assets: dict[str, Any]) -> None:
        names = ("centre", "weight", "bias", "broader", "slopes", "intercepts")
        super().__init__(assets, **{name: torch.zeros(0) for name in names})

    def forward(self, sources: Sequence[Tensor], present: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the targets' log-odds and the expected counts. `present` is (studies, sources)."""
        with torch.autocast(present.device.type, enabled=False):
            outputs = _centre_sources(sources, present, self.centre) @ self.weight
            scores, counts = outputs.tensor_split([len(self.broader)], dim=1)
            # The flags of the optional sources, read as a binary number, index the calibrations.
            bit_values = 2 ** torch.arange(len(sources) - 1).flip(0).to(present.device)
            combination = (present[:, 1:] * bit_values).sum(1)
            inputs = _calibration_inputs(scores, self.broader)
            log_odds = (inputs * self.slopes[combination]).sum(-1) + self.intercepts[combination]
            return log_odds, counts + self.bias

    def fit(
        self,
        read_sources: SourceReader,
        centres: Sequence[Tensor],
        scales: Sequence[Tensor],
        truth: Tensor,
        counts: Tensor,
        broader: Tensor,
        folds: Tensor,
        penalty: float,
        outside: OutsideRows | None = None,
    ) -> None:
        """Fits the regression to all the studies, and the calibration to scores held out by `folds`.

        `truth` is (studies, targets). It is NaN where a target does not apply, as with the side of an absent
        finding. Each source is centred on its `centres`, and its `scales` say how much its columns count.
        The studies are read a chunk at a time, so that their features need not fit in memory.
        """
        centre = torch.cat(list(centres))
        scale = torch.cat(list(scales))
        widths = list(map(len, centres))
        y = (truth - truth.nanmean(0)).nan_to_num()
        all_rows = torch.arange(len(truth))

        def features(rows: Tensor) -> Tensor:
            return _centre_sources(*read_sources(rows), centre) * scale

        targets = y.shape[1]
        mean_counts = column_means(counts)

        def read(rows: Tensor) -> tuple[Tensor, Tensor]:
            return features(rows), torch.cat([y[rows], counts[rows] - mean_counts], 1)

        weight, fold_weights = cross_validated_ridge(read, folds, len(centre), penalty, targets)
        if outside:  # The targets that the outside studies label are fitted again, to both sources.
            joint = _JointRegression(features, y, outside, centre, scale)
            joint_weight, joint_fold_weights = joint.weights(folds, penalty)
            weight[:, joint.columns] = joint_weight[:, joint.columns]
            for fold, fold_weight in fold_weights.items():
                fold_weight[:, joint.columns] = joint_fold_weights[fold][:, joint.columns]

        held_out = y.new_zeros(len(widths), *y.shape)  # What each source adds to the held-out scores.
        chunks = [(fold, rows) for fold in fold_weights for rows in all_rows[folds == fold].split(CHUNK_ROWS)]
        for fold, rows in progress(chunks, "Scoring held-out studies", "chunks"):
            weights = fold_weights[fold].split(widths)
            for source, x in enumerate(features(rows).split(widths, 1)):
                held_out[source, rows] = x @ weights[source]
        score_std = _column_std(held_out.sum(0))
        broader = broader / _column_std(held_out.sum(0) / score_std @ broader)

        calibrations = []
        for has_optional_source in product((False, True), repeat=len(widths) - 1):
            scores = held_out[torch.tensor([True, *has_optional_source])].sum(0) / score_std
            calibrations.append(fit_platt_scaling(_calibration_inputs(scores, broader), truth))
        weight[:, :targets] /= score_std
        self.set_buffers(
            centre=centre,
            weight=scale[:, None] * weight,
            bias=mean_counts,
            broader=broader,
            slopes=torch.stack(calibrations)[..., :2],
            intercepts=torch.stack(calibrations)[..., 2],
        )


class _JointRegression:
    """The regression on a data set's own studies together with outside ones, which are centred by group."""

    def __init__(
        self,
        features: Callable[[Tensor], Tensor],
        y: Tensor,
        outside: OutsideRows,
        centre: Tensor,
        scale: Tensor,
    ) -> None:
        """`features` gives those of some own studies, and `y` holds all their centred targets."""
        self._own_features = features
        self._own_y = y
        self._outside = outside
        self._centre, self._scale = centre, scale
        self.columns = outside.truth[0].isfinite().nonzero()[:, 0]  # The outside studies label these targets.

        membership = F.one_hot(outside.groups).float()
        shares = membership / membership.sum(0)  # (studies, groups)
        chunks = torch.arange(len(shares)).split(CHUNK_ROWS)
        self._group_means = torch.stack([shares[rows].T @ self._features(rows) for rows in chunks]).sum(0)
        self._y = (outside.truth - (shares.T @ outside.truth)[outside.groups]).nan_to_num()

    def weights(self, folds: Tensor, penalty: float) -> tuple[Tensor, dict[int, Tensor]]:
        """Returns `cross_validated_ridge` of the own studies, in these folds, and all the outside ones."""
        folds = F.pad(folds, (0, len(self._y)), value=-1)
        return cross_validated_ridge(self._read, folds, len(self._centre), penalty, self._y.shape[1])

    def _read(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Returns some rows' features and targets. The outside studies are numbered after the own ones."""
        count = len(self._own_y)
        own, other = rows[rows < count], rows[rows >= count] - count
        parts = [(self._own_features(own), self._own_y[own])] if len(own) else []
        if len(other):
            factor = self._outside.weight**0.5
            x = self._features(other) - self._group_means[self._outside.groups[other]]
            parts.append((factor * x, factor * self._y[other]))
        x, y = map(torch.cat, zip(*parts, strict=True))
        return x, y

    def _features(self, rows: Tensor) -> Tensor:
        return _centre_sources(*self._outside.read_sources(rows), self._centre) * self._scale


def _calibration_inputs(scores: Tensor, broader: Tensor) -> Tensor:
    """Returns (studies, targets, 2): the asinh of each target's own score and of its broader score.

    The scores have a long tail, in which log-odds that were linear in them would be too sure.
    """
    return torch.stack([scores, scores @ broader], dim=-1).asinh()


def _centre_sources(sources: Sequence[Tensor], present: Tensor, centre: Tensor) -> Tensor:
    """Returns the centred sources side by side. One that a study lacks counts as the training mean."""
    centres = centre.split([source.shape[1] for source in sources])
    centred = [
        (source.float() - mean) * is_present[:, None]
        for source, mean, is_present in zip(sources, centres, present.T, strict=True)
    ]
    return torch.cat(centred, dim=1)


def _column_std(scores: Tensor) -> Tensor:
    """Returns each column's standard deviation, or 1 for a constant column, so that it can divide."""
    std = scores.std(0, correction=0) if scores.shape[1] else scores.new_zeros(0)
    return torch.where(std > 1e-9, std, 1)
