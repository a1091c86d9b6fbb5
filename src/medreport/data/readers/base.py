"""What a reader of a data set is and returns, and the helpers that readers share.

A `Reader` turns a data set's files into a `Reading`, which holds a `Study` for each study. Ingest does the
rest: it finds and checks the images, groups the patients and makes the split. `registry.py` says how to add
a reader.
"""

import gzip
import os
import re
import unicodedata
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Generic, TypeVar

from medreport.data.plain_text.unwrapper import Unwrapper
from medreport.data.source import Source
from medreport.errors import MedreportError

MAX_REPORT_CHARACTERS = 20_000
MAX_REPORT_BYTES = 2**20  # This limits a file that holds one report.

_MAX_DEPTH = 5  # This reaches physionet.org/files/mimic-cxr-jpg/2.1.0, where wget puts MIMIC-CXR.
_VIEW_WORDS = {
    "frontal": {"frontal", "front", "pa", "ap", "posteroanterior", "anteroposterior"},
    "lateral": {"lateral", "lat", "ll", "rl"},
}

Location = TypeVar("Location")  # This is usually the path of a data set's main file.


@dataclass(slots=True)
class Study:
    """One study as its source gives it. A usable one needs an id, an image, and a report or labels."""

    id: str
    patient: str
    row: int  # Messages give this position in the source, since the id may identify a patient.
    images: list[str] = field(default_factory=list)  # Ingest replaces these names with the files' paths.
    views: list[str] = field(default_factory=list)  # Each image's is "frontal", "lateral" or "".
    reports: list[str] = field(default_factory=list)
    split: str = ""
    date: str = ""
    normal: bool | None = None
    labels: list[str] | None = None
    extra: dict[str, str] = field(default_factory=dict)  # These become further columns of the studies table.
    skip_reason: str = ""  # A study that has one is left out of the studies table.
    indication: str = ""
    prior: str = ""  # This is the id of the patient's previous study.
    time: str = ""  # This is the time of day, where `date` does not hold it.
    order: float | None = None  # A rank among the patient's studies may stand in for a date.
    impression: str = ""  # If a reader keeps it, it serves as the report of an extra study with no findings.
    given_patient: str = ""  # Ingest keeps the study's own patient id here, once `patient` names a group.


@dataclass
class Reading:
    """The studies that a reader found, with what ingest must know about the data set as a whole."""

    studies: list[Study]
    image_roots: list[Path]  # Images are sought in these folders or archives, unless the user names one.
    sections: str  # This says which text the reports hold, such as "findings".
    study_id: Callable[[str], str] = str  # This turns an id in a split file into the id of a study.
    # This maps a list of all files to each study id's images, for studies whose own names are not found.
    guess_images: Callable[[list[str]], dict[str, list[str]]] | None = None
    image_subfolders: tuple[str, ...] = ()  # The publisher's archives unpack into these, under a root.
    image_advice: str = ""  # This is shown if too many images are missing.
    states_priors: bool = False  # If it does not, the priors follow from the dates.
    names_patients: bool = True  # If it does not, each study's `patient` is only the study's id.
    named_after_images: bool = False  # The source has no ids, so each study has its first image's name.
    published: bool = False  # Papers report on a published split, so it must stay whole.
    label_names: list[str] | None = None  # If the studies have labels alone, these are all that occur.
    # It has made the reports plain text. The papers' data sets skip it, so that they stay as published.
    unwrapper: Unwrapper = field(default_factory=Unwrapper)

    @property
    def kept(self) -> list[Study]:
        """The studies that have not been skipped so far."""
        return [study for study in self.studies if not study.skip_reason]


@dataclass(frozen=True)
class Reader(Generic[Location]):
    """A pair of functions that recognise and read one format of data set.

    `locate(files)` is given the files at one depth of the user's folder. It returns the data set's main
    file, or None if the files are not in this format. `read(main_file, source, unpack_folder)` returns the
    studies, and may unpack archives under `unpack_folder`.
    """

    locate: Callable[[list[Path]], Location | None]
    read: Callable[[Location, Source, Path], Reading]
    has_published_split: bool = False  # The format comes with its authors' split.
    reads_any_file: bool = (
        False  # If the user chooses the format, it is tried on a file that `locate` missed.
    )
    is_last_resort: bool = False  # It is tried only if no other format is found, at any depth.


