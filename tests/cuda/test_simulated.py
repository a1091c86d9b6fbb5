"""Every method on a simulated CUDA device. `on_card.py` does the work."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from medreport.bench.check import Outcome, families

pytestmark = [pytest.mark.integration, pytest.mark.xdist_group("cuda")]
# With padding in its prompt, `transformers` looks into the mask at every call.
LOOKS_INTO_ITS_MASK = "informed_language_model"


@pytest.fixture(scope="module")
def counts():
    command = [sys.executable, Path(__file__).with_name("on_card.py")]
    env = os.environ | {
        "PYTHONPATH": os.pathsep.join([str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH", "")])
    }
    done = subprocess.run(command, capture_output=True, text=True, env=env)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout) | {"errors": done.stderr}


def ours(name, waits):
    return {key: n for key, n in waits.items() if not (name == LOOKS_INTO_ITS_MASK and "transformers" in key)}


def test_the_simulation_refuses_and_counts_what_a_card_would(counts):
    refused, waited = (
        dict.fromkeys(["mixed", "numpy"], "refused"),
        dict.fromkeys(["item", "mask", "list", "unpinned"], 1),
    )
    assert counts["faults"] == refused | waited | {"pinned": 0}


def test_a_training_step_waits_for_nothing_and_the_losses_are_read_once(counts):
    assert {"token_mixer", "jima", "language_model"} < set(counts["steps"])
    for name, waits in counts["steps"].items():
        assert ours(name, waits) == {"epochs.py:read": 1}, name


def test_a_search_waits_once_in_eight_tokens_and_writes_what_the_cpu_does(counts):
    for name, search in counts["searches"].items():
        assert search["same"], name
        assert search["studies"][-1] < search["studies"][0], "some studies must leave the batch"
        assert ours(name, search["waits"]) == {"search.py:beam_search": len(search["studies"]) / 8}, name
    draws = counts["draws"]
    assert sum(draws["waits"].values()) <= 24 / 8
    assert sum(draws["leaning"].values()) <= 24 / 8
    assert draws["after_the_end"] == [0]


def test_each_family_trains_predicts_and_explains_as_on_the_cpu(counts):
    found, errors = counts["families"], counts["errors"]
    assert found["agrees"] == dict.fromkeys(families(), True), found["report"] + errors
    assert set(found["agrees"]) - set(found["maps"]) <= {"constant", "nearest_neighbour"}
    assert max(found["maps"].values()) < 1e-3
    assert "Device: Simulated" in found["report"]


@pytest.mark.parametrize(
    "fault", [{"loss_gap": 0.02}, {"mixed_gap": 0.1}, {"same_reports": 0.5}, {"error": "E"}]
)
def test_the_check_can_fail(fault):
    sound = {"family": "", "loss_gap": 1e-6, "mixed_gap": 1e-3, "same_reports": 1.0}
    assert Outcome(**sound).agrees
    assert not Outcome(**sound | fault).agrees
