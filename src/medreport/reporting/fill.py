"""Step 2 of a table: fills a `TableSpec` with scores, floors, ranks and published figures."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from medreport.data.context import OTHER_IMAGES, PRIOR_COPY
from medreport.reporting import published
from medreport.reporting.notes import brief_legend, legend_notes, missing_notes
from medreport.reporting.paper_tables import FLOOR_TITLES
from medreport.reporting.scores import Key, ResultSet
from medreport.reporting.spec import PARAMETERS, SECONDS, Part, TableSpec
from medreport.reporting.table import Cell, Column, ExperimentInfo, Row, Section, Table

# A run that reads context has these floors too. Each has a label and a footnote.
_CONTEXT_FLOORS = {
    OTHER_IMAGES: (
        "{}, images shuffled (floor)",
        "The same model and context, with another study's images: what the context alone is worth.",
    ),
    PRIOR_COPY: (
        "Copy of the prior report (floor)",
        "Where a study has no prior, it is the commonest training report.",
    ),
}
_CEILING_NOTE = "A ceiling: decoded from the report itself, so never ranked or compared with the baseline."
_UNLISTED_NOTE = "Not among the current experiments, so it may be a ceiling and is not ranked."


def fill_table(
    spec: TableSpec, result_sets: Sequence[ResultSet], all_experiments: Sequence[ExperimentInfo], digits: int
) -> Table | None:
    """Returns the table that `spec` describes, or None if none of its experiments has a score.

    Each result set gets sections of its own, so unlike signatures are neither averaged nor ranked together.
    """
    floors = [experiment for experiment in all_experiments if experiment.is_floor]
    experiments = list(dict.fromkeys([*floors, *spec.compared_with, *spec.experiments]))
    required = {experiment.name for experiment in spec.experiments}
    is_numbered = len(result_sets) > 1
    shown: list[ResultSet] = []
    sections, captions, sources, credits = [], [], [], []
    for scores in result_sets:
        parts = spec.parts(scores)
        measured = [
            spec.edit_rows(measured_rows(spec.columns, part, experiments, scores, digits)) for part in parts
        ]
        if not any(row.facts["experiment"] in required for rows in measured for row in rows):
            continue
        shown.append(scores)
        copied = [published.published_rows(spec, part, scores) for part in parts]
        credits += published.published_notes(spec, scores, is_shown=any(copied))
        rows_by_part = [first + second for first, second in zip(measured, copied, strict=True)]
        number = f"({len(shown)}) " if is_numbered else ""
        captions.append(number + scores.describe())
        sources.append(number + scores.source())
        source = f"{number}{scores.dataset}, {scores.split} split" if is_numbered else ""
        for section in _arrange_sections(spec, parts, rows_by_part):
            sections.append(Section(": ".join(filter(None, [source, section.heading])), section.rows))
    if not shown:
        return None
    label_heading = "Class" if spec.by_method else "Method"
    table = Table(
        spec.name, spec.title, "; ".join(captions), spec.columns, sections, label_heading=label_heading
    )
    return replace(
        table,
        notes=[*spec.notes, *dict.fromkeys(credits)],
        missing_notes=missing_notes(table, shown, all_experiments),
        legend=legend_notes(table, shown, all_experiments, digits),
        brief_caption=f"{spec.title}. {'; '.join(sources)}. {brief_legend(table, shown, all_experiments)}",
        signatures=tuple(scores.signature for scores in shown),
    )


def with_unlisted(
    experiments: Sequence[ExperimentInfo], result_sets: Sequence[ResultSet]
) -> list[ExperimentInfo]:
    """Returns `experiments`, followed by any others that have results, as in an earlier data set."""
    scored = {name for scores in result_sets for name in scores.seeds}
    listed = {experiment.name for experiment in experiments}
    return [*experiments, *map(_describe_unlisted, sorted(scored - listed))]


def _describe_unlisted(name: str) -> ExperimentInfo:
    """Describes an experiment of which only the name is known. The built-in floors keep their role."""
    if name in FLOOR_TITLES:
        return ExperimentInfo(name, FLOOR_TITLES[name], (), is_floor=True, settings={"method": name})
    return ExperimentInfo(name, name, (), note=_UNLISTED_NOTE, is_unlisted=True)


def measured_rows(
    columns: Sequence[Column],
    part: Part,
    experiments: Sequence[ExperimentInfo],
    scores: ResultSet,
    digits: int,
) -> list[Row]:
    """Returns the rows of the experiments that have scores in `part`, with each column's best marked."""
    # NLL over a model's own tokens is not ranked with NLL over the word vocabulary.
    has_word_nll = any(
        experiment.is_ranked
        and not experiment.own_tokens
        and scores.cell(experiment.name, Key("nll", part.subset))
        for experiment in experiments
    )
    rows, ranked, ranked_in_nll = [], [], []
    for experiment in experiments:
        row = _experiment_row(experiment, columns, part, scores)
        if row is None:
            continue
        rows.append(row)
        if experiment.is_ranked:
            ranked.append(row)
            if not (experiment.own_tokens and has_word_nll):
                ranked_in_nll.append(row)
        for floor in _context_floor_rows(row, experiment, columns, part, scores):
            # The copy of the prior report is the same for every experiment, so it is shown once.
            if all(floor.label != earlier.label for earlier in rows):
                rows.append(floor)
                ranked.append(floor)
                ranked_in_nll.append(floor)
    for column in columns:
        if column.kind == "ranked":
            _mark_best(ranked_in_nll if column.key == "nll" else ranked, column, digits)
    return rows


