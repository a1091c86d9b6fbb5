"""Reads and checks `params.yaml`, and resolves each experiment's settings."""

import difflib
import logging
import re
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any, Literal

from ruamel.yaml import YAML, YAMLError

from medreport.data.source import Source
from medreport.decoding.search import Search
from medreport.errors import MedreportError
from medreport.methods.registry import get_method
from medreport.metrics.settings import Scoring
from medreport.nn.hub import check_name
from medreport.nn.layers import Dimensions
from medreport.nn.trunks import TrunkSettings
from medreport.project.retraining.settings import Retrain
from medreport.reporting.page.settings import Page
from medreport.reporting.settings import Tables
from medreport.settings import Count, Natural, build, unknown
from medreport.training.settings import Hardware, Recipe, Training

Values = dict[str, Any]
GROUPS = ("floors", "table4", "table5", "table8", "jima", "peers")
RESERVED = ("cache", "joined")  # folders of their own under data/ and reports/

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Dataset(Source):
    labeller: str = "rules"
    restricted: bool | None = None  # null: true for all but iu_xray and the drawn demo
    max_length: Count = 60  # tokens of a report that are taught and written
    min_count: Count = 3  # rarer training words are unknown
    watch: bool = True  # false: DVC does not hash the raw files, and so misses changes to them
    studies: Count = 1000  # demo only: how many are drawn

    @property
    def source(self) -> Values:
        return {each.name: getattr(self, each.name) for each in fields(Source)}


@dataclass(frozen=True)
class Layer:
    """Settings that are laid over others."""

    trunk: Values | None = None
    model: Values | None = None
    train: Values | None = None


@dataclass(frozen=True)
class Size(Layer):
    methods: dict[str, Layer] = field(default_factory=dict)


@dataclass(frozen=True)
class Experiment(Layer):
    method: str = ""
    title: str = ""  # in tables; the experiment's name by default
    tables: tuple[str, ...] = ()
    note: str = ""
    sizes: dict[str, Layer] = field(default_factory=dict)


@dataclass(frozen=True)
class Params:
    dataset: str
    size: str
    seeds: tuple[Natural, ...]
    datasets: dict[str, Dataset]
    sizes: dict[str, Size]
    experiments: dict[str, Experiment]
    groups: tuple[dict[str, Experiment], ...] = ()
    trunk: Values | None = None
    train: Values | None = None
    decode: dict[Literal["beam", "length_penalty"], Any] = field(default_factory=dict)
    scoring: Scoring = field(default_factory=Scoring)
    tables: Tables = field(default_factory=Tables)
    page: Page = field(default_factory=Page)
    retrain: Retrain = field(default_factory=Retrain)
    hardware: Hardware = field(default_factory=Hardware)

    @property
    def data(self) -> Dataset:
        return self.datasets[self.dataset]

    @property
    def restricted(self) -> bool:
        is_open = self.dataset == "iu_xray" or (self.dataset == "demo" and not self.data.path)
        return not is_open if self.data.restricted is None else self.data.restricted

    def resolve(self, name: str) -> Values:
        """Later layers win: the size, the method and the experiment at it, the top level, the experiment."""
        experiment, size = self.experiments[name], self.sizes[self.size]
        own = {each.name for each in fields(get_method(experiment.method).Settings)}
        shared = {key: value for key, value in (size.model or {}).items() if key in own}
        layers = (
            Layer(size.trunk, shared, size.train),
            size.methods.get(experiment.method, Layer()),
            experiment.sizes.get(self.size, Layer()),
            Layer(self.trunk, None, self.train),
            Layer(experiment.trunk, experiment.model, experiment.train),
        )
        values: Values = {"method": experiment.method}
        for layer in layers:
            values = _overlay(values, {key: part for key, part in asdict(layer).items() if part})
        return values

    def recipe(self, name: str) -> Recipe:
        return Recipe.of(self.resolve(name), f"experiments.{name}")


