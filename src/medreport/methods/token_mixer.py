"""Token-Mixer (Yang et al., IEEE Transactions on Medical Imaging, 2024), with its ablations as settings.

Equation numbers are the paper's. Eq. 6-9, attention and the feed-forward block, are in `nn/`.
"""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from medreport.data.context import (
    INDICATION,
    INDICATION_TOKENS,
    PRIOR_REPORT,
    ContextKind,
    HashedWords,
    context_columns,
)
from medreport.data.devices import send
from medreport.data.loader import Batch
from medreport.errors import MedreportError
from medreport.methods.base import Epoch, Losses, Method, Parts, nll, word_vocabulary
from medreport.nn.context import drop_context, prior_features
from medreport.nn.decoders import CrossAttentionDecoder, Decoder, PrefixDecoder
from medreport.nn.hub import check_model_name
from medreport.nn.layers import DecoderLayer, Dimensions
from medreport.nn.state import State
from medreport.nn.text_encoders import HubEncoder, WordEncoder
from medreport.nn.trunks import TrunkSettings
from medreport.nn.vision import Vision
from medreport.settings import Count, NonNegative, Range, Share

KERNEL_SIZE = 5  # A 7×7 grid becomes 3×3, so a prompt has N = 9 tokens.
BUILT_IN_TEXT_ENCODERS = ("scratch", "training_reports")

FurtherLosses = Callable[[Batch, Tensor, Tensor, Epoch], Losses]  # See `TokenMixer.further_losses`.


@dataclass(frozen=True)
class MixerSettings(Dimensions):
    """Token-Mixer's settings under `model`."""

    # The prompt enters at every layer, at the first alone, or through cross-attention.
    decoder: Literal["tailored", "first_layer", "cross_attention"] = "tailored"
    # This decides which prompts are trained in which epoch. See `prompts_of`.
    objective: Literal["algorithm_1", "v", "t", "v_or_t", "v_plus_t", "mixed_only"] = "algorithm_1"
    round_gap: Annotated[int, Range(2)] = 4  # A round of Algorithm 1 has this many epochs.
    mixing_ratio: Share | None = None  # It is λ. With null, λ rises from round to round.
    # A rising λ reaches 1 in this round, and stays there. With null, that is the last round.
    mixing_rounds: Annotated[int, Range(2)] | None = None
    convolution_lr: NonNegative | None = None  # The 5 × 5 convolution's rate. With null it is `train.lr`.
    # It is `scratch`, `training_reports` (pretrained on them by masking words) or a hub model's name.
    text_encoder: str = "scratch"
    text_pretraining_epochs: Count = 3  # Only `training_reports` is pretrained here.
    text_norm: Literal["pre", "post"] | None = None  # The text encoder's `norm`. Null takes the decoder's.
    prompt_dropout: Share = 0.5
    context: tuple[ContextKind, ...] = ()  # The paper has no context. See `ContextEncoder`.
    context_dropout: Share = 0.25


class ImageEncoder(nn.Module):
    """Turns the trunk's features into the image tokens V (section III-A)."""

    def __init__(self, channels: int, grid: int, width: int) -> None:
        super().__init__()
        self.grid = grid
        self.convolution = nn.Conv2d(channels, 2 * width, KERNEL_SIZE)
        self.mlp = nn.Sequential(nn.Linear(2 * width, width), nn.ReLU(), nn.Linear(width, width))

    def forward(self, features: Tensor) -> Tensor:
        """Maps (images, patches, channels) features to (images, N, width) tokens."""
        maps = features.unflatten(1, (self.grid, self.grid)).permute(0, 3, 1, 2)
        return self.mlp(self.convolution(maps).flatten(2).transpose(1, 2))


class StructuredTextEncoder(nn.Module):
    """Turns a report into the text tokens T, as many as the image has (section III-B)."""

    def __init__(self, words: nn.Module, width: int, tokens: int) -> None:
        super().__init__()
        self.words = words
        self.w1 = nn.Linear(width, width, bias=False)
        self.w2 = nn.Linear(width, tokens, bias=False)
        self.w = nn.Linear(width, width, bias=False)

    def forward(self, *inputs: Tensor) -> Tensor:
        """Returns (studies, N, width) tokens.

        `inputs` go to the word encoder, and are usually just tokens.
        """
        s, present = self.words(*inputs)
        a = self.w2(self.w1(s).tanh()).masked_fill(~present[:, :, None], -torch.inf).softmax(dim=1)  # eq. 1
        return self.w(a.transpose(1, 2) @ s)  # eq. 2


