import json

import pytest
import torch
import toys
from safetensors.torch import load_file

from medreport.errors import MedreportError, NonFiniteLossError
from medreport.methods.base import Method, Report
from medreport.metrics.objective import Objective
from medreport.training.model_folder import load_model
from medreport.training.optimizer import Updater


@pytest.mark.parametrize("poor", [0.1, float("nan")])
def test_the_best_validation_epoch_is_kept_and_patience_stops_the_run(
    run_training, tmp_path, monkeypatch, poor
):
    scores, snapshots = iter([poor, 0.3, poor, 0.3, 0.25, 0.9]), []
    monkeypatch.setattr(Objective, "corpus_score", lambda *args: next(scores))

    def snapshot(history):
        snapshots.append(
            torch.load(next((tmp_path / "checkpoints").glob("*.pt")))["weights"]["decoder.head.bias"]
        )

    progress = run_training(
        toys.run_config(train={"epochs": 9, "patience": 1 / 3}), tmp_path, on_epoch_end=snapshot
    )
    assert (progress.best_epoch, len(progress.history)) == (2, 5)
    saved = load_file(tmp_path / "model" / "weights.safetensors")["decoder.head.bias"]
    assert [saved.equal(each) for each in snapshots] == [False, True, False, False, False]


def test_the_test_split_changes_nothing(run_training, small_data, tmp_path):
    config, studies = toys.run_config(train={"epochs": 2}), small_data[0]
    run_training(config, tmp_path / "with")
    run_training(config, tmp_path / "without", studies=studies[studies["split"] != "test"])
    first, second = (tmp_path / name / "model/weights.safetensors" for name in ("with", "without"))
    assert first.read_bytes() == second.read_bytes()


def test_a_nan_loss_stops_with_a_named_error(run_training, tmp_path):
    with pytest.raises(NonFiniteLossError, match=r"loss '[vt]' became .* epoch 1.*train\.lr"):
        run_training(toys.run_config(train={"lr": 1e30}), tmp_path)
    assert not (tmp_path / "model").exists()


def test_a_clinical_metric_can_select_and_a_collapse_is_warned_of(
    run_training, small_data, tmp_path, caplog, monkeypatch
):
    monkeypatch.setattr(
        Method, "write", lambda self, batch, search: [Report("no effusion.")] * len(batch.rows)
    )
    studies = small_data[0].replace({"split": {"test": "val"}})
    normal = studies.loc[studies["split"] == "val", "drawn"].isin(["", "left pacemaker", "right pacemaker"])
    config = toys.run_config(train={"epochs": 1, "select": "clinical_f1_macro"})
    (row,) = run_training(config, tmp_path, studies=studies).history
    no_finding = 2 * normal.sum() / (normal.sum() + len(normal))  # the one class of 14 that it ever names
    assert row["val_clinical_f1_macro"] == pytest.approx(no_finding / 14)
    assert (row["val_distinct"], row["val_repetitive"], row["val_cut_off"]) == (1 / len(normal), 0, 0)
    assert "collapsed" in caplog.text


@pytest.mark.parametrize("method", ["token_mixer", "jima"])
def test_mixed_precision_trains_like_full_precision(run_training, tmp_path, method):
    losses = [
        run_training(
            toys.run_config(method, train={"epochs": 1, "precision": precision}, dropout=0.0), tmp_path
        ).history[-1]["loss"]
        for precision in ("float32", "bfloat16")
    ]
    assert losses[0] != losses[1]
    assert losses[0] == pytest.approx(losses[1], rel=0.05)


def test_a_model_folder_holds_no_pickle_and_a_newer_one_is_refused(run_training, tmp_path):
    run_training(toys.run_config("constant"), tmp_path)
    folder = tmp_path / "model"
    assert {path.suffix for path in folder.iterdir()} == {".json", ".safetensors"}
    stored = json.loads((folder / "settings.json").read_text())
    (folder / "settings.json").write_text(json.dumps(stored | {"format": 4}))
    with pytest.raises(MedreportError, match="model of format 4"):
        load_model(folder)


def test_a_warm_up_spans_an_epoch_of_three_streams(run_training, tmp_path, monkeypatch):
    factors, update = [], Updater.update

    def noted(updater, loss, factor):
        factors.append(factor)
        update(updater, loss, factor)

    monkeypatch.setattr(Updater, "update", noted)
    config = toys.run_config("jima", train={"epochs": 1, "warmup": 1.0, "schedule": "constant"})
    run_training(config, tmp_path)
    start = max(step for step in range(1, len(factors)) if factors[step] < factors[step - 1])
    curriculum = factors[start:]
    assert curriculum[len(curriculum) // 2] < 0.8
    assert curriculum[-1] == 1
