"""A tally as tables, for the terminal and as Markdown, LaTeX and CSV."""

import textwrap
from dataclasses import asdict
from itertools import groupby
from pathlib import Path

from medreport.files import write_text
from medreport.reporting.escape import plain
from medreport.reporting.formats import render
from medreport.reporting.panels import panels
from medreport.reporting.review.tally import Agreement, Outcome, Tally
from medreport.reporting.table import Cell, Column, Line, Section, Table
from medreport.reporting.terminal import aligned

_DIGITS = 3
_WIDTH = 110
_RESULTS = ("win", "tie", "loss")
_OUTCOME = (
    *(Column(name, name.capitalize(), "count") for name in _RESULTS),
    *(Column(f"{name}_share", f"{name.capitalize()} %", "percent") for name in _RESULTS),
    *(Column(f"studies_{name}", f"Studies {name}", "count") for name in ("won", "tied", "lost")),
    Column("p", "Sign test p", "plain"),
)
_AGREEMENT = (
    Column("studies", "Studies", "count"),
    Column("agreed", "Agreed", "percent"),
    Column("kappa", "Cohen's κ", "plain"),
)


def write_tally(tally: Tally, folder: Path) -> None:
    """Leaves the folder's other files alone."""
    for table in _tables(tally):
        for name, text in render(table, _DIGITS).items():
            write_text(folder / name, text)


def tally_text(tally: Tally) -> str:
    return "\n\n".join(map(_text, _tables(tally)))


def _tables(tally: Tally) -> list[Table]:
    raters = f"{len(tally.raters)} rater{'s' * (len(tally.raters) > 1)}"
    caption = f"Review {tally.review}: {tally.cases} cases{' of synthetic data' * tally.synthetic}, {raters}."
    facts = {"a": tally.a, "b": tally.b, "review": tally.review, "synthetic": str(tally.synthetic).lower()}
    notes = [
        f"A win is a rating for {tally.a}, and a loss one for {tally.b}.",
        "The exact two-sided sign test counts each study once, for the run that more of its raters "
        "preferred, and leaves tied studies out. It is not corrected for the number of rows.",
        *([] if tally.agreement else ["Agreement needs two raters of the same cases."]),
    ]
    outcomes = [
        Section(criterion.capitalize(), [_outcome_line(each, facts) for each in group])
        for criterion, group in groupby(tally.outcomes, lambda each: each.criterion)
    ]
    title = f"Blinded review: {tally.a} against {tally.b}"
    tables = [Table("tally", title, caption, _OUTCOME, outcomes, notes, stub="Subset")]
    if tally.agreement:
        pairs = [
            Section(criterion.capitalize(), [_agreement_line(each, facts) for each in group])
            for criterion, group in groupby(tally.agreement, lambda each: each.criterion)
        ]
        note = "κ is 0 at chance and 1 at full agreement. It is empty where both gave one answer throughout."
        title = "Agreement between raters"
        tables.append(Table("agreement", title, caption, _AGREEMENT, pairs, [note], stub="Raters"))
    return tables


def _outcome_line(outcome: Outcome, facts: dict[str, str]) -> Line:
    values = asdict(outcome)
    values |= {f"{name}_share": values[name] / sum(map(values.__getitem__, _RESULTS)) for name in _RESULTS}
    cells = {column.key: Cell(values[column.key]) for column in _OUTCOME}
    cells["p"] = Cell(outcome.p, remark="<0.001" if outcome.p < 0.001 else "")
    return Line(outcome.subset.capitalize(), cells, facts)


def _agreement_line(pair: Agreement, facts: dict[str, str]) -> Line:
    values = {column.key: getattr(pair, column.key) for column in _AGREEMENT}
    cells = {key: Cell(value) for key, value in values.items() if value is not None}
    return Line(" and ".join(pair.raters), cells, facts)


def _text(table: Table) -> str:
    panel = panels(table, _DIGITS)[0]
    rows = [panel.header]
    for heading, lines in panel.sections:
        rows.append([heading])
        rows += [[f"  {plain(label.text)}", *(cell.text for cell in cells)] for label, *cells in lines]
    notes = [textwrap.fill(plain(note), _WIDTH) for note in table.notes]
    return "\n".join([plain(table.title), table.caption, "", aligned(rows, stralign="right"), "", *notes])
