"""Runs the three steps for every table that the results allow, and writes the files and the figures."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from medreport.errors import MedreportError
from medreport.files import atomic_write, write_text
from medreport.metrics.evaluation.claims import Verdicts
from medreport.reporting import escape, figures, published
from medreport.reporting.board import board_spec
from medreport.reporting.data_statistics import DataStatistics
from medreport.reporting.fill import fill_table, with_unlisted
from medreport.reporting.paper_tables import (
    PRINTED_TABLE,
    dataset_specs,
    has_jima_group,
    joined_spec,
    with_metrics,
)
from medreport.reporting.render import markdown_table, render_files
from medreport.reporting.scores import Dataset, ResultSet, choose_results
from medreport.reporting.spec import TableSpec
from medreport.reporting.table import ExperimentInfo, Table, Tables
from medreport.reporting.terminal import render_text

log = logging.getLogger(__name__)

_TWIN_SUFFIX = "_r2gen"  # A table's twin shows the same rows and columns in the papers' protocol.
_ALWAYS_TWINNED = ("all_experiments", "all_datasets")
_FORMAT_TITLES = {"md": "Markdown", "tex": "LaTeX", "csv": "CSV"}


class _Figure(NamedTuple):
    file_name: str
    title: str
    png: bytes


def write_tables(
    results: pd.DataFrame,
    experiments: Sequence[ExperimentInfo],
    studies: pd.DataFrame,
    out: Path,
    *,
    dataset: Dataset,
    settings: Tables,
    curriculum: pd.DataFrame | None = None,
    metrics: Sequence[str] = (),
    verdicts: Verdicts | None = None,
    further: Sequence[Table] = (),
    shown: Sequence[str] = (),
) -> str:
    """Replaces the folder `out` with one data set's tables and figures, and returns text for the terminal.

    `further` holds tables that are already filled, to be written with the others. The text is of the tables
    that `shown` names. By default it is of Table IV, or else of all the experiments.
    """
    main, r2gen = choose_results(results, dataset, settings, verdicts)
    experiments = with_unlisted(experiments, [*main, *r2gen])
    statistics = DataStatistics(studies)
    tables = dataset_tables(
        main, r2gen, experiments, statistics, curriculum, settings.digits, metrics, further
    )
    pictures = _draw_figures(main, experiments, statistics)
    with atomic_write(out) as folder:
        folder.mkdir()
        for table in tables.values():
            for name, text in render_files(table, settings.digits).items():
                (folder / name).write_bytes(text.encode())
        for picture in pictures:
            (folder / picture.file_name).write_bytes(picture.png)
        (folder / "README.md").write_bytes(_render_readme(main, tables, pictures).encode())
    default = tables.get(PRINTED_TABLE) or tables["all_experiments"]
    return render_text([tables.get(name, default) for name in shown] or [default], settings.digits)


def dataset_tables(
    main: Sequence[ResultSet],
    r2gen: Sequence[ResultSet],
    experiments: Sequence[ExperimentInfo],
    statistics: DataStatistics,
    curriculum: pd.DataFrame | None,
    digits: int,
    metrics: Sequence[str] = (),
    further: Sequence[Table] = (),
) -> dict[str, Table]:
    """Returns every table of one data set by name, `further` among them, each with the notes on the data."""
    dataset = main[0].dataset
    tables: list[Table | None] = []
    scored = [each for each in experiments if any(each.name in scores.seeds for scores in main)]
    if has_jima_group(scored):
        tables.append(statistics.table(dataset))
    for spec in dataset_specs(scored, curriculum):
        tables += _fill_with_twin(with_metrics(spec, metrics), main, r2gen, experiments, digits)
    if board := board_spec(main[0], experiments):
        tables.append(fill_table(board, main[:1], experiments, digits))
    by_name = {table.name: _with_data_notes(table, dataset.notes) for table in [*tables, *further] if table}
    if "all_experiments" not in by_name:
        raise MedreportError(
            f"The results of {dataset.name} hold no score that a table shows. Score the runs again."
        )
    return by_name


def write_joined(
    results: Mapping[Dataset, pd.DataFrame],
    experiments: Sequence[ExperimentInfo],
    out: Path,
    *,
    settings: Tables,
    metrics: Sequence[str] = (),
    verdicts: Mapping[Dataset, Verdicts] | None = None,
) -> None:
    """Writes all_datasets.md, .tex and .csv into the folder `out`, and leaves its other files alone."""
    main: list[ResultSet] = []
    r2gen: list[ResultSet] = []
    notes = []
    for dataset in sorted(results, key=lambda dataset: dataset.name):
        try:
            chosen = choose_results(results[dataset], dataset, settings, (verdicts or {}).get(dataset))
        except MedreportError as error:
            # An earlier data set's results must not stop the pipeline of the current one.
            log.warning("%s is left out of the joined table. %s", dataset.name, error)
            notes.append(f"{dataset.name} is left out. {error}")
        else:
            notes += [f"{dataset.name}: {note}" for note in dataset.notes]
            main += chosen.main
            r2gen += chosen.r2gen
    experiments = with_unlisted(experiments, [*main, *r2gen])
    spec = with_metrics(joined_spec(experiments), metrics)
    texts: dict[str, str] = {}
    for table in _fill_with_twin(spec, main, r2gen, experiments, settings.digits):
        texts |= render_files(_with_data_notes(table, notes), settings.digits)
    for stem in (spec.name, spec.name + _TWIN_SUFFIX):
        for extension in _FORMAT_TITLES:
            path = out / f"{stem}.{extension}"
            if path.name in texts:
                write_text(path, texts[path.name])
            else:
                path.unlink(missing_ok=True)


def is_redundant_twin(table: Table) -> bool:
    """Returns whether a table only repeats another in the papers' protocol, without published figures."""
    return table.name.endswith(_TWIN_SUFFIX) and not _has_published_rows(table)


