"""Runs training stages side by side, each as a Prefect task that is tried again after a crash."""

import logging
from collections.abc import Callable, Sequence
from typing import Any

from prefect import task
from prefect.cache_policies import NO_CACHE
from prefect.futures import PrefectFuture
from prefect.task_runners import ThreadPoolTaskRunner

from medreport.errors import MedreportError
from pipeline.processes import CrashError, Processes
from pipeline.workspace import Stage

RETRIES = 2

log = logging.getLogger(__name__)


def parts(stages: Sequence[Stage]) -> tuple[list[Stage], list[Stage], list[Stage]]:
    """What comes before any training; the training stages, with any that lie between them; and the rest."""
    training = {stage.name for stage in stages if stage.experiment}
    needed = training.union(*(stage.after for stage in stages if stage.experiment))
    later = [stage for stage in stages if stage.experiment or stage.after & training]
    before = [stage for stage in stages if stage not in later]
    return before, [s for s in later if s.name in needed], [s for s in later if s.name not in needed]


def train_all(
    stages: Sequence[Stage], train: Callable[[Stage], None], slots: int, processes: Processes
) -> None:
    """Goes on past a failure, skipping only what starts from the failed run, and then names them all."""
    futures: dict[Stage, PrefectFuture[None]] = {}
    # A stage is submitted after those that it waits for, so waiting in a thread cannot block them.
    with ThreadPoolTaskRunner[Any](slots) as runner:
        try:
            for stage in stages:
                earlier = [future for other, future in futures.items() if other.name in stage.after]
                futures[stage] = runner.submit(_attempt, {"stage": stage, "train": train}, wait_for=earlier)
            for future in futures.values():
                future.wait()
        except BaseException:
            processes.stop()  # or the runner would wait for the training to end
            raise
    processes.pause(0)

    lines, errors = [], dict[Stage, object]()
    for stage, future in futures.items():
        if future.state.is_failed():
            errors[stage] = future.state.result(raise_on_failure=False)
            lines.append(f"  {stage} failed: {errors[stage]}")
        elif causes := ", ".join(str(other) for other in errors if other.name in stage.after):
            lines.append(f"  {stage} was skipped: it starts from {causes}.")
        elif not future.state.is_completed():
            lines.append(f"  {stage} crashed.")
    if lines:
        mistakes = errors and all(type(error) is MedreportError for error in errors.values())
        kind = MedreportError if mistakes else CrashError
        raise kind("\n".join([f"{len(lines)} of {len(stages)} runs did not finish.", *lines]))


@task(
    name="train",
    task_run_name="{stage}",
    cache_policy=NO_CACHE,
    retries=RETRIES,
    retry_delay_seconds=[1, 10],
    retry_condition_fn=lambda task, run, state: isinstance(state.data, CrashError),
)
def _attempt(stage: Stage, train: Callable[[Stage], None]) -> None:
    log.info("%s starts.", stage)
    try:
        train(stage)
    except CrashError as error:
        log.warning("%s", error)
        raise
    log.info("%s is done.", stage)
