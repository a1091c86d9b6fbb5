"""The rule labeller gives CheXpert's 14 observations for chest X-ray reports in English, with no download.

The package's docstring walks through its steps.
"""

import re
from collections.abc import Iterator, Sequence
from functools import lru_cache

import numpy as np

from medreport.files import digest
from medreport.metrics.labelling.rules.anatomy import resolve_locations
from medreport.metrics.labelling.rules.conditionals import without_explained_signs
from medreport.metrics.labelling.rules.fields import fields_to_statements
from medreport.metrics.labelling.rules.legibility import (
    has_run_on_cue,
    is_about_a_radiograph,
    is_bare_verdict,
    is_one_word_repeated,
    is_refusal,
)
from medreport.metrics.labelling.rules.lexicon import (
    DEVICES,
    chest_phrases,
    read_lists,
    term_phrases,
    to_terms,
)
from medreport.metrics.labelling.rules.negation import (
    ABSENT,
    PRESENT,
    UNCERTAIN,
    Mention,
    judge_findings,
    judge_terms,
)
from medreport.metrics.labelling.rules.preprocess import split_lines, split_sentences
from medreport.metrics.labelling.rules.sections import drop_history, header_kind
from medreport.metrics.labelling.rules.sizes import spell_out_ratio
from medreport.progress import progress

# These are in the order of CheXpert's own files.
OBSERVATIONS = (
    "No Finding",
    "Enlarged Cardiomediastinum",
    "Cardiomegaly",
    "Lung Lesion",
    "Lung Opacity",
    "Edema",
    "Consolidation",
    "Pneumonia",
    "Atelectasis",
    "Pneumothorax",
    "Pleural Effusion",
    "Pleural Other",
    "Fracture",
    DEVICES,
)
_VERSION = 3  # Raise it when a change of code changes labels. The phrase lists have a digest of their own.
_PRIORITY = {None: 0, ABSENT: 1, UNCERTAIN: 2, PRESENT: 3}  # The highest of a finding's verdicts wins.
_LETTERS = re.compile(r"[^\W\d_]+")
_INNER_FULL_STOP = re.compile(r"[.!](?!\d)\W*\w")
_HYPHENATED_AT_MARGIN = re.compile(r"\b([A-Za-z]{2,20})- ?\r?\n ?([A-Za-z]+)")


class RuleLabeller:
    """The `Labeller` that is named `rules`."""

    classes: tuple[str, ...] = OBSERVATIONS
    normal_class: str | None = "No Finding"

    def __init__(self) -> None:
        self.name = f"rules-{_VERSION}-{digest([read_lists('findings'), read_lists('cues')])[:8]}"

    def __call__(self, reports: Sequence[str]) -> np.ndarray:
        """Returns (reports, 14) labels: 1 present, 0 absent, -1 uncertain and NaN unmentioned."""
        reports = [reports] if isinstance(reports, str) else reports
        rows = {report: _label_report(report) for report in progress(set(reports), "Labelling", "reports")}
        return np.array([rows[report] for report in reports], dtype=float).reshape(-1, len(OBSERVATIONS))

    def recognises(self, report: str) -> bool:
        """Returns whether the report is plainly about the chest, and in English."""
        return is_chest_english(report)

    def fits_any_organ(self, report: str) -> bool:
        """Returns whether the report is a bare verdict or finding, which could be of any organ."""
        return fits_any_organ(report)

    def can_read(self, report: str) -> bool:
        """Returns whether the text could be a chest X-ray report in English."""
        return is_readable(report)

    def lacks_full_stops(self, report: str) -> bool:
        """Returns whether the report has lost its full stops, so that a denial reaches a later sentence."""
        if _INNER_FULL_STOP.search(report):
            return False
        return any(has_run_on_cue(to_terms(sentence)) for sentence in report_sentences(report))


def report_sentences(report: str) -> list[str]:
    """Returns a report's tokenised sentences, without the indication and the history."""
    if "\n" in report:
        report = _HYPHENATED_AT_MARGIN.sub(_join_hyphenated, report)
    return drop_history([split_sentences(line) for line in split_lines(report, is_header=header_kind)])