def _fill_with_twin(
    spec: TableSpec,
    main: Sequence[ResultSet],
    r2gen: Sequence[ResultSet],
    experiments: Sequence[ExperimentInfo],
    digits: int,
) -> list[Table]:
    """Returns the table in the chosen protocol, if it has scores, and any twin in the papers' protocol.

    A table has a twin if that brings published figures, or if the table lists every experiment.
    """
    table = fill_table(spec, main, experiments, digits)
    twin = fill_table(replace(spec, name=spec.name + _TWIN_SUFFIX), r2gen, experiments, digits)
    if twin and is_redundant_twin(twin) and spec.name not in _ALWAYS_TWINNED:
        twin = None
    if table and twin and _has_published_rows(twin):
        pointer = f"Published figures stand beside the scores of the r2gen protocol, in {twin.name}."
        table = replace(table, legend=[*table.legend, pointer])
    return list(filter(None, [table, twin]))


def _with_data_notes(table: Table, notes: Sequence[str]) -> Table:
    """Returns the table with the notes on its data set, which every format shows."""
    return replace(table, missing_notes=[*notes, *table.missing_notes])


def _has_published_rows(table: Table) -> bool:
    return any(row.facts.get("source", "").startswith("published") for row in table.rows)


def _draw_figures(
    result_sets: Sequence[ResultSet], experiments: Sequence[ExperimentInfo], statistics: DataStatistics
) -> list[_Figure]:
    """Returns the figure of word frequency and a λ figure for each signature, where there are data."""
    pictures = []
    scored = [each for each in experiments if each.name in result_sets[0].seeds]
    if has_jima_group(scored) and (counts := statistics.word_counts()):
        png = figures.word_frequency_png(counts, result_sets[0].dataset)
        pictures.append(_Figure("jima_token_frequency.png", "Word frequency", png))
    for number, scores in enumerate(result_sets, 1):
        if curve := figures.mixing_curve(scores, experiments, "bleu4"):
            suffix = f"_{number}" if number > 1 else ""
            png = figures.mixing_png(curve, scores)
            pictures.append(_Figure(f"token_mixer_lambda_bleu4{suffix}.png", "BLEU-4 against λ", png))
    return pictures


def _render_readme(
    result_sets: Sequence[ResultSet], tables: Mapping[str, Table], pictures: Sequence[_Figure]
) -> str:
    """Returns the README.md of the tables' folder, which links to every table and shows every figure."""

    def links(name: str) -> str:
        if name not in tables:
            return ""
        text = ", ".join(f"[{title}]({name}.{extension})" for extension, title in _FORMAT_TITLES.items())
        return f"{text}; with published figures" if _has_published_rows(tables[name]) else text

    dataset = result_sets[0].dataset
    suffixes = {result_sets[0].protocol: ""}
    if any(name.endswith(_TWIN_SUFFIX) for name in tables):
        suffixes["r2gen"] = _TWIN_SUFFIX
    rows = []
    for name in dict.fromkeys(name.removesuffix(_TWIN_SUFFIX) for name in tables):
        title = (tables.get(name) or tables[name + _TWIN_SUFFIX]).title
        rows.append([escape.markdown_cell(title), *(links(name + suffix) for suffix in suffixes.values())])
    blocks = [
        f"# Tables of {escape.markdown(str(dataset))}",
        *(escape.markdown(scores.describe()) for scores in result_sets),
        *map(escape.markdown, dataset.notes),
        "This folder is drawn from results.csv and replaced whole each time: keep edited copies elsewhere.",
        markdown_table(["Table", *(f"{protocol} protocol" for protocol in suffixes)], rows),
        *(f"![{picture.title}]({picture.file_name})" for picture in pictures),
    ]
    if any(_has_published_rows(table) for table in tables.values() if table.name != "rexrank_board"):
        blocks.append("Published figures are copied from:")
        blocks.append("\n".join(f"- {credit}." for credit in published.CREDITS.values()))
    return "\n\n".join(blocks) + "\n"
