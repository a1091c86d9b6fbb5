"""Says how the authors' code names a model's weights, and converts those weights into ours."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from medreport.data.vocabulary import PAD, SPECIALS, START, UNK
from medreport.errors import MedreportError
from medreport.nn.checkpoint_names import Weights
from medreport.settings import Values

Renamings = Sequence[tuple[str, str]]  # Each is a regular expression and its replacement, applied in turn.

TRUNK = "vision.trunk.net."
_IMPOSSIBLE = -1e4  # A token with this output bias gets no probability.
# The authors wrap a ResNet's children in a Sequential, which numbers them.
_RESNET_CHILDREN = {0: "conv1", 1: "bn1", 4: "layer1", 5: "layer2", 6: "layer3", 7: "layer4"}
# A ResNet is known by the blocks of its four stages, and by its output channels.
_RESNETS: dict[tuple[tuple[int, ...], int], str] = {
    ((2, 2, 2, 2), 512): "timm/resnet18.tv_in1k",
    ((3, 4, 6, 3), 512): "timm/resnet34.tv_in1k",
    ((3, 4, 6, 3), 2048): "timm/resnet50.tv_in1k",
    ((3, 4, 23, 3), 2048): "timm/resnet101.tv_in1k",
    ((3, 8, 36, 3), 2048): "timm/resnet152.tv_in1k",
}

_FIRST_RENAMINGS: Renamings = (
    (r"^encoder_decoder\.(model\.)?", ""),
    *(
        (rf"^(visual_extractor\.model|vision)\.{number}\.", f"{TRUNK}{name}.")
        for number, name in _RESNET_CHILDREN.items()
    ),
)
_LAST_RENAMINGS: Renamings = (
    (r"^att_embed\.", "project."),
    (r"\.self_attn\.", ".attention."),
    (r"\.src_attn\.", ".cross."),
    (r"\.linears\.0\.", ".query."),
    (r"\.linears\.1\.", ".key."),
    (r"\.linears\.2\.", ".value."),
    (r"\.linears\.3\.", ".out."),
    (r"\.w_1\.", ".0."),
    (r"\.w_2\.", ".3."),
    (r"\.sublayer\.0\.", ".around_attention."),
    (r"\.sublayer\.[12]\.", ".around_feed_forward."),
    (r"\bnorm\.(gamma|a_2)$", "norm.weight"),
    (r"\bnorm\.(beta|b_2)$", "norm.bias"),
)


@dataclass(frozen=True)
class Layout:
    """The weights of one of the authors' models."""

    marker: str  # No other of these models has a weight of this name.
    decoder: str  # The names of our decoder's weights begin with this.
    renamings: Renamings
    unused: str = r"\.pe$"  # These weights play no part in generating a report. `pe` holds fixed sinusoids.
    model: Values = field(default_factory=dict)  # our settings, where they differ from their defaults
    trunk: Values = field(default_factory=dict)


LAYOUTS = {
    "r2gen": Layout(
        marker="encoder_decoder.model.rm.W.weight",
        decoder="",
        renamings=(
            (r"^(decoder\.layers\.\d+)\.sublayer\.(\d)\.norm\.", r"\1.norms.\2."),
            (r"\.mlp_gamma\.", ".g."),
            (r"\.mlp_beta\.", ".b."),
            (r"^decoder\.", ""),
            (r"^rm\.attn\.", "memory.attention."),
            (r"^rm\.mlp\.", "memory.mlp."),
            (r"^rm\.W\.", "memory.w."),
            (r"^rm\.U\.", "memory.u."),
        ),
    ),
    "cmn": Layout(
        marker="encoder_decoder.memory_matrix",
        decoder="decoder.",
        renamings=(
            (r"^(decoder\.layers\.\d+)\.sublayer\.1\.", r"\1.around_cross."),
            (r"^cmn\.", "memory."),
            (r"^memory_matrix$", "memory.matrix"),
        ),
        unused=r"\.pe$|^encoder_decoder\.model\.cmn\.",  # The memory's maps are stored twice.
    ),
    "token_mixer": Layout(
        marker="att_embed_image.0.weight",
        decoder="decoder.",
        renamings=(
            (r"^cnn\.", "image_encoder.convolution."),
            (r"^att_embed_image\.", "image_encoder.mlp."),
        ),
        # The text encoder acts only in training, and the cross-attention is never called.
        unused=r"\bpe$|^word_|^att_embed_report\.|\.src_attn\.|\.encoder\.norm\.",
        # The last three act only if the model is fine-tuned, and are those of `paper` size.
        model={"objective": "v", "convolution_lr": 2e-5, "mixing_rounds": 9, "text_norm": "post"},
        trunk={"pixel_mean": 0.483, "pixel_std": 0.235},
    ),
}


