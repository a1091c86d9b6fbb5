"""Runs the benchmark's parts, and lays out their speed ratios. Both sides of a ratio are timed in one run."""

import platform
from collections.abc import Collection, Sequence

import torch

from medreport.bench import decoding, images, scoring, training
from medreport.bench.timing import Stopwatch, Timing
from medreport.bench.workload import Workload

# These rows come first in the table, and are the keys of `--json`.
MAIN_ROWS = (
    "decode_vs_plain",
    "decode_vs_transformers",
    "decode_share_of_peak",
    "train_cached_vs_plain",
    "train_end_to_end_vs_plain",
    "score_vs_pycocoevalcap",
    "trunk_vs_transformers",
    "loader_vs_plain",
    "decode_quick_vs_float32",
)
PARTS = ("decode", "train", "score", "trunk", "loader")


def run(
    workload: Workload, stopwatch: Stopwatch, parts: Collection[str] = PARTS, *, compiled: bool = False
) -> list[Timing]:
    """Measures the chosen parts, and returns their rows. The main ones come first."""
    rows = []
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):  # so that float32 means float32
        if "decode" in parts:
            rows += decoding.measure(workload, stopwatch)
        if "train" in parts:
            rows += training.measure(workload, stopwatch, compiled=compiled)
        if "trunk" in parts:
            rows += images.measure_trunk(workload, stopwatch)
    if "loader" in parts:
        rows += images.measure_loader(workload, stopwatch)
    if "score" in parts:
        rows += scoring.measure(workload, stopwatch)
    return sorted(rows, key=lambda row: row.name not in MAIN_ROWS)


def ratios(rows: Sequence[Timing]) -> dict[str, float | None]:
    """Returns the ratio of each main row, or None where it was not measured."""
    measured = {row.name: round(row.ratio, 3) for row in rows if row.ratio}
    return {name: measured.get(name) for name in MAIN_ROWS}


def table(rows: Sequence[Timing]) -> str:
    """Returns the rows as a Markdown table."""
    cells = [["Row", "Ratio", "Baseline, s", "Ours, s", "Per", "Note"]]
    for row in rows:
        figures = (row.ratio, row.baseline, row.ours)
        cells.append([row.name, *("" if x is None else f"{x:.3g}" for x in figures), row.unit, row.note])
    return markdown(cells)


def markdown(cells: list[list[str]]) -> str:
    """Returns a header and rows as a Markdown table. A bare GPU image has no `tabulate`."""
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells = [cells[0], ["-" * width for width in widths], *cells[1:]]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in cells)


def machine(device: torch.device) -> str:
    """Returns a sentence that names the device, the number of threads and PyTorch's version."""
    name = (
        torch.cuda.get_device_name(device)
        if device.type == "cuda"
        else f"{device.type}, {platform.machine()}"
    )
    return f"Device: {name}. Threads: {torch.get_num_threads()}. PyTorch {torch.__version__}."
