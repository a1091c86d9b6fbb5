from importlib import import_module
from pathlib import Path

import pytest
from projects import Project
from ruamel.yaml import YAML

from medreport.errors import MedreportError
from medreport.project import in_process
from medreport.project.in_process import STAGES, run_pipeline
from medreport.project.stages import plan


@pytest.fixture
def commands(tmp_path, monkeypatch):
    """In a project with every kind of run, each stage does nothing but note its command here."""
    project, noted = Project(tmp_path / "project"), []
    project.keep("constant", "token_mixer")
    continued = [{"name": "more", "start_from": "token_mixer"}, {"name": "again", "start_from": "more"}]
    project.edit(
        {"seeds": [0, 1], "repeat": {"experiments": ["constant"], "seeds": [7]}, "continued": continued}
    )
    monkeypatch.chdir(project.folder)

    def noting(stage):
        return lambda layout, *run: noted.append(" ".join(map(str, [stage, layout.dataset, *run])))

    monkeypatch.setattr(in_process, "link_package", lambda: noted.append("link"))
    monkeypatch.setattr(plan, "run", lambda: noted.append("plan"))
    for stage in STAGES:
        monkeypatch.setattr(import_module(f"medreport.project.stages.{stage}"), "run", noting(stage))
    return noted


def test_the_stages_are_those_of_dvc_yaml_in_its_order():
    stages = YAML(typ="safe").load(Path(__file__).parents[2] / "dvc.yaml")["stages"]
    assert list(dict.fromkeys(stage["cmd"].split()[2] for stage in stages.values())) == ["plan", *STAGES]


@pytest.mark.integration
def test_it_runs_each_of_dvcs_commands_once_and_after_those_that_it_needs(commands):
    from dvc.repo import Repo

    with Repo() as repo:
        graph = repo.index.graph
    run_pipeline()
    command = {stage: stage.cmd.removeprefix("medreport stage ") for stage in graph}
    assert sorted(commands) == sorted(command.values())
    assert {"train demo constant 7", "train demo again 1"} < set(commands)
    for stage, needed in graph.edges:
        assert commands.index(command[needed]) < commands.index(command[stage])


def test_it_stops_after_a_named_stage_and_refuses_an_unknown_one(commands):
    with pytest.raises(MedreportError, match="Did you mean 'ingest'"):
        run_pipeline("ingets")
    run_pipeline("ingest")
    assert commands == ["link", "plan", "fetch demo", "ingest demo"]
