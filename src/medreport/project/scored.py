"""What the score stage left, read as the tables and the page both need it."""

from typing import Any

from medreport.metrics.claims import Claim, judge
from medreport.metrics.comparisons import read_gaps
from medreport.metrics.registry import directions
from medreport.metrics.results import read_results
from medreport.project.layout import Layout
from medreport.project.rows import read_rows
from medreport.reporting.choosing import choosing_tables
from medreport.reporting.options import Tables
from medreport.reporting.scores import Dataset, split_and_protocol
from medreport.reporting.verdicts import claims_table
from medreport.settings import build


class Scored:
    def __init__(self, layout: Layout, plan: dict[str, Any]) -> None:
        self.results, self.gaps = read_results(layout.results), read_gaps(layout.gaps)
        self.settings, self.metrics = Tables(**plan["tables"]), plan["metrics"]
        self.dataset = Dataset(layout.dataset, plan["synthetic"], plan["size"])
        split, protocol = split_and_protocol(self.results, layout.dataset, self.settings)
        self.rows = read_rows(layout, plan, split)
        claims = [build(Claim, claim, "claims") for claim in plan["claims"]]
        self.verdicts = judge(claims, self.gaps, directions(self.metrics), split, protocol)
        # The tables that do not follow `tables.split`.
        self.further = [
            *filter(None, [claims_table(self.verdicts, self.rows, self.dataset, self.metrics)]),
            *choosing_tables(self.results, self.gaps, self.rows, self.dataset, self.settings, self.metrics),
        ]
