"""Turns the training reports into what Grounded is fitted to. The labeller is used here and nowhere else."""

import logging
import re
from collections.abc import Sequence
from itertools import compress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from medreport.data.loader import Sample
from medreport.data.sentences import sentence_case
from medreport.methods.base import Findings
from medreport.methods.grounded import phrasebook
from medreport.methods.grounded.outlines import MIN_PATIENTS, shared_sentences, standalone_sentences
from medreport.metrics.labelling.rules.incidental import INCIDENTAL_FINDINGS, incidental_findings
from medreport.metrics.labelling.rules.labeller import is_chest_english
from medreport.progress import progress

MIN_CASES = 10  # With this many cases a detail is learnt, and the absence of a pair of findings is no chance.
NORMAL_WEIGHT = 4  # The normal class counts this much in how abnormal a study looks, and a finding counts 1.
_DETAIL = re.compile(r"\b(left|right|bilateral|small|large|mild|moderate|severe)(ly)?\b|\d", re.IGNORECASE)

log = logging.getLogger(__name__)


class Targets:
    """The labels of the training reports, and what they show about the classes and the sentences.

    In English chest reports, CheXpert's classes take the phrasebook's wording. The wording of any other
    finding is learnt from the reports. With `incidental`, English chest reports also give as classes those
    of `INCIDENTAL_FINDINGS` that have enough cases. They come after the labeller's.
    """

    reports: list[list[str]]  # Each report's standalone sentences.
    truth: Tensor  # (studies, classes + details) A detail is NaN where its finding is absent.
    broader: Tensor  # See `Classifier.broader`.
    class_info: dict[str, Any]  # What a model keeps in order to compose reports.

    def __init__(
        self, samples: Sequence[Sample], findings: Findings | None, *, incidental: bool = False
    ) -> None:
        self._texts = [sample.references[0] for sample in samples]
        self._patients = [sample.patient for sample in samples]
        self.reports = list(
            map(standalone_sentences, progress(self._texts, "Splitting sentences", "reports"))
        )

        labeller = getattr(findings, "labeller", None)  # A plain function names no class, and has no hedges.
        self._labeller = labeller or findings or (lambda texts: np.zeros((len(texts), 0)))
        self._incidental_columns: list[int] = []
        self._found = abs(self._label(self._texts)) == 1  # (studies, classes) stated or suspected
        self._names = list(getattr(labeller, "classes", map(str, range(self._found.shape[1]))))
        self._is_chest_english = bool(
            set(self._names) & set(phrasebook.TERMS)
            and np.mean(list(map(is_chest_english, self._texts[:200]))) > 0.5
        )
        if incidental and self._is_chest_english:
            self._add_incidental_classes()
        normal_class = getattr(labeller, "normal_class", None)
        self._is_finding = np.array([name != normal_class for name in self._names], dtype=bool)
        self._is_incidental = np.arange(len(self._names)) >= len(self._names) - len(self._incidental_columns)
        self._in_phrasebook = np.array(
            [self._is_chest_english and name in phrasebook.TERMS for name in self._names], dtype=bool
        )
        self._is_learnt = self._is_finding & ~self._in_phrasebook & ~self._is_incidental

        details = self._detail_targets()
        self.truth = torch.tensor(np.column_stack([self._found, *details.values()]), dtype=torch.float32)
        self.broader = self._broader_weights(len(details))
        wording = self._learn_wording()
        self.class_info = {
            "classes": self._names,
            "normal": normal_class,
            "rates": self._found.mean(0).tolist(),
            "exclusive": self._exclusive_classes(wording).tolist(),
            "details": list(map(list, details)),
            "learnt": wording,
        }

    def normal_sentences(self) -> tuple[list[str], Tensor, Tensor]:
        """Returns the shared sentences that state no finding, and the classes each denies and contradicts."""
        reports = self.reports
        if self._is_chest_english:
            reports = [list(filter(phrasebook.is_normal, report)) for report in reports]
        sentences = shared_sentences(reports, self._patients)
        labels = self._label(sentences)
        states_nothing = ~(abs(labels[:, self._is_finding]) == 1).any(1)
        sentences = list(compress(sentences, states_nothing))
        if not sentences:
            log.warning(
                "No normal sentence is shared by %d patients, so grounded reports only findings.",
                MIN_PATIENTS,
            )
        denies = labels[states_nothing] == 0
        contradicts = denies.copy()
        if self._is_learnt.any():
            contradicts[:, self._is_learnt] |= self._rarely_with(sentences, self._found[:, self._is_learnt])
        if self._is_chest_english:
            for column, name in enumerate(self._names):
                contradicts[:, column] |= np.array(
                    [phrasebook.contradicts(sentence, name) for sentence in sentences], dtype=bool
                )
        return sentences, torch.from_numpy(denies), torch.from_numpy(contradicts & self._is_finding)

    def _add_incidental_classes(self) -> None:
        """Adds each incidental finding that the reports have often enough, unless the labeller has it."""
        found = incidental_findings(self._texts)
        for column, name in enumerate(INCIDENTAL_FINDINGS):
            if found[:, column].sum() >= MIN_CASES and name not in self._names:
                self._incidental_columns.append(column)
                self._names.append(name)
        self._found = np.hstack([self._found, found[:, self._incidental_columns]])

    def _label(self, texts: Sequence[str]) -> np.ndarray:
        """Returns (texts, classes) labels: 1 if stated, 0 if denied, -1 if suspected, and otherwise NaN."""
        if not texts:
            return np.zeros((0, self._found.shape[1]))
        labels = np.asarray(self._labeller([*texts, "."]), dtype=float)
        # Some labellers give 0 for what is not mentioned, as the empty text shows. Then 0 is no denial.
        labels = np.where((labels == 0) & (labels[-1] == 0), np.nan, labels)[:-1]
        if not self._incidental_columns:
            return labels
        return np.hstack(
            [labels, np.where(incidental_findings(texts)[:, self._incidental_columns], 1, np.nan)]
        )

    def _detail_targets(self) -> dict[tuple[str, str], np.ndarray]:
        """Returns for each (finding, detail) whether each report gives it, or NaN if it lacks the finding."""
        targets = {}
        for column in np.flatnonzero(self._in_phrasebook):
            name = self._names[column]
            rows = np.flatnonzero(self._found[:, column])
            report_details = [phrasebook.details_of(self._texts[row], name) for row in rows]
            for detail in phrasebook.TERMS[name].details:
                has_detail = [detail in details for details in report_details]
                if sum(has_detail) >= MIN_CASES:
                    targets[name, detail] = np.full(len(self._texts), np.nan)
                    targets[name, detail][rows] = has_detail
        return targets

    def _broader_weights(self, details: int) -> Tensor:
        """Returns weights by which each class's broader score says how abnormal the study looks.

        The normal class gets the opposite sign. A detail or an incidental finding has no broader score.
        """
        sign = torch.from_numpy(np.where(self._is_finding, 1.0, -1.0) * ~self._is_incidental).float()
        weights = sign[:, None] * sign.where(sign >= 0, -NORMAL_WEIGHT)
        return torch.block_diag(weights.T, torch.zeros(details, details))

    def _learn_wording(self) -> dict[str, list[str]]:
        """Returns a stating and a hedging sentence for each finding that the phrasebook does not cover.

        Each is the commonest that names only that finding, with no side or size. The hedge may be empty.
        """
        if not self._is_learnt.any():
            return {}
        shared = shared_sentences(self.reports, self._patients)
        sentences = [sentence for sentence in shared if not _DETAIL.search(sentence)]
        labels = self._label(sentences)
        names_one_finding = (abs(labels[:, self._is_finding]) == 1).sum(1) == 1
        wording = {}
        for column in np.flatnonzero(self._is_learnt):
            name = self._names[column]
            stated = next(compress(sentences, names_one_finding & (labels[:, column] == 1)), "")
            hedged = next(compress(sentences, names_one_finding & (labels[:, column] == -1)), "")
            if not stated and self._found[:, column].any():
                log.warning("No shared sentence states just %r, so grounded reports it by that name.", name)
            wording[name] = [stated or sentence_case(f"{name.replace('_', ' ')}."), hedged]
        return wording

    def _exclusive_classes(self, wording: dict[str, list[str]]) -> np.ndarray:
        """Returns (classes, classes): whether two hardly ever go together, or one denies the other."""
        together = self._found.T.astype(float) @ self._found
        exclusive = _far_below_chance(self._found.sum(0), together, self._found, min_expected=MIN_CASES)
        rows = list(map(self._names.index, wording))
        exclusive[rows] |= self._label([stated for stated, _ in wording.values()]) == 0
        is_opposite = np.isin(self._names, phrasebook.OPPOSITES)
        exclusive |= np.triu(np.outer(is_opposite, is_opposite), 1)
        return exclusive | exclusive.T

    def _rarely_with(self, sentences: Sequence[str], found: np.ndarray) -> np.ndarray:
        """Returns (sentences, findings): whether the two hardly ever share a training report."""
        sentence_index = {text: index for index, text in enumerate(sentences)}
        counts = np.zeros(len(sentences))
        together = np.zeros((len(sentences), found.shape[1]))
        for report, findings in zip(self.reports, found, strict=True):
            rows = [sentence_index[text] for text in set(report) if text in sentence_index]
            counts[rows] += 1
            together[rows] += findings
        return _far_below_chance(counts, together, found)


def _far_below_chance(
    counts: np.ndarray, together: np.ndarray, found: np.ndarray, min_expected: int = 0
) -> np.ndarray:
    """Returns (items, findings): whether the two share under a tenth of the reports that chance would give.

    `counts` is the number of reports with each item, and `together` the number that also have each finding.
    `found` is (reports, findings). A pair is not marked if chance would give fewer than `min_expected`.
    """
    expected = np.outer(counts, found.mean(0))
    return (expected >= min_expected) & (together < expected / 10)
