"""`paper` size against the figures in the papers and in their authors' code."""

import math
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import toys
from pycocoevalcap.bleu.bleu import Bleu

from medreport.methods.token_mixer import mixing_ratio
from medreport.project.config import Experiment, Params
from medreport.project.params import read_params
from medreport.project.presets import read_values
from medreport.settings import build, flattened
from medreport.training.optimizer import lr_factor
from medreport.training.train import initial_model, make_training_data

ROOT = Path(__file__).parents[2]


def paper_config(method):
    params = read_params(ROOT / "params.yaml")
    return replace(params, size="paper", experiments={method: Experiment(method=method)}).run_config(method)


def test_token_mixer_swaps_one_more_token_in_each_round_and_its_convolution_learns_as_the_trunk():
    config = paper_config("token_mixer")
    swapped = [9 * mixing_ratio(epoch, 60, 9, config.model) for epoch in (3, 4, 20, 36, 60)]
    assert swapped == pytest.approx([1, 1, 5, 9, 9])
    assert config.model.convolution_lr == config.train.trunk_lr == 2e-5
    assert [lr_factor(epoch, 60, config.train) for epoch in (20, 21, 41)] == pytest.approx([1, 0.1, 0.01])


def test_jimas_rates_fall_by_a_fifth_in_every_epoch():
    config = paper_config("jima")
    assert (config.train.lr, config.model.alpha, config.train.trunk_lr) == (1e-5, 4e-4, 4e-4)
    assert [lr_factor(3, epochs, config.train) for epochs in (30, 70)] == pytest.approx([0.64, 0.64])


@pytest.mark.parametrize(("method", "clip_value"), [("r2gen", 0.1), ("jima", 0.1), ("cmn", 0)])
def test_r2gen_and_its_forks_join_the_views_and_their_weight_decay_acts(method, clip_value):
    train = paper_config(method).train
    assert (train.views, train.optimizer, train.clip_value) == ("fused", "adam", clip_value)


@pytest.mark.parametrize(
    ("name", "recorded"), [("token_mixer", "token_mixer"), ("token_mixer", "baseline"), ("jima", "jima")]
)
def test_the_record_differs_from_paper_size_only_in_what_its_page_says(name, recorded):
    values = read_values(ROOT / "reports/iu_xray_paper/params.yaml")
    del values["record"]
    ours = flattened(build(Params, values | {"seeds": [0]}, "record").run_config(recorded).to_dict())
    papers = flattened(paper_config(name).to_dict())
    shortened = {"train.epochs", "train.patience", "train.precision"}
    allowed = {
        "token_mixer": {"train.schedule"},
        "baseline": {"train.schedule", "model.decoder", "model.objective"},
        "jima": {"trunk.name", "model.pretraining_epochs"},
    }
    assert {key for key in papers if ours[key] != papers[key]} == shortened | allowed[recorded]


@pytest.mark.parametrize(
    ("method", "layer", "untouched"),
    [
        ("token_mixer", "decoder.layers.0.attention", "text_encoder.words.encoder.layers.0.attention.query"),
        ("r2gen", "memory.attention", "head"),
        ("cmn", "memory", "decoder.head"),
        ("jima", "generator.encoder.layers.0.attention", "predictor.0"),
    ],
)
def test_xavier_draws_each_of_the_transformers_maps_and_no_other(method, layer, untouched):
    model = initial_model(toys.run_config(method, train={"init": "xavier"}, width=64), toys.VOCABULARY, None)
    attention = model.get_submodule(layer)
    for matrix in (attention.query.weight, attention.key_value.weight):
        assert matrix.abs().max().item() == pytest.approx(math.sqrt(6 / (64 + 64)), rel=0.02)
    assert model.get_submodule(untouched).weight.abs().max().item() <= 1 / math.sqrt(64)


def test_the_text_encoder_can_normalise_after_its_blocks_while_the_decoder_does_so_before():
    model = toys.build(text_norm="post")
    assert not model.text_encoder.words.encoder.layers[0].around_attention.pre
    assert model.decoder.layers[0].around_attention.pre


def training_data(studies, vocabulary, folder, **train):
    config = toys.run_config(train=train)
    return make_training_data(
        toys.build(vocabulary=vocabulary), config.train, studies, toys.workplace(folder)
    )


def test_selection_under_r2gen_counts_full_stops_and_cuts_the_references(small_data, tmp_path):
    studies, vocabulary = small_data
    studies = studies.assign(
        reports=[["The heart is large. No effusion. The lungs are clear."]] * len(studies)
    )
    data = training_data(studies, vocabulary, tmp_path, select_protocol="r2gen")
    expected, _ = Bleu(4).compute_score(
        {0: ["the heart is large . no effusion . the"]}, {0: ["the heart is large . the lungs ."]}, verbose=0
    )
    assert data.score(["the heart is large. the lungs."] * 8) == pytest.approx(expected[3], abs=1e-6)


def test_selection_is_under_strict_where_r2gen_would_empty_the_reports(small_data, tmp_path, caplog):
    studies, vocabulary = small_data
    studies = studies.assign(reports=[["甲状腺大小形态正常，实质回声均匀。"]] * len(studies))
    data = training_data(studies, vocabulary, tmp_path, select_protocol="r2gen")
    assert data.score(["甲状腺大小形态正常实质回声均匀."] * 8) == pytest.approx(1)
    assert "under the protocol strict" in caplog.text


def test_random_batches_mix_short_and_long_reports(phantoms, tmp_path):
    def spread(batches):
        loader = training_data(*phantoms, tmp_path, batches=batches).training
        lengths = [(batch.tokens != 0).sum(1) for batch in loader.shuffled(np.random.default_rng(0))]
        return sum(each.max() - each.min() for each in lengths)

    assert spread("random") > 2 * spread("by_length")
