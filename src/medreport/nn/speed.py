"""Makes a model of stock layers quicker from outside, by giving them other kernels.

On x86, large float32 products and the papers' ResNets go to oneDNN, as under `torch.compile`. PyTorch's
default, MKL, is slower on AMD processors, and lays out the weights afresh for every product.
"""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_weights

from medreport.nn.attention import Attention
from medreport.nn.hub import Pretrained
from medreport.nn.state import PREPARED_WEIGHTS, fixed_weights
from medreport.nn.trunks import Trunk

Model = TypeVar("Model", bound=nn.Module)

# These are private to PyTorch, so a version without them gets the stock layers.
_ONEDNN_KERNELS = (
    "_linear_pointwise",
    "_reorder_linear_weight",
    "_convolution_pointwise_",
    "_reorder_convolution_weight",
)
_HAS_ONEDNN = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512") and all(
    hasattr(torch.ops.mkldnn, name) for name in _ONEDNN_KERNELS
)
_HAS_AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"  # Without it, MKL is as quick for a trunk.
_MIN_WEIGHTS = 2**17  # With fewer weights, oneDNN's cost per call outweighs its speed.
_MIN_ROWS = 64  # So it does with fewer rows, unless the weights are packed.
_MIN_PACKED_PRODUCTS = 2**21  # Smaller weights gain too, once packed, if a call multiplies so many numbers.
_MAX_UNPACKED_IMAGES = 8  # Packing a trunk's weights pays for more images than this.
_MAX_UNFOLDED_GRID = 16  # With more patches a side, a convolution's windows would take too much memory.
_DROPOUT_LEVELS = 2**16  # Dropout's probability is rounded to a multiple of 1 over this.
_MIN_DROPOUT_ELEMENTS = 2**13  # Fewer elements do not repay seeding a generator.
_MIN_WIDE_VOCABULARY = 4096  # From so many words on, the operations on each word's score take most of a step.
_MIN_GRU_NARROWING = 4  # A GRU's input must be so many times as wide as its gates to repay two products.
_MIN_LOGIT = -80  # Below this, a sigmoid would soon round to 0 in float32.
_TOP_K_BLOCK = 64
_FUSABLE_LAYERS = (
    nn.Conv2d,
    nn.BatchNorm2d,
    nn.ReLU,
    nn.Identity,
    nn.MaxPool2d,
    nn.AdaptiveAvgPool2d,
    nn.Flatten,
)


def speed_up(model: Model) -> Model:
    """Gives the layers of `model` quicker kernels, in place, and returns it.

    A user's own layers stay stock. So do pretrained networks, except trunks and those that set
    `takes_kernels`.
    """
    fast_classes = {
        nn.Linear: Linear,
        nn.Conv2d: _Conv2d,
        nn.Dropout: Dropout,
        nn.LogSigmoid: _LogSigmoid,
        nn.GRU: _GRU,
        Attention: _Attention,
        Trunk: _Trunk,
    }
    if type(model) in fast_classes:
        model.__class__ = fast_classes[type(model)]
    if (isinstance(model, Trunk) and _HAS_AVX512) or (isinstance(model, Pretrained) and model.takes_kernels):
        for layer in model.modules():
            if type(layer) is nn.Linear:
                speed_up(layer)
    if isinstance(model, Trunk):
        return model
    for name, child in model.named_children():
        if _is_from(type(child), "medreport"):
            speed_up(child)
        elif name == "trunk":  # Every pretrained network is held under this name.
            continue
        elif _is_built_by_medreport(model, name):
            speed_up(child)
        else:
            _speed_up_medreport_parts(child)
    return model


def _speed_up_medreport_parts(module: nn.Module) -> None:
    """Speeds up medreport's own modules inside a user's module, and nothing else of it."""
    for child in module.children():
        if _is_from(type(child), "medreport"):
            speed_up(child)
        else:
            _speed_up_medreport_parts(child)


