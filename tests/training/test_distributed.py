"""Two CPU processes against one. Run as a script, this file is one of the two."""

import os
import pickle
import subprocess
import sys
from functools import partialmethod
from pathlib import Path
from unittest import mock

import pytest
import torch
import toys

from medreport.metrics.labels import get_labels
from medreport.runtime import tune_process
from medreport.training import distributed
from medreport.training.config import HardwareConfig
from medreport.training.train import RunEnvironment, train

# Batches of 9 are shared unevenly, and the last of the 19 samples' batches cannot be shared at all.
TRAIN = {"batch_size": 9, "lr": 0.003, "clip": 1.0}
CONFIGS = {
    "algorithm_1": toys.run_config(
        dropout=0.0, prompt_dropout=0.0, trunk={"augmentations": 2}, layers=1, train=TRAIN | {"epochs": 2}
    ),
    "jima": toys.run_config("jima", dropout=0.0, train=TRAIN | {"epochs": 2}),
    "pure_transformer": toys.run_config(
        "pure_transformer", dropout=0.0, layers=1, train=TRAIN | {"epochs": 1}
    ),
    "wcl": toys.run_config("wcl", dropout=0.0, layers=1, train=TRAIN | {"epochs": 1}),
}
BY_CHANCE = {
    name: toys.run_config(name, layers=1, train=TRAIN | {"epochs": 1}) for name in ("timer", "dcl", "ita")
}

# Adam divides a gradient by its size plus eps. At the default of 1e-8, a gradient that is all rounding moves
# its weight by a whole step, differently on each processor. Here an error of d moves it by about 3 d a step.
STEADY_ADAM = partialmethod(torch.optim.Adam.__init__, eps=1e-3)


@mock.patch.object(torch.optim.Adam, "__init__", STEADY_ADAM)
def train_all(configs, data, folder):
    hardware, results = HardwareConfig("cpu", decode_batch=3), {}
    environment = RunEnvironment(folder / "cache", folder / "checkpoints", "", hardware)
    for name, config in configs.items():
        progress = train(config, 0, *data, folder / name, environment, get_labels("rules"))
        results[name] = toys.untimed(progress.history), progress.weights
    return results


@pytest.mark.integration
def test_two_processes_train_as_one_does(small_data, tmp_path):
    studies, vocabulary = small_data
    studies = studies.assign(split=["train"] * 19 + ["val"] * 8 + ["test"] * (len(studies) - 27))
    (tmp_path / "data").write_bytes(pickle.dumps((studies, vocabulary)))
    shared = os.environ | {
        "PYTHONPATH": os.pathsep.join(sys.path),
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "WORLD_SIZE": "2",
        distributed.FOLDER_VARIABLE: str(tmp_path),
    }
    command = [sys.executable, __file__, tmp_path]
    workers = [subprocess.Popen(command, env=shared | {"RANK": n, "LOCAL_RANK": n}) for n in "01"]
    try:
        alone = train_all(CONFIGS, (studies, vocabulary), tmp_path / "one")
        assert [worker.wait(600) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
    first, second = (torch.load(tmp_path / f"{n}.pt") for n in "01")
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    for name, (history, weights) in alone.items():
        assert first[name][0] == [pytest.approx(row, rel=1e-4, abs=1e-6) for row in history], name
        torch.testing.assert_close({name: first[name][1]}, {name: weights}, atol=2e-4, rtol=0)
    assert "task3_c" in alone["jima"][0][-1]


if __name__ == "__main__":
    tune_process()
    folder = Path(sys.argv[1])
    with distributed.process_group(torch.device("cpu")):
        results = train_all(CONFIGS | BY_CHANCE, pickle.loads((folder / "data").read_bytes()), folder / "two")
    torch.save(results, folder / f"{os.environ['RANK']}.pt")
