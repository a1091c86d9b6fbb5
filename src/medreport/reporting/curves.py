"""What the report page and `medreport figure` both need to know of the runs' learning curves."""

import pandas as pd

LOSS_PREFIX = "loss_"
# An axis leaves out this share of a run's epochs. The first values would flatten all the rest.
_EARLY_SHARE = 1 / 3


def loss_parts(history: pd.DataFrame) -> dict[str, str]:
    """Returns the column of each named part of the loss that these runs have, by the part's name."""
    columns = [name for name in history.dropna(axis=1, how="all") if name.startswith(LOSS_PREFIX)]
    return {name.removeprefix(LOSS_PREFIX): name for name in columns}


def settled_values(history: pd.DataFrame, column: str) -> list[float]:
    """Returns the values that a column's axis must span: each run's later ones, and its kept epoch's."""
    values = []
    for _, run in history.dropna(subset=column).groupby(["experiment", "seed"]):
        early = int(_EARLY_SHARE * len(run))
        values += [*run[column].iloc[early:], *run.loc[run["kept"].astype(bool), column]]
    return values
