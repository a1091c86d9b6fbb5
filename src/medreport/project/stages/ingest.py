"""Raw data -> the studies table, split."""

from medreport.data.ingest import ingest
from medreport.data.source import Source
from medreport.project.layout import Layout
from medreport.settings import build


def run(layout: Layout) -> None:
    plan = layout.plan("ingest")
    source = build(Source, plan["source"], f"datasets.{layout.dataset}")
    print(ingest(source, layout.studies, restricted=plan["restricted"]))
