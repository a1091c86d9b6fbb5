"""Runs a record's settings from the raw data, and compares the scores with it or writes them there."""

import shutil
import sys
from collections.abc import Callable, Sequence
from contextlib import chdir
from pathlib import Path

import torch

from medreport.errors import MedreportError
from medreport.metrics.results import read_results
from medreport.project.layout import Layout
from medreport.project.record import KEY, add, groups_of, headline
from medreport.project.reproduction import compare, make_project, settings_for, write_settings
from medreport.settings import Values
from pipeline.server import connected
from pipeline.state import alone, read_settings


def reproduce(
    record: Path,
    raw: Path,
    split_file: Path | None,
    into: Path,
    only: Sequence[str],
    sweep: Callable[[], None],
    *,
    write: bool,
) -> bool:
    """Whether every score that the record holds came out the same."""
    values, record, into = read_settings(record), record.resolve(), into.resolve()
    groups = groups_of(values, only) if KEY in values else {}
    if write and not groups:
        raise MedreportError(f"--write needs a `{KEY}` of groups in {record / 'params.yaml'}.")
    settings: dict[str, Values] = {
        name: settings_for(values | {"seeds": list(range(group.seeds))}, raw, split_file, group.experiments)
        for name, group in groups.items()
    } or {"": settings_for(values, raw, split_file, only)}
    layout, same = Layout(values["dataset"]), True
    path = record / layout.results.name
    recorded = read_results(path) if path.exists() else None
    if recorded is None and not write:
        print(f"Warning: {record} has no {path.name} to compare with.", file=sys.stderr)

    make_project(into)
    with chdir(into), alone("reproduction"), connected(temporary=True):  # one server for all groups
        for name, each in settings.items():
            write_settings(each, Path("params.yaml"))
            sweep()
            results = read_results(layout.results)
            if groups:  # the next group's tables take the place of these
                shutil.copytree(layout.reports, Path("groups", name), dirs_exist_ok=True)
                results = headline(results, values, groups[name].experiments)
            if write:
                add(record, values, layout, groups[name].experiments, _processor())
                message = "Recorded."
            elif recorded is None:
                message = (
                    "--write records these."
                    if groups
                    else f"To record these scores, copy {into / layout.results} to {record}."
                )
            elif groups and not (held := results["experiment"].isin(recorded["experiment"])).any():
                message = "The record has none of these yet. --write adds them."
            else:
                equal, message = compare(
                    recorded, results[held] if groups else results, partial=bool(only or groups)
                )
                same &= equal
            print(f"{name}: {message}" if name else message, flush=True)
    return same


def _processor() -> str:
    found = torch.cpu.get_capabilities()
    return f"{found.get('cpu_name') or found['architecture']}, {torch.backends.cpu.get_cpu_capability()}"
