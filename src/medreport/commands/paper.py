"""The commands that turn a project's results into parts of a paper: `table`, `figure` and `cases`."""

import textwrap
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from medreport import api

if TYPE_CHECKING:
    import pandas as pd

app = typer.Typer()

Experiments = Annotated[str, Option(metavar="NAMES", help="As in baseline,mine, in the order to show them.")]
Scores = Annotated[str, Option(metavar="NAMES", help="Default: bleu4,rouge_l,cider,clinical_f1_macro.")]
Split = Annotated[str | None, Option(metavar="NAME", help="val, test or cv. Default: that of the tables.")]
Protocol = Annotated[str | None, Option(metavar="NAME", help="strict or r2gen. Default: that of the tables.")]
Results = Annotated[
    Path | None, Option(metavar="DIR", help="The folder of results.csv. Default: reports/DATASET.")
]

_LINE_WIDTH = 110


@app.command()
def table(
    experiments: Experiments = "",
    metrics: Scores = "",
    file_format: Annotated[
        str, Option("--format", metavar="NAME", help="markdown, latex or csv.")
    ] = "markdown",
    published: Annotated[
        Path | None,
        Option(metavar="FILE", help="Add rows from a table of `method` and scores, as published."),
    ] = None,
    subset: Annotated[str, Option(metavar="NAME", help="all, normal, abnormal or one of your own.")] = "all",
    label: Annotated[str, Option(metavar="NAME", help="LaTeX's label is tab:NAME.")] = "results",
    split: Split = None,
    protocol: Protocol = None,
    results: Results = None,
) -> None:
    """Print one table of chosen experiments and scores, ready for a paper."""
    options: dict[str, Any] = {"published": published, "subset": subset, "label": label}
    where: dict[str, Any] = {"split": split, "protocol": protocol, "results": results}
    text = api.table(experiments, metrics, format=file_format, **options, **where)
    typer.echo(text.encode(), nl=False)  # LaTeX and Markdown files are UTF-8, whatever the locale.


@app.command()
def figure(
    kind: Annotated[str, Argument(metavar="curves|gaps|findings")],
    out: Annotated[Path, Option(metavar="FILE", help="It ends in .pdf, .svg or .png.")],
    experiments: Experiments = "",
    metrics: Scores = "",
    losses: Annotated[
        bool, Option("--losses", help="For curves: add a panel for each part of the loss.")
    ] = False,
    split: Split = None,
    protocol: Protocol = None,
    results: Results = None,
) -> None:
    """Draw learning curves, gaps to the baseline or F1 by finding, as wide as a paper's column."""
    api.figure(
        kind, out, experiments, metrics, losses=losses, split=split, protocol=protocol, results=results
    )
    print(f"Wrote {out}.")


@app.command()
def cases(
    experiment: str,
    finding: Annotated[str | None, Option(metavar="CLASS", help="Only this one, as in Cardiomegaly.")] = None,
    count: Annotated[int, Option(min=0, help="The studies to show for each finding.")] = 3,
    split: Annotated[str, Option(metavar="NAME", help="val, test or cv.")] = "val",
    seed: Annotated[int | None, Option(help="Default: the lowest.")] = None,
) -> None:
    """List a run's worst studies for each finding that it missed or invented."""
    from medreport.reporting.escape import one_line

    errors = api.cases(experiment, finding=finding, split=split, seed=seed)
    for name, rows in errors.groupby("finding", sort=False):
        counts = ", ".join(f"{error} in {number:,}" for error, number in rows["error"].value_counts().items())
        print(one_line(f"{name}: {counts}" if name else "The lowest ROUGE-L:"))
        for _, case in rows.head(count).iterrows():
            print(f"\n{_describe_case(case)}")
        print()
    if errors.empty:
        print("No report missed or invented it." if finding else "No report missed or invented a finding.")


def _describe_case(case: "pd.Series") -> str:
    """Returns a study's id and error, its images, its references and the generated report, indented."""
    from medreport.reporting.escape import one_line

    error = f"{case['error']}; findings wrong: {case['wrong_findings']}; " if case["error"] else ""
    lines = [f"  {one_line(case['id'])} ({error}ROUGE-L {case['rouge_l']:.2f})"]
    lines += [f"    Image:      {one_line(image)}" for image in case["images"]]
    texts = [*(("Reference:", text) for text in case["reference"]), ("Generated:", case["prediction"])]
    for title, text in texts:
        lines += textwrap.wrap(f"    {title}  {one_line(text)}", _LINE_WIDTH, subsequent_indent=" " * 16)
    return "\n".join(lines)
