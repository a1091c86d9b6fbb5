import gzip
import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/names.json"))


@pytest.fixture(scope="session", params=RELEASES, ids=lambda path: path.name)
def release(request):
    """The folder that `write.py` filled."""
    return request.param


@pytest.fixture(scope="session")
def expected(release):
    """What the release itself answered."""
    return json.loads(gzip.decompress((release / "expected.json.gz").read_bytes()))


@pytest.fixture
def project(release, tmp_path, monkeypatch):
    """A copy of the release's project, as the working folder."""
    folder = shutil.copytree(release / "project", tmp_path / "project")
    for packed in folder.rglob("*.gz"):
        packed.with_suffix("").write_bytes(gzip.decompress(packed.read_bytes()))
    monkeypatch.chdir(folder)
    monkeypatch.delenv("DVC_ROOT", raising=False)
    return folder


@pytest.fixture
def store(project):
    """That project's mlflow.db."""
    with closing(sqlite3.connect("mlflow.db")) as database:
        database.executescript(Path("mlflow.sql").read_text(encoding="utf-8"))
