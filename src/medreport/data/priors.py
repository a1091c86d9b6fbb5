"""Links each study to the same patient's previous one."""

import bisect
import datetime
import logging
import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress

import pandas as pd

from medreport.data.readers.base import Study
from medreport.data.splits import study_day
from medreport.data.tables import real_text
from medreport.errors import MedreportError

log = logging.getLogger(__name__)

_DAY = 86_400  # seconds
_CLOCK = re.compile(r"\d\d?:\d\d.*")
_HHMMSS = re.compile(r"\d{5,6}|\d{1,6}\.\d+")  # as in DICOM; MIMIC-CXR drops the leading zeros


def link_priors(studies: Sequence[Study], date_format: str | None, *, stated: bool) -> list[Study]:
    """Fill `prior`, unless the source has `stated` it. Returns the studies whose stated one is impossible.

    A prior that was skipped is still named: an older study in its place is not what the report compares with.
    """
    patients = defaultdict(list)
    for study in studies:
        if study.id and study.skip != "id already used":
            patients[study.patient].append(study)
    placed = [study for own in patients.values() if stated or len(own) > 1 for study in own]
    spans = {id(study): (study.order, study.order) for study in placed if study.order is not None}
    try:
        spans = spans or {id(study): _span(study, date_format) for study in placed if real_text(study.date)}
    except MedreportError as error:
        log.warning("Dates are not used for `prior`%s. %s", "" if stated else ", which is left empty", error)
    for own in () if stated else patients.values():
        ends = sorted((spans[id(study)][1], study.id) for study in own if id(study) in spans)
        for study in own:
            if id(study) in spans and (earlier := bisect.bisect_left(ends, (spans[id(study)][0], ""))):
                study.prior = ends[earlier - 1][1]

    by_id = {study.id: study for study in sorted(studies, key=lambda study: not study.skip)}

    def is_impossible(study: Study, prior: Study) -> bool:
        later = id(study) in spans and id(prior) in spans and spans[id(prior)][0] >= spans[id(study)][1]
        stranger = study.patient not in (prior.patient, study.id)  # with no patient column, it is the id
        return prior is study or later or stranger or (not prior.skip and prior.split != study.split)

    linked = [s for s in studies if not s.skip and s.prior and s.prior in by_id]
    possible = {s.id: s.prior for s in linked if not is_impossible(s, by_id[s.prior])}
    circular = _in_circles(possible) if stated else set()
    wrong = [study for study in linked if study.id in circular or study.id not in possible]
    for study in wrong:
        study.prior = ""
    return wrong


def _in_circles(priors: dict[str, str]) -> set[str]:
    """The studies that would be earlier than themselves."""
    import networkx

    groups = networkx.strongly_connected_components(networkx.DiGraph(list(priors.items())))
    return {study for group in groups if len(group) > 1 for study in group}


def _span(study: Study, date_format: str | None) -> tuple[float, float]:
    """The earliest and the latest that the study can have been made."""
    day = study_day(study, date_format)
    midnight = (day - datetime.date(1970, 1, 1)).days * _DAY
    if _HHMMSS.fullmatch(time := re.sub(r"^\d{4}$", r"\g<0>00", study.time)):
        minutes, seconds = divmod(float(time), 100)
        moment = midnight + minutes // 100 * 3600 + minutes % 100 * 60 + seconds
        return moment, moment
    if clock := _CLOCK.search(study.time or study.date):
        with suppress(ValueError):
            moment = pd.Timestamp(f"{day} {clock[0]}").timestamp()
            return moment, moment
    return midnight, midnight + _DAY - 1e-3
