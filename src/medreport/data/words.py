"""Splits a report into the lower-case words and sentence ends that models learn. It needs no NLTK."""

import re
import unicodedata
from collections.abc import Callable
from functools import cache
from itertools import groupby

STOP = "."
IDEOGRAPHS = "\u3040-\u30ff\u3400-\u4dbf\u4e00-\u9fff"  # written without spaces: one token each
_LETTERS = rf"[^\s.\-/'{IDEOGRAPHS}]+"
# "air-space", "and/or" and "1.5" stay whole.
WORD = re.compile(rf"[{IDEOGRAPHS}]|{_LETTERS}(?:(?:[-/']|(?<=\d)\.(?=\d)){_LETTERS})*|\.")


@cache
def _plain(character: str) -> str:
    if character in ".!?。।؟":
        return STOP
    if character in "-/'":
        return character
    if character == "’":
        return "'"
    return " " if unicodedata.category(character)[0] in "PSC" else character


def split_words(report: str, find: Callable[[str], list[str]] = WORD.findall) -> list[str]:
    """Words, with one full stop after every sentence. Other punctuation and list numbers go."""
    text = "".join(map(_plain, unicodedata.normalize("NFKC", report).lower()))
    tokens: list[str] = []
    for is_stop, group in groupby(find(text), key=STOP.__eq__):
        words = list(group)
        is_list_number = len(words) == 1 and len(words[0]) <= 2 and words[0].isdigit()
        if not is_stop and not is_list_number:
            tokens += [*words, STOP]
    return tokens
