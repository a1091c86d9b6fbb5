"""A vision-language model from the Hugging Face hub, either prompted as it is or tuned with LoRA."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Literal, cast

import torch
from PIL import Image
from torch import Tensor

from medreport.data.context import HEADINGS, PRIOR_IMAGE, ContextKind, context_columns
from medreport.data.loader import Batch
from medreport.data.vocabulary import ReportLength, Tokenizer
from medreport.decoding.config import Search
from medreport.decoding.draws import Sampler
from medreport.decoding.search import add_length_bonus
from medreport.errors import MedreportError
from medreport.files import digest
from medreport.methods.base import Method, Parts, Report
from medreport.nn.causal_lm import LoraSettings, add_lora
from medreport.nn.context import drop_context
from medreport.nn.hub import check_model_name
from medreport.nn.state import State
from medreport.nn.trunks import ImageSize, TrunkSettings
from medreport.nn.vlm import Chat, ChatTokenizer, HubVlmModel, Prompt, VlmVision, as_image, blank_image
from medreport.settings import Count, Natural, Share

ScoreEdit = Callable[[Tensor, Tensor], Tensor]  # It takes the tokens so far, and the next one's scores.

_TUNING_KEYS = (
    *(setting.name for setting in fields(LoraSettings)),
    "context_dropout",
    "tune_projector",
    "tower_lora_rank",
)
_MAX_CACHED_PROMPTS = 10_000


@dataclass(frozen=True)
class VlmSettings(LoraSettings):
    """The settings under `model`."""

    name: str = "HuggingFaceTB/SmolVLM-256M-Instruct"  # It may also be a folder.
    revision: str | None = None  # With null it is the hub's latest, which the model folder then pins.
    trust_remote_code: bool = False
    dtype: Literal["float32", "bfloat16"] = "float32"
    prompt: str = "Write the findings section of a radiology report for this chest X-ray."
    system: str = ""  # The system message, if any.
    image_size: ImageSize = 896  # The side of the square that the model's own processor is given.
    processor: dict[str, Any] = field(default_factory=dict)  # Options, as in {do_image_splitting: false}.
    max_tokens: ReportLength = 128
    batch_size: Count = 8
    context: tuple[ContextKind, ...] = ()
    quantize: Literal["4bit"] | None = None  # The language model's frozen weights then take 4 bits each.
    tuning: Literal["lora"] | None = None  # With null the model is only prompted.
    context_dropout: Share = 0.25
    tune_projector: bool = False
    tower_lora_rank: Natural = 0  # Above 0, the vision tower is tuned too, through LoRA of this rank.

    @property
    def public_name(self) -> str:
        """The model's name for tables and cards, without the folders that lead to a local copy."""
        return Path(self.name).name if Path(self.name).is_absolute() else self.name

    @property
    def tunes_vision(self) -> bool:
        """Whether training changes the images' features, which then cannot be cached."""
        return self.tune_projector or self.tower_lora_rank > 0


