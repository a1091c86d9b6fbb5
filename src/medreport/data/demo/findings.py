"""The truth about one phantom."""

from typing import NamedTuple

import numpy as np

NORMAL_SHARE = 1 / 3
FREQUENCIES = {
    "cardiomegaly": 0.22,
    "effusion": 0.22,
    "consolidation": 0.15,
    "nodule": 0.11,
    "pneumothorax": 0.10,
    "atelectasis": 0.10,
    "pacemaker": 0.10,
}


class Finding(NamedTuple):
    kind: str
    side: str  # the patient's; "" for the heart
    size: str  # small or large

    def __str__(self) -> str:
        return " ".join(word for word in (self.size, self.side, self.kind) if word)


def draw_findings(rng: np.random.Generator) -> list[Finding]:
    count = 0 if rng.random() < NORMAL_SHARE else rng.choice([1, 2, 3], p=[0.6, 0.3, 0.1])
    kinds = set(rng.choice(list(FREQUENCIES), count, replace=False, p=list(FREQUENCIES.values())))
    return [
        Finding(
            kind,
            "" if kind == "cardiomegaly" else str(rng.choice(["left", "right"])),
            "" if kind == "pacemaker" else str(rng.choice(["small", "large"])),
        )
        for kind in FREQUENCIES
        if kind in kinds
    ]
