"""The types of `params.yaml`, and how its layers resolve into each experiment's settings."""

from collections.abc import Collection
from dataclasses import asdict, dataclass, field, fields
from functools import cached_property
from pathlib import Path
from typing import Annotated, Literal

from medreport.data.context import ContextKind
from medreport.data.source import Source
from medreport.data.vocabulary import ReportLength
from medreport.data.words import with_dictionary_in
from medreport.decoding.config import Search
from medreport.methods.registry import get_method
from medreport.metrics.evaluation.claims import Claim
from medreport.metrics.evaluation.config import ScoringConfig
from medreport.nn.medical import expand_trunk_preset
from medreport.project.inheritance import inherited_methods, redeclared_settings
from medreport.project.layout import CV_SPLIT, POINT_SEPARATOR, entry_name, project_path
from medreport.project.presets import overlay
from medreport.project.promotion.config import RetrainConfig
from medreport.reporting.table import Page, Tables
from medreport.settings import Count, Natural, Range, Values, build
from medreport.training.config import HardwareConfig, RunConfig

Folds = Annotated[int, Range(0, 20)]  # 0: no cross-validation


@dataclass(frozen=True)
class DatasetSettings(Source):
    """An entry of `datasets`: how to read the data set, and how to treat its reports."""

    labeller: str = "rules"
    restricted: bool | None = None  # null: true unless the content is the demo's or IU X-Ray's
    max_length: ReportLength | None = None  # the most tokens in a report; null fits the data
    min_count: Count = 3  # Rarer training words become the unknown token.
    words: str = "auto"  # how text is split: papers, written, jieba, jieba:terms.txt or my_file.py:name
    # DVC hashes all the raw files, none, or with `tables` those at the top of their folder but not below it.
    watch: bool | Literal["tables"] = True
    # In a table without ids, an image's absolute path is the study's id, and so decides its split.
    whole_path_ids: bool = False
    studies: Count = 1000  # how many the demo set has

    @property
    def located_words(self) -> str:
        """The setting `words`, with any dictionary's path leading from the data set's folder."""
        path = project_path(self.path or ".")
        return with_dictionary_in(path.parent if path.is_file() else path, self.words)

    @property
    def source(self) -> Values:
        """The settings on how to read the data set, which are the fields of `Source`."""
        return {setting.name: getattr(self, setting.name) for setting in fields(Source)}


@dataclass(frozen=True)
class Layer:
    """Some of a run's settings, which override those of the layers below."""

    trunk: Values | None = None
    model: Values | None = None
    train: Values | None = None


@dataclass(frozen=True)
class Size(Layer):
    """An entry of `sizes`: settings for every experiment, and further ones for some methods."""

    methods: dict[str, Layer] = field(default_factory=dict)


@dataclass(frozen=True)
class Experiment(Layer):
    """An entry of `experiments` or of `continued`."""

    method: str = ""
    title: str = ""  # in tables; the experiment's name by default
    tables: tuple[str, ...] = ()
    note: str = ""
    sizes: dict[str, Layer] = field(default_factory=dict)
    init_from: str = ""  # a model folder to fine-tune
    trust_remote_code: bool = False  # whether the model in `init_from` may run code of its own
    # The next two are only for `continued`, a list because DVC can read no value of a matrix over a mapping.
    name: str = ""
    start_from: str = ""  # the experiment whose run of the same seed is fine-tuned
    decode: Values = field(default_factory=dict)  # fields of `Search`, over the top level's
    # An experiment that names another here trains nothing, and decodes that one's model. If it lists several,
    # their models pool their draws.
    model_of: str | tuple[str, ...] = ()
    pool_seeds: bool = False  # With `model_of`, there is one run, which pools the models of all the seeds.
    folds: Folds | None = None  # null: the top level's, or with `model_of` that experiment's
    rank_by: str = ""  # the score that names a grid's winner; by default, that of `train.select`
    context: tuple[ContextKind, ...] | None = None  # short for `model.context`

    @property
    def start(self) -> str:
        """The experiment or the folder that is fine-tuned, or "" for a new model."""
        return self.start_from or self.init_from

    @property
    def sources(self) -> tuple[str, ...]:
        """The experiments that `model_of` names. There are none for one that is trained."""
        return (self.model_of,) if isinstance(self.model_of, str) else self.model_of

    @property
    def init_folder(self) -> Path | None:
        """The folder that `init_from` names. A relative path leads from the project, never from a copy."""
        return project_path(self.init_from) if self.init_from else None


