"""IU X-Ray as Kaggle holds it: one table of reports, and one of file names and views."""

from pathlib import Path

from medreport.data.readers import iu
from medreport.data.readers.base import Reading, beside, chosen_sections, table_with, view_of
from medreport.data.source import Source
from medreport.data.tables import read_columns, real_id

_REPORTS = ("uid", "findings", "impression", "mesh")
_PROJECTIONS = ("uid", "filename", "projection")


def locate(files: list[Path]) -> Path | None:
    reports = table_with(files, "uid", "findings", without=["filename"])
    reports = reports or table_with(files, "uid", "mesh", without=["filename"])
    return reports if reports and _projections(reports) else None


def _projections(reports: Path) -> Path | None:
    others = [path for path in beside(reports) if path != reports]
    return table_with(others, "uid", "projection") or table_with(others, "uid", "filename")


def read(path: Path, source: Source) -> Reading:
    sections = chosen_sections(source)
    columns = [*_REPORTS, "indication"] if table_with([path], "indication") else _REPORTS
    studies = [
        iu.study(real_id(uid, path, row), row, sections, findings, impression, mesh.split(";"), *indication)
        for row, uid, findings, impression, mesh, *indication in read_columns(path, columns, source.encoding)
    ]
    by_id = {study.id: study for study in reversed(studies)}
    projections = _projections(path)
    assert projections is not None
    for _, uid, name, projection in read_columns(projections, _PROJECTIONS, source.encoding):
        if (study := by_id.get(iu.study_id(uid))) and name.strip():
            study.images.append(name.strip())
            study.views.append(view_of(projection))
    return Reading(studies, [path.parent], sections, iu.study_id)
