"""The checks that a candidate must pass, from the reports that it and its rivals generated."""

from collections.abc import Mapping, Sequence
from itertools import chain
from statistics import fmean
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd

from medreport.data.words import Splitter
from medreport.errors import MedreportError
from medreport.metrics.base import Measure
from medreport.metrics.clinical import Clinical
from medreport.metrics.diversity import collapse_warning, distinct_share
from medreport.metrics.evaluation.prepared import PreparedStudies, TrainingReports
from medreport.metrics.labellers import Labeller
from medreport.metrics.labels import Labels
from medreport.metrics.protocols import StrictProtocol, with_splitter
from medreport.project.promotion.config import RetrainConfig
from medreport.stats.bootstrap import Resampler, percentile_interval

RESAMPLES = 2000
SHUFFLES = 3  # The shuffled floor is the mean over this many orders of the candidate's reports.


class Check(NamedTuple):
    """The outcome of one check, with the scores behind it as a sentence."""

    name: str
    passed: bool | None  # None means that the check could not be made.
    reason: str


class PromotionTest:
    """Compares the candidate with the champion, or with the floors if there is no champion.

    The clinical score decides, since word overlap rewards a fluent report that names no finding. The language
    score guards against the opposite, a bare list of findings. Without a clinical score, it decides alone.

    `predictions` holds the reports for `studies` by model: the `candidate`'s, and either the `champion`'s or
    each floor's. `scores` then holds each model's scores by metric.
    """

    def __init__(
        self,
        studies: pd.DataFrame,
        predictions: Mapping[str, Sequence[str]],
        config: RetrainConfig,
        labeller: Labeller | None,
        uncertain: Literal["negative", "positive"] = "negative",
        splitter: Splitter | None = None,
    ) -> None:
        self._references = list(studies["reports"])
        self._predictions = predictions
        self._config = config
        # A patient's studies are alike, so they are resampled together, and change sides together.
        self._resampler = Resampler(RESAMPLES, 0, pd.factorize(studies["patient"])[0])

        all_predictions = chain(*predictions.values())
        prepared = PreparedStudies(
            with_splitter(StrictProtocol(), splitter),
            self._references,
            all_predictions,
            TrainingReports(None, 0, 0),
        )
        if (language := prepared.measure_by_name(config.metric)) is None:
            raise MedreportError("CIDEr needs references that differ. Choose another retrain.metric.")
        self._measures: dict[str, Measure] = {config.metric: language}
        self._deciding_metric: str = config.metric
        self._why_no_clinical_score = "The data set has no labeller."
        if labeller:
            metric = Clinical(labels=Labels(labeller, uncertain))
            self._why_no_clinical_score = f"There is no clinical score: {prepared.why_undefined(metric)}."
            if clinical := prepared.measure(metric):
                self._measures[config.clinical] = clinical
                self._deciding_metric = config.clinical

        reports = predictions["candidate"]
        orders = self._resampler.shuffles(len(reports), SHUFFLES)
        self._shuffled = [[reports[index] for index in order] for order in orders]
        self.scores = {model: self._score(reports) for model, reports in predictions.items()}

    def checks(self) -> list[Check]:
        """Returns every check. The candidate is promoted if none has failed."""
        if flaw := self._measures[self._deciding_metric].why_invalid(self._predictions["candidate"]):
            unscorable = Check("Can be scored", False, f"Its {self._deciding_metric} would be wrong: {flaw}.")
            return [unscorable, self._check_not_collapsed()]
        if "champion" in self._predictions:
            rivals = ["champion"]
            checks = [self._check_beats_champion()]
        else:
            rivals = list(self._config.floors)
            checks = [self._check_beats_floor(floor) for floor in rivals]
        return [*checks, self._check_language_score(rivals), self._check_not_collapsed()]

    def _score(self, reports: Sequence[str]) -> dict[str, float]:
        """Returns one model's language score, any clinical score, and its share of distinct reports."""
        scores = {metric: measure.value(metric, reports) for metric, measure in self._measures.items()}
        return scores | {"distinct": distinct_share(reports)}

    def _check_beats_champion(self) -> Check:
        """Tests the deciding score. With a `tolerance`, a better language score may make up for it."""
        name = "Beats the champion"
        champion = [self._predictions["champion"]]
        tolerance = self._config.tolerance
        deciding = self._paired_test(name, champion, self._deciding_metric)
        if deciding.passed or not tolerance or self._deciding_metric == self._config.metric:
            return deciding
        language = self._paired_test(name, champion, self._config.metric)
        fall = (
            self.scores["champion"][self._deciding_metric] - self.scores["candidate"][self._deciding_metric]
        )
        reason = f"{deciding.reason} It may fall by {tolerance:g} for a gain in {language.reason}"
        return Check(name, language.passed and fall <= tolerance, reason)

    def _check_beats_floor(self, floor: str) -> Check:
        """Checks for a lead over a floor in the deciding score. Over `shuffled` it must be significant."""
        metric = self._deciding_metric
        if floor == "shuffled":
            return self._paired_test("Beats its own reports, shuffled", self._shuffled, metric)
        score, floor_score = self.scores["candidate"][metric], self.scores[floor][metric]
        return Check(
            f"Beats {floor}", score > floor_score, f"{metric} {score:.3f} against {floor_score:.3f}."
        )

    def _paired_test(self, name: str, rivals: Sequence[Sequence[str]], metric: str) -> Check:
        """Tests, one-sided, whether the candidate's `metric` is above the mean of the rivals' reports."""
        measure = self._measures[metric]
        key = (metric, "")  # The second part would name a class.
        statistics = measure.statistics(self._predictions["candidate"])
        rival_statistics = [measure.statistics(reports) for reports in rivals]

        def bootstrap(per_study: np.ndarray) -> np.ndarray:
            """Returns the score, and then the score on each resample."""
            return self._resampler.bootstrap(measure.headline, per_study)[key]

        draws = bootstrap(statistics)
        rival_draws = np.mean([bootstrap(per_study) for per_study in rival_statistics], axis=0)
        low, high = percentile_interval(draws - rival_draws)
        p = self._resampler.paired_test(measure.headline, statistics, rival_statistics, 1)[key]
        reason = (
            f"{metric} {draws[0]:.3f} against {rival_draws[0]:.3f}; 95% interval of the difference "
            f"{low:+.3f} to {high:+.3f}; p = {p:.3g}, and at most {self._config.alpha:g} is needed."
        )
        return Check(name, bool(draws[0] > rival_draws[0] and p <= self._config.alpha), reason)

    def _check_language_score(self, rivals: Sequence[str]) -> Check:
        """Checks that the language score has not fallen too far below that of the best rival."""
        metric = self._config.metric
        if self._deciding_metric == metric:
            return Check("Names findings better", None, f"{self._why_no_clinical_score} So {metric} decides.")
        score = self.scores["candidate"][metric]
        rival_score = max(map(self._language_score, rivals), default=0.0)
        allowed_loss = self._config.language_loss
        reason = f"{metric} {score:.3f} against {rival_score:.3f}; it may be lower by {allowed_loss:.0%}."
        return Check("Keeps its language score", score >= (1 - allowed_loss) * rival_score, reason)

    def _language_score(self, rival: str) -> float:
        metric = self._config.metric
        if rival == "shuffled":
            return fmean(self._measures[metric].value(metric, reports) for reports in self._shuffled)
        return self.scores[rival][metric]

    def _check_not_collapsed(self) -> Check:
        """Checks that the candidate does not generate the same few reports for all studies."""
        reports = self._predictions["candidate"]
        warning = collapse_warning(reports, self._references)
        if not warning and len(set(reports)) == 1:  # There is no warning where few references are distinct.
            warning = "It generates the same report for every study."
        if warning:
            return Check("Not collapsed", False, warning)
        share = self.scores["candidate"]["distinct"]
        return Check("Not collapsed", True, f"{share:.0%} of its reports are distinct.")
