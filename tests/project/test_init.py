import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from projects import ENVIRONMENT

from medreport.errors import MedreportError
from medreport.project.init import init_project
from medreport.project.stages import plan

ROOT = Path(__file__).parents[2]


def test_init_overwrites_nothing(project):
    Path("params.yaml").write_text("mine")
    with pytest.raises(MedreportError, match=r"already has dvc\.yaml, params\.yaml"):
        init_project(project.folder)
    assert Path("params.yaml").read_text() == "mine"


def test_init_keeps_a_readme_and_requirements_that_are_there(tmp_path):
    for name in ("README.md", "requirements.txt"):
        (tmp_path / name).write_text("mine\n")
    init_project(tmp_path)
    assert [(tmp_path / name).read_text() for name in ("README.md", "requirements.txt")] == ["mine\n"] * 2
    assert (tmp_path / "dvc.yaml").is_file()


@pytest.mark.integration
def test_a_wheel_gives_the_same_pipeline_and_the_same_plans(project, tmp_path):
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, ROOT]
    subprocess.run(build, check=True, capture_output=True)
    made = tmp_path / "made"
    site = made / ".venv" / "site"
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(site)
    environment = ENVIRONMENT | {"PYTHONPATH": str(site)}
    subprocess.run(["medreport", "init", made], env=environment, check=True)
    subprocess.run(["dvc", "repro", "plan"], cwd=made, env=environment, check=True)
    assert (made / "data/.installed/medreport").resolve() == site / "medreport"
    assert not any(
        word in (made / name).read_text() for name in ("dvc.yaml", "dvc.lock") for word in (".venv", " /")
    )
    assert (made / "presets.yaml").read_bytes() == (ROOT / "presets.yaml").read_bytes()
    assert (made / "params.yaml").read_bytes() == (ROOT / "params.yaml").read_bytes()
    plan.run()
    files = list(Path("data/demo/plan").rglob("*.json"))
    assert len(files) > 20
    assert [file for file in files if (made / file).read_bytes() != file.read_bytes()] == []


def test_a_sign_that_stdout_cannot_encode_is_spelt_out(cli, tmp_path):
    done = cli("init", tmp_path / "a↑", env=os.environ | {"PYTHONIOENCODING": "cp1252"})
    assert (done.returncode, "a\\u2191" in done.stdout) == (0, True), done.stderr
