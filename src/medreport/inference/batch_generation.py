"""Generates reports for many studies in batches. An unusable file costs at most its own study's report."""

import csv
import io
import json
import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from medreport.data.burned_in import BURNED_IN, shareable_picture
from medreport.data.context import PRIOR_IMAGE
from medreport.data.images import ImageError, load_image
from medreport.data.studies import Context
from medreport.inference.generator import ReportGenerator, Withheld
from medreport.inference.gradcam import check_explainable, explain, save_figure
from medreport.inference.study import (
    DifferentPatientsError,
    NotOneStudyError,
    PreparedStudy,
    StudyFiles,
    resolve_views,
)
from medreport.inference.study_finder import OVERLAY_SUFFIX
from medreport.methods.base import Report
from medreport.notices import NOTICE, UNFAMILIAR
from medreport.privacy import ignore_in_git, private_output
from medreport.progress import progress
from medreport.reporting.escape import spreadsheet

BATCH_SIZE = 32  # studies
FIRST_COLUMNS = "id,report,cut_off,images,problem,notice"  # They mark a CSV file as one of ours.

log = logging.getLogger(__name__)


@dataclass
class StudyResult:
    """One study's report and any problems with it. The fields are the keys that `generate --json` prints."""

    id: str
    report: str | None = None  # If it is None, `problem` says why.
    cut_off: bool = False
    images: list[str] = field(default_factory=list)  # the paths of those that the model read
    problem: str = ""
    overlay: str | None = None  # the path of the Grad-CAM figure
    findings: dict[str, float] | None = None  # each one's probability, from a model that has them
    unfamiliar: list[str] = field(default_factory=list)  # those of `images` that are unlike the training set
    views: list[str] = field(default_factory=list)  # of `images`: frontal, lateral, or empty if unknown
    withheld: bool = False  # The study got no report, but would get one with `force`.

    def add_problem(self, problem: str) -> None:
        """Appends a problem to those that the study already has."""
        self.problem = f"{self.problem}; {problem}" if self.problem else problem

    def set_report(self, report: Report | Withheld) -> None:
        """Records what the model generated from `images`, or why it generated nothing."""
        if isinstance(report, Withheld):
            self.withheld = True
            self.add_problem(report.problem)
            return
        self.report = report.text
        self.cut_off = report.cut_off
        self.findings = dict(report.findings) or None
        self.unfamiliar = [self.images[index] for index in report.unfamiliar]
        for image in self.unfamiliar:
            self.add_problem(f"{image}: {UNFAMILIAR}")


def generate_all(
    generator: ReportGenerator,
    studies: Sequence[StudyFiles],
    overlays: Path | None = None,
    *,
    force: bool = False,
) -> list[StudyResult]:
    """Returns a result for each study, in order. Each study's Grad-CAM is saved in the folder `overlays`."""
    if overlays:
        check_explainable(generator.model)
        ignore_in_git(overlays, f"*{OVERLAY_SUFFIX}")
    results: list[StudyResult] = []
    with progress(None, "Generating", "studies", total=len(studies)) as bar:
        for first in range(0, len(studies), BATCH_SIZE):
            batch = studies[first : first + BATCH_SIZE]
            for study, result in zip(batch, generate_results(generator, batch, force=force), strict=True):
                results.append(result)
                if overlays and result.report is not None:
                    # Two ids may give the same file name, so the files of several studies are numbered.
                    prefix = f"{len(results)}-" if len(studies) > 1 else ""
                    name = prefix + re.sub(r"[^\w-]", "_", result.id)[-60:] + OVERLAY_SUFFIX
                    _save_gradcam(generator, study, result, overlays / name)
                bar.update()
    _log_caveats(generator, studies, results)
    return results


def generate_results(
    generator: ReportGenerator, studies: Sequence[StudyFiles], *, force: bool = False
) -> list[StudyResult]:
    """Returns a result for each study, generating all their reports in one batch."""
    loaded = [_load_study(generator, study, force) for study in studies]
    usable = [(result, study) for result, study in loaded if study]
    if usable:
        reports = generator.generate_batch([study for _, study in usable])
        for (result, _), report in zip(usable, reports, strict=True):
            result.set_report(report)
    return [result for result, _ in loaded]


