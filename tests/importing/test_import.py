import json
import os
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
import torchvision
from PIL import Image
from safetensors.torch import save_file
from torch import nn

import medreport
from medreport.data.loader import Batch
from medreport.errors import MedreportError
from medreport.inference.model_card import model_card
from medreport.project.provenance import held_out_studies_seen
from medreport.training.data_origin import Origin
from medreport.training.fine_tuning import load_for_fine_tuning
from medreport.training.model_folder import read_run_config


def with_resnet(fixture):
    """Adds a random ResNet-18 as the authors' code holds one, and widens the layer that reads it."""
    torch.manual_seed(0)
    resnet = nn.Sequential(*list(torchvision.models.resnet18().children())[:-2])
    resnet(torch.randn(4, 3, 64, 64))  # It moves the running statistics.
    is_mixer = fixture.settings["method"] == "token_mixer"
    prefix = "vision." if is_mixer else "visual_extractor.model."
    reader = "cnn.weight" if is_mixer else "encoder_decoder.att_embed.0.weight"
    weights = fixture.weights | resnet.state_dict(prefix=prefix)
    return weights | {reader: weights[reader].repeat_interleave(16, dim=1) / 16}, resnet.eval()


@pytest.mark.parametrize(
    ("method", "mean", "std"),
    [("r2gen", [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]), ("token_mixer", [0.483], [0.235])],
)
@torch.no_grad()
def test_the_trunk_gives_torchvisions_features_of_the_authors_pixels(parity, tmp_path, method, mean, std):
    fixture = parity(method)
    weights, resnet = with_resnet(fixture)
    file = fixture.save(tmp_path / "model.pth", weights)
    generator = medreport.import_model(file, tmp_path / "model", **fixture.options)
    pixels = np.random.default_rng(0).integers(256, size=(300, 260, 3), dtype=np.uint8)
    transforms = torchvision.transforms
    steps = [transforms.Resize((224, 224)), transforms.ToTensor(), transforms.Normalize(mean, std)]
    expected = resnet(transforms.Compose(steps)(Image.fromarray(pixels))[None]).flatten(2).transpose(1, 2)

    ours = torch.from_numpy(generator.read_image(pixels, "noise").pixels.copy())
    torch.testing.assert_close(generator.model.vision(ours[None]), expected, rtol=1e-3, atol=1e-3)
    assert generator.generate(pixels, force=True)


def test_a_checkpoint_saved_another_way_gives_the_same_model(parity, tmp_path):
    fixture = parity("cmn")
    parallel = {f"module.{name}": value for name, value in fixture.weights.items()}
    torch.save({"state_dict": fixture.weights, "monitor_best": np.float64(0.1)}, tmp_path / "numpy.pth")
    torch.save(fixture.weights, tmp_path / "bare.pt")
    save_file(fixture.weights, tmp_path / "weights.safetensors")
    files = [
        fixture.save(tmp_path / "plain.pth"),
        fixture.save(tmp_path / "parallel.pth", parallel),
        fixture.save(tmp_path / "legacy.pth", _use_new_zipfile_serialization=False),
        *(tmp_path / name for name in ("numpy.pth", "bare.pt", "weights.safetensors")),
    ]
    for file in files:
        medreport.import_model(file, tmp_path / file.stem, trunk="tiny", **fixture.options)
    assert len({(tmp_path / file.stem / "weights.safetensors").read_bytes() for file in files}) == 1


