"""Reads six findings that radiologists often report and CheXpert's classes lack, such as a granuloma."""

import re
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from medreport.metrics.labelling.rules.labeller import report_sentences, words_with_polarity

_SPINE = r"(spin(e|al)|vertebra\w*|disc|disk|end ?plates?|thoracolumbar)"
_WEAR = r"(degenerat\w+|arthrit\w+|spur\w*|djd)"
_AORTA = r"aort(a|ic)"
_WINDING = r"(tortu\w+|unfold\w+|uncoil\w+|\becta(tic|sia))"
# Each pattern is sought in a sentence from which the denied words have been taken out.
_PATTERNS = {
    "Degenerative Spine": rf"{_WEAR}.*\b{_SPINE}|\b{_SPINE}.*{_WEAR}|spondylo[st]\w+|hyperostosis|\bdish\b"
    r"|^(?!.*(shoulder|humer|clavic|joint)).*osteophyt",
    "Granuloma": r"granulom|(?<!non )\bcalcified (\w+ ){0,4}nodule",
    "Hyperinflation": r"(hyper|over) ?(inflat|expan|aerat)|(large|increased|high) lung volume",
    "Low Lung Volumes": r"\b(low|diminished|decreased|reduced) (\w+ )?volume(?! (pleural|effusion|pneumo))"
    r"|volumes? (\w+ ){1,3}low\b"
    r"|(hypo|under) ?(inflat|ventilat|aerat)|(poor|shallow|limited) inspirat",
    "Tortuous Aorta": rf"{_WINDING}.*{_AORTA}|{_AORTA}.*{_WINDING}",
    "Scoliosis": rf"scolio|(dextro|levo) ?(curv|convex)|curvature.*\b{_SPINE}|\b{_SPINE}.*curvature",
}
INCIDENTAL_FINDINGS = tuple(_PATTERNS)


def incidental_findings(reports: Sequence[str]) -> np.ndarray:
    """Returns (reports, 6) flags: which of `INCIDENTAL_FINDINGS` each report states or suspects."""
    found = np.zeros((len(reports), len(_PATTERNS)), dtype=bool)
    for row, report in zip(found, reports, strict=True):
        for sentence in report_sentences(report):
            row |= _findings_in(sentence)
    return found


@lru_cache(maxsize=100_000)  # Most sentences recur in other reports.
def _findings_in(sentence: str) -> tuple[bool, ...]:
    """Returns whether a tokenised sentence has each finding."""
    affirmed = " ".join(word for word, is_affirmed in words_with_polarity(sentence) if word and is_affirmed)
    return tuple(bool(re.search(pattern, affirmed)) for pattern in _PATTERNS.values())
