import io
from itertools import count, pairwise
from types import SimpleNamespace

import pytest

from medreport import progress


@pytest.fixture
def slow_clock(monkeypatch):
    """Every reading of the clock comes a second later."""
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=count().__next__))


def test_a_log_gets_whole_lines_ever_less_often(slow_clock, capsys):
    assert list(progress.progress(range(200), "Reading", "files", mininterval=0)) == list(range(200))
    output = capsys.readouterr()
    lines = output.err.splitlines()
    assert not output.out
    assert "\r" not in output.err
    assert all(line.startswith("Reading: ") and " of 200 files" in line for line in lines)
    done = [int(line.split()[1]) for line in lines]
    assert [later - earlier for earlier, later in pairwise(done)] == [10, 20, 40, 60, 60]


def test_quick_or_hidden_work_shows_nothing(capsys, request):
    list(progress.progress(range(200), "Reading", "files"))
    request.getfixturevalue("slow_clock")
    list(progress.progress(range(200), "Reading", "files", hidden=True, mininterval=0))
    assert not capsys.readouterr().err


def test_a_terminal_gets_a_bar(monkeypatch):
    terminal = io.StringIO()
    terminal.isatty = lambda: True
    monkeypatch.setattr("sys.stderr", terminal)
    list(progress.progress(range(3), "Reading", "files", delay=0))
    assert terminal.getvalue().startswith("\rReading:   0%|")
