"""Turns a data set as it lies on disk into the studies table: reads, filters, checks and splits it."""

import dataclasses
import logging
import unicodedata
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import pandas as pd

from medreport.data import leakage, splits
from medreport.data.context import IMPOSSIBLE_PRIOR
from medreport.data.dates import DATE_ADVICE
from medreport.data.image_facts import ImageFacts
from medreport.data.image_files import check_images, choose_views
from medreport.data.outputs import check_output
from medreport.data.patients import canonical_patient, group_patients
from medreport.data.priors import link_priors
from medreport.data.problem_lists import Problem, ProblemLists
from medreport.data.public_data import is_papers_split
from medreport.data.readers.base import MAX_REPORT_CHARACTERS, Reading, Study
from medreport.data.readers.path_ids import name_unknown_patients, shorten_path_ids
from medreport.data.readers.registry import read_source
from medreport.data.readers.split_file import impose_split
from medreport.data.source import Source
from medreport.data.studies import (
    EXTRA_SPLIT,
    GIVEN_PATIENT,
    PIXEL_DIGESTS,
    SPLITS,
    ImagePaths,
    is_studies_table,
    write_studies,
)
from medreport.data.study_labels import CLASS_NAMES, LABEL_NAMES, check_chosen_names
from medreport.errors import MedreportError, printable

log = logging.getLogger(__name__)

_PATH_SETTINGS = ("path", "images", "reports", "split_file")
_CONTEXT_COLUMNS = ("indication", "prior")


@dataclasses.dataclass(frozen=True)
class Summary:
    """A summary of what ingest did. It holds counts only, so it is safe to log."""

    format: str
    sections: str
    split_by: str
    kept: dict[str, int]  # This counts the studies in each split.
    skipped: dict[str, int]  # This counts the studies that were skipped for each reason.
    images: int
    skipped_file: Path
    # This counts the kept studies that have an indication, and those that have a prior.
    context: dict[str, int] = dataclasses.field(default_factory=dict)
    notes: Sequence[str] = ()  # These sentences stand under every table of scores.
    removed: str = ""  # This says what wrapping was removed from the reports.
    several_reports: int = 0  # This counts the kept studies that have more than one report.

    @property
    def read(self) -> int:
        """The number of studies in the source, whether kept or skipped."""
        return sum(self.kept.values()) + sum(self.skipped.values())

    def __str__(self) -> str:
        sizes = ", ".join(f"{split} {count:,}" for split, count in self.kept.items())
        listed = f", listed in {self.skipped_file}:" if self.skipped else "."
        content = "labels and no reports" if self.sections == "none" else f"text: {self.sections}"
        lines = [
            f"Read {self.read:,} studies (format: {self.format}; {content}).",
            f"Kept {sum(self.kept.values()):,} with {self.images:,} images: {sizes} ({self.split_by}).",
            *(f"{count:>9,}  have their {name}" for name, count in self.context.items()),
            f"Skipped {sum(self.skipped.values()):,}{listed}",
            *(f"{count:>9,}  {reason}" for reason, count in self.skipped.items()),
            *self.notes,
        ]
        if self.removed:
            lines.append(f"Removed {self.removed}.")
        if self.several_reports:
            lines.append(
                f"Studies with several reports, each of which counts as a whole reference: "
                f"{self.several_reports:,}. If they are one report's lines, number them in a column `line`."
            )
        return printable("\n".join(lines))


