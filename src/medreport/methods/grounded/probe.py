"""Step 1: a linear probe reads a study's findings, and the phrases that its report is likely to hold."""

from typing import Any

import torch
from torch import Tensor

from medreport.methods.grounded.fitted import Fitted, blank
from medreport.nn.ridge import held_out, ridge

COMPONENTS = 128  # principal components that are kept of a region's channels


class Probe(Fitted):
    """It takes (studies, 2, regions, channels): the first view and the mean of the others.

    `present` (studies, 2) says which of the two a study has.
    """

    centre: Tensor
    basis: Tensor
    weight: Tensor  # its columns are the classes, then the phrases
    bias: Tensor
    threshold: Tensor  # (2, classes): for a study of one view, whose scores vary less, and of more
    spread: Tensor
    patterns: Tensor  # (patterns, classes): the sets of findings that occur in training

    def __init__(self, note: dict[str, Any], regions: int, channels: int) -> None:
        super().__init__(
            note,
            centre=blank(2, regions, channels),
            basis=blank(2, channels, 1),
            weight=blank(2 * regions, 2),
            bias=blank(2),
            threshold=blank(2, 1),
            spread=blank(2, 1),
            patterns=blank(1, 1),
        )

    @property
    def classes(self) -> int:
        return self.threshold.shape[1]

    def centred(self, views: Tensor, present: Tensor) -> Tensor:
        """A view that a study lacks counts as the training set's mean."""
        return (views - self.centre) * present[:, :, None, None]

    def forward(self, centred: Tensor, present: Tensor) -> tuple[Tensor, Tensor]:
        """Each class's margin over its threshold, in standard deviations, and each phrase's chance."""
        with torch.autocast(centred.device.type, enabled=False):
            outputs = _components(centred.float(), self.basis) @ self.weight + self.bias
        scores, phrases = outputs.tensor_split([self.classes], dim=1)
        kind = present[:, 1].long()
        return (scores - self.threshold[kind]) / self.spread[kind].clamp(min=1e-6), phrases.clamp(0, 1)

    def decide(self, margins: Tensor) -> Tensor:
        """The known pattern with the largest sum of margins, so never both normal and abnormal."""
        return self.patterns[(margins[:, None] * self.patterns).sum(-1).argmax(1)]

    def fit(
        self,
        views: Tensor,
        present: Tensor,
        truth: Tensor,
        phrases: Tensor,
        folds: Tensor,
        penalty: float,
        caution: Tensor,
    ) -> None:
        """`truth` is (studies, classes) and `phrases` (studies, phrases). It overwrites `views`."""
        weights = present[:, :, None, None]
        centre = views.mul_(weights).sum(0) / weights.sum(0).clamp(min=1)
        centred = views.sub_(centre).mul_(weights)
        basis = torch.stack([_principal_axes(view.flatten(0, 1)) for view in centred.unbind(1)])
        x = _components(centred, basis)
        size = x.square().sum(1).mean().sqrt().clamp(min=1e-6)  # so that `penalty` suits any trunk
        weight, bias = ridge(x / size, torch.cat([truth, phrases], dim=1), penalty)
        first_view = x * (torch.arange(x.shape[1]) < x.shape[1] // 2)
        scores = held_out(x / size, truth, penalty, folds, torch.stack([first_view, x]) / size)
        self.keep(
            centre=centre,
            basis=basis / size,
            weight=weight,
            bias=bias,
            threshold=torch.stack([thresholds(truth, each, caution) for each in scores]),
            spread=scores.std(1, correction=0),
            patterns=truth.unique(dim=0),
        )


def thresholds(truth: Tensor, scores: Tensor, caution: Tensor) -> Tensor:
    """For each class, the cut that maximises F1 less `caution` times the share of the studies above it.

    Where no cut scores above 0, the threshold lies out of reach.
    """
    ranked, order = scores.sort(dim=0, descending=True, stable=True)
    flagged = torch.arange(1, len(truth) + 1)[:, None]
    f1 = 2 * truth.gather(0, order).cumsum(0) / (truth.sum(0) + flagged)
    best, place = (f1 - caution * flagged / len(truth)).max(0, keepdim=True)
    between = (ranked + torch.cat([ranked[1:], ranked[-1:]])) / 2
    return torch.where(best > 0, between.gather(0, place), ranked[:1] + 1)[0]


def _components(centred: Tensor, basis: Tensor) -> Tensor:
    return torch.einsum("svrc,vck->svrk", centred, basis).flatten(1)


def _principal_axes(rows: Tensor) -> Tensor:
    return torch.linalg.eigh(rows.T @ rows).eigenvectors[:, -COMPONENTS:]
