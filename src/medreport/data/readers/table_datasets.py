"""Reads CheXpert Plus, ReXGradient-160K and PadChest-GR, by turning each into a table for `table.py`."""

import json
import logging
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

import pandas as pd

from medreport.data.archives import is_archive, unpack
from medreport.data.headers import find_column
from medreport.data.image_files import without_suffix
from medreport.data.readers import table
from medreport.data.readers.base import Reader, Reading, files_under, find_table, read_head, sibling_files
from medreport.data.readers.chexpert_labels import add_labels
from medreport.data.readers.table_columns import COLUMN_NAMES, TEXT_ROLES
from medreport.data.sections import without_signature
from medreport.data.source import Role, Source
from medreport.data.splits import parse_split, require_split, split_in_name
from medreport.data.tables import clean_id, clean_text, read_table
from medreport.errors import MedreportError

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TableDataset:
    """A published data set that can be read as one table. The three of them stand at the end of this file."""

    is_main_file: Callable[[Path], bool]
    read_rows: Callable[[Path, Source, Path], pd.DataFrame]  # This takes the arguments of `Reader.read`.
    image_subfolders: tuple[str, ...]
    image_advice: str
    # These name the columns that the usual names would not find.
    columns: dict[Role, str] = field(default_factory=dict)
    default_sections: Literal["auto", "both"] = "auto"
    postprocess: Callable[[Reading, Path], None] | None = None  # This is given the main file too.

    def reader(self) -> Reader[Path]:
        """Returns this data set's entry for the registry."""
        return Reader(self.locate, self.read, has_published_split=True, reads_any_file=True)

    def locate(self, files: list[Path]) -> Path | None:
        """Returns the data set's main file, if it is among `files`."""
        return next(filter(self.is_main_file, files), None)

    def read(self, path: Path, source: Source, unpack_folder: Path) -> Reading:
        """Reads the studies. Their images are sought beside the main file, or one folder above it."""
        if source.sections == "auto" and source.columns.keys().isdisjoint(TEXT_ROLES):
            source = replace(source, sections=self.default_sections)
        rows = self.read_rows(path, source, unpack_folder)
        reading = table.read_frame(path, rows, replace(source, columns=self.columns | source.columns))
        nearby = (path.parent, path.parent.resolve().parent)
        roots = (root for root in nearby if any((root / name).is_dir() for name in self.image_subfolders))
        reading.image_roots = [next(roots, path.parent)]
        reading.image_subfolders = self.image_subfolders
        reading.image_advice = self.image_advice
        if self.postprocess:
            self.postprocess(reading, path)
        return reading


def _read_with_columns(path: Path, source: Source, *names: str) -> pd.DataFrame:
    """Reads a table that must have the columns `names`, and gives them exactly that spelling."""
    frame = read_table(path, expect=[[name] for name in names], encoding=source.encoding)
    return frame.rename(columns={find_column(frame, [name]): name for name in names})


def _is_chexpert_table(path: Path) -> bool:
    # A further column of images shows that someone has made it a table of their own.
    usual_image_columns = [name.replace("_", "") for name in COLUMN_NAMES["image"]]
    return find_table([path], "pathtoimage", "deidpatientid", without=usual_image_columns) is not None


def _chexpert_study_id(image: str) -> str:
    """Returns an id such as patient00001_study1, given the path of one of the study's images."""
    match = re.search(r"(patient\d+)[\\/](study\d+)[\\/]", image.lower())
    return "_".join(match.groups()) if match else ""


def _read_chexpert_rows(path: Path, source: Source, unpack_folder: Path) -> pd.DataFrame:
    """Returns CheXpert Plus's table with study ids and a test split, and without the reports' signatures."""
    rows = _read_with_columns(path, source, "path_to_image", "deid_patient_id")
    rows["study_id"] = rows["path_to_image"].map(_chexpert_study_id)
    # The table says .jpg, but the published images are .png.
    names = (name.strip() for name in rows["path_to_image"])
    rows["path_to_image"] = [f"{without_suffix(name)}.png" if name else "" for name in names]
    rows = rows.rename(columns={find_column(rows, ["frontal_lateral"]): "view"})
    for name in ("section_findings", "section_impression"):
        if column := find_column(rows, [name]):
            rows[column] = rows[column].map(without_signature)
    if (split := find_column(rows, ["split"])) and "test" not in map(parse_split, set(rows[split])):
        rows[split] = ["test" if parse_split(name) == "val" else name for name in rows[split]]
        if source.split_by == "auto" and not source.split_file:
            log.info("CheXpert Plus has no test split, so its `valid` studies serve as one.")
    return rows


def _add_chexpert_labels(reading: Reading, path: Path) -> None:
    """Adds CheXbert's labels of the chosen section, if their file lies near the table `path`."""
    # There is a third file, of whole reports, whose rows are said not to match the images.
    name = "findings_fixed.json" if reading.sections == "findings" else "impression_fixed.json"
    candidates = [path.parent / "chexbert_labels" / name, path.with_name(name)]
    if file := next(filter(Path.is_file, candidates), None):
        add_labels({study.id: study for study in reading.studies}, file, "path_to_image", _chexpert_study_id)


def _is_rexgradient_metadata(path: Path) -> bool:
    # Its name is enough, or a damaged file's split would go missing unnoticed.
    if path.name.lower().endswith("_metadata_view_position.json"):
        return True
    first_study = r'\s*\{\s*"p[^"]*_a[^"]*_s[^"]*"\s*:\s*\{'
    return path.suffix.lower() == ".json" and re.match(first_study, read_head(path)) is not None


