"""Reads a template's fields, such as "Effusion: none", as the statements that they stand for."""

from collections.abc import Iterator

from medreport.metrics.labelling.terms import BACKWARD, FORWARD, JOINS, NOUNS, PLACES, Term, until

_ASPECTS = {"aspect", "abnormality"}
_THINGS = {*_ASPECTS, *NOUNS, *PLACES}
_CUES = {"gone", "doubtful", *FORWARD, *BACKWARD}
_PARTS = ("colon", "dash", "bar")
_ANSWERS = {
    **dict.fromkeys(("denies", "denied", "gone", "removed", "normal", "intact"), "denies"),
    **dict.fromkeys(("doubts", "doubted", "doubtful", "unsure", "borderline"), "doubts"),
    "supposed": "supposes",
}
_AFFIRMING = {"yes", "likely", "opener", "still", "stays", "affirms", "large", "increased"}


def statements(sentence: list[Term]) -> Iterator[list[Term]]:
    """The sentence cut at its colons, dashes and bars, with each answer applied to the name before it."""
    if not any(term.kind in _PARTS for term in sentence):
        yield sentence
        return
    parts = list(_parts(sentence))
    carried: list[Term] = []
    for at, (part, end) in enumerate(parts):
        kinds = {term.kind for term in part}
        value = parts[at + 1][0] if end else []
        if not end:
            yield carried + part
        elif ("finding" in kinds or {"large", "structure"} <= kinds) and not _CUES & kinds:
            yield carried + _answered(part, value, colon=end == "colon")
        elif (
            "finding" not in kinds and bool(_CUES & kinds) != ("structure" in kinds) and not _ASPECTS & kinds
        ):
            answer = at and parts[at - 1][1] and any(term.finding for term in parts[at - 1][0])
            if "structure" in kinds or not (PLACES & kinds or answer):
                carried += [*part, Term("colon")]  # "Heart: enlarged", "No sign of: edema"
                continue
        else:
            yield carried + part
        carried = []


def _parts(sentence: list[Term]) -> Iterator[tuple[list[Term], str]]:
    """Each run of terms, with the kind of mark that ends it, or "" where no value follows."""
    part: list[Term] = []
    opened = ""
    for at, term in enumerate(sentence):
        if term.kind == "dash" and _is_hyphen(sentence[max(at - 1, 0) : at + 2]):
            continue
        if term.kind not in _PARTS:
            part.append(term)
            continue
        if opened and not any(each.kind in _THINGS or each.kind in _CUES for each in part[-3:]):
            continue  # "Effusion: left: none"
        if opened == term.kind == "colon":  # fields on one line: the value ends where the next name starts
            name = len(part) - 1
            while name > 1 and part[name - 1].kind in ("and", "or") and part[name - 2].kind in _THINGS:
                name -= 2
            yield part[:name], ""
            part = part[name:]
        yield part, term.kind
        part, opened = [], term.kind
    yield part, ""


def _is_hyphen(around: list[Term]) -> bool:
    """Tokenised text has spaces in "right - sided"."""
    before, after = around[0].kind, around[-1].kind
    return before not in _THINGS - PLACES and (after in ("word", "finding") or before in ("opener", "side"))


def _answered(name: list[Term], value: list[Term], *, colon: bool) -> list[Term]:
    """A field's name, under the cue that its value amounts to."""
    kinds = [term.kind for term in value]
    if any(term.kind == "there" or term.kind in _AFFIRMING - {"yes"} for term in name):
        bare = kinds in (["denies"], ["gone"], ["denied"], ["removed"], ["gone", "word"])
        return [Term("ended"), *name] if bare else name
    if colon and not value:
        return []
    if restated := {term.finding for term in value if term.kind in NOUNS} & {
        term.finding for term in name
    } - {""}:
        return [term for term in name if term.finding not in restated and not colon]
    first = until(kinds, {"stop", "with", "open", *JOINS})
    answer = next((kind for kind in first if kind in _ANSWERS or kind in _AFFIRMING), "")
    if colon and name[-1].finding == "Lung Opacity" and answer == "denies" and "finding" in first:
        return []  # a heading over its kinds: "Opacities: no consolidation"
    about_another = {"finding", "aspect"} if colon else _THINGS - {"zone"}
    if (
        answer not in _ANSWERS
        or about_another.intersection(first)
        or {"opener", "side"} <= set(kinds[len(first) :])
    ):
        return name
    return [each for term in name if term.kind == "finding" for each in (Term(_ANSWERS[answer]), term)]
