import itertools
import sys
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import toys
from pycocoevalcap.bleu.bleu import Bleu
from pycocoevalcap.cider.cider import Cider

from medreport.data.loader import Sample
from medreport.data.vocabulary import END, PAD, START
from medreport.decoding.sampling import sample
from medreport.errors import MedreportError
from medreport.methods.base import Report, TrainingData
from medreport.metrics.bertscore import BertScore
from medreport.metrics.labels import get_labels
from medreport.nn.state import State
from medreport.training.self_critical import (
    check_metrics_available,
    make_reward,
    policy_loss,
    token_log_probs,
)

TRUE = ["a b c d. e f.", "a b c d e.", "g h. i j a b.", "j i h g f e."]
WRITTEN = ["a b c d. e.", "a b c d e.", "g h. i j", ""]


def rewards(weights, true=TRUE, written=WRITTEN, findings=None):
    words = [text.replace(".", " .").split() for text in true]
    samples = [
        Sample((), np.array(toys.VOCABULARY.encode(w)), [t], None) for w, t in zip(words, true, strict=True)
    ]
    course = TrainingData(
        SimpleNamespace(samples=samples, device=torch.device("cpu")), None, None, 1, None, findings
    )
    reports = [Report(text, cut_off=text == "g h. i j") for text in written]
    return make_reward(weights, toys.VOCABULARY, course)(reports, samples[: len(reports)])


def test_reports_are_drawn_with_the_models_own_probabilities():
    torch.manual_seed(0)
    table, count = torch.randn(2, 6, 6), 20_000  # by study and last word; words 4 and 5, and END

    def step(state, tokens):
        assert state.own["study"].equal(state.shared["study"])
        return table[state.own["study"], tokens[:, 0]][:, None]

    studies = torch.arange(2 * count) % 2
    drawn = sample(step, State({"study": studies}, {"study": studies}), 2 * count, 2)
    for study in range(2):
        p, seen = (
            table[study][:, [END, 4, 5]].softmax(1).numpy(),
            Counter(map(tuple, drawn[study::2].tolist())),
        )
        expected = {(START, END, PAD): p[START, 0]}
        for (i, first), (j, second) in itertools.product([(1, 4), (2, 5)], enumerate([END, 4, 5])):
            expected[START, first, second] = p[START, i] * p[first, j]
        assert {row: n / count for row, n in seen.items()} == pytest.approx(expected, abs=0.01)


def test_the_loss_is_the_mean_over_drawn_words_of_advantage_times_log_p():
    model, batch, drawn = toys.build("rrg"), toys.batch(), toys.batch(seed=5).tokens
    advantage, terms = np.array([0.5, -1.0, 0.0, 2.0]), []
    logits = model(model.start(batch), drawn[:, :-1])
    for row, place in (drawn[:, 1:] != PAD).nonzero().tolist():
        e = logits[row, place].exp()
        terms.append(-advantage[row] * torch.log(e[drawn[row, place + 1]] / (e[END] + e[4:].sum())))
    loss = policy_loss(token_log_probs(model, batch, drawn), drawn[:, 1:] != PAD, advantage)
    torch.testing.assert_close(loss, sum(terms) / len(terms))
    loss.backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.decoder.parameters())


def test_bleu_and_cider_equal_pycocoevalcaps_with_the_ends_as_words():
    def spelt(texts):
        return {i: [t.replace(".", " STOP") + " END" * (t != "g h. i j")] for i, t in enumerate(texts)}

    bleu = Bleu(4).compute_score(spelt(TRUE), spelt(WRITTEN), verbose=0)[1][3]
    cider = Cider().compute_score(spelt(TRUE), spelt(WRITTEN))[1]
    assert rewards({"bleu4": 2.0, "cider": 0.5}) == pytest.approx(2 * np.array(bleu) + 0.5 * cider)
    assert rewards({"cider": 1.0}, written=WRITTEN[:1]) == pytest.approx(cider[:1]), "not the batch's own idf"