@dataclass(frozen=True)
class GridPoint(Experiment):
    """One combination of a grid's values. `read_params` puts these in the grid's place."""

    grid: str = ""
    varied: dict[str, str] = field(default_factory=dict)  # its values as text, by dotted keys


@dataclass(frozen=True)
class Repeat:
    """Further seeds for some experiments only."""

    experiments: tuple[str, ...] = ()
    seeds: tuple[Natural, ...] = ()


@dataclass(frozen=True)
class Params:
    """All of `params.yaml`, with its presets. docs/settings.md describes each key."""

    dataset: str
    size: str
    seeds: tuple[Natural, ...]
    datasets: dict[str, DatasetSettings]
    sizes: dict[str, Size]
    experiments: dict[str, Experiment]
    repeat: Repeat = field(default_factory=Repeat)
    groups: tuple[dict[str, Experiment], ...] = ()  # the presets, whether or not they run
    continued: tuple[Experiment, ...] = ()  # `read_params` adds them to `experiments`.
    continued_groups: tuple[tuple[Experiment, ...], ...] = ()  # the presets for `continued`
    trunk: Values | None = None
    train: Values | None = None
    decode: Values = field(default_factory=dict)  # fields of `Search`
    scoring: ScoringConfig = field(default_factory=ScoringConfig)
    tables: Tables = field(default_factory=Tables)
    page: Page = field(default_factory=Page)
    retrain: RetrainConfig = field(default_factory=RetrainConfig)
    hardware: HardwareConfig = field(default_factory=HardwareConfig)
    folds: Folds = 0
    claims: tuple[Claim, ...] = ()
    slurm: Values | None = None  # sbatch's options, for `python -m pipeline sweep --slurm`

    @property
    def data(self) -> DatasetSettings:
        """The settings of the chosen data set."""
        return self.datasets[self.dataset]

    @property
    def is_synthetic(self) -> bool:
        """Whether the data set is the demo, which the pipeline draws itself."""
        return self.dataset == "demo" and not self.data.path

    @property
    def known_names(self) -> list[str]:
        """The names of the experiments, and of the presets whether or not they run."""
        presets = [name for group in self.groups for name in group]
        continued_presets = [run.name for group in self.continued_groups for run in group]
        return [*self.experiments, *presets, *continued_presets]

    @property
    def grids(self) -> dict[str, list[str]]:
        """The names of each grid's points."""
        points: dict[str, list[str]] = {}
        for name, experiment in self.experiments.items():
            if isinstance(experiment, GridPoint):
                points.setdefault(experiment.grid, []).append(name)
        return points

    def seeds_of(self, name: str) -> list[int]:
        """Returns an experiment's seeds, with any that `repeat` adds. A pool of seeds has only the first."""
        if self.experiments[name].pool_seeds:
            return [min(self.seeds)]
        further = self.repeat.seeds if entry_name(name) in self.repeat.experiments else ()
        return sorted([*self.seeds, *further])

    def folds_of(self, name: str) -> int:
        """Returns an experiment's number of folds, which is 0 without cross-validation."""
        experiment = self.experiments[name]
        if experiment.folds is not None:
            return experiment.folds
        return self.folds_of(experiment.sources[0]) if experiment.sources else self.folds

    def splits_of(self, name: str) -> list[str]:
        """Returns the splits that an experiment is scored on. A grid is for choosing, so it skips test."""
        splits: list[str] = ["val"] if POINT_SEPARATOR in name else [*self.scoring.splits]
        return [*splits, CV_SPLIT] if self.folds_of(name) else splits

    def decode_of(self, name: str) -> Values:
        """Returns the values that replace those of an experiment's `train.search` once it is trained."""
        return self.decode | self.experiments[name].decode

    def trained_for(self, name: str) -> tuple[str, ...]:
        """Returns the experiments whose models this one decodes: those of `model_of`, or else itself."""
        return self.experiments[name].sources or (name,)

    def search_of(self, name: str) -> Search:
        """Returns how an experiment's scored reports are decoded."""
        values = asdict(self.run_config(name).train.search) | self.decode_of(name)
        return build(Search, values, f"experiments.{name}.decode")

    def run_config(self, name: str) -> RunConfig:
        """Returns everything that decides an experiment's weights. Plans and runs store it as `recipe`.

        With `model_of`, it is that of the first experiment named.
        """
        if sources := self.experiments[name].sources:
            return self.run_config(sources[0])
        if name not in self._recipes:
            self._recipes[name] = RunConfig.from_dict(self.resolve(name), f"experiments.{name}")
        return self._recipes[name]

    def starting_config(self, name: str) -> RunConfig | None:
        """Returns the settings of the model that an experiment fine-tunes, or None if it trains a new one."""
        from medreport.training.model_folder import read_run_config  # It imports PyTorch.

        experiment = self.experiments[name]
        if experiment.init_folder:
            return read_run_config(experiment.init_folder)
        return self.run_config(experiment.start_from) if experiment.start_from else None

    def resolve(self, name: str) -> Values:
        """Merges an experiment's layers into the plain values of its `RunConfig`."""
        experiment, layers = self.experiments[name], self._layers(name)
        naming_trunk = [layer for layer in layers if "name" in (layer.trunk or {})]
        values: Values = {"method": experiment.method}
        for layer in layers:
            sections = asdict(layer)
            # A trunk's name stands for several settings. An overruled name must leave none of them behind.
            if naming_trunk and layer is naming_trunk[-1]:
                sections["trunk"] = expand_trunk_preset(sections["trunk"])
            values = overlay(values, {key: section for key, section in sections.items() if section})
        train = values.get("train", {})
        if train.get("select") == "nll" and "select" not in (experiment.train or {}):
            train["select"] = _nll_or_substitute(values, f"experiments.{name}")
        return values

    @cached_property
    def _recipes(self) -> dict[str, RunConfig]:
        """The recipes that have been resolved so far. Planning asks for each many times."""
        return {}

    def _layers(self, name: str) -> list[Layer]:
        """Returns the layers of an experiment's settings. Each overrides those before it."""
        experiment, size = self.experiments[name], self.sizes[self.size]
        layers = [_for_method(size, experiment.method), *_method_layers(size, experiment.method)]
        if start := self.starting_config(name):
            layers.append(Layer(asdict(start.trunk), asdict(start.model), {"views": start.train.views}))
            # With the same search as its start, any gain in the scores comes from training.
            if experiment.start_from and start.method == experiment.method:
                layers.append(Layer(train={"search": asdict(start.train.search)}))
        layers += [
            experiment.sizes.get(self.size, Layer()),
            Layer(trunk=self.trunk, train=self.train),
            Layer(experiment.trunk, experiment.model, experiment.train),
        ]
        if experiment.context is not None:
            layers.append(Layer(model={"context": list(experiment.context)}))
        return layers