def _is_built_by_medreport(parent: nn.Module, name: str) -> bool:
    """Returns whether the child `name` lies in a stock container, or a constructor of medreport's sets it."""
    if _is_from(type(parent), "torch"):
        return True
    constructors = [vars(cls).get("__init__") for cls in type(parent).mro() if _is_from(cls, "medreport")]
    return any(name in constructor.__code__.co_names for constructor in constructors if constructor)


def _is_from(cls: type, package: str) -> bool:
    """Returns whether a class is defined in a module of `package`."""
    return cls.__module__.startswith(f"{package}.")


def _can_use_onednn(x: Tensor) -> bool:
    """Returns whether oneDNN may compute with `x`. `torch.backends.mkldnn.enabled = False` turns it off."""
    return (
        _HAS_ONEDNN
        and x.is_cpu
        and x.dtype == torch.float32
        and bool(torch.backends.mkldnn.enabled)
        and not torch.is_autocast_enabled("cpu")
        and not torch._C._are_functorch_transforms_active()
    )


# Matrix products


class Linear(nn.Linear):
    """An `nn.Linear` that uses oneDNN where that is quicker."""

    def forward(self, x: Tensor) -> Tensor:
        """Returns the layer's output. Inside `fixed_weights`, the weight is packed only once."""
        if torch.compiler.is_compiling() or torch.is_grad_enabled():
            return linear(x, self.weight, self.bias)
        if (packed := PREPARED_WEIGHTS.get()) is None:
            return linear(x, self.weight, self.bias)
        is_large = (
            self.weight.numel() >= _MIN_WEIGHTS or x.numel() * self.out_features >= _MIN_PACKED_PRODUCTS
        )
        if not (is_large and _suits_onednn(x, self.weight)):
            return F.linear(x, self.weight, self.bias)
        if self not in packed:
            packed[self] = torch.ops.mkldnn._reorder_linear_weight(self.weight, _MIN_ROWS)
        return _onednn_linear(x, packed[self], self.bias)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, *, reads_words: bool = False) -> Tensor:
    """Returns `F.linear(x, weight, bias)`, by oneDNN where that is quicker.

    `reads_words` says that `x` has a column for each word of a large vocabulary.
    """
    is_large = weight.numel() >= _MIN_WEIGHTS and x.numel() >= _MIN_ROWS * x.shape[-1]
    if torch.compiler.is_compiling() or not (is_large and _suits_onednn(x, weight)):
        return F.linear(x, weight, bias)
    # It is reshaped out here, since a view made inside a Function could not be changed in place.
    return _OnednnLinear.apply(x.flatten(0, -2), weight, bias, reads_words).unflatten(0, x.shape[:-1])


class _Conv2d(nn.Conv2d):
    """An `nn.Conv2d` that computes a small grid of patches as one matrix product."""

    def forward(self, x: Tensor) -> Tensor:
        """Returns the convolution. The product spares a copy of the weights at every call."""
        is_plain = (self.stride, self.dilation, self.padding, self.groups) == ((1, 1), (1, 1), (0, 0), 1)
        channels_last = x.ndim == 4 and x.stride(1) == 1 and not x.is_contiguous()  # So is the result.
        if not (is_plain and channels_last and max(x.shape[2:]) <= _MAX_UNFOLDED_GRID):
            return super().forward(x)
        windows = x.permute(0, 2, 3, 1).unfold(1, self.kernel_size[0], 1).unfold(2, self.kernel_size[1], 1)
        y = linear(windows.flatten(3).flatten(1, 2), self.weight.flatten(1), self.bias)
        return y.unflatten(1, windows.shape[1:3]).permute(0, 3, 1, 2)


def _suits_onednn(x: Tensor, weight: Tensor) -> bool:
    """Returns whether oneDNN can multiply `x` by `weight`."""
    return x.ndim > 1 and x.dtype == weight.dtype and _can_use_onednn(x)


def _onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Returns oneDNN's linear product, which has no gradient. `weight` may be packed."""
    bias = None if bias is None else bias.contiguous()  # oneDNN ignores its strides.
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


