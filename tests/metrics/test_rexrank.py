"""ReXrank's metrics against its test values and its board, and RadEval's process against a stand-in."""

import sys
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from nltk.translate.bleu_score import SmoothingFunction, sentence_bleu

from medreport.errors import MedreportError
from medreport.metrics import bertscore, rexrank
from medreport.metrics.evaluation.config import ScoringConfig
from medreport.metrics.standalone import Options, score_file
from medreport.reporting.board import read_board_rows

WRITTEN = ["The heart is enlarged. No pleural effusion.", "The lungs are clear.", "No pneumothorax."]
TRUE = [
    "Heart size is enlarged. There is no pleural effusion or pneumothorax.",
    "Small left pleural effusion.",
    "No pneumothorax.",
]


def test_bleu2_gives_the_test_values_and_equals_nltks():
    assert rexrank.RexrankBleu2()(WRITTEN, TRUE) == pytest.approx([0.427454, 0.070711, 1], abs=1e-6)
    rng = np.random.default_rng(0)
    ours, theirs = ([list(rng.choice(list("abcde"), rng.integers(1, 7))) for _ in range(200)] for _ in "ab")
    smooth = SmoothingFunction().method1
    expected = [sentence_bleu([b], a, (0.5, 0.5), smooth) for a, b in zip(ours, theirs, strict=True)]
    assert rexrank.RexrankBleu2()(*(list(map(" ".join, side)) for side in (ours, theirs))) == pytest.approx(
        expected
    )


@pytest.mark.integration
def test_bertscore_gives_the_test_values_and_encodes_a_text_once(monkeypatch):
    score, encoded = rexrank.RexrankBertscore(), []
    embed = score._embed
    monkeypatch.setattr(score, "_embed", lambda texts: encoded.extend(texts) or embed(texts))
    first = score(WRITTEN, TRUE)
    assert first == pytest.approx([0.6702, 0.3113, 1], abs=1e-4)
    score(WRITTEN[::-1], TRUE)
    assert len(encoded) == 5
    monkeypatch.setattr(bertscore, "_MAX_CACHED_TOKENS", 0)
    assert score(WRITTEN[:1], TRUE[:1]) == pytest.approx(first[:1])
    assert len(score._vectors) == 2


def test_radcliq_follows_from_the_boards_other_columns():
    keys = [f"rexrank_{name}" for name in ("radgraph", "bertscore", "sembscore", "radcliq")]
    board = np.array([[line.cells[key].value for key in keys] for line in read_board_rows()])
    assert len(board) == 31
    # The board rounds its three inputs to 0.001, which can move their weighted sum by up to 0.002.
    assert rexrank.radcliq(board[:, :3]) == pytest.approx(board[:, 3], abs=0.002)


def test_radgraph_is_the_mean_of_two_set_f1s(monkeypatch):
    def graph(words):
        """Each word modifies the next."""
        edges = [[["modify", at + 1]] for at in range(len(words))]
        return {at: {"tokens": word, "label": "x", "relations": edges[at]} for at, word in enumerate(words)}

    def annotator(model_type, cuda):
        return lambda texts: {str(at): {"entities": graph(text.split())} for at, text in enumerate(texts)}

    monkeypatch.setitem(sys.modules, "radgraph", SimpleNamespace(RadGraph=annotator))
    found = rexrank.RexrankRadgraph()(["a b c", "a", ""], ["a b", "a", "a"])
    assert found == pytest.approx([(4 / 5 + 2 / 3) / 2, 1 / 2, 0])


@pytest.mark.parametrize(
    ("chexbert", "radgraph", "count"), [(None, False, 2), ("here", False, 3), ("here", True, 5)]
)
def test_rexrank_stands_for_the_metrics_whose_weights_are_here(
    monkeypatch, caplog, chexbert, radgraph, count
):
    monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", lambda *names: chexbert)
    monkeypatch.setattr(rexrank.radgraph, "has_weights", lambda: radgraph)
    monkeypatch.setitem(sys.modules, "radgraph", SimpleNamespace(__spec__=object()))
    monkeypatch.setattr(rexrank, "available_metrics", rexrank.available_metrics.__wrapped__)
    assert len(ScoringConfig(metrics=("rexrank",)).metrics) == count
    assert caplog.text.count("which downloads") == (count < 5)


STAND_IN = """
import numpy

class RadEval:
    def __init__(self, metrics, show_progress):
        print("Loading")
        self.metrics = metrics
        if metrics == ["green"]:
            raise OSError("no weights")

    def __call__(self, refs, hyps):
        shares = numpy.array([len(a) / len(b) for a, b in zip(hyps, refs)])
        if self.metrics == ["radcliq"]:  # like its IDF, this depends on all the references of a call
            rarity = numpy.array([1 / refs.count(each) for each in refs])
            return {"radcliq_v1": rarity if self.per_sample else rarity.mean()}
        return {"bleu": shares if self.per_sample else len("".join(hyps)) / len("".join(refs))}
"""


def test_radeval_gives_a_mean_with_an_interval_its_own_figure_without_and_never_a_zero(tmp_path, monkeypatch):
    (tmp_path / "radeval.py").write_text(STAND_IN)
    table = {"id": [1, 2], "reference": ["éé", "abcdefgh"], "prediction": ["é", "ab"]}
    pd.DataFrame(table).to_csv(file := tmp_path / "p.csv", index=False)
    monkeypatch.setitem(sys.modules, "radeval", None)
    with pytest.raises(MedreportError, match="needs RadEval"):
        score_file(file, Options(metrics=["radeval:bleu"]))
    monkeypatch.setenv("MEDREPORT_RADEVAL_PYTHON", sys.executable)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    found = score_file(file, Options(metrics=["radeval:bleu"], resamples=100)).set_index("metric")
    assert list(found.loc["radeval_bleu_mean", ["value", "low", "high"]]) == [3 / 8, 1 / 4, 1 / 2]
    assert found.loc["radeval_bleu_mean_shuffled", "value"] == (1 + 1 / 8) / 2
    assert list(found.loc["radeval_bleu", ["value", "low"]]) == pytest.approx([0.3, np.nan], nan_ok=True)
    with pytest.raises(MedreportError, match=r"OSError: no weights.*HF_HOME"):
        score_file(file, Options(metrics=["radeval:green"]))


def test_radevals_radcliq_is_given_the_whole_split(tmp_path, monkeypatch):
    (tmp_path / "radeval.py").write_text(STAND_IN)
    monkeypatch.setenv("MEDREPORT_RADEVAL_PYTHON", sys.executable)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    table = {"id": [1, 2, 3, 4], "reference": ["a", "a", "a", "b"], "prediction": ["x", "x", "y", "x"]}
    pd.DataFrame(table).to_csv(file := tmp_path / "p.csv", index=False)
    found = score_file(file, Options(metrics=["radeval:radcliq"], resamples=0)).set_index("metric")["value"]
    expected = (3 * (1 / 3) + 1) / 4
    assert found["radeval_radcliq_v1_mean"] == pytest.approx(expected)
    assert found["radeval_radcliq_v1_mean_shuffled"] == pytest.approx(expected)


def test_radgraphs_offline_recipe_names_its_bert(monkeypatch, tmp_path):
    def offline(model_type, cuda):
        raise OSError("no connection")

    monkeypatch.setitem(sys.modules, "radgraph", SimpleNamespace(RadGraph=offline))
    monkeypatch.setattr(rexrank.radgraph, "_model_folder", lambda: tmp_path)
    with pytest.raises(MedreportError, match=r"radgraph.tar.gz.*config and tokenizer.*PubMedBERT"):
        rexrank.RexrankRadgraph()
