"""From a data set as it lies on disk to the studies table: read, choose, split and check."""

import csv
import dataclasses
import logging
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

import pandas as pd

from medreport.data import splits
from medreport.data.archives import is_archive, unpack
from medreport.data.context import IMPOSSIBLE_PRIOR
from medreport.data.digests import inspect_images
from medreport.data.finder import Finder
from medreport.data.images import MISSING, TOO_LARGE
from medreport.data.outputs import check_output
from medreport.data.priors import link_priors
from medreport.data.readers.base import MAX_REPORT_CHARACTERS, Reading, Study
from medreport.data.readers.formats import read_source
from medreport.data.readers.split_file import impose_split
from medreport.data.source import Source
from medreport.data.studies import EXTRA, SPLITS, is_studies, write_studies
from medreport.errors import MedreportError, printable
from medreport.files import replacing

log = logging.getLogger(__name__)

_PLACES = ("path", "images", "reports", "split_file")
_CONTEXT = ("indication", "prior")


@dataclasses.dataclass(frozen=True)
class Summary:
    """What ingest did. It holds counts only, so it is safe to log."""

    format: str
    sections: str
    split_by: str
    kept: dict[str, int]  # studies per split
    skipped: dict[str, int]  # studies per reason
    images: int
    skipped_file: Path
    context: dict[str, int] = dataclasses.field(default_factory=dict)  # kept studies that have each

    @property
    def read(self) -> int:
        return sum(self.kept.values()) + sum(self.skipped.values())

    def __str__(self) -> str:
        sizes = ", ".join(f"{split} {count:,}" for split, count in self.kept.items())
        listed = f", listed in {self.skipped_file}:" if self.skipped else "."
        lines = [
            f"Read {self.read:,} studies (format: {self.format}; text: {self.sections}).",
            f"Kept {sum(self.kept.values()):,} with {self.images:,} images: {sizes} ({self.split_by}).",
            *(f"{count:>9,}  have their {name}" for name, count in self.context.items()),
            f"Skipped {sum(self.skipped.values()):,}{listed}",
            *(f"{count:>9,}  {reason}" for reason, count in self.skipped.items()),
        ]
        return printable("\n".join(lines))


def ingest(source: Source, out: Path, *, restricted: bool = True) -> Summary:
    """Write the studies table to `out`, and beside it the lists of skipped studies and of problems.

    Messages name no study or image if the data is `restricted`; the lists do.
    """
    check_out(out)
    source = _checked(source, out)
    lists = _Lists(out, restricted)
    name, reading = read_source(source, out.with_suffix(".unpacked"))
    studies = reading.studies
    try:
        lent = _lend_impressions(reading) if source.extra_data and source.split_file else []
        _choose(reading, source)
        split_by = _split(reading, source, lent)
        _refuse_shared_patients(_kept(studies), lists)
        splits.set_aside(_kept(studies), source.promotion_share)
        digests = _check_images(reading, source, out, lists)
        kept = _kept(studies)
        if not kept:
            reasons = "; ".join(f"{n:,} {why}" for why, n in Counter(s.skip for s in studies).most_common())
            raise MedreportError(f"{source.path} has no usable study: {reasons or 'it has no rows'}.")
        _link_priors(reading, source, lists)
        _warn_of_alike_patients(kept, lists)
        _warn_of_shared_images(kept, digests, lists)
    finally:
        lists.write(studies)
    write_studies(frame := _frame(kept, digests, reading.sections), out)
    sizes = {split: sum(study.split == split for study in kept) for split in SPLITS}
    if empty := [split for split, size in sizes.items() if not size]:
        log.warning(
            "No study fell in %s. Training needs train and val, and final scores test.", " or ".join(empty)
        )
    if extra := sum(study.split == EXTRA for study in kept):
        sizes[EXTRA] = extra
    if source.promotion_share:
        sizes[splits.PROMOTION] = len(kept) - sum(sizes.values())
    skipped = dict(Counter(study.skip for study in studies if study.skip).most_common())
    images = sum(len(study.images) for study in kept)
    context = {column: sum(map(bool, frame[column])) for column in _CONTEXT if column in frame}
    return Summary(name, reading.sections, split_by, sizes, skipped, images, lists.skipped, context)


