"""Writes the report page, `reports/<dataset>/index.html`, with the results, curves and case studies."""

from collections.abc import Sequence
from typing import Literal

import pandas as pd

from medreport.files import write_text
from medreport.metrics.labellers import get_labeller
from medreport.progress import progress
from medreport.project.dataset_plan import data_is_restricted, read_dataset_plan
from medreport.project.histories import lowest_shares
from medreport.project.layout import Layout
from medreport.project.results import ProjectResults, TablesPlan
from medreport.reporting.data_statistics import DataStatistics
from medreport.reporting.featured import featured_experiments
from medreport.reporting.page.cases import OVERLAY_SIZE, Cases, FindingMarker, build_case, choose_studies
from medreport.reporting.page.render import render_page
from medreport.reporting.scores import ResultSet, choose_results
from medreport.reporting.table import ExperimentInfo, Page
from medreport.reporting.write import dataset_tables
from medreport.settings import Values, build

MAX_FEATURED = 4


class PagePlan(TablesPlan):
    """The settings of the page stage. The page shows every table, so they include the tables'."""

    page: Values  # a `Page`
    uncertain: Literal["negative", "positive"]  # what an uncertain finding counts as
    shown_seed: int  # the seed of the runs whose reports the cases show


def run(layout: Layout) -> None:
    """Writes the page. Cases of restricted data go only into a second page, which git ignores."""
    plan = layout.read_plan("page", PagePlan)
    settings = build(Page, plan["page"], "page")
    project = ProjectResults(layout, plan)
    sources, r2gen = choose_results(project.results, project.dataset, project.settings, project.verdicts)
    scores = sources[0]
    digits = project.settings.digits
    rows = [row for row in project.rows if row.name in scores.seeds]  # A grid has no test scores.
    corpus = DataStatistics(project.studies)
    curriculum = lowest_shares(project.histories)
    tables = dataset_tables(
        sources, r2gen, rows, corpus, curriculum, digits, project.metrics, project.selection_tables
    )
    cases = None
    if settings.cases:
        cases = _compose_cases(layout, plan, settings, rows, project.studies, scores)

    def render(cases: Cases | None, *, private: bool = False, withheld: str = "") -> str:
        return render_page(
            scores, rows, tables, project.histories, cases, digits=digits, private=private, withheld=withheld
        )

    public_page, private_page = layout.reports / "index.html", layout.data / "cases.html"
    if cases and data_is_restricted(layout):
        write_text(private_page, render(cases, private=True))
        write_text(public_page, render(None, withheld=private_page.as_posix()))
        print(f"The report page is {public_page}. With cases, which are patient data, it is {private_page}.")
    else:
        write_text(public_page, render(cases))
        private_page.unlink(missing_ok=True)
        print(f"The report page is {public_page}.")


def _compose_cases(
    layout: Layout,
    plan: PagePlan,
    settings: Page,
    rows: Sequence[ExperimentInfo],
    studies: pd.DataFrame,
    scores: ResultSet,
) -> Cases:
    """Draws some studies of a split, and gives each every experiment's report and the featured heat maps."""
    seed, split = plan["shown_seed"], scores.split
    shown = choose_studies(studies[studies["split"] == split], settings.cases, settings.seed)
    featured = _featured_rows(settings, rows, scores.baseline)
    overlays = {}
    for row in progress(featured, "Explaining", "runs"):
        if row.role == "model":
            from medreport.project.overlays import draw_overlays

            model = layout.run(row.name, seed) / "model"
            overlays[row.name] = draw_overlays(model, shown, OVERLAY_SIZE, studies)
    predictions = {
        row.name: pd.read_parquet(layout.prediction(row.name, seed, split)).set_index("id")["prediction"]
        for row in rows
    }
    labeller = get_labeller(read_dataset_plan(layout)["labeller"], layout.read_hardware()["device"])
    marker = FindingMarker(labeller, plan["uncertain"])
    cases = [
        build_case(
            study,
            {row: predictions[row.name][study.id] for row in rows},
            {row: overlays.get(row.name, {}).get(study.id) for row in featured},
            marker,
        )
        for study in shown
    ]
    return Cases(cases, settings.seed, seed, labeller.name if labeller else "")


def _featured_rows(
    settings: Page, rows: Sequence[ExperimentInfo], baseline: str | None
) -> list[ExperimentInfo]:
    """Returns the experiments that each case leads with."""
    if settings.featured is None:
        return featured_experiments(rows, baseline, MAX_FEATURED)
    by_name = {row.name: row for row in rows}
    return [by_name[name] for name in dict.fromkeys(settings.featured)]
