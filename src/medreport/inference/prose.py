"""From a model's lower-case words to sentences for people."""

from medreport.reporting.offline.prose import sentences

NOTICE = "Written by research software. It is no diagnosis."


def readable(text: str) -> str:
    """No word is changed, and a report that was cut off gets no full stop."""
    return " ".join(sentences(text))
