"""Adapts any causal language model of transformers to medreport's training loop and search.

The model continues a prompt that is made of vectors, and not of tokens.
"""

import inspect
from dataclasses import dataclass
from typing import Annotated, Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from medreport.data.vocabulary import SPECIALS, UNK, Vocabulary
from medreport.errors import MedreportError
from medreport.nn.hub import Pretrained, config_to_dict, quiet_transformers
from medreport.nn.layers import Dimensions
from medreport.nn.state import State
from medreport.nn.tensor_budget import outside_budget
from medreport.settings import Count, Range, unknown

_UNKNOWN_TOKEN_LOGIT = -1e4  # It is given to a padding token that the model does not know.


@dataclass
class CausalState(State):
    """The state of a `CausalModel`.

    `own["present"]` is false at padding. `own["prompt"]` holds the prompt until it is read with the first
    tokens. `cache` is the model's own cache of keys and values.
    """

    cache: Any = None
    padded: bool = True  # If not, the model gets no mask, since reading one would block the GPU.

    def keep_hypotheses(self, rows: Tensor) -> None:
        """Keeps the hypotheses at `rows`, in the model's cache too."""
        # Comparing rows on a GPU would block it, so there they count as moved.
        is_unchanged = rows.is_cpu and rows.equal(torch.arange(len(self.own["present"])))
        super().keep_hypotheses(rows)
        if not is_unchanged and self.cache is not None:
            self.cache.reorder_cache(rows)


class CachedDecoder(Pretrained):
    """The base class of transformers' models that read a prompt and then tokens into a cache of their own."""

    def adopt(self, network: Any) -> None:
        """Takes a network as `trunk`."""
        self.trunk: Any = network
        self._forward_parameters = set(inspect.signature(network.forward).parameters)
        # Older versions of transformers call the cache `past_key_values`.
        self._cache_name = "cache" if "cache" in self._forward_parameters else "past_key_values"
        self._uses_checkpointing = False

    def enable_gradient_checkpointing(self) -> None:
        """Turns gradient checkpointing on."""
        self._uses_checkpointing = True
        enable = getattr(self.trunk, "activation_checkpointing_enable", None)
        enable = enable or self.trunk.gradient_checkpointing_enable  # This is its older name.
        enable({"use_reentrant": False})

    def read(
        self, state: CausalState, inputs: dict[str, Any], positions: Tensor, length: int, words: int
    ) -> Tensor:
        """Reads `inputs` into the state's cache, and returns the last (rows, length, words) logits."""
        if state.position and state.cache is None:
            raise MedreportError("With gradient_checkpointing, training must read a report in one pass.")
        optional = {"position_ids": positions, "logits_to_keep": length, self._cache_name: state.cache}
        out = self.trunk(
            **inputs,
            use_cache=not (self.training and self._uses_checkpointing),
            **{key: value for key, value in optional.items() if key in self._forward_parameters},
        )
        state.cache = getattr(out, self._cache_name)
        state.position += length
        logits = out.logits[:, -length:].float()
        return F.pad(logits, (0, words - logits.shape[-1]), value=_UNKNOWN_TOKEN_LOGIT)


class CausalModel(CachedDecoder):
    """A causal language model of transformers.

    If its note has a `config` and no `named`, it is built from that alone, with random weights.
    """

    takes_kernels = True

    def __init__(
        self, name: str, note: dict[str, Any], revision: str | None, dtype: torch.dtype, *, remote_code: bool
    ) -> None:
        super().__init__(note)
        transformers = quiet_transformers()
        auto = transformers.AutoModelForCausalLM
        options = {"dtype": dtype, "trust_remote_code": remote_code}
        if not note:
            note["text_only"] = True  # A stored model without this key holds the other parts too.
        if self.must_fetch:
            with outside_budget():
                self.adopt(auto.from_pretrained(**self.source(name, revision), **options))
            note["config"] = config_to_dict(self.trunk.config)
        else:
            self.adopt(auto.from_config(transformers.AutoConfig.for_model(**note["config"]), **options))
        if note.get("text_only"):
            _remove_other_modalities(self.trunk)
        if self.must_fetch:
            self.mark_fetched(self.trunk)
        self.exportable = type(self.trunk).__module__.startswith("transformers.")
        takes_cache = {"inputs_embeds", self._cache_name} <= self._forward_parameters
        if not takes_cache or (self.must_fetch and not self._returns_cache(name)):
            raise MedreportError(
                f"{name} is no causal language model that reads vectors into a cache. BERT's kin are not."
            )
        self.width: int = self.trunk.get_input_embeddings().weight.shape[1]
        self.longest = getattr(self.trunk.config.get_text_config(), "max_position_embeddings", None)

    @torch.no_grad()
    def _returns_cache(self, name: str) -> bool:
        """Returns whether the model gives a cache, and raises an error if it cannot read vectors.

        The probe is a random vector, since some models accept only the vectors of their own tokens.
        """
        token = self.embed(torch.zeros(1, 1, dtype=torch.long))
        vector = torch.randn(token.shape, generator=torch.Generator().manual_seed(0)).to(token)
        try:
            out = self.trunk(inputs_embeds=vector, use_cache=True)
        except (RuntimeError, ValueError, IndexError) as error:
            raise MedreportError(
                f"{name} cannot read an image's vectors in place of tokens, so language_model cannot use it. "
                f"Choose another model. It said: {error}"
            ) from error
        return getattr(out, self._cache_name, None) is not None

    def embed(self, tokens: Tensor) -> Tensor:
        """Returns the tokens' input embeddings.

        Padding may be a token that the model does not know. The vector that stands in for it is never read.
        """
        table = self.trunk.get_input_embeddings()
        return table(tokens.clamp(max=len(table.weight) - 1))

    def start(self, prompt: Tensor, present: Tensor, *, padded: bool = True) -> State:
        """Returns the state that holds `prompt` (studies, length, width) and no token.

        The positions that are not `present` move to the left, as padding.
        """
        order = present.byte().argsort(stable=True)
        if order.is_cpu:  # Counting on a GPU would block it.
            order = order[:, -int(present.sum(1).max()) :]
        prompt = prompt.take_along_dim(order[:, :, None], 1)
        return CausalState(own={"prompt": prompt, "present": present.gather(1, order)}, padded=padded)

    def forward(self, state: State, tokens: Tensor, words: int) -> Tensor:
        """Reads (rows, length) further tokens into `state`, and returns (rows, length, words) logits.

        The prompt takes the place of the start token.
        """
        assert isinstance(state, CausalState)
        x = self.embed(tokens)
        length = tokens.shape[1]
        new_positions = length
        if state.position == 0:
            x = torch.cat([state.own.pop("prompt").to(x), x[:, 1:]], dim=1)
            new_positions -= 1
        present = F.pad(state.own["present"], (0, new_positions), value=True)
        state.own["present"] = present
        positions = (present.cumsum(1) - 1).clamp(min=0)[:, -x.shape[1] :]
        inputs = {"inputs_embeds": x, "attention_mask": present.long() if state.padded else None}
        return self.read(state, inputs, positions, length, words)