def find_mentions(sentence: str) -> Iterator[Mention]:
    """Yields each observation that a tokenised sentence mentions, with its verdict."""
    if " would " in sentence:
        sentence = without_explained_signs(sentence)
    terms = to_terms(spell_out_ratio(sentence))
    if not any(term.finding for term in terms):
        return
    for statement in fields_to_statements(resolve_locations(terms)):
        for mention in judge_findings(statement):
            if mention.finding == "heart failure":
                yield mention._replace(finding="Edema")
                if mention.verdict != ABSENT:
                    yield mention._replace(finding="Cardiomegaly", verdict=UNCERTAIN)
            else:
                # One phrase may stand for two observations, as "hydropneumothorax" does.
                yield from (mention._replace(finding=name) for name in mention.finding.split(" + "))


def words_with_polarity(sentence: str) -> Iterator[tuple[str, bool]]:
    """Yields each word of a tokenised sentence, and whether it lies outside every denial.

    An empty word follows each clause.
    """
    for term, is_affirmed in judge_terms(to_terms(sentence)):
        yield from ((word, is_affirmed) for word in term.text.split(" "))


def is_chest_english(report: str) -> bool:
    """Returns whether a report has an English phrase for the chest, such as "lungs" or "no effusion"."""
    return _has_chest_phrase(_tokenise_report(report).split())


def fits_any_organ(report: str) -> bool:
    """Returns whether a text is a bare verdict or finding, such as "Normal study" or "Mild edema"."""
    words = _LETTERS.findall(report.lower())
    terms = to_terms(" ".join(words))
    is_all_listed = all(term.kind not in ("word", "organ") for term in terms)
    return is_bare_verdict(words) or (is_all_listed and any(term.finding for term in terms))


@lru_cache(maxsize=100_000)  # Each score asks again, for every shuffle.
def is_readable(report: str) -> bool:
    """Returns whether a text could be a chest X-ray report in English, however short or unusual.

    `is_chest_english` asks more, since it judges a whole data set and must turn down one of knees.
    """
    raw_words = _LETTERS.findall(report.lower())
    if (is_one_word_repeated(raw_words) or is_refusal(report)) and not _mentions_a_finding(report):
        return False
    if _has_chest_phrase(raw_words):  # This settles most reports, and spares undoing their layout.
        return True
    tokenised = _tokenise_report(report)
    words = _LETTERS.findall(tokenised)
    return _has_chest_phrase(words) or is_about_a_radiograph(words, to_terms(tokenised))


def _label_report(report: str) -> list[float]:
    """Returns one report's label for each of `OBSERVATIONS`."""
    sentences = report_sentences(report)
    labels: dict[str, int] = {}
    for sentence in sentences:
        for finding, verdict in _sentence_verdicts(sentence):
            if _PRIORITY[verdict] > _PRIORITY[labels.get(finding)]:
                labels[finding] = verdict
    has_words = any(map(str.isalpha, "".join(sentences)))
    if has_words and all(verdict == ABSENT or finding == DEVICES for finding, verdict in labels.items()):
        labels["No Finding"] = PRESENT
    return [labels.get(name, np.nan) for name in OBSERVATIONS]


@lru_cache(maxsize=100_000)  # Most sentences recur in other reports.
def _sentence_verdicts(sentence: str) -> list[tuple[str, int]]:
    """Returns the observation and the verdict of each mention in a tokenised sentence."""
    return [(mention.finding, mention.verdict) for mention in find_mentions(sentence)]


def _mentions_a_finding(report: str) -> bool:
    return any(map(_sentence_verdicts, report_sentences(report)))


def _has_chest_phrase(words: Sequence[str]) -> bool:
    return any(chest_phrases().meanings(words))


def _tokenise_report(report: str) -> str:
    """Returns all of a report's tokens, its history included, with " . " between the sentences."""
    return " . ".join(split_sentences(" ".join(split_lines(report))))


def _join_hyphenated(halves: re.Match[str]) -> str:
    """Returns a word that was cut at the margin as one word if that is listed, and otherwise as it was."""
    word = halves[1] + halves[2]
    is_listed = next(term_phrases().meanings([word.lower()]))
    return word if is_listed else halves[0]
