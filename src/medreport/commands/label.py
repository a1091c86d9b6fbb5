from pathlib import Path
from typing import Annotated

import typer

from medreport.errors import printable

app = typer.Typer()


@app.command()
def label(
    file: Annotated[Path, typer.Argument(help="A table or JSON file of reports, or one to a line.")],
    out: Annotated[Path | None, typer.Option(help="The CSV file to write. Default: standard output.")] = None,
    labeller: Annotated[
        str, typer.Option(help="rules, chexbert, chexbert:PATH, bladder or FILE.py:Name.")
    ] = "rules",
    column: Annotated[
        list[str] | None,
        typer.Option(metavar="[ROLE=]NAME", help="The column of text, or id=NAME for the ids. Repeatable."),
    ] = None,
    no_header: Annotated[bool, typer.Option("--no-header", help="The first row is a report.")] = False,
) -> None:
    """Label the findings in reports: 1 present, 0 absent, -1 uncertain, blank unmentioned."""
    from medreport.metrics.labelling.table import as_csv, label_file

    pairs = (each if each.startswith(("id=", "report=")) else f"report={each}" for each in column or ())
    names = dict(pair.split("=", 1) for pair in pairs)
    labels = label_file(
        file,
        out,
        labeller=labeller,
        column=names.get("report"),
        id_column=names.get("id"),
        header=not no_header,
    )
    if out is None:
        print(printable(as_csv(labels)), end="")
