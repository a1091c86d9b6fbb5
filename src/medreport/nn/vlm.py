"""Adapts any image-text model of transformers to medreport's training loop, feature cache and search.

The model's own processor turns a chat into tokens, and its own `get_image_features` encodes each image. Those
features are then handed back to it in place of pixels, so they can come from the cache.
"""

import importlib.util
import inspect
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from medreport.data.devices import send
from medreport.errors import MedreportError
from medreport.files import digest
from medreport.nn.causal_lm import CachedDecoder, CausalState
from medreport.nn.hub import HubTokenizer, explain_load_errors, quiet_transformers
from medreport.nn.state import State
from medreport.nn.tensor_budget import outside_budget
from medreport.nn.trunks import TrunkSettings
from medreport.nn.vision import Vision
from medreport.settings import unknown

Chat = list[dict[str, Any]]  # One study's messages, as transformers' chat templates take them.

# A module of one of these names joins the vision tower to the language model.
_PROJECTOR = re.compile(r"\w*(projector|connector|merger|merger_list)")
_RESAMPLER = re.compile("perceiver|resampler|qformer")  # Its tokens stand for no place in the image.
_ANSWER = "Findings"  # A chat template is shown this answer, to learn what it puts around one.
_PROMPT_ROW = "prompt_row"  # This key of a state's `own` says which of its prompts each hypothesis continues.
# transformers reads these from `**kwargs`, so no signature lists them.
_COMMON_OPTIONS = (
    "backend",
    "use_fast",
    "add_prefix_space",
    "bos_token",
    "clean_up_tokenization_spaces",
    "eos_token",
    "model_max_length",
    "pad_token",
    "padding_side",
    "split_special_tokens",
    "truncation_side",
)


@dataclass(frozen=True)
class Prompt:
    """One study's chat, as the model takes it."""

    inputs: Mapping[str, Tensor]  # what the processor gives for the chat, except for the pixels
    features: Tensor  # (images, tokens, channels), in the order of the chat
    opening: Sequence[int] = ()  # These tokens follow the chat, and come before the report.


@dataclass
class VlmState(CausalState):
    """The state of a `HubVlmModel`. Its prompts are read in one pass with the first tokens."""

    prompts: Sequence[Prompt] = field(default_factory=list)


