"""Our Token-Mixer, R2Gen and CMN against what the authors' code computes from the same weights."""

import numpy as np
import pytest
import torch

import medreport
from medreport.data.loader import Batch
from medreport.data.vocabulary import END, START

METHODS = pytest.mark.parametrize("method", ["r2gen", "cmn", "token_mixer"])


@pytest.fixture
def imported(parity, method, tmp_path):
    fixture = parity(method)
    file = fixture.save(tmp_path / "model_best.pth")
    generator = medreport.import_model(file, tmp_path / "model", trunk="tiny", **fixture.options)
    features = fixture.inputs["features"]
    batch = Batch(np.arange(4), features.flatten(0, 1), torch.ones(features.shape[:2], dtype=bool), None)
    return fixture, generator, batch


@METHODS
@torch.no_grad()
def test_the_next_words_probabilities_are_the_authors(imported):
    fixture, generator, batch = imported
    model = generator.model
    our_ids = torch.tensor([END, *map(model.vocabulary.tokens.index, fixture.settings["words"])])
    tokens = our_ids[fixture.inputs["token_ids"]]
    tokens[:, 0] = START
    log_probs = model(model.start(batch), tokens[:, :-1]).log_softmax(-1)[:, :, our_ids]
    scored = fixture.inputs["scored"].bool()
    torch.testing.assert_close(log_probs[scored], fixture.expected["log_probs"][scored], rtol=0, atol=1e-3)


@METHODS
def test_an_imported_model_writes_the_authors_reports(imported):
    fixture, generator, batch = imported
    words = fixture.settings["words"]
    expected = [
        " ".join(words[number - 1] for number in row if number).replace(" .", ".")
        for row in fixture.expected["beam_ids"].tolist()
    ]
    with torch.no_grad():
        assert [report.text for report in generator.model.write(batch, generator.search)] == expected
    assert len(set(expected)) > 1
    assert generator.config.train.views == ("fused" if fixture.settings["views"] == 2 else "first")
