"""Errors that a user can mend. The command line prints them as one message and exits 2."""


class MedreportError(Exception):
    """A mistake in the user's input, settings or environment. The message names the cause."""


class NonFiniteLossError(MedreportError):
    """Training produced a NaN or infinite loss."""
