"""Extracts the findings that a report states on each side, with their zone and degree."""

import re
from functools import lru_cache
from typing import NamedTuple

from medreport.metrics.labelling.rules.labeller import find_mentions, report_sentences
from medreport.metrics.labelling.rules.lexicon import DEVICES, FORWARD_CUES, NOUNS, SEPARATORS, Term
from medreport.metrics.labelling.rules.negation import ABSENT, PRESENT, Mention

VERSION = 1  # Raise it when a change here changes a score.

_BOTH_SIDES = r"bilateral(ly)?|both (lungs?|sides|bases|apices|upper|lower)|bibasal|bibasilar|biapical|b / l"
_SIDES = {
    "left": rf"left|lt|l[ulm][lz]|lingular?|{_BOTH_SIDES}",
    "right": rf"right|rt|r[ulm][lz]|{_BOTH_SIDES}",
}
_ZONES = {
    "upper": r"upper|apex|apices|(bi)?apical|[lr]u[lz]",
    "middle": r"mid|middle|midlung|lingular?|perihilar|[lr]m[lz]",
    "lower": r"lower|bases?|(bi)?basal|(bi)?basilar|retrocardiac|[lr]l[lz]",
}
_DEGREES = {
    "mild": r"mild(ly)?|small|tiny|trace|minimal(ly)?|slight(ly)?|subtle|subsegmental",
    "moderate": r"moderate(ly)?",
    "severe": r"severe(ly)?|large|marked(ly)?|massive(ly)?|extensive",
}
# In "slightly increased", the degree is of the change and not of the finding.
_CHANGE = re.compile(r"\b\w+ly (increased|decreased|improved|worse(ned)?|larger|smaller)\b")
# This runs on tokens, where 1.5 has become "1 5".
_MEASUREMENT = re.compile(r"\b(?P<lengths>(?:\d{1,3}(?: \d\d?)? x )*\d{1,3}(?: \d\d?)?) (?P<unit>mm|cm)\b")
_EMPHYSEMA = re.compile("^(copd|chronic obstructive|bull|bleb)")
_ENLARGEMENTS = ("Cardiomegaly", "Enlarged Cardiomediastinum")  # They have a degree, but no side or zone.

# After one of these kinds, a finding is another name for the one before: "an opacity, likely atelectasis".
_RESTATING = {"or", "versus", "neutral", "likely", "doubts", "doubtful"}
_CONNECTIVES = {"with", "relative", *_RESTATING, *SEPARATORS, *FORWARD_CUES}
_MODIFIERS = {"side", "zone", "opener", "large", "still", *_CONNECTIVES}


class Finding(NamedTuple):
    """A finding that a report states or suspects, on one side."""

    name: str
    side: str  # It is "left", "right", or "" where none is given.
    is_certain: bool  # It is stated as a fact, and not hedged.
    attributes: frozenset[str]  # These are its zones and degrees, such as "lower" and "mild".

    def matches(self, other: "Finding") -> bool:
        """Returns whether both are the same finding, and are not on opposite sides."""
        return self.name == other.name and len({self.side, other.side} - {""}) < 2


@lru_cache(maxsize=100_000)
def extract_findings(report: str) -> tuple[Finding, ...]:
    """Returns the findings that a report states or suspects, one for each name and side.

    Mentions on one side are merged. A mention without a side restates those that have one, so "Right
    effusion. The effusion is small." gives one mild effusion on the right.
    """
    mentions = [mention for sentence in report_sentences(report) for mention in _sentence_findings(sentence)]
    names_with_side = {mention.name for mention in mentions if mention.side}
    keys = [(name, side) for name, side, _, _ in mentions if side or name not in names_with_side]
    findings = []
    for name, side in dict.fromkeys(keys):
        merged = [mention for mention in mentions if mention.name == name and mention.side in (side, "")]
        attributes = frozenset[str]().union(*(mention.attributes for mention in merged))
        findings.append(Finding(name, side, any(mention.is_certain for mention in merged), attributes))
    return tuple(findings)


