"""Errors that a user can mend. The command line prints them as one message and exits 2."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager


class MedreportError(Exception):
    """A mistake in the user's input, settings or environment. The message names the cause."""

    exit_status = 2


class NonFiniteLossError(MedreportError):
    """Training produced a NaN or infinite loss."""


@contextmanager
def exit_on_error() -> Iterator[None]:
    try:
        yield
    except MedreportError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(error.exit_status)