class ContextEncoder(nn.Module):
    """Turns the indication, the prior report and the prior image into N more tokens each.

    This is our addition. Its tokens follow whichever prompt is in use, and are never mixed.
    """

    def __init__(self, settings: MixerSettings, vision: Vision, tokens: int, max_length: int) -> None:
        super().__init__()
        max_lengths = {INDICATION: INDICATION_TOKENS, PRIOR_REPORT: max_length}
        columns = context_columns(settings.context)
        self.max_lengths = {column: length for column, length in max_lengths.items() if column in columns}
        self.texts = nn.ModuleDict()
        for column in self.max_lengths:
            words = WordEncoder(len(HashedWords()), settings)
            self.texts[column] = StructuredTextEncoder(words, settings.width, tokens)
        if "prior" in settings.context:
            self.image = ImageEncoder(vision.channels, vision.grid, settings.width)

    def forward(self, batch: Batch, vision: Vision) -> Tensor:
        """Returns (studies, inputs × N, width) tokens. Those of a missing prior image are zero."""
        tokens = [
            self.texts[column](batch.encoded(column, HashedWords(), max_length))
            for column, max_length in self.max_lengths.items()
        ]
        if PRIOR_REPORT in self.texts:
            features, has_prior = prior_features(batch, vision)
            tokens.append(self.image(features) * has_prior[:, None, None])
        return torch.cat(tokens, dim=1)


class TailoredDecoder(Decoder):
    """A decoder in which every layer attends over [P; E] with the same prompt P (section III-C, eq. 3-4).

    Eq. 5 discards the outputs at the prompt's positions, so a layer needs only the prompt's keys
    and values. `Decoder.forward` ends in eq. 10.
    """

    def start(self, prompt: Tensor) -> State:
        """Returns a state in which every layer holds the keys and values of the (rows, N, width) prompt."""
        state = State()
        for layer in self.layers:
            assert isinstance(layer, DecoderLayer)
            layer.attention.cache_keys_values(layer.around_attention.pre_norm(prompt), state)
        return state


DECODERS = {
    "tailored": TailoredDecoder,
    "first_layer": PrefixDecoder,
    "cross_attention": CrossAttentionDecoder,
}