def finding_name(mention: Mention) -> str:
    """Returns the name by which two mentions count as the same finding."""
    if mention.finding != "other":
        return mention.finding
    # The start of its word tells it from the rest, so that emphysema does not match a hernia.
    return f"other: {_EMPHYSEMA.sub('emphysema', mention.clause[mention.position].text)[:5]}"


@lru_cache(maxsize=100_000)  # Most sentences recur in other reports.
def _sentence_findings(sentence: str) -> list[Finding]:
    """Returns a finding for each side of each mention that the sentence does not deny."""
    findings = []
    for mention in find_mentions(sentence):
        name, verdict = finding_name(mention), mention.verdict
        if verdict == ABSENT:
            continue
        description = _CHANGE.sub("", _description(mention.clause, mention.position))
        sides = [] if name in _ENLARGEMENTS else _matching_names(_SIDES, description)
        descriptions = {side: _words_for_side(description, side) for side in sides} or {"": description}
        for side, words in descriptions.items():
            findings.append(Finding(name, side, verdict == PRESENT, _attributes(words, name)))
    return findings


def _words_for_side(description: str, side: str) -> str:
    """Returns a description without what it says of the other side, as in "small left and large right"."""
    kept = []
    for part in re.split(" and | , ", description):
        sides = _matching_names(_SIDES, part)
        if not sides or side in sides:
            kept.append(part)
    return " ".join(kept)


def _description(clause: list[Term], position: int) -> str:
    """Returns the words that describe the finding at `position`.

    The words between two findings are parted at the last connective. In "opacity at the right apex with a
    left effusion", the opacity gets all that stands before "with".
    """
    kinds = [term.kind for term in clause]
    nouns = [index for index, term in enumerate(clause) if term.kind in NOUNS and term.finding]
    previous_noun = max((index for index in nouns if index < position), default=None)
    next_noun = min((index for index in nouns if index > position), default=None)

    def last_connective(after: int, before: int, default: int) -> int:
        return max(
            (index for index in range(after + 1, before) if kinds[index] in _CONNECTIVES), default=default
        )

    boundary = 0 if previous_noun is None else last_connective(previous_noun, position, previous_noun + 1)
    start = boundary
    for index in range(boundary + 1, position):
        # "Small left and large right" goes on over its "and", but "mild crowding and" describes another noun.
        if kinds[index] in _CONNECTIVES and kinds[index - 1] not in _MODIFIERS:
            start = index

    end = len(clause) if next_noun is None else last_connective(position, next_noun, position + 1)
    if normal_words := [index for index in range(position, end) if kinds[index] in ("intact", "normal")]:
        end = last_connective(position, normal_words[0], end)  # "a right opacity, the left lung clear"

    text = " ".join(term.text for term in clause[start:end])
    if previous_noun is not None and kinds[boundary] in _RESTATING and not _matching_names(_SIDES, text):
        text += " " + " ".join(_matching_names(_SIDES | _ZONES, _description(clause, previous_noun)))
    return text


def _attributes(description: str, name: str) -> frozenset[str]:
    """Returns the degrees and the zones that a description gives to the finding `name`."""
    if name == DEVICES:  # A device's centimetres are distances, and not sizes.
        return frozenset()
    if name in _ENLARGEMENTS:  # Here "large" is the finding itself, and not its degree.
        return frozenset(_matching_names(_DEGREES, re.sub(r"\blarge\b", "", description)))
    measurement = _MEASUREMENT.search(description)
    degrees = [_measured_degree(measurement)] if measurement else _matching_names(_DEGREES, description)
    return frozenset([*degrees, *_matching_names(_ZONES, description)])


def _measured_degree(measurement: re.Match[str]) -> str:
    """Returns the degree that the longest side of a measurement, such as "4 2 x 2 5 cm", amounts to."""
    longest = max(float(length.replace(" ", ".")) for length in measurement["lengths"].split(" x "))
    millimetres = longest * 10 if measurement["unit"] == "cm" else longest
    if millimetres < 10:
        return "mild"
    return "moderate" if millimetres <= 30 else "severe"


def _matching_names(patterns: dict[str, str], text: str) -> list[str]:
    """Returns the names of the patterns that occur in `text` as whole words."""
    return [name for name, pattern in patterns.items() if re.search(rf"\b({pattern})\b", text)]
