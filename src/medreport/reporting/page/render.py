"""Puts the report page together from its summary, charts, cases and tables."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import pandas as pd

from medreport.notices import MAP_NOTICE
from medreport.reporting import panels
from medreport.reporting.notes import TEST_NOTE
from medreport.reporting.offline.document import render_html
from medreport.reporting.page import charts, grids
from medreport.reporting.page.answers import answer_methods
from medreport.reporting.page.cases import Cases
from medreport.reporting.page.ranking import experiment_label, group_heading
from medreport.reporting.page.summary import summarise
from medreport.reporting.scores import ResultSet
from medreport.reporting.table import ExperimentInfo, Table
from medreport.reporting.write import is_redundant_twin


def render_page(
    scores: ResultSet,
    experiments: Sequence[ExperimentInfo],
    tables: Mapping[str, Table],
    histories: pd.DataFrame,
    cases: Cases | None,
    *,
    digits: int,
    private: bool = False,
    withheld: str = "",
) -> str:
    """Returns the HTML of the report page. Only `cases` puts a study's id, image or text on it.

    A `private` page warns that it holds patient data. A page that leaves its cases out for that reason gives
    the path `withheld`, of the copy that has them.
    """
    shown = [table for table in tables.values() if not is_redundant_twin(table) and table.name != "claims"]
    return render_html(
        Path(__file__).with_name("templates") / "page.html",
        scores=scores,
        experiments=experiments,
        seeds=sorted(set().union(*scores.seeds.values())),
        summary=summarise(scores, experiments, digits),
        answers=answer_methods(scores, experiments, tables["all_experiments"].columns, digits),
        test_note=TEST_NOTE,
        map_notice=MAP_NOTICE,
        claims=tables.get("claims"),
        overview=charts.overview_chart(scores, experiments),
        findings=charts.finding_grid(scores, experiments),
        calibrations=charts.calibration_charts(scores, experiments),
        probability_axis=charts.SquareRootAxis(),
        subsets=charts.subset_chart(scores, experiments),
        tokens=charts.token_f1_chart(scores, experiments),
        mixing=charts.mixing_panels(scores, experiments),
        exposure=charts.exposure_chart(scores, experiments),
        curves=charts.learning_curves(histories, experiments, scores.baseline),
        tables=sorted(shown, key=lambda table: table.name != "all_experiments"),
        cases=cases,
        private=private,
        withheld=withheld,
        digits=digits,
        number=f"{{:z.{digits}f}}".format,
        experiment_label=experiment_label,
        group_heading=group_heading,
        panels=panels,
        grids=grids,
    )
