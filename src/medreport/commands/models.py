"""The commands that take a trained model."""

import json
import logging
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from medreport.commands.generate import Force, generate, serve_app
from medreport.commands.options import (
    EXIT_INCOMPLETE,
    By,
    Classes,
    Device,
    Json,
    Labeller,
    MaxLength,
    Metrics,
    MinCount,
    Model,
    Protocol,
    Resamples,
    ResultsFile,
    Seed,
    Strategy,
    Trust,
    Uncertain,
    Words,
    locate_model,
    parse_classes,
)
from medreport.errors import MedreportError, printable

app = typer.Typer()
app.command()(generate)
app.command("app")(serve_app)
log = logging.getLogger(__name__)

WithText = Annotated[
    bool, Option("--with-text", help="Copy the model although it holds text of data that may not be public.")
]


@app.command()
def evaluate(
    model: Model,
    studies: Annotated[Path, Argument(help="A studies table, or a data set that ingest reads as it is.")],
    as_json: Json = False,
    split: Annotated[
        str | None,
        Option(metavar="NAME", help="val, test or all. Default: test, or all for labels that have no split."),
    ] = None,
    by: By = None,
    classes: Classes = None,
    boxes: Annotated[
        Path | None, Option(help="Check the maps against this table of id, finding, x, y, width and height.")
    ] = None,
    strategy: Strategy = None,
    labeller: Labeller = None,
    protocol: Protocol = "strict",
    metrics: Metrics = "",
    out: ResultsFile = None,
    predictions: Annotated[
        Path | None, Option(help="Write the model's reports to this Parquet file.")
    ] = None,
    neighbours: Annotated[int, Option(help="The most training studies for the nearest neighbour.")] = 5000,
    cache: Annotated[Path | None, Option(help="Keep image features here, as in data/cache.")] = None,
    uncertain: Uncertain = "negative",
    resamples: Resamples = 1000,
    seed: Seed = 0,
    r2gen_max_length: MaxLength = 60,
    r2gen_min_count: MinCount = 3,
    words: Words = "auto",
    device: Device = "auto",
    trust_remote_code: Trust = False,
) -> None:
    """Score a model on studies that have reports or labels, with intervals and floors."""
    from medreport.data.outputs import check_replaceable
    from medreport.inference.evaluate import evaluate_model
    from medreport.inference.evaluation_summary import format_evaluation, summarise_evaluation
    from medreport.metrics.evaluation.results import write_results
    from medreport.metrics.standalone import Options
    from medreport.privacy import private_output
    from medreport.project.provenance import training_set

    if out:
        check_replaceable(out, "results.csv", "experiment,seed,split,")
    if predictions:
        check_replaceable(predictions, "predictions.parquet", "id,reference,prediction,cut_off")
    options = Options(
        protocol,
        metrics,
        labeller=labeller,
        r2gen_max_length=r2gen_max_length,
        r2gen_min_count=r2gen_min_count,
        words=words,
        uncertain=uncertain,
        resamples=resamples,
        seed=seed,
    )
    folder = locate_model(model, trust_remote_code)
    evaluation = evaluate_model(
        folder,
        studies,
        options,
        split=split,
        by=by or (),
        classes=parse_classes(classes),
        boxes=boxes,
        strategy=strategy,
        neighbours=neighbours,
        device=device,
        cache=cache,
        training=training_set(folder),
    )
    if out:
        write_results(evaluation.results, out)
    if predictions:
        with private_output(predictions) as scratch:
            evaluation.predictions.to_parquet(scratch, index=False)
    if as_json:
        print(json.dumps(summarise_evaluation(evaluation)))
    else:
        print(printable(format_evaluation(evaluation)))


