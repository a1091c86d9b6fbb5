"""The papers' ResNets for inference on x86: each convolution takes in its batch norm, shortcut and ReLU."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_weights

from medreport.nn.linear import onednn_takes

_PLAIN = (nn.Conv2d, nn.BatchNorm2d, nn.ReLU, nn.Identity, nn.MaxPool2d, nn.AdaptiveAvgPool2d, nn.Flatten)


class _Convolution:
    def __init__(self, conv: Any, norm: Any) -> None:
        self.geometry = (conv.padding, conv.stride, conv.dilation, conv.groups)
        weight, self.bias = fuse_conv_bn_weights(
            conv.weight, conv.bias, norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias
        )
        self.weight = torch.ops.mkldnn._reorder_convolution_weight(weight, *self.geometry)

    def __call__(self, x: Tensor, then: str = "relu") -> Tensor:
        return torch.ops.mkldnn._convolution_pointwise(
            x, self.weight, self.bias, *self.geometry, then, [], ""
        )

    def add_to(self, shortcut: Tensor, x: Tensor) -> Tensor:
        add = torch.ops.mkldnn._convolution_pointwise_.binary
        return add(shortcut, x, self.weight, self.bias, *self.geometry, "add", 1.0, "relu", [], "")


class _Block:
    def __init__(self, block: Any) -> None:
        numbers = [n for n in (1, 2, 3) if hasattr(block, f"conv{n}")]
        self.path = [_Convolution(getattr(block, f"conv{n}"), getattr(block, f"bn{n}")) for n in numbers]
        self.downsample = block.downsample and _Convolution(*block.downsample)

    def __call__(self, x: Tensor) -> Tensor:
        shortcut = self.downsample(x, "none") if self.downsample else x
        for convolution in self.path[:-1]:
            x = convolution(x)
        return self.path[-1].add_to(shortcut, x)


def fused_resnet(net: Any) -> Callable[[Tensor], Tensor] | None:
    """`net.forward_features` with its weights as they are now. None for all but timm's classic ResNets."""
    if torch.is_grad_enabled() or not _is_classic(net) or not onednn_takes(net.conv1.weight):
        return None
    if not all(map(_is_at_rest, net.modules())):
        return None
    steps = [_Convolution(net.conv1, net.bn1), net.maxpool, *map(_Block, _blocks(net))]

    def features(x: Tensor) -> Tensor:
        for step in steps:
            x = step(x)
        return x

    return features


def _blocks(net: Any) -> list[Any]:
    return [*net.layer1, *net.layer2, *net.layer3, *net.layer4]


def _is_at_rest(module: nn.Module) -> bool:
    """Fusing would skip a hook, and the statistics of the batch."""
    hooked = module._forward_hooks or module._forward_pre_hooks
    return not (module.training or hooked) and getattr(module, "running_mean", 0) is not None


def _is_classic(net: Any) -> bool:
    def is_timms(module: nn.Module) -> bool:
        return type(module).__module__ == "timm.models.resnet"

    return (
        is_timms(net)
        and isinstance(net.conv1, nn.Conv2d)
        and isinstance(net.bn1, nn.BatchNorm2d)
        and isinstance(net.maxpool, nn.MaxPool2d)
        and all(type(module) in _PLAIN for module in net.modules() if not list(module.children()))
        and all(
            is_timms(b) and b.se is None and (not b.downsample or len(b.downsample) == 2)
            for b in _blocks(net)
        )
    )
