"""Reading the options that several commands share."""

from collections.abc import Sequence

from medreport.errors import MedreportError


def named_values(pairs: Sequence[str] | None, refusal: str) -> dict[str, str]:
    """A repeated NAME=VALUE option. `refusal` is the error for a pair without its sign."""
    if any("=" not in pair for pair in pairs or ()):
        raise MedreportError(refusal)
    return dict(pair.split("=", 1) for pair in pairs or ())
