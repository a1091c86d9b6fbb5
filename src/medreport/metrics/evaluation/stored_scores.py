"""Keeps what scoring found for one run on one split, so that no later scoring has to repeat it.

The file is safetensors. It holds numbers and no report, and can be deleted at any time.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from medreport.files import atomic_write

Arrays = Mapping[tuple[Any, ...], np.ndarray]


class Summary(NamedTuple):
    """The facts about a run's stored scores that are not arrays."""

    inputs: str  # It is a digest of all that decided the scores.
    studies: str  # It is a digest of the ids and the references that the run covers.
    signatures: dict[str, str]  # Each protocol has one.
    patients: dict[str, int]  # Each subset has its `effective_patients`.


def store_scores(path: Path, summary: Summary, rows: list[Any], draws: Arrays, statistics: Arrays) -> None:
    """Writes a run's rows of results.csv, its resampled scores and, for a baseline, its statistics."""
    arrays = {
        json.dumps([kind, *key]): np.ascontiguousarray(array)
        for kind, group in (("draws", draws), ("statistics", statistics))
        for key, array in group.items()
    }
    with atomic_write(path) as scratch:
        scratch.write_bytes(save(arrays, {"summary": json.dumps(summary), "rows": json.dumps(rows)}))


def read_summary(path: Path) -> Summary | None:
    """Returns a file's summary, or None if the file is missing or damaged, and must be made again."""
    try:
        return Summary(*_read_metadata(path, "summary"))
    except (OSError, SafetensorError, TypeError):
        return None


def read_rows(path: Path) -> list[Any]:
    """Returns the stored rows of results.csv."""
    return _read_metadata(path, "rows")


def read_arrays(path: Path, kind: str) -> dict[tuple[Any, ...], np.ndarray]:
    """Returns the stored "draws" or "statistics", under the keys that they were given with."""
    with safe_open(path, "numpy") as file:
        keys = {name: json.loads(name) for name in file.keys()}  # noqa: SIM118 - it is no dictionary
        return {tuple(key[1:]): file.get_tensor(name) for name, key in keys.items() if key[0] == kind}


def _read_metadata(path: Path, name: str) -> Any:
    with safe_open(path, "numpy") as file:
        return json.loads(file.metadata()[name])
