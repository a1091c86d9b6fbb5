import os
import signal

import pytest
from flows import EPOCHS, Command, HeldProject, pipeline, write_toy_pipeline
from projects import Project

from medreport.errors import MedreportError
from medreport.flows import SlurmBackend, Workspace
from medreport.flows.processes import Processes


@pytest.mark.integration
@pytest.mark.xdist_group("flows")
def test_a_run_outlives_neither_its_dvc_nor_its_job_and_ends_as_an_unbroken_one(tmp_path, server, unbroken):
    project = HeldProject(tmp_path, {"experiments.good.method": "held.py:HeldInEpoch"})
    project.end_pipeline_at("predict")
    project.prepare()
    in_epoch_2, in_epoch_3 = project.hold(2, 2), project.hold(3, 3)
    with Command(project.folder, "-m", "dvc", "repro") as dvc:
        in_epoch_2.wait(dvc)
        assert not dvc.end(signal.SIGKILL)
    assert [run.info.status for run in project.runs()] == ["KILLED"]

    with pipeline(project.folder, "sweep", "--slurm", MEDREPORT_LOCAL_JOBS="1", **server.env) as sweep:
        training = in_epoch_3.wait(sweep)
        for process in (training.parent(), training):  # Slurm warns every process of a job.
            process.send_signal(signal.SIGUSR2)
        output = sweep.finish()
    assert output.count("good-0 is the job") == output.count("predict@demo is the job") == 1
    logs = "".join(log.read_text() for log in project.folder.glob(".prefect/slurm/*.out"))
    assert "Resuming inside epoch 2" in logs
    assert "Resuming inside epoch 3" in logs
    assert project.weights() == unbroken.weights()
    assert not project.stale()
    (run,) = project.runs()
    assert run.data.metrics["epoch"] < EPOCHS  # A job leaves a SQLite store to the track stage.


@pytest.fixture
def submit(tmp_path, monkeypatch):
    """Returns the lines of the script that a training stage is submitted with, to an sbatch that refuses."""
    project = Project(tmp_path / "project")
    write_toy_pipeline(project, train="medreport stage train demo baseline 0")
    for program in ("sbatch", "srun"):
        (tmp_path / program).write_text(f"#!/bin/sh\ncp \"$1\" '{tmp_path}/script'\nexit 1\n")
        (tmp_path / program).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.chdir(project.folder)

    def script(**changes):
        project.edit(changes)
        workspace = Workspace(project.folder, Processes())
        backend = SlurmBackend(workspace)
        with pytest.raises(MedreportError, match="Slurm refused baseline-0"):
            backend.train(*workspace.phases().training)
        return (tmp_path / "script").read_text().splitlines()

    return script


def test_sbatch_gets_the_projects_options_and_a_gpu_for_each_process(submit):
    options = "partition=gpu time=90 gpus-per-node=2 requeue dependency=singleton signal=USR2@120 mem=32G"
    options += " nodes=1 ntasks-per-node=1"
    lines = submit(slurm={"partition": "gpu", "time": 90}, hardware={"processes": 2})
    assert {f"#SBATCH --{option}" for option in options.split()} <= set(lines)
    assert "#SBATCH --nodes=3" in submit(hardware={"nodes": 3})
    assert not any("--gpus" in line for line in submit(slurm={"gres": "gpu:a100:1"}))
    assert not any("--mem=" in line for line in submit(slurm={"mem-per-cpu": "4G"}))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ntasks-per-node": 4}, "itself"),
        ({"time": "4:00:00"}, "minutes"),
        ({"job_name": "x"}, "itself"),
        ({"nodes": 2}, "hardware.nodes"),
        (["a"], "options"),
    ],
)
def test_wrong_options_are_refused(submit, options, message):
    with pytest.raises(MedreportError, match=message):
        submit(slurm=options)
