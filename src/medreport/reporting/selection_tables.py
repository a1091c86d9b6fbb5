"""The tables that answer "does my idea help?": the claims, the grids and cross-validation.

A setting may be chosen from those of `model_selection_tables`, since none of them reads the test split.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import pandas as pd

from medreport.metrics.evaluation.claims import ONE_SEED_NOTE, Verdicts
from medreport.metrics.evaluation.comparisons import EXPERIMENT_SEPARATOR
from medreport.metrics.registry import METRICS, headline_titles, score_directions
from medreport.reporting.fill import fill_table
from medreport.reporting.paper_tables import group_specs, standard_spec, table_name, with_metrics
from medreport.reporting.scores import (
    Dataset,
    Key,
    ResultSet,
    choose_results,
    split_and_protocol,
    split_title,
)
from medreport.reporting.spec import TableSpec
from medreport.reporting.table import GROUPS, Cell, Column, ExperimentInfo, Row, Section, Table, Tables
from medreport.stats.significance import ALPHA, POWER

_CLAIM_COLUMNS = (
    Column("in", "In", "text"),
    Column("verdict", "Verdict", "text"),
    Column("gap", "Gap", "plain"),
    Column("low", "95% from", "plain"),
    Column("high", "to", "plain"),
    Column("p", "p", "p"),
    Column("margin", "Margin", "plain"),
    Column("published", "Published gap", "plain"),
    Column("detectable", "Detectable gap", "plain"),
)
_CLAIM_NOTES = [
    "The gap is the first one's score minus the other's. In NLL, where lower is better, a gain is negative.",
    f"Held and reversed: better or worse, with p < {ALPHA} after Holm's correction for a section's claims "
    "in that metric. Below margin: any gain is smaller than the margin, with the same correction.",
    f"A true gap of the detectable size would be found {POWER:.0%} of the time.",
]
_CROSS_VALIDATION_NOTE = (
    "Every patient outside the test split is scored once, by a model that neither trained on them nor was "
    "chosen on them."
)


def claims_table(
    claims: pd.DataFrame,
    experiments: Sequence[ExperimentInfo],
    dataset: Dataset,
    metrics: Sequence[str],
    left_out: Sequence[str],
) -> Table | None:
    """Returns the table of the claims and their verdicts, or None if there are no claims.

    `claims` has the rows of claims.csv, and `left_out` says why some scores are missing.
    """
    if claims.empty:
        return None
    names = {experiment.name: experiment.display_name for experiment in experiments}
    score_titles = headline_titles([*METRICS, *metrics])
    sections = []
    for (word, split, protocol), group in claims.groupby(["table", "split", "protocol"], sort=False):
        heading = f"{GROUPS.get(word, word) or 'Claims'}: {split_title(split)}, {protocol} protocol"
        rows = [_claim_row(claim, names, score_titles, dataset) for claim in group.to_dict("records")]
        sections.append(Section(heading, rows))
    filled = {key for section in sections for row in section.rows for key in row.cells}
    differences = [_differences_note(claim, names) for claim in claims.to_dict("records")]
    return Table(
        name="claims",
        title="Claims",
        caption=f"{dataset.describe()}.",
        columns=tuple(column for column in _CLAIM_COLUMNS if column.kind == "text" or column.key in filled),
        sections=sections,
        notes=[*_CLAIM_NOTES, *dict.fromkeys(differences)],
        missing_notes=list(left_out),
        label_heading="Claim",
    )


def model_selection_tables(
    results: pd.DataFrame,
    verdicts: Verdicts,
    experiments: Sequence[ExperimentInfo],
    dataset: Dataset,
    settings: Tables,
    metrics: Sequence[str],
) -> list[Table]:
    """Returns the tables from which a setting may be chosen.

    They are cross-validation, the user's groups on validation if the other tables show test, and each grid.
    """

    @cache
    def result_sets(split: str) -> list[ResultSet]:
        of_split = results[results["split"] == split]
        if of_split.empty:
            return []
        return choose_results(of_split, dataset, replace(settings, split=None), verdicts).main

    def fill(spec: TableSpec, split: str) -> Table | None:
        return fill_table(spec, result_sets(split), experiments, settings.digits)

    spec = standard_spec("cross_validation", "Cross-validation", experiments)
    tables = [fill(with_metrics(replace(spec, notes=(_CROSS_VALIDATION_NOTE,)), metrics), "cv")]
    shown_split, _ = split_and_protocol(results, dataset.name, settings)
    if shown_split == "test":
        for spec in group_specs(experiments):
            renamed = replace(spec, name=f"validation_{spec.name}", title=f"{spec.title}, on validation")
            tables.append(fill(with_metrics(renamed, metrics), "val"))
    for grid in dict.fromkeys(experiment.grid for experiment in experiments if experiment.grid):
        points = [experiment for experiment in experiments if experiment.grid == grid]
        split = "cv" if any(points[0].name in scores.seeds for scores in result_sets("cv")) else "val"
        if result_sets(split):
            spec = _grid_spec(points, experiments, result_sets(split)[0], metrics, settings.digits)
            tables.append(fill(spec, split))
    return [table for table in tables if table]


def _claim_row(
    claim: Mapping[Any, Any], names: Mapping[str, str], score_titles: Mapping[str, str], dataset: Dataset
) -> Row:
    """Returns the row for one record of claims.csv. `names` has each experiment's title."""
    claimant, rival = _claim_sides(claim, names)
    metric = score_titles.get(claim["metric"], claim["metric"].replace("_", " "))
    scope = [word for word in (metric, claim["class"], claim["subset"]) if word not in ("", "all")]
    facts = {"in": ", ".join(scope), "verdict": claim["verdict"], "differences": claim["differences"]}
    numbers = {column.key: claim[column.key] for column in _CLAIM_COLUMNS if column.kind != "text"}
    cells = {key: Cell(value) for key, value in numbers.items() if value is not None and math.isfinite(value)}
    seeds = int(claim["seeds"]) if "gap" in cells else None
    return Row(f"{claimant} beats {rival}", cells, facts | dataset.facts(), seeds, claim["note"])