def _experiment_row(
    experiment: ExperimentInfo, columns: Sequence[Column], part: Part, scores: ResultSet
) -> Row | None:
    """Returns an experiment's row, or None if it has a score in none of the columns."""
    cells = _look_up_cells(experiment, {column.key: part.key(column) for column in columns}, scores)
    costs = {PARAMETERS: experiment.parameters, SECONDS: experiment.seconds}
    if cells or set(columns) <= set(costs):  # Beside scores, a cost alone does not earn a row.
        for column, cost in costs.items():
            if column in columns and cost is not None:
                cells[column.key] = Cell(cost)
    if not cells:
        return None
    if not experiment.is_ranked:
        cells = {key: replace(cell, verdict=None) for key, cell in cells.items()}
    role = "" if experiment.role == "model" else experiment.role
    label = experiment.display_name
    if role and role not in label.lower():
        label += f" ({role})"
    facts = {"experiment": experiment.name, "role": role, "source": "measured"}
    facts |= {"subset": part.subset, "class": part.class_name} | scores.facts()
    note = f"{_CEILING_NOTE} {experiment.note}".strip() if experiment.ceiling else experiment.note
    return Row(label, cells, facts, seeds=len(scores.seeds[experiment.name]), note=note)


def _context_floor_rows(
    row: Row, experiment: ExperimentInfo, columns: Sequence[Column], part: Part, scores: ResultSet
) -> Iterator[Row]:
    """Yields the floors that stand beneath the `row` of an experiment that reads context."""
    for floor, (label, note) in _CONTEXT_FLOORS.items():
        keys = {column.key: part.key(column).with_suffix(f"_{floor}") for column in columns}
        if cells := _look_up_cells(experiment, keys, scores):
            facts = row.facts | {"experiment": f"{experiment.name}/{floor}", "role": "floor"}
            yield Row(label.format(experiment.display_name), cells, facts, row.seeds, note)


def _look_up_cells(experiment: ExperimentInfo, keys: dict[str, Key], scores: ResultSet) -> dict[str, Cell]:
    """Returns an experiment's cell for each column of `keys` in which it has a score."""
    return {column: cell for column, key in keys.items() if (cell := scores.cell(experiment.name, key))}


def _mark_best(rows: Sequence[Row], column: Column, digits: int) -> None:
    """Marks the best cells of a column, in place.

    Values that print alike are tied, and if all are tied then none is marked.
    """
    rows = [row for row in rows if column.key in row.cells]
    printed = [round(row.cells[column.key].value, digits) for row in rows]
    if len(set(printed)) < 2:
        return
    best = max(printed) if column.higher_is_better else min(printed)
    for row, value in zip(rows, printed, strict=True):
        if value == best:
            row.cells[column.key] = replace(row.cells[column.key], best=True)


def _arrange_sections(spec: TableSpec, parts: Sequence[Part], rows_by_part: list[list[Row]]) -> list[Section]:
    """Returns a section for each part that has rows, or for each method if the spec is `by_method`."""
    if not spec.by_method:
        return [Section(part.heading, rows) for part, rows in zip(parts, rows_by_part, strict=True) if rows]
    rows_by_method: dict[tuple[str, str], list[Row]] = {}
    for part, rows in zip(parts, rows_by_part, strict=True):
        for row in rows:
            method = (row.label, row.facts["experiment"])
            rows_by_method.setdefault(method, []).append(replace(row, label=part.heading))
    return [Section(label, rows) for (label, _), rows in rows_by_method.items()]
