"""`Method`, the base class of every model, and what the training loop and the search pass to it."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields
from itertools import chain
from typing import Any, ClassVar, NamedTuple, TypeVar

import numpy as np
import torch.nn.functional as F
from torch import Tensor, nn

from medreport.data.loader import Batch, Loader, Sample
from medreport.data.ranks import batch_mean
from medreport.data.vocabulary import PAD, Tokenizer, Vocabulary
from medreport.data.words import Splitter
from medreport.decoding.calibration import probabilities
from medreport.decoding.config import Search
from medreport.decoding.consensus import Draw, find_consensus
from medreport.decoding.contrast import with_contrast
from medreport.decoding.draws import Sampler, draw_tokens
from medreport.decoding.search import Step, beam_search
from medreport.errors import MedreportError
from medreport.metrics.labelling.base import majority_vote
from medreport.nn.layers import DecoderLayer, Dimensions, EncoderLayer, WordEmbedding
from medreport.nn.state import State
from medreport.nn.trunks import TrunkSettings
from medreport.nn.vision import Vision

# This key of `Parts.assets` is true if no training study had a second view, so that the model ignores one.
ONE_VIEW = "one_view"
# These keys of `train` reach a method through its `TrainingData`. Only the training loop reads the others.
TRAINING_DATA_KEYS = (
    "views", "extra_data", "outside_data", "batch_size", "batches", "select", "select_protocol", "search",
)  # fmt: skip

Losses = dict[str, Tensor]  # Named scalar losses. Their sum is minimised.
Findings = Callable[[Sequence[str]], np.ndarray]  # It labels reports, as (reports, classes) truth values.
StepsFunction = TypeVar("StepsFunction", bound=Callable[..., Iterator[Losses]])
Encoding = TypeVar("Encoding")


@dataclass
class Parts:
    """What a method is built from, besides its settings."""

    vocabulary: Vocabulary  # The data set's words.
    trunk: TrunkSettings
    assets: dict[str, Any] = field(default_factory=dict)  # Plain data that is saved with the model.


@dataclass
class OutsideData:
    """Training studies from another source, which have labels and no reports."""

    loader: Loader  # Each study is one sample, with an empty report.
    classes: list[str]  # These are the labeller's.
    truth: np.ndarray  # (samples, classes): 1 if present or uncertain, 0 if absent, NaN if never labelled
    groups: np.ndarray  # (samples,) It numbers the values of the column `view`, such as PA and AP, from 0.
    weight: float  # One of the data set's own studies counts 1.

    @property
    def is_labelled(self) -> np.ndarray:
        """Whether the source labels each class."""
        return np.isfinite(self.truth[0])


@dataclass
class TrainingData:
    """The studies that a run is trained and validated on, with the means to score and label reports."""

    training: Loader
    validation: Loader
    search: Search
    decode_batch: int  # This many studies are decoded together.
    score: Callable[[Sequence[str]], float]  # The selection metric, given one report per validation study.
    findings: Findings | None  # It is None if the data set has no labeller.
    direction: int = 1  # It is -1 if a lower `score` is better.
    splitter: Splitter | None = None  # If the data set has one, it gives the words of overlap scores.
    outside: OutsideData | None = None  # It is set by `train.outside_data`.
    # Given a frozen image encoder and a loader, it returns a loader of those samples' cached features.
    cached_features: Callable[[Vision, Loader], Loader] | None = None
    _label_cache: dict[str, np.ndarray] = field(default_factory=dict, init=False)

    def truth(self, samples: Sequence[Sample]) -> np.ndarray:
        """Returns (samples, classes): the findings that at least half of each sample's references name.

        Each reference is labelled only once in a run.
        """
        if self.findings is None:
            raise MedreportError("This run needs a labeller, and the data set has none.")
        return majority_vote(
            self.findings, [sample.references for sample in samples], cache=self._label_cache
        )


@dataclass
class Epoch:
    """One epoch of training, as a method's `steps` and `losses` see it."""

    course: TrainingData
    number: int  # It counts from 1, in pretraining and again after it.
    total: int  # The number of epochs in this phase.
    pretraining: bool
    rng: np.random.Generator
    memory: dict[str, Any]  # Plain data that lasts from epoch to epoch, and through a resume.
    snapshot: Callable[[], Callable[[], None]]  # It copies weights and optimiser, and returns their restorer.
    log: dict[str, float] = field(default_factory=dict)  # These values join the epoch's row of the history.
    notes: dict[str, Any] = field(default_factory=dict)  # Plain data for this epoch only. See `resumable`.


