"""The `medreport` command: gathers the commands and turns a user's mistake into one message."""

import logging
import sys

import typer

from medreport import telemetry
from medreport.commands import bench, ingest, label, models, pipeline, review, scores
from medreport.errors import exit_on_error, printable
from medreport.startup import quicken


def command_line(summary: str) -> typer.Typer:
    return typer.Typer(
        help=summary,
        no_args_is_help=True,
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
    )


app = command_line("Train, compare and serve models that write a medical report from images.")
for module in (models, scores, label, review, ingest, pipeline, bench):
    app.add_typer(module.app)


class _Messages(logging.Handler):
    """Writes to stderr around any progress bar. A stage that handles many runs gives each warning once."""

    def __init__(self) -> None:
        super().__init__()
        self.warned: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm

        message = printable(record.getMessage())
        if record.levelno < logging.WARNING:
            tqdm.write(message, sys.stderr)
        elif message not in self.warned:
            self.warned.add(message)
            tqdm.write(f"Warning: {message}", sys.stderr)


def main() -> None:
    quicken()
    telemetry.switch_off()
    log = logging.getLogger("medreport")
    log.addHandler(_Messages())
    log.setLevel(logging.INFO)
    log.propagate = False
    with exit_on_error():
        if sys.argv[1:2] == ["bench"]:  # Typer parses through pydantic, which a bare GPU image lacks
            bench.run(sys.argv[2:])
        else:
            app(prog_name="medreport")