class HubVlm(Method):
    """A pretrained chat model that is shown a study's images with an instruction, and generates by itself."""

    Settings = VlmSettings
    uses_trunk = False

    def __init__(self, settings: VlmSettings, parts: Parts) -> None:
        super().__init__(settings, parts)
        self.vlm = HubVlmModel(
            settings.name,
            parts.assets.setdefault("vlm", {}),
            settings.revision,
            settings.dtype,
            settings.processor,
            remote_code=settings.trust_remote_code,
            four_bit=settings.quantize == "4bit",
        )
        image_token = getattr(self.vlm.processor, "image_token", None)
        if image_token and str(image_token) in settings.prompt + settings.system:
            raise MedreportError(
                f"Take {image_token} out of model.prompt and model.system. Images are placed for you."
            )

    def write(self, batch: Batch, search: Search) -> list[Report]:
        """Returns the model's answer to each study's chat, generated `batch_size` at a time."""
        if search.strategy != "beam":
            return super().write(batch, search)
        chats = self._make_chats(batch)
        options = {
            "num_beams": search.beam,
            "length_penalty": search.length_penalty if search.beam > 1 else 1.0,
        }
        size = self.settings.batch_size
        reports = []
        for first in range(0, len(chats), size):
            reports += self._generate(chats[first : first + size], search, **options)
        return reports

    def draw(self, batch: Batch, sampler: Sampler) -> list[list[Report]]:
        """Returns each study's draws, generated `batch_size` at a time. Each reads the images anew."""
        size = self.settings.batch_size
        draws: list[list[Report]] = []
        for study, chat in enumerate(self._make_chats(batch)):
            draws.append([])
            for quantiles in torch.from_numpy(sampler.quantiles(study, self.settings.max_tokens)).split(size):
                choice = _SamplersChoice(sampler, quantiles)
                draws[-1] += self._generate([chat] * len(quantiles), sampler.search, choice, num_beams=1)
        return draws

    @classmethod
    def for_settings(cls, settings: VlmSettings) -> type[Method]:
        """Returns `TunedVlm` if the settings ask for tuning."""
        if not settings.tuning or issubclass(cls, TunedVlm):
            return cls
        if cls is not HubVlm:
            raise MedreportError(f"To take model.tuning, {cls.__name__} must derive from TunedVlm.")
        return TunedVlm

    @classmethod
    def ignores(cls, part: str, key: str) -> bool:
        """Returns true for the settings of tuning, since this model is only prompted."""
        return super().ignores(part, key) or (part == "model" and key in _TUNING_KEYS)

    @classmethod
    def trunk_for(cls, settings: VlmSettings, trunk: TrunkSettings) -> TrunkSettings:
        """Returns settings by which batches hold pixels, unless a frozen tower's features can be cached."""
        is_cached = bool(settings.tuning) and not settings.tunes_vision
        return TrunkSettings(
            image_size=settings.image_size, fine_tune=not is_cached, fit=trunk.fit, bicubic=True
        )

    @classmethod
    def check(cls, settings: VlmSettings, trunk: TrunkSettings) -> None:
        """Raises `MedreportError` for a malformed name, or for settings that conflict."""
        check_model_name("model.name", settings.name)
        if settings.tune_projector and settings.dtype != "float32":
            raise MedreportError(
                "with tune_projector, dtype must be float32. train.precision mixes in bfloat16."
            )

    @classmethod
    def reads_context(cls, settings: VlmSettings) -> Sequence[str]:
        """Returns the columns that `context` asks for."""
        return context_columns(settings.context)

    @classmethod
    def footnote(cls, settings: VlmSettings, trunk: TrunkSettings, rewards: Collection[str]) -> str:
        """Returns a note that names the model, and warns that it may have seen these studies."""
        return (
            f"{settings.public_name}, prompted and not trained here. Its makers' data may hold these studies."
        )

    def _make_chats(self, batch: Batch) -> list[Chat]:
        """Returns a chat for each study."""
        studies = _split_by_study(batch, batch.images, batch.prior_images)
        return [self._make_chat(list(map(as_image, images)), context) for images, context in studies]

    def _make_chat(self, images: Sequence[Image.Image], context: Mapping[str, str]) -> Chat:
        """Returns one study's messages: any system message, and then the images, context and prompt.

        If the context has a prior image, that is the first of `images`.
        """
        content: list[dict[str, Any]] = [{"type": "image", "image": image} for image in images]
        if context.get(PRIOR_IMAGE):
            content = [
                _text_content("Prior image:"),
                content[0],
                _text_content("Current study:"),
                *content[1:],
            ]
        lines = [
            f"{heading} {self._sanitise(context[column])}"
            for column, heading in HEADINGS.items()
            if context.get(column)
        ]
        content.append(_text_content("\n".join([*lines, self.settings.prompt])))
        chat = [{"role": "user", "content": content}]
        if self.settings.system:
            chat.insert(0, {"role": "system", "content": [_text_content(self.settings.system)]})
        return chat

    def _sanitise(self, text: str) -> str:
        """Returns the text cut to twice `max_tokens`, with a space for any special token such as <image>."""
        tokenizer = self.vlm.processor.tokenizer
        special = {index for index, token in tokenizer.added_tokens_decoder.items() if token.special}
        space = tokenizer.encode(" ", add_special_tokens=False)
        tokens: list[int] = []
        for token in tokenizer.encode(text, add_special_tokens=False)[: 2 * self.settings.max_tokens]:
            tokens += space if token in special else [token]
        return tokenizer.decode(tokens)

    def _generate(self, chats: list[Chat], search: Search, *last: ScoreEdit, **options: Any) -> list[Report]:
        """Returns the answer to each chat, from transformers' own search, to which `options` go.

        `last` edits each step's scores, after the length bonus.
        """
        network = self.vlm.trunk
        processor = self.vlm.processor
        inputs = processor.apply_chat_template(
            chats,
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
            padding=True,
        )
        end_ids = network.generation_config.eos_token_id
        end_tokens = torch.tensor([] if end_ids is None else end_ids, device=network.device).long()
        sequences = network.generate(
            **inputs.to(network.device, dtype=network.dtype),
            do_sample=False,
            max_new_tokens=self.settings.max_tokens,
            logits_processor=[lambda _, scores: add_length_bonus(scores, search.bonus, end_tokens), *last],
            **options,
        )
        answers = sequences[:, inputs["input_ids"].shape[1] :]
        ended = torch.isin(answers, end_tokens).any(1).tolist()
        texts = processor.batch_decode(answers, skip_special_tokens=True)
        return [Report(text.strip(), cut_off=not end) for text, end in zip(texts, ended, strict=True)]


