"""A floor: one report for every study. A model that cannot beat it has shown nothing."""

from collections import Counter
from dataclasses import dataclass

from medreport.data.samples import Batch
from medreport.decoding.search import Search
from medreport.methods.base import Course, Method, Report
from medreport.settings import Count


@dataclass(frozen=True)
class ConstantSettings:
    candidates: Count = 25  # the commonest training reports; the best on validation is kept


class Constant(Method):
    Settings = ConstantSettings

    def prepare(self, course: Course) -> None:
        counts = Counter(sample.references[0] for sample in course.training.samples)
        candidates = [report for report, _ in counts.most_common(self.settings.candidates)]
        studies = len(course.validation.samples)
        self.parts.assets["report"] = max(candidates, key=lambda report: course.score([report] * studies))

    def write(self, batch: Batch, search: Search) -> list[Report]:
        return [Report(self.parts.assets["report"])] * len(batch.rows)
