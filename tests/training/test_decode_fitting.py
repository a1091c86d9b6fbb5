"""What is fitted on validation for decoding, and the probabilities that come of it in every interface."""

import base64
import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import load_file, save_file
from trained import medreport, trained  # noqa: F401

import medreport as library
from medreport.decoding.calibration import draw_log_odds, probabilities
from medreport.decoding.config import Calibration, Search
from medreport.errors import MedreportError
from medreport.metrics.labelling.rules.labeller import OBSERVATIONS
from medreport.metrics.protocols import strict_words
from medreport.nn.platt import fit_platt_scaling
from medreport.tracking import served
from medreport.training import decode_fitting
from medreport.training.config import HardwareConfig
from medreport.training.decode_fitting import bisect_to_one, fit_and_save_decode
from medreport.training.loaders import make_model_loader
from medreport.training.model_folder import load_model
from medreport.training.predict import predict

CONSENSUS = {"strategy": "consensus", "draws": 8}


@pytest.fixture
def fit(trained, phantoms, tmp_path):  # noqa: F811
    """Fits a copy of the trained model on 30 studies, and returns its folder and its `decode`."""
    studies = phantoms[0].head(30).assign(split="val")

    def run(decode, labeller="rules", studies=studies):
        folder = shutil.copytree(trained(), tmp_path / "model", dirs_exist_ok=True)
        hardware = HardwareConfig("cpu")
        return folder, fit_and_save_decode(folder, decode, studies, labeller, tmp_path / "cache", hardware)

    return run


def test_bisection_finds_the_bonus_or_the_nearest_end():
    assert bisect_to_one(lambda bonus: 0.7 + 0.2 * bonus) == pytest.approx(1.5, abs=0.1)
    assert bisect_to_one(lambda bonus: 0.5 + 0.01 * bonus) > 3.9


def test_with_the_fitted_bonus_the_lengths_match(fit, phantoms, tmp_path):
    def length_ratio(decode):
        model, config = load_model(fit(decode)[0])
        table = predict(model, phantoms[0].head(30), "first", config.train.search, tmp_path / "cache", 32)
        written = sum(len(strict_words(text)) for text in table["prediction"])
        cut = [model.vocabulary.decode(tokens[0]) for tokens in phantoms[0].head(30)["tokens"]]
        return written / sum(len(strict_words(text)) for text in cut)

    assert abs(length_ratio({"strategy": "sample", "length_bonus": -3.0}) - 1) > 0.1
    assert length_ratio({"strategy": "sample", "length_bonus": "auto"}) == pytest.approx(1, abs=0.04)


def test_shares_that_are_half_the_truth_are_calibrated_to_it():
    rng = np.random.default_rng(0)
    truths = np.repeat([0.1, 0.6], 1000)
    studies = [
        ["Mild cardiomegaly." if rng.random() < truth / 2 else "Clear lungs." for _ in range(64)]
        for truth in truths
    ]
    present = np.zeros((len(truths), len(OBSERVATIONS)))
    present[:, OBSERVATIONS.index("Cardiomegaly")] = rng.random(len(truths)) < truths
    log_odds = np.stack([draw_log_odds(draws, "rules") for draws in studies])
    weights = fit_platt_scaling(torch.from_numpy(log_odds), torch.from_numpy(present)).tolist()
    calibration = Calibration("rules", dict(zip(OBSERVATIONS, weights, strict=True)))
    found = pd.DataFrame([probabilities(draws, calibration) for draws in studies])
    assert list(found["Cardiomegaly"].groupby(truths).mean()) == pytest.approx([0.1, 0.6], abs=0.04)
    assert found["Fracture"].max() < 0.01


def test_every_interface_gives_the_pipelines_report_and_probabilities(fit, phantoms, tmp_path):
    folder, _ = fit(CONSENSUS)
    model, config = load_model(folder)
    studies = phantoms[0].tail(5)
    scored = predict(model, studies, "first", config.train.search, tmp_path / "cache", 32).iloc[2]
    image = studies["images"].iloc[2][0]
    assert list(scored["probabilities"]) == list(OBSERVATIONS)

    report = library.load(folder).report(image)
    printed = json.loads(medreport("generate", folder, image, "--json", "--out", tmp_path / "out.csv"))
    (saved,) = pd.read_csv(tmp_path / "out.csv").itertuples()
    request = pd.DataFrame({"images": [[base64.b64encode(Path(image).read_bytes()).decode()]]})
    (answer,) = served._load_pyfunc(folder).predict(request).itertuples()
    for text, findings in [
        (report.text, report.findings),
        (printed["report"], printed["findings"]),
        (saved.report, json.loads(saved.findings)),
        (answer.report, answer.findings),
    ]:
        assert text.lower() == scored["prediction"]
        assert findings == pytest.approx(scored["probabilities"])
    assert library.load(folder).explain(image).report == report.text


def test_no_probability_is_given_without_a_calibration(fit, phantoms):
    image = phantoms[0]["images"][0][0]
    for folder, decode in (fit(CONSENSUS, "none"), fit(CONSENSUS, studies=phantoms[0]), fit({})):
        assert "fitted" not in decode
        assert not library.load(folder, strategy="consensus").report(image).findings


def test_what_was_fitted_is_dropped_once_the_weights_have_changed(fit, caplog):
    folder, _ = fit(CONSENSUS)
    weights = load_file(folder / "weights.safetensors")
    save_file({key: value * 1.01 for key, value in weights.items()}, folder / "weights.safetensors")
    search = library.load(folder).search
    assert (search.strategy, search.calibration) == ("consensus", None)
    assert "goes without its calibration" in caplog.text


def test_no_bonus_is_chosen_that_runs_reports_into_the_length_limit(fit, phantoms, tmp_path):
    studies = phantoms[0].head(30).assign(split="val")
    endless = [[np.resize(tokens[0][4:-1], 90)] for tokens in studies["tokens"]]  # No report can match these.
    decode = {"strategy": "sample", "min_probability": 0.0}

    def cut_off(bonus):
        folder, _ = fit(decode | {"length_bonus": bonus})
        model, config = load_model(folder)
        return predict(model, studies, "first", config.train.search, tmp_path / "cache", 32)["cut_off"].mean()

    model, _ = load_model(fit({})[0])
    loader = make_model_loader(
        model, studies.assign(tokens=endless), "first", tmp_path / "cache", 32, training=False
    )
    with torch.no_grad():
        bonus = decode_fitting.fit_length_bonus(model, loader, Search(**decode))
    assert cut_off(bonus) <= cut_off(0.0) + 0.02 < cut_off(3.9)


def test_another_strategy_drops_what_was_fitted_for_the_models_own(fit):
    folder, _ = fit(CONSENSUS | {"length_bonus": 1.0})
    assert library.load(folder).search.calibration
    search = library.load(folder, beam=2).search
    assert (search.strategy, search.length_bonus, search.calibration) == ("beam", 0, None)


@pytest.mark.parametrize(
    ("method", "options", "message"),
    [
        ("token_mixer", {"strategy": "greedy"}, "one of beam, sample, consensus"),
        ("token_mixer", {"strategy": "consensus", "beam": 2}, "consensus has no beam"),
        ("token_mixer", {"seed": 1}, "beam has no seed"),
        ("constant", {"strategy": "sample"}, "does not write word by word"),
    ],
)
def test_an_option_that_would_do_nothing_is_refused(trained, method, options, message):  # noqa: F811
    with pytest.raises(MedreportError, match=message):
        library.load(trained(method), **options)
