"""A pretrained causal language model behind the image, after R2GenGPT (Wang et al., Meta-Radiology, 2023).

It reads [start; image tokens; prior image tokens; context as text; prompt], and goes on with the report.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Annotated, Literal

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from medreport.data.context import (
    HEADINGS,
    INDICATION,
    INDICATION_TOKENS,
    PRIOR_REPORT,
    ContextKind,
    context_columns,
)
from medreport.data.devices import send
from medreport.data.loader import Batch
from medreport.data.vocabulary import ReportLength, Tokenizer
from medreport.errors import MedreportError
from medreport.methods.base import Epoch, Losses, Method, Parts, TrainingData
from medreport.methods.token_mixer import StructuredTextEncoder, alternating_losses
from medreport.nn.causal_lm import CausalModel, LoraSettings, add_lora, tiny_llama_notes
from medreport.nn.context import drop_context, prior_features
from medreport.nn.hub import HubTokenizer, check_model_name, explain_load_errors
from medreport.nn.layers import Dimensions, Encoder, Sinusoids
from medreport.nn.ridge import ridge
from medreport.nn.state import State
from medreport.nn.trunks import TrunkSettings, pool_to_grid
from medreport.settings import Count, Natural, Range, Share

TINY = "tiny"
_MAX_ALIGNMENT_STUDIES = 4096
_ALIGNMENT_PENALTY = 0.02  # It is a share of the features' variance, chosen on IU X-Ray's validation split.


@dataclass(frozen=True)
class LanguageModelSettings(LoraSettings, Dimensions):
    """The settings under `model`. The dimensions are those of the `tiny` model and of the text encoder."""

    name: str = (
        "HuggingFaceTB/SmolLM2-135M-Instruct"  # It may also be a folder, or `tiny` for a random model.
    )
    revision: str | None = None  # With null it is the hub's latest, which the model folder then pins.
    trust_remote_code: bool = False
    tuning: Literal["frozen", "lora", "full"] | None = None  # With null it is `lora`, or `full` for `tiny`.
    trunk_lora_rank: Natural = 0  # Above 0, a fine-tuned trunk trains through LoRA alone.
    dtype: Literal["float32", "bfloat16"] = "float32"  # The type of the language model's frozen weights.
    image_grid: Count | None = None  # The image tokens along each side. With null it is `trunk.grid`.
    align: bool = True  # If true, the projector starts from a regression on the reports' word vectors.
    prompt: str = "Findings:\n"
    max_tokens: ReportLength | None = None  # A report's limit. With null it is twice the data's `max_length`.
    context: tuple[ContextKind, ...] = ()
    context_dropout: Share = 0.25
    # These set Token-Mixer's alternating and mixed prompts. `v` is the image alone.
    objective: Literal["v", "algorithm_1", "v_or_t", "v_plus_t", "mixed_only"] = "v"
    round_gap: Annotated[int, Range(2)] = 4
    mixing_ratio: Share | None = None
    mixing_rounds: Annotated[int, Range(2)] | None = None
    prompt_dropout: Share = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "tuning", self.tuning or ("full" if self.name == TINY else "lora"))


class Projector(nn.Module):
    """Turns patches into prompt tokens: each is a learnt vector plus linear maps of its patch and their mean.

    The maps start small and move slowly, since a language model soon stops attending to noisy tokens.
    """

    def __init__(self, channels: int, tokens: int, width: int, scale: float) -> None:
        super().__init__()
        self.places = nn.Parameter(torch.randn(tokens, width))
        self.own = nn.Linear(channels, width, bias=False)  # It maps the token's own patch.
        self.whole = nn.Linear(channels, width)  # It maps the mean patch.
        self.scale = scale  # The standard deviation of the language model's word vectors.
        self.gain = 4 / channels**0.5

    def forward(self, x: Tensor) -> Tensor:
        """Maps (studies, tokens, channels) patches to (studies, tokens, width)."""
        return self.scale * (self.places + self.gain * (self.own(x) + self.whole(x.mean(1, keepdim=True))))

    def align(self, mean_patches: Tensor, targets: Tensor) -> None:
        """Sets `whole` to the ridge regression from mean patches to `targets`, scaled to unit variance."""
        x = mean_patches.cpu().double()
        sum_of_squares = float((x - x.mean(0)).square().sum())
        weight = ridge(x, targets.cpu().double(), _ALIGNMENT_PENALTY * sum_of_squares or 1.0)[0]
        output_std = float((x @ weight).var(0, correction=0).mean().sqrt())
        if output_std > 1e-9:
            weight /= output_std * self.gain
            self.whole.load_state_dict({"weight": weight.T, "bias": -x.mean(0) @ weight})


class ReportEncoder(nn.Module):
    """Token-Mixer's word encoder, on the language model's word vectors in place of a table of its own."""

    def __init__(self, width: int, dims: Dimensions) -> None:
        super().__init__()
        self.project = nn.Sequential(nn.Linear(width, dims.width), nn.LayerNorm(dims.width))
        self.places = Sinusoids(dims.width)
        self.encoder = Encoder(dims)

    def forward(self, vectors: Tensor, present: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the (studies, length, width) encoded words, and their mask."""
        return self.encoder(self.places(self.project(vectors)), present), present


