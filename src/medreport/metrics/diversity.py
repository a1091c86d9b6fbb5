"""Finds signs that a model ignores its images: few distinct reports, loops, and reports that never end."""

import re
from collections import Counter
from collections.abc import Sequence

from medreport.errors import MedreportError
from medreport.metrics.protocols import strict_words

_SENTENCE_END = re.compile(r"[.!?](?:\s|$)|[。！？।؟]")
_LOOP = re.compile(r"( \S++(?: \S++){0,11}?)\1\1(?= )")  # Up to twelve words come three times in a row.
_MIN_DISTINCT_REFERENCES = 5  # With fewer, a collapse cannot be told.
_COLLAPSED_VARIETY = 0.1  # Collapsed predictions have at most this share of the references' variety.
_COLLAPSED_SHARE = 0.8  # Or one report is given to this share of the studies.


def diversity(predictions: Sequence[str], cut_off: Sequence[bool] | None = None) -> dict[str, float]:
    """Returns the shares of reports that are distinct, repetitive and cut off.

    Without the decoder's own `cut_off` flags, a report counts as cut off if it stops in mid-sentence.
    """
    if not len(predictions):
        raise MedreportError("There are no predictions to describe.")
    if cut_off is None:
        cut_off = stops_mid_sentence(predictions)
    return {
        "distinct": distinct_share(predictions),
        "repetitive": sum(map(is_repetitive, predictions)) / len(predictions),
        "cut_off": sum(map(bool, cut_off)) / len(predictions),
    }


def distinct_share(reports: Sequence[str]) -> float:
    """Returns the distinct reports as a share of all. Case, spacing and punctuation make no difference."""
    return len(_count_distinct(reports)) / len(reports)


def is_repetitive(report: str) -> bool:
    """Returns whether a sentence of two or more words occurs twice, or a phrase three times in a row."""
    sentences = [tuple(strict_words(sentence)) for sentence in _SENTENCE_END.split(report)]
    longer = [sentence for sentence in sentences if len(sentence) > 1]
    words = " ".join(word for sentence in sentences for word in sentence)
    return len(set(longer)) < len(longer) or _LOOP.search(f" {words} ") is not None


def stops_mid_sentence(reports: Sequence[str]) -> list[bool]:
    """Returns whether each report lacks a final sentence end. None does, if no report has any."""
    if not any(map(_SENTENCE_END.search, reports)):
        return [False] * len(reports)
    return [bool(report.strip()) and not _SENTENCE_END.match(report.strip()[-1]) for report in reports]


def collapse_warning(predictions: Sequence[str], references: Sequence[Sequence[str]]) -> str | None:
    """Returns a warning if the predictions vary far less than the references do, and otherwise None."""
    predicted = _count_distinct(predictions)
    expected = _count_distinct([texts[0] for texts in references])
    if len(expected) < _MIN_DISTINCT_REFERENCES:
        return None
    commonest = max(predicted.values())
    has_few_reports = len(predicted) <= max(1, _COLLAPSED_VARIETY * len(expected))
    has_dominant_report = commonest >= max(_COLLAPSED_SHARE * len(predictions), 2 * max(expected.values()))
    if not (has_few_reports or has_dominant_report):
        return None
    return (
        f"The predictions have collapsed: {len(predicted)} distinct "
        f"{'report' if len(predicted) == 1 else 'reports'} for {len(predictions)} studies, the commonest "
        f"given to {commonest / len(predictions):.0%}, where the references hold {len(expected)}. "
        "Language scores then say little about whether the model reads the image."
    )


def _count_distinct(reports: Sequence[str]) -> Counter[str]:
    """Returns how often each report occurs, ignoring case, spacing and punctuation."""
    counts: Counter[str] = Counter()
    for report, times in Counter(reports).items():
        counts[" ".join(strict_words(report))] += times
    return counts