def test_code_in_a_checkpoint_is_never_run(parity, tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    fixture = parity("r2gen")
    torch.save({"state_dict": fixture.weights, "config": MakesFolder()}, tmp_path / "model.pth")
    with pytest.raises(MedreportError, match="code in it is never run"):
        medreport.import_model(tmp_path / "model.pth", tmp_path / "model", trunk="tiny", **fixture.options)
    assert not (tmp_path / "ran").exists()


NORM = "encoder_decoder.model.decoder.norm.beta"


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({}, {"method": "cmn"}, "it is one of r2gen"),
        ({}, {"method": "jima"}, "method to import"),
        ({}, {"trunk": None}, "holds no ResNet.*--trunk"),
        ({}, {"min_count": 4}, "has 20 words.*gives 1 at a threshold of 4"),
        ({}, {"heads": 5}, "multiple of heads"),
        ({}, {"top_k": 3}, "setting of cmn"),
        ({NORM: None}, {}, "nothing for our norm.bias"),
        ({NORM: torch.ones(1)}, {}, r"shape \[1\], and not \[32\]"),
        ({NORM: torch.full([32], torch.nan)}, {}, "NaN"),
        ({"classifier.weight": torch.ones(3)}, {}, "further weights, such as classifier.weight"),
    ],
)
def test_what_does_not_fit_is_refused_and_nothing_is_written(parity, tmp_path, changes, options, message):
    fixture = parity("r2gen")
    weights = {name: value for name, value in (fixture.weights | changes).items() if value is not None}
    file = fixture.save(tmp_path / "model.pth", weights)
    with pytest.raises(MedreportError, match=message):
        medreport.import_model(file, tmp_path / "model", **fixture.options | {"trunk": "tiny"} | options)
    assert not (tmp_path / "model").exists()


def test_the_command_rebuilds_iu_xrays_words_and_knows_its_training_studies(
    parity, shared_data, cli, tmp_path
):
    fixture = parity("r2gen")
    rows = ("model.tgt_embed.0.lut.weight", "logit.weight", "logit.bias")
    weights = with_resnet(fixture)[0]
    for name in (f"encoder_decoder.{row}" for row in rows):
        weights[name] = torch.randn(761, *weights[name].shape[1:])  # 759 words, <unk> and id 0
    annotation = shared_data / "iu_xray_r2gen" / "annotation.json"
    file, folder = fixture.save(tmp_path / "model.pth", weights), tmp_path / "model"
    done = cli("import", file, "--method", "r2gen", "--annotation", annotation, "--out", folder)
    assert done.returncode == 0, done.stderr

    vocabulary = json.loads((folder / "vocabulary.json").read_text())
    assert (len(vocabulary["words"]), vocabulary["max_length"]) == (759, 60)
    origin = Origin.load(folder)
    assert (origin.dataset, origin.public, origin.training_studies) == ("iu_xray", True, 2069)
    card = model_card(folder, origin, "words", None, scored_on_own_data=False)
    assert "may have chosen them on a test split" in card
    assert "no test study did" not in card
    assert "train.epochs" not in card

    # Another copy of the data set, with other ids and images, and split anew.
    entries = json.loads(annotation.read_text())
    chosen = entries["train"][:3] + entries["test"][:5]
    ids = [entry["id"].partition("_")[0] for entry in chosen]
    studies = pd.DataFrame({"id": ids, "patient": ids, "split": "test"})
    studies = studies.assign(reports=[[entry["report"]] for entry in chosen], image_digests=[["0"]] * 8)
    assert held_out_studies_seen(folder, studies) == 3


@torch.no_grad()
def test_an_imported_token_mixer_is_fine_tuned_with_a_new_text_encoder(parity, phantoms, tmp_path):
    fixture = parity("token_mixer")
    folder = tmp_path / "model"
    imported = medreport.import_model(
        fixture.save(tmp_path / "a.pth"), folder, trunk="tiny", **fixture.options
    )
    config = read_run_config(folder)
    config = replace(config, model=replace(config.model, objective="algorithm_1"))
    model = load_for_fine_tuning(config, phantoms[1], folder).eval()
    assert hasattr(model, "text_encoder")

    batch = Batch(np.arange(4), fixture.inputs["features"][:, 0], torch.ones(4, 1, dtype=bool), None)
    logits = [
        each(each.start(batch), torch.ones(4, 1, dtype=int))[:, 0, each.vocabulary.tokens.index("w05")]
        for each in (imported.model, model)
    ]
    torch.testing.assert_close(*logits)
