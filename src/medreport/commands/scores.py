"""The commands that score predictions files: `medreport score` and `medreport compare`."""

import json
import logging
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from medreport.commands.options import (
    By,
    Encoding,
    Json,
    Labeller,
    MaxLength,
    Metrics,
    MinCount,
    Protocol,
    Resamples,
    ResultsFile,
    Seed,
    Uncertain,
    Words,
    parse_named_values,
)
from medreport.errors import MedreportError, printable

app = typer.Typer()
log = logging.getLogger(__name__)

References = Annotated[
    Path | None, typer.Option(help="Take the references from this file: by id, or by row if neither has ids.")
]
Columns = Annotated[
    list[str] | None,
    typer.Option(metavar="ROLE=NAME", help="A file's own name for id, reference or prediction. Repeatable."),
]
NoHeader = Annotated[bool, typer.Option("--no-header", help="The first row is data. Columns are 1, 2...")]
Train = Annotated[
    Path | None,
    typer.Option(help="For r2gen and token F1: a studies file, annotation.json, or a `report` column."),
]
Sections = Annotated[str, typer.Option(help="The report sections in the references, for the signature.")]


@app.command()
def score(
    file: Annotated[Path, typer.Argument(help="A table or JSON file of predictions, or one to a line.")],
    as_json: Json = False,
    protocol: Protocol = "strict",
    metrics: Metrics = "",
    by: By = None,
    out: ResultsFile = None,
    references: References = None,
    train: Train = None,
    labeller: Labeller = None,
    uncertain: Uncertain = "negative",
    sections: Sections = "unstated",
    resamples: Resamples = 1000,
    seed: Seed = 0,
    r2gen_max_length: MaxLength = 60,
    r2gen_min_count: MinCount = 3,
    words: Words = "auto",
    column: Columns = None,
    no_header: NoHeader = False,
    encoding: Encoding = None,
) -> None:
    """Score a predictions file, with intervals and a shuffled floor."""
    from medreport.data.outputs import check_output
    from medreport.metrics.evaluation.left_out import left_out_notes
    from medreport.metrics.evaluation.results import write_results
    from medreport.metrics.evaluation.subgroups import CASE_MIX_NOTE
    from medreport.metrics.standalone import Options, score_file, scores_by_name

    options = Options(
        protocol,
        metrics,
        references=references,
        train=train,
        labeller=labeller,
        sections=sections,
        r2gen_max_length=r2gen_max_length,
        r2gen_min_count=r2gen_min_count,
        words=words,
        uncertain=uncertain,
        resamples=resamples,
        seed=seed,
    )
    if out:
        check_output(out, "results.csv")
        if out.resolve() in [path.resolve() for path in (file, references, train) if path]:
            raise MedreportError(f"--out would overwrite the input {out}. Choose another name.")
    results = score_file(
        file, options, by=by or (), columns=_parse_columns(column), header=not no_header, encoding=encoding
    )
    if out:
        write_results(results, out)
    signature = results["signature"].iloc[0]
    if as_json:
        log.info("Signature: %s", signature)
        print(json.dumps(scores_by_name(results, by or ())))
    else:
        table = _format_scores(results.to_dict("records"), options.scoring.metrics)
        _print_table(table, [*left_out_notes(results), *[CASE_MIX_NOTE] * bool(by)], signature)


@app.command()
def compare(
    a: Annotated[Path, typer.Argument(help="A predictions file.")],
    b: Annotated[Path, typer.Argument(help="Another, for the same studies.")],
    as_json: Json = False,
    protocol: Protocol = "strict",
    metrics: Metrics = "",
    by: By = None,
    references: References = None,
    train: Train = None,
    labeller: Labeller = None,
    uncertain: Uncertain = "negative",
    sections: Sections = "unstated",
    resamples: Resamples = 1000,
    seed: Seed = 0,
    r2gen_max_length: MaxLength = 60,
    r2gen_min_count: MinCount = 3,
    words: Words = "auto",
    column: Columns = None,
    no_header: NoHeader = False,
    encoding: Encoding = None,
) -> None:
    """Test, study by study, whether two predictions files score differently."""
    from medreport.metrics.standalone import Options, compare_files

    options = Options(
        protocol,
        metrics,
        references=references,
        train=train,
        labeller=labeller,
        sections=sections,
        r2gen_max_length=r2gen_max_length,
        r2gen_min_count=r2gen_min_count,
        words=words,
        uncertain=uncertain,
        resamples=resamples,
        seed=seed,
    )
    table = compare_files(
        a, b, options, by=by or (), columns=_parse_columns(column), header=not no_header, encoding=encoding
    )
    signature = table.pop("signature").iloc[0]
    if as_json:
        log.info("Signature: %s", signature)
        print(_with_groups_in_names(table).set_index("metric").to_json(orient="index"))
    else:
        text = f"A: {a}\nB: {b}\n\n{_format_differences(_with_groups_in_names(table).to_dict('records'))}"
        meaning = ["p between: whether A - B is the same in all the groups of that column."] if by else []
        _print_table(text, [*table.attrs["notes"], *meaning], signature)