def test_the_clinical_reward_compares_findings():
    true = ["Cardiomegaly. Small pleural effusion.", "No effusion.", "Cardiomegaly."]
    written = ["the heart is enlarged.", "the lungs are clear.", "no cardiomegaly."]
    findings = get_labels("rules")
    assert rewards({"clinical_f1": 1.0}, true, written, findings) == pytest.approx([2 / 3, 1, 0])
    with pytest.raises(MedreportError, match="needs a labeller"):
        rewards({"clinical_f1": 1.0})


@pytest.mark.integration
def test_bertscore_gives_the_figures_of_the_bert_score_package():
    """Version 0.3.13, with `num_layers=5, rescale_with_baseline=True`."""
    written = [
        "the heart is enlarged. no effusion.",
        "the lungs are clear.",
        "a small left pneumothorax.",
        "",
    ]
    true = ["Mild cardiomegaly. There is no pleural effusion.", "The lungs are clear.", "Normal chest.", "a"]
    score = BertScore(torch.device("cpu"))
    assert score(written, true) == pytest.approx([0.6118, 1, 0.1411, -1.9958], abs=1e-4)


def test_radgraph_is_asked_for_partial_matches_and_never_replaced(monkeypatch):
    def annotator(model_type, cuda):
        assert (model_type, cuda) == ("radgraph", -1)
        return lambda texts: {str(at): {"entities": text} for at, text in enumerate(texts)}

    def compute_reward(ours, theirs, level):
        return 9, len(ours["entities"]) / len(theirs["entities"]), 9

    monkeypatch.setitem(sys.modules, "radgraph", SimpleNamespace(RadGraph=annotator, __spec__=object()))
    monkeypatch.setitem(sys.modules, "radgraph.rewards", SimpleNamespace(compute_reward=compute_reward))
    assert rewards({"radgraph": 1.0}) == pytest.approx([11 / 13, 1, 8 / 13, 0])
    sys.modules["radgraph.rewards"].compute_reward = lambda ours, theirs, level: (9, ours == theirs, 9)
    assert rewards({"radgraph": 1.0}, ["Right PICC. COPD."], ["right picc. copd."]) == [1]
    monkeypatch.setitem(sys.modules, "radgraph", None)
    with pytest.raises(MedreportError, match="needs the radgraph package"):
        check_metrics_available(["radgraph"])


@pytest.mark.parametrize("method", ["token_mixer", "jima", "cmm_rl"])
def test_any_method_learns_to_earn_more_from_a_step_0_and_resumes(
    method, run_training, tmp_path, monkeypatch
):
    def stops(reports, samples):  # a reward that ten steps are enough to learn
        return np.array([report.text.count(".") for report in reports], dtype=float)

    monkeypatch.setattr("medreport.training.loop.make_reward", lambda *args: stops)

    def train(name, settings, on_epoch_end=lambda history: None, start=None):
        config = toys.run_config(method, dropout=0.0, train=settings)
        return run_training(config, tmp_path / name, on_epoch_end=on_epoch_end, start=start)

    def stop(history):
        if history[-1]["epoch"] == 1:
            raise KeyboardInterrupt

    first = train("first", {"epochs": 1, "search": {"beam": 1}})
    settings = {"epochs": 2, "rewards": {"cider": 1.0}, "nll_weight": 0, "search": {"beam": 1}}
    whole = train("whole", settings, start=tmp_path / "first/model")
    assert [row["epoch"] for row in whole.rows] == [0, 1, 2]
    assert whole.start["val_bleu4"] == first.history[first.best_epoch - 1]["val_bleu4"]
    assert whole.history[-1]["sampled_reward"] > whole.history[0]["sampled_reward"]
    for name in (name for name in whole.weights if "running_" in name):  # it learns as it decodes
        assert whole.weights[name].equal(first.best_weights[name])
    with pytest.raises(KeyboardInterrupt):
        train("parts", settings, stop, tmp_path / "first/model")
    assert toys.untimed(train("parts", settings, start=tmp_path / "first/model").rows) == toys.untimed(
        whole.rows
    )


def test_a_reward_that_cannot_read_the_references_is_refused():
    with pytest.raises(MedreportError, match="finding_credit cannot be a reward here"):
        rewards(
            {"finding_credit": 1}, true=["The nuclei are crowded.", "Mitoses are rare."], written=["", ""]
        )
