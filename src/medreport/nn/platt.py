"""Platt scaling, which turns scores into calibrated log-odds, for many rare targets at once."""

from collections.abc import Sequence

import torch
from torch import Tensor

from medreport.progress import progress

# These are the standard deviations of the calibration's priors. The narrow one steadies rare findings.
LOG_SLOPE_STD = 0.3  # It is for the logarithm of a target's slope, about the common slope.
WIDE_PRIOR_STD = 10.0  # It is for the common slopes, and for each intercept.
CALIBRATION_CHUNK = 2**11  # So many studies at a time stay in the processor's cache.


@torch.enable_grad()
def fit_platt_scaling(inputs: Tensor, truth: Tensor) -> Tensor:
    """Fits a logistic calibration for each target, and returns (targets, 3): two slopes and an intercept.

    `inputs` is (studies, targets, 2): a target's own score, and that of its broader target. `truth` is NaN
    where a target does not apply to a study. The targets that apply to every study have common slopes, from
    which each departs a little. The other targets have common slopes of their own.
    """
    always_applies = truth.isfinite().all(0)
    common_slopes = inputs.new_zeros(2, 2, dtype=torch.double, requires_grad=True)
    # A target's row holds the logarithms of its slopes' two factors, over LOG_SLOPE_STD, and its intercept.
    per_target = inputs.new_zeros(truth.shape[1], 3, dtype=torch.double, requires_grad=True)
    optimizer = torch.optim.LBFGS([common_slopes, per_target], max_iter=500, line_search_fn="strong_wolfe")

    columns = (*inputs.unbind(-1), truth.nan_to_num(), truth.isfinite())
    chunks = list(zip(*(column.double().split(CALIBRATION_CHUNK) for column in columns), strict=True))

    def slopes() -> Tensor:
        return common_slopes[always_applies.long()] * (LOG_SLOPE_STD * per_target[:, :2]).exp()

    def closure() -> Tensor:
        optimizer.zero_grad()
        narrow = per_target[:, :2].square().sum()
        wide = per_target[:, 2].square().sum() + common_slopes.square().sum()
        prior = narrow + wide / WIDE_PRIOR_STD**2
        loss, slope_gradient, intercept_gradient = _cross_entropy(chunks, slopes(), per_target[:, 2])
        torch.autograd.backward(
            [prior / 2, slopes(), per_target[:, 2]],
            [torch.ones_like(prior), slope_gradient, intercept_gradient],
        )
        bar.update()
        return loss + prior.detach() / 2

    with progress(None, "Fitting the calibration", "passes") as bar:
        optimizer.step(closure)
    return torch.cat([slopes(), per_target[:, 2:]], dim=1).detach()


@torch.no_grad()
def _cross_entropy(
    chunks: Sequence[tuple[Tensor, ...]], slopes: Tensor, intercepts: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the summed binary cross-entropy, and its gradients in the slopes and in the intercepts.

    Written out, it is several times as quick as PyTorch's loss with automatic gradients.
    """
    own_slopes, broader_slopes = slopes.T.contiguous()
    loss, gradients = slopes.new_zeros(()), slopes.new_zeros(3, len(slopes))
    for own, broader, truth, applies in chunks:
        log_odds = (own * own_slopes).addcmul_(broader, broader_slopes).add_(intercepts.contiguous())
        losses = log_odds.clamp(min=0) - log_odds * truth - log_odds.abs().sigmoid_().log_()
        loss += (losses * applies).sum()
        errors = (log_odds.sigmoid() - truth) * applies
        gradients += torch.stack([(errors * own).sum(0), (errors * broader).sum(0), errors.sum(0)])
    return loss, gradients[:2].T, gradients[2]
