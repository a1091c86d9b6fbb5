"""Grounded's incidental findings, and the fine-tuned network of `grounded_best`."""

import numpy as np
import pytest
import timm
import torch
import toys
from PIL import Image
from sklearn.metrics import roc_auc_score

from medreport.data.sentences import split_sentences
from medreport.decoding.search import Search
from medreport.inference.gradcam import explain
from medreport.methods.grounded import phrasebook
from medreport.metrics.labelling.rules.incidental import INCIDENTAL_FINDINGS, incidental_findings
from medreport.metrics.labels import get_labels
from medreport.nn.augmentation import dropping_patches, warp
from medreport.nn.trunks import transformer_blocks
from medreport.training.model_folder import export_model, load_model
from medreport.training.predict import predict
from medreport.training.train import train

RULES = get_labels("rules")


def incidentals_in(text):
    return set(np.compress(incidental_findings([text])[0], INCIDENTAL_FINDINGS))


def fitted(method, studies, vocabulary, folder, training=None, **settings):
    recipe = toys.run_config(method, train=training, penalty=0.03, **settings)
    train(recipe, 0, studies, vocabulary, folder / "model", toys.workplace(folder), RULES)
    return load_model(folder / "model")[0]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Multilevel thoracic spondylosis.", {"Degenerative Spine"}),
        ("Degenerative changes of both shoulders.", set()),
        ("No effusion, but a calcified left apical nodule is seen.", {"Granuloma"}),
        ("There is no granuloma or scoliosis.", set()),
        ("Hyperexpanded lungs and an unfolded aorta.", {"Hyperinflation", "Tortuous Aorta"}),
        ("Lung volumes are a little low.", {"Low Lung Volumes"}),
        ("Normal lung volumes.", set()),
        ("A noncalcified nodule. A non-calcified right nodule.", set()),
        ("Atelectatic changes near the aortic arch.", set()),
        ("Osteophytes of the left shoulder. Low volume pleural effusion.", set()),
        ("History: scoliosis.\nFindings: The lungs are clear.", set()),
    ],
)
def test_incidental_findings_are_read_outside_denials_and_the_history(text, expected):
    assert incidentals_in(text) == expected


@pytest.mark.parametrize("name", INCIDENTAL_FINDINGS)
def test_an_incidental_sentence_says_its_finding_and_leaves_the_study_normal(name):
    for text in (phrasebook.statement(name), phrasebook.hedge(name)):
        assert incidentals_in(text) == {name}
        assert list(np.compress(RULES.hedged([text])[0], RULES.classes)) == ["No Finding"]
    assert phrasebook.contradicts("Normal chest.", name)
    assert not phrasebook.contradicts("No acute cardiopulmonary or bony abnormality.", name)


@torch.no_grad()
def test_incidental_findings_are_learnt_and_never_contradicted(phantoms, tmp_path):
    studies, vocabulary = phantoms
    has_effusion = RULES.hedged([reports[0] for reports in studies["reports"]])[:, 10]
    says = ["The bony structures are normal. The lungs are well expanded.", "Hyperinflated lungs. Scoliosis."]
    studies = studies.assign(reports=[[f"The heart is normal. {says[flag]}"] for flag in has_effusion * 1])
    model = fitted("grounded", studies, vocabulary, tmp_path, incidental=True)
    assert model.class_info["classes"][14:] == ["Hyperinflation", "Scoliosis"]
    is_unseen = (studies["split"] != "train").to_numpy()
    table = predict(model, studies[is_unseen], "first", Search(), tmp_path / "cache", 99)
    assert roc_auc_score(has_effusion[is_unseen], [row["Scoliosis"] for row in table["probabilities"]]) > 0.85
    for text, probabilities in table[["prediction", "probabilities"]].to_numpy():
        assert ("Scoliosis" in incidentals_in(text)) == (probabilities["Scoliosis"] >= 0.25)
        assert ("bony structures are normal" in text) == (probabilities["Scoliosis"] < 0.25)


@torch.no_grad()
def test_dropping_patches_equals_running_the_blocks_on_the_kept_tokens():
    net = timm.create_model("vit_tiny_patch16_224", img_size=32, depth=2, num_classes=0).eval()
    blocks, tokens = transformer_blocks(net), torch.randn(2, 5, 192)
    with dropping_patches(blocks, torch.tensor([[True, False, True, False], [False, True, False, True]])):
        result = net.blocks(tokens)
    for row, kept in enumerate([[0, 1, 3], [0, 2, 4]]):
        expected = tokens[row].clone()
        expected[kept] = net.blocks(tokens[None, row, kept])[0]
        torch.testing.assert_close(result[row], expected)


def test_warping_keeps_left_and_right():
    pixels = torch.zeros(50, 3, 40, 40, dtype=torch.uint8)
    pixels[..., 16:24, 6:14] = 200
    warped = warp(pixels)
    assert warped[..., 20:].sum() == 0
    assert len(warped.flatten(1).sum(1).unique()) == 50


@pytest.mark.parametrize(
    "trunk",
    [
        {},
        {"name": "timm/vit_tiny_patch16_224", "weights": "random", "blocks": 1, "image_size": 64, "grid": 4},
    ],
    ids=["convolutions", "transformer"],
)
@torch.no_grad()
def test_the_log_odds_are_the_mean_of_groundeds_and_the_networks(trunk, phantoms, tmp_path):
    training = {"epochs": 2, "keep": "last"}
    with torch.enable_grad():
        best = fitted("grounded_best", *phantoms, tmp_path / "best", training, trunk=trunk)
    frozen = trunk | {"grid": best.frozen.grid}
    plain = fitted("grounded", *phantoms, tmp_path / "plain", trunk=frozen)
    export_model(tmp_path / "best" / "model", tmp_path / "exported")
    studies = phantoms[0].query("split == 'test'")

    def log_odds(model):
        table = predict(model, studies, "first", Search(), tmp_path / "cache", 5)
        return torch.tensor([list(row.values()) for row in table["probabilities"]]).logit()

    both = log_odds(load_model(tmp_path / "exported")[0])
    best.settings = type(best.settings)(tuned_share=1.0)
    tuned = log_odds(best)
    assert tuned.std(0).max() > 0.01
    best.settings = type(best.settings)(tuned_share=0.0)
    linear = log_odds(best)
    torch.testing.assert_close(both, (tuned + linear) / 2, atol=1e-3, rtol=1e-3)
    # The two draw other calibration folds, which moves the log-odds a little.
    assert np.corrcoef(linear[:, 10], log_odds(plain)[:, 10])[0, 1] > 0.95


def test_its_maps_lie_on_the_view_that_the_network_reads(phantoms, tmp_path):
    model = fitted("grounded_best", *phantoms, tmp_path, {"epochs": 1, "views": "fused"})
    images = [Image.open(paths[0]) for paths in phantoms[0]["images"][:2]]
    explanation = explain(model, images, Search())
    assert explanation.sentences == split_sentences(explanation.report)
    assert (explanation.whole[0].max(), explanation.whole[1].max()) == (1, 0)
