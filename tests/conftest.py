import subprocess
import sys
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def shared_data():
    """The folder of real X-rays and reports that lies beside a maintainer's clone."""
    folder = Path(__file__).parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the real data (../shared/data) is absent")
    return folder


@pytest.fixture(scope="session")
def cli():
    """Runs `medreport` as a user would, in a process of its own."""

    def run(*args, **options):
        command = [sys.executable, "-m", "medreport", *map(str, args)]
        return subprocess.run(command, capture_output=True, encoding="utf-8", **options)

    return run
