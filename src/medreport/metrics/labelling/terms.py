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
    words: str = ""  # as the sentence has them


def until(kinds: list[str], ends: Container[str]) -> list[str]:
    for at, kind in enumerate(kinds):
        if kind in ends:
            return kinds[:at]
    return kinds
