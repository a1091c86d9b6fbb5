"""The commands that read a data set's own files: `medreport ingest` and `medreport label`."""

from pathlib import Path
from typing import Annotated, get_args

import typer
from typer import Argument, Option

from medreport.commands.options import Classes, Encoding, parse_classes, parse_named_values
from medreport.data.source import Format
from medreport.errors import MedreportError, printable

app = typer.Typer()

_FORMATS = ", ".join(name for name in get_args(Format) if name != "auto")


@app.command()
def ingest(
    source: Annotated[str, Argument(help="The data set's folder, table or archive.")],
    out: Annotated[Path, Option(help="The studies table to write.")] = Path("studies.parquet"),
    images: Annotated[str | None, Option(help="The images' folder or archive, if not under SOURCE.")] = None,
    reports: Annotated[
        str | None, Option(help="MIMIC-CXR's report folder or zip, if not under SOURCE.")
    ] = None,
    split_file: Annotated[
        str | None, Option(help="R2Gen's annotation.json, or a table of id and split.")
    ] = None,
    split_by: Annotated[
        str | None, Option(help="patient or date. Default: the data's own, else patient.")
    ] = None,
    shares: Annotated[
        tuple[float, float, float] | None, Option(help="Of train, val and test. Default: 0.7 0.1 0.2.")
    ] = None,
    sections: Annotated[str | None, Option(help="findings, impression or both.")] = None,
    views: Annotated[str | None, Option(help="all (the default), frontal or lateral.")] = None,
    column: Annotated[
        list[str] | None,
        Option(metavar="ROLE=NAME", help="A table's own name, as in report=Befund. Repeatable."),
    ] = None,
    classes: Classes = None,
    layout: Annotated[str | None, Option("--format", help=f"One of {_FORMATS}. Default: detected.")] = None,
    encoding: Annotated[str | None, Option(help="Of the table, as in cp1252. Default: detected.")] = None,
    date_format: Annotated[str | None, Option(help="As in %d/%m/%Y. Default: what the dates settle.")] = None,
    max_lost: Annotated[
        float | None, Option(help="The share of images that may be lost. Default: 0.05.")
    ] = None,
    extra_data: Annotated[
        bool, Option("--extra-data", help="Keep the studies outside the split file, as the split `extra`.")
    ] = False,
) -> None:
    """Read a data set, check it, split it, and write its studies table."""
    from medreport.data.ingest import ingest
    from medreport.data.source import Source
    from medreport.settings import build

    if extra_data and not split_file:
        raise MedreportError("--extra-data keeps the studies that --split-file leaves out. Give that too.")
    options = {
        "path": source,
        "format": layout,
        "images": images,
        "reports": reports,
        "split_file": split_file,
        "split_by": split_by,
        "shares": shares,
        "sections": sections,
        "views": views,
        "columns": parse_named_values(column, "Write --column as ROLE=NAME, as in --column report=Befund."),
        "classes": parse_classes(classes),
        "encoding": encoding,
        "date_format": date_format,
        "max_lost": max_lost,
        "extra_data": extra_data,
    }
    values = {name: value for name, value in options.items() if value is not None}
    print(ingest(build(Source, values, "ingest"), out))


@app.command()
def label(
    file: Annotated[Path, Argument(help="A table or JSON file of reports, or one to a line.")],
    out: Annotated[Path | None, Option(help="The CSV file to write. Default: standard output.")] = None,
    labeller: Annotated[
        str, Option(help="rules, chexbert, chexbert:PATH, bladder or FILE.py:Name.")
    ] = "rules",
    column: Annotated[
        list[str] | None,
        Option(metavar="[ROLE=]NAME", help="The column of text, or id=NAME for the ids. Repeatable."),
    ] = None,
    no_header: Annotated[bool, Option("--no-header", help="The first row is a report.")] = False,
    encoding: Encoding = None,
) -> None:
    """Label the findings in reports: 1 present, 0 absent, -1 uncertain, blank unmentioned."""
    from medreport.metrics.labelling.table import label_file, labels_as_csv

    pairs = (value if value.startswith(("id=", "report=")) else f"report={value}" for value in column or ())
    names = dict(pair.split("=", 1) for pair in pairs)
    labels = label_file(
        file,
        out,
        labeller=labeller,
        column=names.get("report"),
        id_column=names.get("id"),
        header=not no_header,
        encoding=encoding,
    )
    if out is None:
        print(printable(labels_as_csv(labels)), end="")
