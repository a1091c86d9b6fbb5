"""The public functions. Each imports its work when it is first called, so `import medreport` is instant."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    import pandas as pd

    from medreport.inference.generator import ReportGenerator

log = logging.getLogger(__name__)

StrPath = str | PathLike[str]
Texts = StrPath | Iterable[Any]  # It is a file, a list, a dictionary by id, a Series or a DataFrame.
Protocol = Literal["strict", "r2gen", "raw"]


class Scores(dict[str, float]):
    """Each score by name, as `medreport score --json` prints them."""

    table: pd.DataFrame  # It has the columns of results.csv, with intervals, classes and subsets.
    signature: str  # Two scores can be compared only if their signatures are equal.
    left_out: dict[str, str]  # It gives the reason for each score that cannot be right for these texts.


def score(
    predictions: Texts,
    references: Texts | None = None,
    *,
    metrics: str | Sequence[str] = (),
    protocol: Protocol = "strict",
    by: str | Sequence[str] = (),
    columns: Mapping[str, str] | None = None,
    encoding: str | None = None,
    train: Texts | None = None,
    **options: Any,
) -> Scores:
    """Scores generated reports against their references. A study's reference may be a list of several.

    Without `references`, `predictions` is a table that has them. The keywords are the options of
    `medreport score`.
    """
    from medreport.data.in_memory import as_table_sources
    from medreport.metrics.evaluation.left_out import left_out_reasons
    from medreport.metrics.standalone import Options, score_file, scores_by_name

    sources = as_table_sources(predictions=predictions, references=references)
    options |= as_table_sources(train=train)
    by = [by] if isinstance(by, str) else by
    scoring_options = Options(protocol, metrics, references=sources.get("references"), **options)
    table = score_file(sources["predictions"], scoring_options, by=by, columns=columns, encoding=encoding)
    scores = Scores(scores_by_name(table, by))
    scores.table = table
    scores.signature = table["signature"].iloc[0]
    scores.left_out = left_out_reasons(table)
    return scores


def compare(
    a: Texts,
    b: Texts,
    references: Texts | None = None,
    *,
    metrics: str | Sequence[str] = (),
    protocol: Protocol = "strict",
    by: str | Sequence[str] = (),
    columns: Mapping[str, str] | None = None,
    encoding: str | None = None,
    train: Texts | None = None,
    **options: Any,
) -> pd.DataFrame:
    """Tests, study by study, whether two sets of generated reports score differently.

    A metric's row has `a`, `b`, `difference`, its interval `low` to `high`, `p` and `signature`. The table's
    `attrs["left_out"]` gives the reason for each metric that is left out. With `by`, the rows are indexed by
    metric and subset, and `p_between` tests whether the difference is the same in all of a column's groups.
    """
    from medreport.data.in_memory import as_table_sources
    from medreport.metrics.standalone import Options, compare_files

    sources = as_table_sources(a=a, b=b, references=references)
    options |= as_table_sources(train=train)
    scoring_options = Options(protocol, metrics, references=sources.get("references"), **options)
    by = [by] if isinstance(by, str) else by
    table = compare_files(
        sources["a"], sources["b"], scoring_options, by=by, columns=columns, encoding=encoding
    )
    return table.set_index(["metric", "subset"] if by else "metric")


def label(
    reports: Texts, *, labeller: str = "rules", column: str | None = None, encoding: str | None = None
) -> pd.DataFrame:
    """Returns a row for each report, in order: its `id`, and a column for each finding.

    A finding is 1 (present), 0 (absent), -1 (uncertain) or missing (unmentioned).
    """
    import pandas as pd

    from medreport.data.in_memory import as_table_sources
    from medreport.metrics.labelling.table import label_file

    source = as_table_sources(reports=reports)["reports"]
    labels = label_file(source, labeller=labeller, column=column, encoding=encoding)
    if isinstance(reports, pd.Series | pd.DataFrame) and len(reports) == len(labels):  # No lines were joined.
        return labels.set_axis(reports.index)
    return labels


def ingest(source: StrPath | Iterable[Any], out: StrPath = "studies.parquet", **options: Any) -> pd.DataFrame:
    """Reads, checks and splits a data set. It writes the studies table to `out`, and returns it.

    `source` is a folder or file, a DataFrame or list of records, or "demo" for the synthetic set. In memory,
    an image is a path, a PIL image or an array. `options` are a data set's keys on how to read it.
    """
    from medreport.data.demo import write_demo
    from medreport.data.in_memory import write_source
    from medreport.data.ingest import check_studies_output, ingest
    from medreport.data.source import Source
    from medreport.data.studies import read_studies
    from medreport.settings import build

    out = Path(out).expanduser()
    check_studies_output(out)
    if not isinstance(source, str | PathLike):
        image_root = Path(options.get("images") or ".").expanduser()
        source, options["images"] = write_source(source, out.with_suffix(".source"), image_root)
    elif source == "demo" and not Path("demo").exists():
        source = out.with_suffix(".demo")
        write_demo(source, options.pop("studies", 1000))
    values = {key: str(value) if isinstance(value, PathLike) else value for key, value in options.items()}
    summary = ingest(build(Source, values | {"path": str(source)}, "ingest"), out)
    log.info("%s", summary)
    return read_studies(out)


def train(
    experiment: str,
    studies: StrPath | pd.DataFrame,
    out: StrPath,
    *,
    size: str = "small",
    seed: int = 0,
    settings: Mapping[str, Any] | None = None,
    data: Mapping[str, Any] | None = None,
    device: str = "auto",
    cache: StrPath = "data/cache",
) -> ReportGenerator:
    """Trains one model on what `ingest` gave, writes it to the new folder `out`, and returns it.

    `experiment` is a name of presets.yaml, a method, or `my_file.py:Name`. `settings` is its entry in
    params.yaml, as in `{"train": {"epochs": 5}}`, and `data` the data set's, as in `{"labeller": "none"}`.
    `cache` keeps image features, and the checkpoint from which a stopped call resumes.
    """
    from medreport.project.single_model import train_single_model

    folder = Path(out).expanduser()
    train_single_model(
        experiment,
        studies,
        folder,
        size=size,
        seed=seed,
        settings=dict(settings or {}),
        data=dict(data or {}),
        device=device,
        cache=Path(cache).expanduser(),
    )
    return load(folder, device=device, trust_remote_code=True)


def import_model(
    file: StrPath, out: StrPath, *, method: str, annotation: StrPath, device: str = "auto", **options: Any
) -> ReportGenerator:
    """Makes the new model folder `out` from a checkpoint of the authors' code, and returns the model.

    `method` is r2gen, cmn or token_mixer, and `annotation` the annotation.json that it was trained on. The
    other keywords are the options of `medreport import`.
    """
    from medreport.importing.checkpoint import ImportOptions, import_checkpoint
    from medreport.settings import build

    file, annotation, out = (Path(path).expanduser() for path in (file, annotation, out))
    import_checkpoint(file, method, annotation, out, build(ImportOptions, options, "import"))
    return load(out, device=device)


def load(
    model: StrPath,
    *,
    device: str = "auto",
    strategy: Literal["beam", "sample", "consensus"] | None = None,
    beam: int | None = None,
    seed: int | None = None,
    trust_remote_code: bool = False,
) -> ReportGenerator:
    """Opens a model folder, the hub's `owner/name`, or a registry address such as `models:/NAME@champion`.

    `strategy`, `beam` and `seed` replace those that it was scored with. A model that was not trained in this
    project runs code of its own only with `trust_remote_code`.
    """
    from medreport import loading

    address = model if isinstance(model, str) else Path(model)
    return loading.load(
        address, device=device, strategy=strategy, beam=beam, seed=seed, trust_remote_code=trust_remote_code
    )


def table(
    experiments: str | Sequence[str] = (),
    metrics: str | Sequence[str] = (),
    *,
    format: str = "markdown",
    published: StrPath | None = None,
    subset: str = "all",
    label: str = "results",
    **where: Any,
) -> str:
    """Returns one table of a project's scores, as `markdown`, `latex` or `csv`.

    `published` is a file of further rows. The other keywords are `split`, `protocol` and `results`, as in
    `medreport table`.
    """
    from medreport.project.paper_output import make_table, select

    file = None if published is None else Path(published).expanduser()
    return make_table(select(experiments, metrics, **where), format, subset, file, label)


def figure(
    kind: str,
    out: StrPath,
    experiments: str | Sequence[str] = (),
    metrics: str | Sequence[str] = (),
    *,
    losses: bool = False,
    **where: Any,
) -> None:
    """Writes the figure `curves`, `gaps` or `findings` of a project's runs. See `table` for keywords."""
    from medreport.project.paper_output import select, write_figure

    write_figure(kind, Path(out).expanduser(), select(experiments, metrics, **where), losses=losses)


def cases(
    experiment: str, *, finding: str | None = None, split: str = "val", seed: int | None = None
) -> pd.DataFrame:
    """Returns a row for each finding that a run of the project missed or invented, worst studies first."""
    from medreport.project.worst_cases import worst_cases

    return worst_cases(experiment, finding=finding, split=split, seed=seed)