def ingest(
    source: Source,
    out: Path,
    *,
    restricted: bool = True,
    check_classes: bool = True,
    whole_path_ids: bool = False,
    paths_to_store: Callable[[ImagePaths], ImagePaths] = list,
) -> Summary:
    """Writes the studies table to `out`, and beside it the lists of skipped studies and of problems.

    If the data is `restricted`, only those lists name studies and images, and messages do not.
    Without `check_classes`, `source.classes` may name labels that the data lacks, such as those of its boxes.
    With `whole_path_ids`, a study that is named after its image keeps an absolute path as its id.
    `paths_to_store` is given the paths at which the images were found, and returns those for the table.
    """
    check_studies_output(out)
    source = _check_paths(source, out)
    lists = ProblemLists(out, restricted)
    format_name, reading = read_source(source, out.with_suffix(".unpacked"))
    if check_classes:
        check_chosen_names(source.classes, reading.label_names or [])
    unwrapper = reading.unwrapper
    has_shortened_ids = not whole_path_ids and shorten_path_ids(reading)
    try:
        impression_only = (
            _fall_back_on_impressions(reading) if source.extra_data and source.split_file else []
        )
        _tidy_and_filter(reading, source)
        # This comes before the images are read, so that those of the studies that it skips need not exist.
        has_split = _apply_given_split(reading, source, impression_only)
        images, placeholders = check_images(reading, source, out, lists)
        choose_views(reading, source, images)
        if not reading.kept:
            reasons = "; ".join(f"{count:,} {reason}" for reason, count in _skip_counts(reading).items())
            raise MedreportError(f"{source.path} has no usable study: {reasons or 'it has no rows'}.")
        ignored_headers = group_patients(reading, images, placeholders)
        if has_shortened_ids:
            name_unknown_patients(reading, images)
        if has_split:
            split_by = _repair_given_split(reading, source, images, lists)
        elif reading.label_names is not None and source.split_by == "auto":
            for study in reading.kept:
                study.split = EXTRA_SPLIT
            split_by = "not split"
        else:
            reading.published = False
            splits.split_by_patient(reading.kept, source.shares)
            split_by = "by patient"
        _refuse_repeated_ids(reading.kept, lists)
        splits.set_aside_promotion(reading.kept, source.promotion_share)
        _link_priors(reading, source, lists)
        notes = leakage.leakage_notes(reading, source, lists, ignored_headers)
    finally:
        lists.write(reading.studies)

    kept = reading.kept
    frame = _studies_frame(reading, images)
    frame["images"] = paths_to_store([study.images for study in kept])
    frame.attrs = {
        "sections": reading.sections,
        "notes": notes,
        "published_split": reading.published,
        "patients_known": any(study.given_patient for study in kept),
    }
    if unwrapper.kinds:
        frame.attrs["unwrapped"] = unwrapper.kinds
    if reading.label_names is not None:
        frame.attrs |= {LABEL_NAMES: reading.label_names, CLASS_NAMES: source.classes}
    write_studies(frame, out)
    sizes = _split_sizes(kept, source)
    if reading.label_names is not None:
        sizes = {split: count for split, count in sizes.items() if count}
    elif empty := [split for split in SPLITS if not sizes[split]]:
        log.warning(
            "No study fell in %s. Training needs train and val, and final scores test.", " or ".join(empty)
        )
    return Summary(
        format=format_name,
        sections=reading.sections,
        split_by=split_by,
        kept=sizes,
        skipped=_skip_counts(reading),
        images=sum(len(study.images) for study in kept),
        skipped_file=lists.skipped_file,
        context={column: sum(map(bool, frame[column])) for column in _CONTEXT_COLUMNS if column in frame},
        notes=notes,
        removed=unwrapper.describe(),
        several_reports=sum(len(study.reports) > 1 for study in kept),
    )


def check_studies_output(out: Path) -> None:
    """Raises if `out` is no name for a Parquet file, or is an existing file other than a studies table."""
    check_output(out, "studies.parquet")
    if out.is_file() and out.stat().st_size and not is_studies_table(out):
        raise MedreportError(
            f"{out} is not a studies table, so ingest will not overwrite it. Choose another."
        )


def _check_paths(source: Source, out: Path) -> Source:
    """Returns the source with `~` expanded in its paths. Raises if one is missing, or is `out` itself."""
    if not source.path:
        raise MedreportError("The data set has no `path`. Give its folder or its table.")
    for key in _PATH_SETTINGS:
        if value := getattr(source, key):
            path = Path(value).expanduser()
            if not path.exists():
                raise MedreportError(f"{path} does not exist. Check `{key}`.")
            if path.resolve() == out.resolve():
                raise MedreportError(f"The output would overwrite {path}. Choose another name for it.")
            source = dataclasses.replace(source, **{key: str(path)})  # type: ignore[arg-type]
    return source


