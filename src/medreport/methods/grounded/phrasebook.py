"""The English wording of chest X-ray reports: stating or hedging findings, and denying them."""

import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

from medreport.metrics.labelling.rules.attributes import extract_findings

SIDES = ("left", "right", "both")
DEGREES = ("mild", "moderate", "severe")
ZONES = ("upper", "middle", "lower")


class Term(NamedTuple):
    """The wording of one finding."""

    noun: str  # It has its article, if it can be counted.
    denied_by: str  # A normal sentence that matches this pattern contradicts the finding.
    details: tuple[str, ...] = ()  # The sides, degrees and zones that it may be given.


_SIZES = {"mild": "small", "moderate": "moderate-sized", "severe": "large"}  # for countable nouns
_PLURALS = {
    "lung opacity": "lung opacities",
    "area of consolidation": "areas of consolidation",
    "pneumothorax": "pneumothoraces",
}
_LUNG = r"\blungs?\b|parenchym|air ?space|opacit|infiltrat|densit|alveolar|interstitial"
_PLEURA = r"pleura(?!l (effusion|fluid|air))"
_ALL_DETAILS = (*DEGREES, *SIDES, *ZONES)
TERMS = {
    "Enlarged Cardiomediastinum": Term("mediastinal widening", "mediastin", DEGREES),
    "Cardiomegaly": Term("cardiomegaly", "heart|cardi", DEGREES),
    "Lung Lesion": Term("a lung lesion", f"{_LUNG}|nodul|mass|lesion", _ALL_DETAILS),
    "Lung Opacity": Term("a lung opacity", _LUNG, _ALL_DETAILS),
    "Edema": Term("pulmonary edema", f"{_LUNG}|edema|vascul|vessel|congest|failure", DEGREES),
    "Consolidation": Term("an area of consolidation", f"{_LUNG}|consolidat|pneumonia", _ALL_DETAILS),
    "Pneumonia": Term("pneumonia", f"{_LUNG}|consolidat|pneumonia|infect", (*SIDES, *ZONES)),
    "Atelectasis": Term("atelectasis", f"{_LUNG}|atelecta|collapse", _ALL_DETAILS),
    "Pneumothorax": Term(
        "a pneumothorax", f"{_PLEURA}|pneumothora|pleural air|expanded|inflated", (*DEGREES, *SIDES)
    ),
    "Pleural Effusion": Term("a pleural effusion", f"{_PLEURA}|effusion|fluid|costo", (*DEGREES, *SIDES)),
    "Pleural Other": Term("pleural thickening", f"{_PLEURA}|costo", (*DEGREES, *SIDES)),
    "Fracture": Term("a fracture", r"\bbon[ey]|osseous|skelet|\brib|spine|fractur|vertebr|clavic", SIDES),
    "Support Devices": Term("a support device", r"device|tube|\bline|catheter|foreign|hardware", SIDES),
}


class Incidental(NamedTuple):
    """The wording of a finding that CheXpert's classes lack. It takes no side, degree or zone."""

    stated: str
    hedged: str
    denied_by: str  # A normal sentence that matches this pattern contradicts the finding.


_INFLATION = "expanded|inflated|aerated|volume"
# "No acute bony abnormality" leaves room for wear, and "The bones are normal" does not.
_NORMAL_BONES = r"^(?!.*(acute|fractur|intact)).*(\bbon[ey]|osseous|skelet|spine|vertebr)"
INCIDENTALS = {
    "Degenerative Spine": Incidental(
        "There are degenerative changes of the spine.",
        "There may be degenerative changes of the spine.",
        _NORMAL_BONES,
    ),
    "Granuloma": Incidental(
        "There is a calcified granuloma.", "There may be a calcified granuloma.", "granulom|nodul"
    ),
    "Hyperinflation": Incidental(
        "The lungs are hyperinflated.", "The lungs may be hyperinflated.", _INFLATION
    ),
    "Low Lung Volumes": Incidental(
        "There are low lung volumes.", "There may be low lung volumes.", _INFLATION
    ),
    "Tortuous Aorta": Incidental("The aorta is tortuous.", "The aorta may be tortuous.", "aort"),
    "Scoliosis": Incidental(
        "There is scoliosis of the spine.",
        "There may be scoliosis of the spine.",
        _NORMAL_BONES,
    ),
}
OPPOSITES = ("Hyperinflation", "Low Lung Volumes")

# Nobody writes that a tube, or a tortuous aorta, cannot be excluded.
NEVER_WEAKLY_HEDGED = {"Support Devices", *INCIDENTALS}

