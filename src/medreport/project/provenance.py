"""Finds what a model was trained on, from its own folder and, where that is at hand, from its project."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pandas as pd

from medreport.data.studies import EXTRA_SPLIT, is_studies_table, read_studies
from medreport.files import read_json
from medreport.inference.training_overlap import TrainingSet, find_overlap
from medreport.model_sources import is_pointer, source_folders
from medreport.project.dataset_plan import read_dataset_plan
from medreport.project.layout import Layout
from medreport.training.data_origin import Origin, patient_keys
from medreport.training.model_folder import read_run_config


@dataclass(frozen=True)
class ProjectRun:
    """A run that still lies in the project that trained it."""

    project: Path
    layout: Layout
    record: dict[str, Any]  # its run.json

    @property
    def data_unchanged(self) -> bool:
        """Whether the project still has the very studies and vocabulary that the run was trained on."""
        if not all(file.is_file() for file in self.layout.training_data):
            return False
        return self.layout.data_digest() == self.record["data"]

    @property
    def start(self) -> Path | None:
        """The folder of the model that it was fine-tuned from, which may be gone."""
        if not (start := self.record.get("start")):
            return None
        earlier_run = self.layout.run(start, self.record["seed"]) / "model"
        return earlier_run if earlier_run.is_dir() else self.project / Path(start).expanduser()


def find_run(folder: Path) -> ProjectRun | None:
    """Returns the run that a model folder belongs to, or None if the folder has left its project."""
    run_folder = folder.resolve().parent
    if not (run_folder / "run.json").is_file():
        return None
    record = read_json(run_folder / "run.json")
    for project in run_folder.parents:
        layout = Layout(record["dataset"], project)
        if layout.run(record["experiment"], record["seed"]) == run_folder and layout.plans.is_dir():
            return ProjectRun(project, layout, record)
    return None


def origin_of(folder: Path) -> Origin | None:
    """Returns the folder's origin, with what its project can add to it or has marked as restricted since."""
    if is_pointer(folder):
        return Origin.of_pool([origin_of(source) for source in source_folders(folder)])
    origin = None
    for model, run in reversed(_lineage(folder)):
        start_origin = origin
        origin = Origin.load(model)
        if run is None:
            continue
        marked = read_dataset_plan(run.layout)["marked_restricted"]
        complete = origin and origin.lists_all_images and not origin.unverified
        if not complete and run.data_unchanged:
            dataset = {"dataset": run.layout.dataset, "marked_restricted": marked}
            studies = read_studies(run.layout.studies)
            recomputed = Origin.from_studies(dataset, studies, read_run_config(model), run.record["seed"])
            if run.start:
                recomputed = recomputed.fine_tuned_from(start_origin)
            origin = _merge_origins(origin, recomputed)
        if origin and (marked or (start_origin and start_origin.restricted)):
            origin = replace(origin, restricted=True)
    return origin


def training_set(folder: Path) -> TrainingSet:
    """Returns the images and patients that a model was trained on.

    Its folder holds no id, so the patients are looked up in the projects that trained it.
    """
    if (origin := origin_of(folder)) is None:
        return TrainingSet(None, frozenset())
    patients: set[str] = set()
    runs = [run for source in source_folders(folder) for _, run in _lineage(source) if run]
    tables = {run.layout.studies for run in runs if run.layout.studies.is_file()}
    for table in tables | _outside_tables(runs):
        studies = read_studies(table)
        patients |= set().union(*patient_keys(studies)[origin.trained_on(studies)])
    return TrainingSet(origin, frozenset(patients), patients_checked=bool(tables))


def held_out_studies_seen(folder: Path, studies: pd.DataFrame) -> int:
    """Counts the studies outside the table's training splits whose image or patient the model has seen."""
    held_out = ~studies["split"].isin(["train", EXTRA_SPLIT])
    return int(find_overlap(studies, held_out, training_set(folder)).either.sum())


def _outside_tables(runs: list[ProjectRun]) -> set[Path]:
    """Returns the tables of outside studies that these runs were trained on, where they still exist."""
    settings = [(run.project, run.record["recipe"]["train"].get("outside_data")) for run in runs]
    paths = (project / Path(path).expanduser() for project, path in settings if path)
    return set(filter(is_studies_table, paths))


def _lineage(folder: Path) -> list[tuple[Path, ProjectRun | None]]:
    """Returns the model, then the one that it was fine-tuned from, and so on, as far as they can be found."""
    models: dict[Path, ProjectRun | None] = {}
    model: Path | None = folder.resolve()
    while model and model not in models:
        run = find_run(model)
        models[model] = run
        model = run.start.resolve() if run and run.start else None
    return list(models.items())


def _merge_origins(stored: Origin | None, recomputed: Origin) -> Origin:
    """Returns `recomputed`, keeping the restriction and the training images that were stored at training."""
    if stored is None:
        return recomputed
    return replace(recomputed.with_images_of(stored), restricted=stored.restricted or recomputed.restricted)
