"""Text decoders. They differ only in how the prompt enters, which `start` settles once per study."""

from torch import Tensor, nn

from medreport.data.vocabulary import PAD
from medreport.nn.layers import DecoderLayer, Dimensions, WordEmbedding, final_norm
from medreport.nn.state import State


class Decoder(nn.Module):
    cross = False

    def __init__(self, words: int, dims: Dimensions, pad: int = PAD) -> None:
        super().__init__()
        self.embedding = WordEmbedding(words, dims, pad)
        self.layers = nn.ModuleList(DecoderLayer(dims, self.cross) for _ in range(dims.layers))
        self.norm = final_norm(dims)
        self.head = nn.Linear(dims.width, words)

    def start(self, prompt: Tensor) -> State:
        """`prompt` is (studies, length, width)."""
        raise NotImplementedError

    def forward(self, state: State, tokens: Tensor) -> Tensor:
        """Reads (rows, length) further tokens into `state`, and gives the logits that follow each."""
        return self.head(self.read(state, self.embedding(tokens, state.position)))

    def read(self, state: State, x: Tensor) -> Tensor:
        """Embedded tokens -> the last layer's states."""
        state.position += x.shape[1]
        for layer in self.layers:
            x = layer(x, state)
        return self.norm(x)


class PrefixDecoder(Decoder):
    """As GPT: the prompt enters the first layer and passes up through the others like text."""

    def start(self, prompt: Tensor) -> State:
        state = State()
        for layer in self.layers:
            prompt = layer(prompt, state)
        return state


class CrossAttentionDecoder(Decoder):
    """The original Transformer's decoder."""

    cross = True

    def start(self, prompt: Tensor, present: Tensor | None = None) -> State:
        state = State()
        for layer in self.layers:
            assert isinstance(layer, DecoderLayer)
            assert layer.cross
            state.shared[layer.cross] = layer.cross.keys_values(prompt)
        if present is not None:
            state.shared["mask"] = present[:, None, None]
        return state