_OTHER_PARTS = "trachea|diaphragm|soft tissue|abdom|hil(a|um)|aort|adenopathy|free air"
_ANY_PART = "|".join([_OTHER_PARTS, *(term.denied_by for term in TERMS.values())])
_DENIAL = re.compile(r"\b(?:no|neither|without|negative|free of|not (?:enlarged|widened))\b")
_NORMAL_WORDS = {"normal", "normally", "clear", "unremarkable", "intact", "midline", "sharp", "well"}
_VERBS = {"is", "are", "appear", "look", "show", "reveal", "demonstrate"}
# These are the only other words, singular or plural, that a normal sentence has before its first denial.
_NEUTRAL_WORDS = """
    the both and of in for there within limit size contour appearance caliber configuration shape outline
    width overall grossly bilaterally visualized imaged symmetric expanded inflated aerated volume heart
    cardiac cardio cardiomediastinal mediastinal mediastinum silhouette shadow lung pulmonary vascular
    vascularity vasculature vessel marking pleura pleural space surface costophrenic angle hila hilar aorta
    aortic trachea diaphragm bony bone osseous skeletal structure thorax thoracic spine rib soft tissue
    chest film study exam radiograph
""".split()  # noqa: SIM905
_QUALIFIER = re.compile(
    r"\b(with|but|however|except|other\w*|additional|further|left|right|following|after|post|remov\w+)\b"
)


def is_normal(sentence: str) -> bool:
    """Returns whether a sentence does no more than deny things or call them normal."""
    text = sentence.lower().replace("clear of", "clear without")
    head, *denials = _DENIAL.split(text)
    words = re.findall(r"\w+", head)
    allowed = {*_NORMAL_WORDS, *_VERBS, *_NEUTRAL_WORDS}
    if not all({word, word.removesuffix("s")} & allowed for word in words):
        return False
    return bool(denials or _NORMAL_WORDS & set(words)) and not (
        _QUALIFIER.search(text) or extract_findings(text)
    )


def contradicts(sentence: str, finding: str) -> bool:
    """Returns whether a normal sentence contradicts a finding.

    One that names no body part contradicts all, except that "nothing acute" allows an incidental finding.
    """
    text = sentence.lower()
    is_about_everything = "cardiopulmonary" in text or not re.search(_ANY_PART, text)
    if finding in INCIDENTALS:
        is_about_everything &= not re.search("acute|active", text)
    term = TERMS.get(finding) or INCIDENTALS.get(finding)
    return is_about_everything or bool(term and re.search(term.denied_by, text))


def details_of(report: str, finding: str) -> set[str]:
    """Returns the side, degree and zone that a report gives a finding."""
    mentions = [mention for mention in extract_findings(report) if mention.name == finding]
    sides = {mention.side for mention in mentions} - {""}
    if len(sides) > 1:
        sides = {"both"}
    return sides.union(*(mention.attributes for mention in mentions))


def statement(finding: str, details: Collection[str] = ()) -> str:
    """Returns a sentence that states a finding. Of two details that exclude each other, neither is used."""
    if finding in INCIDENTALS:
        return INCIDENTALS[finding].stated
    side, degree, zone = (_sole_detail(details, choices) for choices in (SIDES, DEGREES, ZONES))
    verb = "is"
    noun = TERMS[finding].noun
    if countable := re.fullmatch("an? (.*)", noun):
        singular = countable[1]
        size = _SIZES.get(degree, "")
        if side == "both":
            verb = "are"
            noun = f"{size} {_PLURALS.get(singular, f'{singular}s')}".strip()
        elif size:
            noun = f"a {size} {singular}"
    elif degree:
        noun = f"{degree} {noun}"
    return f"There {verb} {noun} {_location(side, zone)}".strip() + "."


def hedge(finding: str) -> str:
    """Returns a sentence which says that the finding may be there."""
    return INCIDENTALS[finding].hedged if finding in INCIDENTALS else f"There may be {TERMS[finding].noun}."


def weak_hedge(findings: Sequence[str]) -> str:
    """Returns one sentence which says that the findings cannot be excluded."""
    *first, last = (TERMS[finding].noun for finding in findings)
    listed = f"{', '.join(first)} and {last}" if first else last
    return f"{listed} cannot be excluded.".capitalize()


def _sole_detail(details: Collection[str], choices: Sequence[str]) -> str:
    """Returns the one of `choices` that is among `details`, or "" if none or several are."""
    found = [choice for choice in choices if choice in details]
    return found[0] if len(found) == 1 else ""


def _location(side: str, zone: str) -> str:
    """Returns the words that say where a finding lies. The side, the zone or both may be empty."""
    if side == "both":
        return f"in the {zone} zones bilaterally" if zone else "on both sides"
    if side:
        return f"in the {side} {zone} zone" if zone else f"on the {side}"
    return f"in the {zone} zone" if zone else ""
