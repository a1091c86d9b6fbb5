"""Defines `Metric`, the base class of every metric.

A metric has two steps: statistics for each study, then a score from their sums. Intervals, subsets and paired
tests only reweight the statistics, so a new metric gets them all with no more code.

To add a metric:

1. Subclass `Metric` and write `statistics`. Write `score` too, unless the score is the statistics' mean.
   `overlap.py` has short examples.

       class WordCount(Metric):
           title = "Word count"

           def statistics(self, predictions, references):
               return [len(text.split()) for text in predictions]

2. Add the class to `METRICS` in `registry.py`. A user's own metric needs no entry, since it is named as
   `my_file.py:WordCount`. See "A metric of your own" in docs/scores.md.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Any, ClassVar

import numpy as np

from medreport.data.languages import are_english, is_in_another_script
from medreport.errors import MedreportError
from medreport.metrics.labelling.base import Labeller, why_unfit_references, why_unpunctuated
from medreport.metrics.ngrams import Corpus
from medreport.stats.bootstrap import Formula, FormulaOfSums, ResampledScores, select_scores

_MAX_FOREIGN_SHARE = 0.1  # A metric for English accepts this share of references in another script.


class References(list[Sequence[str]]):
    """A list of each study's reference reports, with what the word-overlap metrics share.

    `candidates` are all the texts that will be scored against them. `training_words` returns the word counts
    of the training reports, if there are any. `documents` replaces these references as the source of CIDEr's
    document frequencies.
    """

    def __init__(
        self,
        references: Iterable[Sequence[str]],
        candidates: Iterable[str],
        training_words: Callable[[], Counter[str] | None] = lambda: None,
        documents: Corpus | None = None,
    ) -> None:
        super().__init__(references)
        self.training_words = training_words
        self._candidates = candidates
        self._documents = documents

    @cached_property
    def corpus(self) -> Corpus:
        """The n-grams of the references and the candidates, which are counted once for all metrics."""
        return Corpus(self, self._candidates, self._documents)


class Metric:
    """The base class of metrics. A subclass needs only `statistics`.

    Its score is named after the class, so `WordRecall` gives `word_recall`.
    """

    title: ClassVar[str] = ""  # It heads the score's column in tables.
    higher_is_better: ClassVar[bool] = True
    # These scores stand beside the headline ones, in subsets and comparisons too, but are never ranked.
    companions: ClassVar[tuple[str, ...]] = ()
    signature: ClassVar[str] = ""  # It names whatever else decides the numbers, such as a model.
    as_written: ClassVar[bool] = False  # The metric gets texts that no protocol has touched.
    needs_labeller: ClassVar[bool] = False  # The metric calls `self.labels`.
    scores_labels: ClassVar[bool] = False  # The metric also works where studies have labels and no reports.
    needs_device: ClassVar[bool] = False  # The metric runs a PyTorch model on `self.device`.
    prefetches: ClassVar[bool] = False  # The metric works in the background: see `prefetch`.
    case_sensitive: ClassVar[bool] = False  # As a reward, the metric needs references in lower case.
    english_only: ClassVar[bool] = False  # Its model or its tokenizer knows only English.
    # The shuffled floor may average the shuffles' statistics, which is quicker than averaging their scores.
    additive: ClassVar[bool] = True
    # The metric scores these columns of the predictions in place of their text. `source` says what has them.
    columns: ClassVar[tuple[str, ...]] = ()
    source: ClassVar[str] = "columns that these predictions lack"

    def __init__(self, device: Any = "cpu", labels: Any = None) -> None:
        """Keeps both arguments. `labels` maps reports to (reports, classes) booleans."""
        self.device = device
        self.labels = labels

    # A subclass overrides what it needs of the following.

    def statistics(self, predictions: Sequence[str], references: References) -> np.ndarray:
        """Returns a number, or a row of numbers, for each study."""
        raise MedreportError(f"{type(self).__name__} needs `statistics(self, predictions, references)`.")

    def score(self, sums: np.ndarray, studies: np.ndarray) -> np.ndarray | ResampledScores:
        """Returns the score of each resample, or a dictionary of several scores. By default it is the mean.

        Each row of `sums` adds up the statistics of one resample, and `studies` counts the studies in each.
        """
        means = (sums.T / studies).T
        return means[:, 0] if sums.shape[1:] == (1,) else means

    @classmethod
    def titles(cls) -> dict[str, str]:
        """Returns the title of each headline score, by the score's name.

        Headline scores get floors, paired tests, subsets and a column, and training can aim at them.
        """
        return {snake_case(cls.__name__): cls.title or cls.__name__}

    @classmethod
    def check(cls) -> None:
        """Raises `MedreportError` if the metric cannot run on this machine."""

    def why_undefined(self, references: References) -> str:
        """Returns the reason why no run can get this score on these studies, as a clause, or ""."""
        texts = list(chain(*references))
        if self.english_only and sum(map(is_in_another_script, texts)) > _MAX_FOREIGN_SHARE * len(texts):
            return "the references are in a script that metrics for English cannot read"
        if self.english_only and not are_english(texts):
            return "the references are not in English, the only language that this metric knows"
        labeller = self.labeller_used()
        return why_unfit_references(labeller, texts) if labeller else ""

    def why_invalid(self, predictions: Sequence[str]) -> str:
        """Returns the reason why one run's score would be wrong, as a clause, or ""."""
        labeller = self.labeller_used()
        return why_unpunctuated(labeller, predictions, "predictions") if labeller else ""

    def labeller_used(self) -> Labeller | None:
        """Returns the labeller whose labels the score rests on, if there is one."""
        return getattr(self.labels, "labeller", None) if self.needs_labeller else None

    def prefetch(self, requests: Iterable[tuple[Sequence[str], References]]) -> AbstractContextManager[None]:
        """Returns a context in which statistics are computed in the background, if `prefetches` is set.

        Each request holds the arguments of a later call of `statistics`. The caller does its other work
        inside the context and then calls `wait`. From then on, `statistics` answers those requests only.
        """
        return nullcontext()

    def wait(self) -> str:
        """Waits for the work that `prefetch` started. Returns why it failed, as a clause, or ""."""
        return ""

    # The scoring code calls the following, which few subclasses change.

    def measure(self, references: References, read: Callable[[str], str] = str) -> "Measure":
        """Returns this metric bound to these references. `read` applies a protocol to a prediction."""

        def statistics(predictions: Sequence[str]) -> np.ndarray:
            rows = self.statistics([read(text) for text in predictions], references)
            return self._checked_array(rows, studies=len(predictions))

        has_own_formula = type(self).formula is not Metric.formula
        return Measure(
            statistics=statistics,
            formula=self.formula if has_own_formula else FormulaOfSums(self.named_scores),
            additive=self.additive,
            names=tuple(self.titles()),
            companions=self.companions,
            direction=direction(type(self)),
            source=self.source,
            why_invalid=self.why_invalid,
        )

    def formula(self, statistics: np.ndarray, weights: np.ndarray) -> ResampledScores:
        """Returns every score of each resample. `weights` (resamples, studies) counts each study's draws."""
        return FormulaOfSums(self.named_scores)(statistics, weights)

    def named_scores(self, sums: np.ndarray, studies: np.ndarray) -> ResampledScores:
        """Returns the result of `score` as a dictionary, whichever form the subclass gave it."""
        with np.errstate(divide="ignore", invalid="ignore"):
            scores = self.score(sums, studies)
        if isinstance(scores, dict):
            return {(key, "") if isinstance(key, str) else key: values for key, values in scores.items()}
        if np.shape(scores) != (len(sums),):
            raise MedreportError(f"{type(self).__name__}.score must give one value for each row of its sums.")
        return {(next(iter(self.titles())), ""): scores}

    def _checked_array(self, statistics: Any, studies: int) -> np.ndarray:
        """Returns what `statistics` gave as an array of floats, or raises an error that says what is due."""
        try:
            array = np.asarray(statistics, dtype=float)
        except (TypeError, ValueError):  # They are not numbers, or the rows differ in length.
            array = np.empty(0)
        if array.shape[:1] != (studies,) or array.ndim > 2 or not np.isfinite(array).all():
            raise MedreportError(
                f"{type(self).__name__}.statistics must give a finite number, or a row of them, for each "
                f"of {studies} studies."
            )
        return array


