"""Reads `params.yaml` into a checked `Params`, with continued runs and grids among its experiments.

Whatever needs PyTorch is imported late, so that most mistakes are reported at once.
"""

from dataclasses import replace
from pathlib import Path

from medreport.errors import MedreportError
from medreport.methods.registry import get_method
from medreport.metrics.evaluation.config import ScoringConfig
from medreport.model_sources import uses_other_models
from medreport.project.config import Experiment, Params
from medreport.project.decode_checks import check_model_of
from medreport.project.layout import Layout, project_home
from medreport.project.presets import read_values
from medreport.project.quick_checks import check_without_models
from medreport.settings import Values, build, unknown
from medreport.trust import require_trust


def read_params(path: Path) -> Params:
    """Reads a `params.yaml`, and refuses whatever no run could start with."""
    return build_params(read_values(path))


def build_params(values: Values) -> Params:
    """Builds and checks the settings from plain values, to which the presets have been applied."""
    if values.get("claims") is None:  # YAML gives null when every entry has been deleted.
        values = values | {"claims": []}
    params = build(Params, values, "params")
    params = replace(params, experiments=_with_continued_runs(params))
    check_without_models(params)
    for name, experiment in params.experiments.items():
        if not experiment.sources:
            _require_method_name(params, name)
    return _with_methods_checked(params)


def _with_methods_checked(params: Params) -> Params:
    """Returns the settings with their grids expanded, after the checks that load the methods."""
    from medreport.project.comparisons import check_comparisons
    from medreport.project.validation import check_experiment, check_shared_layers

    check_shared_layers(params)
    for name, experiment in params.experiments.items():
        if not experiment.sources:
            try:
                get_method(experiment.method)
            except MedreportError as error:
                raise MedreportError(f"experiments.{name}.method: {error}") from None
    params = replace(params, experiments=_with_borrowed_methods(params))
    params = replace(params, experiments=_with_grids_expanded(params))
    # An experiment with `model_of` is checked after those whose settings it takes.
    for name in sorted(params.experiments, key=lambda name: bool(params.experiments[name].sources)):
        check_experiment(params, name)
    params = replace(params, scoring=_with_check_on_rewards(params))
    check_comparisons(params)
    return params


def _with_check_on_rewards(params: Params) -> ScoringConfig:
    """Returns the scoring settings, with `false_findings` added if a chest model is trained on rewards.

    A reward can be earned by stating findings at random, which the rewarded score itself would not show.
    """
    scoring = params.scoring
    is_rewarded = any(params.run_config(name).train.rewards for name in params.experiments)
    is_chest = params.data.labeller.startswith(("rules", "chexbert"))
    if is_rewarded and is_chest and "false_findings" not in scoring.metrics:
        return replace(scoring, metrics=(*scoring.metrics, "false_findings"))
    return scoring


def _with_continued_runs(params: Params) -> dict[str, Experiment]:
    """Returns all experiments, the continued last. A missing method is that of the starting model."""
    experiments = {}
    for name, experiment in params.experiments.items():
        where = f"experiments.{name}"
        if experiment.name or experiment.start_from:
            raise MedreportError(f"{where}: name and start_from belong to an entry of the list `continued`.")
        start_method = _init_from_method(experiment, params.dataset, f"{where}.init_from")
        experiments[name] = replace(experiment, method=experiment.method or start_method)
    for number, experiment in enumerate(params.continued):
        name, start = experiment.name, experiment.start_from
        if not name or not start or experiment.init_from or experiment.sources:
            raise MedreportError(
                f"continued[{number}] needs a name and a start_from, and takes no init_from or model_of."
            )
        if name in experiments:
            raise MedreportError(f"There are two experiments called {name}. Rename the one in `continued`.")
        if start not in experiments:
            raise MedreportError(
                f"{name} starts from {start!r}, which is neither an experiment nor above it in `continued`. "
                f"Add it to `experiments`. Now there: {', '.join(experiments)}."
            )
        if sources := experiments[start].sources:
            raise MedreportError(f"{name} starts from {start}, which trains nothing. Name {sources[0]}.")
        experiments[name] = replace(experiment, method=experiment.method or experiments[start].method)
    return experiments


def _with_borrowed_methods(params: Params) -> dict[str, Experiment]:
    """Returns the experiments, in which one with `model_of` has the method of the first that it names."""
    experiments = dict(params.experiments)
    for name, experiment in params.experiments.items():
        check_model_of(params, name)
        if experiment.sources:
            experiments[name] = replace(experiment, method=params.experiments[experiment.sources[0]].method)
    return experiments


def _init_from_method(experiment: Experiment, dataset: str, where: str) -> str:
    """Checks the folder that `init_from` names, and returns its model's method. It is "" without a folder."""
    folder = experiment.init_folder
    if folder is None:
        return ""
    from medreport.training.model_folder import read_run_config

    if experiment.init_from.startswith("models:"):
        raise MedreportError(f"{where} takes a model's folder, since an address can move.")
    runs = project_home() / Layout(dataset).data / "runs"
    if folder.resolve().is_relative_to(runs.resolve()):
        raise MedreportError(f"{where} is a run of this data set. Use `continued` for that.")
    try:
        require_trust(folder, trust_remote_code=experiment.trust_remote_code)
        if uses_other_models(folder):
            raise MedreportError(f"{folder} decodes other models. Name the folder of a trained one.")
        return read_run_config(folder).method
    except MedreportError as error:
        raise MedreportError(f"{where}: {error}") from None


def _with_grids_expanded(params: Params) -> dict[str, Experiment]:
    """Returns the experiments, with each grid replaced by its points."""
    from medreport.project.grids import expand_grid

    experiments: dict[str, Experiment] = {}
    for name, experiment in params.experiments.items():
        if experiment.start_from and experiment.start_from not in experiments:
            raise MedreportError(f"{name} starts from {experiment.start_from}, a grid. Give that one value.")
        try:
            experiments |= expand_grid(name, experiment)
        except MedreportError as error:
            raise MedreportError(f"experiments.{name}: {error}") from None
    return experiments


def _require_method_name(params: Params, name: str) -> None:
    """Refuses an experiment that names no method, which is what a misspelt preset does."""
    where = f"experiments.{name}"
    method = params.experiments[name].method
    if not method:
        presets = [preset for group in params.groups for preset in group]
        if name in presets:
            raise MedreportError(
                f"{where} names no method. An entry here replaces a group's whole, so to change one, "
                "edit it under `groups`."
            )
        raise MedreportError(f"{where} names no method. {unknown('preset', name, presets)}")