def chosen_sections(source: Source) -> str:
    """Returns the sections that the user asked for, which by default are the findings."""
    return "findings" if source.sections == "auto" else source.sections


def join_sections(sections: str, findings: str, impression: str) -> list[str]:
    """Returns a study's `reports`: its chosen sections as one text, or no text if they are empty."""
    parts = {"findings": [findings], "impression": [impression], "both": [findings, impression]}[sections]
    texts = [part.strip() for part in parts if part.strip()]
    if len(texts) == 2 and unicodedata.normalize("NFC", texts[0])[-1].isalnum():
        texts[0] += "."
    return [" ".join(texts)] if texts else []


def parse_view(text: str) -> str:
    """Returns "frontal" or "lateral" if the text names exactly one of them, as "PA" does, or else ""."""
    lowered = unicodedata.normalize("NFKC", text).lower()
    unhyphenated = re.sub(r"(?<=tero)[\W_](?=anterior|posterior)", "", lowered)
    words = set(re.findall("[a-z]+", unhyphenated))
    views = [view for view, names in _VIEW_WORDS.items() if words & names]
    return views[0] if len(views) == 1 else ""


def check_report_size(size: int, row: int) -> None:
    """Raises if a file of `size` bytes is too large to be one report."""
    if size > MAX_REPORT_BYTES:
        raise MedreportError(f"Report file number {row} is larger than 1 MB, the limit for one report.")


def read_head(path: Path) -> str:
    """Returns the start of a file, unzipped and in lower case, which is enough to recognise its format."""
    try:
        with path.open("rb") as stream:
            data = stream.read(4096)
        if data.startswith(b"\x1f\x8b"):
            with gzip.open(path) as unzipped:
                data = unzipped.read(4096)
    except (OSError, EOFError, zlib.error):
        return ""
    return data.decode("ascii", "ignore").replace("\0", "").lower()


def find_table(files: Iterable[Path], *columns: str, without: Iterable[str] = ()) -> Path | None:
    """Returns the first delimited table whose header has all of `columns` and none of `without`.

    Give the names in lower case and without punctuation, as in "studyid".
    """
    for path in files:
        if path.suffix.lower() in (".csv", ".tsv", ".gz"):
            for line in read_head(path).splitlines()[:10]:
                cells = {re.sub(r"[\W_]", "", cell) for cell in re.split("[,;\t|]", line)}
                if cells.issuperset(columns) and cells.isdisjoint(without):
                    return path
    return None


def files_by_depth(path: Path) -> Iterator[list[Path]]:
    """Yields the files in a folder, then those in its subfolders, and so on. A file yields only itself."""
    if not path.is_dir():
        yield [path]
        return
    folders = [path]
    for _ in range(_MAX_DEPTH):
        entries = [entry for folder in folders for entry in _visible_entries(folder)]
        yield [Path(entry) for entry in entries if entry.is_file()]
        # MIMIC's patient folders are many, and never hold a table.
        folders = [Path(e) for e in entries if e.is_dir() and not re.fullmatch(r"p\d\d|p\d{8}", e.name)]


def files_under(path: Path) -> list[Path]:
    """Returns all the files of `files_by_depth`, the shallowest first."""
    return [file for files in files_by_depth(path) for file in files]


def sibling_files(path: Path) -> list[Path]:
    """Returns the files in the same folder as `path`, including itself."""
    return next(files_by_depth(path.parent))


def is_hidden(name: str) -> bool:
    """Returns whether a file or folder is hidden, or was left by an operating system, Excel or ingest."""
    return name.startswith((".", "~$", "__MACOSX")) or name.endswith(".unpacked")


def _visible_entries(folder: Path) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            return sorted((entry for entry in entries if not is_hidden(entry.name)), key=lambda e: e.name)
    except PermissionError:
        return []
