"""Computes BLEU, ROUGE-L and CIDEr-D as pycocoevalcap defines them, as statistics for each study.

Statistics add up over studies, so a subset, a resample or a paired test never rereads the text.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cached_property
from itertools import chain
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from medreport.metrics.ngram_counts import count_ngrams, list_ngrams

if TYPE_CHECKING:
    from scipy.sparse import csr_array

_MAX_ORDER = 4
_ROUGE_BETA = 1.2
_CIDER_SIGMA = 6.0
_TINY, _SMALL = 1e-15, 1e-9  # These are pycocoevalcap's guards against 0 / 0.


class DocumentFrequencies(NamedTuple):
    """CIDEr's document frequencies: in how many of all the studies' references each n-gram occurs."""

    studies: int
    grams: Mapping[tuple[str, ...], int]


class Corpus:
    """The references of some studies, and every text that will be scored against them, counted once.

    Texts come from a protocol. Each method takes one of `candidates` for each study, in the studies' order.
    CIDEr takes its document frequencies from `documents` if that is given, and otherwise from `references`.
    """

    def __init__(
        self,
        references: Sequence[Sequence[str]],
        candidates: Iterable[str],
        documents: Corpus | DocumentFrequencies | None = None,
    ) -> None:
        self._documents = documents.frequencies if isinstance(documents, Corpus) else documents
        distinct = dict.fromkeys(chain(chain.from_iterable(references), candidates))
        self._id_of_text = {text: text_id for text_id, text in enumerate(distinct)}
        self._texts = list(distinct)
        self._lengths = np.array([len(text.split()) for text in self._texts])
        self._study_count = len(references)
        # A pair is a study and one of its references. One study's pairs lie next to each other.
        self._pair_reference = self._text_ids(chain.from_iterable(references))
        self._pair_starts = np.cumsum([0, *map(len, references)])
        self._pair_study = np.repeat(np.arange(len(references)), np.diff(self._pair_starts))

    def bleu(self, predictions: Sequence[str]) -> np.ndarray:
        """Returns (studies, 9): matched and predicted n-grams (4 each), and the closest reference length."""
        texts = self._text_ids(predictions)
        matched = [counts[texts].minimum(self._study_counts(counts)).sum(axis=1) for counts in self._counts]
        lengths = self._lengths[texts]
        totals = [np.maximum(lengths - n, 0) for n in range(_MAX_ORDER)]
        # Of two references that are equally close in length, the shorter counts.
        reference_lengths = self._lengths[self._pair_reference]
        distances = abs(reference_lengths - lengths[self._pair_study])
        by_distance = np.lexsort((reference_lengths, distances, self._pair_study))
        closest = reference_lengths[by_distance[self._pair_starts[:-1]]]
        return np.column_stack([*matched, *totals, closest])

    def rouge_l(self, predictions: Sequence[str]) -> np.ndarray:
        """Returns each study's ROUGE-L, from its best precision and its best recall over the references."""
        from rapidfuzz.distance import LCSseq

        texts, references = self._text_ids(predictions)[self._pair_study], self._pair_reference
        pairs = zip(texts.tolist(), references.tolist(), strict=True)
        common = np.array(
            [LCSseq.similarity(self._texts[a].split(), self._texts[b].split()) for a, b in pairs]
        )
        precision = np.maximum.reduceat(_ratio(common, self._lengths[texts]), self._pair_starts[:-1])
        recall = np.maximum.reduceat(_ratio(common, self._lengths[references]), self._pair_starts[:-1])
        return _ratio((1 + _ROUGE_BETA**2) * precision * recall, recall + _ROUGE_BETA**2 * precision)

    def cider(self, predictions: Sequence[str]) -> np.ndarray:
        """Returns each study's CIDEr-D: a clipped cosine of TF-IDF vectors, with a penalty on length."""
        texts, references = self._text_ids(predictions)[self._pair_study], self._pair_reference
        similarity = np.zeros(len(texts))
        for counts, (squared_idf, norms) in zip(self._counts, self._cider_weights, strict=True):
            expected = counts[references]
            products = counts[texts].minimum(expected).multiply(expected) @ squared_idf
            similarity += _ratio(products, norms[texts] * norms[references])
        length_difference = self._lengths[texts] - self._lengths[references]
        similarity *= np.exp(-(length_difference**2) / (2 * _CIDER_SIGMA**2))
        return 10 / _MAX_ORDER * self._mean_over_references(similarity)

    @property
    def has_cider(self) -> bool:
        """Whether CIDEr is defined. Its weights are all 0 for one study, or for studies that are alike."""
        return any(norms[self._pair_reference].any() for _, norms in self._cider_weights)

    def token_overlap(self, predictions: Sequence[str], groups: Sequence[Collection[str]]) -> np.ndarray:
        """Returns (studies, 2 * groups): the numerator and the denominator of each group of words' F1.

        They are twice the clipped matches, and the group's words in the prediction and the reference.
        """
        unigrams = self._counts[0]
        predicted = unigrams[self._text_ids(predictions)[self._pair_study]]
        expected = unigrams[self._pair_reference]
        matched, both_sides = predicted.minimum(expected), predicted + expected
        columns = []
        for group in groups:
            in_group = np.zeros(unigrams.shape[1])
            in_group[: len(self._words)] = [word in group for word in self._words]
            columns += [2 * (matched @ in_group), both_sides @ in_group]
        return np.column_stack([self._mean_over_references(column) for column in columns])

    @cached_property
    def frequencies(self) -> DocumentFrequencies:
        """The document frequencies of these references, for another corpus to use."""
        grams: dict[tuple[str, ...], int] = {}
        for order in range(1, _MAX_ORDER + 1):
            ngrams = list_ngrams(self._texts, order)
            grams.update(zip(ngrams, self._document_frequencies(order), strict=False))
        return DocumentFrequencies(self._study_count, grams)

    @cached_property
    def _words_and_counts(self) -> tuple[list[str], list[csr_array]]:
        return count_ngrams(self._texts, _MAX_ORDER)

    @property
    def _words(self) -> list[str]:
        """The distinct words of all the texts, in the order of their ids."""
        return self._words_and_counts[0]

    @property
    def _counts(self) -> list[csr_array]:
        """The (texts, n-grams) counts of each order."""
        return self._words_and_counts[1]

    def _study_counts(self, counts: csr_array) -> csr_array:
        """Returns (studies, n-grams): each n-gram's largest count in any one of a study's references."""
        first, last = self._pair_starts[:-1], self._pair_starts[1:] - 1
        largest = counts[self._pair_reference[first]]
        for step in range(1, (last - first).max() + 1):  # A study that has no more repeats its last.
            largest = largest.maximum(counts[self._pair_reference[np.minimum(first + step, last)]])
        return largest

    @cached_property
    def _cider_weights(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """Every n-gram's squared inverse document frequency and every text's TF-IDF norm, for each order."""
        weights = []
        for order, counts in enumerate(self._counts, 1):
            frequencies = self._document_frequencies(order)
            document_count = self._study_count
            if self._documents:
                ngrams = list_ngrams(self._texts, order)
                frequencies[: len(ngrams)] = [self._documents.grams.get(gram, 0) for gram in ngrams]
                document_count = self._documents.studies
            squared_idf = np.log(document_count / np.maximum(frequencies, 1)) ** 2
            norms = np.sqrt(counts.power(2) @ squared_idf)
            weights.append((squared_idf, norms))
        return weights

    def _document_frequencies(self, order: int) -> np.ndarray:
        """Returns, for each n-gram of one order, how many studies have it in their references."""
        counts = self._study_counts(self._counts[order - 1])
        return np.bincount(counts.indices, minlength=counts.shape[1])

    def _text_ids(self, texts: Iterable[str]) -> np.ndarray:
        """Returns each text's row in the matrices of counts."""
        return np.fromiter(map(self._id_of_text.__getitem__, texts), dtype=np.int64)

    def _mean_over_references(self, values: np.ndarray) -> np.ndarray:
        """Returns each study's mean of `values`, which has one number for each pair."""
        return np.add.reduceat(values, self._pair_starts[:-1]) / np.diff(self._pair_starts)


def bleu_from_statistics(statistics: np.ndarray) -> np.ndarray:
    """Returns BLEU-1 to BLEU-4, as (rows, 4), from rows of `Corpus.bleu` or from sums of them."""
    matched, predicted, _ = np.split(statistics, [_MAX_ORDER, 2 * _MAX_ORDER], axis=1)
    precisions = (matched + _TINY) / (predicted + _SMALL)
    geometric_means = np.cumprod(precisions, axis=1) ** (1 / np.arange(1, _MAX_ORDER + 1))
    brevity_penalty = np.exp(np.minimum(1 - 1 / length_ratio(statistics), 0))
    return geometric_means * brevity_penalty[:, None]


def length_ratio(statistics: np.ndarray) -> np.ndarray:
    """Returns the predictions' length over the references', for each row of `Corpus.bleu` or sum of rows."""
    return (statistics[:, _MAX_ORDER] + _TINY) / (statistics[:, -1] + _SMALL)


def _ratio(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    """Divides element by element, and gives 0 where the denominator is 0."""
    return np.divide(numerator, denominator, out=np.zeros(len(numerator)), where=denominator > 0)
