"""One run on two nodes, which are both this machine."""

import signal
import sys

import pytest
import torch
from flows import HeldProject, pipeline
from safetensors.torch import load

from medreport.errors import MedreportError
from medreport.project.layout import Layout
from medreport.project.stages import train
from medreport.runtime import MEETING_VARIABLE

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
# Every rank draws its own dropout, so only a run without any equals that of one process.
NO_DROPOUT = {"experiments.good.model.prompt_dropout": 0.0}


@pytest.mark.integration
@pytest.mark.xdist_group("flows")
def test_a_job_of_two_nodes_is_requeued_and_ends_with_the_weights_of_one_process(tmp_path, server):
    (tmp_path / "one").mkdir()
    alone = HeldProject(tmp_path / "one", NO_DROPOUT)
    alone.prepare()
    alone.repro_in_process("train")

    project = HeldProject(tmp_path, NO_DROPOUT | {"hardware.nodes": 2, "hardware.device": "cpu"})
    project.end_pipeline_at("predict")
    project.prepare()
    before_epoch_2 = project.hold(2)
    environment = {"MEDREPORT_LOCAL_JOBS": "1", **LOOPBACK, **server.env}
    with pipeline(project.folder, "sweep", "--slurm", **environment) as sweep:
        worker = before_epoch_2.wait(sweep)
        for task in worker.parent().parent().parent().children():  # The job has a task for each node.
            task.send_signal(signal.SIGUSR2)
        before_epoch_2.release()
        sweep.finish()
    assert len(list(project.folder.glob("data/demo/checkpoints/meetings/*/*.node"))) == 4
    torch.testing.assert_close(load(project.weights()), load(alone.weights()), atol=1e-3, rtol=0)
    assert not project.stale()


def test_a_start_on_one_machine_alone_or_under_a_used_name_is_refused(tmp_path, monkeypatch):
    project = HeldProject(tmp_path, {"hardware.nodes": 2})
    project.prepare()
    monkeypatch.chdir(project.folder)
    monkeypatch.setattr("os.environ", {})
    monkeypatch.setattr("torch.distributed.run.main", lambda arguments: None)
    with pytest.raises(MedreportError, match="sweep --slurm"):
        train.run(Layout("demo"), "good", 0)
    monkeypatch.setenv(MEETING_VARIABLE, "monday")
    for _ in range(2):
        train.run(Layout("demo"), "good", 0)
    with pytest.raises(MedreportError, match="Choose a new name"):
        train.run(Layout("demo"), "good", 0)