class Report(NamedTuple):
    """The report that a model generated for one study."""

    text: str
    cut_off: bool = False  # It reached the length limit before its end.
    # Each class's probability, if the method has them. The default is a dict, since processes pickle reports.
    findings: Mapping[str, float] = {}
    unfamiliar: Sequence[int] = ()  # The indices of the images that are unlike the training images.

    def __hash__(self) -> int:
        return hash((self.text, self.cut_off))  # The other fields may be a dict and a list.

    def with_findings(self, findings: Mapping[str, float]) -> "Report":
        """Returns a copy of the report with a probability for each finding."""
        return self._replace(findings=findings)


def resumable(steps: StepsFunction) -> StepsFunction:
    """Marks a method's `steps` as able to resume in mid-epoch. An unmarked one restarts its epoch.

    On resume, `steps` is called again, and each `shuffled` iterator skips the batches already used. So it
    must open them all before its first step, advance them together, and keep in `epoch.notes` whatever it
    carries from batch to batch.
    """
    vars(steps)["resumable"] = True
    return steps


class Method(nn.Module):
    """A model with its training objective. A subclass needs only `Settings`, `start` and `forward`."""

    Settings: ClassVar[type] = Dimensions  # The dataclass of the settings under `model`.
    # If the method uses a labeller but can do without, this is its footnote on a data set that has none.
    without_labeller: ClassVar[str] = ""
    holds: ClassVar[str] = "the words of its training reports"  # `export` says that the folder holds this.
    retrieves: ClassVar[bool] = False  # If true, it keeps single training studies, and is never registered.
    is_floor: ClassVar[bool] = False  # If true, it is a trivial baseline, which models are measured against.
    uses_trunk: ClassVar[bool] = True  # If false, it has an image encoder of its own and ignores `vision`.

    def __init__(self, settings: Any, parts: Parts) -> None:
        super().__init__()
        self.settings = settings
        self.parts = parts
        self.vocabulary = self.make_tokenizer()
        self.vision = Vision(parts.trunk, parts.assets.setdefault("trunk", {}))
        self.pooled_models: Any = nn.ModuleList()  # In a consensus, their draws join this model's.

    # The model

    def make_tokenizer(self) -> Tokenizer:
        """Returns the tokenizer that reports are trained and generated in. It becomes `self.vocabulary`."""
        return self.parts.vocabulary

    def start(self, batch: Batch) -> State:
        """Encodes the studies, and returns the decoder's state before any token."""
        raise NotImplementedError

    def forward(self, state: State, tokens: Tensor) -> Tensor:
        """Reads (rows, length) further tokens into `state`, and returns (rows, length, words) logits."""
        raise NotImplementedError

    def write(self, batch: Batch, search: Search) -> list[Report]:
        """Generates one report for each study."""
        if search.strategy == "beam":
            return [self.report(tokens) for tokens in best_tokens(self, batch, search)]
        return choose_among_draws(self, batch, search)

    def draw(self, batch: Batch, sampler: Sampler) -> list[list[Report]]:
        """Returns `sampler.count` random reports for each study, for a sample or a consensus."""
        draws = draw_tokens(self, looks(self, self.start, batch, sampler.search), sampler, self.vocabulary)
        return [[self.report(tokens) for tokens in study] for study in draws]

    def report(self, tokens: Sequence[int]) -> Report:
        """Returns the report that the tokens spell."""
        return Report(self.vocabulary.decode(tokens), cut_off=self.vocabulary.end not in tokens)

    def sentence_scores(self, batch: Batch) -> list[Tensor]:
        """Returns a differentiable score for each sentence, so that Grad-CAM works without a `forward`.

        The batch has one study, and `batch.tokens` holds the report that was generated for it.
        """
        raise NotImplementedError

    def finding_logits(self, batch: Batch, classes: Sequence[str]) -> dict[str, Tensor]:
        """Returns the (studies,) logits of each of the labeller's `classes` that a classifier predicts.

        A method that has this can learn from `train.outside_data`.
        """
        return {}

    # The objective

    def losses(self, batch: Batch, epoch: Epoch) -> Losses:
        """Returns the losses of one batch. By default that is the reports' cross-entropy."""
        logits = self(self.start(batch), batch.tokens[:, :-1])
        return {"report": nll(logits, batch.tokens, self.vocabulary.pad)}

    @resumable
    def steps(self, epoch: Epoch) -> Iterator[Losses]:
        """Yields the losses of each of an epoch's updates, which moves only the weights that they reach."""
        for batch in epoch.course.training.shuffled(epoch.rng, images=self.needs_images(epoch)):
            yield self.losses(batch, epoch)

    def needs_images(self, epoch: Epoch) -> bool:
        """Returns whether `losses` uses the images in this epoch. If not, they are not loaded."""
        return True

    def prepare(self, course: TrainingData) -> None:
        """Fits whatever is not trained by gradients. It runs before the first epoch, and before a resume."""

    def learning_rates(self) -> dict[nn.Module, float]:
        """Returns the learning rates of the modules that do not take `train.lr`."""
        return {}

    def transformer_modules(self) -> list[nn.Module]:
        """Returns the modules whose matrices `train.init: xavier` draws. No pretrained one may be listed."""
        kinds = (EncoderLayer, DecoderLayer, WordEmbedding)
        return [module for module in self.modules() if isinstance(module, kinds)]

    @property
    def pretraining_epochs(self) -> int:
        """The number of epochs before `train.epochs`.

        They have their own schedule, and are never selected.
        """
        return 0

    # Facts about the settings, which are asked before any model exists

    @classmethod
    def for_settings(cls, settings: Any) -> type["Method"]:
        """Returns the class to build, for a method whose settings choose between several."""
        return cls

    @classmethod
    def is_autoregressive(cls) -> bool:
        """Returns whether the method has a `forward`, and so gives a probability to each next token."""
        return cls.forward is not Method.forward

    @classmethod
    def can_draw(cls) -> bool:
        """Returns whether the method writes word by word, and so obeys every `strategy`."""
        return cls.is_autoregressive() or cls.draw is not Method.draw

    @classmethod
    def has_objective(cls) -> bool:
        """Returns whether the training loop has anything to minimise.

        If not, `prepare` does all the fitting.
        """
        return cls.is_autoregressive() or (cls.losses, cls.steps) != (Method.losses, Method.steps)

    @classmethod
    def has_classifier(cls) -> bool:
        """Returns whether the method has `finding_logits`."""
        return cls.finding_logits is not Method.finding_logits

    @classmethod
    def takes_rewards(cls, settings: Any) -> bool:
        """Returns whether self-critical training, which reads every report, may replace the objective."""
        return True

    @classmethod
    def check(cls, settings: Any, trunk: TrunkSettings) -> None:
        """Raises `MedreportError` for settings that no run could start with."""

    @classmethod
    def epochs_warning(cls, settings: Any, epochs: int) -> str:
        """Returns a warning if `epochs` are too few for these settings. It follows the experiment's name."""
        return ""

    @classmethod
    def architecture_keys(cls, settings: Any) -> list[str]:
        """Returns the keys of `model` that a run must share with a starting model that has `settings`."""
        keys = {setting.name for setting in fields(settings)} - {"dropout"}
        return [dimension.name for dimension in fields(Dimensions) if dimension.name in keys]

    @classmethod
    def ignores(cls, part: str, key: str) -> bool:
        """Returns whether `key` under `model` or `train` has no effect, so that no experiment may set it."""
        return part == "train" and key not in TRAINING_DATA_KEYS and not cls.has_objective()

    @classmethod
    def trunk_for(cls, settings: Any, trunk: TrunkSettings) -> TrunkSettings:
        """Returns the trunk settings to build the model with, given those that the user asked for."""
        return trunk

    @classmethod
    def pretraining_settings(cls, settings: Any) -> Any:
        """Returns `settings` with what pretraining ignores reset.

        Runs that then agree share a pretraining.
        """
        return settings

    @classmethod
    def uses_labeller(cls, settings: Any) -> bool:
        """Returns whether the method calls `course.findings` or `course.truth`."""
        return False

    @classmethod
    def reads_context(cls, settings: Any) -> Sequence[str]:
        """Returns the columns of the studies table that the method needs in `Batch.context`."""
        return ()

    @classmethod
    def reads_report(cls, settings: Any) -> bool:
        """Returns whether the model is given the reference report, which makes its scores a ceiling."""
        return False

    @classmethod
    def reads_images(cls, settings: Any) -> bool:
        """Returns whether the model ever uses images. If not, none is loaded for a trunk that would train."""
        return True

    @classmethod
    def footnote(cls, settings: Any, trunk: TrunkSettings, rewards: Collection[str]) -> str:
        """Returns what a table must say about this experiment's row, if anything."""
        return ""


