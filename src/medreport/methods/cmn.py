"""CMN (Chen et al., ACL 2021): patches and words read from one learned memory, which aligns the two."""

import math
from dataclasses import dataclass, field
from typing import ClassVar

import torch
from torch import Tensor, nn

from medreport.data.loader import Batch
from medreport.errors import MedreportError
from medreport.methods.base import Method, Parts
from medreport.nn.decoders import CrossAttentionDecoder
from medreport.nn.layers import Dimensions, Encoder, Sinusoids
from medreport.nn.state import State
from medreport.settings import Count, Share


@dataclass(frozen=True)
class CmnSettings(Dimensions):
    """CMN's settings under `model`."""

    slots: Count = 2048  # The memory has this many rows.
    top_k: Count = 32  # Each head of a query reads this many of them.
    patch_dropout: Share = 0.5

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.top_k > self.slots:
            raise MedreportError(f"top_k ({self.top_k}) cannot exceed slots ({self.slots}).")


@dataclass
class MemoryState(State):
    """A decoder's state with the memory's keys and values, which all studies share."""

    memory: Tensor = field(kw_only=True)


class CrossModalMemory(nn.Module):
    """A learnt matrix that patches and words both query, by attention to its best-matching rows."""

    def __init__(self, settings: CmnSettings) -> None:
        super().__init__()
        width = settings.width
        self.heads = settings.heads
        self.top_k = settings.top_k
        self.matrix = nn.Parameter(torch.randn(settings.slots, width) / width)
        self.query = nn.Linear(width, width)
        self.out = nn.Linear(width, width)
        self.key_value = nn.Linear(width, 2 * width)
        self.dropout = nn.Dropout(settings.dropout)

    def keys_values(self) -> Tensor:
        """Returns the memory's keys and values, stacked as (2, heads, slots, width / heads)."""
        return self.key_value(self.matrix).unflatten(1, (2, self.heads, -1)).permute(1, 2, 0, 3)

    def forward(self, x: Tensor, keys_values: Tensor) -> Tensor:
        """Returns the response to each query in `x`. Each head mixes the values of its `top_k` best keys."""
        keys, values = keys_values
        queries = self.query(x).view(-1, self.heads, keys.shape[-1]).transpose(0, 1)
        scores = queries @ keys.mT / math.sqrt(keys.shape[-1])
        top_scores, slots = scores.topk(self.top_k, sorted=False)
        top_weights = self.dropout(top_scores.softmax(-1)).to(scores.dtype)
        weights = torch.zeros_like(scores).scatter(-1, slots, top_weights)
        return self.out((weights @ values).transpose(0, 1).reshape(x.shape))


class Cmn(Method):
    """An encoder-decoder Transformer that adds a shared memory's responses to its patches and its words."""

    Settings: ClassVar[type] = CmnSettings

    def __init__(self, settings: CmnSettings, parts: Parts) -> None:
        super().__init__(settings, parts)
        self.project = nn.Sequential(
            nn.Linear(self.vision.channels, settings.width), nn.ReLU(), nn.Dropout(settings.patch_dropout)
        )
        self.memory = CrossModalMemory(settings)
        self.positions = Sinusoids(settings.width)
        self.encoder = Encoder(settings)
        self.decoder = CrossAttentionDecoder(len(self.vocabulary), settings, self.vocabulary.pad)

    def query(self, modality: str, x: Tensor, present: Tensor | None) -> Tensor:
        """Returns the memory's queries for the "image" or "text" vectors `x`. CMN uses them as they are."""
        return x

    def start(self, batch: Batch) -> State:
        """Returns the decoder's state after the images, with the memory's keys and values."""
        memory = self.memory.keys_values()
        x, present = batch.patches(self.project(self.vision(batch.images)))
        x = self.positions(x + self.memory(self.query("image", x, present), memory))
        state = self.decoder.start(self.encoder(x, present), present)
        return MemoryState(**vars(state), memory=memory)

    def forward(self, state: State, tokens: Tensor) -> Tensor:
        """Adds the memory's response to each token's embedding, and returns the decoder's logits."""
        assert isinstance(state, MemoryState)
        x = self.decoder.embedding(tokens, state.position)
        present = (tokens != self.vocabulary.pad) & (tokens != self.vocabulary.end)
        x = x + self.memory(self.query("text", x, present), state.memory)
        return self.decoder.head(self.decoder.read(state, x))

    def transformer_modules(self) -> list[nn.Module]:
        """Returns the usual modules, with the maps that read the memory. Its matrix keeps its own scale."""
        return [*super().transformer_modules(), self.memory]
