"""Reads from R2Gen's annotation.json what a checkpoint does not hold: its words, and its training studies."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

import pandas as pd

from medreport.data.readers.r2gen import as_strings, entries, is_annotation
from medreport.errors import MedreportError
from medreport.metrics.protocols import UNKNOWN, r2gen_vocabulary

# The authors' two word thresholds, for IU X-Ray and for MIMIC-CXR, each with its length limit.
MAX_LENGTH_BY_MIN_COUNT = {3: 60, 10: 100}


@dataclass(frozen=True)
class Annotation:
    """The entries of an annotation file. MIMIC-CXR's has one for each image, and its words count as often."""

    path: Path
    entries: pd.DataFrame  # with the columns `id`, `split`, `reports` and `images`

    @classmethod
    def read(cls, path: Path) -> Self:
        """Reads the file, and raises `MedreportError` unless it has training reports."""
        if not path.is_file():
            raise MedreportError(f"There is no file {path}.")
        rows = [
            (study, split, as_strings(entry.get("report")), as_strings(entry.get("image_path")))
            for split, study, entry in (entries(path) if is_annotation(path) else ())
        ]
        annotation = cls(path, pd.DataFrame(rows, columns=["id", "split", "reports", "images"]))
        if not any(annotation.training["reports"]):
            raise MedreportError(
                f"{path} is not R2Gen's annotation.json, which has a list `train` of entries with a `report`."
            )
        return annotation

    @property
    def training(self) -> pd.DataFrame:
        """The entries of the training split."""
        return self.entries[self.entries["split"] == "train"]

    @property
    def has_two_views(self) -> bool:
        """Whether every training entry has two images or more, as in IU X-Ray's file."""
        return all(len(images) >= 2 for images in self.training["images"])

    def find_words(self, count: int, min_count: int | None) -> tuple[list[str], int]:
        """Returns a model's `count` words in the order of the authors' ids, and their threshold.

        Without `min_count`, only the authors' two thresholds are tried. Some threshold gives nearly any
        count, and would so let the wrong file pass.
        """
        reports = [report for reports in self.training["reports"] for report in reports]
        failures = []
        for threshold in MAX_LENGTH_BY_MIN_COUNT if min_count is None else [min_count]:
            words = sorted({UNKNOWN, *r2gen_vocabulary(reports, threshold)})
            if len(words) == count:
                return words, threshold
            failures.append(f"{len(words):,} at a threshold of {threshold}")
        raise MedreportError(
            f"The checkpoint has {count:,} words, and {self.path} gives {' and '.join(failures)}. Name the "
            "annotation file that the model was trained on, or give its threshold with --min-count."
        )
