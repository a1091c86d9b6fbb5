"""GRPO, against its equations written plainly (Shao et al., 2024), without dividing by the spread."""

import statistics
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import toys

from medreport.data.vocabulary import END, PAD
from medreport.methods.registry import get_method, method_names
from medreport.metrics.objective import study_scores
from medreport.training import self_critical
from medreport.training.config import TrainingConfig
from medreport.training.self_critical import frozen_copy, reward_steps

WORD_BY_WORD = [name for name in method_names() if get_method(name).is_autoregressive()]


def one_step(model, batch, reward, reference=None, **settings):
    loader = SimpleNamespace(samples=list(range(len(batch.rows))), shuffled=lambda rng: [batch])
    epoch = SimpleNamespace(course=SimpleNamespace(training=loader), rng=None, notes={}, log={})
    config = TrainingConfig(nll_weight=0, **settings)
    return next(reward_steps(model, epoch, reward, config, reference))


def gradients(loss, model):
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return torch.autograd.grad(loss, parameters, materialize_grads=True)


def test_its_gradient_is_that_of_the_papers_clipped_objective(monkeypatch):
    model, batch = toys.build("rrg"), toys.batch(2, views=[2, 1])
    reference = frozen_copy(toys.build("rrg", seed=1))
    drawn, rewards = toys.batch(6, seed=5).tokens, [0.1, 0.7, 0.4, 3.0, 3.0, 3.0]
    monkeypatch.setattr(self_critical, "sample", lambda *_: drawn)

    def reward(reports, studies):
        assert studies == [0, 0, 0, 1, 1, 1]
        return np.array(rewards)

    losses = one_step(model, batch, reward, reference, group_size=3, kl_weight=0.2)

    def probability(policy, study, tokens, place):
        e = policy(policy.start(toys.alone(batch, study)), tokens[None, : place + 1])[0, -1].exp()
        return e[tokens[place + 1]] / (e[END] + e[4:].sum())

    terms = []
    for row, place in (drawn[:, 1:] != PAD).nonzero().tolist():
        study = row // 3
        group = rewards[3 * study : 3 * study + 3]
        advantage = rewards[row] - statistics.mean(group)
        p, p_reference = (probability(policy, study, drawn[row], place) for policy in (model, reference))
        ratio = p / p.detach()
        kl = p_reference / p - torch.log(p_reference / p) - 1
        terms.append(torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage) - 0.2 * kl)
    expected = gradients(-sum(terms) / len(terms), model)
    torch.testing.assert_close(gradients(sum(losses.values()), model), expected, atol=1e-5, rtol=1e-3)
    assert losses["kl"] > 0


@pytest.mark.parametrize("method", WORD_BY_WORD)
def test_a_groups_draws_have_the_probabilities_of_their_own_study(method):
    model, batch = toys.build(method), toys.batch(2, views=[2, 1])
    drawn = toys.batch(4, seed=5).tokens
    with torch.no_grad():
        together = self_critical.token_log_probs(model, batch, drawn)
        for row in range(4):
            alone = self_critical.token_log_probs(model, toys.alone(batch, row // 2), drawn[None, row])
            torch.testing.assert_close(together[None, row], alone, atol=1e-4, rtol=1e-4)

    def length(reports, _):
        return np.array([len(report.text) for report in reports], dtype=float)

    losses = one_step(model, batch, length, frozen_copy(model), group_size=4, kl_weight=1.0)
    assert losses["kl"].item() == pytest.approx(0, abs=1e-6)
    assert any(gradient.any() for gradient in gradients(losses["grpo"], model))


def test_it_earns_more_the_kl_term_holds_it_back_and_a_resume_keeps_the_reference(
    run_training, tmp_path, monkeypatch
):
    def stops(reports, samples):
        return np.array([report.text.count(".") for report in reports], dtype=float)

    def stop(history):
        if history[-1]["epoch"] == 1:
            raise KeyboardInterrupt

    def train(name, on_epoch_end=lambda history: None, **settings):
        settings = {"epochs": 2, "search": {"beam": 1}, "nll_weight": 0} | settings
        config = toys.run_config("rrg", dropout=0.0, train=settings)
        start = tmp_path / "first/model" if "rewards" in settings else None
        return run_training(config, tmp_path / name, on_epoch_end=on_epoch_end, start=start).history

    monkeypatch.setattr("medreport.training.loop.make_reward", lambda *args: stops)
    train("first", epochs=1)
    grpo = {"rewards": {"cider": 1.0}, "group_size": 4}
    free, held = train("free", **grpo), train("held", **grpo, kl_weight=10.0)
    assert free[-1]["sampled_reward"] > max(free[0]["sampled_reward"], held[-1]["sampled_reward"])
    assert {"val_false_findings", "val_distinct"} <= set(held[-1])
    with pytest.raises(KeyboardInterrupt):
        train("parts", stop, **grpo, kl_weight=10.0)
    assert train("parts", **grpo, kl_weight=10.0)[-1]["loss_kl"] == pytest.approx(held[-1]["loss_kl"])


@pytest.mark.parametrize(
    ("reference", "report", "credit"),
    [
        ("The lungs are clear.", "The lungs are clear.", 0),
        ("Cardiomegaly.", "The lungs are clear.", 0),
        ("Cardiomegaly.", "The heart is enlarged.", 0.75),
        ("Cardiomegaly.", "Cardiomegaly. There is a pneumothorax.", 0.5),
        ("The lungs are clear.", "There is a pneumothorax.", -0.25),
        ("The lungs are clear.", "There may be a pneumothorax.", -0.125),
    ],
)
def test_finding_credit_pays_for_right_findings_and_never_for_silence(reference, report, credit):
    assert study_scores("finding_credit", [[reference]], [report]) == pytest.approx([credit])
