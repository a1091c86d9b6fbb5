"""Formats text for reading: a model's lower-case words as sentences, and items as a list in prose."""

import re
from collections.abc import Iterable

SENTENCE_END = re.compile(r"(?<=[.!?])\s+|(?<=[。！？])\s*")


def split_sentences(report: str) -> list[str]:
    """Splits a report into sentences, and gives each a capital first letter. No word is changed otherwise."""
    parts = SENTENCE_END.split(" ".join(report.split()))
    return [part[0].upper() + part[1:] for part in parts if part]


def sentence_case(text: str) -> str:
    """Returns a report in sentence case, as people and the metrics that use a language model read it.

    No word is changed, and a report that was cut off gets no full stop.
    """
    return join_sentences(split_sentences(text))


def join_sentences(sentences: Iterable[str]) -> str:
    """Returns sentences as one text, with a space between them unless their script has none."""
    return re.sub("(?<=[。！？]) ", "", " ".join(sentences))


def join_with_and(items: Iterable[str]) -> str:
    """Returns one or more items as "a, b and c"."""
    *others, last = items
    return f"{', '.join(others)} and {last}" if others else last
