"""What a sentence is made of: one `Term` per phrase or unlisted word. Kinds are the lists of cues.toml."""

from collections.abc import Container
from typing import NamedTuple

DEVICES = "Support Devices"

JOINS = {"comma", "and"}
VERBS = {"verb", "stays", "there"}
FORWARD = {"denies", "ended", "removes", "doubts", "supposes", "affirms"}
BACKWARD = {"denied", "removed", "doubted", "supposed"}
NOUNS = {"finding", "structure"}
PLACES = {"lung", "zone", "bone", "organ", "artefact", "hardware"}
# Bounds the look around each term, so that text without full stops costs linear time.
REACH = 40


class Term(NamedTuple):
    kind: str
    finding: str = ""


class Worded(Term):
    """A term that remembers its words."""

    words = ""

    @classmethod
    def of(cls, term: Term, words: str) -> "Worded":
        made = cls(*term)
        made.words = words
        return made


def words_of(term: Term) -> str:
    return term.words if isinstance(term, Worded) else ""


def until(kinds: list[str], ends: Container[str]) -> list[str]:
    for at, kind in enumerate(kinds):
        if kind in ends:
            return kinds[:at]
    return kinds
