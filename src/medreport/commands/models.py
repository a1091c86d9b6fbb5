"""The commands that take a trained model."""

import json
import logging
import sys
from dataclasses import replace
from importlib.util import find_spec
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

_INCOMPLETE = 3  # the exit status of a batch that was written, but with a `problem` in some study

Model = Annotated[
    str, Argument(help="A model folder, the hub's OWNER/NAME, or an address such as models:/NAME@champion.")
]
Device = Annotated[str, Option(metavar="NAME", help="auto, cpu, cuda, cuda:1 or mps.")]
Trust = Annotated[bool, Option("--trust-remote-code", help="Let a model from the hub run code of its own.")]


@app.command()
def generate(
    model: Model,
    paths: Annotated[
        list[Path],
        Argument(metavar="IMAGE...", help="One study's images, or one table or folder of studies."),
    ],
    as_json: scores.Json = False,
    out: Annotated[
        Path | None, Option(help="Write the reports to this CSV file, or one study's to a .dcm file.")
    ] = None,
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
    trust_remote_code: Trust = False,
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

    write = run.write_reports
    if out and out.suffix.lower() in (".dcm", ".dicom"):
        from medreport.inference.structured import check_structured, write_structured

        if len(studies) > 1:
            raise MedreportError(
                f"A DICOM report is for one study, not {len(studies):,}. Use --out reports.csv."
            )
        check_structured(studies[0].images, out)
        write = lambda entries, out: write_structured(entries[0], out)  # noqa: E731
    elif out:
        check_replaceable(out, "reports.csv", run.HEADER)
    writer = load(folder_of(model, trust_remote_code, beam), device=device, beam=beam)
    if many and writer.context:
        studies = list_studies(paths[0], images, columns, writer.context)
    entries = run.generate(writer, studies, overlays)
    if all(entry.report is None for entry in entries) or (entries[0].lost_image and not many):
        raise MedreportError(f"No report was written. {entries[0].problem}.")
    if out:
        write(entries, out)
    _show(entries, many=many, as_json=as_json, out=out)
    if troubled := [entry for entry in entries if entry.lost_image]:
        log.warning(
            "Studies with an image that cannot be used: %d, of which %d got no report. The output says why.",
            len(troubled),
            sum(entry.report is None for entry in troubled),
        )
    if count := sum(bool(entry.unfamiliar) for entry in entries):
        log.warning(
            "Studies with an image that is unlike those of training: %d. Is it the right file?", count
        )
    if any(entry.problem for entry in entries):
        raise typer.Exit(_INCOMPLETE)


@app.command("app")
def try_in_page(
    model: Model,
    port: Annotated[int, Option(min=1, max=65535)] = 7860,
    device: Device = "auto",
    trust_remote_code: Trust = False,
) -> None:
    """Open a page on 127.0.0.1 for trying a model on your own images."""
    if not find_spec("gradio"):
        raise MedreportError('The page needs Gradio. In a clone of medreport, run: pip install ".[app]"')
    from medreport.inference.app.server import serve
    from medreport.models import load

    serve(load(folder_of(model, trust_remote_code), device=device), port)


def folder_of(model: str | Path, trusted: bool = False, beam: int | None = None) -> Path:
    from medreport.models import locate
    from medreport.project.searches import warn_of_other_search

    warn_of_other_search(folder := locate(model, trust_remote_code=trusted), beam)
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
    trust_remote_code: Trust = False,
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
    evaluation = run.evaluate(folder_of(model, trust_remote_code), studies, options, cache)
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
    trust_remote_code: Trust = False,
) -> None:
    """Answer a ReXrank input file, or write the folder that its organisers run."""
    if not (source and out and root) and (source or out or root or not submission):
        raise MedreportError("Give --input_json_file, --save_json_file and --img_root_dir, or --submission.")
    folder = folder_of(model, trust_remote_code)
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
    model: Model,
    out: Annotated[Path, Argument(metavar="DIR", help="A new or empty folder.")],
    studies: Annotated[Path | None, Option(help="For the card's scores. Default: its project's.")] = None,
    split: Annotated[
        str | None,
        Option(metavar="NAME", help="val, test or all. Default: test if its project has scored that."),
    ] = None,
    with_text: Annotated[
        bool,
        Option("--with-text", help="Export it although it holds text of data that is not known to be open."),
    ] = False,
    trust_remote_code: Trust = False,
) -> None:
    """Write a folder for the hub: the model with its pretrained weights put in, and a model card."""
    from medreport.project.sharing import export as run

    run(folder_of(model, trust_remote_code), out, studies, split, with_text=with_text)
    print(printable(f"Wrote {out}. Read its README.md, and share it with `hf upload OWNER/NAME {out}`."))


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

    print(f"models:/{name}/{run(folder_of(model), name, champion=champion, upload=upload)}")