class _Lists:
    """The two files that name studies and images, so that messages need not."""

    def __init__(self, out: Path, restricted: bool) -> None:
        self.skipped, self.problems = out.with_suffix(".skipped.csv"), out.with_suffix(".problems.csv")
        self._restricted = restricted
        self._rows: list[tuple[object, ...]] = []

    def note(self, problems: Sequence[tuple[Study, str, str]]) -> str:
        """List each (study, image, problem), and return a sentence that points to them."""
        self._rows += [(s.row, s.id, s.patient, s.split, image, what) for s, image, what in problems]
        study, image, _ = problems[0]
        first = f"row {study.row}" if self._restricted else image or study.id
        return f"See {self.problems}, starting with {first}."

    def write(self, studies: Sequence[Study]) -> None:
        _write_csv(
            self.skipped, [("row", "id", "reason"), *((s.row, s.id, s.skip) for s in studies if s.skip)]
        )
        if self._rows:
            _write_csv(self.problems, [("row", "id", "patient", "split", "image", "problem"), *self._rows])
        else:
            self.problems.unlink(missing_ok=True)


def _write_csv(path: Path, rows: Iterable[Sequence[object]]) -> None:
    with replacing(path) as scratch, scratch.open("w", encoding="utf-8", newline="") as stream:
        # A spreadsheet would run a cell that starts like a formula.
        csv.writer(stream, lineterminator="\n").writerows(
            [f"'{cell}" if str(cell).startswith(("=", "+", "-", "@")) else cell for cell in row]
            for row in rows
        )


def check_out(out: Path) -> None:
    check_output(out, "studies.parquet")
    if out.is_file() and out.stat().st_size and not is_studies(out):
        raise MedreportError(
            f"{out} is not a studies table, so ingest will not overwrite it. Choose another."
        )


def _checked(source: Source, out: Path) -> Source:
    if not source.path:
        raise MedreportError("The data set has no `path`. Give its folder or its table.")
    for key in _PLACES:
        if value := getattr(source, key):
            place = Path(value).expanduser()
            if not place.exists():
                raise MedreportError(f"{place} does not exist. Check `{key}`.")
            if place.resolve() == out.resolve():
                raise MedreportError(f"The output would overwrite {place}. Choose another name for it.")
            source = dataclasses.replace(source, **{key: str(place)})  # type: ignore[arg-type]
    return source


def _kept(studies: Sequence[Study]) -> list[Study]:
    return [study for study in studies if not study.skip]


def _choose(reading: Reading, source: Source) -> None:
    """Tidy each study, keep the wanted views, and skip what has no id, text or image."""
    if source.views != "all" and not any(any(study.views) for study in reading.studies):
        raise MedreportError(f"`views: {source.views}` needs view labels, and this data set has none.")
    no_text = "no findings or impression" if reading.sections == "both" else f"no {reading.sections}"
    seen: set[tuple[str, str]] = set()
    for study in _kept(reading.studies):
        if any(len(report) > MAX_REPORT_CHARACTERS for report in study.reports):
            raise MedreportError(
                f"{source.path}, row {study.row}: the report is longer than {MAX_REPORT_CHARACTERS:,} "
                "characters, the limit. Shorten or remove it."
            )
        study.reports = [_tidy(report) for report in study.reports if any(map(str.isalnum, report))]
        listed = dict(zip(study.images, study.views or [""] * len(study.images), strict=True))
        study.images = [image for image, view in listed.items() if source.views in ("all", view)]
        study.views = [listed[image] for image in study.images]
        if not study.id:
            study.skip = "no id"
        elif (study.id, study.split) in seen:
            study.skip = "id already used"
        elif not study.reports:
            study.skip = no_text
        elif not study.images:
            study.skip = f"no {source.views} image" if listed else "no image"
        seen.add((study.id, study.split))
    if reading.sections == "findings" and 2 * sum(s.skip == no_text for s in reading.studies) > len(seen):
        log.warning("Most studies have no findings. `sections: both` keeps any that have an impression.")


