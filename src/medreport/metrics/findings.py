"""Scores findings with their side, zone and degree. Denials earn nothing, so a normal report cannot win."""

from collections.abc import Sequence

import numpy as np

from medreport.metrics.base import Metric, References
from medreport.metrics.labelling.base import Labeller
from medreport.metrics.labelling.rules.attributes import VERSION, Finding, extract_findings
from medreport.metrics.labelling.rules.labeller import RuleLabeller, is_chest_english, is_readable
from medreport.stats.bootstrap import ResampledScores

_HEDGED_WEIGHT = 0.5  # A finding that is stated as a fact weighs 1.
_MENTION_COST = 0.25  # Mentioning a finding pays only if it is right more often than this.
_MIN_RECOGNISED_SHARE = 0.2
_SAMPLE_SIZE = 200  # About so many references are checked to be about the chest.


class _FindingsMetric(Metric):
    """A metric of the rule labeller's findings, whichever labeller the data set has."""

    as_written = True
    signature = f"{RuleLabeller().name},attributes={VERSION}"

    def why_undefined(self, references: References) -> str:
        """Returns a reason if the rule labeller cannot read the references, and otherwise ""."""
        sample = [texts[0] for texts in references[:: max(1, len(references) // _SAMPLE_SIZE)]]
        if np.mean([is_chest_english(text) for text in sample]) < _MIN_RECOGNISED_SHARE:
            return "the references are not chest X-ray reports in English"
        return super().why_undefined(references)

    def labeller_used(self) -> Labeller:
        """Returns the rule labeller."""
        return RuleLabeller()


class FindingF1(_FindingsMetric):
    """The F1 of findings, in which a match earns more as its side, zone and degree agree."""

    title = "Finding F1"

    def statistics(self, predictions: Sequence[str], references: References) -> np.ndarray:
        """Returns (studies, 3) statistics against each study's best reference.

        They are F1's numerator and denominator, and whether the prediction is readable.
        """
        rows = []
        for prediction, texts in zip(predictions, references, strict=True):
            fractions = [
                _f1_fraction(_readable_findings(prediction), _readable_findings(text)) for text in texts
            ]
            best = max(fractions, key=lambda fraction: fraction[0] / fraction[1] if fraction[1] else 1)
            rows.append((*best, is_readable(prediction)))
        return np.array(rows, dtype=float)

    def score(self, sums: np.ndarray, studies: np.ndarray) -> np.ndarray:
        """Returns the F1. As a reward, one readable report scores 1 where neither side finds anything."""
        numerator, denominator, readable = sums.T
        return np.where((denominator == 0) & (studies == 1), readable, numerator / denominator)


class FindingCredit(_FindingsMetric):
    """What a report's findings earn, less what its wrong ones cost. As a reward, it never pays for silence.

    A right finding earns its credit in `FindingF1`, which is 1 at most, and every finding that is mentioned
    costs `_MENTION_COST`. So a report without findings gets 0, for a normal study and an abnormal one alike.
    """

    title = "Finding credit"

    def statistics(self, predictions: Sequence[str], references: References) -> np.ndarray:
        """Returns each study's net credit against its best reference."""
        credits = []
        for prediction, texts in zip(predictions, references, strict=True):
            mentioned = _readable_findings(prediction)
            earned = max(_f1_fraction(mentioned, _readable_findings(text))[0] for text in texts) / 2
            credits.append(earned - _MENTION_COST * sum(map(_weight, mentioned)))
        return np.array(credits)


class FalseFindings(_FindingsMetric):
    """The share of the findings stated as facts that no reference states or suspects."""

    title = "False findings"
    higher_is_better = False

    def statistics(self, predictions: Sequence[str], references: References) -> np.ndarray:
        """Returns (studies, 2): how many of the stated findings are false, and how many are stated."""
        rows = []
        for prediction, texts in zip(predictions, references, strict=True):
            stated = [finding for finding in _readable_findings(prediction) if finding.is_certain]
            expected = [finding for text in texts for finding in _readable_findings(text)]
            false = [finding for finding in stated if not any(map(finding.matches, expected))]
            rows.append((len(false), len(stated)))
        return np.array(rows)

    def score(self, sums: np.ndarray, studies: np.ndarray) -> ResampledScores:
        """Returns the share, which is undefined where nothing is stated, or silence would be the best."""
        false, stated = sums.T
        return {("false_findings", ""): false / stated, ("stated_findings", ""): stated}


def _readable_findings(report: str) -> tuple[Finding, ...]:
    """Returns a report's findings, or none for unreadable text such as "Kein Pneumothorax"."""
    findings = extract_findings(report)
    return findings if findings and is_readable(report) else ()


def _f1_fraction(predicted: Sequence[Finding], expected: Sequence[Finding]) -> tuple[float, float]:
    """Returns F1's numerator and denominator: twice the credit of the matches, and the weight of both sides.

    Each finding is matched once at most, the best pairs first.
    """
    pairs = [
        (_credit(first, second), i, j)
        for i, first in enumerate(predicted)
        for j, second in enumerate(expected)
        if first.matches(second)
    ]
    total_credit = 0.0
    while pairs:
        best_credit, best_i, best_j = max(pairs)
        total_credit += best_credit
        pairs = [(credit, i, j) for credit, i, j in pairs if i != best_i and j != best_j]
    return 2 * total_credit, sum(map(_weight, [*predicted, *expected]))


def _credit(first: Finding, second: Finding) -> float:
    """Returns the Dice overlap of two findings' names, sides and attributes, times the lesser weight."""
    a, b = ({finding.name, finding.side, *finding.attributes} - {""} for finding in (first, second))
    return 2 * len(a & b) / (len(a) + len(b)) * min(_weight(first), _weight(second))


def _weight(finding: Finding) -> float:
    """Returns how much a finding counts, which is less if it is only suspected."""
    return 1 if finding.is_certain else _HEDGED_WEIGHT
