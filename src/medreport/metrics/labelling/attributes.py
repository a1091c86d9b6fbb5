"""The findings that a report states, each with what it says of the side, the zone and the degree."""

import re
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from medreport.metrics.labelling import rules
from medreport.metrics.labelling.scope import ABSENT, PRESENT
from medreport.metrics.labelling.terms import DEVICES, FORWARD, JOINS, NOUNS, Term

VERSION = 1  # raise it when a change here changes a score
SIDES = frozenset({"left", "right"})

_BOTH = r"bilateral(ly)?|both|bibasal|bibasilar|biapical|b / l"
_ATTRIBUTES = {
    "left": rf"left|lt|l[ulm][lz]|lingular?|{_BOTH}",
    "right": rf"right|rt|r[ulm][lz]|{_BOTH}",
    "upper": r"upper|apex|apices|(bi)?apical|[lr]u[lz]",
    "middle": r"mid|middle|midlung|lingular?|perihilar|[lr]m[lz]",
    "lower": r"lower|bases?|(bi)?basal|(bi)?basilar|retrocardiac|[lr]l[lz]",
    "mild": r"mild(ly)?|small|tiny|trace|minimal(ly)?|slight(ly)?|subtle|subsegmental",
    "moderate": r"moderate(ly)?",
    "severe": r"severe(ly)?|large|marked(ly)?|massive(ly)?|extensive",
}
_PATTERNS = {name: re.compile(rf"\b({pattern})\b") for name, pattern in _ATTRIBUTES.items()}
_DEGREES = {"mild", "moderate", "severe"}
_MEASURED = re.compile(r"\b(\d{1,3})(?: (\d))? (mm|cm)\b")  # 1.5 has become "1 5"
_LINKS = {"with", "or", "versus", "neutral", "likely", "relative", *JOINS, *FORWARD}
_MODIFIERS = {"side", "zone", "opener", "large", "still", *_LINKS}
_EMPHYSEMA = re.compile("^(copd|chronic obstructive|bull|bleb)")
_SIZES = ("Cardiomegaly", "Enlarged Cardiomediastinum")  # which have a degree alone


class Finding(NamedTuple):
    plain: bool  # stated as a fact, and not hedged
    attributes: frozenset[str]

    def contradicts(self, other: "Finding") -> bool:
        ours, theirs = self.attributes & SIDES, other.attributes & SIDES
        return bool(ours and theirs and not ours & theirs)


@lru_cache(maxsize=100_000)
def findings_of(report: str) -> dict[str, Finding]:
    """By observation. The mentions of one are merged."""
    found: dict[str, Finding] = {}
    for sentence in rules.statements_of(report):
        for name, new in _read(sentence):
            old = found.get(name, new)
            found[name] = Finding(old.plain or new.plain, old.attributes | new.attributes)
    return found


def _read(sentence: str) -> Iterator[tuple[str, Finding]]:
    for clause, at, name, verdict in rules.mentions_in(sentence):
        if verdict != ABSENT:
            # Emphysema and a hernia are both "other", and no match for each other.
            key = f"other: {_EMPHYSEMA.sub('emphysema', clause[at].words)[:5]}" if name == "other" else name
            yield key, Finding(verdict == PRESENT, _attributes(_around(clause, at), name))


def _around(clause: list[Term], at: int) -> str:
    """The words that describe a term. Those between two findings are parted at the last link."""
    nouns = [place for place, term in enumerate(clause) if term.kind in NOUNS and term.finding]

    def border(first: int, second: int) -> int:
        links = [place for place in range(first + 1, second) if clause[place].kind in _LINKS]
        return links[-1] if links else first + 1

    before, after = [place for place in nouns if place < at], [place for place in nouns if place > at]
    start = border(before[-1], at) if before else 0
    for place in range(start + 1, at):  # "small left and large right" goes on, but "mild crowding and" ends
        if clause[place].kind in _LINKS and clause[place - 1].kind not in _MODIFIERS:
            start = place
    return " ".join(term.words for term in clause[start : border(at, after[0]) if after else None])


def _attributes(text: str, name: str) -> frozenset[str]:
    text = re.sub(r"\blarge\b", "", text) if name in _SIZES else text  # there it is the finding itself
    found = {attribute for attribute, pattern in _PATTERNS.items() if pattern.search(text)}
    if name == DEVICES:  # whose centimetres are distances
        return frozenset(found & SIDES)
    if name in _SIZES:
        return frozenset(found & _DEGREES)
    if size := _MEASURED.search(text):
        millimetres = float(f"{size[1]}.{size[2] or 0}") * (10 if size[3] == "cm" else 1)
        found = found - _DEGREES | {
            "mild" if millimetres < 10 else "moderate" if millimetres <= 30 else "severe"
        }
    return frozenset(found)
