"""One set of studies under one protocol, prepared once for all the runs that are scored on it."""

import logging
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import chain

from medreport.metrics import measures
from medreport.metrics.language import Corpus
from medreport.metrics.measures import Measure
from medreport.metrics.meteor import Meteor
from medreport.metrics.protocols import R2Gen, Raw, Strict, r2gen_vocabulary

log = logging.getLogger(__name__)


class Training:
    """What scoring takes from the training reports, if there are any: vocabularies."""

    def __init__(self, reports: Sequence[str] | None, r2gen_max_length: int, r2gen_min_count: int) -> None:
        self.reports = reports or None
        self._max_length, self._min_count = r2gen_max_length, r2gen_min_count
        self._counts: dict[str, Counter[str]] = {}

    def protocol(self, name: str) -> Raw:
        return self._r2gen if name == "r2gen" else Strict() if name == "strict" else Raw()

    def word_counts(self, protocol: Raw) -> Counter[str] | None:
        if self.reports and protocol.name not in self._counts:
            self._counts[protocol.name] = _count_words(map(protocol.prediction, self.reports))
        return self._counts.get(protocol.name)

    @cached_property
    def _r2gen(self) -> R2Gen:
        vocabulary = r2gen_vocabulary(self.reports, self._min_count) if self.reports else None
        return R2Gen(self._max_length, vocabulary)


class Prepared:
    """Its measures take predictions as they were written, and apply the protocol themselves."""

    def __init__(
        self, protocol: Raw, references: Sequence[Sequence[str]], written: Iterable[str], training: Training
    ) -> None:
        self.protocol = protocol
        self._references = [[protocol.reference(text) for text in each] for each in references]
        self._normalised = {text: protocol.prediction(text) for text in dict.fromkeys(written)}
        self._training = training

    def language(self, metric: str) -> Measure | None:
        """The measure for `bleu`, `rouge_l`, `cider` or `token_f1`. None where it is undefined."""
        if metric == "token_f1":
            references = list(chain.from_iterable(self._references))
            vocabulary = self._training.word_counts(self.protocol) or _count_words(references)
            texts = chain(references, self._normalised.values())
            return self._on_written(measures.token_f1(self._corpus, vocabulary, texts))
        if metric == "cider" and not self._corpus.has_cider:
            log.warning(
                "CIDEr is left out: it weighs words by how rare they are among the references, "
                "so it needs at least two studies whose references differ."
            )
            return None
        make = {"bleu": measures.bleu, "rouge_l": measures.rouge_l, "cider": measures.cider}[metric]
        return self._on_written(make(self._corpus))

    def request_meteor(self, aligner: Meteor, arrangements: Iterable[Sequence[str]]) -> Measure:
        """The measure works, for these lists of predictions only, once `aligner` has finished."""
        for predictions in arrangements:
            aligner.request(self._references, self._normalise(predictions))
        return self._on_written(measures.meteor(aligner, self._references))

    @cached_property
    def _corpus(self) -> Corpus:
        return Corpus(self._references, self._normalised.values())

    def _normalise(self, predictions: Sequence[str]) -> list[str]:
        return [self._normalised[text] for text in predictions]

    def _on_written(self, measure: Measure) -> Measure:
        return replace(measure, statistics=lambda texts: measure.statistics(self._normalise(texts)))


def _count_words(texts: Iterable[str]) -> Counter[str]:
    return Counter(chain.from_iterable(map(str.split, texts)))
