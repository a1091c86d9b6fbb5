"""A project's requirements.txt leads to the code that wrote it, and never to a package of the same name."""

import json
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from projects import ENVIRONMENT
from trained import medreport

from medreport.fingerprint import PACKAGE
from medreport.project.init import renew_requirements

COMMIT = {"vcs_info": {"vcs": "git", "commit_id": "a" * 40, "requested_revision": "main"}}


def lines():
    return Path("requirements.txt").read_text(encoding="utf-8").splitlines()


def pretend_installed(monkeypatch, origin, place):
    kind = type(metadata.distribution("medreport"))
    read_text = kind.read_text

    def read(self, name):
        return json.dumps(origin) if name == "direct_url.json" else read_text(self, name)

    monkeypatch.setattr(kind, "read_text", read)
    monkeypatch.setattr(kind, "locate_file", lambda self, name: place)


@pytest.mark.usefixtures("project")
def test_the_libraries_are_pinned_without_a_build_or_the_tools_of_development():
    pins = {pin.name: str(pin.specifier) for pin in map(Requirement, lines()[1:-1])}
    assert pins["pyarrow"] == f"=={metadata.version('pyarrow')}"
    assert pins["torch"] == f"=={metadata.version('torch').partition('+')[0]}"
    assert not {"medreport", "pytest"} & set(pins)


@pytest.mark.usefixtures("project")
@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("https://example.org/lab/medreport.git", "https://example.org/lab/medreport.git"),
        ("https://token@example.org/medreport.git", "https://example.org/medreport.git"),
        ("ssh://git@example.org/medreport.git", "ssh://git@example.org/medreport.git"),
    ],
)
def test_an_install_from_a_server_is_named_by_its_commit(url, expected, monkeypatch):
    pretend_installed(monkeypatch, {"url": url, **COMMIT}, PACKAGE)
    assert renew_requirements(Path())
    assert lines()[0] == f"medreport @ git+{expected}@{'a' * 40}"
    assert list(Path("vendor").iterdir()) == []


@pytest.mark.parametrize(
    ("origin", "place"),
    [
        ({}, PACKAGE),
        ({"url": "file:///clone", "dir_info": {}}, PACKAGE),
        ({"url": "file:///clone", **COMMIT}, PACKAGE),
        ({"url": "https://example.org/medreport.git", **COMMIT}, Path("/not/the/code/that/runs")),
    ],
)
def test_any_other_install_travels_as_a_wheel(origin, place, tmp_path, monkeypatch):
    pretend_installed(monkeypatch, origin, place)
    monkeypatch.chdir(tmp_path)
    renew_requirements(Path())
    (wheel,) = Path("vendor").iterdir()
    assert lines()[0] == f"./vendor/{wheel.name}"


@pytest.mark.usefixtures("project")
def test_an_upgrade_renews_the_requirements_and_keeps_the_users_own():
    current = lines()
    old = Path(current[0]).rename("vendor/medreport-0.0.1+code0-py3-none-any.whl")
    Path("requirements.txt").write_text("\n".join([f"./{old}", "torch==1.0", current[-1], "mine==1"]))
    assert "requirements.txt now names" in medreport("upgrade")
    assert lines() == [*current, "mine==1"]
    assert list(Path("vendor").iterdir()) == [Path(current[0])]


@pytest.mark.integration
def test_pip_installs_the_wheel_which_makes_the_same_project(project, tmp_path):
    site = tmp_path / "site"
    project.run(
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-index",
        "--no-deps",
        "--no-compile",
        "-t",
        site,
        lines()[0],
    )
    environment = ENVIRONMENT | {"PYTHONPATH": str(site)}
    subprocess.run([site / "bin/medreport", "init", tmp_path / "again"], env=environment, check=True)
    assert (site / "medreport/api.py").read_bytes() == (PACKAGE / "api.py").read_bytes()
    for name in ("requirements.txt", lines()[0], "dvc.yaml", ".dvc/config", "pipeline/sweep.py"):
        assert (tmp_path / "again" / name).read_bytes() == Path(name).read_bytes()
