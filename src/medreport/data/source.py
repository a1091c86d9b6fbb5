"""Holds the settings of a data set, which are the keys under `datasets.<name>` in params.yaml."""

import codecs
import math
from dataclasses import dataclass, field
from typing import Literal

from medreport.errors import MedreportError
from medreport.settings import Share

# Each format except "auto" is a key of `READERS` in readers/registry.py, which says how to add one.
Format = Literal[
    "auto", "table", "iu_kaggle", "iu_openi", "r2gen", "mimic", "bladder",
    "chexpert_plus", "rexgradient", "padchest_gr", "hub_parquet", "dicom_reports",
    "ultrasound_thyroid", "ultrasound_breast", "ultrasound_liver",
]  # fmt: skip
# A role is what a column of a user's table means.
Role = Literal[
    "id", "patient", "image", "report", "findings", "impression", "view", "split", "date", "normal", "labels",
    "indication", "prior", "time", "order", "line",
]  # fmt: skip


@dataclass(frozen=True)
class Source:
    """The settings that say where a data set lies, what to take from it, and how to split it."""

    path: str | None = None  # This is the data set's folder, table or archive.
    images: str | None = None  # This is the images' folder or archive, if they are not under `path`.
    reports: str | None = None  # This is MIMIC-CXR's report folder or zip, if it is not under `path`.
    split_file: str | None = None  # It imposes a split. The studies that it does not name are skipped.
    format: Format = "auto"
    columns: dict[Role, str] = field(default_factory=dict)  # It names a table's columns: {report: Befund}.
    # For a table of labels without reports, it gives the class of each label: {PTX: Pneumothorax}.
    classes: dict[str, str] = field(default_factory=dict)
    encoding: str | None = None  # A table's encoding is detected if this is null.
    # `auto` takes a table's whole report if it has that column, or else the findings. For CheXpert Plus it
    # takes both sections.
    sections: Literal["auto", "findings", "impression", "both"] = "auto"
    views: Literal["all", "frontal", "lateral"] = "all"
    # `auto` keeps the data's own split, and splits by patient if it has none.
    split_by: Literal["auto", "patient", "date"] = "auto"
    shares: tuple[Share, ...] = (0.7, 0.1, 0.2)  # These are the shares of train, val and test.
    promotion_share: Share = 0.0  # A retrain sets this share of the train and val patients aside.
    date_format: str | None = (
        None  # An example is %d/%m/%Y. If it is null, the dates must settle their order.
    )
    max_lost: Share = 0.05  # This share of the images may be missing or unreadable.
    extra_data: bool = False  # This keeps the studies that `split_file` does not name, as the split `extra`.

    def __post_init__(self) -> None:
        if len(self.shares) != 3 or not math.isclose(sum(self.shares), 1, abs_tol=1e-6):
            raise MedreportError("shares must be three numbers that add up to 1, for train, val and test.")
        if self.split_file and self.split_by != "auto":
            raise MedreportError("split_file and split_by each choose the split. Set only one of them.")
        try:
            codecs.lookup(self.encoding or "utf-8")
        except LookupError:
            raise MedreportError(f"encoding {self.encoding!r} is unknown. Try utf-8 or cp1252.") from None
