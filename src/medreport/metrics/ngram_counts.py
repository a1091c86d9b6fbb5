"""Counts the n-grams of many texts at once, as sparse matrices."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from itertools import chain, count
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from scipy.sparse import csr_array


def count_ngrams(texts: Sequence[str], max_order: int) -> tuple[list[str], list[csr_array]]:
    """Returns the distinct words, and the (texts, n-grams) counts of 1- to `max_order`-grams.

    Texts are split at white space. Words and n-grams are numbered in the order in which they first occur.
    """
    import pandas as pd  # Most training counts no n-grams, and is spared these imports.
    from scipy.sparse import csr_array

    id_of_word: dict[str, int] = defaultdict(count().__next__)
    word_ids = np.fromiter(map(id_of_word.__getitem__, chain.from_iterable(map(str.split, texts))), np.int32)
    lengths = np.array([len(text.split()) for text in texts], dtype=np.int32)
    ends_text = np.zeros(len(word_ids), dtype=bool)
    ends_text[lengths.cumsum()[lengths > 0] - 1] = True

    # Each occurrence of an n-gram has the position of its last word in `ends`, and its id in `grams`.
    ends = np.arange(len(word_ids), dtype=np.int32)
    grams = word_ids
    counts = []
    for order in range(1, max_order + 1):
        if order > 1:  # An n-gram is an (n-1)-gram and the next word.
            goes_on = ~ends_text[ends]
            ends = ends[goes_on] + 1
            extended = grams[goes_on].astype(np.int64) * len(id_of_word) + word_ids[ends]
            grams = pd.factorize(extended)[0].astype(np.int32)
        row_starts = np.append(0, np.maximum(lengths - order + 1, 0).cumsum()).astype(np.int32)
        shape = len(texts), grams.max(initial=0) + 1
        matrix = csr_array((np.ones_like(grams), grams.copy(), row_starts), shape)
        matrix.sum_duplicates()
        counts.append(matrix)
    return list(id_of_word), counts


def list_ngrams(texts: Sequence[str], order: int) -> list[tuple[str, ...]]:
    """Returns the words of each n-gram of one order, in the order of `count_ngrams`' columns."""
    grams = (zip(*(words[n:] for n in range(order)), strict=False) for words in map(str.split, texts))
    return list(dict.fromkeys(chain.from_iterable(grams)))
