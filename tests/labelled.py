"""Synthetic phantoms as another hospital would share them: labels and boxes, with no reports."""

import numpy as np
import pandas as pd

from medreport.data.demo import write_demo
from medreport.metrics.labels import get_labels

NIH_NAMES = {"Cardiomegaly": "Cardiomegaly", "Pleural Effusion": "Effusion", "Pneumothorax": "Pneumothorax"}


def write_labelled(folder, studies=120, skip=60):
    """Writes `studies.csv` in NIH's manner, and returns it with the truth under CheXpert's names.

    The first `skip` phantoms are left out, since the `phantoms` fixture has them.
    """
    write_demo(folder, skip + studies)
    source = pd.read_csv(folder / "reports.csv").drop_duplicates("id").iloc[skip:].reset_index(drop=True)
    (folder / "reports.csv").unlink()
    rules = get_labels("rules")
    truth = pd.DataFrame(rules.hedged(list(source["report"])), columns=rules.classes)[list(NIH_NAMES)]
    table = pd.DataFrame(
        {
            "id": [f"film{number}" for number in range(studies)],
            "patient": [f"person{number // 2}" for number in range(studies)],
            "image": source["image"],
            "labels": [
                "|".join(np.compress(row, list(NIH_NAMES.values()))) or "No Finding" for row in truth.values
            ],
            "view": np.where(np.arange(studies) % 3, "PA", "AP"),
        }
    )
    table.to_csv(folder / "studies.csv", index=False)
    return table, truth.assign(**{"No Finding": ~truth.any(axis=1)})
