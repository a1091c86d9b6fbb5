"""CheXbert on random weights, stored as its authors store the real ones."""

import pathlib
import shutil

import numpy as np
import pytest
import torch
from transformers import BertConfig, BertModel

from medreport.errors import MedreportError
from medreport.metrics.labellers import get_labeller
from medreport.metrics.labelling import chexbert
from medreport.metrics.rexrank import RexrankSembscore

WORDS = [
    "[PAD]",
    "[UNK]",
    "[CLS]",
    "[SEP]",
    "[MASK]",
    "no",
    "small",
    "left",
    "effusion",
    "edema",
    "##s",
    ".",
    ",",
]
HEADS = [
    "Enlarged Cardiomediastinum",
    "Cardiomegaly",
    "Lung Opacity",
    "Lung Lesion",
    "Edema",
    "Consolidation",
    "Pneumonia",
    "Atelectasis",
    "Pneumothorax",
    "Pleural Effusion",
    "Pleural Other",
    "Fracture",
    "Support Devices",
    "No Finding",
]
PIECES = {
    "No  EDEMA.": "no edema .",
    "Small left\neffusions, no edema": "small left effusion ##s , no edema",
    "xxxx effusion": "[UNK] effusion",
    "left " * 509 + "edema " * 200: "left " * 509 + "edema",
}


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    torch.manual_seed(0)
    sizes = {"hidden_size": 128, "num_attention_heads": 2, "num_hidden_layers": 2, "intermediate_size": 48}
    model = torch.nn.Module()
    model.bert = BertModel(BertConfig(vocab_size=len(WORDS), initializer_range=0.3, **sizes))
    model.linear_heads = torch.nn.ModuleList(torch.nn.Linear(128, n) for n in [4] * 13 + [2])
    path = tmp_path_factory.mktemp("chexbert") / "chexbert.pth"
    weights = {f"module.{key}": value for key, value in model.state_dict().items()}
    optimizer = torch.optim.Adam(model.parameters()).state_dict()
    checkpoint = {"epoch": 1, "model_state_dict": weights, "optimizer_state_dict": optimizer}
    torch.save(checkpoint, path, _use_new_zipfile_serialization=False)
    path.with_name("vocab.txt").write_text("\n".join(WORDS))
    return path, model.eval()


def test_a_padded_batch_is_labelled_as_each_report_is_by_hand(stored):
    path, model = stored
    state = torch.get_rng_state()
    labeller = get_labeller(f"chexbert:{path}")
    assert torch.equal(state, torch.get_rng_state())
    labels = labeller([*PIECES, " "])
    for row, pieces in zip(labels, PIECES.values(), strict=False):
        ids = torch.tensor([[WORDS.index(piece) for piece in f"[CLS] {pieces} [SEP]".split()]])
        cls = model.bert(ids).last_hidden_state[0, 0]
        codes = [(np.nan, 1, 0, -1)[head(cls).argmax()] for head in model.linear_heads]
        np.testing.assert_array_equal(row, [codes[HEADS.index(name)] for name in labeller.classes])
    assert len({row.tobytes() for row in labels}) == len(labels)
    assert np.isnan(labels[-1]).all()
    assert labeller([]).shape == (0, 14)
    np.testing.assert_array_equal(labeller("No  EDEMA."), labels[:1])


def test_it_keeps_to_the_chosen_device_and_to_float32(stored, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    labeller = get_labeller(f"chexbert:{stored[0]}", "cpu")
    with torch.autocast("cpu"):
        in_training = labeller.embed(list(PIECES))
    np.testing.assert_array_equal(in_training, labeller.embed(list(PIECES)))


def test_sembscore_is_the_cosine_of_the_states_before_the_heads(stored, monkeypatch):
    path, model = stored
    monkeypatch.setenv("MEDREPORT_CHEXBERT", str(path))
    (first, a), (second, b) = list(PIECES.items())[:2]
    ids = (torch.tensor([[WORDS.index(piece) for piece in f"[CLS] {each} [SEP]".split()]]) for each in (a, b))
    expected = torch.cosine_similarity(*(model.bert(each).last_hidden_state[:, 0] for each in ids)).item()
    assert RexrankSembscore()([first, first], [second, first]) == pytest.approx([expected, 1], abs=1e-5)


def test_without_a_path_both_files_come_from_the_hub(stored, tmp_path, monkeypatch):
    path, _ = stored
    hub = {
        ("StanfordAIMI/RRG_scorers", "chexbert.pth"): shutil.copy(path, tmp_path),
        ("google-bert/bert-base-uncased", "vocab.txt"): path.with_name("vocab.txt"),
    }
    monkeypatch.setattr(chexbert, "hf_hub_download", lambda *address: hub[address])
    assert get_labeller("chexbert").name == get_labeller(f"chexbert:{path}").name
    hub.clear()
    with pytest.raises(MedreportError, match=r"Cannot download chexbert\.pth.*chexbert:PATH"):
        get_labeller("chexbert")


def test_pickled_code_is_not_run(tmp_path):
    class Touches:
        def __reduce__(self):
            return pathlib.Path.touch, (tmp_path / "ran",)

    torch.save({"model_state_dict": Touches()}, tmp_path / "code.pth")
    with pytest.raises(MedreportError, match="pickled code is never run"):
        get_labeller(f"chexbert:{tmp_path / 'code.pth'}")
    assert not (tmp_path / "ran").exists()


def test_a_damaged_or_incomplete_checkpoint_or_another_vocabulary_is_refused(stored, tmp_path):
    path, _ = stored
    other = tmp_path / "other.pth"
    other.write_bytes(path.read_bytes()[:-5000])
    with pytest.raises(MedreportError, match="Download it again"):
        get_labeller(f"chexbert:{other}")

    checkpoint = torch.load(path, weights_only=True)
    del checkpoint["model_state_dict"]["module.linear_heads.13.bias"]
    torch.save(checkpoint, other)
    with pytest.raises(MedreportError, match="not a CheXbert checkpoint"):
        get_labeller(f"chexbert:{other}")

    shutil.copy(path, other)
    (tmp_path / "vocab.txt").write_text("\n".join(WORDS[:-1]))
    with pytest.raises(MedreportError, match="has 12 words"):
        get_labeller(f"chexbert:{other}")
