"""The checks of `params.yaml` that its types cannot express. Each raises a MedreportError before any work."""

import difflib
import logging
from dataclasses import fields

from medreport.decoding.config import Search
from medreport.errors import MedreportError
from medreport.methods.registry import get_method, method_names
from medreport.metrics.registry import get_metric
from medreport.nn.hub import check_model_name
from medreport.nn.layers import Dimensions
from medreport.nn.medical import TRUNK_PRESETS
from medreport.nn.trunks import TrunkSettings
from medreport.project.config import Experiment, Layer, Params, model_keys
from medreport.project.decode_checks import check_decoding
from medreport.project.quick_checks import check_top_level
from medreport.reporting.table import GROUPS
from medreport.settings import build, unknown
from medreport.training.config import RunConfig, TrainingConfig
from medreport.training.predict import uses_default_search
from medreport.training.self_critical import check_metrics_available

TRUNK_ARCHITECTURE_KEYS = ("name", "weights", "grid", "pixel_mean", "pixel_std", "fit", "blocks")

log = logging.getLogger(__name__)


def check_shared_layers(params: Params) -> None:
    """Checks the sizes and the top level's trunk, which belong to no single experiment."""
    for name, size in params.sizes.items():
        _check_layer(size, Dimensions, f"sizes.{name}")
        for method, layer in size.methods.items():
            _check_layer(layer, get_method(method).Settings, f"sizes.{name}.methods.{method}")
    check_top_level(params, "trunk", TrunkSettings)


def check_experiment(params: Params, name: str) -> None:
    """Checks an experiment as it is written, and then with all its layers resolved."""
    experiment, where = params.experiments[name], f"experiments.{name}"
    _check_entry(params, experiment, where)
    for word in set(experiment.tables) - set(GROUPS):
        if similar := difflib.get_close_matches(word, GROUPS, n=1, cutoff=0.8):
            log.warning("%s.tables: %r gets a table of its own. Did you mean %r?", where, word, similar[0])
    if not experiment.sources:
        _check_training(params, name)
    check_decoding(params, name)


def _check_training(params: Params, name: str) -> None:
    """Checks the settings that an experiment is trained with."""
    experiment, where = params.experiments[name], f"experiments.{name}"
    start = params.starting_config(name)
    if start and not can_fine_tune(experiment.method, start):
        raise MedreportError(
            f"{where}: the method {experiment.method} cannot go on from a model of {start.method}. "
            "It must be the same trainable method, or one that is built on it. The floors and grounded "
            "have no weights to tune."
        )
    config = params.run_config(name)
    try:
        _check_resolved(params, experiment, config, start)
    except MedreportError as error:
        raise MedreportError(f"{where}: {error}") from None
    if not start and config.trunk.file and not config.trunk.file.is_file():
        is_medclip = config.trunk.weights == TRUNK_PRESETS["medclip"]["weights"]
        hint = " The medclip package downloads it." if is_medclip else ""
        raise MedreportError(f"{where}.trunk.weights: there is no file {config.trunk.file}.{hint}")
    if warning := config.method_class.epochs_warning(config.model, config.train.epochs):
        log.warning("%s %s", name, warning)


def can_fine_tune(method: str, start: RunConfig) -> bool:
    """Returns whether `method` is the starting model's own trainable method, or derives from it.

    Classes are compared by name, since a model folder has its own copy of a user's method.
    """
    ancestors = {cls.__name__ for cls in get_method(method).mro()}
    names = {start.method_class.__name__, get_method(start.method).__name__}
    return start.method_class.has_objective() and not names.isdisjoint(ancestors)


def _check_layer(layer: Layer, model_settings: type, where: str) -> None:
    """Checks one layer. Of `model` it checks only the keys, as the values must suit the other layers'."""
    build(TrunkSettings, layer.trunk, f"{where}.trunk")
    build(TrainingConfig, layer.train, f"{where}.train")
    valid = [field.name for field in fields(model_settings)]
    for key in layer.model or {}:
        if key not in valid:
            raise unknown(f"key in {where}.model:", key, valid)