@dataclass(frozen=True)
class LoraSettings:
    """The settings under `model` of every method that tunes a pretrained language model."""

    lora_rank: Count = 8
    lora_alpha: Annotated[float, Range(0.001)] = 16.0
    lora_dropout: Annotated[float, Range(0, 0.99)] = 0.0
    # These layers get LoRA, as in [q_proj, v_proj]. If none is named, every linear layer does.
    lora_layers: tuple[str, ...] = ()
    gradient_checkpointing: bool = False

    def add_lora_to(self, net: nn.Module) -> None:
        """Freezes a language model and gives it these adapters, in place."""
        add_lora(
            net, list(self.lora_layers) or "all-linear", self.lora_rank, self.lora_alpha, self.lora_dropout
        )


def add_lora(net: nn.Module, targets: str | list[str], rank: int, alpha: float, dropout: float) -> None:
    """Freezes `net` and gives it float32 adapters, in place."""
    from peft import LoraConfig, get_peft_model

    if isinstance(targets, list):
        _check_lora_targets(net, targets)
    # GPT-2's layers hold their weights transposed.
    transposed = any(type(module).__name__ == "Conv1D" for module in net.modules())
    options: dict[str, Any] = {"lora_alpha": alpha, "lora_dropout": dropout, "fan_in_fan_out": transposed}
    try:
        get_peft_model(net, LoraConfig(r=rank, target_modules=targets, **options))
    except ValueError as error:
        raise MedreportError(f"Cannot add LoRA, which needs a Transformer's linear layers: {error}") from None


def tiny_llama_notes(vocabulary: Vocabulary, dims: Dimensions) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the notes of a tokenizer and of a small random Llama, which need no download.

    The tokenizer's pieces are bytes and the data set's words.
    """
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    byte_level = pre_tokenizers.ByteLevel(add_prefix_space=False)
    words = [token.strip() for token in vocabulary.tokens[UNK + 1 :]]
    forms = (form for word in words for form in (f" {word}", f" {word.title()}", word.title()))
    word_pieces = (piece for form in forms for piece, _ in byte_level.pre_tokenize_str(form))
    pieces = dict.fromkeys([*SPECIALS, *sorted(byte_level.alphabet()), *word_pieces])
    tokenizer = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], UNK, False))
    tokenizer.pre_tokenizer, tokenizer.decoder = byte_level, decoders.ByteLevel()
    tokenizer.add_special_tokens(list(SPECIALS))
    config = {
        "model_type": "llama",
        "vocab_size": len(pieces),
        "hidden_size": dims.width,
        "intermediate_size": dims.feed_forward,
        "num_hidden_layers": dims.layers,
        "num_attention_heads": dims.heads,
        "initializer_range": dims.width**-0.5,
    }
    special = {"pad": vocabulary.pad, "start": vocabulary.start, "end": vocabulary.end}
    return {"json": tokenizer.to_str(), **special}, {"config": config}


def _remove_other_modalities(net: Any) -> None:
    """Drops the parts beside the text decoder, such as Gemma 3's vision tower, which would never be run."""
    decoder = net.get_decoder()
    if net.config.get_text_config() is net.config or decoder not in net.base_model.children():
        return
    for name, part in list(net.base_model.named_children()):
        if part is not decoder and part is not net.get_output_embeddings():
            setattr(net.base_model, name, None)


def _check_lora_targets(net: nn.Module, targets: list[str]) -> None:
    """Raises an error that lists the linear layers' names if a target names no layer of `net`."""
    layers = dict(net.named_modules())
    for target in targets:
        if not any(f".{name}".endswith(f".{target}") for name in layers):
            linear = [name for name, layer in layers.items() if type(layer).__name__ in ("Linear", "Conv1D")]
            valid = dict.fromkeys(name.rpartition(".")[2] for name in linear)
            raise unknown("layer for LoRA:", target, valid)
