"""Keeps the ids and the split of a table that has no ids independent of where its images lie.

Such a table's studies are named after their first images, and an absolute path changes when those are moved.
"""

import re
from collections.abc import Mapping

from medreport.data.image_facts import ImageFacts
from medreport.data.readers.base import Reading
from medreport.data.studies import shared_folder

_ABSOLUTE = re.compile(r"([A-Za-z]:)?/")  # The reader has already turned backslashes into slashes.


def is_absolute(study_id: str) -> bool:
    """Returns whether an id is an absolute path, of this system or of another."""
    return _ABSOLUTE.match(study_id) is not None


def shorten_path_ids(reading: Reading) -> bool:
    """Removes the folder that they share from ids that are absolute paths. Returns whether any changed.

    A split file or a column of priors may still name a study by its whole path.
    """
    ids = {study.id for study in reading.studies if reading.named_after_images}
    folder = shared_folder(filter(is_absolute, ids), "/")
    # If the table has relative paths too, a shortened id could become that of another study.
    if not folder or len({study_id.removeprefix(folder) for study_id in ids}) < len(ids):
        return False
    for study in reading.studies:
        if study.patient == study.id:
            study.patient = study.patient.removeprefix(folder)
        study.id = study.id.removeprefix(folder)
        study.prior = study.prior.removeprefix(folder)
        if "prior" in study.extra:
            study.extra["prior"] = study.extra["prior"].removeprefix(folder)
    reading.study_id = lambda name: name.removeprefix(folder)
    return True


def name_unknown_patients(reading: Reading, images: Mapping[str, ImageFacts]) -> None:
    """Names each patient who has no id after the digest of an image, in place of a shortened path.

    The patient decides the split. A shortened path would not do, since it changes when further images arrive
    outside the shared folder.
    """
    studies = reading.kept
    known = {study.patient for study in studies if study.given_patient}
    digest_of = {study.id: images[study.images[0]].pixel_digest for study in studies}
    for study in studies:
        if study.patient not in known:
            study.patient = digest_of[study.patient]
