"""Scores of findings with their side, zone and degree. Denials earn nothing, so a normal report cannot."""

from collections.abc import Mapping, Sequence

import numpy as np

from medreport.metrics.base import Metric, References
from medreport.metrics.labelling.attributes import VERSION, Finding, findings_of
from medreport.metrics.labelling.rules import RuleLabeller, is_chest_english
from medreport.metrics.resampling import Scores

Findings = Mapping[str, Finding]

_HEDGED = 0.5  # of a plain statement's weight
_LEAST_RECOGNISED = 0.2


class _OfFindings(Metric):
    as_written = True
    signature = f"{RuleLabeller().name},attributes={VERSION}"

    def undefined(self, references: References) -> str:
        sample = [each[0] for each in references[:: max(1, len(references) // 200)]]
        if np.mean(list(map(is_chest_english, sample))) >= _LEAST_RECOGNISED:
            return ""
        return f"{next(iter(self.titles()))} is left out: it reads chest X-ray reports in English."


class FindingF1(_OfFindings):
    title = "Finding F1"

    def statistics(self, predictions: Sequence[str], references: References) -> np.ndarray:
        """Twice the weight that both sides share, and the weight of both, against the best reference."""
        rows = (
            [_overlap(findings_of(text), findings_of(true)) for true in each]
            for text, each in zip(predictions, references, strict=True)
        )
        return np.array([max(each, key=lambda row: row[0] / row[1] if row[1] else 1) for each in rows])

    def score(self, sums: np.ndarray, studies: np.ndarray) -> np.ndarray:
        return np.where(
            sums[:, 1] > 0, sums[:, 0] / sums[:, 1], 1
        )  # where neither finds anything, they agree


class FalseFindings(_OfFindings):
    title, higher_is_better = "False findings", False

    def statistics(self, predictions: Sequence[str], references: References) -> np.ndarray:
        rows = []
        for text, each in zip(predictions, references, strict=True):
            stated = {name: found for name, found in findings_of(text).items() if found.plain}
            supported = {name for true in each for name in _shared(stated, findings_of(true))}
            rows.append((len(stated) - len(supported), len(stated)))
        return np.array(rows)

    def score(self, sums: np.ndarray, studies: np.ndarray) -> Scores:
        """Undefined where nothing is stated, since silence would otherwise be the best."""
        return {("false_findings", ""): sums[:, 0] / sums[:, 1], ("stated_findings", ""): sums[:, 1]}


def _shared(ours: Findings, theirs: Findings) -> list[str]:
    return [name for name in ours if name in theirs and not ours[name].contradicts(theirs[name])]


def _overlap(ours: Findings, theirs: Findings) -> tuple[float, float]:
    def weight(finding: Finding) -> float:
        return 1 if finding.plain else _HEDGED

    shared = 0.0
    for a, b in ((ours[name], theirs[name]) for name in _shared(ours, theirs)):
        alike = 2 * (1 + len(a.attributes & b.attributes)) / (2 + len(a.attributes) + len(b.attributes))
        shared += alike * min(weight(a), weight(b))
    return 2 * shared, sum(map(weight, [*ours.values(), *theirs.values()]))
