"""Turns a project's settings into one plan for each stage: its settings, and a fingerprint of its code.

A plan changes only when something that its stage uses does, so DVC reruns just the stages that need it.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict
from typing import TYPE_CHECKING

from medreport.data.words import get_splitter
from medreport.files import atomic_write, digest, write_json
from medreport.fingerprint import code_digest, module_file
from medreport.methods.registry import get_method
from medreport.metrics.registry import get_metric
from medreport.plugins import user_source
from medreport.project.comparisons import claims_of, rank_by
from medreport.project.config import Params
from medreport.project.dependencies import images_among_outputs, raw_paths, training_files
from medreport.project.experiment_rows import experiment_row, flat_settings, mlflow_tags
from medreport.project.layout import Layout, entry_name
from medreport.training.loaders import uses_cache

if TYPE_CHECKING:  # Importing every stage would make planning slow.
    from medreport.project.borrowing import BorrowPlan
    from medreport.project.dataset_plan import DatasetPlan
    from medreport.project.results import ExperimentRow, TablesPlan
    from medreport.project.run_logging import RunsPlan
    from medreport.project.stages.check import CheckPlan
    from medreport.project.stages.features import FeaturesPlan
    from medreport.project.stages.fetch import FetchPlan
    from medreport.project.stages.ingest import IngestPlan
    from medreport.project.stages.page import PagePlan
    from medreport.project.stages.predict import PredictPlan
    from medreport.project.stages.score import ScorePlan
    from medreport.project.stages.track import TrackPlan
    from medreport.project.stages.train import GridPlan
    from medreport.project.stages.vocab import VocabPlan
    from medreport.project.train_run import TrainPlan
    from medreport.settings import Values

# A fingerprint follows a stage's imports to any depth, except into these modules.
# A model depends on the metrics that it is trained by, and not on which others there are.
_METRIC_REGISTRY = "medreport.metrics.registry"
_LABELLERS = "medreport.metrics.labels"  # They count only for a run that needs labels.
_RUN_LOGGING = ("medreport.project.run_logging", "medreport.project.progress")  # They only report on a run.
# Training decodes by beam search alone, and an experiment with `model_of` trains nothing.
_AFTER_TRAINING = (
    "medreport.decoding.calibration",
    "medreport.decoding.consensus",
    "medreport.decoding.draws",
    "medreport.project.borrowing",
)


def write_plans(params: Params, layout: Layout) -> None:
    """Replaces the folder of plans."""
    rows = _rows(params)
    runs = _runs_plan(params, rows)
    tables: TablesPlan = {
        "rows": rows,
        "seeds": _seeds(params),
        "metrics": list(params.scoring.metrics),
        "tables": asdict(params.tables),
        "claims": _claims(params),
        "settings": {row["name"]: flat_settings(params, row["name"]) for row in rows},
    }
    stages: dict[str, Mapping[str, object]] = {
        "fetch": _fetch_plan(params),
        "ingest": _ingest_plan(params, layout),
        "check": _check_plan(params),
        "vocab": _vocab_plan(params),
        "features": _features_plan(params),
        "predict": _predict_plan(params),
        "score": _score_plan(params),
        "track": _track_plan(params, runs),
        "tables": tables,
        "page": _page_plan(params, tables),
    }
    plans: dict[str, Mapping[str, object]] = {
        "dataset": _dataset_plan(params),
        "runs": runs,
        "hardware": asdict(params.hardware),
        **{stage: {**plan, "code": _stage_code(stage)} for stage, plan in stages.items()},
        **{f"train/{name}": plan for name, plan in _train_plans(params).items()},
    }
    with atomic_write(layout.plans) as folder:
        for name, plan in plans.items():
            write_json(folder / f"{name}.json", plan)


def write_track_plans(params: Params, layout: Layout) -> None:
    """Writes only the plans that the track stage reads. Unlike the others, they need no raw data."""
    write_json(layout.plan_file("track"), _track_plan(params, _runs_plan(params, _rows(params))))
    write_json(layout.plan_file("dataset"), _dataset_plan(params))


def train_plan(params: Params, name: str) -> TrainPlan:
    """Returns an experiment's plan. Its fingerprint covers its own method and metrics, and no others."""
    experiment, config = params.experiments[name], params.run_config(name)
    classes = [get_method(config.method), *map(get_metric, config.train.metric_names)]
    built_in = [cls.__module__ for cls in classes if user_source(cls) is None]
    modules = filter(None, map(module_file, ["medreport.project.stages.train", *built_in]))
    # The user's files are watched through links. They count here for the medreport code that they import.
    user_files = [file for file in training_files(params, name).values() if file and file.suffix == ".py"]
    skip = [_METRIC_REGISTRY, *_RUN_LOGGING, *_AFTER_TRAINING]
    if not config.needs_labeller:
        skip.append(_LABELLERS)
    return {
        "recipe": config.to_dict(),
        "labeller": params.data.labeller if config.needs_labeller else "none",
        "start_from": experiment.start_from,
        "init_from": experiment.init_from or None,
        "trust_remote_code": experiment.trust_remote_code,
        "folds": params.folds_of(name),
        "code": code_digest(*modules, *user_files, skip=skip),
    }


