"""`medreport bench`."""

import json
import time
from dataclasses import replace
from typing import Annotated

import typer

app = typer.Typer()


@app.command()
def bench(
    as_json: Annotated[
        bool, typer.Option("--json", help="Print the six ratios as one object. The table goes to stderr.")
    ] = False,
    only: Annotated[
        str, typer.Option(help="Which parts to run, with commas between.")
    ] = "decode,train,score",
    size: Annotated[str, typer.Option(help="paper, or tiny to check that it runs.")] = "paper",
    device: Annotated[str, typer.Option(help="auto, cpu, cuda, cuda:1 or mps.")] = "auto",
    threads: Annotated[int | None, typer.Option(min=1, help="By default, PyTorch's choice.")] = None,
    batch: Annotated[
        int | None,
        typer.Option(min=1, help="Samples in a training step, and half the studies decoded together."),
    ] = None,
    compiled: Annotated[
        bool,
        typer.Option("--compile", help="Also time torch.compile, which needs a C++ compiler and minutes."),
    ] = False,
    cpu_time: Annotated[
        bool, typer.Option("--cpu-time", help="On a busy machine: use one thread and count its CPU time.")
    ] = False,
) -> None:
    """Measure decoding, training and scoring against plain baselines. Needs no data and no download."""
    from medreport.bench.run import PARTS, ratios, run, table
    from medreport.bench.timing import Stopwatch
    from medreport.bench.workload import SIZES
    from medreport.errors import MedreportError
    from medreport.settings import unknown
    from medreport.training.hardware import claim
    from medreport.training.settings import Hardware

    parts = [part.strip() for part in only.split(",")]
    for part in parts:
        if part not in PARTS:
            raise unknown("part", part, PARTS)
    if size not in SIZES:
        raise unknown("size", size, list(SIZES))
    if cpu_time and (device not in ("auto", "cpu") or threads not in (None, 1)):
        raise MedreportError("--cpu-time measures one thread of the CPU. Leave out --device and --threads.")
    claimed = claim(
        Hardware(device="cpu", threads=1) if cpu_time else Hardware(device=device, threads=threads)
    )
    load = SIZES[size]
    if batch:
        load = replace(load, batch=batch, decoded=2 * batch, decoded_plainly=max(1, batch // 4))

    rows = run(
        load,
        Stopwatch(claimed, time.process_time if cpu_time else time.perf_counter),
        parts,
        compiled=compiled,
    )
    typer.echo(table(rows, claimed), err=as_json)
    if as_json:
        typer.echo(json.dumps(ratios(rows)))
