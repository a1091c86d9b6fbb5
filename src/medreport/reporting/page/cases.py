"""The page's case studies, which show the findings that each report states correctly, misses or invents."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd
from PIL import Image

from medreport.data.burned_in import BURNED_IN, shareable_picture
from medreport.data.images import ImageError
from medreport.data.sentences import split_sentences
from medreport.data.views import reading_order
from medreport.files import digest
from medreport.metrics.clinical import positive_mask
from medreport.metrics.labellers import Labeller
from medreport.metrics.protocols import strict_words
from medreport.reporting.offline.document import thumbnail_uri
from medreport.reporting.page.ranking import experiment_label
from medreport.reporting.table import ExperimentInfo

log = logging.getLogger(__name__)

OVERLAY_SIZE = 256  # This and the next are the longest side, in pixels.
_IMAGE_SIZE = 384
_MAX_VIEWS = 3
_ABNORMAL_PER_NORMAL = 2


class ShownStudy(NamedTuple):
    """A study that was drawn for the page, with its images loaded."""

    id: str
    kind: str  # This is "normal", "abnormal", or empty if that is unknown.
    references: list[str]
    views: list[str]
    images: list[Image.Image]  # Frontal ones come first. There are none if one cannot be read.
    left_out: bool = False  # A placeholder stands in for an image that must not be passed on.


class Overlay(NamedTuple):
    """A generated report, with the Grad-CAM picture of the whole and of each sentence."""

    report: str
    whole: Image.Image
    by_sentence: list[Image.Image]


class Sentence(NamedTuple):
    """A sentence of a reference or of a generated report."""

    text: str
    mark: str  # This is "finding" in a reference, "correct" or "invented" in a report, or empty.
    overlay: str = ""  # This is the URI of its Grad-CAM picture.


@dataclass(frozen=True)
class ShownReport:
    """A generated report, with the labels of the experiments that generated it."""

    authors: list[str]
    sentences: list[Sentence]
    findings: list[tuple[str, str]]  # Each has "correct", "missed" or "invented", and then the class.
    overlay: str = ""  # This is the URI of its Grad-CAM picture.
    regenerated: str = ""  # This is the report that `overlay` explains, if that is not the scored one.


@dataclass(frozen=True)
class Case:
    """A study as the page shows it: its images, its references and every experiment's report."""

    id: str
    kind: str
    images: list[tuple[str, str]]  # Each has its view and its URI.
    references: list[list[Sentence]]
    findings: list[str]  # These are the true ones.
    featured: list[ShownReport]
    others: list[ShownReport]


class Cases(NamedTuple):
    """The page's cases, with what it says about how they were made."""

    cases: list[Case]
    seed: int  # It seeded the draw of the studies.
    run_seed: int  # The reports are those of this training seed.
    labeller: str


class FindingMarker:
    """Marks the findings in reports as the clinical scores read them, except the class for "normal"."""

    def __init__(self, labeller: Labeller | None, uncertain: Literal["negative", "positive"]) -> None:
        self._labeller = labeller
        self._uncertain = uncertain

    def findings(self, texts: Sequence[str]) -> list[set[str]]:
        """Returns the findings that each text states. Without a labeller there are none."""
        if self._labeller is None or not texts:
            return [set() for _ in texts]
        classes = np.array(self._labeller.classes)
        is_positive = positive_mask(self._labeller(texts), self._uncertain)  # (texts, classes)
        return [set(classes[row].tolist()) - {self._labeller.normal_class} for row in is_positive]

    def true_findings(self, references: Sequence[str]) -> set[str]:
        """Returns the findings that at least half of a study's references state."""
        votes = Counter(name for findings in self.findings(references) for name in findings)
        return {name for name, count in votes.items() if 2 * count >= len(references)}

    def mark_sentences(self, text: str, marks: Mapping[str, set[str]]) -> list[Sentence]:
        """Splits a text into sentences. Each gets the first of `marks` that has a finding which it states."""
        texts = split_sentences(text)
        return [
            Sentence(sentence, next((mark for mark, names in marks.items() if names & stated), ""))
            for sentence, stated in zip(texts, self.findings(texts), strict=True)
        ]