def _borrow_plan(params: Params, name: str) -> BorrowPlan:
    """Returns the plan of an experiment that has `model_of`."""
    experiment = params.experiments[name]
    plans = [train_plan(params, source) for source in experiment.sources]
    return {
        "model_of": {
            source: params.seeds_of(source) if experiment.pool_seeds else None
            for source in experiment.sources
        },
        "only_seed": params.seeds_of(name)[0] if experiment.pool_seeds else None,
        "source_plans": digest(plans),
        "recipe": plans[0]["recipe"],
        "folds": params.folds_of(name),
        "code": plans[0]["code"],
    }


def _train_plans(params: Params) -> dict[str, TrainPlan | BorrowPlan | GridPlan]:
    """Returns the plan of each experiment, and that of each grid, which DVC knows as one stage."""
    experiments = {
        name: _borrow_plan(params, name) if experiment.sources else train_plan(params, name)
        for name, experiment in params.experiments.items()
    }
    grids: dict[str, GridPlan] = {
        grid: {"points": {name: experiments[name] for name in points}}
        for grid, points in params.grids.items()
    }
    return {**experiments, **grids}


def _stage_code(stage: str) -> str:
    """Returns the fingerprint of the code that a stage other than `train` uses."""
    skip = {"features": [_METRIC_REGISTRY, *_AFTER_TRAINING], "predict": [_METRIC_REGISTRY]}.get(stage, [])
    module = module_file(f"medreport.project.stages.{stage}")
    assert module is not None
    return code_digest(module, skip=skip)


def _dataset_plan(params: Params) -> DatasetPlan:
    return {
        "labeller": params.data.labeller,
        "marked_restricted": params.data.restricted,
        "min_count": params.data.min_count,
        "size": params.size,
        "synthetic": params.is_synthetic,
    }


def _runs_plan(params: Params, rows: list[ExperimentRow]) -> RunsPlan:
    return {
        "seeds": {
            name: seeds for name, seeds in _seeds(params).items() if not params.experiments[name].sources
        },
        "tags": {row["name"]: mlflow_tags(params, row) for row in rows},
    }


def _fetch_plan(params: Params) -> FetchPlan:
    fetch = None if params.data.path else params.dataset
    return {"fetch": fetch, "studies": params.data.studies if params.is_synthetic else None}


def _ingest_plan(params: Params, layout: Layout) -> IngestPlan:
    paths = raw_paths(params)
    paths["path"] = paths["path"] or layout.fetched
    return {
        "source": params.data.source | {key: path and path.as_posix() for key, path in paths.items()},
        "marked_restricted": params.data.restricted,
        "whole_path_ids": params.data.whole_path_ids,
        "link_images": images_among_outputs(params, layout),
    }