def model_keys(method: str) -> set[str]:
    """Returns the keys that a method takes under `model`."""
    return {setting.name for setting in fields(get_method(method).Settings)}


def _nll_or_substitute(values: Values, where: str) -> str:
    """Returns what a run selects on if `nll` is only its default, which does not suit every run."""
    method = get_method(values["method"])
    if not method.for_settings(
        build(method.Settings, values.get("model"), f"{where}.model")
    ).is_autoregressive():
        return "bleu4"
    rewards = values["train"].get("rewards")
    return "reward" if isinstance(rewards, dict) and any(rewards.values()) else "nll"


def _method_layers(size: Size, method: str) -> list[Layer]:
    """Returns a size's entries for a method: those that a user's class inherits, and then its own."""
    inherited = [
        _for_method(size.methods[parent], method, without=redeclared_settings(method, parent))
        for parent in inherited_methods(method, size.methods)
        if parent in size.methods
    ]
    return [*inherited, size.methods.get(method, Layer())]


def _for_method(layer: Layer, method: str, without: Collection[str] = ()) -> Layer:
    """Returns a layer that several methods share, without the model settings that this one lacks."""
    keys = model_keys(method).difference(without)
    model = {key: value for key, value in (layer.model or {}).items() if key in keys}
    return Layer(layer.trunk, model, layer.train)