def _claim_sides(claim: Mapping[Any, Any], names: Mapping[str, str]) -> tuple[str, str]:
    """Returns the titles of a claim's two sides. The second may be the mean of several experiments."""
    claimant = names.get(claim["a"], claim["a"])
    rivals = [names.get(name, name) for name in claim["b"].split(EXPERIMENT_SEPARATOR)]
    return claimant, rivals[0] if len(rivals) == 1 else f"the mean of {', '.join(rivals)}"


def _differences_note(claim: Mapping[Any, Any], names: Mapping[str, str]) -> str:
    """Returns the note that lists the settings in which a claim's two sides differ."""
    claimant, rival = _claim_sides(claim, names)
    return f"The settings in which “{claimant}” differs from “{rival}”: {claim['differences']}."


def _grid_spec(
    points: Sequence[ExperimentInfo],
    experiments: Sequence[ExperimentInfo],
    scores: ResultSet,
    metrics: Sequence[str],
    digits: int,
) -> TableSpec:
    """Returns the spec of a grid's table, which has a column for each varied setting and names the winner."""
    grid, rank_by = points[0].grid, points[0].rank_by
    ranked = _rank_points(points, scores, score_directions(metrics).get(rank_by, 1))
    score_title = headline_titles(metrics).get(rank_by, rank_by)
    if ranked:
        title = f"Grid {grid}: the winner is {ranked[0].varied_text}"
        note = _winner_note(ranked, scores, score_title, digits)
    else:
        title = f"Grid {grid}"
        note = f"No point has a {score_title}, so none wins."
    varied = {point.name: dict(point.varied) for point in points}

    def add_varied_settings(row: Row) -> Row:
        name = row.facts["experiment"]
        if name not in varied:
            return row
        label = f"{grid} (winner)" if ranked and name == ranked[0].name else grid
        return replace(row, label=label, facts=row.facts | varied[name])

    spec = with_metrics(standard_spec(table_name("grid", grid), title, points, experiments), metrics)
    return replace(
        spec,
        columns=(*(Column(key, key, "text") for key, _ in points[0].varied), *spec.columns),
        notes=(note,),
        edit_rows=lambda rows: [add_varied_settings(row) for row in rows],
    )


def _rank_points(points: Sequence[ExperimentInfo], scores: ResultSet, sign: int) -> list[ExperimentInfo]:
    """Returns a grid's scored points, best first, without ceilings. `sign` is -1 if lower is better."""
    values = {}
    for point in points:
        if not point.ceiling and (cell := scores.cell(point.name, Key(point.rank_by))):
            values[point] = cell.value
    return sorted(values, key=lambda point: -sign * values[point])


def _winner_note(ranked: Sequence[ExperimentInfo], scores: ResultSet, score_title: str, digits: int) -> str:
    """Returns the note that names a grid's winner, and says whether it is clear of the runner-up."""
    winner, *others = ranked
    text = f"The winner, {winner.varied_text}, has the best mean {score_title}."
    if others and (verdict := scores.verdict(winner.name, others[0].name, Key(winner.rank_by))):
        low, high = verdict.gap.interval
        text += f" Against the next, {others[0].varied_text}, its gap is {verdict.gap.gap:+z.{digits}f}"
        text += f" (95%: {low:+z.{digits}f} to {high:+z.{digits}f})"
        if verdict.gap.seeds == 1:
            text += f". {ONE_SEED_NOTE}"
        elif verdict.change:
            text += ", which is significant."
        else:
            text += ", which is not significant, so they may well be equal."
    return f"{text} The best of several is partly luck, so its score is optimistic."
