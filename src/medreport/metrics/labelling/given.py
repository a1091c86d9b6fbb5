"""Lets a study's given labels stand in for its reference report, so that the usual scorer can use them.

Such a reference reads "labels[Atelectasis=1; Edema=0]". It names every class that the data labels, so a file
of predictions with these references can be scored and compared by itself.
"""

import re
from collections.abc import Sequence

import numpy as np

from medreport.errors import MedreportError
from medreport.metrics.labelling.base import Labeller, readable_mask, unpunctuated_mask

_REFERENCE = re.compile(r"labels\[((?:[^=;]+=-?[01]; )*[^=;]+=-?[01])\]")


def labels_as_reference(classes: Sequence[str], labels: np.ndarray) -> str:
    """Returns the reference that stands for one study's labels. A class whose label is NaN is not named."""
    marks = [f"{cls}={label:.0f}" for cls, label in zip(classes, labels, strict=True) if np.isfinite(label)]
    return f"labels[{'; '.join(marks)}]"


def are_labels(references: Sequence[str]) -> bool:
    """Returns whether all the references stand for labels."""
    return bool(references) and all(map(_REFERENCE.fullmatch, references))


class GivenLabels:
    """A labeller that reads such references, and passes reports on to another labeller.

    Its classes are only those that the references name, so a class that is not labelled is never scored.
    """

    def __init__(self, labeller: Labeller, references: Sequence[str]) -> None:
        self._labeller = labeller
        named, *others = {frozenset(_parse(text)) for text in set(references)}
        if others or not named <= set(labeller.classes):
            raise MedreportError(
                f"The references' labels must all be for the same classes, which {labeller.name} must have. "
                "Use the labeller that `medreport evaluate` was given."
            )
        self._columns = [column for column, cls in enumerate(labeller.classes) if cls in named]
        self.classes = tuple(labeller.classes[column] for column in self._columns)
        self.normal_class = labeller.normal_class if labeller.normal_class in self.classes else None
        self.name = f"{labeller.name},given={len(self.classes)}"

    def __call__(self, reports: Sequence[str]) -> np.ndarray:
        """Returns (reports, classes) labels: those that a reference gives, or else the other labeller's."""
        reports = [reports] if isinstance(reports, str) else reports
        rows = {
            text: [marks[cls] for cls in self.classes] for text in set(reports) if (marks := _parse(text))
        }
        if texts := [text for text in dict.fromkeys(reports) if text not in rows]:
            rows.update(zip(texts, self._labeller(texts)[:, self._columns], strict=True))
        return np.array([rows[text] for text in reports], dtype=float).reshape(-1, len(self.classes))

    def can_read(self, report: str) -> bool:
        """Returns whether the text gives labels, or is a report that the other labeller can read."""
        return bool(_parse(report) or readable_mask(self._labeller, [report])[0])

    def lacks_full_stops(self, report: str) -> bool:
        """Returns whether the text is a report that the other labeller would misread for want of them."""
        return not _parse(report) and bool(unpunctuated_mask(self._labeller, [report])[0])


def _parse(text: str) -> dict[str, int]:
    """Returns the label of each class that a reference names. It is empty for any other text."""
    match = _REFERENCE.fullmatch(text)
    return (
        {cls: int(label) for cls, label in re.findall(r"([^=;\s][^=;]*)=(-?\d)", match[1])} if match else {}
    )
