"""Removes what only explains a sign: "blunting would indicate an effusion" reports neither of the two."""

import re

from medreport.metrics.labelling.rules.lexicon import to_terms

_EXPLANATION = re.compile(
    r"(?:^|(?<=[;,:] )|(?<=whereas ))"
    r"(?:if [^,;]{1,200} ,(?: then)? (?:this|that|it) |(?P<subject>(?:\w+ ){1,12}?))"
    r"would (?:\w+ly )?(?:indicate|mean|imply|signify|suggest|represent|signal|confirm|point to"
    r"|be (?:a sign|indicative|suggestive|diagnostic) of)\b(?:(?! ;| but | however | , and | and there ).)*"
)
# Textbooks explain findings by these signs, some of which the labeller takes for the findings themselves.
_SIGNS = re.compile(
    r"\b(?:the (?:presence|absence|loss|appearance) of|(?:of|in|at|under|above|below) the"
    r"|blunt(?:ing|ed)|pleural (?:line|edge)|(?:kerley(?: b)?|septal) lines|air bronchograms?|meniscus)\b"
)
# What has a side, a course or a word that points to it has been seen, as in "which would suggest".
_SEEN = re.compile(
    r"\b(?:the|this|these|that|those|it|they|which|there|is|are|and|but|findings?|appearances?|left|right"
    r"|bi\w+(?:al|ar)|new|persistent|increas\w+|worsening|stable|mild|minimal|slight)\b"
)


def without_explained_signs(sentence: str) -> str:
    """Returns a tokenised sentence without the clauses that say what an unseen sign would mean."""

    def remove_unless_seen(match: re.Match[str]) -> str:
        subject = " ".join(_SIGNS.sub("", match["subject"] or "").split())
        is_seen = _SEEN.search(subject) or (subject and any(term.finding for term in to_terms(subject)))
        return match[0] if is_seen else ""

    return _EXPLANATION.sub(remove_unless_seen, sentence).strip()
