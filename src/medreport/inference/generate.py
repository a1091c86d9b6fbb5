"""Reports for many studies, in batches. A file that cannot be used costs its own study at most."""

import csv
import io
import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from tqdm import tqdm

from medreport.data.context import PRIOR_IMAGE
from medreport.data.images import ImageError, load_image
from medreport.data.studies import Context
from medreport.files import replacing
from medreport.inference.explain import check_explainable, explain
from medreport.inference.listing import OVERLAY_SUFFIX
from medreport.inference.prose import NOTICE, UNFAMILIAR
from medreport.inference.sheet import write_sheet
from medreport.inference.study import StudyInput
from medreport.inference.writer import Writer
from medreport.reporting.escape import spreadsheet

BATCH = 32
HEADER = "id,report,cut_off,images,problem,notice"

log = logging.getLogger(__name__)


@dataclass
class Written:
    id: str
    report: str | None = None  # None: the study has no usable image
    cut_off: bool = False
    images: list[str] = field(default_factory=list)  # those that the model read
    problem: str = ""
    overlay: str | None = None
    findings: dict[str, float] | None = None  # each one's probability, from a model that has them
    unfamiliar: list[str] = field(default_factory=list)  # those of `images` that are unlike training's

    @property
    def lost_image(self) -> bool:
        """Whether `problem` names more than unfamiliar images."""
        return self.problem != "; ".join(f"{image}: {UNFAMILIAR}" for image in self.unfamiliar)


def generate(writer: Writer, studies: Sequence[StudyInput], overlays: Path | None = None) -> list[Written]:
    """One entry for each study, in order. With `overlays`, each study's Grad-CAM goes into that folder."""
    if overlays:
        check_explainable(writer.model)
    entries: list[Written] = []
    with tqdm(total=len(studies), desc="Writing", unit="study", disable=None, delay=2) as progress:
        for first in range(0, len(studies), BATCH):
            batch = studies[first : first + BATCH]
            for study, entry in zip(batch, write_entries(writer, batch), strict=True):
                entries.append(entry)
                if overlays and entry.images:
                    number = f"{len(entries)}-" if len(studies) > 1 else ""  # ids may collide as file names
                    name = number + re.sub(r"[^\w-]", "_", entry.id)[-60:]
                    _draw(writer, entry, _context(writer, study)[0], overlays / name)
                progress.update()
    _warn(studies, entries)
    for name in writer.context:
        if count := sum(not study.context.get(name) for study in studies):
            log.warning("The model reads %r. Studies that were given none: %d.", name, count)
    return entries


def write_entries(writer: Writer, studies: Sequence[StudyInput]) -> list[Written]:
    """One batch."""
    batch = [_read(writer, study) for study in studies]
    if usable := [each for each in batch if each[2]]:
        contexts, written, pictures = zip(*usable, strict=True)
        for entry, report in zip(written, writer.write(pictures, contexts), strict=True):
            entry.report, entry.cut_off = report
            entry.findings = dict(report.findings) or None
            entry.unfamiliar = [entry.images[place] for place in report.unfamiliar]
            warnings = (f"{image}: {UNFAMILIAR}" for image in entry.unfamiliar)
            entry.problem = "; ".join(filter(None, [entry.problem, *warnings]))
    return [entry for _, entry, _ in batch]


def _read(writer: Writer, study: StudyInput) -> tuple[Context, Written, list[np.ndarray]]:
    """As in ingest, a study goes on without the images that cannot be used."""
    usable, problems = [], [study.problem] if study.problem else []
    for path, view in zip(study.images, study.views, strict=True):
        try:
            usable.append((path, view, writer.pixels(load_image(path))))
        except ImageError as error:
            problems.append(f"{path}: {error.reason}")
    context, lost = _context(writer, study)
    problems += lost
    read = [usable[place] for place in writer.chosen([view for _, view, _ in usable])]
    problem = "; ".join(problems) or ("" if read else "no image")
    entry = Written(study.id, images=[str(path) for path, _, _ in read], problem=problem)
    return context, entry, [pixels for _, _, pixels in read]


def _context(writer: Writer, study: StudyInput) -> tuple[Context, list[str]]:
    """With its prior image read, or else without it and with the reason."""
    if not (prior := study.context.get(PRIOR_IMAGE)):
        return study.context, []
    try:
        return {**study.context, PRIOR_IMAGE: writer.picture(load_image(prior))}, []
    except ImageError as error:
        return {**study.context, PRIOR_IMAGE: ""}, [f"{prior}: {error.reason}"]


def _draw(writer: Writer, entry: Written, context: Context, stem: Path) -> None:
    images = [load_image(path) for path in entry.images]
    entry.overlay = f"{stem}{OVERLAY_SUFFIX}"
    write_sheet(explain(writer.model, images, writer.search, context), images, Path(entry.overlay))


def _warn(studies: Sequence[StudyInput], entries: Sequence[Written]) -> None:
    pairs = [
        (study, entry) for study, entry in zip(studies, entries, strict=True) if entry.report is not None
    ]
    if count := sum(entry.cut_off for entry in entries):
        log.warning("Reports that reached the model's length limit before their end: %d.", count)
    if count := sum(len(s.images) > len(e.images) and not e.lost_image for s, e in pairs):
        if len(studies) == 1:
            log.info("The model was trained on fewer views, and read only %s.", ", ".join(entries[0].images))
        else:
            log.info("Studies with more images than the model reads, frontal ones first: %d.", count)
    if count := sum(set(study.views) == {"lateral"} for study, _ in pairs):
        log.warning("Studies with lateral images alone: %d. Most models learn from frontal ones.", count)


def write_reports(entries: Sequence[Written], out: Path) -> None:
    """A CSV file that a spreadsheet opens safely. Excel needs a byte order mark for anything but ASCII."""
    table = csv.writer(stream := io.StringIO(), lineterminator="\n")
    table.writerow(HEADER.split(","))
    for entry in entries:
        cells = entry.id, entry.report or "", str(entry.cut_off), ";".join(entry.images), entry.problem
        table.writerow([*map(spreadsheet, cells), NOTICE])
    text = stream.getvalue()
    with replacing(out) as scratch:
        scratch.write_bytes(text.encode("ascii" if text.isascii() else "utf-8-sig", "replace"))
