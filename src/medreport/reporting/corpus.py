"""Describes a data set in numbers (JIMA's Table 1). No word of its reports leaves this file."""

from collections import Counter
from dataclasses import dataclass, field

import pandas as pd

from medreport.metrics.protocols import strict_words
from medreport.reporting.scores import Dataset
from medreport.reporting.table import Cell, Column, Line, Section, Table

_SPLITS = {"train": "Training", "val": "Validation", "test": "Test"}
_COLUMNS = (
    *(Column(name, name.capitalize(), "count") for name in ("studies", "patients", "images", "reports")),
    Column("vocabulary", "Vocabulary", "count"),
    Column("normal", "Normal", "percent"),
    Column("abnormal", "Abnormal", "percent"),
    Column("length", "Length", "words"),
    Column("length_normal", "Length, normal", "words"),
    Column("length_abnormal", "Length, abnormal", "words"),
)


@dataclass
class _Tally:
    studies: int = 0
    images: int = 0
    reports: int = 0
    patients: set[str] = field(default_factory=set)
    words: Counter[str] = field(default_factory=Counter)


class Corpus:
    """Counts by split and by kind of study: normal, abnormal or unknown."""

    def __init__(self, studies: pd.DataFrame) -> None:
        self._tallies: dict[tuple[str, str], _Tally] = {}
        self._sections = studies.attrs.get("sections")
        columns = (studies[name].tolist() for name in ("split", "normal", "patient", "images", "reports"))
        for split, normal, patient, images, reports in zip(*columns, strict=True):
            kind = "unknown" if pd.isna(normal) else "normal" if normal else "abnormal"
            tally = self._tallies.setdefault((split, kind), _Tally())
            tally.studies += 1
            tally.images += len(images)
            tally.reports += len(reports)
            tally.patients.add(patient)
            for report in reports:
                tally.words.update(strict_words(report))

    def frequencies(self) -> dict[str, list[int]]:
        """Counts of the training words, commonest first: in all studies, and in each known kind."""
        words = self._sum("train").words
        ranked = sorted(words, key=lambda word: (-words[word], word))
        kinds = {"all": words} | {kind: self._sum("train", kind).words for kind in ("normal", "abnormal")}
        return {kind: [counts[word] for word in ranked] for kind, counts in kinds.items() if counts}

    def table(self, dataset: Dataset) -> Table | None:
        if not self._tallies:
            return None
        splits = [split for split in _SPLITS if self._sum(split).studies]
        lines = [self._line(split, dataset) for split in [*splits, None]]
        caption = f"Data set {dataset}" + (f", report sections: {self._sections}." if self._sections else ".")
        notes = [
            "Length is the mean number of words in a report, and the vocabulary every different word, "
            "both as the strict protocol reads them: lower-cased and without punctuation."
        ]
        unknown = self._sum(kind="unknown").studies
        gap = (
            f"The data set does not say whether {unknown:,} of its {self._sum().studies:,} studies are "
            "normal. The normal and abnormal columns leave those out."
        )
        title = "JIMA Table 1: data statistics"
        sections = [Section("", lines)]
        return Table(
            "jima_table1", title, caption, _COLUMNS, sections, notes, [gap] if unknown else [], "Split"
        )

    def _sum(self, split: str | None = None, kind: str | None = None) -> _Tally:
        total = _Tally()
        for (its_split, its_kind), tally in self._tallies.items():
            if split in (None, its_split) and kind in (None, its_kind):
                total.studies += tally.studies
                total.images += tally.images
                total.reports += tally.reports
                total.patients |= tally.patients
                total.words.update(tally.words)
        return total

    def _line(self, split: str | None, dataset: Dataset) -> Line:
        whole = self._sum(split)
        values: dict[str, float] = {
            "studies": whole.studies,
            "patients": len(whole.patients),
            "images": whole.images,
            "reports": whole.reports,
            "vocabulary": len(whole.words),
            "length": whole.words.total() / max(whole.reports, 1),
        }
        kinds = {kind: self._sum(split, kind) for kind in ("normal", "abnormal")}
        known = sum(tally.studies for tally in kinds.values())
        for kind, tally in kinds.items():
            if known:
                values[kind] = tally.studies / known
            if tally.reports:
                values[f"length_{kind}"] = tally.words.total() / tally.reports
        cells = {key: Cell(value) for key, value in values.items()}
        return Line(_SPLITS[split] if split else "All", cells, dataset.facts())
