"""Signs that a model has stopped looking: few distinct reports, loops, and reports that never end."""

import re
from collections import Counter
from collections.abc import Sequence

from medreport.errors import MedreportError
from medreport.metrics.protocols import strict_words

_SENTENCE_END = re.compile(r"[.!?](?:\s|$)|[。！？।؟]")
_LOOP = re.compile(r"( \S+(?: \S+){0,11}?)\1\1(?= )")  # up to twelve words, three times in a row
_FEWEST_TO_JUDGE = 5  # distinct references
_COLLAPSED_VARIETY = 0.1
_COLLAPSED_SHARE = 0.8


def diversity(predictions: Sequence[str], cut_off: Sequence[bool] | None = None) -> dict[str, float]:
    """The shares of reports that are distinct, repetitive and cut off.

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
    """Reports that differ only in case, spacing or punctuation are the same report."""
    return len(_tally(reports)) / len(reports)


def is_repetitive(report: str) -> bool:
    """Whether a sentence of two or more words occurs twice, or a phrase three times in a row."""
    sentences = [tuple(strict_words(sentence)) for sentence in _SENTENCE_END.split(report)]
    longer = [sentence for sentence in sentences if len(sentence) > 1]
    words = " ".join(word for sentence in sentences for word in sentence)
    return len(set(longer)) < len(longer) or _LOOP.search(f" {words} ") is not None


def stops_mid_sentence(reports: Sequence[str]) -> list[bool]:
    """Which reports lack a final sentence end. None do, if the system never writes sentence ends."""
    if not any(map(_SENTENCE_END.search, reports)):
        return [False] * len(reports)
    return [bool(report.strip()) and not _SENTENCE_END.match(report.strip()[-1]) for report in reports]


def collapse_warning(predictions: Sequence[str], references: Sequence[Sequence[str]]) -> str | None:
    """What to tell the user if the predictions vary far less than the references do."""
    written, true = _tally(predictions), _tally([each[0] for each in references])
    if len(true) < _FEWEST_TO_JUDGE:
        return None
    commonest = max(written.values())
    few = len(written) <= max(1, _COLLAPSED_VARIETY * len(true))
    dominated = commonest >= max(_COLLAPSED_SHARE * len(predictions), 2 * max(true.values()))
    if not (few or dominated):
        return None
    return (
        f"The predictions have collapsed: {len(written)} distinct "
        f"{'report' if len(written) == 1 else 'reports'} for {len(predictions)} studies, the commonest "
        f"given to {commonest / len(predictions):.0%}, where the references hold {len(true)}. "
        "Language scores then say little about whether the model reads the image."
    )


def _tally(reports: Sequence[str]) -> Counter[str]:
    tally: Counter[str] = Counter()
    for report, times in Counter(reports).items():
        tally[" ".join(strict_words(report))] += times
    return tally
