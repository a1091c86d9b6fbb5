"""Losses on labels, and on a batch's image-by-report scores."""

import torch
import torch.nn.functional as F
from torch import Tensor

from medreport.data.ranks import batch_mean


def bce(logits: Tensor, truth: Tensor, counted: Tensor | None = None, weight: Tensor | None = None) -> Tensor:
    """The mean over the studies that are `counted`. A classifier's outputs beyond `truth`'s are unused."""
    each = F.binary_cross_entropy_with_logits(
        logits[:, : truth.shape[1]].float(), truth.float(), pos_weight=weight, reduction="none"
    )
    return batch_mean(each, None if counted is None else counted[:, None].expand_as(each))


def hinge(scores: Tensor, margin: float, counted: Tensor | None = None) -> Tensor:
    """Against the hardest false pair, of each image and of each report. Pairs not `counted` play no part."""
    true = torch.eye(len(scores), dtype=torch.bool, device=scores.device)
    unused = true if counted is None else true | ~(counted[:, None] & counted)
    false = scores.masked_fill(unused, -torch.inf)
    each = (margin - scores.diagonal() + torch.stack([false.amax(0), false.amax(1)])).relu().mean(0)
    return batch_mean(each, counted)


def info_nce(scores: Tensor, allowed: Tensor, soft: Tensor, share: float) -> Tensor:
    """Row i's true pair is column i. `share` of its target is the softmax of `soft` instead."""
    log_p, guess = (each.float().masked_fill(~allowed, -torch.inf).log_softmax(1) for each in (scores, soft))
    of_guess = (guess.exp() * log_p.masked_fill(~allowed, 0)).sum(1)
    return -((1 - share) * log_p.diagonal() + share * of_guess).mean()