class _OnednnLinear(torch.autograd.Function):
    """oneDNN's linear product with a gradient, for an `x` of two dimensions."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, reads_words: bool) -> Tensor:
        """Returns the product, and saves its factors."""
        ctx.save_for_backward(x, weight)
        ctx.reads_words = reads_words
        return _onednn_linear(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        """Returns the gradients of `x`, the weight and the bias, where they are needed."""
        x, weight = ctx.saved_tensors
        needs_x, needs_weight, needs_bias, _ = ctx.needs_input_grad
        return (
            linear(gradient, weight.T) if needs_x else None,
            _weight_gradient(gradient, x, reads_words=ctx.reads_words) if needs_weight else None,
            gradient.sum(0) if needs_bias else None,
            None,
        )


def _weight_gradient(gradient: Tensor, x: Tensor, *, reads_words: bool) -> Tensor:
    """Returns `gradient.T @ x`, by oneDNN if one factor is as wide as a large vocabulary.

    oneDNN copies its first factor, so the narrow one goes first.
    """
    if reads_words:
        return _OnednnLinear.apply(gradient.T, x.T, None, False)
    if gradient.shape[1] >= _MIN_WIDE_VOCABULARY:
        return _OnednnLinear.apply(x.T, gradient.T, None, False).T
    return gradient.T @ x


# Dropout


class Dropout(nn.Dropout):
    """An `nn.Dropout` with a quicker mask. PyTorch's own costs ten times as much on a CPU."""

    def forward(self, x: Tensor) -> Tensor:
        """Returns `x`, with dropout in training."""
        return dropout(x, self.p) if self.training else x