def _check_entry(params: Params, experiment: Experiment, where: str) -> None:
    """Checks the `context`, `decode` and `sizes` of an experiment's own entry."""
    if experiment.context is not None:
        if "context" not in model_keys(experiment.method):
            able = ", ".join(name for name in method_names() if "context" in model_keys(name))
            raise MedreportError(f"{where}: {experiment.method} takes no context. These do: {able}.")
        if "context" in (experiment.model or {}):
            raise MedreportError(f"{where} has both context and model.context, which are one setting.")
    build(Search, experiment.decode, f"{where}.decode")
    for size, layer in experiment.sizes.items():
        if size not in params.sizes:
            raise unknown(f"size in {where}.sizes:", size, params.sizes)
        _check_layer(layer, get_method(experiment.method).Settings, f"{where}.sizes.{size}")


def _check_resolved(
    params: Params, experiment: Experiment, config: RunConfig, start: RunConfig | None
) -> None:
    """Checks that an experiment's resolved settings suit each other, its method and its starting model."""
    if start:
        _check_same_architecture(config, start)
    else:
        check_model_name("trunk.name", config.trunk.name, "tiny", *TRUNK_PRESETS, "timm/NAME")
    get_method(experiment.method).check(config.model, config.trunk)
    for layer in (experiment, experiment.sizes.get(params.size, Layer())):
        config.refuse_ignored(model=layer.model, train=layer.train)
    _check_training_scores(config, fine_tuned=start is not None)
    if config.train.schedule == "noam" and not config.train.warmup:
        raise MedreportError("the noam schedule needs a train.warmup above 0.")
    if params.data.labeller == "none" and (use := _use_of_labeller(config)):
        raise MedreportError(f"it {use}, but {params.dataset} has no labeller. Change one of the two.")


def _check_same_architecture(config: RunConfig, start: RunConfig) -> None:
    """Refuses a setting that would give the model other weights than those that it starts from."""
    fixed = {"model": start.method_class.architecture_keys(start.model), "trunk": TRUNK_ARCHITECTURE_KEYS}
    new, old = config.to_dict(), start.to_dict()
    for section, keys in fixed.items():
        for key in keys:
            if key in old[section] and new[section][key] != old[section][key]:
                raise MedreportError(
                    f"{section}.{key} is {new[section][key]}, but its starting model has {old[section][key]}."
                )


def _check_training_scores(config: RunConfig, *, fine_tuned: bool) -> None:
    """Checks the scores that a run selects its checkpoint on, or is rewarded by."""
    train, method = config.train, config.method_class
    check_metrics_available(train.metric_names)
    text_scores = list(train.rewards)
    if train.select not in ("nll", "reward"):
        text_scores.append(train.select)
    for name in text_scores:
        if get_metric(name).columns:
            raise MedreportError(
                f"training cannot aim at {name}. Of the scores that read no text, nll selects."
            )
    if "false_findings" in train.rewards:
        raise MedreportError(
            "false_findings is undefined for a report that states none. Reward finding_credit."
        )
    if train.rewards and not fine_tuned:
        raise MedreportError("train.rewards fine-tune a trained model. Use `continued` or init_from.")
    if train.rewards and not method.is_autoregressive():
        raise MedreportError(
            f"train.rewards cannot tune {config.method}, which has no one decoder to sample."
        )
    if train.rewards and train.group_size == 1 and not uses_default_search(method):
        raise MedreportError(
            f"self-critical training cannot tune {config.method}, which has a search of its own. GRPO needs "
            "no search: set train.group_size above 1."
        )
    if not train.rewards and (train.group_size > 1 or train.kl_weight):
        raise MedreportError("train.group_size and train.kl_weight need train.rewards.")
    if train.rewards and not method.takes_rewards(config.model):
        raise MedreportError(f"train.rewards would read the reports that {config.method} is set to withhold.")
    if train.select == "nll" and method.has_objective() and not method.is_autoregressive():
        raise MedreportError(f"{config.method} has no nll to select on. Set train.select to bleu4 or cider.")
    if train.select == "reward" and not train.rewards:
        raise MedreportError("train.select is reward, but train.rewards is empty.")


def _use_of_labeller(config: RunConfig) -> str:
    """Returns what a run cannot do without a labeller, such as "rewards finding_f1", or "" if nothing."""
    for score in config.train.metric_names:
        if get_metric(score).needs_labeller:
            return f"selects on {score}" if score == config.train.select else f"rewards {score}"
    if config.method_class.uses_labeller(config.model) and not config.method_class.without_labeller:
        return "labels reports"
    return ""
