"""A run that is stopped and resumed, again and again, must equal one that is not."""

import logging
import signal
import time
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import toys

from medreport.data.loader import Loader
from medreport.methods.base import Method
from medreport.training import loop, optimizer
from medreport.training.checkpoints import TrainingState
from medreport.training.optimizer import Updater

BRIEF = {"epochs": 2, "warmup": 1.5, "search": {"beam": 1}}
CONFIGS = {
    "mixed": toys.run_config(trunk={"fine_tune": True}, objective="mixed_only", layers=1, train=BRIEF),
    "accumulated": toys.run_config(trunk={"augmentations": 2}, layers=1, train=BRIEF | {"accumulation": 2}),
    "jima": toys.run_config("jima", train=BRIEF),
    "timer": toys.run_config("timer", layers=1, train=BRIEF | {"epochs": 1}),
    "dcl": toys.run_config("dcl", layers=1, train=BRIEF),  # a momentum copy, a queue, and draws on the host
    "self_critical": toys.run_config(
        "cmm_rl", layers=1, train=BRIEF | {"epochs": 1, "rewards": {"bleu4": 1}}
    ),
}


class Killed(BaseException):
    pass


@pytest.fixture
def train(run_training, tmp_path, monkeypatch):
    """Also lists every update, and calls `after` with their number."""
    updates, update, hooks = [], Updater.update, {}

    def counted(updater, *args):
        update(updater, *args)
        updates.append(1)
        hooks["after"](len(updates))

    def call(config, name, after=lambda count: None, **hardware):
        hooks["after"] = after
        return run_training(config, tmp_path / name, hardware={"decode_batch": 16, **hardware})

    monkeypatch.setattr(Updater, "update", counted)
    call.updates = updates
    return call


def until_finished(work, stop):
    for stops in range(100):
        try:
            return work(), stops
        except stop:
            pass
    raise AssertionError("it gets no further")


def assert_same(resumed, whole):
    torch.testing.assert_close(resumed.weights, whole.weights, rtol=0, atol=0)
    assert toys.untimed(resumed.rows) == toys.untimed(whole.rows)


