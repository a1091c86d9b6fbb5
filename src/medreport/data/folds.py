"""Cross-validation by patient, outside the test split."""

import pandas as pd

from medreport.errors import MedreportError
from medreport.files import digest


def folds_of(studies: pd.DataFrame, count: int) -> pd.Series:
    """Each study's fold, or -1. A fold holds its share of the training and of the validation patients.

    So what is left keeps validation studies to choose a checkpoint on, and the fold itself chooses nothing.
    """
    pool = studies[studies["split"].isin(["train", "val"])]
    split = pool.groupby("patient")["split"].max()
    if (fewest := min((split == name).sum() for name in ("train", "val"))) < 2 or len(split) < count:
        raise MedreportError(
            f"{count} folds need {count} patients outside the test split, and two in each of train and val. "
            f"There are {len(split)}, and {fewest} in the smaller of the two."
        )
    order = sorted(split.index, key=lambda patient: (split[patient], digest(patient)))
    fold = {patient: place % count for place, patient in enumerate(order)}
    return pool["patient"].map(fold).reindex(studies.index, fill_value=-1)