def save_csv(results: Sequence[StudyResult], out: Path) -> None:
    """Saves the results as a CSV file that a spreadsheet opens safely."""
    stream = io.StringIO()
    table = csv.writer(stream, lineterminator="\n")
    table.writerow([*FIRST_COLUMNS.split(","), "findings"])
    for result in results:
        cells = result.id, result.report or "", str(result.cut_off), ";".join(result.images), result.problem
        findings = json.dumps(result.findings, ensure_ascii=False) if result.findings else ""
        table.writerow([*map(spreadsheet, cells), NOTICE, findings])
    text = stream.getvalue()
    encoding = "ascii" if text.isascii() else "utf-8-sig"  # Excel needs a byte order mark to read UTF-8.
    with private_output(out) as scratch:
        scratch.write_bytes(text.encode(encoding, errors="replace"))


def _load_study(
    generator: ReportGenerator, study: StudyFiles, force: bool
) -> tuple[StudyResult, PreparedStudy | None]:
    """Returns a study's result so far, and the model's input, or None if the study cannot be used.

    As in ingest, a study goes on without any images that cannot be read.
    """
    result = StudyResult(study.id, problem=study.problem)
    images = []
    views = []
    for path, view in zip(study.images, study.views, strict=True):
        try:
            images.append(generator.read_image(path, str(path)))
            views.append(view)
        except ImageError as error:
            result.add_problem(f"{path}: {error.reason}")
    context, prior_problem = _load_context(generator, study)
    if prior_problem:
        result.add_problem(prior_problem)
    if not images:
        result.problem = result.problem or "no image"
        return result, None
    try:
        prior = study.context.get(PRIOR_IMAGE)
        views = resolve_views(images, views, prior=prior, listed=study.listed, force=force)
    except NotOneStudyError as error:
        result.withheld = not isinstance(error, DifferentPatientsError)
        result.add_problem(str(error).removesuffix("."))
        return result, None
    # A table or `--view` sets an order on purpose, and a single image has none to choose.
    keep_order = study.listed or any(study.views) or len(images) == 1
    views, indices = generator.arrange(images, views, keep_order=keep_order)
    result.images = [images[index].name for index in indices]
    result.views = [views[index] for index in indices]
    return result, PreparedStudy([images[index] for index in indices], context, force)


def _load_context(generator: ReportGenerator, study: StudyFiles) -> tuple[Context, str]:
    """Returns a study's context with its prior image loaded, and the problem if that image is unreadable."""
    prior = study.context.get(PRIOR_IMAGE)
    if not prior:
        return study.context, ""
    try:
        return {**study.context, PRIOR_IMAGE: generator.resize(load_image(prior))}, ""
    except ImageError as error:
        return {**study.context, PRIOR_IMAGE: ""}, f"{prior}: {error.reason}"


def _save_gradcam(generator: ReportGenerator, study: StudyFiles, result: StudyResult, out: Path) -> None:
    """Saves a study's Grad-CAM figure without any image that has burned-in text, and notes it in `result`."""
    pictures = [shareable_picture(Path(path)) for path in result.images]
    for path, picture in zip(result.images, pictures, strict=True):
        if picture.left_out:
            result.add_problem(f"{path}: left out of the Grad-CAM picture, since {BURNED_IN}")
    if all(picture.left_out for picture in pictures):
        return
    context, _ = _load_context(generator, study)
    images = [load_image(path) for path in result.images]
    save_figure(explain(generator.model, images, generator.search, context), pictures, out)
    result.overlay = str(out)


def _log_caveats(
    generator: ReportGenerator, studies: Sequence[StudyFiles], results: Sequence[StudyResult]
) -> None:
    """Logs how many studies had a cut-off report, unread images, only lateral images or missing context."""
    cut_off = sum(result.cut_off for result in results)
    if cut_off:
        log.warning("Reports that reached the model's length limit before their end: %d.", cut_off)

    partly_read = sum(
        len(study.images) > len(result.images) and not result.problem
        for study, result in zip(studies, results, strict=True)
    )
    if partly_read and len(studies) == 1:
        log.info("The model was trained on fewer views, and read only %s.", ", ".join(results[0].images))
    elif partly_read:
        log.info("Studies with more images than the model reads, frontal ones first: %d.", partly_read)

    lateral = sum(result.report is not None and set(result.views) == {"lateral"} for result in results)
    if lateral:
        log.warning("Studies with lateral images alone: %d. Most models learn from frontal ones.", lateral)

    for name in generator.context:
        if missing := sum(not study.context.get(name) for study in studies):
            log.warning("The model reads %r. Studies that were given none: %d.", name, missing)