def _read_rexgradient_rows(path: Path, source: Source, unpack_folder: Path) -> pd.DataFrame:
    """Returns the rows of all ReXGradient's splits, or of one if the user has named its file."""
    files = [path] if path == Path(source.path or "") else sibling_files(path)
    by_stem = {file.stem.lower(): file for file in files if _is_rexgradient_metadata(file)}
    frames = []
    for stem, file in by_stem.items():
        if f"{stem}_view_position" not in by_stem:  # That file has the same studies, with their views.
            frame = _read_with_columns(file, source, "id", "PatientID", "ImagePath", "Findings", "Impression")
            frames.append((frame, split_in_name(file.stem)))
    rows = table.stack_tables(frames)
    rows = rows.rename(columns={find_column(rows, ["ImageViewPosition"]): "view"})
    for section in ("Findings", "Impression"):
        rows[section] = rows[section].replace(r"(?i)^\s*none\.?\s*$", "", regex=True)
    rows["ImagePath"] = [
        [re.sub(r"^\.\./deid_png/", "", name) for name in cell] if isinstance(cell, list) else cell
        for cell in rows["ImagePath"]
    ]
    return rows


def _put_laterals_last(reading: Reading, path: Path) -> None:
    """Moves each study's laterals behind its images of unknown view, which are mostly the frontals."""
    for study in reading.studies:
        pairs = sorted(zip(study.images, study.views, strict=True), key=lambda pair: pair[1] == "lateral")
        study.images = [image for image, _ in pairs]
        study.views = [view for _, view in pairs]


def _is_padchest_reports(path: Path) -> bool:
    return path.suffix.lower() == ".json" and (
        path.name.lower().startswith("grounded_reports_")
        or all(f'"{key}"' in read_head(path) for key in ("findings", "sentence_en", "abnormal"))
    )


def _read_padchest_rows(path: Path, source: Source, unpack_folder: Path) -> pd.DataFrame:
    """Returns a row for each of PadChest-GR's studies, whose report is its findings' English sentences."""
    rows = _read_with_columns(path, source, "StudyID", "ImageID")
    try:
        studies = [[json.loads(item) for item in cell] for cell in rows.pop(find_column(rows, ["findings"]))]
        sentences = [[clean_text(finding["sentence_en"] or "") for finding in study] for study in studies]
        abnormal = [[finding for finding in study if finding["abnormal"]] for study in studies]
    except (KeyError, TypeError, ValueError, AttributeError):
        raise MedreportError(
            f"{path} must give each study a list of `findings`, each with `sentence_en` and `abnormal`."
        ) from None
    rows = rows.assign(
        findings=[" ".join(f"{s}." if s[-1].isalnum() else s for s in study if s) for study in sentences],
        labels=[[label for finding in study for label in finding.get("labels") or ()] for study in abnormal],
        normal=[str(not study) for study in abnormal],
        view="frontal",
    )
    master = _read_padchest_master_table(path, source, unpack_folder).drop_duplicates().set_index("ImageID")
    return rows.drop(columns=master.columns, errors="ignore").join(master, on="ImageID").fillna("")


def _read_padchest_master_table(path: Path, source: Source, unpack_folder: Path) -> pd.DataFrame:
    """Returns each image's patient, split and date. Its sentences omit the normal ones, so are unused."""
    files = sibling_files(path)
    archives = [file for file in files if is_archive(file) and file.name.lower().startswith("master_table")]
    for archive in archives:
        files += files_under(unpack(archive, unpack_folder))
    by_name = (file for file in files if file.name.lower() == "master_table.csv")
    file = next(by_name, None) or find_table(files, "imageid", "patientid", "split")
    if not file:
        raise MedreportError(
            f"PadChest-GR's patients and split are in master_table.csv. Put it beside {path}."
        )
    master = _read_with_columns(file, source, "ImageID", "PatientID", "split")
    master["ImageID"] = master["ImageID"].str.strip()
    master["PatientID"] = [clean_id(cell, file, row) for row, cell in master["PatientID"].items()]
    master["split"] = [require_split(cell, file, row) for row, cell in master["split"].items()]
    columns = ["ImageID", "PatientID", "split"]
    if date := find_column(master, ["StudyDate"]):
        columns.append(date)
    return master[columns]


CHEXPERT_PLUS = TableDataset(
    is_main_file=_is_chexpert_table,
    read_rows=_read_chexpert_rows,
    image_subfolders=("PNG/PNG", "PNG", "DICOM/Uncompressed"),
    image_advice=(
        "CheXpert Plus's images come in archives of their own, to be unpacked first. DICOM/Uncompressed is "
        "reported to lack about 6% of them, so download the PNG archives and unpack them into PNG/."
    ),
    columns={"image": "path_to_image", "patient": "deid_patient_id"},
    default_sections="both",  # Three studies in four have only an impression.
    postprocess=_add_chexpert_labels,
)
REXGRADIENT = TableDataset(
    is_main_file=_is_rexgradient_metadata,
    read_rows=_read_rexgradient_rows,
    image_subfolders=("deid_png",),
    image_advice=(
        "ReXGradient's images come as deid_png.part00 to 09, one zstd tar, to be joined and unpacked first."
    ),
    columns={"id": "id"},
    postprocess=_put_laterals_last,
)
PADCHEST_GR = TableDataset(
    is_main_file=_is_padchest_reports,
    read_rows=_read_padchest_rows,
    image_subfolders=("Padchest_GR_files", "Padchest_GR_files/PadChest_GR", "PadChest_GR"),
    image_advice=(
        "PadChest-GR's images come as PadChest_GR.zip.001 to 037, one zip, to be joined and unpacked first."
    ),
)
