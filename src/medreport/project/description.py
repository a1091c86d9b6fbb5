"""Describes a data set for its tables: which studies it holds, the notes on them, and what was claimed.

The description is stored beside the tables. So `medreport table`, and the table that joins all data sets,
need neither the plan nor the studies.
"""

from dataclasses import asdict, dataclass

import pandas as pd
import pyarrow.compute as pc
import pyarrow.parquet as pq

from medreport.data.public_data import is_papers_split, recognise
from medreport.data.vocabulary import END, Vocabulary
from medreport.errors import MedreportError
from medreport.files import check_version, file_digest, read_json, write_json
from medreport.metrics.evaluation.claims import Design
from medreport.project.dataset_plan import read_dataset_plan
from medreport.project.layout import Layout
from medreport.reporting.published import papers_split
from medreport.reporting.scores import Dataset
from medreport.reporting.table import Column, ExperimentInfo, Tables
from medreport.settings import Values, build

FORMAT = 1
ALONE = "alone"  # `medreport train` puts its scores and tables in this folder, inside the data set's.
_FILE = "tables/dataset.json"
_MAX_CUT_SHARE = 0.1  # A length limit that cuts more of the training reports gets a note.


@dataclass(frozen=True)
class Presentation:
    """All that is needed, beside results.csv and gaps.csv, to make any table of a data set's scores."""

    dataset: Dataset
    design: Design
    experiments: tuple[ExperimentInfo, ...]
    columns: tuple[Column, ...]  # These give each score's title and direction.
    settings: Tables


def describe_dataset(layout: Layout, studies: pd.DataFrame) -> Dataset:
    """Returns what the tables need to know of the current data set."""
    plan = read_dataset_plan(layout)
    return Dataset(
        layout.dataset,
        plan["synthetic"],
        plan["size"],
        is_iu_xray=recognise(studies) == "iu_xray",
        papers_split=papers_split(studies),
        has_board_studies=is_papers_split(studies, ["test"]),
        max_length=Vocabulary.load(layout.vocabulary).max_length,
        min_count=plan["min_count"],
        notes=(*studies.attrs.get("notes", ()), *_length_notes(layout, studies)),
    )


def write_presentation(layout: Layout, presentation: Presentation) -> None:
    """Stores how a data set's scores are shown, with the digest of the results that this belongs to."""
    stored = {"format": FORMAT, "results": file_digest(layout.results)}
    write_json(layout.reports / _FILE, stored | asdict(presentation))


def read_presentation(layout: Layout) -> Presentation:
    """Returns what `write_presentation` stored, and raises if that is not of the present results."""
    if not layout.results.is_file():
        raise MedreportError(f"There is no {layout.results}. Run `dvc repro` or `medreport train` first.")
    stored = _read_stored(layout)
    if "experiments" not in stored:
        raise MedreportError(f"The tables of {layout.results} are missing or out of date. Run `dvc repro`.")
    del stored["format"], stored["results"]
    return build(Presentation, stored, str(layout.reports / _FILE))


def read_description(layout: Layout) -> tuple[Dataset, Design] | None:
    """Returns the data set and the claims of these very results, or None if none are stored."""
    if not (stored := _read_stored(layout)):
        return None
    where = str(layout.reports / _FILE)
    return build(Dataset, stored["dataset"], where), build(Design, stored["design"], where)


def _read_stored(layout: Layout) -> Values:
    """Returns the stored file's content, or nothing if it is missing or belongs to other results."""
    path = layout.reports / _FILE
    if not path.is_file():
        return {}
    stored = read_json(path)
    check_version("description of a data set", path, stored.get("format"), FORMAT)
    return stored if stored["results"] == file_digest(layout.results) else {}


def _length_notes(layout: Layout, studies: pd.DataFrame) -> list[str]:
    """Returns a note if the length limit cuts many training reports. A cut one has no end token."""
    training_ids = studies.loc[studies["split"] == "train", "id"].tolist()
    reports = pc.list_flatten(pq.read_table(layout.tokens, filters=[("id", "in", training_ids)])["tokens"])
    ended = pc.sum(pc.equal(pc.list_flatten(reports), END)).as_py()
    cut = len(reports) - ended
    if cut <= _MAX_CUT_SHARE * len(reports):
        return []
    limit = Vocabulary.load(layout.vocabulary).max_length
    return [
        f"The length limit (max_length: {limit}) cuts {cut:,} of the {len(reports):,} training reports "
        f"({cut / len(reports):.0%}), so the models never saw how those end."
    ]
