"""R2Gen (Chen et al., EMNLP 2020): a Transformer whose decoder's norms follow a relational memory."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn

from medreport.data.loader import Batch
from medreport.errors import MedreportError
from medreport.methods.base import Method, Parts
from medreport.nn.attention import Attention
from medreport.nn.layers import Dimensions, Encoder, WordEmbedding, feed_forward
from medreport.nn.state import State
from medreport.nn.trunks import TrunkSettings
from medreport.settings import Count, Share


@dataclass(frozen=True)
class R2GenSettings(Dimensions):
    """R2Gen's settings under `model`."""

    slots: Count = 3  # The memory has this many rows.
    patch_dropout: Share = 0.5


class RelationalMemory(nn.Module):
    """A small matrix that attends to each new word, and is updated through gates as in an LSTM."""

    def __init__(self, settings: R2GenSettings) -> None:
        super().__init__()
        width = settings.width
        self.slots = settings.slots
        self.attention = Attention(width, settings.heads, settings.dropout)
        self.mlp = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU())
        self.w = nn.Linear(width, 2 * width)
        self.u = nn.Linear(width, 2 * width)

    def forward(self, words: Tensor, state: State) -> Tensor:
        """Reads (rows, length, width) embeddings, and returns the (rows, length, slots × width) memories."""
        rows, _, width = words.shape
        m = state.own.get(self, torch.eye(self.slots, width, device=words.device).expand(rows, -1, -1))
        memories = []
        for y, wy in zip(words.split(1, dim=1), self.w(words).split(1, dim=1), strict=True):
            z = m + self.attention(m, self.attention.keys_values(torch.cat([m, y], dim=1)))
            input_gate, forget_gate = (wy + self.u(m.tanh())).sigmoid().chunk(2, dim=-1)
            m = input_gate * (z + self.mlp(z)).tanh() + forget_gate * m
            memories.append(m.flatten(1))
        state.own[self] = m
        return torch.stack(memories, dim=1)


class ConditionalNorm(nn.Module):
    """Layer normalisation whose gain and bias the memory shifts."""

    def __init__(self, settings: R2GenSettings) -> None:
        super().__init__()
        width = settings.width
        self.gamma = nn.Parameter(torch.ones(width))
        self.beta = nn.Parameter(torch.zeros(width))
        self.g = nn.Sequential(nn.Linear(settings.slots * width, width), nn.ReLU(), nn.Linear(width, width))
        self.b = nn.Sequential(nn.Linear(settings.slots * width, width), nn.ReLU(), nn.Linear(width, width))
        for module in self.modules():
            if isinstance(module, nn.Linear):
                nn.init.constant_(module.bias, 0.1)

    def forward(self, x: Tensor, m: Tensor) -> Tensor:
        """Normalises the (rows, length, width) states `x`, given the memory `m` at each position."""
        normalised = (x - x.mean(-1, keepdim=True)) / (x.std(-1, keepdim=True) + 1e-6)
        return (self.gamma + self.g(m)) * normalised + self.beta + self.b(m)


class MemoryLayer(nn.Module):
    """A pre-norm decoder layer whose three norms are conditioned on the memory."""

    def __init__(self, settings: R2GenSettings) -> None:
        super().__init__()
        self.attention = Attention(settings.width, settings.heads, settings.dropout)
        self.cross = Attention(settings.width, settings.heads, settings.dropout)
        self.feed_forward = feed_forward(settings.width, settings.feed_forward, settings.dropout)
        self.norms = nn.ModuleList(ConditionalNorm(settings) for _ in range(3))
        self.dropout = nn.Dropout(settings.dropout)

    def forward(self, x: Tensor, m: Tensor, state: State) -> Tensor:
        """Returns the next layer's (rows, length, width) states."""
        return self.attend_to_image(self.attend_to_words(x, m, state), m, state)

    def attend_to_words(self, x: Tensor, m: Tensor, state: State) -> Tensor:
        """Applies the causal self-attention block."""
        return x + self.dropout(self.attention.causal(self.norms[0](x, m), state))

    def attend_to_image(self, x: Tensor, m: Tensor, state: State) -> Tensor:
        """Applies the cross-attention block, and then the feed-forward block."""
        x = x + self.dropout(self.cross(self.norms[1](x, m), state.shared[self], state.shared.get("mask")))
        return x + self.dropout(self.feed_forward(self.norms[2](x, m)))


class R2Gen(Method):
    """An encoder-decoder Transformer with a relational memory of the words so far."""

    Settings: ClassVar[type] = R2GenSettings

    def __init__(self, settings: R2GenSettings, parts: Parts) -> None:
        super().__init__(settings, parts)
        self.project = nn.Sequential(
            nn.Linear(self.vision.channels, settings.width), nn.ReLU(), nn.Dropout(settings.patch_dropout)
        )
        self.encoder = Encoder(settings)
        self.embedding = WordEmbedding(len(self.vocabulary), settings, self.vocabulary.pad)
        self.memory = RelationalMemory(settings)
        self.layers = nn.ModuleList(MemoryLayer(settings) for _ in range(settings.layers))
        self.norm = nn.LayerNorm(settings.width)
        self.head = nn.Linear(settings.width, len(self.vocabulary))

    def start(self, batch: Batch) -> State:
        """Returns the decoder's state after the images."""
        return self.start_decoder(*self.encode_images(batch))

    def forward(self, state: State, tokens: Tensor) -> Tensor:
        """Returns the decoder's (rows, length, words) logits."""
        return self.head(self.hidden_states(state, tokens))

    def encode_images(self, batch: Batch) -> tuple[Tensor, Tensor | None]:
        """Returns the (studies, patches, width) encoded patches of all of a study's views, and their mask."""
        x, present = batch.patches(self.project(self.vision(batch.images)))
        return self.encoder(x, present), present

    def start_decoder(self, patches: Tensor, present: Tensor | None) -> State:
        """Returns a state that holds each layer's cross-attention keys and values for the patches."""
        state = State(shared={} if present is None else {"mask": present[:, None, None]})
        for layer in self.layers:
            assert isinstance(layer, MemoryLayer)
            state.shared[layer] = layer.cross.keys_values(patches)
        return state

    def hidden_states(self, state: State, tokens: Tensor) -> Tensor:
        """Reads tokens into `state`, and returns the last layer's (rows, length, width) states."""
        x = self.embedding(tokens, state.position)
        state.position += tokens.shape[1]
        m = self.memory(x, state)
        for layer in self.layers:
            x = layer(x, m, state)
        return self.norm(x)

    def transformer_modules(self) -> list[nn.Module]:
        """Returns the usual modules, with the memory and the decoder's layers."""
        return [*super().transformer_modules(), self.memory, self.layers]

    @classmethod
    def check(cls, settings: R2GenSettings, trunk: TrunkSettings) -> None:
        """Raises `MedreportError` unless `norm` is `pre`."""
        if settings.norm != "pre":
            raise MedreportError("R2Gen's conditional norms stand before each block, so norm must be pre.")
