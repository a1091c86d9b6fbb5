"""The work of `medreport cases`: it lists the studies in which a run missed or invented each finding."""

from collections.abc import Iterator
from pathlib import Path

import pandas as pd

from medreport.data.studies import read_studies
from medreport.data.vocabulary import Vocabulary
from medreport.errors import MedreportError
from medreport.metrics.labellers import get_labeller
from medreport.metrics.labelling.base import majority_vote
from medreport.metrics.labels import Labels
from medreport.metrics.objective import study_scores
from medreport.project.layout import Layout
from medreport.project.params import read_params
from medreport.settings import unknown

COLUMNS = ["finding", "error", "id", "wrong_findings", "rouge_l", "images", "reference", "prediction"]


def worst_cases(experiment: str, *, finding: str | None, split: str, seed: int | None) -> pd.DataFrame:
    """Returns a row for each finding that a report missed or invented, with the worst studies first.

    A study is worse if its report has more findings wrong, or as many and a lower ROUGE-L. Without a
    labeller, every study gets one row with no finding. The finding with the most errors comes first.
    """
    params = read_params(Path("params.yaml"))  # A colleague who has only pulled the runs has no plans.
    layout = Layout(params.dataset)
    cases = _read_cases(layout, experiment, split, seed)
    splitter = Vocabulary.load(layout.vocabulary, with_splitter=True).splitter
    references, reports = cases["reference"].map(list).tolist(), cases["prediction"].tolist()
    cases = cases.assign(rouge_l=study_scores("rouge_l", references, reports, splitter), reference=references)

    labeller = get_labeller(params.data.labeller, params.hardware.device)
    if labeller is None:
        if finding:
            raise MedreportError("This data set has no labeller, so its cases cannot be listed by finding.")
        return cases.assign(finding="", error="", wrong_findings=0).sort_values(["rouge_l", "id"])[COLUMNS]

    errors = pd.concat(_errors(cases, Labels(labeller, params.scoring.uncertain)))
    errors = errors.assign(
        wrong_findings=errors.groupby("id")["id"].transform("size"),
        count=errors.groupby("finding")["id"].transform("size"),
    )
    if finding:
        classes = {name.lower(): name for name in labeller.classes if name != labeller.normal_class}
        if finding.lower() not in classes:
            raise unknown("finding", finding, classes.values())
        errors = errors[errors["finding"] == classes[finding.lower()]]
    order = {"count": False, "finding": True, "wrong_findings": False, "rouge_l": True, "id": True}
    return errors.sort_values(list(order), ascending=list(order.values()), ignore_index=True)[COLUMNS]


def _read_cases(layout: Layout, experiment: str, split: str, seed: int | None) -> pd.DataFrame:
    """Returns a run's reports with their references and images. By default the run has the lowest seed."""
    files = {path.relative_to(layout.predictions).parts for path in layout.predictions.glob("*/*/*.parquet")}
    if not files:
        raise MedreportError(f"There are no reports in {layout.predictions}. Run `dvc repro` first.")
    if not (seeds := sorted({int(number) for name, number, _ in files if name == experiment})):
        raise unknown("experiment", experiment, sorted({name for name, _, _ in files}))
    seed = seeds[0] if seed is None else seed
    if seed not in seeds:
        raise unknown(f"seed of {experiment}:", seed, seeds)
    if not (path := layout.prediction(experiment, seed, split)).is_file():
        raise unknown(
            f"split of {experiment}:", split, sorted(each.stem for each in path.parent.glob("*.parquet"))
        )
    images = read_studies(layout.studies).set_index("id")["images"].map(list)
    return pd.read_parquet(path, columns=["id", "reference", "prediction"]).join(images, on="id")


def _errors(cases: pd.DataFrame, labels: Labels) -> Iterator[pd.DataFrame]:
    """Yields the cases that missed each finding, and those that invented it, as the clinical scores count."""
    labeller = labels.labeller
    truth = majority_vote(labels, cases["reference"].tolist())
    stated = labels(cases["prediction"].tolist())
    for name, is_true, is_stated in zip(labeller.classes, truth.T, stated.T, strict=True):
        if name != labeller.normal_class:
            yield cases[is_true & ~is_stated].assign(finding=name, error="missed")
            yield cases[is_stated & ~is_true].assign(finding=name, error="invented")