def _tidy(report: str) -> str:
    """The same text gives the same characters, whichever system saved it."""
    lines = report.replace("\r\n", "\n").replace("\r", "\n")
    return unicodedata.normalize("NFC", lines.replace("\xa0", " ").replace("\0", "").strip())


def _lend_impressions(reading: Reading) -> list[Study]:
    """To the studies with no other text, in case they turn out to be extra ones."""
    lent = [s for s in reading.studies if s.impression and not any(map(str.isalnum, "".join(s.reports)))]
    for study in lent:
        study.reports = [study.impression]
    return lent


def _split(reading: Reading, source: Source, lent: Sequence[Study]) -> str:
    """Give every study a split or skip it, and say how."""
    studies = _kept(reading.studies)
    if source.split_by == "date":
        splits.split_by_date(studies, source.shares, source.date_format)
        return "by date"
    held_out = {study.patient for study in reading.studies if study.split in ("val", "test")}  # by the source
    if source.split_file:
        impose_split(reading, Path(source.split_file))
    elif source.split_by == "patient" or not any(study.split for study in reading.studies):
        splits.split_by_patient(studies, source.shares)
        return "by patient"
    for study in lent:
        if study.split:
            study.skip = f"no {reading.sections}"
    named = {study.patient for study in reading.studies if study.split}
    for study in (studies := _kept(studies)):
        if not study.split and source.extra_data and source.split_file:
            study.split = EXTRA
            if study.patient in named or study.patient in held_out:
                study.skip = "not in the split file, and its patient has a split"
        elif not study.split:
            study.skip = "not in the split file" if source.split_file else "no split"
    how = "the split file's" if source.split_file else "the data set's own split"
    return f"{how}; val taken from train" if splits.carve_validation(studies, source.shares) else how


def _refuse_shared_patients(studies: Sequence[Study], lists: _Lists) -> None:
    if shared := splits.across_splits([(study.patient, study.split) for study in studies]):
        where = lists.note([(s, "", "patient in two splits") for s in studies if s.patient in shared])
        raise MedreportError(
            f"Patients in more than one split: {len(shared):,}. That inflates every score. {where} "
            "Mend the split, or replace it with `split_by: patient`."
        )
    if len({study.id for study in studies}) < len(studies):
        repeated = {name for name, count in Counter(study.id for study in studies).items() if count > 1}
        where = lists.note([(s, "", "id used twice") for s in studies if s.id in repeated])
        raise MedreportError(f"Study ids used twice: {len(repeated):,}. {where} Give each study its own.")


def _link_priors(reading: Reading, source: Source, lists: _Lists) -> None:
    """A table's own column called `prior` may hold anything, so it is checked but never changed."""
    own = "prior" in reading.studies[0].extra
    for study in reading.studies if own else ():
        study.prior = study.extra["prior"]
    if wrong := link_priors(reading.studies, source.date_format, stated=own or reading.states_priors):
        log.warning(
            "Studies whose prior is not an earlier one of the same patient and split: %d. %s %s",
            len(wrong),
            lists.note([(study, "", "impossible prior") for study in wrong]),
            "`columns: {prior: prior}` would empty those cells." if own else "They have none.",
        )
        for study in reading.studies if own else ():
            study.extra[IMPOSSIBLE_PRIOR] = ""
        for study in wrong if own else ():
            study.extra[IMPOSSIBLE_PRIOR] = "true"


def _warn_of_alike_patients(studies: Sequence[Study], lists: _Lists) -> None:
    """A spreadsheet drops leading zeros, and people type ids in either case."""
    keys = [(study.patient.casefold().lstrip("0").removesuffix(".0"), study.split) for study in studies]
    if shared := splits.across_splits(keys):
        alike = (study for study, (key, _) in zip(studies, keys, strict=True) if key in shared)
        log.warning(
            "Patient ids in more than one split that differ only in case or zeros: %d. %s "
            "If they are one person, spell them alike.",
            len(shared),
            lists.note([(study, "", "a like patient id in another split") for study in alike]),
        )


