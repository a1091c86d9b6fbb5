"""Runs a record's settings from the raw data, and compares the scores with it or writes them there."""

import platform
import shutil
import sys
from collections.abc import Callable, Sequence
from contextlib import chdir
from pathlib import Path

import pandas as pd
import torch

from medreport.errors import MedreportError
from medreport.metrics.results import read_results
from medreport.project.layout import Layout
from medreport.project.record import KEY, add, groups_of, headline
from medreport.project.reproduction import compare, make_project, settings_for, write_settings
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
    if write and KEY not in values:
        raise MedreportError(f"--write needs a `{KEY}` of groups in {record / 'params.yaml'}.")
    groups = groups_of(values, only) if KEY in values else {}
    whole = settings_for(values, raw, split_file, () if groups else only)
    parts = {
        name: settings_for(values | {"seeds": list(range(group.seeds))}, raw, split_file, group.experiments)
        for name, group in groups.items()
    }
    layout = Layout(values["dataset"])
    path = record / layout.results.name
    recorded = read_results(path) if path.exists() else None
    if recorded is None and not write:
        print(f"Warning: {record} has no {path.name} to compare with.", file=sys.stderr)

    def run_whole() -> tuple[bool, str]:
        write_settings(whole, Path("params.yaml"))
        sweep()
        if recorded is None:
            return True, f"To record these scores, copy {into / layout.results} to {record}."
        return compare(recorded, read_results(layout.results), partial=bool(only))

    def run_group(name: str) -> tuple[bool, str]:
        write_settings(parts[name], Path("params.yaml"))
        sweep()
        shutil.copytree(layout.reports, Path("groups", name), dirs_exist_ok=True)  # the next one's go there
        if write:
            add(record, values, layout, groups[name].experiments, _processor())
            return True, "Recorded."
        return _compare_held(
            recorded, headline(read_results(layout.results), values, groups[name].experiments)
        )

    make_project(into)
    same = True
    with chdir(into), alone("reproduction"), connected(temporary=True):  # one server for all groups
        for name in groups or [""]:
            equal, message = run_group(name) if name else run_whole()
            print(f"{name}: {message}" if name else message, flush=True)
            same &= equal
    return same


def _compare_held(recorded: pd.DataFrame | None, results: pd.DataFrame) -> tuple[bool, str]:
    if recorded is None or not (held := results["experiment"].isin(recorded["experiment"])).any():
        return True, "The record has none of these yet. --write adds them."
    return compare(recorded, results[held], partial=True)


def _processor() -> str:
    name = getattr(torch.cpu, "get_capabilities", dict)().get("cpu_name")  # older PyTorch has no names
    return f"{name or platform.machine()}, {torch.backends.cpu.get_cpu_capability()}"