def best_tokens(model: Method, batch: Batch, search: Search) -> list[list[int]]:
    """Returns the tokens of each study's report, decoded from the model's `start` and `forward`."""
    states = looks(model, model.start, batch, search)
    return search_from(model, model, states, len(batch.rows), search)


def choose_among_draws(model: Method, batch: Batch, search: Search) -> list[Report]:
    """Returns each study's sample, or the consensus of its draws with any probabilities of findings."""
    if search.strategy == "sample":
        return [draws[0] for draws in model.draw(batch, Sampler(search, batch.image_seeds()))]
    reports = []
    for draws in pooled_draws(model, batch, search):
        report = Report(*find_consensus([Draw(draw.text, draw.cut_off) for draw in draws], search))
        if search.calibration:
            report = report.with_findings(probabilities([draw.text for draw in draws], search.calibration))
        reports.append(report)
    return reports


def pooled_draws(model: Method, batch: Batch, search: Search) -> list[list[Report]]:
    """Returns each study's draws from the model, and then from each that is pooled with it."""
    sampler = Sampler(search, batch.image_seeds())
    members = [model, *model.pooled_models]
    by_member = [member.draw(batch, sampler.stream(number)) for number, member in enumerate(members)]
    return [list(chain(*study)) for study in zip(*by_member, strict=True)]


