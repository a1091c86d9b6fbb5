"""Results, curves and case studies -> `reports/<dataset>/index.html`."""

from medreport.files import write_text
from medreport.project.layout import Layout


def run(layout: Layout) -> None:
    write_text(layout.reports / "index.html", "")
