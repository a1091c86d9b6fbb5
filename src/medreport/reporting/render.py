"""Step 3 of a table: renders it as Markdown and CSV, and gathers those with its LaTeX."""

import csv
import io
from collections.abc import Iterable, Sequence

from tabulate import tabulate

from medreport.reporting import escape
from medreport.reporting.latex import render_latex
from medreport.reporting.panels import SEEDS, Panel, Text, all_notes, make_panels, own_notes, score_panel
from medreport.reporting.table import Cell, Row, Table

# In CSV, a score's column is followed by columns with these endings.
_CSV_DETAILS = ("sd", "low", "high", "shuffled", "p_vs_shuffled", "remark")
_CSV_TEST_DETAILS = ("p_vs_baseline", "detectable", "gap", "gap_low", "gap_high")
BYTE_ORDER_MARK = "\ufeff"  # At the start of a CSV file, it lets Excel read λ and users' names as UTF-8.


def render_files(table: Table, digits: int) -> dict[str, str]:
    """Returns the text of the table's Markdown, LaTeX and CSV files, by file name."""
    return {
        f"{table.name}.md": _render_markdown(table, digits),
        f"{table.name}.tex": render_latex(table, digits),
        f"{table.name}.csv": BYTE_ORDER_MARK + _render_csv(table),
    }


def brief_markdown(table: Table, digits: int) -> str:
    """Returns the scores alone as a Markdown table, above the caption and the notes that LaTeX has."""
    panel = score_panel(table, digits)
    paragraphs = [f"{table.brief_caption} {panel.shared}", *own_notes(table)]
    return "\n\n".join([_markdown_panel(panel), *map(escape.markdown, paragraphs)]) + "\n"


def brief_csv(table: Table, digits: int, delimiter: str = ",") -> str:
    """Returns the scores alone for a spreadsheet, with one number to a cell.

    A score's standard deviation and its significance each get a column, where any row has one.
    """
    columns = score_panel(table, digits).columns
    records = []
    for section in table.sections:
        for row in section.rows:
            record: dict[str, object] = {"Section": section.heading, table.label_heading: row.label}
            for column in columns:
                if column.kind == "text":
                    record[column.title] = row.seeds if column is SEEDS else row.facts.get(column.key)
                else:
                    record |= _brief_cells(column.title, row.cells.get(column.key), digits)
            records.append(record)
    is_one_section = len(table.sections) == 1
    header = [name for name in _filled_names(records) if name != "Section" or not is_one_section]
    return _csv_text(header, records, delimiter)


def markdown_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Returns a Markdown table of cells that are already escaped. No cell is reformatted as a number."""
    return tabulate(rows, header, tablefmt="pipe", disable_numparse=True)


def _render_markdown(table: Table, digits: int) -> str:
    scores, *details = make_panels(table, digits)
    blocks = [f"## {escape.markdown(table.title)}", escape.markdown(table.caption)]
    blocks += [escape.markdown(scores.shared), _markdown_panel(scores)]
    blocks.append("\n".join(f"- {escape.markdown(note)}" for note in all_notes(table)))
    for panel in details:
        blocks += [f"### {panel.title}", escape.markdown(panel.shared), _markdown_panel(panel)]
    return "\n\n".join(filter(None, blocks)) + "\n"


def _markdown_panel(panel: Panel) -> str:
    """Returns a panel as a Markdown table, in which a section's heading is a row of its own."""

    def markup(cell: Text) -> str:
        text = escape.markdown_cell(cell.text)
        return f"**{text}**" if cell.bold else text

    lines = []
    for heading, rows in panel.sections:
        if heading:
            lines.append([f"***{escape.markdown_cell(heading)}***"] + [""] * (len(panel.header) - 1))
        lines += [[markup(cell) for cell in row] for row in rows]
    return markdown_table([escape.markdown_cell(title) for title in panel.header], lines)


def _brief_cells(title: str, cell: Cell | None, digits: int) -> dict[str, object]:
    """Returns a score, its standard deviation and its significance, by the titles of their columns."""
    titles = (title, f"{title} SD", f"{title} significantly")
    if cell is None:
        return dict.fromkeys(titles)
    sd = None if cell.sd is None else round(cell.sd, digits)
    direction = {1: "above", 0: "", -1: "below"}[cell.verdict.change if cell.verdict else 0]
    return dict(zip(titles, (round(cell.value, digits), sd, direction), strict=True))


def _render_csv(table: Table) -> str:
    """Returns the table as CSV: each row's values, what is known about each, and where they come from."""
    records = [_csv_record(table, section.heading, row) for section in table.sections for row in section.rows]
    keys = [column.key for column in table.columns]
    details = [f"{key}_{detail}" for key in keys for detail in (*_CSV_DETAILS, *_CSV_TEST_DETAILS)]
    facts = [name for row in table.rows for name in row.facts]
    ordered = dict.fromkeys(
        ["section", table.label_heading.lower(), "seeds", *keys, *details, *facts, "note"]
    )
    filled = _filled_names(records)
    return _csv_text([name for name in ordered if name in filled], records)


def _filled_names(records: Sequence[dict[str, object]]) -> list[str]:
    """Returns the names of the columns that any record has a value in, in the records' own order."""
    names = dict.fromkeys(name for record in records for name in record)
    return [name for name in names if any(record.get(name) not in (None, "") for record in records)]


def _csv_text(header: Sequence[str], records: Iterable[dict[str, object]], delimiter: str = ",") -> str:
    stream = io.StringIO()
    writer = csv.writer(stream, delimiter=delimiter, lineterminator="\n")
    writer.writerow(map(escape.spreadsheet, header))
    writer.writerows([_csv_cell(record.get(name)) for name in header] for record in records)
    return stream.getvalue()


def _csv_record(table: Table, heading: str, row: Row) -> dict[str, object]:
    """Returns the values of a row in the section `heading`, by CSV column."""
    record: dict[str, object] = {**row.facts, "section": heading, table.label_heading.lower(): row.label}
    record |= {"seeds": row.seeds, "note": " ".join([row.note, *table.missing_notes]).strip()}
    for key, cell in row.cells.items():
        record |= {f"{key}_{detail}": getattr(cell, detail) for detail in _CSV_DETAILS}
        if verdict := cell.verdict:
            values = (verdict.p, verdict.detectable, verdict.gap.gap, *verdict.gap.interval)
            for detail, value in zip(_CSV_TEST_DETAILS, values, strict=True):
                record[f"{key}_{detail}"] = value
    return record | {key: cell.value for key, cell in row.cells.items()}


def _csv_cell(value: object) -> str:
    """Returns text escaped for a spreadsheet, a number to ten significant digits, or "" for None."""
    if isinstance(value, str):
        return escape.spreadsheet(value)
    return "" if value is None else f"{value:.10g}"