def _fall_back_on_impressions(reading: Reading) -> list[Study]:
    """Makes the impression the report of each study that has no other text, and returns those studies.

    They may serve as extra training data. `_apply_given_split` skips those that fall in a real split.
    """
    studies = [s for s in reading.studies if s.impression and not _has_words("".join(s.reports))]
    for study in studies:
        study.reports = [study.impression]
    return studies


def _tidy_and_filter(reading: Reading, source: Source) -> None:
    """Tidies the reports, drops the images labelled as an unwanted view, and skips incomplete studies."""
    no_text = "no findings or impression" if reading.sections == "both" else f"no {reading.sections}"
    seen: set[tuple[str, str]] = set()
    for study in reading.kept:
        if any(len(report) > MAX_REPORT_CHARACTERS for report in study.reports):
            raise MedreportError(
                f"{source.path}, row {study.row}: the report is longer than {MAX_REPORT_CHARACTERS:,} "
                "characters, the limit. Shorten or remove it."
            )
        study.reports = [_normalise_text(report) for report in study.reports if _has_words(report)]
        views = dict(zip(study.images, study.views or [""] * len(study.images), strict=True))
        study.images = [image for image, view in views.items() if source.views in ("all", view) or not view]
        study.views = [views[image] for image in study.images]
        if not study.id:
            study.skip_reason = "no id"
        elif (study.id, study.split) in seen:
            study.skip_reason = "id already used"
        elif not study.reports and reading.label_names is None:
            study.skip_reason = no_text
        elif not study.images:
            study.skip_reason = f"no {source.views} image" if views else "no image"
        seen.add((study.id, study.split))
    without_text = sum(study.skip_reason == no_text for study in reading.studies)
    if reading.sections == "findings" and without_text > len(seen) / 2:
        log.warning("Most studies have no findings. `sections: both` keeps any that have an impression.")


def _has_words(text: str) -> bool:
    return any(map(str.isalnum, text))


def _normalise_text(report: str) -> str:
    """Returns the report with the same line ends, spaces and accents, whichever system saved it."""
    lines = report.replace("\r\n", "\n").replace("\r", "\n")
    return unicodedata.normalize("NFC", lines.replace("\xa0", " ").replace("\0", "").strip())


def _apply_given_split(reading: Reading, source: Source, impression_only: Sequence[Study]) -> bool:
    """Gives every study the split that its date, the split file or the source states, or skips it.

    Returns False if nothing states a split, so that the studies are still to be split by patient.
    """
    if source.split_by == "date":
        reading.published = False
        splits.split_by_date(reading.kept, source.shares, source.date_format)
        return True
    held_out_by_source = {study.patient for study in reading.studies if study.split in ("val", "test")}
    if source.split_file:
        impose_split(reading, Path(source.split_file))
    elif source.split_by == "patient" or not any(study.split for study in reading.studies):
        return False
    for study in impression_only:
        if study.split:
            study.skip_reason = f"no {reading.sections}"
    without_split = [study for study in reading.kept if not study.split]
    if source.extra_data and source.split_file:
        patients = held_out_by_source | {study.patient for study in reading.studies if study.split}
        patients_with_split = set(map(canonical_patient, patients))
        for study in without_split:
            study.split = EXTRA_SPLIT
            if canonical_patient(study.patient) in patients_with_split:
                study.skip_reason = leakage.EXTRA_SKIP_REASON
    else:
        for study in without_split:
            study.skip_reason = "not in the split file" if source.split_file else "no split"
    return True


