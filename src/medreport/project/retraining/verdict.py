"""The checks that a candidate must pass, from the reports that it and its rivals wrote."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd

from medreport.errors import MedreportError
from medreport.metrics.clinical import Clinical
from medreport.metrics.diversity import collapse_warning, distinct_share
from medreport.metrics.labellers import Labeller
from medreport.metrics.labels import Labels
from medreport.metrics.prepared import Prepared, TrainingReports
from medreport.metrics.protocols import Strict
from medreport.metrics.resampling import Resampler
from medreport.project.retraining.policy import Retrain

RESAMPLES = 2000
SHUFFLES = 3


class Check(NamedTuple):
    name: str
    passed: bool | None  # None: it could not be made
    reason: str


class Contest:
    """`written` holds the `candidate`'s reports for `studies`, and either the `champion`'s or the floors'."""

    def __init__(
        self,
        studies: pd.DataFrame,
        written: Mapping[str, Sequence[str]],
        settings: Retrain,
        labeller: Labeller | None,
        uncertain: Literal["negative", "positive"] = "negative",
    ) -> None:
        self._references, self._written, self._settings = list(studies["reports"]), written, settings
        # A patient's studies are alike, so they are drawn, and change sides, together.
        self._resampler = Resampler(RESAMPLES, 0, pd.factorize(studies["patient"])[0])
        prepared = Prepared(Strict(), self._references, chain(*written.values()), TrainingReports(None, 0, 0))
        if (language := prepared.language(settings.metric)) is None:
            raise MedreportError("CIDEr needs references that differ. Choose another retrain.metric.")
        self._language = language
        measures = {str(settings.metric): language}
        if labeller and (clinical := prepared.measure(Clinical(labels=Labels(labeller, uncertain)))):
            measures[settings.clinical] = clinical
        self.scores = {
            model: {
                **{name: measure.value(name, own) for name, measure in measures.items()},
                "distinct": distinct_share(own),
            }
            for model, own in written.items()
        }

    def checks(self) -> list[Check]:
        rivals = self._against_champion() if "champion" in self._written else self._against_floors()
        own = self._written["candidate"]
        collapse = collapse_warning(own, self._references)
        if not collapse and len(set(own)) == 1:  # the warning does not judge a handful of distinct references
            collapse = "It writes the same report for every study."
        varied = f"{self.scores['candidate']['distinct']:.0%} of its reports are distinct."
        return [*rivals, Check("Not collapsed", not collapse, collapse or varied)]

    def _against_champion(self) -> Iterator[Check]:
        yield self._paired("Beats the champion", self._language.statistics(self._written["champion"]))
        name, tolerance = self._settings.clinical, self._settings.tolerance
        if name not in self.scores["candidate"]:
            yield Check("Clinical F1 has not fallen", None, "The data set has no labeller.")
            return
        ours, theirs = (self.scores[model][name] for model in ("candidate", "champion"))
        reason = f"{name} {ours:.3f} against {theirs:.3f}; it may fall by {tolerance:g}."
        yield Check("Clinical F1 has not fallen", ours >= theirs - tolerance, reason)

    def _against_floors(self) -> Iterator[Check]:
        own, metric = self._written["candidate"], self._settings.metric
        for floor in self._settings.floors:
            if floor == "shuffled":
                orders = self._resampler.shuffles(len(own), SHUFFLES)
                shuffled = [self._language.statistics([own[i] for i in order]) for order in orders]
                yield self._paired("Beats its own reports, shuffled", np.mean(shuffled, axis=0))
            else:
                ours, theirs = (self.scores[model][metric] for model in ("candidate", floor))
                yield Check(f"Beats {floor}", ours > theirs, f"{metric} {ours:.3f} against {theirs:.3f}.")
        if self._settings.clinical not in self.scores["candidate"]:
            yield Check("Clinical F1 is known", None, "The data set has no labeller.")

    def _paired(self, name: str, rival: np.ndarray) -> Check:
        metric, alpha = self._settings.metric, self._settings.alpha
        ours = self._language.statistics(self._written["candidate"])
        a, b, _, low, high, p = self._resampler.difference(self._language.formula, ours, rival, 1)[metric, ""]
        reason = (
            f"{metric} {a:.3f} against {b:.3f}; 95% interval of the difference {low:+.3f} to "
            f"{high:+.3f}; p = {p:.3g}, and at most {alpha:g} is needed."
        )
        return Check(name, bool(a > b and p <= alpha), reason)
