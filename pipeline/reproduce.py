"""Runs a record's settings from the raw data, and compares the scores with it or writes them there."""

import platform
import shutil
import sys
from collections.abc import Callable, Sequence
from contextlib import chdir
from pathlib import Path

import torch

from medreport.errors import MedreportError
from medreport.metrics.results import read_results
from medreport.project.layout import Layout
from medreport.project.record import CLAIMS, FILES, KEY, RESULTS, add, groups_of, headline
from medreport.project.reproduction import (
    compare,
    compare_claims,
    copy_files,
    make_project,
    settings_for,
    write_settings,
)
from pipeline.server import connected
from pipeline.state import alone, read_settings

MINE = Path("record")  # in the project: the record, with these runs in place of its own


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
    """Whether every score and claim that the record holds came out the same."""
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
    recorded = read_results(record / RESULTS) if (record / RESULTS).exists() else None
    held = set() if recorded is None else set(recorded["experiment"])
    if recorded is None and not write:
        print(f"Warning: {record} has no {RESULTS} to compare with.", file=sys.stderr)
    elif not write and (new := [n for group in groups.values() for n in group.experiments if n not in held]):
        print(f"Warning: the record has no scores of {', '.join(new)} to compare with.", file=sys.stderr)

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
        if recorded is None or not (names := [each for each in groups[name].experiments if each in held]):
            return True, "Nothing was compared: the record has none of these. --write adds them."
        results = headline(read_results(layout.results), values, names)
        equal, message = compare(recorded, results, partial=True)
        if not {*results["signature"]} <= {*recorded["signature"]} or not (record / CLAIMS).exists():
            return equal, message
        add(MINE, values, layout, names, _processor())
        alike, verdicts = compare_claims(record / CLAIMS, MINE / CLAIMS)
        return equal and alike, f"{message}\n{verdicts}"

    make_project(into)
    same = True
    with chdir(into), alone("reproduction"), connected(temporary=True):  # one server for all groups
        if groups and not write:
            copy_files(record, FILES, MINE)
        copy_files(record, (path.name for path in record.glob("*.py")), Path())  # its own methods and metrics
        for name in groups or [""]:
            equal, message = run_group(name) if name else run_whole()
            print(f"{name}: {message}" if name else message, flush=True)
            same &= equal
    return same


def _processor() -> str:
    named = hasattr(torch.cpu, "get_capabilities")  # older PyTorch has no names
    name = torch.cpu.get_capabilities().get("cpu_name") if named else None
    return f"{name or platform.machine()}, {torch.backends.cpu.get_cpu_capability()}"
