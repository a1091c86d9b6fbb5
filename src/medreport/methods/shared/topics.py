"""The finding graph's 20 topics and their organs (Zhang et al., AAAI 2020). The words for them are ours."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Self

import numpy as np

from medreport.methods.shared.terms import cooccurrence, mentions_of, mine_tags, tag_matrix
from medreport.metrics.labelling.rules.labeller import find_mentions, is_chest_english, report_sentences
from medreport.metrics.labelling.rules.negation import ABSENT

# Each topic has an organ, and the prefixes of the terms that name it. A trailing space ends a word.
TOPICS: dict[str, tuple[str, tuple[str, ...]]] = {
    "cardiomegaly": ("heart", ("cardiomegal",)),
    "hernia": ("mediastinum", ("hernia",)),
    "calcinosis": ("mediastinum", ("calcinosis", "calcifi")),
    "emphysema": ("lung", ("emphysem",)),
    "pneumonia": ("lung", ("pneumonia", "infiltrat", "consolidat")),
    "edema": ("lung", ("edema", "oedema")),
    "atelectasis": ("lung", ("atelecta",)),
    "cicatrix": ("lung", ("cicatri", "scar")),
    "opacity": ("lung", ("opaci",)),
    "lesion": ("lung", ("lesion", "nodul", "mass ", "masses")),
    "airspace disease": ("airspace", ("airspace disease",)),
    "hypoinflation": ("airspace", ("hypoinflat", "low lung", "low volume")),
    "effusion": ("pleura", ("effusion",)),
    "thickening": ("pleura", ("thickening",)),
    "pneumothorax": ("pleura", ("pneumothora",)),
    "fracture": ("bone", ("fractur",)),
    "scoliosis": ("spine", ("scolio", "degenerat")),
    "foreign object": ("", ("catheter", "tube ", "tubes", "device", "pacemaker")),
    "other finding": ("", ()),
    "normal": ("", ()),
}
_LUNG_PREFIXES = tuple(
    prefix for organ, prefixes in TOPICS.values() if organ in ("lung", "airspace") for prefix in prefixes
)
# Each organ has the prefixes of the terms that name it.
ORGANS = {
    "heart": ("heart", "cardi"),
    "mediastinum": ("mediastin", "aort", "hila", "hilu", "hernia", "trachea"),
    "lung": ("lung", "pulmonary", "lobe", "airspace", "granulom", *_LUNG_PREFIXES),
    "airspace": ("airspace",),
    "pleura": ("pleura", "effusion", "pneumothora", "costophrenic"),
    "bone": ("bon", "osse", "rib", "fractur", "skelet"),
    "spine": ("spin", "vertebr", "scolio", "spondyl", "degenerat"),
}
# This gives the topic of each CheXpert class that has one.
TOPIC_OF_CLASS = {
    "No Finding": "normal",
    "Cardiomegaly": "cardiomegaly",
    "Lung Lesion": "lesion",
    "Lung Opacity": "opacity",
    "Edema": "edema",
    "Pneumonia": "pneumonia",
    "Atelectasis": "atelectasis",
    "Pneumothorax": "pneumothorax",
    "Pleural Effusion": "effusion",
    "Pleural Other": "thickening",
    "Fracture": "fracture",
    "Support Devices": "foreign object",
}
TOPIC_COUNT = len(TOPICS)
NORMAL_TOPIC = list(TOPICS).index("normal")
TAG_NEIGHBOURS = 3  # A tag that stands in for a topic is joined to this many others.
_MAX_CHECKED_REPORTS = 500  # This many reports decide whether the data are of the chest.


@dataclass(frozen=True)
class Topics:
    """A graph's topics: the chest's if `tags` is None, and otherwise those tags."""

    tags: list[str] | None = None

    @classmethod
    def from_reports(cls, reports: Sequence[str]) -> Self:
        """Returns the chest's topics for English chest reports, and the commonest tags for any others."""
        checked = reports[:: math.ceil(len(reports) / _MAX_CHECKED_REPORTS)]
        if np.mean(list(map(is_chest_english, checked))) > 0.5:
            return cls()
        return cls(mine_tags(reports, TOPIC_COUNT))

    def label(self, reports: Sequence[str]) -> np.ndarray:
        """Returns (reports, 20): whether each report has each topic."""
        if self.tags is None:
            return np.array(list(map(_chest_topics, reports)), bool).reshape(-1, TOPIC_COUNT)
        return np.pad(tag_matrix(reports, self.tags), ((0, 0), (0, TOPIC_COUNT - len(self.tags))))

    def edges(self, reports: Sequence[str] = ()) -> np.ndarray:
        """Returns the (21, 21) adjacency matrix, with self-loops. The first node is global, and joins all.

        Chest topics are joined if they share an organ, and tags if `reports` often have them together.
        """
        if self.tags is None:
            organs = np.array([organ or topic for topic, (organ, _) in TOPICS.items()])
            edges = organs[:, None] == organs
        else:
            counts = cooccurrence(self.label(reports), TOPIC_COUNT)
            nearest = np.argsort(-counts, kind="stable")[:, :TAG_NEIGHBOURS]
            edges = np.eye(TOPIC_COUNT, dtype=bool)
            np.put_along_axis(edges, nearest, np.take_along_axis(counts, nearest, 1) > 0, 1)
            edges = edges | edges.T | np.eye(TOPIC_COUNT, dtype=bool)
        return np.pad(edges, (1, 0), constant_values=True)


def _chest_topics(report: str) -> list[bool]:
    """Returns whether a report has each of `TOPICS`."""
    finding_words = frozenset().union(*map(_finding_words, report_sentences(report)))
    terms = finding_words | {term for term, affirmed in mentions_of(report) if affirmed}
    named = [any(f"{term} ".startswith(prefixes) for term in terms) for _, prefixes in TOPICS.values()][:-2]
    has_other_finding = bool(finding_words) and not any(named)
    is_normal = not (finding_words or any(named))
    return [*named, has_other_finding, is_normal]


@lru_cache(maxsize=2**16)
def _finding_words(sentence: str) -> frozenset[str]:
    """Returns the words of the rule labeller's findings: "cardiomegaly" for "the heart is enlarged"."""
    findings = {finding.lower() for _, _, finding, verdict in find_mentions(sentence) if verdict != ABSENT}
    return frozenset(word for finding in findings for word in finding.split())
