"""Linear layers whose large float32 products go to oneDNN on x86, as they do under `torch.compile`.

PyTorch's default, MKL, is slower on AMD processors, and lays out the weights afresh for every product.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# These are private to PyTorch, so a version without them gets the stock layers.
_KERNELS = (
    "_linear_pointwise",
    "_reorder_linear_weight",
    "_convolution_pointwise_",
    "_reorder_convolution_weight",
)
_HAS_ONEDNN = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512") and all(
    hasattr(torch.ops.mkldnn, name) for name in _KERNELS
)
_LARGE = 2**17  # weights; below this, oneDNN's cost per call outweighs its rate
_MANY = 64  # rows, likewise, unless the weights are packed

_packed: ContextVar[dict[nn.Module, Tensor] | None] = ContextVar("packed", default=None)


class Linear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        if torch.compiler.is_compiling() or not _suits(x, self.weight):
            return F.linear(x, self.weight, self.bias)
        if (packed := _packed.get()) is None or torch.is_grad_enabled():
            return linear(x, self.weight, self.bias)
        if self not in packed:
            packed[self] = torch.ops.mkldnn._reorder_linear_weight(self.weight, _MANY)
        return _product(x, packed[self], self.bias)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if torch.compiler.is_compiling() or not _suits(x, weight) or x.numel() < _MANY * x.shape[-1]:
        return F.linear(x, weight, bias)
    # Reshaped out here, since a view made inside a Function could not be changed in place.
    return _Product.apply(x.flatten(0, -2), weight, bias).unflatten(0, x.shape[:-1])


@contextmanager
def fixed_weights() -> Iterator[None]:
    """A promise that no weight changes inside, so that each `Linear` packs its own once."""
    token = _packed.set({})
    try:
        yield
    finally:
        _packed.reset(token)


def onednn_takes(x: Tensor) -> bool:
    """`torch.backends.mkldnn.enabled = False` turns it off."""
    return (
        _HAS_ONEDNN
        and x.is_cpu
        and x.dtype == torch.float32
        and bool(torch.backends.mkldnn.enabled)
        and not torch.is_autocast_enabled("cpu")
    )


def _suits(x: Tensor, weight: Tensor) -> bool:
    return weight.numel() >= _LARGE and x.dtype == weight.dtype and onednn_takes(x)


def _product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    bias = None if bias is None else bias.contiguous()  # oneDNN ignores its strides
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _product(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), (for_x, for_weight, for_bias) = ctx.saved_tensors, ctx.needs_input_grad
        return (
            linear(gradient, weight.T) if for_x else None,
            gradient.T @ x if for_weight else None,
            gradient.sum(0) if for_bias else None,
        )
