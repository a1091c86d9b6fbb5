"""The `medreport` command: gathers the commands and turns a user's mistake into one message."""

import io
import logging
import signal
import sys
from typing import Annotated

import typer

from medreport import __version__, runtime
from medreport.commands import bench, data, models, paper, project, review, scores, stage
from medreport.errors import exit_on_error, printable
from medreport.runtime import tune_process


def command_line(summary: str) -> typer.Typer:
    """Returns an empty Typer application with plain help text and no shell completion."""
    return typer.Typer(
        help=summary,
        no_args_is_help=True,
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
    )


app = command_line("""Train, compare and serve models that generate a medical report from images.

Start with `medreport demo`, or make an empty project with `medreport init DIR`. In a project,
`medreport train baseline` trains and scores one experiment of params.yaml, and `dvc repro` runs them all.""")
for module in (models, scores, review, data, project, paper, bench):
    for command in module.app.registered_commands:  # The list of commands would cut their summaries short.
        command.short_help = (command.help or command.callback.__doc__ or "").partition("\n\n")[0]
    app.add_typer(module.app)
app.add_typer(stage.app, name="stage")


def _print_version(asked: bool) -> None:
    """Prints the version and exits, if `--version` was given."""
    if asked:
        print(f"medreport {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version and exit."),
    ] = False,
) -> None:
    pass


class _StderrHandler(logging.Handler):
    """A log handler that writes to stderr around any progress bar, and gives each warning once."""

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


def _exit_on_signal(number: int, _frame: object) -> None:
    """Unwinds the stack as Ctrl-C does, so that child processes end and temporary files are removed."""
    sys.exit(128 + number)


def main() -> None:
    """Prepares the process, its signals and its logging, and runs the command in `sys.argv`."""
    tune_process()
    signal.signal(signal.SIGTERM, _exit_on_signal)
    if sys.platform != "win32" and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # `nohup` ignores it.
        signal.signal(signal.SIGHUP, _exit_on_signal)
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        sys.stdout.reconfigure(errors="backslashreplace")  # cp1252, for one, has no ↑.
    runtime.disable_telemetry()
    log = logging.getLogger("medreport")
    log.addHandler(_StderrHandler())
    log.setLevel(logging.INFO)
    log.propagate = False
    with exit_on_error():
        if sys.argv[1:2] == ["bench"]:  # The benchmark parses its own options, so that it needs no pydantic.
            bench.run(sys.argv[2:])
        else:
            app(prog_name="medreport")
