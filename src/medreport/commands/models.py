"""`medreport generate`, `evaluate`, `rexrank`, `export` and `register`."""

import json
import logging
import sys
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from medreport.commands import scores
from medreport.commands.options import named_values
from medreport.errors import MedreportError, printable

if TYPE_CHECKING:
    from medreport.inference.generate import Written

app = typer.Typer()
log = logging.getLogger(__name__)

_INCOMPLETE = 3  # the exit status of a batch that was written, but without some of its images

Model = Annotated[str, Argument(help="A model folder, or an address such as models:/NAME@champion.")]
Device = Annotated[str, Option(metavar="NAME", help="auto, cpu, cuda, cuda:1 or mps.")]


@app.command()
def generate(
    model: Model,
    paths: Annotated[
        list[Path],
        Argument(metavar="IMAGE...", help="One study's images, or one table or folder of studies."),
    ],
    as_json: scores.Json = False,
    out: Annotated[Path | None, Option(help="Write the reports to this CSV file.")] = None,
    overlays: Annotated[Path | None, Option(help="Draw each study's Grad-CAM into this folder.")] = None,
    view: Annotated[
        list[str] | None, Option(help="Each image's view, in order. Default: from its DICOM header or name.")
    ] = None,
    images: Annotated[Path | None, Option(help="Where a table's images lie, if not beside it.")] = None,
    column: Annotated[
        list[str] | None, Option(metavar="ROLE=NAME", help="A table's own name for id, image or view.")
    ] = None,
    beam: Annotated[int | None, Option(help="The search's width. Default: the model's own.")] = None,
    device: Device = "auto",
    context: Annotated[
        list[str] | None,
        Option(
            metavar="NAME=TEXT", help="What else the model reads of one study. A table has it as columns."
        ),
    ] = None,
    indication: Annotated[str | None, Option(metavar="TEXT", help="Why one study was asked for.")] = None,
    prior: Annotated[
        list[str] | None,
        Option(metavar="TEXT|FILE", help="The previous study's report or image. Give it twice for both."),
    ] = None,
) -> None:
    """Write a report for one study's images, or for each study of a table or folder."""
    from medreport.data.images import check_image
    from medreport.inference.listing import list_studies, lists_studies
    from medreport.inference.study import prior_of, study_of

    many = len(paths) == 1 and lists_studies(paths[0])
    if view or context or indication or prior if many else images or column:
        raise MedreportError(
            "--view is for one study's images, as are --indication, --prior and --context. "
            "--images and --column are for a table."
        )
    columns = dict(pair.partition("=")[::2] for pair in column or ())
    known = named_values(context, "Write --context as NAME=TEXT.") | prior_of(prior or ())
    known |= {"indication": indication} if indication else {}
    if many:
        studies = list_studies(paths[0], images, columns)
    else:
        studies = [study_of(paths, view or ()).given(known)]
        for path in studies[0].images:
            check_image(path)

    from medreport.inference import generate as run
    from medreport.inference.outputs import check_replaceable
    from medreport.models import load

    if out:
        check_replaceable(out, "reports.csv", run.HEADER)
    writer = load(_folder(model, beam), device=device, beam=beam)
    if many and writer.context:
        studies = list_studies(paths[0], images, columns, writer.context)
    entries = run.generate(writer, studies, overlays)
    if all(entry.report is None for entry in entries) or (entries[0].problem and not many):
        raise MedreportError(f"No report was written. {entries[0].problem}.")
    if out:
        run.write_reports(entries, out)
    _show(entries, many=many, as_json=as_json, out=out)
    if troubled := [entry for entry in entries if entry.problem]:
        log.warning(
            "Studies with an image that cannot be used: %d, of which %d got no report. The output says why.",
            len(troubled),
            sum(entry.report is None for entry in troubled),
        )
        raise typer.Exit(_INCOMPLETE)


def _folder(model: str | Path, beam: int | None = None) -> Path:
    from medreport.models import locate
    from medreport.project.searches import warn_of_other_search

    warn_of_other_search(folder := locate(model), beam)
    return folder


def _show(entries: "list[Written]", *, many: bool, as_json: bool, out: Path | None) -> None:
    from medreport.inference.prose import NOTICE
    from medreport.reporting.escape import plain

    if as_json:
        rows = [vars(entry) for entry in entries]
        print(json.dumps(({"studies": rows} if many else rows[0]) | {"notice": NOTICE}))
    elif many and out:
        written = sum(entry.report is not None for entry in entries)
        print(printable(f"Wrote {out}. Studies with a report: {written:,} of {len(entries):,}.\n\n{NOTICE}"))
    else:
        for entry in entries:
            text = " ".join([entry.report or "", f"[{entry.problem}]" if entry.problem else ""])
            line = plain(f"{entry.id}: {text}" if many else text)
            print(line.encode(sys.stdout.encoding, "backslashreplace").decode(sys.stdout.encoding))
        print(f"\n{NOTICE}")
    if drawn := [entry.overlay for entry in entries if entry.overlay]:
        log.info("Grad-CAM is in %s.", Path(drawn[0]).parent if many else drawn[0])


