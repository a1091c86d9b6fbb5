"""Shows the progress of long work on stderr: as a bar in a terminal, and as plain lines anywhere else."""

import sys
import time
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm

# Outside a terminal, the pause before a line starts at the first of these and doubles up to the second.
FIRST_PAUSE_SECONDS = 5.0
LONGEST_PAUSE_SECONDS = 60.0
_LINE_FORMAT = "{desc}: {n_fmt} of {total_fmt} {unit}, {elapsed} so far, {remaining} left{postfix}"
_LINE_FORMAT_WITHOUT_TOTAL = "{desc}: {n_fmt} {unit}, {elapsed} so far{postfix}"


def progress(
    items: Iterable[Any] | None, title: str, units: str, *, hidden: bool = False, **options: Any
) -> tqdm:
    """Returns a tqdm over `items`, or one to update by hand. `units` is a plural, such as "images".

    Work that ends quickly shows nothing. The environment variable TQDM_DISABLE=1 hides all progress.
    """
    if hidden:
        return tqdm(items, disable=True)
    if sys.stderr and sys.stderr.isatty():
        return tqdm(items, title, unit=f" {units}", **{"delay": 1, "leave": False} | options)
    has_total = options.get("total") or hasattr(items, "__len__")
    as_lines = {
        "file": _Lines(),
        "bar_format": _LINE_FORMAT if has_total else _LINE_FORMAT_WITHOUT_TOTAL,
        "leave": False,
        "position": 0,
        "miniters": 0,  # Even an update that adds nothing may show a line.
    }
    return tqdm(items, title, unit=units, **options | as_lines)


class _Lines:
    """Takes all that tqdm draws, and passes a line on to stderr now and then."""

    def __init__(self) -> None:
        self._pause = FIRST_PAUSE_SECONDS
        self._due = time.monotonic() + self._pause

    def write(self, text: str) -> None:
        if text.strip() and time.monotonic() >= self._due:
            print(text.strip(), file=sys.stderr, flush=True)
            self._pause = min(2 * self._pause, LONGEST_PAUSE_SECONDS)
            self._due = time.monotonic() + self._pause
