"""Sparse n-gram counts of many texts, as sorted integer arrays."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, count

import numpy as np


def spans(starts: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Every position in `starts[row]:starts[row + 1]` for each of `rows`, and which of `rows` it is of."""
    sizes = starts[rows + 1] - starts[rows]
    owners = np.repeat(np.arange(len(rows)), sizes)
    offsets = starts[rows] - (np.cumsum(sizes) - sizes)
    return np.arange(len(owners)) + offsets[owners], owners


@dataclass(frozen=True)
class Counts:
    """A sparse matrix, rows × n-grams. Its entries are sorted by row, then by n-gram."""

    keys: np.ndarray  # row * width + n-gram
    values: np.ndarray
    grams: np.ndarray
    starts: np.ndarray  # where each row's entries begin, and where the last row's end
    width: int

    @classmethod
    def of(cls, keys: np.ndarray, values: np.ndarray, height: int, width: int) -> "Counts":
        return cls(keys, values, keys % width, np.searchsorted(keys, np.arange(height + 1) * width), width)

    def take(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The entries of `rows`: the position in `rows`, the n-gram and the count of each."""
        entries, owners = spans(self.starts, rows)
        return owners, self.grams[entries], self.values[entries]

    def at(self, rows: np.ndarray, grams: np.ndarray) -> np.ndarray:
        if not len(self.keys):
            return np.zeros(len(rows), dtype=np.int64)
        wanted = rows * self.width + grams
        found = np.minimum(np.searchsorted(self.keys, wanted), len(self.keys) - 1)
        return np.where(self.keys[found] == wanted, self.values[found], 0)

    def largest(self, rows: np.ndarray, groups: np.ndarray) -> "Counts":
        """One row per group, with each n-gram's largest count among the group's `rows`."""
        owners, grams, values = self.take(rows)
        keys, slots = np.unique(groups[owners] * self.width + grams, return_inverse=True)
        most = np.zeros(len(keys), dtype=np.int64)
        np.maximum.at(most, slots, values)
        return Counts.of(keys, most, int(groups.max()) + 1, self.width)


def spell(texts: Sequence[Sequence[str]], words: Sequence[str], order: int) -> list[tuple[str, ...]]:
    """The n-grams of one order, as `count_ngrams` numbers them."""
    numbers = {word: number for number, word in enumerate(words)}
    grams = {gram for text in texts for gram in zip(*(text[n:] for n in range(order)), strict=False)}
    return sorted(grams, key=lambda gram: [numbers[word] for word in gram])


def count_ngrams(texts: Sequence[Sequence[str]], orders: int) -> tuple[list[str], list[Counts]]:
    """The words in the order of their unigram numbers, and the counts of 1- to `orders`-grams."""
    numbers: dict[str, int] = defaultdict(count().__next__)
    words = np.fromiter(map(numbers.__getitem__, chain.from_iterable(texts)), dtype=np.int64)
    owners = np.repeat(np.arange(len(texts)), [len(text) for text in texts])
    owners = np.append(owners, -1)  # so that looking one word ahead is always in bounds
    ends, grams, width = np.arange(len(words)), words, len(numbers)
    counts = []
    for order in range(orders):
        if order:
            # An n-gram is an (n-1)-gram and the next word. Numbering them afresh keeps keys small.
            goes_on = owners[ends + 1] == owners[ends]
            ends = ends[goes_on] + 1
            distinct, grams = np.unique(grams[goes_on] * len(numbers) + words[ends], return_inverse=True)
            width = len(distinct)
        width = max(width, 1)
        keys, values = np.unique(owners[ends] * width + grams, return_counts=True)
        counts.append(Counts.of(keys, values, len(texts), width))
    return list(numbers), counts
