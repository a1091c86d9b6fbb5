"""From a model's lower-case words to sentences for people."""

import re

NOTICE = "Written by research software. It is no diagnosis."


def sentences_of(text: str) -> list[str]:
    """Each sentence, with a capital. No word is changed, and a report that was cut off gets no full stop."""
    parts = re.split(r"(?<=\.)\s+", text.strip())
    return [part[0].title() + part[1:] for part in parts if part]


def readable(text: str) -> str:
    return " ".join(sentences_of(text))
