"""The `medreport` command: gathers the commands and turns a user's mistake into one message."""

import logging
import sys

import typer

from medreport import telemetry
from medreport.commands import ingest, label, pipeline, scores
from medreport.errors import MedreportError

app = typer.Typer(
    help="Train, compare and serve models that write a medical report from images.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
for module in (ingest, scores, label, pipeline):
    app.add_typer(module.app)


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return ("Warning: " if record.levelno >= logging.WARNING else "") + record.getMessage()


class _Once(logging.Filter):
    """A stage that handles many runs gives each warning once."""

    def __init__(self) -> None:
        self.said: set[str] = set()

    def filter(self, record: logging.LogRecord) -> bool:
        message = record.getMessage()
        repeated = record.levelno >= logging.WARNING and message in self.said
        self.said.add(message)
        return not repeated


def main() -> None:
    telemetry.switch_off()
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter())
    handler.addFilter(_Once())
    log = logging.getLogger("medreport")
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    log.propagate = False
    try:
        app(prog_name="medreport")
    except MedreportError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