def looks(model: Method, look: Callable[[Batch], Encoding], batch: Batch, search: Search) -> list[Encoding]:
    """Returns the encodings that the search needs: `[look(batch)]`, and for an `image_weight` one more.

    That second one is computed with the images' features zeroed.
    """
    encodings = [look(batch)]
    if search.image_weight:
        with model.vision.register_forward_hook(lambda _, images, features: features * 0):
            encodings.append(look(batch))
    return encodings


def search_from(
    model: Method, step: Step, states: Sequence[State], rows: int, search: Search
) -> list[list[int]]:
    """Returns each row's best tokens by beam search, with any of the model's decoders.

    `states` has one per item of `looks`.
    """
    if search.strategy != "beam":
        raise MedreportError(
            f"{type(model).__name__} has a `write` of its own, which knows only beam search. For "
            f"{search.strategy}, let it return `Method.write(self, batch, search)`, which calls `draw`."
        )
    tokenizer = model.vocabulary
    step, state, guide = with_contrast(step, states, search, tokenizer)
    return beam_search(step, state, rows, search, tokenizer.max_length, guide, tokenizer)


def word_vocabulary(model: Method) -> Vocabulary:
    """Returns the model's word vocabulary, and raises `MedreportError` if it has another tokenizer."""
    if not isinstance(model.vocabulary, Vocabulary):
        raise MedreportError(
            f"As set here, {type(model).__name__} needs the word vocabulary as its tokenizer."
        )
    return model.vocabulary


def nll(logits: Tensor, tokens: Tensor, pad: int = PAD) -> Tensor:
    """Returns the mean negative log-likelihood per token. `logits` are those after `tokens[:, :-1]`."""
    targets = tokens[:, 1:].flatten()
    return batch_mean(F.cross_entropy(logits.flatten(0, 1), targets, reduction="none"), targets != pad)
