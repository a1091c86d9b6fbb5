from copy import deepcopy

import pytest
import torch
import toys

from medreport.training.config import TrainingConfig
from medreport.training.optimizer import Adam, Updater, lr_factor, make_optimizer


@pytest.mark.parametrize(
    ("settings", "scheduler"),
    [
        (TrainingConfig(), lambda o: torch.optim.lr_scheduler.StepLR(o, 20, 0.1)),
        (
            TrainingConfig(decay=0.8, decay_stages=None),
            lambda o: torch.optim.lr_scheduler.ExponentialLR(o, 0.8),
        ),
        (TrainingConfig(schedule="cosine"), lambda o: torch.optim.lr_scheduler.CosineAnnealingLR(o, 60)),
    ],
)
def test_schedules_equal_pytorchs(settings, scheduler):
    optimizer = Adam([torch.nn.Parameter(torch.zeros(1))], lr=1.0)
    schedule = scheduler(optimizer)
    for epoch in range(1, 61):
        assert lr_factor(epoch, 60, settings) == pytest.approx(schedule.get_last_lr()[0])
        optimizer.step()
        schedule.step()


def test_each_module_gets_its_own_rate():
    model = toys.build("jima", trunk={"fine_tune": True}, alpha=0.4)
    groups = make_optimizer(model, TrainingConfig(lr=0.1, trunk_lr=0.2)).param_groups
    rates = {parameter: group["lr"] for group in groups for parameter in group["params"]}
    assert {(name.split(".")[0], rates[p]) for name, p in model.named_parameters()} == {
        ("vision", 0.2), ("extractor", 0.4), ("predictor", 0.4), ("generator", 0.1), ("memory", 0.1),
    }  # fmt: skip


def test_token_mixers_convolution_can_take_the_trunks_rate():
    model = toys.build(convolution_lr=0.2)
    groups = make_optimizer(model, TrainingConfig(lr=0.1)).param_groups
    (slow,) = (group["params"] for group in groups if group["lr"] == 0.2)
    assert set(slow) == set(model.image_encoder.convolution.parameters())


def test_dcls_attention_to_the_graph_can_learn_more_slowly_than_the_rest():
    model = toys.build("dcl", graph_attention_lr=0.01)
    groups = make_optimizer(model, TrainingConfig(lr=0.1)).param_groups
    (slow,) = (group["params"] for group in groups if group["lr"] == 0.01)
    assert set(slow) == set(model.encoders.blocks.parameters())


def test_steps_equal_those_of_adam_with_clipped_values_written_plainly():
    model = toys.build("r2gen")
    plain = deepcopy(model)
    config = TrainingConfig(lr=0.01, optimizer="adam", weight_decay=0.01, clip_value=0.002)
    updater = Updater(model, config, torch.device("cpu"))
    optimizer = torch.optim.Adam(plain.parameters(), lr=0.01, weight_decay=0.01, amsgrad=True)
    for seed in range(3):
        batch = toys.batch(seed=seed)
        updater.update(model.losses(batch, None)["report"])
        optimizer.zero_grad()
        plain.losses(batch, None)["report"].backward()
        assert plain.head.weight.grad.abs().max() > 0.002
        for parameter in plain.parameters():
            if parameter.grad is not None:
                parameter.grad.clamp_(-0.002, 0.002)
        optimizer.step()
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), atol=1e-4, rtol=0)
