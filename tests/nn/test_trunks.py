import json
import os

import numpy as np
import pytest
import timm
import torch
import toys
import transformers
from safetensors.torch import save_file

from medreport.data.vocabulary import Vocabulary
from medreport.errors import MedreportError
from medreport.nn.text_encoders import HubEncoder
from medreport.nn.trunks import Trunk, TrunkSettings
from medreport.nn.vision import Vision

PIXELS = torch.from_numpy(np.random.default_rng(0).integers(256, size=(2, 3, 224, 224), dtype=np.uint8))
RESNET = "timm/resnet18.a1_in1k"


def normalised(mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225)):
    return (PIXELS / 255 - torch.tensor(mean).view(3, 1, 1)) / torch.tensor(std).view(3, 1, 1)


def patches(maps):
    return maps.flatten(2).transpose(1, 2)


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def vit(tmp_path):
    """A small vision Transformer, saved as the hub holds one."""
    config = transformers.Dinov2Config(
        hidden_size=16, num_hidden_layers=1, num_attention_heads=2, patch_size=14
    )
    model = transformers.Dinov2Model(config).eval()
    model.save_pretrained(tmp_path / "vit")
    transformers.ViTImageProcessor(image_mean=[0.5] * 3, image_std=[0.25] * 3).save_pretrained(
        tmp_path / "vit"
    )
    return model, tmp_path / "vit"


@pytest.mark.integration
def test_a_timm_trunk_by_name_gives_timms_features():
    reference = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    found = Trunk(TrunkSettings(name=RESNET), {})(PIXELS)
    torch.testing.assert_close(found, patches(reference.forward_features(normalised())), atol=1e-4, rtol=1e-4)


def test_a_transformer_loses_its_class_token_and_is_rebuilt_without_its_files(vit):
    (model, folder), note = vit, {}
    settings = TrunkSettings(name=str(folder))
    trunk = Trunk(settings, note)
    tokens = model(normalised([0.5] * 3, [0.25] * 3)).last_hidden_state[:, 1:]
    expected = torch.nn.functional.adaptive_avg_pool2d(tokens.transpose(1, 2).reshape(2, 16, 16, 16), 7)
    torch.testing.assert_close(trunk(PIXELS), patches(expected), atol=1e-5, rtol=1e-4)

    folder.rename(folder.with_name("gone"))
    rebuilt = Trunk(settings, json.loads(json.dumps(note))).eval()
    rebuilt.load_state_dict(trunk.state_dict())
    assert rebuilt(PIXELS).equal(trunk(PIXELS))


@pytest.mark.parametrize("name", ["medclip.bin", "medclip.safetensors"])
def test_local_weights_are_found_under_medclips_prefix(tmp_path, name):
    source = timm.create_model("resnet18").eval()
    stored = {f"vision_model.model.{key}": value for key, value in source.state_dict().items()}
    stored["text_model.conv1.weight"] = torch.zeros(3)
    (torch.save if name.endswith(".bin") else save_file)(stored, tmp_path / name)
    trunk = Trunk(TrunkSettings(RESNET, str(tmp_path / name), pixel_mean=0.6, pixel_std=0.3), {})
    expected = patches(source.forward_features(normalised([0.6] * 3, [0.3] * 3)))
    torch.testing.assert_close(trunk(PIXELS), expected, atol=1e-4, rtol=1e-4)
    with pytest.raises(MedreportError, match="does not hold this trunk"):
        Trunk(TrunkSettings("tiny", str(tmp_path / name)), {})


def test_code_in_a_weights_file_is_never_run(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"weight": Trap()}, tmp_path / "weights.pt")
    with pytest.raises(MedreportError, match="plain weights"):
        Trunk(TrunkSettings("tiny", str(tmp_path / "weights.pt")), {})
    assert not (tmp_path / "ran").exists()


def test_a_wrong_name_is_a_clear_error():
    with pytest.raises(MedreportError, match="timm/resnet19"):
        Trunk(TrunkSettings(name="timm/resnet19"), {})


@pytest.mark.parametrize(
    ("name", "channels"), [("timm/resnet101.tv_in1k", 2048), ("timm/resnet50.a1_in1k", 2048)]
)
def test_the_papers_trunks_give_49_patches(name, channels):
    assert Trunk(TrunkSettings(name, "random"), {})(PIXELS[:1]).shape == (1, 49, channels)


def test_calibration_centres_and_scales_cached_features():
    vision, features = (
        Vision(TrunkSettings(image_size=56), {}),
        3 * toys.batch(10).images.float() + torch.rand(49, 32),
    )
    vision.calibrate(features.split(4))
    torch.testing.assert_close(vision(features).mean(0), torch.zeros(49, 32), atol=1e-5, rtol=0)
    assert vision(features).square().mean() == pytest.approx(1, abs=1e-4)


def test_a_hub_text_encoder_reads_what_its_own_tokeniser_would_give(tmp_path):
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "no", "eff", "##usion", "."]
    tokeniser = transformers.BertTokenizer(vocab={piece: number for number, piece in enumerate(pieces)})
    config = transformers.BertConfig(
        vocab_size=9, hidden_size=8, num_hidden_layers=1, num_attention_heads=2, intermediate_size=8
    )
    bert = transformers.BertModel(config).eval()
    bert.save_pretrained(tmp_path)
    tokeniser.save_pretrained(tmp_path)
    vocabulary, note = Vocabulary([".", "no", "effusion"], 9), {}
    encoder = HubEncoder(str(tmp_path), vocabulary, 4, note, fine_tune=False).train()
    tokens = torch.tensor([vocabulary.encode(["no", "effusion", "."]), [*vocabulary.encode(["no"]), 0, 0]])
    vectors, present = encoder(tokens)
    for row, text in enumerate(["no effusion.", "no"]):
        expected = encoder.project(bert(**tokeniser(text, return_tensors="pt")).last_hidden_state[0])
        torch.testing.assert_close(vectors[row][present[row]], expected)

    rebuilt = HubEncoder("not/needed", vocabulary, 4, json.loads(json.dumps(note)), fine_tune=False).eval()
    rebuilt.load_state_dict(encoder.state_dict())
    assert rebuilt(tokens)[0].equal(vectors)


def test_a_cut_transformer_gives_the_normalised_output_of_that_block(tmp_path):
    config = transformers.Dinov2Config(hidden_size=16, num_hidden_layers=3, num_attention_heads=2)
    model, note = transformers.Dinov2Model(config).eval(), {}
    model.save_pretrained(tmp_path)
    transformers.ViTImageProcessor(image_mean=[0.5] * 3, image_std=[0.25] * 3).save_pretrained(tmp_path)
    settings = TrunkSettings(str(tmp_path), grid=16, blocks=2)
    states = model(normalised([0.5] * 3, [0.25] * 3), output_hidden_states=True).hidden_states
    trunk = Trunk(settings, note)
    torch.testing.assert_close(trunk(PIXELS), model.layernorm(states[2])[:, 1:], atol=1e-4, rtol=1e-4)
    Trunk(settings, json.loads(json.dumps(note))).load_state_dict(trunk.state_dict())

    with pytest.raises(MedreportError, match=r"blocks is 4, and .* has 3"):
        Trunk(TrunkSettings(str(tmp_path), blocks=4), {})
    with pytest.raises(MedreportError, match="plain vision Transformer"):
        Trunk(TrunkSettings(blocks=1), {})