def _find_images(reading: Reading, source: Source, out: Path) -> dict[str, str | None]:
    """The file, if there is one, of each image that a kept study names."""
    places = [Path(source.images)] if source.images else reading.images
    folders = [unpack(each, out.with_suffix(".unpacked")) if is_archive(each) else each for each in places]
    folders = [f / inner for f in folders for inner in (*reading.image_folders, "") if (f / inner).is_dir()]
    finder = Finder(folders, (name for study in reading.studies for name in study.images))
    studies = _kept(reading.studies)
    files = finder.find([name for study in studies for name in study.images])
    unfound = [study for study in studies if not any(files[name] for name in study.images)]
    if unfound and reading.guess_images:
        guesses = reading.guess_images(finder.files)
        for study in unfound:
            if guessed := guesses.get(study.id):
                study.images, study.views = guessed, [""] * len(guessed)
                files.update(zip(guessed, guessed, strict=True))
    return files


def _check_images(reading: Reading, source: Source, out: Path, lists: _Lists) -> dict[str, str]:
    """Put files in the place of names, drop those that cannot be used, and return the others' digests."""
    files = _find_images(reading, source, out)
    paths = list(dict.fromkeys(filter(None, files.values())))
    digests, faults = inspect_images(paths, out.with_name(f".{out.stem}.checked"))
    studies = _kept(reading.studies)
    named = [(study, name, files[name] or "") for study in studies for name in study.images]
    if large := [(study, name, TOO_LARGE) for study, name, file in named if faults.get(file) == TOO_LARGE]:
        raise MedreportError(f"There is an {TOO_LARGE}, the limit. {lists.note(large)} Shrink or remove it.")
    lost = [(study, name, faults.get(file, MISSING)) for study, name, file in named if file not in digests]
    for study in studies:
        found = [files[name] or "" for name in study.images]
        usable = {file: view for file, view in zip(found, study.views, strict=True) if file in digests}
        study.images, study.views = list(usable), list(usable.values())
        if not usable:
            study.skip = faults.get(found[0], MISSING)
    if lost:
        causes = "; ".join(f"{what}: {n:,}" for what, n in Counter(each[2] for each in lost).most_common())
        message = f"{len(lost):,} of {len(named):,} images cannot be used ({causes}). {lists.note(lost)}"
        if len(lost) > source.max_lost * len(named):
            raise MedreportError(
                f"{message} That is more than `max_lost` ({source.max_lost:g}). "
                f"Say where the images lie with `images`, or raise `max_lost`. {reading.image_advice}".strip()
            )
        log.warning("%s", message)
    return digests


def _warn_of_shared_images(studies: Sequence[Study], digests: dict[str, str], lists: _Lists) -> None:
    if shared := splits.across_splits([(digests[image], s.split) for s in studies for image in s.images]):
        copies = [(s, image) for s in studies for image in s.images if digests[image] in shared]
        where = lists.note([(s, image, f"identical in two splits: {digests[image]}") for s, image in copies])
        log.warning(
            "Identical images in more than one split: %d. That inflates scores. %s", len(shared), where
        )


def _frame(studies: Sequence[Study], digests: dict[str, str], sections: str) -> pd.DataFrame:
    fields = ("id", "patient", "split", "images", "views", "reports", "normal", "labels")
    columns = {name: [getattr(study, name) for study in studies] for name in fields}
    columns["image_digests"] = [[digests[image] for image in study.images] for study in studies]
    known = [name for name in _CONTEXT if any(getattr(study, name) for study in studies)]
    columns |= {name: [getattr(study, name) for study in studies] for name in known}
    columns |= {name: [study.extra[name] for study in studies] for name in studies[0].extra}
    frame = pd.DataFrame(columns, dtype=object)
    frame.attrs["sections"] = sections
    return frame
