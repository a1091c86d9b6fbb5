"""Matches the labels of studies that have no reports to a labeller's classes."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from medreport.data.sentences import join_with_and
from medreport.errors import MedreportError
from medreport.settings import unknown

# These two keys of a studies table's `attrs` are set only if its studies have labels alone.
LABEL_NAMES = "label_names"  # the data's own name for each thing that it labels
CLASS_NAMES = "class_names"  # the classes that the user gave to some of those names at ingest
UNCERTAIN_LABELS = "uncertain_labels"  # This column lists the labels that are marked -1, with "|" between.
NO_CLASS = "none"  # A label that the user maps to this is left out.

# These are CheXpert's classes, each with its other names in CheXpert's test set and in NIH ChestX-ray14.
_OTHER_NAMES = {
    "No Finding": ("No Findings", "Normal"),
    "Enlarged Cardiomediastinum": (),
    "Cardiomegaly": (),
    "Lung Lesion": ("Nodule", "Mass"),
    "Lung Opacity": ("Airspace Opacity", "Infiltration", "Infiltrate"),
    "Edema": (),
    "Consolidation": (),
    "Pneumonia": (),
    "Atelectasis": (),
    "Pneumothorax": (),
    "Pleural Effusion": ("Effusion",),
    "Pleural Other": ("Pleural Thickening",),
    "Fracture": (),
    "Support Devices": (),
}
KNOWN_NAMES = {name: cls for cls, names in _OTHER_NAMES.items() for name in (cls, *names)}
_MAX_LISTED_NAMES = 20


class StudyLabels(NamedTuple):
    """The labels of some studies, in a labeller's classes."""

    values: np.ndarray  # (studies, classes): 1 present, 0 absent, -1 uncertain, and NaN if never labelled
    notes: list[str]  # They say which labels were renamed or left out.


def has_labels_alone(studies: pd.DataFrame) -> bool:
    """Returns whether a studies table has labels and no reports."""
    return LABEL_NAMES in studies.attrs


def require_reports(studies: pd.DataFrame) -> None:
    """Refuses to train a report generator on studies that have labels alone."""
    if has_labels_alone(studies):
        raise MedreportError(
            "These studies have labels and no reports, so no model can learn to write from them. Use them "
            "with `medreport evaluate`, or as `train.outside_data`. If a column does hold reports, name it "
            "with `columns: {report: NAME}` in params.yaml, or with --column report=NAME."
        )


def match_classes(names: Sequence[str], classes: Sequence[str], chosen: Mapping[str, str]) -> dict[str, str]:
    """Returns the class of each of the data's `names` that has one. The `chosen` classes come first."""
    by_key = {name_key(name): cls for name, cls in KNOWN_NAMES.items() if cls in classes}
    by_key |= {name_key(cls): cls for cls in classes}
    overrides = {}
    for name, cls in chosen.items():
        if name_key(cls) not in (*by_key, NO_CLASS):
            raise unknown("class in --classes:", cls, [*classes, NO_CLASS])
        overrides[name_key(name)] = by_key.get(name_key(cls), "")
    by_key |= overrides
    return {name: match for name in names if (match := by_key.get(name_key(name)))}


def check_chosen_names(chosen: Mapping[str, str], names: Sequence[str]) -> None:
    """Refuses a class for a label that is not among the data's `names`, since it is probably misspelt."""
    if chosen and not names:
        raise MedreportError("--classes is for studies with labels alone, or for boxes. These have reports.")
    keys = set(map(name_key, names))
    for name in chosen:
        if name_key(name) not in keys:
            raise unknown("label in --classes:", name, names[:_MAX_LISTED_NAMES])


def study_labels(
    studies: pd.DataFrame, classes: Sequence[str], chosen: Mapping[str, str] | None = None
) -> StudyLabels:
    """Returns the labels of studies that have labels alone. `chosen` maps the data's names to `classes`."""
    names = studies.attrs[LABEL_NAMES]
    class_of = match_classes(names, classes, {**studies.attrs[CLASS_NAMES], **(chosen or {})})
    if not class_of:
        raise MedreportError(
            f"None of the data's labels ({', '.join(names[:_MAX_LISTED_NAMES])}) is one of the labeller's "
            f"classes ({', '.join(classes)}). Map them with --classes LABEL=CLASS."
        )
    column_of = {name: list(classes).index(cls) for name, cls in class_of.items()}
    values = np.full((len(studies), len(classes)), np.nan)
    values[:, list(column_of.values())] = 0
    uncertain_cells = studies.get(UNCERTAIN_LABELS, [""] * len(studies))
    for row, present, uncertain in zip(values, studies["labels"], uncertain_cells, strict=True):
        row[[column_of[name] for name in uncertain.split("|") if name in column_of]] = -1
        row[[column_of[name] for name in present if name in column_of]] = 1
    return StudyLabels(values, _notes(names, classes, class_of))


def name_key(name: str) -> str:
    """Returns a label's name without its case, spaces and punctuation. A number keeps its sign and point."""
    return re.sub(r"[\s_]|[-.](?!\d)", "", unicodedata.normalize("NFKC", name).casefold())


def _notes(names: Sequence[str], classes: Sequence[str], class_of: Mapping[str, str]) -> list[str]:
    """Returns sentences on the labels that were renamed, and on those and the classes that are left out."""
    notes = []
    if renamed := [f"{name} as {cls}" for name, cls in class_of.items() if name_key(name) != name_key(cls)]:
        notes.append(f"Labels that count as another class: {join_with_and(renamed)}.")
    if unmatched := [name for name in names if name not in class_of]:
        listed = join_with_and(unmatched[:_MAX_LISTED_NAMES])
        notes.append(
            f"Labels that match no class, and so count as none of the scored ones (see --classes): {listed}."
        )
    if unlabelled := [cls for cls in classes if cls not in class_of.values()]:
        listed = join_with_and(unlabelled)
        notes.append(f"Classes that are left out, since the data does not label them: {listed}.")
    return notes
