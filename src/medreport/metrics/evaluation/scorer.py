"""Scores every run of one split: subsets, intervals, shuffled floors, paired tests and exposure bias."""

import logging
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from itertools import chain, product
from typing import Any

import numpy as np
import pandas as pd

from medreport.data.context import CONTEXT_FLOORS, PRIOR_COPY
from medreport.files import digest
from medreport.metrics.base import Measure, Metric, References
from medreport.metrics.clinical import CLASS_COUNT
from medreport.metrics.diversity import distinct_share, is_repetitive, stops_mid_sentence
from medreport.metrics.evaluation.config import ScoringConfig
from medreport.metrics.evaluation.left_out import LEFT_OUT, reason_cell
from medreport.metrics.evaluation.prepared import PreparedStudies, TrainingReports
from medreport.metrics.evaluation.score_rows import Run, RunScore, Score, with_intervals
from medreport.metrics.evaluation.subgroups import P_BETWEEN
from medreport.metrics.evaluation.subsets import Subsets
from medreport.metrics.labellers import why_unrecognised
from medreport.metrics.labelling.base import Labeller
from medreport.metrics.labelling.given import GivenLabels, are_labels
from medreport.metrics.labels import Labels
from medreport.metrics.registry import get_metric, metric_signature, score_name
from medreport.plugins import file_of
from medreport.progress import progress
from medreport.stats.bootstrap import (
    ResampledScores,
    mean_formula,
    mean_scores,
)

log = logging.getLogger(__name__)

VERSION = 1  # It rises when the definition of a score, or the form of results.csv, changes.

_EXPOSURE_BIAS_SCORES = ("bleu4", "cider")
_PREFETCHED_SHUFFLES = 1  # A metric that works in the background is too slow for more.

# These are the per-study statistics of the baseline's runs, by seed, and then by protocol and first score.
BaselineStatistics = dict[int, dict[tuple[str, ...], np.ndarray]]


