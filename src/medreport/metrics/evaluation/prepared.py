"""Prepares one set of studies under one protocol, once for all the runs that are scored on it."""

from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cached_property, partial
from itertools import chain

from medreport.data.words import Splitter
from medreport.errors import MedreportError
from medreport.metrics.base import Measure, Metric, References
from medreport.metrics.labelling.given import are_labels
from medreport.metrics.overlap import count_words
from medreport.metrics.protocols import (
    R2GenProtocol,
    RawProtocol,
    StrictProtocol,
    r2gen_vocabulary,
    with_splitter,
)
from medreport.metrics.registry import get_metric


class TrainingReports:
    """The training reports, if there are any, and the protocols and word counts that depend on them."""

    def __init__(
        self,
        reports: Sequence[str] | None,
        r2gen_max_length: int,
        r2gen_min_count: int,
        splitter: Splitter | None = None,
    ) -> None:
        self._splitter = splitter
        self.reports = reports or None
        self._r2gen_max_length = r2gen_max_length
        self._r2gen_min_count = r2gen_min_count
        self._word_counts: dict[str, Counter[str]] = {}

    def protocol(self, name: str) -> RawProtocol:
        """Returns the protocol of this name. `r2gen` takes its vocabulary from the training reports."""
        if name == "r2gen":
            return with_splitter(self._r2gen, self._splitter)
        return with_splitter(StrictProtocol() if name == "strict" else RawProtocol(), self._splitter)

    def unfit_protocols(self, names: Sequence[str], references: Sequence[str]) -> dict[str, str]:
        """Returns the protocols that would destroy these texts, with reasons. At least one must be left."""
        unfit = {name: reason for name in names if (reason := self.protocol(name).why_unfit(references))}
        if len(unfit) == len(names):
            raise MedreportError(
                f"The {names[0]} protocol cannot score these reports: {unfit[names[0]]}. "
                "Use the strict protocol."
            )
        return unfit

    def word_counts(self, protocol: RawProtocol) -> Counter[str] | None:
        """Returns how often each word occurs under a protocol, or None if there are no training reports."""
        if self.reports and protocol.name not in self._word_counts:
            self._word_counts[protocol.name] = count_words(map(protocol.prediction, self.reports))
        return self._word_counts.get(protocol.name)

    @cached_property
    def _r2gen(self) -> R2GenProtocol:
        reports = map(self.protocol("raw").prediction, self.reports or ())
        vocabulary = r2gen_vocabulary(reports, self._r2gen_min_count) if self.reports else None
        return R2GenProtocol(self._r2gen_max_length, vocabulary)


class PreparedStudies:
    """The references of some studies, and every prediction that will be scored, after a protocol.

    The measures that it returns take predictions as they were generated, and apply the protocol themselves.
    """

    def __init__(
        self,
        protocol: RawProtocol,
        references: Sequence[Sequence[str]],
        predictions: Iterable[str],
        training: TrainingReports,
    ) -> None:
        self._normalised = {text: protocol.prediction(text) for text in dict.fromkeys(predictions)}
        self._original_references = References(references, self._normalised.keys())
        self._normalised_references = References(
            ([protocol.reference(text) for text in reports] for reports in references),
            self._normalised.values(),
            partial(training.word_counts, protocol),
        )
        self._are_labels = are_labels(list(chain(*references)))
        self._undefined_reasons: dict[type[Metric], str] = {}

    def why_undefined(self, metric: Metric) -> str:
        """Returns the reason why these studies cannot get the metric's scores, or ""."""
        if self._are_labels and not metric.scores_labels:
            return "the studies have labels and no reports"
        if type(metric) not in self._undefined_reasons:
            self._undefined_reasons[type(metric)] = metric.why_undefined(self._references_for(metric))
        return self._undefined_reasons[type(metric)]

    def measure(self, metric: Metric) -> Measure | None:
        """Returns the metric as applied to these studies, or None if it is undefined for them."""
        if self.why_undefined(metric):
            return None
        if metric.as_written:
            return metric.measure(self._original_references)
        return metric.measure(self._normalised_references, self._normalised.__getitem__)

    def measure_by_name(self, name: str) -> Measure | None:
        """Returns the measure of a metric that is given by name and needs nothing except the texts."""
        return self.measure(get_metric(name)())

    def prefetch_request(
        self, metric: Metric, predictions: Sequence[str]
    ) -> tuple[Sequence[str], References]:
        """Returns the arguments that `metric.statistics` will get for these predictions."""
        texts = predictions if metric.as_written else [self._normalised[text] for text in predictions]
        return texts, self._references_for(metric)

    def _references_for(self, metric: Metric) -> References:
        return self._original_references if metric.as_written else self._normalised_references