def choose_studies(studies: pd.DataFrame, count: int, seed: int) -> list[ShownStudy]:
    """Draws `count` studies in a seeded order: two not known to be normal, one normal, and so on."""
    shuffled = studies.iloc[np.argsort([digest([seed, study]) for study in studies["id"]])]
    normal = shuffled["normal"].fillna(False).to_numpy(bool)
    # The other studies take the positions 1, 2, 3, ... and the normal ones 2.5, 4.5, ...
    positions = np.where(normal, normal.cumsum() * _ABNORMAL_PER_NORMAL + 0.5, (~normal).cumsum())
    return [_load_study(record) for record in shuffled.iloc[np.argsort(positions)[:count]].to_dict("records")]


def build_case(
    study: ShownStudy,
    reports: Mapping[ExperimentInfo, str],
    featured: Mapping[ExperimentInfo, Overlay | None],
    marker: FindingMarker,
) -> Case:
    """Returns a study's case, given each experiment's report.

    Experiments that are not `featured` share one entry if they generated the same words.
    """
    truth = marker.true_findings(study.references)
    others: dict[str, list[ExperimentInfo]] = {}
    for experiment, text in reports.items():
        if experiment not in featured:
            others.setdefault(" ".join(split_sentences(text)), []).append(experiment)
    uris = [thumbnail_uri(image, _IMAGE_SIZE) for image in study.images]
    return Case(
        id=study.id,
        kind=study.kind,
        images=list(zip(study.views, uris, strict=True)),
        references=[marker.mark_sentences(text, {"finding": truth}) for text in study.references],
        findings=sorted(truth),
        featured=[
            _add_overlay(_mark_report([author], reports[author], truth, marker), reports[author], overlay)
            for author, overlay in featured.items()
        ],
        others=[_mark_report(authors, reports[authors[0]], truth, marker) for authors in others.values()],
    )


def _load_study(record: Mapping[Any, Any]) -> ShownStudy:
    """Loads the images of one row of the studies table, and warns of any that cannot be shown."""
    kind = ""
    if not pd.isna(record["normal"]):
        kind = "normal" if record["normal"] else "abnormal"
    order = reading_order(record["views"])[:_MAX_VIEWS]
    try:
        pictures = [shareable_picture(Path(record["images"][index])) for index in order]
    except ImageError as error:  # Its message holds the path, which may name a patient.
        log.warning("A case is shown without its images (%s). Restore them, or ingest again.", error.reason)
        return ShownStudy(record["id"], kind, record["reports"], views=[], images=[])
    if left_out := any(picture.left_out for picture in pictures):
        log.warning("An image is left out of a case, since %s. The page marks it.", BURNED_IN)
    views = [record["views"][index] for index in order]
    images = [picture.image for picture in pictures]
    return ShownStudy(record["id"], kind, record["reports"], views, images, left_out)


def _mark_report(
    authors: list[ExperimentInfo], text: str, truth: set[str], marker: FindingMarker
) -> ShownReport:
    """Returns a generated report with its findings and sentences marked against the true findings."""
    (stated,) = marker.findings([text])
    marks = {"correct": stated & truth, "missed": truth - stated, "invented": stated - truth}
    return ShownReport(
        authors=[experiment_label(author) for author in authors],
        sentences=marker.mark_sentences(text, {mark: marks[mark] for mark in ("invented", "correct")}),
        findings=[(mark, name) for mark, names in marks.items() for name in sorted(names)],
    )


def _add_overlay(report: ShownReport, text: str, overlay: Overlay | None) -> ShownReport:
    """Returns `report` with its Grad-CAM pictures. Sentences get theirs only if `overlay` explains `text`."""
    if overlay is None:
        return report
    report = replace(report, overlay=thumbnail_uri(overlay.whole, OVERLAY_SIZE))
    # Scored reports come from half-precision cached features, so a near tie in the search can fall otherwise.
    has_same_words = strict_words(overlay.report) == strict_words(text)
    if not has_same_words or len(overlay.by_sentence) != len(report.sentences):
        return replace(report, regenerated=overlay.report)
    explained = [
        sentence._replace(overlay=thumbnail_uri(picture, OVERLAY_SIZE))
        for sentence, picture in zip(report.sentences, overlay.by_sentence, strict=True)
    ]
    return replace(report, sentences=explained)
