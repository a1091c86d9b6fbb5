"""How chest X-ray reports in English state or hedge each of CheXpert's findings, and call the rest normal."""

import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

from medreport.metrics.labelling.attributes import findings_of

SIDES, DEGREES = ("left", "right", "both"), ("mild", "moderate", "severe")
ZONES = ("upper", "middle", "lower")


class Term(NamedTuple):
    noun: str  # with its article, if it can be counted
    denied_by: str  # a normal sentence that matches this cannot stand beside the finding
    details: tuple[str, ...] = ()  # what may be said of it


_SIZES = {"mild": "small", "severe": "large"}  # of what can be counted
_LUNG = r"\blungs?\b|parenchym|air ?space|opacit|infiltrat|densit|alveolar|interstitial"
_PLEURA = r"pleura(?!l (effusion|fluid|air))"
_PLACED = (*DEGREES, *SIDES, *ZONES)
TERMS = {
    "Enlarged Cardiomediastinum": Term("mediastinal widening", "mediastin", DEGREES),
    "Cardiomegaly": Term("cardiomegaly", "heart|cardi", DEGREES),
    "Lung Lesion": Term("a lung lesion", f"{_LUNG}|nodul|mass|lesion", _PLACED),
    "Lung Opacity": Term("a lung opacity", _LUNG, _PLACED),
    "Edema": Term("pulmonary edema", f"{_LUNG}|edema|vascul|vessel|congest|failure", DEGREES),
    "Consolidation": Term("an area of consolidation", f"{_LUNG}|consolidat|pneumonia", _PLACED),
    "Pneumonia": Term("pneumonia", f"{_LUNG}|consolidat|pneumonia|infect", (*SIDES, *ZONES)),
    "Atelectasis": Term("atelectasis", f"{_LUNG}|atelecta|collapse", _PLACED),
    "Pneumothorax": Term(
        "a pneumothorax", f"{_PLEURA}|pneumothora|pleural air|expanded|inflated", (*DEGREES, *SIDES)
    ),
    "Pleural Effusion": Term("a pleural effusion", f"{_PLEURA}|effusion|fluid|costo", (*DEGREES, *SIDES)),
    "Pleural Other": Term("pleural thickening", f"{_PLEURA}|costo", (*DEGREES, *SIDES)),
    "Fracture": Term("a fracture", r"\bbon[ey]|osseous|skelet|\brib|spine|fractur|vertebr|clavic", SIDES),
    "Support Devices": Term("a support device", r"device|tube|\bline|catheter|foreign|hardware", SIDES),
}

OBVIOUS = {"Support Devices"}  # nobody writes that a tube cannot be excluded

_OTHER_PARTS = "trachea|diaphragm|soft tissue|abdom|hil(a|um)|aort|adenopathy|free air"
_ANY_PART = "|".join([_OTHER_PARTS, *(term.denied_by for term in TERMS.values())])
_DENIAL = re.compile(r"\b(?:no|not|neither|without|negative|free of)\b")
_SOUND = r"\b(normal(ly)?|clear|unremarkable|intact|midline|sharp|well[- ](aerated|expanded|inflated))\b"
_DENIES = r"^$|\b(is|are|appears?|shows?|reveals?|demonstrates?)$"
_RESERVATION = re.compile(
    r"\b(with|but|however|except|other(wise)?|remainder|left|right|upper limits?|borderline|top|high|mild\w*"
    r"|low|age|hyper\w+|tortuo\w+|degenerat\w+|calcif\w+|granulom\w+|scolio\w+|spondyl\w+|elevat\w+)\b"
)


def is_normal(sentence: str) -> bool:
    """Whether it only denies things or calls them normal."""
    text = sentence.lower()
    head = _DENIAL.split(text)[0].strip()
    return bool(re.search(f"{_SOUND}|{_DENIES}", head)) and not (
        _RESERVATION.search(text) or findings_of(text)
    )


def goes_against(sentence: str, finding: str) -> bool:
    """Of a normal sentence. One that names no part of the chest calls all of it normal."""
    text = sentence.lower()
    general = "cardiopulmonary" in text or not re.search(_ANY_PART, text)
    return general or bool(re.search(TERMS[finding].denied_by, text))


def details_of(report: str, finding: str) -> set[str]:
    """The side, degree and zone that a report gives a finding."""
    mentions = [each for each in findings_of(report) if each.name == finding]
    sides = {each.side for each in mentions} - {""}
    return set(sides if len(sides) < 2 else ["both"]).union(*(each.attributes for each in mentions))


def statement(finding: str, details: Collection[str] = ()) -> str:
    """Of two details that exclude each other, neither is said."""
    side, degree, zone = (_only(details, kind) for kind in (SIDES, DEGREES, ZONES))
    noun = TERMS[finding].noun
    if degree and noun.startswith(("a ", "an ")):
        noun = f"a {_SIZES.get(degree, degree)} {noun.split(' ', 1)[1]}"
    elif degree:
        noun = f"{degree} {noun}"
    places = {"": ("", "in the {} zone"), "both": ("on both sides", "in the {} zones bilaterally")}
    place = places.get(side, (f"on the {side}", f"in the {side} {{}} zone"))[bool(zone)].format(zone)
    return f"There is {noun} {place}".strip() + "."


def suspicion(finding: str) -> str:
    return f"There may be {TERMS[finding].noun}."


def reservation(findings: Sequence[str]) -> str:
    """The weaker hedge, in one sentence."""
    *first, last = (TERMS[finding].noun for finding in findings)
    return f"{' and '.join(filter(None, [', '.join(first), last]))} cannot be excluded.".capitalize()


def _only(details: Collection[str], kind: Sequence[str]) -> str:
    found = [detail for detail in kind if detail in details]
    return found[0] if len(found) == 1 else ""
