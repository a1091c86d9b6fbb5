"""Keeps each patient in one part of a given split, and warns of any leakage that cannot be ruled out.

Everything here goes by `Study.patient`, as `patients.group_patients` has set it.
"""

import logging
from collections import Counter
from collections.abc import Sequence

from medreport.data.problem_lists import Problem, ProblemLists
from medreport.data.readers.base import Reading, Study
from medreport.data.source import Source
from medreport.data.splits import PROMOTION, overlapping_studies
from medreport.data.studies import EXTRA_SPLIT, SPLITS
from medreport.errors import MedreportError

log = logging.getLogger(__name__)

EXTRA_SKIP_REASON = "not in the split file, and its patient has a split"


def keep_earliest_split(reading: Reading) -> None:
    """Skips the studies of a split by date whose patient has one in an earlier split."""
    for study in overlapping_studies(reading.kept, SPLITS):
        study.skip_reason = "patient already seen in an earlier split"


def keep_held_out_split(reading: Reading, lists: ProblemLists) -> None:
    """Skips the training studies of held-out patients, and the validation studies of test patients.

    A published split stays whole, since its scores could otherwise not be compared with the papers'.
    """
    studies = reading.kept
    copies = []
    for study in overlapping_studies(studies, ("test", "val", "train", EXTRA_SPLIT)):
        if study.split == EXTRA_SPLIT:
            study.skip_reason = EXTRA_SKIP_REASON
        elif not reading.published:
            study.skip_reason = "patient or image also in a held-out split"
            copies.append(study)
    if not copies:
        return
    pointer = _list_overlap(copies, studies, lists)
    advice = f"{pointer} `split_by: patient` makes a new split that keeps every study."
    if any(s.split == "train" for s in copies) and not any(s.split == "train" for s in reading.kept):
        raise MedreportError(f"Every training study has its patient or an image in val or test. {advice}")
    log.warning(
        "Studies left out, since their patient or an image is also in a held-out split: %d. %s",
        len(copies),
        advice,
    )


def leakage_notes(reading: Reading, source: Source, lists: ProblemLists, ignored_headers: int) -> list[str]:
    """Returns the sentences on leakage that must stand under every table of scores. They hold counts only."""
    notes = [*_overlap_notes(reading, lists), *_unknown_patient_notes(reading, source)]
    if ignored_headers:
        notes.append(
            f"The DICOM PatientID of {ignored_headers:,} studies was ignored as a placeholder, because too "
            "many of them share it."
        )
    return notes


def _overlap_notes(reading: Reading, lists: ProblemLists) -> list[str]:
    """Returns a sentence for each part of a published split that shares patients with another."""
    studies = reading.kept
    leaked = overlapping_studies(studies, ("train", EXTRA_SPLIT, "val", PROMOTION, "test"))
    if not leaked:
        return []
    _list_overlap(leaked, studies, lists)
    counts = Counter(study.split for study in leaked)
    sizes = Counter(study.split for study in studies)
    return [
        f"The published split is kept whole, although {counts[split]:,} of its {sizes[split]:,} {name} "
        f"studies share a patient or an image with {others}."
        for split, name, others in (
            ("test", "test", "training or validation"),
            ("val", "validation", "training"),
        )
        if counts[split]
    ]


def _unknown_patient_notes(reading: Reading, source: Source) -> list[str]:
    """Returns a sentence on the studies whose patient is unknown, if there are any, and warns of them."""
    studies = reading.kept
    unknown = sum(not study.given_patient for study in studies)
    if not unknown or reading.published:
        return []
    if "patient" not in source.columns:
        log.warning(
            "Neither a column nor a DICOM header names the patient of %d studies. If a column does, name it "
            "with `columns: {patient: NAME}` in params.yaml, or with --column patient=NAME.",
            unknown,
        )
    if reading.label_names is not None:  # No model is trained and tested on these alone.
        return []
    which = "any study" if unknown == len(studies) else f"{unknown:,} of the {len(studies):,} studies"
    return [
        f"The data does not name the patient of {which}, so one person may be in both training and test, "
        "which would inflate the scores."
    ]


def _list_overlap(overlapping: Sequence[Study], studies: Sequence[Study], lists: ProblemLists) -> str:
    """Lists as problems all `studies` of the patients in `overlapping`, and returns a pointer to the list."""
    patients = {study.patient for study in overlapping}
    return lists.add([Problem(s, "patient or image in two splits") for s in studies if s.patient in patients])