class HubVlmModel(CachedDecoder):
    """An image-text chat model of the hub, as `trunk`, with its `processor`. It starts out frozen."""

    exportable = False  # Its processor must stay with it.

    def __init__(
        self,
        name: str,
        note: dict[str, Any],
        revision: str | None,
        dtype: str,
        processor_options: Mapping[str, Any],
        *,
        remote_code: bool,
        four_bit: bool = False,
    ) -> None:
        super().__init__(note)
        is_new = not note
        transformers = quiet_transformers()
        with explain_load_errors(name), outside_budget():
            self.pinned = self.source(name, revision) | {"trust_remote_code": remote_code}
            self.processor = transformers.AutoProcessor.from_pretrained(**self.pinned, **processor_options)
            if not hasattr(self.processor, "tokenizer"):  # It is a bare tokenizer or image processor.
                raise MedreportError(
                    f"{name} is the wrong kind of model for hub_vlm, which needs one that reads both "
                    "images and text. For a text model, use the method language_model."
                )
            if is_new:  # A stored model must open whatever keys it was given.
                _check_options(processor_options, self.processor)
            options = {"quantization_config": _four_bit_config(dtype)} if four_bit else {}
            self.adopt(
                transformers.AutoModelForImageTextToText.from_pretrained(
                    **self.pinned, dtype=dtype, **options
                )
            )
        if not getattr(self.processor, "chat_template", None) or self.trunk.config.is_encoder_decoder:
            raise MedreportError(f"{name} is no chat model. Choose an instruction-tuned, decoder-only one.")
        self.processor.tokenizer.padding_side = "left"
        self.mark_fetched(self.trunk.requires_grad_(False))
        if four_bit:
            self.trunk.register_state_dict_post_hook(_without_quantisation_state)
            for layer in self.trunk.modules():
                # bitsandbytes would repack a layer for such a CPU at validation, in the middle of training.
                if hasattr(layer, "support_avx512bf16_for_cpu"):
                    layer.support_avx512bf16_for_cpu = False

    @property
    def takes_features(self) -> bool:
        """Whether the network can be given its images' features in place of their pixels."""
        return "mm_encoder_outputs" in self._forward_parameters

    def projectors(self) -> list[nn.Module]:
        """Returns the modules that map the vision tower's output into the language model's space."""
        return [
            module for name, module in self.trunk.named_modules() if _PROJECTOR.fullmatch(name.split(".")[-1])
        ]

    def process(self, chat: Chat) -> dict[str, Tensor]:
        """Returns the processor's inputs for one chat, up to where the answer begins."""
        options = {
            "add_generation_prompt": True,
            "tokenize": True,
            "return_dict": True,
            "return_tensors": "pt",
        }
        return dict(self.processor.apply_chat_template([chat], **options))

    def encode_image(self, image: Image.Image) -> Tensor:
        """Returns (tokens, channels): an image's tokens, beside any features that later layers add."""
        inputs = self.process([{"role": "user", "content": [{"type": "image", "image": image}]}])
        encoder = self.trunk.base_model
        wanted = inspect.signature(encoder.get_image_features).parameters
        tower_dtype = next(self.trunk.get_encoder("image").parameters()).dtype
        arguments = {
            key: value.to(self.trunk.device, tower_dtype if value.is_floating_point() else value.dtype)
            for key, value in inputs.items()
            if key in wanted
        }
        output = encoder.get_image_features(**arguments, return_dict=True)
        parts = [output.pooler_output, *(getattr(output, "deepstack_features", None) or ())]
        if "features" not in self.note:  # `_as_encoder_output` gives them back in this form.
            tile = list(parts[0].shape[1:]) if isinstance(parts[0], Tensor) else None
            has_tiles = math.prod(inputs["pixel_values"].shape[:-3]) > 1
            is_resampled = any(_RESAMPLER.search(name) for name, _ in self.trunk.named_modules())
            is_spatial = not (has_tiles or is_resampled)
            self.note["features"] = {"parts": len(parts), "tile": tile, "spatial": is_spatial}
        return torch.cat(list(map(_as_tokens, parts)), dim=1)

    def start(self, prompts: Sequence[Prompt]) -> State:
        """Returns the state that holds each study's prompt and no token."""
        rows = torch.arange(len(prompts), device=self.trunk.device)
        return VlmState(
            own={_PROMPT_ROW: rows, "present": rows.new_ones(len(rows), 0, dtype=torch.bool)}, prompts=prompts
        )

    def forward(self, state: State, tokens: Tensor, words: int) -> Tensor:
        """Reads (rows, length) further tokens into `state`, and returns (rows, length, words) logits.

        The prompt takes the place of the start token.
        """
        assert isinstance(state, VlmState)
        length = tokens.shape[1]
        # Padding may be a token that the model does not know. What stands in for it is never read.
        pad = self.processor.tokenizer.eos_token_id
        tokens = tokens.where(tokens < len(self.trunk.get_input_embeddings().weight), pad)
        if state.position == 0:
            prompts = [state.prompts[row] for row in state.own.pop(_PROMPT_ROW).tolist()]
            opening = send(np.array([prompt.opening for prompt in prompts], np.int64), tokens.device)
            inputs = _collate(prompts, torch.cat([opening, tokens[:, 1:]], dim=1), pad)
            # This is how `generate` places the tokens, which for Qwen-VL is on three axes.
            positions = self.trunk._prepare_position_ids_for_generation(inputs["input_ids"], dict(inputs))
            inputs["mm_encoder_outputs"] = {"image": self._as_encoder_output(prompts)}
        else:
            inputs = {
                "input_ids": tokens,
                "attention_mask": F.pad(state.own["present"], (0, length), value=True).long(),
            }
            last = state.own["last_position"].movedim(0, -1)
            positions = last[..., None] + torch.arange(1, length + 1, device=tokens.device)
        state.own["present"] = inputs["attention_mask"].bool()
        state.own["last_position"] = positions[..., -1].movedim(-1, 0)
        return self.read(state, inputs, positions, length, words)

    def _as_encoder_output(self, prompts: Sequence[Prompt]) -> Any:
        """Returns the prompts' image features as `get_image_features` would have given them."""
        from transformers.modeling_outputs import BaseModelOutputWithPooling

        layout = self.note["features"]
        features = torch.cat([prompt.features for prompt in prompts]).to(
            self.trunk.get_input_embeddings().weight.dtype
        )
        tokens, *later = features.chunk(layout["parts"], dim=-1)
        output: Any = BaseModelOutputWithPooling(last_hidden_state=tokens)
        output.pooler_output = tokens.reshape(-1, *layout["tile"]) if layout["tile"] else tokens.unbind()
        output.deepstack_features = [part.unbind() for part in later]
        return output


