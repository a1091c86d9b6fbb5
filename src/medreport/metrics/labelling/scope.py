"""Decides, for one sentence, which findings it affirms, denies or doubts.

A sentence arrives as one `Term` per phrase or unlisted word; the kinds are the lists of cues.toml. It is cut
into clauses, and no cue reaches out of its clause.
"""

from collections.abc import Iterator
from typing import NamedTuple

PRESENT, ABSENT, UNCERTAIN = 1, 0, -1
DEVICES = "Support Devices"


class Term(NamedTuple):
    kind: str
    finding: str = ""


_JOINS = {"comma", "and"}
_VERBS = {"verb", "stays", "there"}
_SIZES = {"large": PRESENT, "borderline": UNCERTAIN, "normal": ABSENT}
_FORWARD = {"denies", "removes", "doubts", "supposes", "affirms"}
_BACKWARD = {"denied", "removed", "doubted"}
_NOUNS = {"finding", "structure"}
# Bounds the look around each term, so that text without full stops costs linear time.
_REACH = 40


def verdicts(sentence: list[Term]) -> Iterator[tuple[str, int]]:
    """Each finding that the sentence mentions, with PRESENT, ABSENT or UNCERTAIN."""
    for clause in _clauses(sentence):
        kinds = _directed([term.kind for term in clause])
        cues = _forward_cues(kinds)
        for at, kind in enumerate(kinds):
            if kind == "finding":
                found, stated = [clause[at].finding], PRESENT
            elif kind in _SIZES:
                found, stated = [clause[each].finding for each in _measured(kinds, at)], _SIZES[kind]
            else:
                continue
            for finding in filter(None, found):
                verdict = _verdict(kinds, at, cues[at], stated, device=finding == DEVICES)
                if verdict is not None:
                    yield finding, verdict


def _verdict(kinds: list[str], at: int, before: str, stated: int, *, device: bool) -> int | None:
    after = _backward_cue(kinds, at)
    if before == "supposes":
        return None
    if stated == ABSENT:
        return PRESENT if kinds[max(at - 2, 0) : at] == ["verb", "denies"] else ABSENT
    if after == "doubted":
        return UNCERTAIN
    if before == "denies" or after == "denied" or (device and (before == "removes" or after == "removed")):
        return ABSENT
    if kinds[at] == "finding" and _is_called_normal(kinds, at):
        return ABSENT
    if kinds[at - 1 : at + 1] == ["borderline", "finding"]:
        return UNCERTAIN
    if before == "doubts" or (before != "affirms" and not device and _is_alternative(kinds, at)):
        return UNCERTAIN
    return stated


def _clauses(sentence: list[Term]) -> Iterator[list[Term]]:
    kinds = [term.kind for term in sentence]
    start, has_verb = 0, False
    for at, kind in enumerate(kinds):
        if kind in ("stop", "there") or (kind in _JOINS and _starts_clause(kinds, at, has_verb)):
            if kind == "there" and "supposes" in kinds[max(at - 1, 0) : at]:  # "if there is"
                continue
            yield sentence[start:at]
            start, has_verb = at + 1, False
        has_verb |= kind in _VERBS
    yield sentence[start:]


def _starts_clause(kinds: list[str], join: int, has_verb: bool) -> bool:
    """Whether a comma or "and" is followed by a subject with its own verb, and not by more of a list."""
    denial = "denies" in kinds[max(join - _REACH, 0) : join]
    subject = False
    for kind in kinds[join + 1 : join + _REACH]:
        if kind in ("verb", "stays"):
            return subject and (has_verb or (kind == "stays" and denial))
        if kind in ("or", "stop", "there", "relative") or (kind == "comma" and not has_verb):
            return False
        if kind in _JOINS and denial:
            return False  # the list goes on, and a later join may start the clause
        subject |= kind in _NOUNS
    return False


def _directed(kinds: list[str]) -> list[str]:
    """Turn the cues that can point either way forwards or backwards."""
    kinds = list(kinds)
    for at, kind in enumerate(kinds):
        if kind in ("gone", "doubtful"):
            ahead = _until(kinds[at + 1 : at + _REACH], {"with", "relative", "verb", *_JOINS})
            after_verb = "verb" in kinds[max(at - 2, 0) : at] and "opener" not in kinds[at - 1 : at]
            forwards = bool(_NOUNS.intersection(ahead)) or not (after_verb or not ahead)
            if kind == "gone":
                kinds[at] = "denies" if forwards and not after_verb else "denied"
            else:
                kinds[at] = "doubts" if forwards else "doubted"
        elif kind == "denies" and kinds[at - 1 : at + 2] == ["colon", "denies"]:
            kinds[at] = "denied"  # "effusion: no"
    return kinds


