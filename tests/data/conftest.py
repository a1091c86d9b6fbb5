import pytest

from medreport.data.ingest import ingest
from medreport.data.source import Source
from medreport.data.studies import read_studies


@pytest.fixture
def read(tmp_path):
    def run(fields, **more):
        run.summary = ingest(Source(**fields | more), tmp_path / "out" / "studies.parquet")
        return read_studies(tmp_path / "out" / "studies.parquet")

    return run


@pytest.fixture
def raw(tmp_path):
    return tmp_path / "raw"
