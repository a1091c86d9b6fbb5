"""Chooses the report on which a study's draws agree best, which is minimum Bayes risk decoding.

The likeliest report is the blandest, since a finding can be worded in many ways and each is unlikely. A
finding that enough of the draws state, in whatever words, is one that the model believes.
"""

from collections.abc import Sequence
from typing import NamedTuple

from medreport.data.sentences import join_sentences
from medreport.decoding.config import Search
from medreport.decoding.editing import Editor
from medreport.decoding.sentences import INCIDENTAL, Agreement, Sentence, count_members, read_report, union
from medreport.metrics.diversity import is_repetitive

# An unedited draw keeps this share of its agreement. It wins only where the draws have too few words in
# common to edit each other, as with long and varied reports.
UNEDITED_SHARE = 0.7


class Draw(NamedTuple):
    """One random report."""

    text: str
    cut_off: bool


class _Candidate(NamedTuple):
    """A report that may be chosen."""

    sentences: Sequence[Sentence]
    cut_off: bool
    utility: float

    @property
    def text(self) -> str:
        return join_sentences(sentence.text for sentence in self.sentences)

    @property
    def is_sound(self) -> bool:
        """Whether it is whole, and neither repeats nor contradicts itself."""
        stated = union(sentence.stated for sentence in self.sentences)
        contradicts = any(stated & sentence.denied - sentence.stated for sentence in self.sentences)
        return bool(self.sentences) and not (self.cut_off or contradicts or is_repetitive(self.text))


def find_consensus(draws: Sequence[Draw], search: Search) -> Draw:
    """Returns the sound candidate with the highest utility, or the best of all if none is sound.

    The utility is a candidate's n-gram F-score against the other draws. For each of its findings, it gains
    `findings_weight` × (the share of the draws that state the finding - its `_threshold`).
    """
    reports = [read_report(draw.text, cut_off=draw.cut_off) for draw in draws]
    ngrams = [union(sentence.ngrams for sentence in report) for report in reports]
    agreement = Agreement(ngrams, search.recall_weight)
    votes = count_members(union(sentence.stated for sentence in report) for report in reports)
    margins = {finding: count / len(draws) - _threshold(finding, search) for finding, count in votes.items()}

    def utility(sentences: Sequence[Sentence], source: frozenset[str], share: float) -> float:
        overlap = agreement.score(union(sentence.ngrams for sentence in sentences), source)
        findings = sorted(union(sentence.stated for sentence in sentences))
        return share * overlap + search.findings_weight * sum(margins[finding] for finding in findings)

    candidates = []
    if search.edit:
        editor = Editor(reports, frozenset(finding for finding, margin in margins.items() if margin >= 0))
        for draw, report, source in zip(draws, reports, ngrams, strict=True):
            edited = editor.edit(report)
            candidates.append(_Candidate(edited, draw.cut_off, utility(edited, source, 1.0)))
    share = UNEDITED_SHARE if search.edit else 1.0
    for draw, report, source in zip(draws, reports, ngrams, strict=True):
        candidates.append(_Candidate(report, draw.cut_off, utility(report, source, share)))

    ranked = sorted(candidates, key=lambda candidate: -candidate.utility)
    winner = next((candidate for candidate in ranked if candidate.is_sound), ranked[0])
    return Draw(winner.text, winner.cut_off)


def _threshold(finding: str, search: Search) -> float:
    """Returns the share of the draws from which a finding is believed.

    An incidental one needs half of them, since little is lost by leaving it out.
    """
    return max(0.5, search.state_from) if finding in INCIDENTAL.groupindex else search.state_from
