"""Splits a report into the lower-case words and sentence ends that models learn."""

import unicodedata
from functools import cache
from itertools import groupby

from nltk.tokenize import RegexpTokenizer

from medreport.data.vocabulary import IDEOGRAPHS, STOP

_LETTERS = rf"[^\s.\-/'{IDEOGRAPHS}]+"
# "air-space", "and/or" and "1.5" stay whole. No NLTK tokeniser that needs a download is used.
_TOKENISER = RegexpTokenizer(rf"[{IDEOGRAPHS}]|{_LETTERS}(?:(?:[-/']|(?<=\d)\.(?=\d)){_LETTERS})*|\.")


@cache
def _plain(character: str) -> str:
    if character in ".!?。।؟":
        return STOP
    if character in "-/'":
        return character
    if character == "’":
        return "'"
    return " " if unicodedata.category(character)[0] in "PSC" else character


def tokenise(report: str) -> list[str]:
    """Words, with one full stop after every sentence. Other punctuation and list numbers go."""
    text = "".join(map(_plain, unicodedata.normalize("NFKC", report).lower()))
    tokens: list[str] = []
    for is_stop, group in groupby(_TOKENISER.tokenize(text), key=STOP.__eq__):
        words = list(group)
        is_list_number = len(words) == 1 and len(words[0]) <= 2 and words[0].isdigit()
        if not is_stop and not is_list_number:
            tokens += [*words, STOP]
    return tokens