def _forward_cues(kinds: list[str]) -> list[str]:
    """The cue that governs each term from its left, or ""."""
    cues, cue = [], ""
    for at, kind in enumerate(kinds):
        if kind in _FORWARD:
            # A doubt inside a denial or a question is part of it: "no opacity to suggest pneumonia".
            inside = cue in ("denies", "supposes") and kinds[at - 1] not in _JOINS
            if not (inside and (kind == "doubts" or cue == "supposes")):
                cue = kind
        elif cue and _ends_scope(kinds, at, cue):
            cue = ""
        cues.append(cue)
    return cues


def _ends_scope(kinds: list[str], at: int, cue: str) -> bool:
    kind = kinds[at]
    if kinds[at - 1 : at + 3] == ["finding", "opener", "structure", "verb"]:
        return True  # a lost full stop: "no effusion the heart is enlarged"
    if kind == "relative":
        return cue != "denies" or kinds[at - 1] == "comma"
    if kind != "with" and kind not in _JOINS:
        return False
    rest = _until(kinds[at + 1 : at + _REACH], {"with", "relative", *_FORWARD})
    in_list = "or" in rest
    opens = bool(rest) and rest[0] in ("opener", "article", "structure", "verb", "normal", "borderline")
    if kind == "with":  # "no mass with cavitation or effusion" is still one denial
        return opens or not (in_list and cue == "denies")
    return not in_list and (kind == "comma" if cue == "supposes" else opens)


def _backward_cue(kinds: list[str], at: int) -> str:
    """The cue that governs a term from its right, or ""."""
    comma = nouns = False
    for kind in kinds[at + 1 : at + _REACH]:
        if kind in _BACKWARD:
            # Past a comma, a cue has its own subject unless "and" or "or" closed a list.
            return "" if comma and nouns else kind
        if kind in _FORWARD or kind in ("with", "stays"):
            return ""
        if kind == "comma":
            comma, nouns = True, False
        elif kind in ("and", "or"):
            comma = False
        nouns |= kind == "finding"
    return ""


def _is_called_normal(kinds: list[str], at: int) -> bool:
    """As in "the interstitial markings are within normal limits"."""
    rest = _until(kinds[at + 1 : at + 7], {"with", *_JOINS, *_FORWARD})
    return rest[:1] == ["verb"] and "normal" in rest and not _NOUNS.intersection(rest)


def _is_alternative(kinds: list[str], at: int) -> bool:
    """Whether a finding is one side of "atelectasis or scarring"."""
    ends = {"with", "relative", "finding", "neutral", "large", *_JOINS, *_VERBS, *_FORWARD}
    left, right = kinds[max(at - 4, 0) : at][::-1], kinds[at + 1 : at + 3]
    if "versus" in _until(left, ends) or "versus" in _until(right, ends):
        return True
    return kinds[at] == "finding" and (right[:1] == ["or"] or _follows_or(left))


def _follows_or(left: list[str]) -> bool:
    near = _until(left, {"finding", *_JOINS, *_VERBS})
    return "or" in near and left[len(near) : len(near) + 1] == ["finding"] and near[-1] == "or"


def _measured(kinds: list[str], size: int) -> list[int]:
    """The places of the structures that a size word describes."""
    ahead = _until(kinds[size + 1 : size + 7], {"with", "relative", *_JOINS, *_VERBS, *_FORWARD, *_SIZES})
    nouns = [at for at, kind in enumerate(ahead, size + 1) if kind in _NOUNS]
    if nouns:  # "enlarged heart and mediastinum"
        if "finding" in kinds[nouns[0] : nouns[0] + 2]:  # "large mediastinal mass"
            return []
        rest = _until(kinds[nouns[0] + 1 : nouns[0] + 5], {"with", "finding", "comma", *_FORWARD})
        if rest[:1] == ["and"] and "structure" in rest[:3] and not {*_VERBS, *_SIZES}.intersection(rest):
            return [nouns[0], nouns[0] + 1 + rest.index("structure")]
        return nouns[:1]
    if ahead[:1] == ["word"] and {"article", "with"}.intersection(kinds[max(size - 2, 0) : size]):
        return []  # "displaced by a large goiter"
    found: list[int] = []  # "the heart and mediastinum are enlarged"
    for at in range(size - 1, max(size - _REACH, -1), -1):
        kind = kinds[at]
        if kind == "finding" or (found and (kind in _SIZES or kind in _VERBS or kind == "with")):
            break
        if kind == "structure":
            if found and not {"or", *_JOINS}.intersection(kinds[at : found[-1]]):
                continue  # "mediastinal vessels are prominent" is about the vessels
            found.append(at)
    return found


def _until(kinds: list[str], ends: set[str]) -> list[str]:
    for at, kind in enumerate(kinds):
        if kind in ends:
            return kinds[:at]
    return kinds
