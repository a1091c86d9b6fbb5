"""Makes the one table that `medreport table` is asked for, from chosen experiments and scores."""

import logging
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from medreport.data.sentences import join_with_and
from medreport.data.tables import read_table
from medreport.errors import MedreportError
from medreport.reporting.fill import measured_rows
from medreport.reporting.notes import brief_legend
from medreport.reporting.scores import ResultSet
from medreport.reporting.spec import Part
from medreport.reporting.table import Cell, Column, ExperimentInfo, Row, Section, Table

_METHOD_COLUMN = "method"
_CITATION_COLUMN = "cite"
_LATEX_KEY = re.compile(r"[A-Za-z0-9:_./-]+")  # A label or a citation of this form cannot be a command.
_NO_FIGURE = ("", "-", "--", "–", "—", "na", "n/a")
# These are the scores' maximum values, by the start of their names. A larger figure must be a percentage.
_HIGHEST = {"bleu": 1, "meteor": 1, "rouge": 1, "clinical": 1, "finding": 1, "cider": 10}
_PUBLISHED_NOTE = "Published rows were not measured here, and are neither ranked nor tested."

log = logging.getLogger(__name__)


def custom_table(
    scores: ResultSet,
    experiments: Sequence[ExperimentInfo],
    columns: Sequence[Column],
    *,
    label: str,
    subset: str,
    digits: int,
    published: Path | None,
) -> Table:
    """Returns the table of these experiments, in their order, above the rows of any `published` file."""
    if not _LATEX_KEY.fullmatch(label):
        raise MedreportError(f"The label {label!r} may hold only letters, digits and the marks : _ . / -")
    rows = measured_rows(columns, Part(subset=subset), experiments, scores, digits)
    if not rows:
        raise MedreportError(f"None of these experiments has these scores for the studies {subset!r}.")
    with_rows = {row.facts["experiment"] for row in rows}
    if absent := [experiment.name for experiment in experiments if experiment.name not in with_rows]:
        log.warning("Left out, for lack of these scores: %s.", ", ".join(absent))
    source = scores.source()
    if subset != "all":
        source += f", subset {subset} (n = {scores.count_studies(subset):,})"
    table = Table(label.removeprefix("tab:"), "Results", source, tuple(columns), [Section("", rows)])
    sentences = [f"{source}.", brief_legend(table, [scores], experiments), _untested_sentence(table, scores)]
    if published:
        table = replace(table, sections=[*table.sections, Section("", read_published(published, columns))])
        sentences.append(_PUBLISHED_NOTE)
    return replace(table, brief_caption=" ".join(filter(None, sentences)), signatures=(scores.signature,))


def warn_of_floors(
    scores: ResultSet, table: Table, floors: Sequence[ExperimentInfo], subset: str, digits: int
) -> None:
    """Warns of each trivial baseline that is not in the table, and that no row of it beats in some score."""
    shown = {row.facts.get("experiment") for row in table.rows}
    models = [row for row in table.rows if not row.facts["role"]]
    absent = [floor for floor in floors if floor.name not in shown]
    for floor in measured_rows(table.columns, Part(subset=subset), absent, scores, digits):
        unbeaten = []
        for column in table.columns:
            sign = 1 if column.higher_is_better else -1
            values = [sign * row.cells[column.key].value for row in models if column.key in row.cells]
            cell = floor.cells.get(column.key)
            if column.kind == "ranked" and cell and values and sign * cell.value >= max(values):
                unbeaten.append(f"{column.title} ({cell.value:.{digits}f})")
        if unbeaten:
            name = floor.facts["experiment"]
            log.warning("No model here beats %s in %s. Show it too.", name, join_with_and(unbeaten))


def read_published(path: Path, columns: Sequence[Column]) -> list[Row]:
    """Returns the rows of a table that has a column `method`, and columns named as scores or their titles."""
    published = read_table(path, expect=[[_METHOD_COLUMN]])
    headings = {_plain_name(heading): heading for heading in published.columns}
    heading_of = {
        column: headings[name]
        for column in columns
        for name in (_plain_name(column.title), _plain_name(column.key))
        if name in headings
    }
    if _METHOD_COLUMN not in headings or not heading_of or published.empty:
        raise MedreportError(
            f"{path} needs a row for each method, with a column `method` and one for at least one of "
            f"{', '.join(column.key for column in columns)}. It has {', '.join(published.columns)}."
        )
    used = [*heading_of.values(), headings[_METHOD_COLUMN], headings.get(_CITATION_COLUMN)]
    unused = [heading for heading in published.columns if heading not in used]
    if unused and (unfilled := [column.key for column in columns if column not in heading_of]):
        log.warning(
            "%s has no column %s, and its %s went unused.", path, ", ".join(unfilled), ", ".join(unused)
        )
    rows = []
    for record in published.to_dict("records"):
        method = str(record[headings[_METHOD_COLUMN]])
        if not method.strip():
            raise MedreportError(f"{path} has a row with no method. Name it, or delete it.")
        figures = {column: str(record[heading]).strip() for column, heading in heading_of.items()}
        cells = _published_cells(figures, f"{path}, {method}")
        citation = str(record.get(headings.get(_CITATION_COLUMN), "")).strip()
        if citation and not _LATEX_KEY.fullmatch(citation):
            raise MedreportError(f"{path}, {method}: `cite` must be one BibTeX key, not {citation!r}.")
        rows.append(Row(f"{method} (published)", cells, {"role": "published"}, citation=citation))
    return rows


def _published_cells(figures: Mapping[Column, str], where: str) -> dict[str, Cell]:
    """Returns a published row's cells, and refuses a figure that is no number or is in percent."""
    cells = {}
    for column, text in figures.items():
        if text.lower() in _NO_FIGURE:
            continue
        try:
            value = float(text.replace(",", "" if column.kind == "count" else "."))
        except ValueError:
            value = math.nan
        if not math.isfinite(value):
            raise MedreportError(f"{where}: {column.title} is {text!r}, which is not a number.")
        if column.kind == "count" and not value.is_integer():
            raise MedreportError(f"{where}: {column.title} is {text}. Write it out as a whole number.")
        highest = next((top for start, top in _HIGHEST.items() if column.key.startswith(start)), math.inf)
        if value > highest:
            raise MedreportError(
                f"{where}: {column.title} is {text}, above its maximum of {highest}. "
                "Divide a percentage by 100."
            )
        cells[column.key] = Cell(value)
    return cells


def _plain_name(heading: str) -> str:
    """Returns a heading in a form that `BLEU-4` and `bleu4` share."""
    return re.sub(r"[\W_]", "", heading.lower())


def _untested_sentence(table: Table, scores: ResultSet) -> str:
    """Names the rows and columns that were not tested, since a missing arrow says nothing about those."""
    tested = {
        (row.label, key)
        for row in table.rows
        for key, cell in row.cells.items()
        if cell.verdict and cell.verdict.gap.seeds > 1
    }
    if not tested:
        return "No difference was tested for significance." if len(table.rows) > 1 else ""
    labels, keys = map(set, zip(*tested, strict=True))
    untested = [
        *(
            row.label
            for row in table.rows
            if row.label not in labels and row.facts["experiment"] != scores.baseline
        ),
        *(column.title for column in table.columns if column.key not in keys),
    ]
    return f"Not tested: {join_with_and(untested)}." if untested else ""
