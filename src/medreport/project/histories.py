"""The runs' learning curves, and what the tables read from them."""

import re
from pathlib import Path
from typing import Any

import pandas as pd

from medreport.files import read_json
from medreport.metrics.registry import score_name
from medreport.project.layout import Layout


def read_histories(layout: Layout, plan: dict[str, Any]) -> pd.DataFrame:
    """A row per run and epoch. `validation` is the score named by `select`, which chose the epoch `kept`."""
    names = [row["name"] for row in plan["rows"]]
    return pd.concat([_history(layout, name, seed) for name in names for seed in plan["seeds"][name]])


def read_epochs(folder: Path) -> list[dict[str, float]]:
    """One run's history as it was logged: each epoch has only the values that it measured."""
    return [row.dropna().to_dict() for _, row in pd.read_csv(folder / "history.csv").iterrows()]


def lowest_shares(histories: pd.DataFrame) -> pd.DataFrame | None:
    """The least share of the studies that each of JIMA's tasks kept, up to the epoch that was kept."""
    tasks = {name: int(found[1]) for name in histories if (found := re.fullmatch(r"task(\d)_c", name))}
    if not tasks:
        return None
    if "kept" in histories:
        kept = histories["epoch"].where(histories["kept"].astype(bool)).to_numpy()
        last = histories.assign(last=kept).groupby(["experiment", "seed"])["last"].transform("max")
        histories = histories[histories["epoch"].to_numpy() <= last.to_numpy()]
    lowest = histories.groupby(["experiment", "seed"])[list(tasks)].min().rename(columns=tasks).reset_index()
    return lowest.melt(["experiment", "seed"], var_name="task", value_name="lowest_c").dropna()


def _history(layout: Layout, experiment: str, seed: int) -> pd.DataFrame:
    folder = layout.run(experiment, seed)
    history, record = pd.read_csv(folder / "history.csv"), read_json(folder / "run.json")
    select = record["recipe"]["train"]["select"]
    select = select if select == "reward" else score_name(select)
    return history.assign(
        experiment=experiment,
        seed=seed,
        run=f"{experiment}-{seed}",
        select=select,
        validation=history.get(f"val_{select}"),
        kept=history["epoch"] == record["best_epoch"],
    )
