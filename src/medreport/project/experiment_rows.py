"""Says how each experiment is presented: its row and footnote in the tables, and its tags in MLflow."""

from __future__ import annotations

import json
import logging
from dataclasses import asdict
from typing import TYPE_CHECKING

from medreport.data.context import source_columns
from medreport.data.sentences import join_with_and
from medreport.decoding.config import STRATEGY_TITLES
from medreport.methods.base import Method
from medreport.metrics.registry import get_metric, score_name
from medreport.nn.medical import leakage_footnote
from medreport.project.comparisons import rank_by
from medreport.project.config import GridPoint, Params
from medreport.settings import Values, flattened

if TYPE_CHECKING:
    from medreport.project.results import ExperimentRow

log = logging.getLogger(__name__)


def experiment_row(params: Params, name: str) -> ExperimentRow:
    """Returns what the tables know of an experiment before it has run."""
    experiment, config = params.experiments[name], params.run_config(name)
    method = config.method_class
    context = source_columns(config.context)
    context_mark = f" [with {', '.join(context)}]" if context else ""
    row: ExperimentRow = {
        "name": name,
        "title": (experiment.title or name) + context_mark,
        "tables": list(experiment.tables),
        "ceiling": method.reads_report(config.model),
        "is_floor": method.is_floor or "floors" in experiment.tables,
        "note": _footnote(params, name),
        "own_tokens": method.make_tokenizer is not Method.make_tokenizer,
    }
    if isinstance(experiment, GridPoint):
        values = ", ".join(f"{key} {value}" for key, value in experiment.varied.items())
        row["title"] = f"{experiment.title or experiment.grid}: {values}{context_mark}"
        row["grid"] = experiment.grid
        row["varied"] = list(experiment.varied.items())
        row["rank_by"] = rank_by(params, name)
    return row


def flat_settings(params: Params, name: str) -> Values:
    """Returns everything that decides an experiment's reports, by dotted keys."""
    experiment, values = params.experiments[name], params.run_config(name).to_dict()
    values["decode"] = {
        key: value for key, value in vars(params.search_of(name)).items() if key != "calibration"
    }
    if len(experiment.sources) > 1 or experiment.pool_seeds:
        values |= {"model_of": list(experiment.sources), "pool_seeds": experiment.pool_seeds}
    trained = params.experiments[params.trained_for(name)[0]]
    return flattened(values | {"start_from": trained.start_from, "init_from": trained.init_from})


def mlflow_tags(params: Params, row: ExperimentRow) -> dict[str, str]:
    """Returns the tags that say where a run stands in the tables. They can change without retraining it."""
    changes = json.loads(json.dumps(_ablated_settings(params, row["name"])))  # A tuple is shown as a list.
    return {
        "title": row["title"],
        "note": row["note"],
        "tables": ",".join(row["tables"]),
        "ablation": ", ".join(f"{key}={value}" for key, value in changes.items()) or "none",
        "size": params.size,
        "synthetic": str(params.is_synthetic).lower(),
    }


def _footnote(params: Params, name: str) -> str:
    """Returns the user's note on an experiment, and then whatever else a reader needs to weigh its scores."""
    experiment = params.experiments[name]
    notes = [experiment.note]
    if experiment.sources:
        notes.append(_borrowing_note(params, name))
    for trained in params.trained_for(name):
        notes += _training_notes(params, trained)
    return " ".join(filter(None, dict.fromkeys(notes)))


def _borrowing_note(params: Params, name: str) -> str:
    """Returns a sentence that says whose models an experiment with `model_of` decodes, and how."""
    experiment = params.experiments[name]
    titles = join_with_and(params.experiments[source].title or source for source in experiment.sources)
    if experiment.pool_seeds:
        return f"One run, which pools the draws of every seed's model of {titles}."
    if len(experiment.sources) > 1:
        return f"It pools the draws of the models of {titles}."
    return f"The model of {titles}, decoded by {STRATEGY_TITLES[params.search_of(name).strategy]}."


def _training_notes(params: Params, name: str) -> list[str]:
    """Returns what a reader must know of how an experiment's model was trained. Some notes may be empty."""
    experiment, config = params.experiments[name], params.run_config(name)
    method = config.method_class
    notes = []
    if experiment.start:
        notes.append(_fine_tuning_note(params, name))
    notes.append(method.footnote(config.model, config.trunk, config.train.rewards))
    if config.train.extra_data and params.data.extra_data and params.data.split_file:
        notes.append(
            "It also learnt from the studies outside the split file, so it had more data than the rest."
        )
    if config.train.outside_data:
        notes.append("It also learnt from outside data: the labels of studies from another source.")
    notes.append(leakage_footnote(config.trunk.name, config.trunk.weights))
    if method.uses_labeller(config.model) and params.data.labeller == "none":
        notes.append(method.without_labeller)
        log.warning("%s: %s", name, method.without_labeller)
    context = source_columns(config.context)
    if context:
        notes.append("It reads context, so compare it with its own floors before any row that does not.")
    if "prior" in context:
        notes.append("If the prior report's copy is not among them, no study had a prior.")
    return notes


def _fine_tuning_note(params: Params, name: str) -> str:
    """Returns a sentence that names the model that an experiment starts from, and any rewards."""
    start = "a model from outside this data set's runs"
    if start_from := params.experiments[name].start_from:
        start = params.experiments[start_from].title or start_from
    train = params.run_config(name).train
    if train.rewards:
        titles = " and ".join(map(_reward_title, train.rewards))
        how = "self-critically" if train.group_size == 1 else "by GRPO"
        return f"Fine-tuned from {start}, {how}, rewarding {titles}."
    return f"Fine-tuned from {start}."


def _reward_title(name: str) -> str:
    return "clinical F1" if name == "clinical_f1" else get_metric(name).titles()[score_name(name)]


def _ablated_settings(params: Params, name: str) -> Values:
    """Returns the model settings in which an experiment differs from the one named after its method.

    If that one does not run, they are those that the experiment sets. A grid's point adds its values.
    """
    experiment = params.experiments[name]
    varied = experiment.varied if isinstance(experiment, GridPoint) else {}
    if experiment.method not in params.experiments:
        trained = params.experiments[params.trained_for(name)[0]]
        return (trained.model or {}) | varied
    settings = asdict(params.run_config(name).model)
    full_method = asdict(params.run_config(experiment.method).model)
    return {key: value for key, value in settings.items() if value != full_method.get(key)} | varied