class TunedVlm(HubVlm):
    """The same model with LoRA, trained on the report alone. It is decoded by medreport's own searches."""

    write = Method.write
    draw = Method.draw

    def __init__(self, settings: VlmSettings, parts: Parts) -> None:
        super().__init__(settings, parts)
        if not self.vlm.takes_features:
            raise MedreportError(
                f"{settings.name} cannot be tuned: its code in transformers takes no `mm_encoder_outputs`. "
                "Upgrade transformers, or choose another model."
            )
        self._prompt_inputs: dict[str, dict[str, Tensor]] = {}
        self.vocabulary = self.make_tokenizer()
        self.vision = VlmVision(parts.trunk, self.vlm, identity=[settings.processor, settings.dtype])

        network = self.vlm.trunk
        settings.add_lora_to(network.get_decoder())
        if rank := settings.tower_lora_rank:
            add_lora(network.get_encoder("image"), "all-linear", rank, rank, settings.lora_dropout)
        if settings.tune_projector:
            if not self.vlm.projectors():
                raise MedreportError(f"{settings.name} has no module that is named as a projector.")
            for projector in self.vlm.projectors():
                projector.requires_grad_(True)
        if settings.gradient_checkpointing:
            self.vlm.enable_gradient_checkpointing()

    def make_tokenizer(self) -> Tokenizer:
        """Returns the model's own tokenizer, whose end token is the one that ends a turn of its chat."""
        if not hasattr(self, "vlm"):  # `Method` asks before the model is loaded.
            return self.parts.vocabulary
        return ChatTokenizer(
            self.vlm, self.parts.assets.setdefault("tokenizer", {}), self.settings.max_tokens
        )

    def start(self, batch: Batch) -> State:
        """Returns the state after each study's chat."""
        batch = drop_context(batch, self.settings.context_dropout if self.training else 0.0)
        priors = batch.prior_images
        # `forward` skips the hooks by which Grad-CAM and `image_weight` replace the study's own features.
        prior_features = self.vision.forward(priors) if priors is not None and len(priors) else None
        studies = _split_by_study(batch, self.vision(batch.images), prior_features)
        opening = cast(ChatTokenizer, self.vocabulary).opening
        return self.vlm.start(
            [Prompt(self._inputs_for(len(images), context), images, opening) for images, context in studies]
        )

    def forward(self, state: State, tokens: Tensor) -> Tensor:
        """Returns the model's (rows, length, words) logits."""
        return self.vlm(state, tokens, len(self.vocabulary))

    def _inputs_for(self, images: int, context: Mapping[str, str]) -> dict[str, Tensor]:
        """Returns the processor's inputs for a chat with so many images, except for their pixels.

        All images have one size, so blank ones give the same tokens. Most studies share one prompt.
        """
        key = digest([images, bool(context.get(PRIOR_IMAGE)), [context.get(column) for column in HEADINGS]])
        if key not in self._prompt_inputs:
            if len(self._prompt_inputs) >= _MAX_CACHED_PROMPTS:
                self._prompt_inputs.clear()
            inputs = self.vlm.process(
                self._make_chat([blank_image(self.settings.image_size)] * images, context)
            )
            image_tokens = (inputs["input_ids"] == self.vlm.trunk.config.image_token_id).sum()
            if image_tokens != images * self.vision.patches:
                raise MedreportError(
                    f"{self.settings.name} encodes an image differently when it has several, so it can be "
                    "tuned on one image a study only. Set train.views to first, and give it no prior."
                )
            self._prompt_inputs[key] = {name: value for name, value in inputs.items() if "pixel" not in name}
        return self._prompt_inputs[key]

    @classmethod
    def ignores(cls, part: str, key: str) -> bool:
        """Returns true for `model.batch_size`, whose place `hardware.decode_batch` takes."""
        return (part, key) == ("model", "batch_size")

    @classmethod
    def architecture_keys(cls, settings: VlmSettings) -> list[str]:
        """Returns the pretrained model's identity, and the settings of its adapters."""
        return [
            "name", "revision", "dtype", "quantize", "processor", "image_size", "tuning", "lora_rank",
            "lora_alpha", "lora_layers", "tower_lora_rank", "tune_projector",
        ]  # fmt: skip

    @classmethod
    def footnote(cls, settings: VlmSettings, trunk: TrunkSettings, rewards: Collection[str]) -> str:
        """Returns a note that names the model, and warns that it may have seen these studies."""
        return (
            f"{settings.public_name}, tuned with LoRA. Its makers' data may hold these studies. It has its "
            "own tokens, so its nll is not like others'."
        )


