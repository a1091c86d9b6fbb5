"""Refuses, before any training, the settings that only the studies can show to be wrong."""

from collections.abc import Sequence
from typing import TypedDict

import pandas as pd

from medreport.data.context import OPTIONAL_COLUMNS
from medreport.data.studies import EXTRA_SPLIT, RESERVED_COLUMNS, assign_folds, read_studies
from medreport.data.study_labels import require_reports
from medreport.data.words import get_splitter
from medreport.errors import MedreportError
from medreport.metrics.evaluation.results import check_protocols
from medreport.metrics.labellers import check_recognises, get_labeller
from medreport.project.dataset_plan import data_is_restricted, read_dataset_plan
from medreport.project.layout import Layout
from medreport.settings import unknown


class CheckPlan(TypedDict):
    """The settings that the check stage holds against the studies."""

    splits: list[str]  # those that are scored
    protocols: list[str]
    words: str
    by: list[str]  # the columns of `scoring.by`
    context: list[str]  # the columns that some method reads as context
    extra_data: list[str]  # the experiments that set `train.extra_data`
    folds: int


def run(layout: Layout) -> None:
    """Raises a MedreportError if the studies do not suit the settings. It writes nothing."""
    plan = layout.read_plan("check", CheckPlan)
    dataset = read_dataset_plan(layout)
    studies = read_studies(layout.studies)
    require_reports(studies)
    _check_splits(layout, studies, plan)
    check_subset_columns(layout, studies, plan["by"])
    _check_context_columns(studies, plan["context"])
    check_protocols(
        studies, plan["protocols"], plan["splits"], dataset["min_count"], get_splitter(plan["words"])
    )
    if labeller := get_labeller(dataset["labeller"], layout.read_hardware()["device"]):
        training_reports = studies.loc[studies["split"] == "train", "reports"]
        check_recognises(labeller, [reports[0] for reports in training_reports])


def check_subset_columns(layout: Layout, studies: pd.DataFrame, columns: Sequence[str]) -> None:
    """Refuses a column of `scoring.by` that is unknown, or that would single out a patient.

    Each of its values names a subset in results.csv, which is meant to be committed.
    """
    for column in columns:
        if column not in studies:
            raise unknown("column in scoring.by:", column, studies.columns)
        values = studies[column].dropna().map(str).str.strip()
        patients_by_value = studies["patient"].groupby(values[values != ""]).nunique()
        identifying = (patients_by_value == 1).sum()
        if identifying and data_is_restricted(layout):
            raise MedreportError(
                f"The column {column!r} in scoring.by has values that belong to a single patient "
                f"({identifying:,} of them), and they would be written to {layout.results}. Score by a "
                "column that groups patients, such as a site or an age band."
            )


def _check_splits(layout: Layout, studies: pd.DataFrame, plan: CheckPlan) -> None:
    """Refuses an empty split that is trained on or scored, and too few patients for the folds."""
    present = set(studies["split"])
    for split in ("train", "val", *plan["splits"]):
        if split not in present:
            alternative = ", or take it out of scoring.splits" if split == "test" else ""
            raise MedreportError(
                f"The {split} split is empty. Add studies or change how they are split{alternative}."
            )
    if plan["extra_data"] and EXTRA_SPLIT not in present:
        raise MedreportError(
            f"{plan['extra_data'][0]} sets train.extra_data, and {layout.dataset} has no extra studies. They "
            "are those that the data set's split_file leaves out, and its `extra_data: true` keeps them."
        )
    if plan["folds"]:
        assign_folds(studies, plan["folds"])


def _check_context_columns(studies: pd.DataFrame, columns: Sequence[str]) -> None:
    """Refuses a context column that is absent, or that is reserved because it would give the report away."""
    allowed = studies.columns.drop(list(RESERVED_COLUMNS), errors="ignore")
    for column in columns:
        if column not in (*allowed, *OPTIONAL_COLUMNS):
            raise unknown("column that a method reads as context:", column, allowed)
