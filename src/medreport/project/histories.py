"""Reads the runs' learning curves, from the `history.csv` that each run keeps."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import pandas as pd

from medreport.files import read_json
from medreport.metrics.registry import score_name
from medreport.project.layout import Layout

CURVES_FILE = "curves.csv"  # It lies beside results.csv, and has the main columns of `read_histories`.


def read_histories(layout: Layout, seeds: Mapping[str, Sequence[int]]) -> pd.DataFrame:
    """Returns a row for each epoch of each run. `seeds` lists the runs by experiment.

    The column `select` names the score that chose the checkpoint, `validation` is its value, and `kept`
    marks the epoch that was chosen.
    """
    return pd.concat([_read_history(layout, name, seed) for name in seeds for seed in seeds[name]])


def read_epochs(folder: Path) -> list[dict[str, float]]:
    """Returns one run's history as it was logged: each epoch has only the values that it measured."""
    return [row.dropna().to_dict() for _, row in pd.read_csv(folder / "history.csv").iterrows()]


def lowest_shares(histories: pd.DataFrame) -> pd.DataFrame | None:
    """Returns the smallest share of the studies that each task of a curriculum used, up to the kept epoch.

    JIMA logs that share as `task1_c` and so on. The result has the columns `experiment`, `seed`, `task` and
    `lowest_c`, or is None if no run had a curriculum.
    """
    tasks = {column: int(match[1]) for column in histories if (match := re.fullmatch(r"task(\d)_c", column))}
    if not tasks:
        return None
    run = ["experiment", "seed"]
    if "kept" in histories:
        epoch_if_kept = histories["epoch"].where(histories["kept"].astype(bool)).to_numpy()
        kept_epoch = histories.assign(last=epoch_if_kept).groupby(run)["last"].transform("max")
        histories = histories[histories["epoch"].to_numpy() <= kept_epoch.to_numpy()]
    lowest = histories.groupby(run)[list(tasks)].min().rename(columns=tasks).reset_index()
    return lowest.melt(run, var_name="task", value_name="lowest_c").dropna()


def _read_history(layout: Layout, experiment: str, seed: int) -> pd.DataFrame:
    folder = layout.run(experiment, seed)
    history = pd.read_csv(folder / "history.csv")
    record = read_json(folder / "run.json")
    select = record["recipe"]["train"]["select"]
    if select != "reward":
        select = score_name(select)
    return history.assign(
        experiment=experiment,
        seed=seed,
        run=f"{experiment}-{seed}",
        select=select,
        validation=history.get(f"val_{select}"),
        kept=history["epoch"] == record["best_epoch"],
    )
