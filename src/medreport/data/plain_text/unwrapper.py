"""Turns exported reports into plain text, and counts what it removes. docs/exports.md lists the kinds."""

import re
from collections import defaultdict
from typing import Any

from medreport.data.plain_text import hospitals, language_models
from medreport.data.sentences import join_with_and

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
# Every kind has one of these. Most reports have none, and so skip all the steps.
_ANY_WRAPPING = re.compile(r"[<\[{\\~&`#◁]|_x000|(?i:seq\b|assistant|model\s*\n)")


class Unwrapper:
    """Removes the wrapping of one report after another. A report that has none stays exactly as it is."""

    def __init__(self) -> None:
        self._reports_by_kind: dict[str, set[object]] = defaultdict(set)

    def __call__(self, text: str, report: object) -> str:
        """Returns the plain text. `report` tells the reports apart, so that each is counted once."""
        if not _ANY_WRAPPING.search(text):
            return text
        original = text
        for kind, step in _STEPS.items():
            if (plain := step(text)) != text:
                self._reports_by_kind[kind].add(report)
                text = plain
        return text if text == original else _tidy(text)

    def cell(self, cell: Any, report: object) -> Any:
        """Returns a table's cell, which is a text or a list of texts, as plain text."""
        return [self.cell(item, report) for item in cell] if isinstance(cell, list) else self(cell, report)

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
