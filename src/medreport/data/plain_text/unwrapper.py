"""Turns exported reports into plain text, and counts what it removes. docs/own-data.md lists the kinds."""

import re
from collections import defaultdict
from typing import Any

from medreport.data.plain_text import hospitals, language_models
from medreport.data.sentences import join_with_and
from medreport.errors import MedreportError

_TITLES = {
    "prompt": "an echoed prompt",
    "reasoning": "a reasoning block",
    "boxes": "box tags",
    "tokens": "special tokens",
    "json": "JSON or a code fence",
    "hl7": "HL7's escapes and line breaks",
    "rtf": "RTF",
    "html": "HTML",
    "escapes": "escaped line breaks",
}
_STEPS = language_models.STEPS | hospitals.STEPS
# Most reports are plain prose, and skip the steps. Each kind of wrapping has one of these, in lower case.
_SIGNS_OF_WRAPPING = (*"<[{\\~&`#◁", "_x000", "seq", "assistant", "user")


class Unwrapper:
    """Removes the wrapping of one report after another. A report that has none stays exactly as it is."""

    def __init__(self) -> None:
        self._reports_by_kind: dict[str, set[int]] = defaultdict(set)

    def __call__(self, text: str, row: int) -> str:
        """Returns the plain text. `row` is the report's first in its file, so that each is counted once."""
        if not any(map(text.lower().__contains__, _SIGNS_OF_WRAPPING)):
            return text
        original = text
        for kind, step in _STEPS.items():
            try:
                plain = step(text)
            except MedreportError as error:
                raise MedreportError(f"Cannot read the report in row {row}: {error}.") from error
            if plain != text:
                self._reports_by_kind[kind].add(row)
                text = plain
        return text if text == original else _tidy(text)

    def cell(self, cell: Any, row: int) -> Any:
        """Returns a table's cell, which is a text or a list of texts, as plain text."""
        return [self.cell(item, row) for item in cell] if isinstance(cell, list) else self(cell, row)

    @property
    def kinds(self) -> list[str]:
        """The names of what has been removed, as a score's signature gives them."""
        return sorted(self._reports_by_kind)

    def describe(self) -> str:
        """Returns a phrase such as "HTML from 3 reports", or "" if nothing has been removed."""
        counts = {kind: len(self._reports_by_kind[kind]) for kind in self.kinds}
        phrases = [
            f"{_TITLES[kind]} from {count:,} {'report' if count == 1 else 'reports'}"
            for kind, count in counts.items()
        ]
        return join_with_and(phrases) if phrases else ""


def _tidy(text: str) -> str:
    """Returns a text without the spaces and empty lines that its wrapping has left behind."""
    lines = (re.sub(r" (?=[.,;](?: |$))", "", " ".join(line.split())) for line in text.splitlines())
    return re.sub(r"\n{3,}", "\n\n", "\n".join(lines)).strip()
