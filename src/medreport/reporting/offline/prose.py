"""Shows a report as sentences."""

import re

SENTENCE_END = re.compile(r"(?<=[.!?])\s+|(?<=。)")


def sentences(report: str) -> list[str]:
    """Each begins with a capital; nothing else is changed."""
    parts = SENTENCE_END.split(" ".join(report.split()))
    return [part[0].upper() + part[1:] for part in parts if part]
