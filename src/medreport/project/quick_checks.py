"""The checks of `params.yaml` that need no model. They come first, since PyTorch takes seconds to import."""

import re

from medreport.decoding.config import Search
from medreport.errors import MedreportError
from medreport.metrics.evaluation.config import ScoringConfig
from medreport.project.config import Params
from medreport.reporting.table import Tables
from medreport.settings import build, unknown
from medreport.training.config import TrainingConfig

RESERVED_NAMES = ("cache", "joined")  # These folders lie beside the data sets' under data/ and reports/.


def check_without_models(params: Params) -> None:
    """Checks names, seeds, and the `train` and `decode` sections. Grids must not have been expanded yet."""
    _check_names(params)
    _check_display_settings(params)
    _check_seeds(params)
    for section, kind in (("train", TrainingConfig), ("decode", Search)):
        check_top_level(params, section, kind)
        for name, experiment in params.experiments.items():
            if not _has_list(values := getattr(experiment, section)):  # A grid is checked point by point.
                build(kind, values, f"experiments.{name}.{section}")


def check_top_level(params: Params, section: str, kind: type) -> None:
    """Checks a section that applies to every experiment, against the class of its settings."""
    values = getattr(params, section)
    try:
        build(kind, values, section)
    except MedreportError as error:
        hint = " A grid goes in one experiment." if _has_list(values) else ""
        raise MedreportError(f"{error}{hint}") from None


def _has_list(value: object) -> bool:
    """Returns whether there is a list at any depth of some settings."""
    return any(map(_has_list, value.values())) if isinstance(value, dict) else isinstance(value, list)


def _check_names(params: Params) -> None:
    """Checks that the chosen data set and size exist, and that names can be those of folders."""
    if params.dataset not in params.datasets:
        raise unknown("dataset", params.dataset, params.datasets)
    if params.size not in params.sizes:
        raise unknown("size", params.size, params.sizes)
    if not params.experiments:
        raise MedreportError("experiments is empty. Name at least one.")
    for name in (params.dataset, *params.experiments):
        if not re.fullmatch(r"[A-Za-z0-9_][A-Za-z0-9_.-]*", name):
            raise MedreportError(f"{name!r} names a folder, so use only a-z, A-Z, digits, _, . and -.")
    if params.dataset in RESERVED_NAMES:
        raise MedreportError(f"A data set cannot be called {' or '.join(RESERVED_NAMES)}.")


def _check_display_settings(params: Params) -> None:
    """Checks the experiments, the split and the protocol that `scoring`, `tables` and `page` name."""
    scoring, tables = params.scoring, params.tables
    if scoring.baseline not in (None, ScoringConfig().baseline, *params.known_names):
        raise unknown("scoring.baseline", scoring.baseline, params.experiments)
    if tables.follow not in (None, Tables().follow, *params.known_names):
        raise unknown("tables.follow", tables.follow, params.experiments)
    for name in params.page.featured or ():
        if name not in params.experiments:
            raise unknown("experiment in page.featured:", name, params.experiments)
    if tables.split not in (None, *scoring.splits):
        raise unknown("tables.split (it must be scored):", tables.split, scoring.splits)
    if tables.protocol not in (None, *scoring.protocols):
        raise unknown("tables.protocol (it must be scored):", tables.protocol, scoring.protocols)


def _check_seeds(params: Params) -> None:
    """Checks `seeds` and `repeat`."""
    repeat = params.repeat
    seeds = [*params.seeds, *repeat.seeds]
    if not params.seeds or len(set(seeds)) < len(seeds) or max(seeds) >= 2**32:
        where = "seeds and repeat.seeds" if repeat.seeds else "seeds"
        raise MedreportError(f"{where} must list different numbers below 2³², not {seeds}.")
    has_duplicates = len(set(repeat.experiments)) < len(repeat.experiments)
    if has_duplicates or bool(repeat.experiments) != bool(repeat.seeds):
        raise MedreportError("repeat takes both experiments and seeds, each named once, or neither.")
    repeatable = [name for name, experiment in params.experiments.items() if not experiment.start_from]
    for name in repeat.experiments:
        if name not in repeatable:
            raise unknown("entry of `experiments` in repeat.experiments:", name, repeatable)
