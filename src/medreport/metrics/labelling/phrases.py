"""Cuts reports into sentences of words, and finds listed phrases in them."""

import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Generic, TypeVar

T = TypeVar("T")

_TOKEN = re.compile(r"[^\W\d_]+|\d+|[.,;:!?/()]")
_CONTRACTION = re.compile(r"n ?['’] ?t\b")
# These run on tokens joined by single spaces, so that a report's own spacing cannot matter.
_NO_SENTENCE_END = re.compile(r"(?<=\d) \.(?= \d)|(?:(?<=\bvs)|(?<=\bdr)|(?<=\bapprox)|(?<=\b[ei])) \.")
_ABBREVIATION = re.compile(r"\b(e g|i) \.")
_GROUP = re.compile(r"\(([^()\[\]]*)\)|\[([^()\[\]]*)\]")


def sentences(report: str) -> list[str]:
    """Lower-case sentences, their words and punctuation parted by single spaces."""
    text = " ".join(unicodedata.normalize("NFKC", report).casefold().split())
    text = " ".join(_TOKEN.findall(_CONTRACTION.sub(" not", text)))
    text = _ABBREVIATION.sub(r"\1", _NO_SENTENCE_END.sub("", text))
    return [sentence for part in re.split(r"[.!]", text) if (sentence := part.strip())]


def _spellings(pattern: str) -> Iterator[str]:
    """Every phrase that a pattern stands for: (a|b) is a choice, and [a|b] a choice that may be left out."""
    group = _GROUP.search(pattern)
    if group is None:
        yield pattern
        return
    for choice in (f"{group[2]}|" if group[1] is None else group[1]).split("|"):
        yield from _spellings(pattern[: group.start()] + choice + pattern[group.end() :])


class Phrases(Generic[T]):
    """A tree of phrases, word by word, each with a meaning."""

    def __init__(self, lists: Iterable[tuple[T, Iterable[str]]]) -> None:
        self._root: dict[str, Any] = {}
        for meaning, patterns in lists:
            for phrase in {phrase for pattern in patterns for phrase in _spellings(pattern)}:
                node = self._root
                for word in phrase.split():
                    node = node.setdefault(word, {})
                if node.setdefault("", meaning) != meaning:
                    raise ValueError(f"{phrase!r} is listed as both {node['']} and {meaning}.")

    def find(self, words: Sequence[str]) -> Iterator[T | None]:
        """The meaning of the longest phrase at each place, left to right; None for a word in no phrase."""
        start = 0
        while start < len(words):
            node, meaning, end = self._root, None, start + 1
            for at in range(start, len(words)):
                if words[at] not in node:
                    break
                node = node[words[at]]
                if "" in node:
                    meaning, end = node[""], at + 1
            yield meaning
            start = end
