"""Sets aside a finding's word that is said of something else: a lesion in the humerus, a fractured wire."""

from medreport.metrics.labelling.terms import DEVICES, JOINS, Term, Worded, until, words_of

_ELSEWHERE = {"bone", "organ", "artefact", "hardware"}
_ENDS = {"finding", "stop", "with", "there", "near", "bar", "aspect", *JOINS}
_LINKS = {"in", "definite", "over"}
_ANYWHERE = ("Lung", "Edema", "Pleural Effusion", "Atelectasis", "Pneumonia")
_NEAR = 14  # terms


def placed(sentence: list[Term]) -> list[Term]:
    if not any(term.kind in _ELSEWHERE or term.finding == "Fracture" for term in sentence):
        return sentence
    kinds = ["hardware" if term.finding == DEVICES else term.kind for term in sentence]
    return [_placed(term, kinds, at) if term.kind == "finding" else term for at, term in enumerate(sentence)]


def _placed(term: Term, kinds: list[str], at: int) -> Term:
    behind = until(kinds[max(at - _NEAR, 0) : at][::-1], {"or", "over", *_ENDS})
    ahead = until(kinds[at + 1 : at + _NEAR], {"colon", *_ENDS})
    if term.finding == "Fracture":
        around = [
            kind for kind in behind + until(ahead, {"verb", "stays", "or"}) if kind in ("hardware", "bone")
        ]
        return Term("word") if around[:1] == ["hardware"] and "bone" not in ahead[:2] else term
    if not term.finding.startswith(_ANYWHERE):
        return term
    if term.finding.startswith("Lung"):
        said = until(kinds[at + 1 : at + 2 * _NEAR], {"finding", "stop", "with", "and", "denies", "doubts"})
        if "artefact" in said + behind[:3] and not {"or", "versus", "doubtful"}.intersection(said):
            return Term("word")
    if {"lung", "zone"}.intersection(behind + ahead):
        return term
    linked = ahead[len(until(ahead, _LINKS)) :] or ahead[:1]
    # What projects over a bone is most often in the lung.
    if {"bone", "organ"}.intersection(behind) or "organ" in linked or "bone" in until(linked, {"over"}):
        return (
            Term("word")
            if term.finding == "Lung Opacity"
            else Worded.of(Term("finding", "other"), words_of(term))
        )
    return term