@app.command()
def evaluate(
    model: Model,
    studies: Annotated[Path, Argument(help="A studies table, or a data set that ingest reads as it is.")],
    as_json: scores.Json = False,
    split: Annotated[str, Option(metavar="NAME", help="val, test, or all for an outside test set.")] = "test",
    labeller: scores.Labeller = None,
    protocol: scores.Protocol = "strict",
    metrics: scores.Metrics = "",
    out: Annotated[Path | None, Option(help="Write every score, per class too, to this CSV file.")] = None,
    predictions: Annotated[
        Path | None, Option(help="Write the model's reports to this Parquet file.")
    ] = None,
    neighbours: Annotated[int, Option(help="The most training studies for the nearest neighbour.")] = 5000,
    cache: Annotated[Path | None, Option(help="Keep image features here, as in data/cache.")] = None,
    uncertain: scores.Uncertain = "negative",
    resamples: scores.Resamples = 1000,
    seed: scores.Seed = 0,
    r2gen_max_length: scores.MaxLength = 60,
    r2gen_min_count: scores.MinCount = 3,
    device: Device = "auto",
) -> None:
    """Score a model on a data set, with intervals and floors."""
    given: dict[str, Any] = dict(locals()) | {"metrics": metrics.replace(",", " ").split()}
    from medreport.files import replacing
    from medreport.inference import evaluate as run
    from medreport.inference.outputs import check_replaceable
    from medreport.inference.summary import as_object, as_text
    from medreport.metrics.results import write_results
    from medreport.settings import build

    if out:
        check_replaceable(out, "results.csv", "experiment,seed,split,")
    if predictions:
        check_replaceable(predictions, "predictions.parquet", "id,reference,prediction,cut_off")
    values = {name: given[name] for name in run.EvaluateOptions.__dataclass_fields__ if name in given}
    own = {name: values.pop(name) for name in ("split", "neighbours", "device")}
    options = replace(build(run.EvaluateOptions, own, "options"), **values)
    evaluation = run.evaluate(_folder(model), studies, options, cache)
    if out:
        write_results(evaluation.results, out)
    if predictions:
        with replacing(predictions) as scratch:
            evaluation.predictions.to_parquet(scratch, index=False)
    shown = evaluation, options.scoring().metrics
    print(json.dumps(as_object(*shown)) if as_json else printable(as_text(*shown)))


@app.command()
def rexrank(
    model: Model,
    source: Annotated[Path | None, Option("--input_json_file", help="ReXrank's file of studies.")] = None,
    out: Annotated[
        Path | None, Option("--save_json_file", help="The answers. A stopped run goes on.")
    ] = None,
    root: Annotated[Path | None, Option("--img_root_dir", help="Where that file's paths start.")] = None,
    submission: Annotated[
        Path | None,
        Option(metavar="DIR", help="Write inference.py, environment.yaml and all they need here."),
    ] = None,
    device: Device = "auto",
) -> None:
    """Answer a ReXrank input file, or write the folder that its organisers run."""
    if not (source and out and root) and (source or out or root or not submission):
        raise MedreportError("Give --input_json_file, --save_json_file and --img_root_dir, or --submission.")
    folder = _folder(model)
    if submission:
        from medreport.tracking.submission import write_submission

        write_submission(folder, submission)
        print(
            printable(
                f"Wrote {submission}. It holds the model, whose words are those of its training reports."
            )
        )
    if source and out and root:
        from medreport.inference.rexrank import answer

        missing = answer(folder, source, out, root, device)
        print(printable(f"Wrote {out}. `medreport score {out} --metrics rexrank` scores it."))
        if missing:
            log.warning("Studies with an empty report, which the next run tries again: %d.", missing)
            raise typer.Exit(_INCOMPLETE)


@app.command()
def export(
    model: Model, out: Annotated[Path, Argument(metavar="DIR", help="A new or empty folder.")]
) -> None:
    """Copy a model, with the pretrained weights that it only names, so that it stands alone."""
    from medreport.training.model_folder import export_model

    export_model(_folder(model), out)
    print(printable(f"Wrote {out}. Its vocabulary holds the words of its training reports."))


@app.command()
def register(
    model: Annotated[Path, Argument(help="A model folder.")],
    name: Annotated[str, Argument(help="Its name in MLflow's registry.")],
    champion: Annotated[bool, Option("--champion", help="Also make it models:/NAME@champion.")] = False,
    upload: Annotated[
        bool, Option("--upload", help="Give MLflow the files, even if the model learnt from patient data.")
    ] = False,
) -> None:
    """Add a model folder to the registry as a new version, and print its address."""
    from medreport.project.registering import register as run

    print(f"models:/{name}/{run(_folder(model), name, champion=champion, upload=upload)}")
