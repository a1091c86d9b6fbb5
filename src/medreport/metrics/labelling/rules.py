"""The rule labeller: CheXpert's 14 observations from chest X-ray reports in English, with no download."""

import tomllib
from collections.abc import Iterator, Sequence
from functools import cache
from importlib.resources import files
from typing import Any

import numpy as np

from medreport.files import digest
from medreport.metrics.labelling.phrases import Phrases, sentences
from medreport.metrics.labelling.scope import ABSENT, DEVICES, PRESENT, UNCERTAIN, Term, verdicts

# In the order of CheXpert's own files.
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
_VERSION = 1  # raise it when a change of code changes labels; the phrase lists sign themselves
_STRENGTH = {None: 0, ABSENT: 1, UNCERTAIN: 2, PRESENT: 3}
_WORD = Term("word")


class RuleLabeller:
    classes: tuple[str, ...] = OBSERVATIONS
    normal_class: str | None = "No Finding"

    def __init__(self) -> None:
        self.name = f"rules-{_VERSION}-{digest([_lists('findings'), _lists('cues')])[:8]}"

    def __call__(self, reports: Sequence[str]) -> np.ndarray:
        rows = {report: _label(report) for report in set(reports)}
        return np.array([rows[report] for report in reports], dtype=float).reshape(-1, len(OBSERVATIONS))

    def recognises(self, report: str) -> bool:
        return is_chest_english(report)


def is_chest_english(report: str) -> bool:
    return any(_chest_phrases().find(" . ".join(sentences(report)).split()))


def _label(report: str) -> list[float]:
    read = _without_history(sentences(report))
    found: dict[str, int] = {}
    for sentence in read:
        for finding, verdict in _read(sentence):
            if _STRENGTH[verdict] > _STRENGTH[found.get(finding)]:
                found[finding] = verdict
    if read and all(verdict == ABSENT or finding == DEVICES for finding, verdict in found.items()):
        found["No Finding"] = PRESENT
    return [found.get(name, np.nan) for name in OBSERVATIONS]


def _read(sentence: str) -> Iterator[tuple[str, int]]:
    for finding, verdict in verdicts([term or _WORD for term in _terms().find(sentence.split())]):
        if finding != "heart failure":
            yield from ((name, verdict) for name in finding.split(" + "))
            continue
        yield "Edema", verdict
        if verdict != ABSENT:
            yield "Cardiomegaly", UNCERTAIN


def _without_history(report: list[str]) -> list[str]:
    """Drop each indication or history: up to the next header or, where none follows, its first sentence."""
    kept: list[str] = []
    held: list[str] | None = None
    for sentence in report:
        for header, text in _sections(sentence):
            if header:
                held = [] if header == "skipped" else None
            if text:
                (kept if held is None else held).append(text)
    return kept + (held or [])[1:]


def _sections(sentence: str) -> Iterator[tuple[str | None, str]]:
    """A sentence cut at its headers, each part with the kind of the header that opens it."""
    if ":" not in sentence:
        yield None, sentence
        return
    words, header, start = sentence.split(), None, 0
    for at, word in enumerate(words):
        if word == ":" and (kind := list(_headers().find(words[max(at - 3, 0) : at + 1]))[-1]):
            yield header, " ".join(words[start:at])
            header, start = kind, at + 1
    yield header, " ".join(words[start:])


@cache
def _lists(name: str) -> dict[str, Any]:
    return tomllib.loads(files(__package__).joinpath(f"{name}.toml").read_text(encoding="utf-8"))


@cache
def _terms() -> Phrases[Term]:
    lists = _lists("findings")
    findings = lists["findings"] | {"other": lists["other"], "heart failure": lists["heart_failure"]}
    return Phrases(
        [
            (_WORD, lists["unrelated"]),
            *((Term("finding", name), patterns) for name, patterns in findings.items()),
            *((Term("structure", name), patterns) for name, patterns in lists["structures"].items()),
            *((Term(kind), patterns) for kind, patterns in (lists["sizes"] | _lists("cues")["cues"]).items()),
        ]
    )


@cache
def _headers() -> Phrases[str]:
    headers = _lists("cues")["headers"]
    return Phrases((kind, [f"{each} :" for each in patterns]) for kind, patterns in headers.items())


@cache
def _chest_phrases() -> Phrases[bool]:
    return Phrases([(True, _lists("findings")["recognised"])])
