"""Step 3 of a table, for a paper: renders its scores as a booktabs float."""

import re
import textwrap
from collections.abc import Iterator

from medreport.reporting import escape
from medreport.reporting.panels import Panel, Text, own_notes, score_panel
from medreport.reporting.table import Table

_ROWS_PER_FLOAT = 36  # A float cannot break across pages.
_TITLE_WIDTH = 12  # A longer title of a column is stacked on several lines.
# A paper's column holds about 60 characters at this size. A table of more than these would shrink below
# three quarters of that size, so it spans both columns.
_MAX_COLUMN_CHARACTERS = 80
_DEVIATION = re.compile(r"(?<=\d) \$\\pm\$ (\d+\.\d+%?)")
_ARROW = re.compile(r" \$(\\(?:up|down)arrow)\$")


def render_latex(table: Table, digits: int) -> str:
    """Returns one float that never exceeds its width. Only a table too long for a page takes more."""
    panel = score_panel(table, digits)
    environment = "table" if _width_in_characters(panel) <= _MAX_COLUMN_CHARACTERS else "table*"
    caption = f"{table.brief_caption or f'{table.title}. {table.caption}'} {panel.shared}"
    notes = [rf"{escape.latex(note)}\par" for note in own_notes(table)]
    lines = [r"% Needs \usepackage{booktabs,graphicx}."]
    lines += [f"% Signature: {escape.one_line(signature)}" for signature in table.signatures]
    for index, body in enumerate(_bodies(panel)):
        lines += [rf"\begin{{{environment}}}[tp]", r"\centering"]
        if index:
            lines.append(rf"\caption{{{escape.latex(table.title)} (continued).}}")
        else:
            lines += [rf"\caption{{{escape.latex(caption)}}}", rf"\label{{tab:{table.name}}}"]
        lines += [
            r"\smallskip\small\setlength{\tabcolsep}{4pt}",
            rf"\sbox0{{\begin{{tabular}}{{{'l' * len(panel.header)}}}",
            r"\toprule",
            " & ".join(map(_column_title, panel.header)) + r" \\",
            *body,
            r"\bottomrule",
            r"\end{tabular}}",
            r"\ifdim\wd0>\linewidth\resizebox{\linewidth}{!}{\usebox0}\else\usebox0\fi",
        ]
        if notes and not index:
            lines += [r"\par\smallskip{\scriptsize\raggedright", *notes, "}"]
        lines += [rf"\end{{{environment}}}", ""]
    return "\n".join(lines)


def _width_in_characters(panel: Panel) -> int:
    """Returns roughly how wide the table is. A deviation is set so small that it pays for the padding."""
    rows = [[cell.text for cell in row] for _, section in panel.sections for row in section]
    titles = [max(_title_lines(title), key=len) for title in panel.header]
    widths = (max(map(len, column)) for column in zip(titles, *rows, strict=True))
    return sum(width - 1 if width > _TITLE_WIDTH else width + 2 for width in widths)


def _title_lines(title: str) -> list[str]:
    return textwrap.wrap(title, _TITLE_WIDTH, break_long_words=False, break_on_hyphens=False) or [""]


def _column_title(title: str) -> str:
    """Returns a column's title, stacked on several lines if it is long."""
    lines = [escape.latex(line) for line in _title_lines(title)]
    return lines[0] if len(lines) == 1 else r"\shortstack[l]{" + r"\\".join(lines) + "}"


def _label(cell: Text) -> str:
    return escape.latex(cell.text) + (rf"~\cite{{{cell.citation}}}" if cell.citation else "")


def _score(cell: Text) -> str:
    """Returns a score with its deviation and its arrow set small, as papers do."""
    text = _DEVIATION.sub(r"{\\scriptsize$\\pm$\1}", escape.latex(cell.text))
    text = _ARROW.sub(r"$^{\1}$", text)
    return rf"\textbf{{{text}}}" if cell.bold else text


def _bodies(panel: Panel) -> Iterator[list[str]]:
    """Yields the lines of each float that a panel needs. A section stays whole if it fits in one float."""
    body: list[str] = []
    for heading, rows in panel.sections:
        for start in range(0, len(rows), _ROWS_PER_FLOAT):
            chunk = rows[start : start + _ROWS_PER_FLOAT]
            if body and len(body) + len(chunk) > _ROWS_PER_FLOAT:
                yield body
                body = []
            body.append(r"\midrule")
            if heading:
                span = rf"\multicolumn{{{len(panel.header)}}}{{l}}"
                body.append(rf"{span}{{\emph{{{escape.latex(heading)}}}}} \\")
            for label, *scores in chunk:
                body.append(" & ".join([_label(label), *map(_score, scores)]) + r" \\")
    yield body