@pytest.mark.parametrize("config", CONFIGS.values(), ids=CONFIGS)
def test_ctrl_c_loses_no_step_and_changes_no_weight(train, config):
    whole, total = train(config, "whole"), len(train.updates)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it

    def interrupt(count):
        if (count - total) % max(2, total // 3) == 0:
            signal.raise_signal(signal.SIGINT)

    resumed, stops = until_finished(lambda: train(config, "parts", interrupt), KeyboardInterrupt)
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler
    assert stops >= 2
    assert len(train.updates) == 2 * total
    assert_same(resumed, whole)


def test_a_kill_loses_only_what_came_after_the_last_timed_checkpoint(train, monkeypatch):
    """Each try gets through fewer batches than an epoch has, and some end inside the ranking."""
    whole, made, batch = train(CONFIGS["jima"], "whole"), [], Loader._make_batch

    def counted(loader, *args):
        if loader.resume_state:
            made.append(1)
        if len(made) == limit:
            made.clear()
            raise Killed
        return batch(loader, *args)

    monkeypatch.setattr(Loader, "_make_batch", counted)
    limit = 8  # the curriculum reads three at a time
    resumed, stops = until_finished(lambda: train(CONFIGS["jima"], "parts", checkpoint_seconds=0), Killed)
    assert stops > len(whole.history)
    assert_same(resumed, whole)


def test_steps_that_are_not_marked_resumable_go_on_from_their_epoch(train, monkeypatch):
    def steps(self, epoch, inherited=Method.steps):
        for number, losses in enumerate(inherited(self, epoch)):
            yield {name: loss / (1 + number) for name, loss in losses.items()}

    def kill(count):
        if count == total + 8:
            raise Killed

    monkeypatch.setattr(Method, "steps", steps)
    whole, total = train(CONFIGS["mixed"], "whole"), len(train.updates)
    resumed, stops = until_finished(
        lambda: train(CONFIGS["mixed"], "parts", kill, checkpoint_seconds=0), Killed
    )
    assert (stops, len(train.updates)) == (1, 2 * total + 8 - total // 2)
    assert_same(resumed, whole)


def test_a_run_that_is_killed_after_every_epoch_repeats_none(train, run_training, tmp_path):
    config, killed_after = CONFIGS["jima"], set()

    def kill(history):
        if len(history) not in killed_after:
            killed_after.add(len(history))
            raise Killed

    whole, total = train(config, "whole"), len(train.updates)
    resumed, stops = until_finished(
        lambda: run_training(config, tmp_path / "parts", hardware={"decode_batch": 16}, on_epoch_end=kill),
        Killed,
    )
    assert (stops, len(train.updates)) == (len(whole.history), 2 * total)
    assert weights(tmp_path / "parts") == weights(tmp_path / "whole")
    assert_same(resumed, whole)


def test_slow_saves_skip_epochs_but_never_the_last_and_the_run_resumes(train, monkeypatch):
    """Each save takes a minute on the trainer's clock."""
    config = toys.run_config(layers=1, train=BRIEF | {"epochs": 4, "patience": 1.0})
    whole, steps = train(config, "whole"), len(train.updates)
    saved_epochs, save = [], loop.save_checkpoint

    def slow_save(state, *args):
        save(state, *args)
        saved_epochs.append(len(state.history))

    def kill(count):
        if count == 2 * steps - 1:
            raise Killed

    clock = SimpleNamespace(monotonic=lambda: 60.0 * len(saved_epochs), perf_counter=time.perf_counter)
    monkeypatch.setattr(loop, "time", clock)
    monkeypatch.setattr(loop, "save_checkpoint", slow_save)
    resumed, _ = until_finished(lambda: train(config, "parts", kill), Killed)
    assert saved_epochs == [1, 2, 4]  # A new process does not know yet that saving is slow.
    assert_same(resumed, whole)


def weights(folder):
    return (folder / "model" / "weights.safetensors").read_bytes()


@pytest.mark.parametrize(
    ("change", "resumes"),
    [
        ({}, True),
        ({"config": toys.run_config(train={"epochs": 1, "lr": 0.02})}, False),
        ({"config": toys.run_config(train={"epochs": 1}, dropout=0.2)}, False),
        ({"seed": 1}, False),
        ({"inputs": "other data or code"}, False),
    ],
)
def test_changed_settings_never_pick_up_an_old_checkpoint(run_training, tmp_path, caplog, change, resumes):
    arguments = {"config": toys.run_config(train={"epochs": 1}), "folder": tmp_path}
    run_training(**arguments)
    with caplog.at_level(logging.INFO):
        run_training(**arguments | change)
    assert ("Resuming" in caplog.text) == resumes


def test_a_damaged_checkpoint_is_ignored(run_training, tmp_path, caplog):
    config = toys.run_config(train={"epochs": 1})
    run_training(config, tmp_path)
    before, (checkpoint,) = weights(tmp_path), (tmp_path / "checkpoints").glob("*.pt")
    checkpoint.write_bytes(checkpoint.read_bytes()[:5000])
    run_training(config, tmp_path)
    assert "damaged" in caplog.text
    assert weights(tmp_path) == before


def test_a_checkpoint_of_full_precision_resumes_with_scaled_float16(run_training, tmp_path, monkeypatch):
    def stop(history):
        raise Killed

    config = toys.run_config(train={"epochs": 3}, objective="v")
    with pytest.raises(Killed):
        run_training(config, tmp_path, on_epoch_end=stop)
    monkeypatch.setattr(optimizer, "compute_dtype", lambda *args: torch.float16)
    progress = run_training(config, tmp_path)
    assert progress.scaler["scale"] > 1
    assert progress.history[2]["loss"] < 0.9 * progress.history[0]["loss"]


def test_numpy_values_of_a_method_do_not_spoil_its_checkpoint(run_training, tmp_path, monkeypatch):
    def steps(self, epoch, inherited=Method.steps):
        epoch.log["mean"], epoch.memory["mean"] = np.float32(0.5), np.mean([1, 2])
        return inherited(self, epoch)

    monkeypatch.setattr(Method, "steps", steps)
    run_training(toys.run_config(train={"epochs": 1}), tmp_path)
    stored = TrainingState.load(next((tmp_path / "checkpoints").glob("*.pt")))
    assert (stored.history[0]["mean"], stored.memory) == (0.5, {"mean": 1.5})
