"""Mistakes in params.yaml are refused before any work, and its layers resolve as the docs say."""

import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from dvc.utils.hydra import apply_overrides

from medreport.errors import MedreportError
from medreport.project.experiment_rows import experiment_row
from medreport.project.params import read_params
from medreport.project.stages import plan

MORE = {"name": "more", "start_from": "token_mixer"}


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        ({"datset": "demo"}, r"'datset'. Did you mean 'dataset'\? Valid: dataset, size"),
        ({"dataset": "iu"}, "Valid: .*iu_xray"),
        ({"size": "huge"}, "Valid: .*small"),
        ({"seeds": [1, 1]}, "different numbers"),
        ({"repeat": {"experiments": ["jima"], "seeds": [0]}}, "seeds and repeat.seeds must list different"),
        ({"repeat.experiments": ["jima"]}, "both experiments and seeds"),
        ({"repeat": {"experiments": ["jimma"], "seeds": [1]}}, "Did you mean 'jima'"),
        ({"experiments.grounded.trunk.fine_tune": True}, "frozen trunk"),
        (
            {"continued": [MORE | {"start_from": "ita", "train": {"rewards": {"cider": 1}}}]}
            | {"experiments.ita": {}},
            "no one decoder",
        ),
        (
            {"continued": [MORE | {"start_from": "metransformer", "train": {"rewards": {"cider": 1}}}]}
            | {"experiments.metransformer": {}},
            "search of its own.*group_size above 1",
        ),
        ({"experiments.jima.train.group_size": 4}, "need train.rewards"),
        ({"experiments.constant.context": ["indication"]}, "takes no context. These do: .*token_mixer"),
        ({"decode.baem": 2}, "Did you mean 'beam'"),
        ({"continued": [MORE | {"start_from": "grounded"}]}, "no weights to tune"),
        ({"experiments.ita": {"train": {"select": "nll"}}}, "no nll to select on"),
        (
            {"continued": [MORE | {"start_from": "ramt", "train": {"rewards": {"cider": 1}}}]}
            | {"experiments.ramt": {"model": {"reported": 0.5}}},
            "set to withhold",
        ),
        ({"page.featured": ["baselin"]}, "Did you mean 'baseline'"),
        ({"seeds": 3}, "seeds must be a list"),
        ({"train.lr": "fast"}, "train.lr must be a number"),
        ({"train.epochs": 0}, "at least 1, not 0"),
        ({"train.epochs": True}, "whole number"),
        ({"sizes.paper.model.widht": 8}, "sizes.paper.model.*Did you mean 'width'"),
        (
            {"experiments.baseline.model.decoder": "gpt"},
            "baseline.model.decoder must be one of tailored, first_layer",
        ),
        ({"experiments.baseline.model.heads": 5}, "multiple of heads"),
        (
            {"experiments.baseline.method": "bert"},
            "baseline.method.*Valid: .*constant, dcl, grounded, grounded_best, hub_vlm, ita, jima",
        ),
        ({"experiments.baseline.trunk.weights": "absent.bin"}, "no file absent.bin"),
        (
            {"experiments.baseline.trunk.name": "resnet50"},
            "trunk.name must be tiny, .*rad-dino, .*, timm/NAME",
        ),
        ({"experiments.baseline.trunk.grid": 3}, "grid of at least 5"),
        ({"experiments.token_mixer.model.text_encoder": "scrach"}, "must be scratch, training_reports"),
        ({"experiments.a/b.method": "constant"}, "names a folder"),
        ({"scoring.protocols": ["coco"]}, "strict, r2gen"),
        ({"scoring.baseline": "basline"}, "Did you mean 'baseline'"),
        ({"scoring.splits": ["val"], "tables.split": "test"}, "must be scored"),
        ({"datasets.demo.labeller": "none", "train.select": "clinical_f1_macro"}, "has no labeller"),
        ({"dataset": "bladder"}, "Set datasets.bladder.path"),
        ({"datasets.demo.path": "nowhere"}, "nowhere does not exist"),
        ({"hardware.device": "tpu"}, "Valid: auto"),
        (
            {"continued": [{"name": "wcl", "start_from": "r2gen"}]},
            "wcl starts from 'r2gen', which is neither",
        ),
        ({"continued": [MORE | {"name": "jima"}]}, "two experiments called jima"),
        ({"continued": [MORE | {"method": "wcl"}]}, "wcl cannot go on from a model of token_mixer"),
        ({"continued": [MORE | {"start_from": "constant"}]}, "same trainable method"),
        ({"continued": [MORE | {"model": {"width": 8}}]}, "width is 8, but its starting model has 48"),
        ({"continued": [MORE | {"train": {"rewards": {"spice": 1}}}]}, "Unknown score 'spice'.*Valid: bleu1"),
        ({"continued": [MORE | {"train": {"rewards": {"radgraph": 1}}}]}, "needs the radgraph package"),
        ({"continued": [MORE | {"train": {"select": "reward"}}]}, "rewards is empty"),
        ({"experiments.baseline.start_from": "jima"}, "belong to an entry of the list `continued`"),
        ({"experiments.baseline.train.rewards": {"cider": 1}}, "fine-tune a trained model"),
        ({"experiments.baseline.init_from": "nowhere"}, "init_from: nowhere is not a model folder"),
        ({"experiments.baseline.init_from": "data/demo/runs/jima/0/model"}, "Use `continued`"),
        (
            {"experiments.w.method": "wcl", "datasets.demo.labeller": "none"},
            "labels reports, but demo has no",
        ),
    ],
)
def test_a_wrong_key_or_value_is_refused_before_any_work(project, edit, message, monkeypatch):
    monkeypatch.setitem(sys.modules, "radgraph", None)
    few = {name: {} for name in ("constant", "baseline", "token_mixer", "jima", "grounded")}
    project.edit({"experiments": few, "claims": []} | edit)
    with pytest.raises(MedreportError, match=message):
        plan.run()
    assert not Path("data").exists()


