"""Finds text that the chest X-ray labellers would misread: refusals, other subjects, lost full stops."""

import re
from collections.abc import Sequence

from medreport.data.languages import FOREIGN_WORDS
from medreport.metrics.labelling.rules.lexicon import FORWARD_CUES, NOUNS, PLACES, VERBS, Term, take_until


def _word_set(text: str) -> frozenset[str]:
    return frozenset(text.split())


# These are words for a radiograph that the labeller's own lists have no use for.
_RADIOGRAPH_WORDS = _word_set(
    """thorax thoracic cardiothoracic paraspinal hemithorax airway airways bronchi bronchus bronchial
    peribronchial carina fissure sulcus sulci tissue tissues granulomatous degenerative arthritic
    spondylosis scoliosis kyphosis curvature osteopenia demineralization hyperinflation hyperinflated
    hyperexpansion hyperexpanded hypoinflation volumes aeration sternotomy thoracotomy cabg clip clips
    postsurgical postoperative radiograph radiographs radiographic radiographically xray"""
)
# A verdict among nothing but these words, such as "Normal study" or "No interval change", is a report.
_VERDICTS = _word_set("normal unremarkable negative clear stable unchanged nad wnl nil none")
# These are a verdict only together: "no" by itself says nothing.
_DENIALS = _word_set("no nothing without")
_DENIABLE = _word_set(
    """acute active significant new change changes abnormal abnormality abnormalities finding findings disease
    process pathology"""
)
_VERDICT_VOCABULARY = (_VERDICTS | _DENIALS | _DENIABLE) | _word_set(
    """not focal gross definite interval evidence impression conclusion study exam examination film films
    image images imaging view views x ray xr cxr pa ap lateral frontal portable appearance appearances within
    limits for age of the a an is are was there this and or otherwise essentially grossly since from prior
    previous compared to seen identified detected demonstrated noted found"""
)
_NOTHING_ACUTE = re.compile(
    r"\b(?:no|without|negative for) (?:\w+ ){0,3}(?:acute|active|significant change)\b"
)
# A radiologist, too, writes "I cannot see" and "I cannot exclude".
_REFUSAL = re.compile(
    r"\b(?:sorry|apologi[sz]e|as an ai|language model|please (?:provide|upload|attach|share|consult)"
    r"|i(?:'m| am)? (?:can ?not|can't|won't|will not|unable to|not able to|do(?: not|n't) have)"
    r"(?! (?:\w+ly )?(?:see|identify|exclude|rule out)))\b"
)
_CLAUSE_END = re.compile(r"[.!?;\n]|\b(?:but|however)\b")
_PUNCTUATION = {"comma", "colon", "dash", "bar", "open", "stop"}
# Inside one sentence, one of these stands between any two things that a denial or a doubt covers.
_CONNECTIVES = {
    "and",
    "or",
    "versus",
    "with",
    "in",
    "definite",
    "over",
    "near",
    "relative",
    "likely",
    "neutral",
}
_CONNECTIVES |= _PUNCTUATION | FORWARD_CUES
_CUES = {"denies", "ended", "doubts", "supposes"}
_MAX_UNPUNCTUATED_TERMS = 15


def is_about_a_radiograph(words: Sequence[str], terms: Sequence[Term]) -> bool:
    """Returns whether a text with none of the plainest words for the chest is still a report in English.

    `words` are its lower-case words, and `terms` its terms.
    """
    if not words or not all(map(str.isascii, words)) or FOREIGN_WORDS.intersection(words):
        return False
    if any(term.finding or term.kind in NOUNS | PLACES for term in terms) or _RADIOGRAPH_WORDS.intersection(
        words
    ):
        return True
    return is_bare_verdict(words) or bool(_NOTHING_ACUTE.search(" ".join(words)))


def is_bare_verdict(words: Sequence[str]) -> bool:
    """Returns whether a text only gives a verdict, as "Normal study" and "No interval change" do."""
    if not _VERDICT_VOCABULARY.issuperset(words):
        return False
    if _VERDICTS.intersection(words):
        return True
    return bool(_DENIALS.intersection(words) and _DENIABLE.intersection(words))


def is_one_word_repeated(words: Sequence[str]) -> bool:
    """Returns whether a text says one word several times, and nothing else."""
    return len(words) > 1 and all(word == words[0] for word in words)


def is_refusal(report: str) -> bool:
    """Returns whether a text declines to report, as a language model may, and gives no verdict."""
    text = report.lower().replace("’", "'")
    if not _REFUSAL.search(text):
        return False
    other_clauses = [clause for clause in _CLAUSE_END.split(text) if not _REFUSAL.search(clause)]
    return not _VERDICTS.intersection(re.findall("[a-z]+", " ".join(other_clauses)))


def has_run_on_cue(terms: Sequence[Term]) -> bool:
    """Returns whether a denial or a doubt reaches from one finding to another with no word that joins them.

    That is what a lost full stop looks like, as in "no effusion pulmonary edema". So is a denial in a
    stretch that is too long to be one sentence. A list that "or" closes has lost only its commas.
    """
    cue = last_finding = ""
    unpunctuated = 0
    for index, term in enumerate(terms):
        unpunctuated = 0 if term.kind in _PUNCTUATION else unpunctuated + 1
        if cue == "denies" and unpunctuated > _MAX_UNPUNCTUATED_TERMS:
            return True
        if term.kind in NOUNS and term.finding:
            if cue and last_finding not in ("", term.finding) and not _is_in_or_list(terms, index):
                return True
            last_finding = term.finding
        elif _is_unnamed_finding(terms, index):
            last_finding = term.kind
        elif term.kind in _CONNECTIVES:
            last_finding = ""
        if term.kind in _CUES:
            cue = term.kind
        elif term.kind == "stop":
            cue = ""
    return False


def _is_unnamed_finding(terms: Sequence[Term], index: int) -> bool:
    """Returns True for "abnormality" and "process", but not for "tension" in "tension pneumothorax"."""
    if terms[index].kind == "aspect":
        return not any(term.finding for term in terms[index + 1 : index + 2])
    return terms[index].kind == "abnormality"


def _is_in_or_list(terms: Sequence[Term], index: int) -> bool:
    """Returns whether "or" follows the term before another statement begins."""
    ahead = [term.kind for term in terms[index : index + _MAX_UNPUNCTUATED_TERMS]]
    return "or" in take_until(ahead, {"stop"} | VERBS | FORWARD_CUES)