def dropout(x: Tensor, p: float) -> Tensor:
    """Returns `x` with each element zeroed with the probability `p`, and the rest scaled up.

    Each mask takes its seed from PyTorch's generator, so `torch.manual_seed` decides it.
    """
    dropped = round(p * _DROPOUT_LEVELS)
    if torch.compiler.is_compiling() or not (
        x.is_cpu and x.numel() >= _MIN_DROPOUT_ELEMENTS and 0 < dropped < _DROPOUT_LEVELS
    ):
        return F.dropout(x, p)
    # Each 64-bit draw serves four elements, as signed 16-bit numbers.
    bits = np.random.SFC64(int(torch.randint(2**62, ()))).random_raw(-(-x.numel() // 4))
    draws = torch.from_numpy(bits.view(np.int16)[: x.numel()]).view(x.shape)
    kept = torch.ge(draws, dropped - _DROPOUT_LEVELS // 2, out=x.new_empty(x.shape))
    return x * kept.mul_(_DROPOUT_LEVELS / (_DROPOUT_LEVELS - dropped))


class _Attention(Attention):
    """An `Attention` that avoids the fused kernel where that is slow on a CPU."""

    def attend(self, query: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, fused: bool) -> Tensor:
        """Returns the attention's output, by two plain products if there is dropout or `fused` is false."""
        p = self.dropout if self.training else 0.0
        if query.is_cpu and (p or not fused):  # No fused kernel has dropout on a CPU.
            return dropout(_attention_weights(query, keys, mask), p) @ values
        return super().attend(query, keys, values, mask, fused)


def _attention_weights(query: Tensor, keys: Tensor, mask: Tensor | None) -> Tensor:
    """Returns the (batch, heads, queries, keys) softmax weights, under a boolean or an additive mask."""
    scores = query * query.shape[-1] ** -0.5 @ keys.transpose(2, 3)
    if mask is None:
        return scores.softmax(-1)
    if mask.dtype != torch.bool:
        return scores.add_(mask).softmax(-1)
    # As in the fused kernel, a query that may see nothing gets zeros. A finite bias keeps NaN out.
    bias = scores.new_zeros(mask.shape).masked_fill_(~mask, torch.finfo(scores.dtype).min)
    weights = scores.add_(bias).softmax(-1)
    sees_a_key = mask.any(-1, keepdim=True)
    if torch.compiler.is_compiling() or not sees_a_key.all():
        return weights * sees_a_key
    return weights


# Wide vocabularies


class _LogSigmoid(nn.LogSigmoid):
    """An `nn.LogSigmoid` in two steps, which on a CPU are several times as quick as PyTorch's one."""

    def forward(self, x: Tensor) -> Tensor:
        """Returns the logarithm of the sigmoid. A wide `x` counts as no lower than `_MIN_LOGIT`."""
        is_wide = x.is_cpu and x.dtype == torch.float32 and x.shape[-1] >= _MIN_WIDE_VOCABULARY
        if not is_wide or torch._C._are_functorch_transforms_active():
            return super().forward(x)
        return _LogOfSigmoid.apply(x) if x.requires_grad else x.clamp(min=_MIN_LOGIT).sigmoid_().log_()


class _LogOfSigmoid(torch.autograd.Function):
    """The logarithm of the sigmoid, with a gradient that takes one pass where autograd would take four."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        """Returns the logarithm, and saves it with the sigmoid."""
        sigmoid = x.clamp(min=_MIN_LOGIT).sigmoid_()
        logarithm = sigmoid.log()
        ctx.save_for_backward(sigmoid, logarithm)
        return logarithm

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        """Returns the gradient times 1 - sigmoid."""
        sigmoid, logarithm = ctx.saved_tensors
        if torch.is_grad_enabled():  # A second derivative can flow only through the result.
            sigmoid = logarithm.exp()
        return torch.addcmul(gradient, gradient, sigmoid, value=-1)


class _GRU(nn.GRU):
    """An `nn.GRU` that projects an input as wide as a vocabulary by oneDNN, before the recurrence."""

    def forward(self, x: Any, hx: Any = None) -> Any:
        """Returns the outputs and the last hidden state, given the first one in `hx`."""
        gates = 3 * self.hidden_size
        is_plain = self.num_layers == 1 and self.bias and not self.bidirectional
        is_wide = self.input_size >= max(_MIN_WIDE_VOCABULARY, _MIN_GRU_NARROWING * gates)
        is_large = isinstance(x, Tensor) and x.ndim == 3 and x.shape[0] * x.shape[1] >= _MIN_ROWS
        suits = is_plain and is_wide and is_large and hx is not None
        if torch.compiler.is_compiling() or not (suits and _can_use_onednn(x)):
            return super().forward(x, hx)
        self.check_forward_args(x, hx, None)
        input_weight, *other_weights = self.all_weights[0]
        # PyTorch's recurrence always projects its input, so it is given a projection that changes nothing.
        return torch.gru(
            linear(x, input_weight, reads_words=True),
            hx,
            [torch.eye(gates), *other_weights],
            has_biases=True,
            num_layers=1,
            dropout=0.0,
            train=self.training,
            bidirectional=False,
            batch_first=self.batch_first,
        )


def top_k(scores: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Returns `scores.topk(k)`. On a CPU, a wide vocabulary is first cut to the blocks that can hold them."""
    words = scores.shape[-1]
    if not scores.is_cpu or words < max(_MIN_WIDE_VOCABULARY, 4 * k * _TOP_K_BLOCK):
        return scores.topk(k)
    in_blocks = words - words % _TOP_K_BLOCK
    blocks = scores[..., :in_blocks].unflatten(-1, (-1, _TOP_K_BLOCK)).amax(-1).topk(k).indices
    in_best_blocks = (blocks[..., None] * _TOP_K_BLOCK + torch.arange(_TOP_K_BLOCK)).flatten(-2)
    remainder = torch.arange(in_blocks, words).expand(*scores.shape[:-1], -1)
    candidates = torch.cat([in_best_blocks, remainder], dim=-1)
    values, places = scores.gather(-1, candidates).topk(k)
    return values, candidates.gather(-1, places)


# Trunks at inference


class _Trunk(Trunk):
    """A `Trunk` that packs its weights, and fuses a ResNet's layers, for large batches at inference."""

    def forward(self, pixels: Tensor) -> Tensor:
        """Returns the images' features, with the weights packed once if there are many images."""
        should_pack = len(pixels) > _MAX_UNPACKED_IMAGES and not torch.is_grad_enabled()
        with fixed_weights() if should_pack else nullcontext():
            return super().forward(pixels)

    def network(self, parts: int) -> Callable[[Tensor], Tensor]:
        """Returns the fused ResNet where there is one and it pays, and otherwise the plain network."""
        fused = fused_resnet(self.net) if parts > 2 else None  # A few images do not repay fusing.
        return fused or super().network(parts)


class _FusedConvolution:
    """A convolution with its batch norm folded in, and its activation in the same kernel."""

    def __init__(self, conv: Any, norm: Any) -> None:
        self.geometry = (conv.padding, conv.stride, conv.dilation, conv.groups)
        self.weight, self.bias = fuse_conv_bn_weights(
            conv.weight, conv.bias, norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias
        )

    def __call__(self, x: Tensor, activation: str = "relu") -> Tensor:
        return torch.ops.mkldnn._convolution_pointwise(x, *self._packed_arguments(x), activation, [], "")

    def add_to(self, shortcut: Tensor, x: Tensor) -> Tensor:
        """Returns ReLU(shortcut + convolution of `x`), written over `shortcut`."""
        add = torch.ops.mkldnn._convolution_pointwise_.binary
        return add(shortcut, x, *self._packed_arguments(x), "add", 1.0, "relu", [], "")

    def _packed_arguments(self, x: Tensor) -> tuple[Any, ...]:
        """Returns the kernel's arguments, with the weight packed for the size of `x` at the first call.

        The best layout depends on that size. In another layout, oneDNN repacks the weight at every call.
        """
        if not self.weight.is_mkldnn:
            self.weight = torch.ops.mkldnn._reorder_convolution_weight(self.weight, *self.geometry, x.shape)
        return self.weight, self.bias, *self.geometry


class _FusedBlock:
    """A ResNet's basic or bottleneck block, made of fused convolutions."""

    def __init__(self, block: Any) -> None:
        numbers = [n for n in (1, 2, 3) if hasattr(block, f"conv{n}")]
        self.convolutions = [
            _FusedConvolution(getattr(block, f"conv{n}"), getattr(block, f"bn{n}")) for n in numbers
        ]
        self.downsample = block.downsample and _FusedConvolution(*block.downsample)

    def __call__(self, x: Tensor) -> Tensor:
        shortcut = self.downsample(x, "none") if self.downsample else x
        for convolution in self.convolutions[:-1]:
            x = convolution(x)
        return self.convolutions[-1].add_to(shortcut, x)


def fused_resnet(net: Any) -> Callable[[Tensor], Tensor] | None:
    """Returns a fused `net.forward_features`, with the weights as they are now.

    It returns None for any network except timm's classic ResNets at inference.
    """
    if torch.is_grad_enabled() or not _is_classic_resnet(net) or not _can_use_onednn(net.conv1.weight):
        return None
    if not all(map(_is_safe_to_fuse, net.modules())):
        return None
    steps = [_FusedConvolution(net.conv1, net.bn1), net.maxpool, *map(_FusedBlock, _residual_blocks(net))]

    def features(x: Tensor) -> Tensor:
        for step in steps:
            x = step(x)
        return x

    return features


def _residual_blocks(net: Any) -> list[Any]:
    return [*net.layer1, *net.layer2, *net.layer3, *net.layer4]


def _is_safe_to_fuse(module: nn.Module) -> bool:
    """Returns whether fusing would skip nothing: no hook, and no statistics of the batch."""
    has_hooks = module._forward_hooks or module._forward_pre_hooks
    lacks_running_statistics = getattr(module, "running_mean", 0) is None
    return not (module.training or has_hooks or lacks_running_statistics)


def _is_classic_resnet(net: Any) -> bool:
    """Returns whether `net` is one of timm's ResNets with only the layers that can be fused."""

    def is_timms(module: nn.Module) -> bool:
        return type(module).__module__ == "timm.models.resnet"

    return (
        is_timms(net)
        and isinstance(net.conv1, nn.Conv2d)
        and isinstance(net.bn1, nn.BatchNorm2d)
        and isinstance(net.maxpool, nn.MaxPool2d)
        and all(type(module) in _FUSABLE_LAYERS for module in net.modules() if not list(module.children()))
        and all(
            is_timms(block) and block.se is None and (not block.downsample or len(block.downsample) == 2)
            for block in _residual_blocks(net)
        )
    )
