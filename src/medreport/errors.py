"""Errors that a user can mend. The command line prints them as one message and exits 2."""

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager

# Control characters but for the tab and the line feed, and those that reverse the order of text.
_OBEYED = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


class MedreportError(Exception):
    """A mistake in the user's input, settings or environment. The message names the cause."""

    exit_status = 2


class NonFiniteLossError(MedreportError):
    """Training produced a NaN or infinite loss."""


def printable(text: str) -> str:
    """Spells out, as in `\\x1b`, each character that a terminal would obey or cannot be sent."""
    return _OBEYED.sub(lambda found: ascii(found[0])[1:-1], text)


@contextmanager
def exit_on_error() -> Iterator[None]:
    try:
        yield
    except MedreportError as error:
        print(printable(f"Error: {error}"), file=sys.stderr)
        sys.exit(error.exit_status)
