from pathlib import Path
from typing import Annotated

import typer

app = typer.Typer()


@app.command()
def label(
    file: Annotated[Path, typer.Argument(help="A CSV, Excel, JSONL or Parquet file with id and report.")],
    out: Annotated[Path | None, typer.Option(help="The CSV file to write. Default: standard output.")] = None,
    labeller: Annotated[
        str, typer.Option(help="rules, chexbert, chexbert:PATH, bladder or FILE.py:Name.")
    ] = "rules",
    column: Annotated[str | None, typer.Option(help="The column of text, if it is not report.")] = None,
) -> None:
    """Label the findings in reports: 1 present, 0 absent, -1 uncertain, blank unmentioned."""
    from medreport.metrics.labelling.table import as_csv, label_file

    labels = label_file(file, out, labeller=labeller, column=column)
    if out is None:
        print(as_csv(labels), end="")