@pytest.mark.parametrize("size", ["tiny", "small", "paper"])
def test_every_shipped_group_is_valid_at_every_size(project, size, monkeypatch):
    # RRG's reward at the paper's size is an optional extra. It has only to be found, so a stand-in will do.
    monkeypatch.setitem(sys.modules, "radgraph", SimpleNamespace(__spec__=object()))
    params = Path("params.yaml")
    assert len(read_params(params).experiments) == 2 + 20 + 3
    later = [("wcl", "r2gen"), ("timer", "r2gen"), ("cmm_rl", "cmm"), ("rrg", "rrg_nll")]
    later.append(("token_mixer_grpo", "token_mixer"))
    project.edit({"experiments": {name: None for group in read_params(params).groups for name in group}})
    project.edit({"size": size, "continued": [{"name": name, "start_from": start} for name, start in later]})
    read = read_params(params)
    assert set(read.experiments) == set(dict(later)).union(*read.groups)
    assert "false_findings" in read.scoring.metrics, "it stands beside any rewarded score"
    notes = {name: experiment_row(read, name)["note"] for name in ("rrg", "cmm_rl", "ratchet")}
    assert ("substitute" in notes["rrg"]) == (size != "paper")
    assert notes["cmm_rl"] == "Fine-tuned from CMM, self-critically, rewarding BLEU-4."
    assert read.run_config("ratchet").trunk.name in notes["ratchet"]
    assert read.run_config("token_mixer").trunk.fine_tune == (size == "paper")


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("+experiments.token_mixer.train.lr=0.001", {"token_mixer", "token_mixer_consensus"}),
        ("+experiments.baseline.model.width=64", {"baseline", "baseline_consensus"}),
        ("+experiments.tm_lambda_25.model.mixing_ratio=0.3", {"tm_lambda_25"}),
        ("+experiments.tm_pretrained_text.sizes.tiny.model.text_encoder=scratch", {"tm_pretrained_text"}),
        (
            "+sizes.tiny.methods.jima.model.alpha=0.05",
            {"jima", "jima_consensus", *(f"jima_no_task{n}" for n in (1, 2, 3))},
        ),
    ],
)
def test_dvcs_override_of_the_shipped_file_changes_what_it_names(project, override, expected):
    before = read_params(Path("params.yaml"))
    apply_overrides("params.yaml", [override])  # what `dvc exp run -S` calls
    after = read_params(Path("params.yaml"))
    assert {
        name for name in before.experiments if before.run_config(name) != after.run_config(name)
    } == expected


def test_a_continued_run_keeps_the_search_of_its_start(project):
    project.edit({"experiments.baseline.train.search": {"beam": 1}})
    project.edit({"continued": [{"name": "more", "start_from": "baseline"}]})
    assert read_params(Path("params.yaml")).run_config("more").train.search.beam == 1