class SplitScorer:
    """Scores the runs of one split on the same resamples of its patients.

    `studies` has `id`, `reference`, the `by` columns, and perhaps `patient` and `normal`. Each run has a row
    for each study, in that order. Scoring fills `draws` with the resampled scores that `keep` names.
    A score or a protocol that would be wrong is not given, and `left_out` yields the reason.

    If the baseline was scored earlier, pass its `baseline_statistics`, and it need not be among the runs.
    """

    def __init__(
        self,
        studies: pd.DataFrame,
        runs: Mapping[Run, pd.DataFrame],
        scoring: ScoringConfig,
        *,
        labeller: Labeller | None,
        training: TrainingReports,
        sections: str,
        unwrapped: Sequence[str] = (),
        keep: Collection[str] = (),
        device: Any = "cpu",
        baseline_statistics: BaselineStatistics | None = None,
    ) -> None:
        self._studies = studies
        self._runs = runs
        self._scoring = scoring
        self._training = training
        self._sections = sections
        self._unwrapped = unwrapped  # These kinds of wrapping were removed from the texts.
        self._keep = keep
        self.baseline_statistics: BaselineStatistics = defaultdict(dict, baseline_statistics or {})
        # Each run's keys are (protocol, subset, class, metric).
        self.draws: dict[Run, dict[tuple[str, ...], np.ndarray]] = defaultdict(dict)
        self.has_failed_metric = False  # If so, as when Java dies, scoring again may give more scores.
        self._left_out_reasons: dict[tuple[Run, str, str], str] = {}  # The keys are (run, protocol, name).

        self._references = [list(reports) for reports in studies["reference"]]
        all_references = list(chain(*self._references))
        labeller_problem = why_unrecognised(labeller, all_references) if labeller else ""
        if labeller and are_labels(all_references):
            labeller = GivenLabels(labeller, all_references)
        self.labeller = None if labeller_problem else labeller
        self._labels = Labels(self.labeller, scoring.uncertain) if self.labeller else None
        unfit_protocols = training.unfit_protocols(scoring.protocols, all_references)

        self._predictions = {run: list(frame["prediction"]) for run, frame in runs.items()}
        self._teacher_forced = {
            run: list(frame["teacher_forced"]) for run, frame in runs.items() if "teacher_forced" in frame
        }
        self._floors = {run: _context_floors(frame, training.reports or ()) for run, frame in runs.items()}
        self._floor_texts = [texts for floors in self._floors.values() for texts in floors.values()]
        self.subsets = Subsets(studies, scoring, self._labels)
        self._shuffles = self.subsets.resampler().shuffles(len(studies), scoring.shuffles)

        all_texts = list(
            chain(*self._predictions.values(), *self._teacher_forced.values(), *self._floor_texts)
        )
        self._prepared: dict[str, PreparedStudies] = {
            name: PreparedStudies(training.protocol(name), self._references, all_texts, training)
            for name in scoring.protocols
            if name not in unfit_protocols
        }
        for name, reason in unfit_protocols.items():
            self._leave_out([name], reason)
        self._metrics = self._build_metrics(device, labeller_problem)

    def scores(self) -> Iterator[RunScore]:
        """Yields the scores of every metric that is not prefetched, and then the reports' diversity."""
        yield from self._score_metrics(self._direct_metrics(), self._shuffles)
        for run, score in self._diversity_scores():
            for protocol in self._prepared:
                yield RunScore(run, protocol, score)

    def prefetch_requests(self, metric: Metric) -> Iterator[tuple[Sequence[str], References]]:
        """Yields the arguments of every call of `metric.statistics` that scoring will make."""
        text_lists = [*self._predictions.values(), *self._floor_texts]
        for order in self._shuffles[:_PREFETCHED_SHUFFLES]:
            text_lists += [[texts[index] for index in order] for texts in self._predictions.values()]
        for prepared, texts in product(self._prepared.values(), text_lists):
            if not prepared.why_undefined(metric):
                yield prepared.prefetch_request(metric, texts)

    def prefetched_scores(self, metrics: Iterable[Metric]) -> Iterator[RunScore]:
        """Yields the scores of the metrics that `prefetch_metrics` started, once they have finished."""
        return self._score_metrics(self._wait_for(metrics), self._shuffles[:_PREFETCHED_SHUFFLES])

    def left_out(self) -> Iterator[RunScore]:
        """Yields a row with the reason for each score that has been left out so far."""
        for (run, protocol, name), reason in self._left_out_reasons.items():
            yield RunScore(run, protocol, Score("all", reason_cell(name, reason), LEFT_OUT, np.nan))

    def signature(self, protocol: str) -> str:
        """Returns everything that must be equal before two scores are compared, as `key:value|key:value`."""
        parts = {
            **self._training.protocol(protocol).signature(),
            "sections": self._sections,
            **({"removed": ",".join(self._unwrapped)} if self._unwrapped else {}),
            "labeller": self.labeller.name if self.labeller else "none",
            "uncertain": self._scoring.uncertain,
            "training": len(self._training.reports) if self._training.reports else "none",
            "studies": len(self._studies),
            "ids": digest(sorted(self._studies["id"]))[:12],
            **{score_name(name): part for name in self._metrics if (part := metric_signature(name))},
            "version": VERSION,
        }
        return "|".join(f"{key}:{str(value).replace('|', '/')}" for key, value in parts.items())

    def _build_metrics(self, device: Any, labeller_problem: str) -> dict[str, Metric]:
        """Returns the metrics by name, except those that need a labeller when there is none."""
        metrics = {}
        for name in self._scoring.metrics:
            metric_class = get_metric(name)
            if self.labeller or not metric_class.needs_labeller:
                metrics[name] = metric_class(device, self._labels)
            elif labeller_problem or file_of(name):  # The labeller `none` drops built-in ones without a note.
                self._leave_out(metric_class.titles(), labeller_problem or "it needs a labeller")
        return metrics

    def _direct_metrics(self) -> list[Metric]:
        """Returns the metrics that are not prefetched, in the order of their rows in results.csv."""
        metrics = [metric for metric in self._metrics.values() if not metric.prefetches]
        return sorted(metrics, key=lambda metric: metric.as_written)

    def _wait_for(self, metrics: Iterable[Metric]) -> Iterator[Metric]:
        """Yields each prefetched metric once it has finished, and leaves out those that failed."""
        for metric in metrics:
            if failure := metric.wait():
                self.has_failed_metric = True
                self._leave_out(metric.titles(), failure)
            else:
                yield metric

    def _leave_out(
        self, names: Iterable[str], reason: str, runs: Iterable[Run] = (), protocols: Iterable[str] = ()
    ) -> None:
        """Records why scores are not given. By default the reason holds for every run and every protocol."""
        for key in product(runs or self._runs, protocols or self._prepared, names):
            self._left_out_reasons.setdefault(key, reason)

    def _measures(self, metrics: Iterable[Metric]) -> Iterator[tuple[list[str], Measure]]:
        """Yields the metrics' measures, each after the protocols that it holds for.

        A metric that reads the texts as written is measured once for all protocols.
        """
        for metric in metrics:
            names: list[str] = list(self._prepared)
            groups = [names] if metric.as_written else [[name] for name in names]
            for protocols in groups:
                prepared = self._prepared[protocols[0]]
                if measure := prepared.measure(metric):
                    yield protocols, measure
                else:
                    self._leave_out(metric.titles(), prepared.why_undefined(metric), protocols=protocols)

    def _statistics(self, measure: Measure, protocols: Sequence[str]) -> dict[Run, np.ndarray]:
        """Returns the per-study statistics of each run that can get the score."""
        if measure.columns:  # Some runs lack these, as a floor lacks likelihoods.
            columns = list(measure.columns)
            cells = {run: frame[columns] for run, frame in self._runs.items() if set(columns) <= set(frame)}
            if not cells:
                log.info("%s is left out: it needs %s.", measure.names[0], measure.source)
            return {run: measure.statistics(frame) for run, frame in cells.items()}
        statistics = {}
        for run, texts in self._predictions.items():
            if reason := measure.why_invalid(texts):
                self._leave_out(measure.names, reason, [run], protocols)
            else:
                statistics[run] = measure.statistics(texts)
        return statistics

    def _score_metrics(self, metrics: Iterable[Metric], shuffles: Sequence[np.ndarray]) -> Iterator[RunScore]:
        """Yields every defined score of these metrics, for every run and protocol."""
        for protocols, measure in progress(self._measures(metrics), "Scoring", "metrics"):
            statistics = self._statistics(measure, protocols)
            key = (protocols[0], *measure.names[:1])
            for experiment, seed in statistics:
                if experiment == self._scoring.baseline and measure.names:
                    self.baseline_statistics[seed][key] = statistics[experiment, seed]
            for run in statistics:
                experiment, seed = run
                is_baseline = experiment == self._scoring.baseline
                baseline = None if is_baseline else self.baseline_statistics[seed].get(key)
                for score in self._score_run(measure, run, statistics[run], baseline, shuffles, protocols):
                    if np.isfinite(score.value):
                        yield from (RunScore(run, protocol, score) for protocol in protocols)

    def _score_run(
        self,
        measure: Measure,
        run: Run,
        statistics: np.ndarray,
        baseline: np.ndarray | None,
        shuffles: Sequence[np.ndarray],
        protocols: Sequence[str],
    ) -> Iterator[Score]:
        """Yields one run's scores by one measure: of the split and its subsets, with floors and tests."""
        by_subset = self.subsets.bootstrap(measure, statistics)
        for subset, scores in by_subset.items():
            self._keep_draws(scores, run, protocols, subset)
            yield from with_intervals(scores, subset)

        if measure.names:
            for column, name, p in self.subsets.groups.tests(measure, statistics):
                yield Score("all", column, f"{name}{P_BETWEEN}", p)
            if shuffles and not measure.columns:
                yield from self._shuffled_floor(measure, run, statistics, shuffles)
            exposure_bias = self._exposure_bias(measure, run, by_subset["all"])
            self._keep_draws(exposure_bias, run, protocols, "all")
            yield from with_intervals(exposure_bias)
            if baseline is not None:
                yield from self._p_values(measure, statistics, [baseline], "baseline")
        if not measure.columns:
            yield from self._context_floor_scores(measure, run, statistics)

        undefined = [name for name in measure.names if not np.isfinite(by_subset["all"][name, ""][0])]
        self._leave_out(undefined, "it is undefined for these reports", [run], protocols)

    def _keep_draws(self, scores: ResampledScores, run: Run, protocols: Sequence[str], subset: str) -> None:
        """Stores in `draws` the resampled scores that later comparisons need."""
        for protocol, ((metric, class_name), draws) in product(protocols, scores.items()):
            if metric in self._keep:
                self.draws[run][protocol, subset, class_name, metric] = draws

    def _shuffled_floor(
        self, measure: Measure, run: Run, statistics: np.ndarray, shuffles: Sequence[np.ndarray]
    ) -> Iterator[Score]:
        """Yields the scores of a run's reports when given to other studies, and the test against them."""
        texts = self._predictions[run]
        shuffled = [measure.statistics([texts[index] for index in order]) for order in shuffles]
        if measure.additive:
            shuffled = [np.mean(shuffled, axis=0)]
        floor = mean_scores(
            [self.subsets.resampler().bootstrap(measure.headline, shuffle) for shuffle in shuffled]
        )
        yield from with_intervals({(f"{name}_shuffled", ""): draws for (name, _), draws in floor.items()})
        yield from self._p_values(measure, statistics, shuffled, "shuffled", measure.direction)

    def _context_floor_scores(self, measure: Measure, run: Run, statistics: np.ndarray) -> Iterator[Score]:
        """Yields the test against each floor that a run with context stores, and that floor's scores."""
        for floor, texts in self._floors[run].items():
            if measure.why_invalid(texts):
                continue
            floor_statistics = measure.statistics(texts)
            if measure.names:
                yield from self._p_values(measure, statistics, [floor_statistics], floor, measure.direction)
            for subset, scores in self.subsets.bootstrap(measure, floor_statistics).items():
                renamed = {
                    (f"{name}_{floor}", class_name): draws
                    for (name, class_name), draws in scores.items()
                    if name != CLASS_COUNT
                }
                yield from with_intervals(renamed, subset)

    def _p_values(
        self,
        measure: Measure,
        statistics: np.ndarray,
        rivals: Sequence[np.ndarray],
        rival_name: str,
        direction: int = 0,
    ) -> Iterator[Score]:
        """Yields the p of each headline score against the mean of `rivals`. Direction 0 is two-sided."""
        if self._scoring.resamples:
            p_values = self.subsets.resampler().paired_test(measure.headline, statistics, rivals, direction)
            for (metric, cls), p in p_values.items():
                yield Score("all", cls, f"{metric}_p_vs_{rival_name}", p)

    def _exposure_bias(self, measure: Measure, run: Run, free_running: ResampledScores) -> ResampledScores:
        """Returns a run's teacher-forced scores, and the share of each that free-running generation loses."""
        scores: ResampledScores = {}
        for name in _EXPOSURE_BIAS_SCORES:
            if run in self._teacher_forced and (name, "") in free_running:
                statistics = measure.statistics(self._teacher_forced[run])
                forced = self.subsets.resampler().bootstrap(measure.formula, statistics)[name, ""]
                # BLEU without a single 4-gram is not exactly 0, and a ratio to it would be noise.
                bias = 1 - free_running[name, ""] / np.where(forced > 1e-4, forced, np.nan)
                scores[f"{name}_teacher_forced", ""] = forced
                scores[f"exposure_bias_{name}", ""] = bias
        return scores

    def _diversity_scores(self) -> Iterator[tuple[Run, Score]]:
        """Yields each run's shares of distinct, repetitive and cut-off reports, and its number of studies."""
        cached_is_repetitive = cache(is_repetitive)
        for run, texts in self._predictions.items():
            flags = {
                "repetitive": np.array([cached_is_repetitive(text) for text in texts]),
                "cut_off": np.array(self._runs[run].get("cut_off", stops_mid_sentence(texts)), dtype=bool),
            }
            for subset, indices in {"all": np.arange(len(texts)), **self.subsets.indices}.items():
                # This has no interval, because a resample repeats studies and so always looks less distinct.
                yield run, Score(subset, "", "distinct", distinct_share([texts[index] for index in indices]))
                for name, values in flags.items():
                    shares = self.subsets.resampler(subset).bootstrap(mean_formula(name), values[indices])
                    yield from ((run, score) for score in with_intervals(shares, subset))
                for floor, floor_texts in self._floors[run].items():
                    share = distinct_share([floor_texts[index] for index in indices])
                    yield run, Score(subset, "", f"distinct_{floor}", share)
                yield run, Score(subset, "", "studies", len(indices))


@contextmanager
def prefetch_metrics(scorers: Collection[SplitScorer], names: Iterable[str]) -> Iterator[list[Metric]]:
    """Starts those of the named metrics that work in the background, and yields them.

    One instance of each serves all the scorers, so that METEOR starts Java only once.
    """
    metrics = [metric_class() for metric_class in map(get_metric, names) if metric_class.prefetches]
    with ExitStack() as stack:
        for metric in metrics:
            requests = [request for scorer in scorers for request in scorer.prefetch_requests(metric)]
            stack.enter_context(metric.prefetch(requests))
        yield metrics


def _context_floors(predictions: pd.DataFrame, training_reports: Sequence[str]) -> dict[str, list[str]]:
    """Returns the reports of each floor that is stored beside a run's predictions.

    A study with no prior report to copy gets the commonest training report.
    """
    floors = {name: list(predictions[name]) for name in CONTEXT_FLOORS if name in predictions}
    if PRIOR_COPY in floors:
        commonest = Counter(training_reports or [""]).most_common(1)[0][0]
        floors[PRIOR_COPY] = [text or commonest for text in floors[PRIOR_COPY]]
    return floors