def read_params(path: Path) -> Params:
    try:
        values = YAML(typ="safe", pure=True).load(path.read_bytes())
    except FileNotFoundError:
        raise MedreportError(f"There is no {path} here. Make a project with `medreport init DIR`.") from None
    except YAMLError as error:
        raise MedreportError(f"{path} is not valid YAML: {error}") from None
    params = build(Params, values, "params")
    _check_choices(params)
    for name, size in params.sizes.items():
        _check_layer(size, Dimensions, f"sizes.{name}")
        for method, layer in size.methods.items():
            _check_layer(layer, get_method(method).Settings, f"sizes.{name}.methods.{method}")
    build(Training, params.train, "train")
    build(TrunkSettings, params.trunk, "trunk")
    build(Search, params.decode, "decode")
    for name in params.experiments:
        _check_experiment(params, name)
    return params


def _check_choices(params: Params) -> None:
    if params.dataset not in params.datasets:
        raise unknown("dataset", params.dataset, params.datasets)
    if params.size not in params.sizes:
        raise unknown("size", params.size, params.sizes)
    if not params.seeds or len(set(params.seeds)) < len(params.seeds) or max(params.seeds) >= 2**32:
        raise MedreportError(f"seeds must list different numbers below 2³², not {list(params.seeds)}.")
    if not params.experiments:
        raise MedreportError("experiments is empty. Name at least one.")
    for name in (params.dataset, *params.experiments):
        if not re.fullmatch(r"[A-Za-z0-9_][A-Za-z0-9_.-]*", name):
            raise MedreportError(f"{name!r} names a folder, so use only a-z, A-Z, digits, _, . and -.")
    if params.dataset in RESERVED:
        raise MedreportError(f"A data set cannot be called {' or '.join(RESERVED)}.")
    known = {*params.experiments, *(name for group in params.groups for name in group)}
    if params.scoring.baseline not in (None, Scoring().baseline, *known):
        raise unknown("scoring.baseline", params.scoring.baseline, params.experiments)
    if params.tables.split not in (None, *params.scoring.splits):
        raise unknown("tables.split (it must be scored):", params.tables.split, params.scoring.splits)
    if params.tables.protocol not in (None, *params.scoring.protocols):
        raise unknown(
            "tables.protocol (it must be scored):", params.tables.protocol, params.scoring.protocols
        )


def _check_experiment(params: Params, name: str) -> None:
    experiment, where = params.experiments[name], f"experiments.{name}"
    if not experiment.method:
        raise MedreportError(
            f"{where} names no method. An entry here replaces a group's whole, so to change one, edit it "
            "under `groups`."
        )
    try:
        method = get_method(experiment.method)
    except MedreportError as error:
        raise MedreportError(f"{where}.method: {error}") from None
    for size, layer in experiment.sizes.items():
        if size not in params.sizes:
            raise unknown(f"size in {where}.sizes:", size, params.sizes)
        _check_layer(layer, method.Settings, f"{where}.sizes.{size}")
    recipe = params.recipe(name)
    try:
        check_name("trunk.name", recipe.trunk.name, "tiny", "timm/NAME")
        method.check(recipe.model, recipe.trunk)
    except MedreportError as error:
        raise MedreportError(f"{where}: {error}") from None
    for word in set(experiment.tables) - set(GROUPS):
        if meant := difflib.get_close_matches(word, GROUPS, n=1, cutoff=0.8):
            log.warning("%s.tables: %r gets a table of its own. Did you mean %r?", where, word, meant[0])
    if recipe.train.select.startswith("clinical") and params.data.labeller == "none":
        raise MedreportError(
            f"{where} selects on {recipe.train.select}, but {params.dataset} has no labeller."
        )
    if recipe.trunk.file and not recipe.trunk.file.is_file():
        raise MedreportError(f"{where}.trunk.weights: there is no file {recipe.trunk.file}.")


def _check_layer(layer: Layer, model: type, where: str) -> None:
    """Keys alone for the model, since its values are valid only together with other layers'."""
    build(TrunkSettings, layer.trunk, f"{where}.trunk")
    build(Training, layer.train, f"{where}.train")
    valid = [each.name for each in fields(model)]
    for key in layer.model or {}:
        if key not in valid:
            raise unknown(f"key in {where}.model:", key, valid)


def _overlay(below: Values, above: Values) -> Values:
    merged = dict(below)
    for key, value in above.items():
        both_nest = isinstance(value, dict) and isinstance(below.get(key), dict)
        merged[key] = _overlay(below[key], value) if both_nest else value
    return merged
