"""Defines `medreport generate` and `medreport app`, which `commands/models.py` registers."""

import json
import logging
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from medreport.commands.options import (
    EXIT_INCOMPLETE,
    Device,
    Json,
    Model,
    Strategy,
    Trust,
    locate_model,
    parse_named_values,
)
from medreport.errors import MedreportError, printable

if TYPE_CHECKING:
    from medreport.inference.batch_generation import StudyResult
    from medreport.inference.study import StudyFiles

Force = Annotated[
    bool, Option("--force", help="Write even for a blank image, a photograph or images of several studies.")
]
_DICOM_SUFFIXES = (".dcm", ".dicom")

log = logging.getLogger(__name__)


def generate(
    model: Model,
    paths: Annotated[
        list[Path],
        Argument(metavar="IMAGE...", help="One study's images, or one table or folder of studies."),
    ],
    as_json: Json = False,
    out: Annotated[
        Path | None, Option(help="Write the reports to this CSV file, or one study's to a .dcm file.")
    ] = None,
    overlays: Annotated[Path | None, Option(help="Draw each study's Grad-CAM into this folder.")] = None,
    view: Annotated[
        list[str] | None,
        Option(help="Each image's view, in order. Default: from its header, name or pixels."),
    ] = None,
    images: Annotated[Path | None, Option(help="Where a table's images lie, if not beside it.")] = None,
    column: Annotated[
        list[str] | None, Option(metavar="ROLE=NAME", help="A table's own name for id, image or view.")
    ] = None,
    strategy: Strategy = None,
    beam: Annotated[int | None, Option(help="A beam search's width. Default: the model's own.")] = None,
    seed: Annotated[
        int | None, Option(help="Seeds a sample or a consensus. Default: the model's own.")
    ] = None,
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
    force: Force = False,
    trust_remote_code: Trust = False,
) -> None:
    """Write a report for one study's images, or for each study of a table or folder."""
    from medreport.inference.study import parse_prior, study_from_files
    from medreport.inference.study_finder import find_studies, is_table_or_folder

    many = len(paths) == 1 and is_table_or_folder(paths[0])
    has_study_options = view or context or indication or prior
    has_table_options = images or column
    if (many and has_study_options) or (not many and has_table_options):
        raise MedreportError(
            "--view is for one study's images, as are --indication, --prior and --context. "
            "--images and --column are for a table."
        )
    columns = {role: name for role, _, name in (pair.partition("=") for pair in column or ())}
    if many:
        studies = find_studies(paths[0], images, columns)
    else:
        study_context = parse_named_values(context, "Write --context as NAME=TEXT.") | parse_prior(
            prior or ()
        )
        if indication:
            study_context["indication"] = indication
        studies = [study_from_files(paths, view or (), study_context)]

    # PyTorch is imported only now, so that a mistake in the input is reported at once.
    from medreport.inference.batch_generation import generate_all
    from medreport.inference.generator import ReportGenerator

    if out:
        _check_output(out, studies)
    generator = ReportGenerator(locate_model(model, trust_remote_code), device, beam, strategy, seed)
    if many and generator.context:  # Only the model knows which further columns to read.
        studies = find_studies(paths[0], images, columns, generator.context)
    results = generate_all(generator, studies, overlays, force=force)
    if all(result.report is None for result in results):
        message = f"No report was written. {results[0].problem}."
        if results[0].withheld:
            message += " --force writes one anyway."
        raise MedreportError(message)
    if out:
        _save_output(results, out)
    _print_results(results, many=many, as_json=as_json, out=out)
    problems = sum(bool(result.problem) for result in results)
    if problems and many:
        missing = sum(result.report is None for result in results)
        log.warning(
            "Studies with a problem: %d, of which %d got no report. The output says why.", problems, missing
        )
    if problems:
        raise typer.Exit(EXIT_INCOMPLETE)


def serve_app(
    model: Model,
    port: Annotated[int, Option(min=1, max=65535)] = 7860,
    strategy: Strategy = None,
    device: Device = "auto",
    trust_remote_code: Trust = False,
) -> None:
    """Open a page on 127.0.0.1 for trying a model on your own images."""
    if not find_spec("python_multipart"):
        raise MedreportError(
            'The page needs python-multipart. In a clone of medreport, run: pip install ".[app]"'
        )
    from medreport.inference.app.examples import choose_examples
    from medreport.inference.app.server import App, serve
    from medreport.inference.generator import ReportGenerator
    from medreport.project.provenance import find_run, origin_of

    folder = locate_model(model, trust_remote_code)
    generator = ReportGenerator(folder, device, strategy=strategy)
    run = find_run(folder)
    examples = choose_examples(origin_of(folder), run.layout.studies if run else None, generator.reads_chests)
    serve(App(generator, str(model), examples), port)


def _check_output(out: Path, studies: "list[StudyFiles]") -> None:
    """Raises `MedreportError` if the reports of these studies could not be saved as `out`."""
    if out.suffix.lower() in _DICOM_SUFFIXES:
        from medreport.inference.dicom_sr import check_structured_report

        if len(studies) > 1:
            raise MedreportError(
                f"A DICOM report is for one study, not {len(studies):,}. Use --out reports.csv."
            )
        check_structured_report(studies[0].images, out)
    else:
        from medreport.data.outputs import check_replaceable
        from medreport.inference.batch_generation import FIRST_COLUMNS

        check_replaceable(out, "reports.csv", FIRST_COLUMNS)


def _save_output(results: "list[StudyResult]", out: Path) -> None:
    """Saves the results as a DICOM Structured Report or as CSV, by the suffix of `out`."""
    if out.suffix.lower() in _DICOM_SUFFIXES:
        from medreport.inference.dicom_sr import save_structured_report

        save_structured_report(results[0], out)
    else:
        from medreport.inference.batch_generation import save_csv

        save_csv(results, out)


def _print_results(results: "list[StudyResult]", *, many: bool, as_json: bool, out: Path | None) -> None:
    """Prints the reports as JSON or as text, or only their count if a table of them was saved as `out`."""
    from medreport.notices import NOTICE
    from medreport.reporting.escape import one_line

    if as_json:
        output = {"studies": [vars(result) for result in results]} if many else vars(results[0])
        print(json.dumps(output | {"notice": NOTICE}))
    elif many and out:
        count = sum(result.report is not None for result in results)
        print(printable(f"Wrote {out}. Studies with a report: {count:,} of {len(results):,}.\n\n{NOTICE}"))
    else:
        for result in results:
            text = " ".join([result.report or "", f"[{result.problem}]" if result.problem else ""])
            line = one_line(f"{result.id}: {text}" if many else text)
            print(line.encode(sys.stdout.encoding, "backslashreplace").decode(sys.stdout.encoding))
        print(f"\n{NOTICE}")
    if figures := [result.overlay for result in results if result.overlay]:
        log.info("Grad-CAM is in %s.", Path(figures[0]).parent if many else figures[0])
