"""Reads the raw data, splits it and writes the studies table."""

from functools import partial
from typing import TypedDict

from medreport.data.ingest import ingest
from medreport.data.source import Source
from medreport.project.layout import Layout
from medreport.project.links import link_image_folder, link_ingested_images
from medreport.settings import Values, build


class IngestPlan(TypedDict):
    """The settings of the ingest stage."""

    source: Values  # a `Source`
    marked_restricted: bool | None  # It is also here so that the rest of dataset.json ingests nothing again.
    whole_path_ids: bool
    link_images: bool  # whether the images lie among the project's outputs, and so need links of their own


def run(layout: Layout) -> None:
    """Writes `studies.parquet`, and prints what was kept and skipped."""
    plan = layout.read_plan("ingest", IngestPlan)
    source = build(Source, plan["source"], f"datasets.{layout.dataset}")
    summary = ingest(
        source,
        layout.studies,
        # The data is not recognised before it is read, so only the user's setting lets messages name ids.
        restricted=plan["marked_restricted"] is not False,
        whole_path_ids=plan["whole_path_ids"],
        paths_to_store=partial(link_image_folder, layout),
    )
    print(summary)
    if plan["link_images"]:
        link_ingested_images(layout)