class LanguageModel(Method):
    """A causal language model that is prompted with projected image patches, and is frozen or tuned."""

    Settings = LanguageModelSettings

    def __init__(self, settings: LanguageModelSettings, parts: Parts) -> None:
        super().__init__(settings, parts)
        assets = parts.assets.setdefault("language_model", {})
        with explain_load_errors(settings.name):
            self.language = CausalModel(
                settings.name,
                assets,
                settings.revision,
                getattr(torch, settings.dtype),
                remote_code=settings.trust_remote_code,
            )
        self._set_up_tuning()

        self.grid = settings.image_grid or self.vision.grid
        tokens = self.grid**2
        width = self.language.width
        some_word_vectors = self.language.embed(torch.arange(0, 2**14, 7))
        scale = assets.setdefault("scale", some_word_vectors.float().std().item())
        self.projector = Projector(self.vision.channels, tokens, width, scale)
        self.dropout = nn.Dropout(settings.prompt_dropout)
        if "prior" in settings.context:
            self.prior_projector = Projector(self.vision.channels, tokens, width, scale)
        if settings.objective != "v":
            self.text_encoder = StructuredTextEncoder(ReportEncoder(width, settings), settings.width, tokens)
            self.text_projector = Projector(settings.width, tokens, width, scale)
        self._check_length()

    def make_tokenizer(self) -> Tokenizer:
        """Returns the language model's own tokenizer. For `tiny`, it is made from the data set's words."""
        settings = self.settings
        assets = self.parts.assets
        if settings.name == TINY and "tokenizer" not in assets:
            assets["tokenizer"], assets["language_model"] = tiny_llama_notes(self.parts.vocabulary, settings)
        return HubTokenizer(
            settings.name,
            assets.setdefault("tokenizer", {}),
            max_length=settings.max_tokens or 2 * self.parts.vocabulary.max_length,
            revision=settings.revision,
            trust_remote_code=settings.trust_remote_code,
        )

    def image_tokens(self, batch: Batch) -> Tensor:
        """Returns the images' (studies, tokens, width) prompt, averaged over each study's views."""
        features = batch.mean_of_views(self.vision(batch.images))
        return self.projector(self._pool_to_grid(features))

    def text_tokens(self, batch: Batch) -> Tensor:
        """Returns a prompt of the same shape from the reference reports, for Token-Mixer's objectives."""
        words = self.language.embed(batch.tokens).detach().float()
        encoded = self.text_encoder(words, batch.tokens != self.vocabulary.pad)
        return self.text_projector(encoded)

    def start(self, batch: Batch) -> State:
        """Returns the language model's state after the whole prompt."""
        return self.start_with(batch, self.dropout(self.image_tokens(batch)))

    def start_with(self, batch: Batch, prompts: Tensor) -> State:
        """Returns the state after a prompt with `prompts` as its image tokens.

        They may stack several batches.
        """
        batch = drop_context(batch, self.settings.context_dropout if self.training else 0.0)
        rows = [
            torch.tensor(self._prompt_text_tokens(batch, row), dtype=torch.long)
            for row in range(len(batch.rows))
        ]
        text = send(pad_sequence(rows, batch_first=True, padding_value=self.vocabulary.pad), prompts.device)
        suffix = self.language.embed(text).to(prompts)
        suffix_mask = text != self.vocabulary.pad
        if "prior" in self.settings.context:
            features, has_prior = prior_features(batch, self.vision)
            suffix = torch.cat(
                [self.prior_projector(self._pool_to_grid(features)).to(prompts), suffix], dim=1
            )
            suffix_mask = torch.cat([has_prior[:, None].expand(-1, self.grid**2), suffix_mask], dim=1)

        start = self.language.embed(text.new_full((len(prompts), 1), self.vocabulary.start)).to(prompts)
        repeats = len(prompts) // len(text)
        prefix_mask = suffix_mask.new_ones(len(prompts), 1 + prompts.shape[1])
        present = torch.cat([prefix_mask, suffix_mask.repeat(repeats, 1)], dim=1)
        embeddings = torch.cat([start, prompts, suffix.repeat(repeats, 1, 1)], dim=1)
        return self.language.start(embeddings, present, padded=bool(self.settings.context))

    def forward(self, state: State, tokens: Tensor) -> Tensor:
        """Returns the language model's (rows, length, words) logits."""
        return self.language(state, tokens, len(self.vocabulary))

    @torch.no_grad()
    def prepare(self, course: TrainingData) -> None:
        """Fits the projector, so that from the first step an image's tokens resemble its report's words.

        R2GenGPT has no such step. A model that has been trained before skips it.
        """
        was_prepared = "prepared" in self.parts.assets
        self.parts.assets["prepared"] = True
        if was_prepared or not self.settings.align:
            return
        self.eval()
        mean_patches, mean_words = [], []
        batches = course.training.shuffled(np.random.default_rng(0), whole=True)
        for batch in islice(batches, math.ceil(_MAX_ALIGNMENT_STUDIES / course.training.batch_size)):
            mean_patches.append(batch.mean_of_views(self.vision(batch.images).mean(1)))
            present = (batch.tokens != self.vocabulary.pad)[:, :, None]
            mean_words.append((self.language.embed(batch.tokens).float() * present).sum(1) / present.sum(1))
        self.projector.align(torch.cat(mean_patches), torch.cat(mean_words))

    def losses(self, batch: Batch, epoch: Epoch) -> Losses:
        """Returns the reports' cross-entropy after each prompt that `objective` trains in this epoch."""
        return alternating_losses(self, batch, epoch)

    @classmethod
    def check(cls, settings: LanguageModelSettings, trunk: TrunkSettings) -> None:
        """Raises `MedreportError` for a malformed name, or for settings that conflict."""
        check_model_name("model.name", settings.name, TINY)
        if settings.tuning == "full" and settings.dtype != "float32":
            raise MedreportError(
                "with tuning: full, dtype must be float32. train.precision mixes in bfloat16."
            )
        if settings.trunk_lora_rank and not trunk.fine_tune:
            raise MedreportError("model.trunk_lora_rank trains the trunk, so set trunk.fine_tune too.")
        if (settings.image_grid or 0) > trunk.grid:
            raise MedreportError(f"model.image_grid cannot be finer than trunk.grid, {trunk.grid}.")

    @classmethod
    def epochs_warning(cls, settings: LanguageModelSettings, epochs: int) -> str:
        """Returns a warning if training would end before the first round of mixed prompts does."""
        if settings.objective == "algorithm_1" and epochs < settings.round_gap:
            return "has fewer epochs than its round_gap, so it never finishes a round of mixed prompts."
        return ""

    @classmethod
    def architecture_keys(cls, settings: LanguageModelSettings) -> list[str]:
        """Returns the dimensions, the pretrained model's identity and the settings of any LoRA adapters."""
        keys = [*super().architecture_keys(settings), "name", "revision", "dtype"]
        if settings.tuning == "lora":
            keys += ["tuning", "lora_rank", "lora_alpha", "lora_layers"]
        return keys

    @classmethod
    def reads_context(cls, settings: LanguageModelSettings) -> Sequence[str]:
        """Returns the columns that `context` asks for."""
        return context_columns(settings.context)

    @classmethod
    def footnote(cls, settings: LanguageModelSettings, trunk: TrunkSettings, rewards: Collection[str]) -> str:
        """Returns a note that names the language model and how it was tuned."""
        name = "a tiny random one" if settings.name == TINY else settings.name
        how = {"frozen": "frozen", "lora": "tuned with LoRA", "full": "tuned whole"}[str(settings.tuning)]
        return f"The language model is {name}, {how}. It has its own tokens, so its nll is not like others'."

    def _set_up_tuning(self) -> None:
        """Freezes the language model unless tuning is `full`, and adds any LoRA and checkpointing."""
        settings = self.settings
        network = self.language.trunk.requires_grad_(settings.tuning == "full")
        if settings.tuning == "lora":
            settings.add_lora_to(network)
        if rank := settings.trunk_lora_rank:
            add_lora(self.vision.trunk.net, "all-linear", rank, rank, settings.lora_dropout)
        if settings.gradient_checkpointing:
            self.language.enable_gradient_checkpointing()

    def _pool_to_grid(self, features: Tensor) -> Tensor:
        """Averages (studies, patches, channels) features from the trunk's grid down to `image_grid`."""
        maps = features.mT.unflatten(2, (self.vision.grid, -1))
        return pool_to_grid(maps, self.grid).flatten(2).mT

    def _prompt_text_tokens(self, batch: Batch, row: int) -> list[int]:
        """Returns the tokens of one study's context, a section to a line, and then of `prompt`."""
        tokenize = self.vocabulary.token_ids
        tokens = []
        for column, (heading, max_tokens) in self._context_sections().items():
            if text := " ".join(batch.context[column][row].split()):
                tokens += [*tokenize(f"{heading} {text}")[:max_tokens], *tokenize("\n")]
        return tokens + tokenize(self.settings.prompt)

    def _context_sections(self) -> dict[str, tuple[str, int]]:
        """Returns, for each text column that is read, its heading and the most tokens that both may take."""
        limits = {PRIOR_REPORT: self.vocabulary.max_length, INDICATION: INDICATION_TOKENS}
        columns = self.reads_context(self.settings)
        return {
            column: (heading, limits[column]) for column, heading in HEADINGS.items() if column in columns
        }

    def _check_length(self) -> None:
        """Raises `MedreportError` if the longest prompt and report would not fit in the language model."""
        settings = self.settings
        images = 2 if "prior" in settings.context else 1
        context = sum(max_tokens + 1 for _, max_tokens in self._context_sections().values())
        prompt = 1 + images * self.grid**2 + context + len(self.vocabulary.token_ids(settings.prompt))
        length = prompt + self.vocabulary.max_length
        if self.language.longest and length > self.language.longest:
            raise MedreportError(
                f"A prompt and its report can take {length} tokens, and {settings.name} reads "
                f"{self.language.longest}. Lower model.max_tokens or model.image_grid."
            )