def _check_plan(params: Params) -> CheckPlan:
    configs = {name: params.run_config(name) for name in sorted(params.experiments)}
    return {
        "splits": list(params.scoring.splits),
        "protocols": list(params.scoring.protocols),
        "words": _words(params),
        "by": list(params.scoring.by),
        "context": sorted({column for config in configs.values() for column in config.context}),
        "extra_data": [name for name, config in configs.items() if config.train.extra_data is True],
        "folds": max(params.folds_of(name) for name in configs),
    }


def _vocab_plan(params: Params) -> VocabPlan:
    splitter = get_splitter(params.data.located_words)  # This also refuses one that cannot be loaded.
    return {
        "min_count": params.data.min_count,
        "max_length": params.data.max_length,
        "words": _words(params),
        "splitter": splitter.signature if splitter else "",
    }


def _features_plan(params: Params) -> FeaturesPlan:
    plan: FeaturesPlan = {"trunks": {}}
    for name in sorted(params.experiments):
        config = params.run_config(name)
        experiment = params.experiments[name]
        has_own_trunk = config.method_class.uses_trunk and not (experiment.start or experiment.sources)
        cached = has_own_trunk and uses_cache(config.method_class, config.model, config.trunk)
        plan["trunks"][name] = (asdict(config.trunk) if cached else None, config.train.views)
    return plan


def _predict_plan(params: Params) -> PredictPlan:
    return {
        "seeds": _seeds(params),
        "splits_of": _splits(params),
        "decodes": _decodes(params),
        "likelihood": params.scoring.needs_likelihoods,
        "labeller": params.data.labeller,
        "code": _stage_code("predict"),
    }


def _score_plan(params: Params) -> ScorePlan:
    return {
        "seeds": _seeds(params),
        "splits_of": _splits(params),
        "max_length": params.data.max_length,
        "words": _words(params),
        "scoring": asdict(params.scoring),
        "claims": _claims(params),
        "grids": [(rank_by(params, points[0]), points) for points in params.grids.values()],
    }


def _track_plan(params: Params, runs: RunsPlan) -> TrackPlan:
    return {
        "seeds": _seeds(params),
        "splits_of": _splits(params),
        "tags": runs["tags"],
        "decodes": _decodes(params),
        "decode": params.decode,
        "metrics": list(params.scoring.metrics),
        "evaluation": digest([params.decode, asdict(params.scoring), params.data.labeller]),
    }


def _page_plan(params: Params, tables: TablesPlan) -> PagePlan:
    return {
        **tables,
        "page": asdict(params.page),
        "uncertain": params.scoring.uncertain,
        "shown_seed": min(params.seeds),
    }


def _words(params: Params) -> str:
    """Returns the setting `words` with any dictionary's terms in it, so that no stage needs that file."""
    splitter = get_splitter(params.data.located_words)
    return splitter.setting if splitter else params.data.words


def _rows(params: Params) -> list[ExperimentRow]:
    return [experiment_row(params, name) for name in _in_table_order(params)]


def _in_table_order(params: Params) -> list[str]:
    """Returns the experiments in the order of the groups, which YAML's merge loses, and then the others."""
    order = [name for group in params.groups for name in group] + list(map(entry_name, params.experiments))
    return sorted(params.experiments, key=lambda name: order.index(entry_name(name)))


# These three are sorted by name, so that reordering the experiments reruns no prediction or scoring.


def _seeds(params: Params) -> dict[str, list[int]]:
    return {name: params.seeds_of(name) for name in sorted(params.experiments)}


def _splits(params: Params) -> dict[str, list[str]]:
    return {name: params.splits_of(name) for name in sorted(params.experiments)}


def _decodes(params: Params) -> dict[str, Values]:
    return {name: params.decode_of(name) for name in sorted(params.experiments)}


def _claims(params: Params) -> list[Values]:
    return [asdict(claim) for claim in claims_of(params)]