class _SamplersChoice:
    """Edits each step's scores so that a greedy search takes the sampler's words."""

    def __init__(self, sampler: Sampler, quantiles: Tensor) -> None:
        self._sampler = sampler
        self._quantiles = iter(quantiles.T)  # one row for each step

    def __call__(self, tokens: Tensor, scores: Tensor) -> Tensor:
        rows = torch.arange(len(scores), device=scores.device)
        words = self._sampler.choose(scores.float(), rows, next(self._quantiles).to(scores.device))
        return torch.full_like(scores, -torch.inf).scatter_(1, words[:, None], 0.0)


def _split_by_study(
    batch: Batch, images: Tensor, priors: Tensor | None
) -> list[tuple[Tensor, dict[str, str]]]:
    """Returns each study's images, after any prior image, and its context. They may be pixels or features."""
    prior_images = iter(() if priors is None else priors)
    studies = []
    for row, own in enumerate(images.split(batch.present.sum(1).tolist())):
        context = {column: texts[row] for column, texts in batch.context.items()}
        studies.append(
            (torch.cat([next(prior_images)[None], own]) if context.get(PRIOR_IMAGE) else own, context)
        )
    return studies


def _text_content(text: str) -> dict[str, Any]:
    """Returns a text as an item of a chat message."""
    return {"type": "text", "text": text}