def rename(stored: Weights, layout: Layout) -> Weights:
    """Returns the weights that generating needs, in float32 and under our names."""
    renamings = (
        *_FIRST_RENAMINGS,
        *layout.renamings,
        (r"^tgt_embed\.0\.lut\.", f"{layout.decoder}embedding.table."),
        (r"^logit\.", f"{layout.decoder}head."),
        *_LAST_RENAMINGS,
    )
    weights = {}
    for name, value in stored.items():
        if not re.search(layout.unused, name):
            for pattern, replacement in renamings:
                name = re.sub(pattern, replacement, name)
            weights[name] = value.float()
    return weights


def count_words(weights: Weights, layout: Layout) -> int:
    """Returns the number of words of renamed weights, with the unknown word and without id 0."""
    return len(weights[f"{layout.decoder}head.bias"]) - 1


def model_settings(weights: Weights, layout: Layout) -> Values:
    """Returns the settings under `model` that the shapes of renamed weights tell."""
    width = weights[f"{layout.decoder}head.weight"].shape[-1]
    settings = {"width": width, **layout.model}
    for prefix, stack in (("", f"{layout.decoder}layers"), ("encoder_", "encoder.layers")):
        if layers := _count_layers(weights, stack):
            settings[f"{prefix}layers"] = layers
            settings[f"{prefix}feed_forward"] = len(weights[f"{stack}.0.feed_forward.0.weight"])
    if "memory.matrix" in weights:
        settings["slots"] = len(weights["memory.matrix"])
    if "memory.w.weight" in weights:
        settings["slots"] = weights["layers.0.norms.0.g.0.weight"].shape[-1] // width
    return settings


def find_resnet(weights: Weights) -> tuple[str, int]:
    """Returns the name and the output channels of the ResNet among renamed weights."""
    blocks = tuple(_count_layers(weights, f"{TRUNK}layer{stage}") for stage in range(1, 5))
    channels = len(weights.get(f"{TRUNK}layer4.0.downsample.0.weight", ()))
    if (blocks, channels) not in _RESNETS:
        raise MedreportError(
            "The checkpoint holds no ResNet of 18, 34, 50, 101 or 152 layers. If the model was trained on "
            "the features of a trunk that it does not hold, name that one with --trunk."
        )
    return _RESNETS[blocks, channels], channels


def convert(weights: Weights, layout: Layout, words: Sequence[str]) -> Weights:
    """Returns renamed weights in the form of our layers. `words` are the authors', from id 1 on."""
    weights = dict(weights)
    for name, value in list(weights.items()):
        if ".key." in name:
            keys, values = weights.pop(name), weights.pop(name.replace(".key.", ".value."))
            weights[name.replace(".key.", ".key_value.")] = torch.cat([keys, values])
        elif re.search(r"\bnorm\.weight$", name):
            # The authors' norm divides by the unbiased deviation, and PyTorch's by the biased one.
            weights[name] = value * math.sqrt(1 - 1 / len(value))

    # Their id 0 pads, starts and ends a report. We have a token for each, and then the unknown word.
    id_of = {word: number for number, word in enumerate(words, 1)}
    rows = [0, 0, 0, id_of.pop(SPECIALS[UNK]), *id_of.values()]
    for name in ("embedding.table.weight", "head.weight", "head.bias"):
        weights[layout.decoder + name] = weights[layout.decoder + name][rows]
    weights[f"{layout.decoder}head.bias"][[PAD, START]] = _IMPOSSIBLE
    return weights


def _count_layers(weights: Weights, stack: str) -> int:
    """Returns the number of layers whose weights are named `STACK.0.…`, `STACK.1.…` and so on."""
    names = (name.removeprefix(f"{stack}.") for name in weights if name.startswith(f"{stack}."))
    return len({name.partition(".")[0] for name in names})