def _parse_columns(pairs: Sequence[str] | None) -> dict[str, str]:
    return parse_named_values(pairs, "Write --column as ROLE=NAME, as in --column prediction=output.")


def _with_groups_in_names(differences: Any) -> Any:
    """Returns a table of differences in which each `by` group follows its metric's name, in brackets."""
    if "subset" not in differences:
        return differences
    rows = differences[["metric", "subset"]].to_numpy()
    names = [metric if subset == "all" else f"{metric}[{subset}]" for metric, subset in rows]
    return differences.assign(metric=names).drop(columns="subset")


def _print_table(table: str, notes: Sequence[str], signature: str) -> None:
    print(printable("\n".join([table, "", *notes, f"Signature: {signature}"])))


def _format_scores(rows: Sequence[dict[str, Any]], metrics: Sequence[str]) -> str:
    """Returns a line for each headline score, with its interval, its shuffled floor and its subsets."""
    from medreport.metrics.clinical import CLASS_COUNT
    from medreport.metrics.evaluation.subgroups import P_BETWEEN

    names = _headline_names(rows, metrics)
    values = {(row["subset"], row["class"], row["metric"]): row["value"] for row in rows}
    subsets = [subset for subset in dict.fromkeys(row["subset"] for row in rows) if subset != "all"]

    columns = list(dict.fromkeys(row["class"] for row in rows if row["metric"].endswith(P_BETWEEN)))

    def cell(subset: str, cls: str, metric: str, spec: str) -> str:
        return format(values[subset, cls, metric], spec) if (subset, cls, metric) in values else ""

    lines = [["metric", "score", "95% interval", "shuffled", "p", *subsets, *map("p by {}".format, columns)]]
    headline_rows = [row for row in rows if row["subset"] == "all" and row["metric"] in names]
    for row in sorted(headline_rows, key=lambda row: names.index(row["metric"])):
        name, cls = row["metric"], row["class"]
        spec = ".0f" if name in ("studies", "stated_findings", CLASS_COUNT) else ".4f"
        lines.append(
            [
                f"{name} {cls}".strip(),
                format(row["value"], spec),
                _format_interval(row["low"], row["high"], spec),
                cell("all", cls, f"{name}_shuffled", spec),
                cell("all", cls, f"{name}_p_vs_shuffled", ".3g"),
                *(cell(subset, cls, name, spec) for subset in subsets),
                *("" if cls else cell("all", column, name + P_BETWEEN, ".3g") for column in columns),
            ]
        )
    return _align(lines)


def _headline_names(rows: Sequence[dict[str, Any]], metrics: Sequence[str]) -> list[str]:
    """Returns the scores that `medreport score` prints, in order."""
    from medreport.metrics.clinical import CLASS_COUNT
    from medreport.metrics.registry import DESCRIPTIVE_SCORES, shown_scores

    # RadEval's own pooled figures have no title.
    pooled = [row["metric"] for row in rows if row["metric"].startswith("radeval_")]
    return [
        *shown_scores(metrics),
        CLASS_COUNT,
        "token_f1_frequent",
        "token_f1_infrequent",
        *(name for name in pooled if not name.endswith("_shuffled")),
        "stated_findings",
        "exposure_bias_bleu4",
        "exposure_bias_cider",
        *DESCRIPTIVE_SCORES,
    ]


def _format_differences(rows: Sequence[dict[str, Any]]) -> str:
    """Returns a line for each metric of a paired test."""
    has_groups = any("p_between" in row for row in rows)
    lines = [["metric", "A", "B", "A - B", "95% interval", "p", *["p between"] * has_groups]]
    for row in rows:
        scores = [f"{row['a']:.4f}", f"{row['b']:.4f}", f"{row['difference']:+.4f}"]
        tests = [
            "" if math.isnan(row[name]) else f"{row[name]:.3g}" for name in ("p", "p_between") if name in row
        ]
        lines.append([row["metric"], *scores, _format_interval(row["low"], row["high"]), *tests])
    return _align(lines)


def _format_interval(low: float, high: float, spec: str = ".4f") -> str:
    return "" if math.isnan(low) else f"{low:{spec}} to {high:{spec}}"


def _align(lines: Sequence[Sequence[str]]) -> str:
    """Returns the lines in columns. Cells are made printable first, since that changes their widths."""
    from medreport.reporting.terminal import align_columns

    cells = [[printable(cell).replace("\n", " ") for cell in line] for line in lines]
    return align_columns(cells, stralign="right")
