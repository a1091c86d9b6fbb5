"""Declares the settings that decide a run's weights, and those of the hardware that it runs on."""

from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Annotated, Any, Literal

from medreport.data.views import Views
from medreport.decoding.config import Search
from medreport.errors import MedreportError
from medreport.methods.registry import get_method
from medreport.metrics.base import direction
from medreport.metrics.registry import get_metric, score_name
from medreport.settings import Count, NonNegative, Range, Share, Values, build

if TYPE_CHECKING:  # These import PyTorch, without which most settings can be checked.
    from medreport.methods.base import Method
    from medreport.nn.trunks import TrunkSettings


@dataclass(frozen=True)
class TrainingConfig:
    """The settings under an experiment's `train` key."""

    epochs: Count = 60
    batch_size: Count = 64
    lr: NonNegative = 1e-4
    trunk_lr: NonNegative = 2e-5  # for pretrained parts, where they are fine-tuned
    optimizer: Literal["adamw", "adam"] = "adamw"  # `adam` adds the weight decay to the gradient.
    weight_decay: NonNegative = 5e-5
    beta2: Annotated[float, Range(0, 0.999999)] = 0.999
    amsgrad: bool = True
    clip: NonNegative = 0.0  # the largest gradient norm; 0 leaves gradients alone
    clip_value: NonNegative = 0.0  # the largest size of each value of a gradient; 0 leaves them alone
    init: Literal["pytorch", "xavier"] = "pytorch"  # how a new model's Transformer layers are initialised
    batches: Literal["by_length", "random"] = "by_length"  # Reports of similar length need less padding.
    schedule: Literal["step", "cosine", "linear", "constant", "noam"] = "step"
    warmup: NonNegative = 0.0  # epochs over which the rates rise from 0; `noam` then lets them fall as 1/√t
    decay: Share = 0.1  # `step` multiplies the rates by this between its stages
    decay_stages: Count | None = 3  # the number of equal stages; null makes every epoch one
    patience: Share = 1 / 3  # stop after this share of the epochs without a better validation score
    select: str = "bleu4"  # a score on the validation split, or `reward`
    keep: Literal["best", "last"] = "best"  # the epoch to keep; with `last`, validation chooses nothing
    select_protocol: Literal["strict", "r2gen"] = "strict"  # the protocol under which `select` is scored
    search: Search = field(default_factory=Search)  # for validation, and the saved model's default
    views: Views = "first"
    precision: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    # With any reward, self-critical training replaces the method's objective. Each value is a weight.
    rewards: dict[str, NonNegative] = field(default_factory=dict)
    nll_weight: NonNegative = 0.01  # the weight of the reference's cross-entropy, beside the rewards
    group_size: Annotated[int, Range(1, 1000)] = 1  # With more draws a study than one, rewards train by GRPO.
    kl_weight: NonNegative = 0.0  # With rewards, the weight of the KL divergence from the starting model.
    accumulation: Count = 1  # batches whose gradients are averaged for one update
    # Whether to train on the studies outside the split file too. With `auto`, there need not be any.
    extra_data: bool | Literal["auto"] = False
    outside_data: str | None = None  # a studies table with labels alone, from which a classifier learns too

    def __post_init__(self) -> None:
        # A weight of 0 takes out a reward that a lower layer of the settings gave.
        rewards = {name: weight for name, weight in sorted(self.rewards.items()) if weight}
        object.__setattr__(self, "rewards", rewards)
        for name in self.metric_names:
            score_name(name)  # This refuses an unknown name.

    @property
    def metric_names(self) -> list[str]:
        """The names of the metrics that select the checkpoint or serve as rewards."""
        return [self.select, *self.rewards] if self.select != "reward" else [*self.rewards]

    @property
    def selection_column(self) -> str:
        """The column of the history that selects the best epoch, such as `val_bleu4`."""
        return "val_reward" if self.select == "reward" else f"val_{score_name(self.select)}"

    @property
    def direction(self) -> int:
        """The sign of an improvement in the selection metric: 1 if higher is better, otherwise -1."""
        return 1 if self.select == "reward" else direction(get_metric(self.select))


@dataclass(frozen=True)
class HardwareConfig:
    """The settings under the `hardware` key. Changing them retrains nothing."""

    device: str = "auto"  # or cpu, cuda, cuda:1, mps
    threads: Count | None = None  # null: PyTorch's choice
    decode_batch: Count = 128  # studies decoded together
    processes: Count = 1  # So many on each machine share every batch of a run. Each has a device of its own.
    nodes: Count = 1  # the machines of one run
    checkpoint_seconds: NonNegative = 300.0  # between checkpoints inside an epoch


@dataclass(frozen=True)
class RunConfig:
    """The settings of one experiment, with every default filled in."""

    method: str
    model: Any  # the method's own `Settings`
    trunk: "TrunkSettings"
    train: TrainingConfig

    @classmethod
    def from_dict(cls, values: dict[str, Any], where: str = "experiment") -> "RunConfig":
        """Builds and checks the settings from plain values. Error messages put `where` before a key."""
        from medreport.nn.trunks import TrunkSettings

        method = get_method(values["method"])
        model: Any = build(method.Settings, values.get("model"), f"{where}.model")
        trunk = method.trunk_for(model, build(TrunkSettings, values.get("trunk"), f"{where}.trunk"))
        train = build(TrainingConfig, values.get("train"), f"{where}.train")
        if train.outside_data and not method.for_settings(model).has_classifier():
            raise MedreportError(
                f"{where}.train.outside_data needs a classifier, and {values['method']} has none."
            )
        return cls(values["method"], model, trunk, train)

    def to_dict(self) -> dict[str, Any]:
        """Returns the settings as plain values, as a model folder stores them."""
        return asdict(self)

    def settings_in_use(self) -> dict[str, Values]:
        """Returns the `trunk`, `model` and `train` settings, except those that the method ignores."""
        values = self.to_dict()
        used = {
            part: {
                key: value for key, value in values[part].items() if not self.method_class.ignores(part, key)
            }
            for part in ("model", "train")
        }
        return {"trunk": values["trunk"], **used}

    def refuse_ignored(self, *, model: Values | None, train: Values | None) -> None:
        """Refuses a setting that would have no effect, among those that a user gave for this experiment."""
        used = self.settings_in_use()
        for part, user_values in (("model", model), ("train", train)):
            for key in user_values or {}:
                if key not in used[part]:
                    raise MedreportError(
                        f"{part}.{key} has no effect on {self.method} as it is set up. Remove it. "
                        f"Under {part} it reads: {', '.join(used[part])}."
                    )

    @property
    def method_class(self) -> "type[Method]":
        """The `Method` subclass that these settings build."""
        return get_method(self.method).for_settings(self.model)

    @property
    def needs_labeller(self) -> bool:
        """Whether the method, outside data, the selection metric or a reward needs the labeller."""
        metrics = map(get_metric, self.train.metric_names)
        uses_labels = self.method_class.uses_labeller(self.model) or bool(self.train.outside_data)
        return uses_labels or any(metric.needs_labeller for metric in metrics)

    @property
    def context(self) -> tuple[str, ...]:
        """The names of the inputs that the model reads beside its images, such as `indication`."""
        return tuple(self.method_class.reads_context(self.model))