def _repair_given_split(
    reading: Reading, source: Source, images: Mapping[str, ImageFacts], lists: ProblemLists
) -> str:
    """Leaves each patient in one split, unless the split is published, and fills an empty validation split.

    Returns a few words that describe the split, for the summary.
    """
    if source.split_by == "date":
        leakage.keep_earliest_split(reading)
        return "by date"
    reading.published = reading.published or is_papers_split(_studies_frame(reading, images))
    leakage.keep_held_out_split(reading, lists)
    description = "the split file's" if source.split_file else "the data set's own split"
    if reading.label_names is None and splits.carve_validation(reading.kept, source.shares):
        return f"{description}; val taken from train"
    return description


def _refuse_repeated_ids(studies: Sequence[Study], lists: ProblemLists) -> None:
    repeated = {study_id for study_id, count in Counter(study.id for study in studies).items() if count > 1}
    if repeated:
        pointer = lists.add([Problem(study, "id used twice") for study in studies if study.id in repeated])
        raise MedreportError(f"Study ids used twice: {len(repeated):,}. {pointer} Give each study its own.")


def _link_priors(reading: Reading, source: Source, lists: ProblemLists) -> None:
    """Links each study to its prior, and warns of unreadable dates and impossible priors.

    A table's own column called `prior` may hold anything, so its impossible cells are marked, not emptied.
    """
    has_prior_column = "prior" in reading.studies[0].extra
    if has_prior_column:
        for study in reading.studies:
            study.prior = study.extra["prior"]
    stated = has_prior_column or reading.states_priors
    impossible, unreadable = link_priors(reading.studies, source.date_format, stated=stated)
    if unreadable and not stated:
        log.warning(
            "Studies that get no prior, since their date cannot be read or its day cannot be told from its "
            "month: %d. The same patients get no prior across the year that such a date names. %s %s",
            len(unreadable),
            lists.add([Problem(study, "date cannot be read") for study in unreadable]),
            DATE_ADVICE,
        )
    if impossible:
        log.warning(
            "Studies whose prior is not an earlier one of the same patient and split: %d. %s %s",
            len(impossible),
            lists.add([Problem(study, "impossible prior") for study in impossible]),
            "`columns: {prior: prior}` would empty those cells." if has_prior_column else "They have none.",
        )
    if impossible and has_prior_column:
        for study in reading.studies:
            study.extra[IMPOSSIBLE_PRIOR] = ""
        for study in impossible:
            study.extra[IMPOSSIBLE_PRIOR] = "true"


def _studies_frame(reading: Reading, images: Mapping[str, ImageFacts]) -> pd.DataFrame:
    """Returns the studies table, with a row for each kept study."""
    studies = reading.kept
    fields = ("id", "patient", "split", "images", "views", "reports", "normal", "labels")
    columns = {name: [getattr(study, name) for study in studies] for name in fields}
    columns["image_digests"] = [[images[image].digest for image in study.images] for study in studies]
    columns[PIXEL_DIGESTS] = [[images[image].pixel_digest for image in study.images] for study in studies]
    if any(study.given_patient not in ("", study.patient) for study in studies):
        columns[GIVEN_PATIENT] = [study.given_patient for study in studies]
    for name in _CONTEXT_COLUMNS:
        if any(values := [getattr(study, name) for study in studies]):
            columns[name] = values
    columns |= {name: [study.extra[name] for study in studies] for name in studies[0].extra}
    return pd.DataFrame(columns, dtype=object)


def _split_sizes(studies: Sequence[Study], source: Source) -> dict[str, int]:
    """Returns the number of studies in train, val and test, and in any optional split that is used."""
    counts = Counter(study.split for study in studies)
    sizes = {split: counts[split] for split in SPLITS}
    if counts[EXTRA_SPLIT]:
        sizes[EXTRA_SPLIT] = counts[EXTRA_SPLIT]
    if source.promotion_share:
        sizes[splits.PROMOTION] = counts[splits.PROMOTION]
    return sizes


def _skip_counts(reading: Reading) -> dict[str, int]:
    """Returns the number of studies that were skipped for each reason, the commonest first."""
    return dict(Counter(study.skip_reason for study in reading.studies if study.skip_reason).most_common())