def mix(v: Tensor, t: Tensor, ratio: float, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
    """Returns the mixed prompts Y_t and Y_v, each with the share `ratio` of the other modality's tokens.

    A fractional count is rounded at random, so that its mean is right.
    """
    positions = v.shape[1]
    swapped = math.floor(ratio * positions + rng.random())
    m = send(rng.permutation(positions) >= swapped, v.device)[:, None]
    return torch.where(m, t, v), torch.where(m, v, t)  # eq. 12, eq. 13


def prompts_of(epoch: int, settings: MixerSettings) -> tuple[str, ...]:
    """Returns the names of the prompts whose losses are summed in an epoch, which is counted from 1."""
    match settings.objective:
        case "algorithm_1" if epoch % settings.round_gap == 0:
            return ("y_v",)
        case "algorithm_1" if epoch % settings.round_gap == settings.round_gap - 1:
            return ("y_t",)
        case "algorithm_1" | "v_plus_t":
            return ("v", "t")
        case "v_or_t":
            return ("v",) if epoch % 2 else ("t",)
        case "mixed_only":
            return ("y_v", "y_t")
    return (settings.objective,)


def mixing_ratio(epoch: int, epochs: int, positions: int, settings: MixerSettings) -> float:
    """Returns λ, which by default rises evenly from one position in the first round to all in the last."""
    if settings.mixing_ratio is not None:
        return settings.mixing_ratio
    gap = settings.round_gap
    # Only the rounds that reach an epoch with mixed tokens count.
    rounds = settings.mixing_rounds or (epochs + 1) // gap
    if rounds <= 1:
        return 0.5
    progress = min((epoch - 1) // gap, rounds - 1) / (rounds - 1)
    return (1 + progress * (positions - 1)) / positions


def alternating_losses(
    model: Any, batch: Batch, epoch: Epoch, further: FurtherLosses | None = None
) -> Losses:
    """Returns the loss of eq. 11 for each of the epoch's prompts, which is the body of Algorithm 1.

    `model` needs `image_tokens`, `text_tokens`, `dropout` and `start_with`, as `TokenMixer` has them.
    `further` gives more losses, and both kinds of tokens are then encoded in every epoch.
    """
    names = prompts_of(epoch.number, model.settings)
    prompts = {}
    if further or names != ("t",):
        v = model.image_tokens(batch)
        prompts["v"] = model.dropout(v)
    if further or names != ("v",):
        t = model.text_tokens(batch)
        prompts["t"] = model.dropout(t)
    if names[0].startswith("y"):
        positions = prompts["v"].shape[1]
        ratio = mixing_ratio(epoch.number, epoch.total, positions, model.settings)
        epoch.log["lambda"] = ratio
        prompts["y_t"], prompts["y_v"] = mix(prompts["v"], prompts["t"], ratio, epoch.rng)
    state = model.start_with(batch, torch.cat([prompts[name] for name in names]))  # One pass serves them all.
    logits = model(state, batch.tokens[:, :-1].repeat(len(names), 1))
    losses = {
        name: nll(prompt_logits, batch.tokens, model.vocabulary.pad)
        for name, prompt_logits in zip(names, logits.chunk(len(names)), strict=True)
    }
    further_losses = further(batch, v, t, epoch) if further else {}
    if taken := sorted(further_losses.keys() & {"v", "t", "y_v", "y_t"}):
        raise MedreportError(f"Token-Mixer has a loss named {taken[0]!r}. Give yours another name.")
    return losses | further_losses


class TokenMixer(Method):
    """One decoder that trains on image tokens, text tokens and their mixtures, and generates from images."""

    Settings = MixerSettings

    def __init__(self, settings: MixerSettings, parts: Parts) -> None:
        super().__init__(settings, parts)
        self.positions = (self.vision.grid - KERNEL_SIZE + 1) ** 2  # N
        self.decoder = DECODERS[settings.decoder](len(self.vocabulary), settings, self.vocabulary.pad)
        self.dropout = nn.Dropout(settings.prompt_dropout)
        if settings.objective != "t" or self._has_further_losses:
            self.image_encoder = ImageEncoder(self.vision.channels, self.vision.grid, settings.width)
        if settings.objective != "v" or self._has_further_losses:
            self.text_encoder = StructuredTextEncoder(
                self._make_word_encoder(), settings.width, self.positions
            )
        if settings.context:
            self.context_encoder = ContextEncoder(
                settings, self.vision, self.positions, self.vocabulary.max_length
            )

    def image_tokens(self, batch: Batch) -> Tensor:
        """Returns the image tokens V as (studies, N, width), averaged over each study's views."""
        return batch.mean_of_views(self.image_encoder(self.vision(batch.images)))

    def text_tokens(self, batch: Batch) -> Tensor:
        """Returns the text tokens T as (studies, N, width), from the reference reports."""
        return self.text_encoder(batch.tokens)

    def start_with(self, batch: Batch, prompts: Tensor) -> State:
        """Returns the decoder's state after the prompts and any context.

        `prompts` may stack several batches.
        """
        if self.settings.context:
            batch = drop_context(batch, self.settings.context_dropout if self.training else 0.0)
            context = self.dropout(self.context_encoder(batch, self.vision))
            prompts = torch.cat([prompts, context.repeat(len(prompts) // len(context), 1, 1)], dim=1)
        return self.decoder.start(prompts)

    def start(self, batch: Batch) -> State:
        """Returns the decoder's state after V, or after T for the text-to-text model."""
        encode = self.text_tokens if self.reads_report(self.settings) else self.image_tokens
        return self.start_with(batch, self.dropout(encode(batch)))

    def forward(self, state: State, tokens: Tensor) -> Tensor:
        """Returns the decoder's (rows, length, words) logits."""
        return self.decoder(state, tokens)

    def losses(self, batch: Batch, epoch: Epoch) -> Losses:
        """Returns Algorithm 1's losses, or in pretraining the text encoder's masked-word loss."""
        if epoch.pretraining:
            assert isinstance(self.text_encoder.words, WordEncoder)
            return {"masked_words": self.text_encoder.words.masked_word_loss(batch.tokens)}
        return alternating_losses(
            self, batch, epoch, self.further_losses if self._has_further_losses else None
        )

    def further_losses(self, batch: Batch, v: Tensor, t: Tensor, epoch: Epoch) -> Losses:
        """Returns the named losses that a subclass adds to the paper's.

        `v` and `t` are this batch's image and text tokens before dropout, each (studies, N, width).
        """
        return {}

    @property
    def _has_further_losses(self) -> bool:
        return type(self).further_losses is not TokenMixer.further_losses

    def needs_images(self, epoch: Epoch) -> bool:
        """Returns false for an epoch that trains on text alone."""
        if type(self) is not TokenMixer:  # A subclass may use the images anyway.
            return True
        if epoch.pretraining:
            return False
        return prompts_of(epoch.number, self.settings) != ("t",) or "prior" in self.settings.context

    def learning_rates(self) -> dict[nn.Module, float]:
        """Returns the rate of the 5 × 5 convolution, if it has its own."""
        lr = self.settings.convolution_lr
        encoders = [module for module in self.modules() if isinstance(module, ImageEncoder)]
        return {} if lr is None else {encoder.convolution: lr for encoder in encoders}

    def transformer_modules(self) -> list[nn.Module]:
        """Returns the decoder's layers and its embedding. The authors leave the encoders to PyTorch."""
        return [self.decoder.embedding, self.decoder.layers]

    @property
    def pretraining_epochs(self) -> int:
        """The number of epochs in which the text encoder learns to fill in masked words."""
        if self.settings.text_encoder == "training_reports" and self.settings.objective != "v":
            return self.settings.text_pretraining_epochs
        return 0

    @classmethod
    def check(cls, settings: MixerSettings, trunk: TrunkSettings) -> None:
        """Raises `MedreportError` for an unknown text encoder, or a grid smaller than the convolution."""
        check_model_name("model.text_encoder", settings.text_encoder, *BUILT_IN_TEXT_ENCODERS)
        if trunk.grid < KERNEL_SIZE:
            raise MedreportError(
                f"Token-Mixer needs a trunk.grid of at least {KERNEL_SIZE}, not {trunk.grid}."
            )

    @classmethod
    def reads_context(cls, settings: MixerSettings) -> Sequence[str]:
        """Returns the columns that `context` asks for."""
        return context_columns(settings.context)

    @classmethod
    def reads_report(cls, settings: MixerSettings) -> bool:
        """Returns true for the text-to-text model."""
        return settings.objective == "t"

    @classmethod
    def reads_images(cls, settings: MixerSettings) -> bool:
        """Returns false for the text-to-text model, unless it has a prior image or is a subclass."""
        return not cls.reads_report(settings) or "prior" in settings.context or cls is not TokenMixer

    @classmethod
    def footnote(cls, settings: MixerSettings, trunk: TrunkSettings, rewards: Collection[str]) -> str:
        """Returns a note on how the text encoder was pretrained, if it was."""
        name = settings.text_encoder
        if name == "training_reports":
            return "The text encoder was pretrained on the training reports, not on outside text."
        return "" if name == "scratch" else f"The pretrained text encoder is {name}."

    def _make_word_encoder(self) -> WordEncoder | HubEncoder:
        """Builds the encoder that `text_encoder` names, which gives a vector for each word of a report."""
        settings = replace(self.settings, norm=self.settings.text_norm or self.settings.norm)
        if settings.text_encoder == "scratch":
            return WordEncoder(len(self.vocabulary), settings, self.vocabulary.pad)
        words = word_vocabulary(self)
        if settings.text_encoder == "training_reports":
            return WordEncoder(len(words), settings)
        assets = self.parts.assets.setdefault("text_encoder", {})
        return HubEncoder(
            settings.text_encoder, words, settings.width, assets, fine_tune=self.parts.trunk.fine_tune
        )
