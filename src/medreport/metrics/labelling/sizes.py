"""Finds what a word for size describes: the heart and the mediastinum are findings only by their size."""

import re

from medreport.metrics.labelling.terms import FORWARD, JOINS, NOUNS, PLACES, REACH, VERBS, until

_SIZES = {"large", "borderline", "normal"}
_THINGS = {"structure", *PLACES} - {"zone"}
_ANOTHER = {"word", "in", "the", "lung"}  # after "the heart is large", a comma has been lost
# On words parted by single spaces, where 0.62 is "0 62".
_RATIO = re.compile(
    r"\b(?:ctr|cardio ?thoracic (?:ratio|index))"
    r"(?: (?:is|of|at|measures|measuring|about|approximately|[:(|-]))*"
    r" (?:(?P<heart>\d{2,3})(?: \d)? [/:] (?P<chest>\d{2,3})|(?:0 )?(?P<share>[3-8]\d?))\b"
)


def ratio_in_words(sentence: str) -> str:
    """A cardiothoracic ratio over one half is a large heart."""

    def word(ratio: re.Match[str]) -> str:
        share = ratio["share"]
        large = float(f"0.{share}") > 0.5 if share else 2 * int(ratio["heart"]) > int(ratio["chest"])
        return "ctr is enlarged" if large else "ctr is normal"

    return _RATIO.sub(word, sentence) if "ctr" in sentence or "thoracic" in sentence else sentence


def is_size(kinds: list[str], at: int) -> bool:
    """Whether "increased" is said of a structure, as in "heart size is increased"."""
    if things := [kind for kind in kinds[at + 1 : at + 3] if kind in NOUNS or kind in PLACES]:
        return things[0] == "structure"
    return "structure" in until(kinds[max(at - 5, 0) : at][::-1], {"finding", "with", *PLACES, *JOINS})


def measured(kinds: list[str], size: int) -> list[int]:
    """The places of the structures that a size word describes."""
    ahead = until(kinds[size + 1 : size + 7], {"with", "relative", "near", *JOINS, *VERBS, *FORWARD, *_SIZES})
    if "verb" in kinds[max(size - 2, 0) : size] and ahead[:1] not in (["structure"], ["definite"]):
        ahead = until(ahead, _ANOTHER) if "structure" in kinds[max(size - 4, 0) : size] else ahead
    if nouns := [at for at, kind in enumerate(ahead, size + 1) if kind in _THINGS or kind == "finding"]:
        if "finding" in kinds[nouns[0] : nouns[0] + 2]:  # "large mediastinal mass"
            return []
        rest = until(kinds[nouns[0] + 1 : nouns[0] + 5], {"with", "finding", "comma", *FORWARD})
        if rest[:1] == ["and"] and "structure" in rest[:3] and not {*VERBS, *_SIZES}.intersection(rest):
            return [nouns[0], nouns[0] + 1 + rest.index("structure")]  # "enlarged heart and mediastinum"
        return nouns[:1]
    if ahead[:1] in (["word"], ["side"], ["zone"]) and {"article", "with"}.intersection(
        kinds[max(size - 2, 0) : size]
    ):
        return []  # "displaced by a large goiter"
    found: list[int] = []  # "the heart and mediastinum are enlarged"
    for at in range(size - 1, max(size - REACH, -1), -1):
        kind = kinds[at]
        if kind == "finding" or (found and (kind in _SIZES or kind in VERBS or kind == "with")):
            break
        if found and kind == "still" and kinds[at + 1] in JOINS:
            break  # "heart stable, aorta enlarged"
        if kind in _THINGS:
            if found and not {"or", *JOINS}.intersection(kinds[at : found[-1]]):
                continue  # "mediastinal vessels are prominent" is about the vessels
            found.append(at)
    return found