@app.command()
def rexrank(
    model: Model,
    source: Annotated[Path | None, Option("--input_json_file", help="ReXrank's file of studies.")] = None,
    out: Annotated[
        Path | None, Option("--save_json_file", help="The answers. A stopped run resumes.")
    ] = None,
    root: Annotated[Path | None, Option("--img_root_dir", help="Where that file's paths start.")] = None,
    submission: Annotated[
        Path | None,
        Option(metavar="DIR", help="Write inference.py, environment.yaml and all they need here."),
    ] = None,
    strategy: Strategy = None,
    with_text: WithText = False,
    force: Force = False,
    device: Device = "auto",
    trust_remote_code: Trust = False,
) -> None:
    """Answer a ReXrank input file, or write the folder that its organisers run."""
    paths = (source, out, root)
    if not all(paths) and (any(paths) or not submission):
        raise MedreportError("Give --input_json_file, --save_json_file and --img_root_dir, or --submission.")
    if submission and strategy:
        raise MedreportError("A submission decodes as its model was scored, so it takes no --strategy.")
    folder = locate_model(model, trust_remote_code)
    if submission:
        from medreport.project.publish import submit

        submit(folder, submission, with_text=with_text)
        message = f"Wrote {submission}. It holds the model, whose words are those of its training reports."
        print(printable(message))
    if source and out and root:
        from medreport.inference.rexrank import answer

        empty_reports = answer(folder, source, out, root, device, strategy=strategy, force=force)
        print(printable(f"Wrote {out}. `medreport score {out} --metrics rexrank` scores it."))
        if empty_reports:
            log.warning("Studies with an empty report, which the next run tries again: %d.", empty_reports)
            raise typer.Exit(EXIT_INCOMPLETE)


@app.command()
def export(
    model: Model,
    out: Annotated[Path, Argument(metavar="DIR", help="A new or empty folder.")],
    studies: Annotated[Path | None, Option(help="For the card's scores. Default: its project's.")] = None,
    split: Annotated[
        str | None,
        Option(metavar="NAME", help="val, test or all. Default: test if its project has scored that."),
    ] = None,
    with_text: WithText = False,
    trust_remote_code: Trust = False,
) -> None:
    """Write a folder for the hub: the model with its pretrained weights put in, and a model card."""
    from medreport.project.publish import export

    export(locate_model(model, trust_remote_code), out, studies, split, with_text=with_text)
    print(printable(f"Wrote {out}. Read its README.md, and share it with `hf upload OWNER/NAME {out}`."))


@app.command("import")
def import_model(
    file: Annotated[Path, Argument(help="The authors' checkpoint, such as model_iu_xray.pth.")],
    method: Annotated[str, Option(metavar="NAME", help="r2gen, cmn or token_mixer.")],
    annotation: Annotated[Path, Option(help="The annotation.json that it was trained on, for its words.")],
    out: Annotated[Path, Option(metavar="DIR", help="A new or empty folder for the model.")],
    min_count: Annotated[
        int | None, Option(help="The word threshold. Default: 3 or 10, whichever fits the checkpoint.")
    ] = None,
    max_length: Annotated[
        int | None, Option(help="The most tokens in a report. Default: 60, or 100 at a threshold of 10.")
    ] = None,
    heads: Annotated[int, Option(help="The heads of each attention.")] = 8,
    top_k: Annotated[
        int | None, Option(help="The rows of CMN's memory that a head reads. Default: 32.")
    ] = None,
    trunk: Annotated[str | None, Option(metavar="NAME", help="The trunk, if the file holds none.")] = None,
) -> None:
    """Make a model folder from a checkpoint of R2Gen's, CMN's or Token-Mixer's own code.

    No code in the file is run. This has been tested only on random weights in the authors' layout.
    """
    from medreport.importing.checkpoint import ImportOptions, import_checkpoint
    from medreport.settings import build

    options = {
        "min_count": min_count,
        "max_length": max_length,
        "heads": heads,
        "top_k": top_k,
        "trunk": trunk,
    }
    import_checkpoint(file, method, annotation, out, build(ImportOptions, options, "import"))
    print(printable(f"Wrote {out}."))


@app.command()
def register(
    model: Annotated[Path, Argument(help="A model folder.")],
    name: Annotated[str, Argument(help="Its name in MLflow's registry.")],
    champion: Annotated[bool, Option("--champion", help="Also make it models:/NAME@champion.")] = False,
    upload: Annotated[
        bool, Option("--upload", help="Give MLflow the files, even if the model learnt from patient data.")
    ] = False,
    trust_remote_code: Trust = False,
) -> None:
    """Add a model folder to the registry as a new version, and print its address."""
    from medreport.project.publish import register

    version = register(locate_model(model, trust_remote_code), name, champion=champion, upload=upload)
    print(f"models:/{name}/{version}")