class ChatTokenizer(HubTokenizer):
    """A chat model's tokenizer for its answers, which begin and end as its chat template says."""

    def __init__(self, model: HubVlmModel, note: dict[str, Any], max_length: int) -> None:
        processor = model.processor
        question, answer = (
            {"role": role, "content": [{"type": "text", "text": text}]}
            for role, text in (("user", "What is there?"), ("assistant", _ANSWER))
        )
        prompt = processor.apply_chat_template([question], add_generation_prompt=True)
        before, _, after = processor.apply_chat_template([question, answer]).rpartition(_ANSWER)
        between = before.removeprefix(prompt) if before.startswith(prompt) else ""
        tokenizer = processor.tokenizer
        # A space belongs to the report's first token. More, such as an empty reasoning block, does not.
        self._prefix = "" if between.strip() else between
        self.opening = tokenizer.encode(between, add_special_tokens=False) if between.strip() else []

        added = tokenizer.added_tokens_decoder
        closing = (added.get(token) for token in tokenizer.encode(after, add_special_tokens=False))
        end = next((token.content for token in closing if token and token.special), tokenizer.eos_token)
        source: dict[str, Any] = dict(model.pinned)
        super().__init__(
            source.pop("pretrained_model_name_or_path"), note, max_length, eos_token=end, **source
        )
        self._special_ids = frozenset(self.specials)

    def token_ids(self, text: str) -> list[int]:
        """Returns an answer's token ids, without any special token that it spells out, such as <image>."""
        ids = super().token_ids(self._prefix + text) if text else []
        return [token for token in ids if token not in self._special_ids]


class VlmVision(Vision):
    """Gives a method the features of a `HubVlmModel`'s vision tower and projector, as if of a trunk."""

    def __init__(self, settings: TrunkSettings, model: HubVlmModel, identity: Any) -> None:
        """`identity` is plain data on whatever decides the features, besides the model's note."""
        nn.Module.__init__(self)  # The tower belongs to `model`, so there is no trunk to build.
        self.settings = settings
        self._model = (model,)  # In a tuple it is no submodule, and its weights are not listed twice.
        self._identity = identity
        if "shape" not in model.note:
            with torch.no_grad():
                model.note["shape"] = list(model.encode_image(blank_image(settings.image_size)).shape)
        self.patches, self.channels = model.note["shape"]
        side = math.isqrt(self.patches)
        self.grid = side if side**2 == self.patches and model.note["features"].get("spatial") else 0
        self.register_buffer("centre", torch.zeros(()), persistent=False)
        self.register_buffer("spread", torch.ones(()), persistent=False)

    def train(self, mode: bool = True) -> Self:
        """Sets the training mode."""
        return nn.Module.train(self, mode)

    def encode(self, pixels: Tensor) -> Tensor:
        """Maps (images, 3, size, size) bytes to (images, tokens, channels) features."""
        return torch.stack([self._model[0].encode_image(as_image(image)) for image in pixels])

    def calibrate(self, features: Any) -> None:
        """Does nothing, since the language model expects the features as they are."""

    def cache_identity(self) -> tuple[str, bytes]:
        """Returns the model's name, and a digest of its revision or files and of its settings."""
        note = self._model[0].note
        source = [note.get(key) for key in ("name", "revision", "digest")]
        return note.get("name") or note["path"], digest([source, self._identity]).encode()