@dataclass(frozen=True)
class Measure:
    """A metric that is bound to the references of one set of studies, and so needs only predictions.

    Fields without a comment are those of `Metric`.
    """

    statistics: Callable[[Sequence[str]], np.ndarray]
    formula: Formula
    additive: bool = True
    names: tuple[str, ...] = ()  # These are the headline scores.
    companions: tuple[str, ...] = ()
    direction: int = 1  # It is -1 if lower is better.
    columns: tuple[str, ...] = ()  # If there are any, `statistics` takes a table of them.
    source: str = Metric.source
    why_invalid: Callable[[Sequence[str]], str] = lambda predictions: ""
    subset_formula: Formula | None = None  # It is set where a subset is scored otherwise than the whole.

    @property
    def headline(self) -> Formula:
        """The formula of the headline scores alone."""
        return select_scores(self.formula, self.names)

    @property
    def with_companions(self) -> Formula:
        """The formula of the headline scores and their companions."""
        return select_scores(self.formula, (*self.names, *self.companions))

    @property
    def subset_scores(self) -> Formula:
        """The formula of a subset's headline scores and companions, from its own studies' statistics."""
        return self.subset_formula or self.with_companions

    def value(self, name: str, predictions: Sequence[str]) -> float:
        """Returns the score `name` of all the studies together, with no resampling."""
        weights = np.ones((1, len(predictions)))
        return float(self.formula(self.statistics(predictions), weights)[name, ""][0])


def direction(metric: type[Metric]) -> int:
    """Returns 1 if a higher score is better, and otherwise -1."""
    return 1 if metric.higher_is_better else -1


def snake_case(name: str) -> str:
    """Returns a class's name as a score's: `WordRecall` gives `word_recall`."""
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", name).lower()


def max_over_references(
    score_pairs: Callable[[Sequence[str], Sequence[str]], np.ndarray],
    predictions: Sequence[str],
    references: References,
) -> np.ndarray:
    """Returns each study's highest score against any one of its references.

    `score_pairs` takes two equally long lists, of predictions and of references, and scores each pair.
    """
    studies = zip(predictions, references, strict=True)
    pairs = [(prediction, reference) for prediction, texts in studies for reference in texts]
    first_pairs = np.cumsum([0, *map(len, references)])[:-1]
    return np.maximum.reduceat(score_pairs(*zip(*pairs, strict=True)), first_pairs)
