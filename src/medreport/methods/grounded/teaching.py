"""What the labeller teaches the composer. It is asked during training only, and about training text."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from medreport.data.samples import Sample
from medreport.methods.base import Findings
from medreport.methods.grounded import phrasebook
from medreport.methods.grounded.outlines import sentences_of, shared
from medreport.metrics.labelling.rules import is_chest_english

ENOUGH = 10  # cases, from which a detail is learnt, or a pair's absence is no chance
NORMAL_WEIGHT = 4  # in the score of how abnormal a study looks, where each finding has 1
_DETAIL = re.compile(r"\b(left|right|bilateral|small|large|mild|moderate|severe)(ly)?\b|\d", re.IGNORECASE)


class Lesson:
    """Chest reports in English take the phrasebook's wording. For others, it is learnt."""

    def __init__(self, samples: Sequence[Sample], findings: Findings | None) -> None:
        self._texts = [sample.references[0] for sample in samples]
        self.reports = list(map(sentences_of, self._texts))
        self._patients = [sample.patient for sample in samples]
        labeller = getattr(findings, "labeller", None)  # a plain function names no class, and has no hedges
        self._label = labeller or findings or (lambda texts: np.zeros((len(texts), 0)))
        self._found = abs(self._read(self._texts)) == 1  # stated or suspected
        self._names = list(getattr(labeller, "classes", map(str, range(self._found.shape[1]))))
        normal = getattr(labeller, "normal_class", None)
        self._abnormal = np.array([name != normal for name in self._names], dtype=bool)
        self._chest = (
            bool(self._names)
            and set(self._names) <= {*phrasebook.TERMS, normal}
            and np.mean(list(map(is_chest_english, self._texts[:200]))) > 0.5
        )

        details = self._details() if self._chest else {}
        self.truth = torch.tensor(np.column_stack([self._found, *details.values()]), dtype=torch.float32)
        sign = torch.from_numpy(np.where(self._abnormal, 1.0, -1.0)).float()
        # A class's broader score says how abnormal the study looks. A detail has none.
        weights = sign[:, None] * sign.where(sign > 0, -NORMAL_WEIGHT)
        self.broader = torch.block_diag(weights.T, torch.zeros(len(details), len(details)))
        self.known: dict[str, Any] = {
            "classes": self._names,
            "normal": normal,
            "rates": self._found.mean(0).tolist(),
            "exclusive": _apart(self._found, self._found).tolist(),
            "details": list(map(list, details)),
            "learnt": {} if self._chest else self._statements(),
        }

    def usable(self) -> tuple[list[str], Tensor, Tensor]:
        """The sentences that state no finding, with the classes that each denies and each goes against."""
        reports = [[s for s in each if not self._chest or phrasebook.is_normal(s)] for each in self.reports]
        sentences = shared(reports, self._patients)
        labels = self._read(sentences)
        plain = ~(abs(labels[:, self._abnormal]) == 1).any(1)
        sentences, denies = np.array(sentences, dtype=object)[plain].tolist(), labels[plain] == 0
        against = np.zeros_like(denies)
        for c in np.flatnonzero(self._abnormal):
            if self._chest:
                against[:, c] = [phrasebook.goes_against(text, self._names[c]) for text in sentences]
        if not self._chest and sentences:
            held = np.array([[text in each for text in sentences] for each in map(set, self.reports)])
            against = _apart(held, self._found)
        return sentences, torch.from_numpy(denies), torch.from_numpy((against | denies) & self._abnormal)

    def _read(self, texts: Sequence[str]) -> np.ndarray:
        """1, 0, -1 or NaN, as a labeller gives them."""
        if not texts:
            return np.zeros((0, self._found.shape[1]))
        labels = np.asarray(self._label(texts))
        return np.where(labels, 1, np.nan) if labels.dtype == bool else labels

    def _details(self) -> dict[tuple[str, str], np.ndarray]:
        """For each finding and detail, whether each report gives it; NaN where it lacks the finding."""
        details = {}
        for c in np.flatnonzero(self._abnormal):
            name, rows = self._names[c], np.flatnonzero(self._found[:, c])
            given = [phrasebook.details_of(self._texts[row], name) for row in rows]
            for detail in phrasebook.TERMS[name].details:
                if sum(said := [detail in each for each in given]) >= ENOUGH:
                    details[name, detail] = np.full(len(self._texts), np.nan)
                    details[name, detail][rows] = said
        return details

    def _statements(self) -> dict[str, list[str]]:
        """Each class's commonest sentences, plain and hedged, that name it alone and give no side or size.

        Where there is none, its name stands for it, and it is not hedged.
        """
        sentences = [text for text in shared(self.reports, self._patients) if not _DETAIL.search(text)]
        labels = self._read(sentences)
        alone = (abs(labels[:, self._abnormal]) == 1).sum(1) == 1
        return {
            name: [
                next((sentences[row] for row in np.flatnonzero(alone & (column == verdict))), otherwise)
                for verdict, otherwise in ((1, f"{name}."), (-1, ""))
            ]
            for name, column in zip(self._names, labels.T, strict=True)
        }


def _apart(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The pairs of columns that share under a tenth of the reports that chance would give them."""
    expected = np.outer(first.sum(0), second.mean(0))
    return (expected >= ENOUGH) & (first.T.astype(float) @ second < expected / 10)