def as_image(pixels: Tensor) -> Image.Image:
    """Returns (channels, height, width) bytes as a picture."""
    return Image.fromarray(pixels.permute(1, 2, 0).numpy(force=True))


def blank_image(size: int) -> Image.Image:
    """Returns a grey square, which takes as many tokens as any other image of its size."""
    return Image.new("RGB", (size, size), "grey")


def _as_tokens(features: Tensor | Sequence[Tensor]) -> Tensor:
    """Returns one image's features as (tokens, channels), whether or not they come in a list or in tiles."""
    pieces = [features] if isinstance(features, Tensor) else features
    return torch.cat([piece.flatten(0, -2) for piece in pieces])


def _collate(prompts: Sequence[Prompt], tokens: Tensor, pad: int) -> dict[str, Any]:
    """Returns the network's inputs: the prompts, padded on the left, and then (rows, length) tokens."""
    inputs = {}
    for key in prompts[0].inputs:
        values = [prompt.inputs[key] for prompt in prompts]
        if key in ("input_ids", "attention_mask") or key.endswith("token_type_ids"):
            filler = pad if key == "input_ids" else 0
            padded = pad_sequence([value[0] for value in values], True, filler, padding_side="left")
            following = tokens if key == "input_ids" else torch.full_like(tokens, key == "attention_mask")
            inputs[key] = torch.cat([send(padded, tokens.device), following], dim=1)
        else:  # It has a row for each image, as Qwen-VL's `image_grid_thw` does.
            inputs[key] = send(torch.cat(values), tokens.device)
    return inputs


def _four_bit_config(dtype: str) -> Any:
    """Returns QLoRA's settings (Dettmers et al., 2023) for the language model alone."""
    if not importlib.util.find_spec("bitsandbytes"):
        raise MedreportError("quantize: 4bit needs bitsandbytes. Install medreport's extra `quantize`.")
    return quiet_transformers().BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=getattr(torch, dtype),
        llm_int8_skip_modules=["lm_head", r".*(vision|visual|projector|connector).*"],
    )


def _without_quantisation_state(_: nn.Module, state: dict[str, Tensor], prefix: str, __: Any) -> None:
    """Takes bitsandbytes' scales out of a state dict. Every load computes them again."""
    for key in [key for key in state if key.startswith(prefix) and ".weight." in key]:
        del state[key]


def _check_options(options: Mapping[str, Any], processor: Any) -> None:
    """Refuses an option that neither the processor nor its parts take, since transformers would ignore it."""
    for key, value in options.items():
        # The preset turns this off whichever model is named, and a processor that lacks it has it off.
        if key == "do_image_splitting" and not value:
            continue
        if key not in (valid := _valid_options(processor)):
            raise unknown("key in model.processor:", key, valid)


def _valid_options(processor: Any) -> list[str]:
    """Returns the keyword arguments that a processor, its tokenizer or its image processor takes."""
    names = processor.get_attributes()
    options = {*_COMMON_OPTIONS, *inspect.signature(type(processor).__init__).parameters}
    for part in (getattr(processor, name) for name in names):
        options.update(inspect.signature(type(part).__init__).parameters)
        options.update(getattr(getattr(part, "valid_kwargs", None), "__annotations__", ()))
    return sorted(options - {"self", "args", "kwargs", *names})
