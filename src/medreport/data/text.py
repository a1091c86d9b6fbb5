"""Tokenises a corpus with NLTK. None of its tokenisers that need a download is used."""

from nltk.tokenize import RegexpTokenizer

from medreport.data.words import WORD, split_words

_TOKENISER = RegexpTokenizer(WORD.pattern)


def tokenise(report: str) -> list[str]:
    return split_words(report, _TOKENISER.tokenize)
