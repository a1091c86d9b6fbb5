"""Checks `params.yaml`, and writes the plans and the links that the later stages depend on."""

import logging
from pathlib import Path

import numpy as np

from medreport.errors import MedreportError
from medreport.files import DECODE, write_text
from medreport.metrics.base import References
from medreport.metrics.labellers import check_labeller_name
from medreport.metrics.registry import get_metric
from medreport.project.config import Params
from medreport.project.layout import Layout, in_temporary_copy
from medreport.project.params import read_params
from medreport.project.version import mark_plans

log = logging.getLogger(__name__)


def run() -> None:
    """Plans the project in the working folder. Whatever can be refused without the data is refused here."""
    params = read_params(Path("params.yaml"))
    # A mistake in the settings is reported before these are imported.
    from medreport.project.dependencies import link_plan_inputs, link_stage_inputs
    from medreport.project.plans import write_plans
    from medreport.training.hardware import compute_dtype, select_device

    layout = Layout(params.dataset)
    _refuse_overwriting_record(layout.reports)
    check_labeller_name(params.data.labeller)
    device = select_device(params.hardware)
    for name in params.experiments:  # A precision that the device lacks is refused.
        compute_dtype(params.run_config(name).train.precision, device)
    _try_metrics(params)

    write_plans(params, layout)
    mark_plans(layout.plans)
    # The predict stage writes this file into each model's folder, which must not make the run stale.
    write_text(layout.data / ".dvcignore", f"/runs/**/{DECODE}\n")
    link_stage_inputs(params, layout)
    link_plan_inputs(params, layout)

    _suggest_continued_runs(params)
    runs = sum(len(params.seeds_of(name)) for name in params.experiments)
    log.info(
        "params.yaml is valid: %s on %s at size %s, on %s.",
        "1 run" if runs == 1 else f"{runs} runs",
        params.dataset,
        params.size,
        device,
    )


def _refuse_overwriting_record(reports: Path) -> None:
    """Refuses to run where the reports' folder holds a published record, unless the project is a copy."""
    if (reports / "params.yaml").exists() and not in_temporary_copy():
        raise MedreportError(
            f"{reports} holds a published record, which this run would write over. Move it away first, with "
            f"`mv {reports} record`, or work in a folder that `medreport init DIR` makes."
        )


def _try_metrics(params: Params) -> None:
    """Scores two sentences with each plain text metric, so that a broken one fails before any training."""
    names = [score for name in params.experiments for score in params.run_config(name).train.metric_names]
    texts = ["no effusion", "a small effusion"]
    for metric in dict.fromkeys(map(get_metric, [*names, *params.scoring.metrics])):
        if not (metric.needs_labeller or metric.columns or metric.prefetches):
            measure = metric().measure(References([[text] for text in texts], texts))
            measure.formula(measure.statistics(texts), np.ones((1, len(texts))))


def _suggest_continued_runs(params: Params) -> None:
    """Logs each group of `continued_groups` that does not run, although its starting experiments do."""
    for group in params.continued_groups:
        if all(run.start_from in params.experiments and run.name not in params.experiments for run in group):
            entries = ", ".join(f"{{name: {run.name}, start_from: {run.start_from}}}" for run in group)
            log.info("Optional: to train further, add to `continued` in params.yaml: [%s].", entries)
