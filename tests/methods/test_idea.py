"""docs/new-method.md: its example of Token-Mixer plus one loss, and the signatures that it gives."""

import inspect
import re
from collections import Counter
from pathlib import Path

import pytest
import torch
import toys

from medreport.errors import MedreportError
from medreport.methods.base import Method
from medreport.methods.token_mixer import ImageEncoder, StructuredTextEncoder, TokenMixer
from medreport.training.train import train

PAGE = (Path(__file__).parents[2] / "docs/new-method.md").read_text(encoding="utf-8")
EXAMPLE = re.findall(r"```python\n(.*?)```", PAGE, re.S)[0]


@pytest.fixture
def fit(phantoms, tmp_path):
    def call(name, code=None, epochs=4, **settings):
        method = "token_mixer"
        if code:
            (tmp_path / f"{name}.py").write_text(code)
            method = f"{tmp_path / name}.py:Aligned"
        config = toys.run_config(method, train={"epochs": epochs, "patience": 1.0}, layers=1, **settings)
        return train(config, 0, *phantoms, tmp_path / name / "model", toys.workplace(tmp_path / name))

    return call


def test_the_example_is_short_and_its_loss_has_a_curve_that_falls(fit):
    assert len(EXAMPLE.splitlines()) < 30
    history = fit("aligned", EXAMPLE, align_weight=1.0).history
    assert history[-1]["loss_align"] < history[0]["loss_align"]
    assert {"loss_v", "loss_t"} < history[0].keys()


def test_with_a_weight_of_zero_it_is_token_mixer_to_the_bit(fit):
    torch.testing.assert_close(
        fit("aligned", EXAMPLE, align_weight=0.0).weights, fit("parent").weights, rtol=0, atol=0
    )


@pytest.mark.parametrize("objective", ["algorithm_1", "v"])
def test_each_encoder_runs_once_a_step(fit, objective):
    calls = Counter()

    def count(module, inputs):
        calls[type(module)] += module.training

    with torch.nn.modules.module.register_module_forward_pre_hook(count):
        fit("aligned", EXAMPLE, epochs=1, objective=objective)
    steps = next(number for kind, number in calls.items() if kind.__name__ == "Aligned")
    assert calls[ImageEncoder] == calls[StructuredTextEncoder] == steps > 0


def test_a_subclass_that_also_changes_the_tokens_is_trained_on_those(fit):
    zeroed = "\n    def image_tokens(self, batch):\n        return 0 * super().image_tokens(batch)\n"
    (row,) = fit("zeroed", EXAMPLE + zeroed, epochs=1, align_weight=1.0).history
    assert row["loss_align"] == 1  # A vector of zeros has a cosine of 0 with any other.


def test_a_loss_that_is_not_one_number_is_refused_by_name(fit):
    with pytest.raises(MedreportError, match="'align' must be a tensor of one number"):
        fit("unreduced", EXAMPLE.replace(".mean()", ""))


def test_a_further_loss_cannot_replace_one_of_the_papers(fit):
    with pytest.raises(MedreportError, match="has a loss named 'v'"):
        fit("clash", EXAMPLE.replace('"align"', '"v"'))


def test_the_page_gives_the_arguments_of_every_hook():
    documented = dict(re.findall(r"`(\w+)\(([^`]*)\) -> [^`]+`", PAGE))
    hooks = {name for name in vars(Method) if callable(getattr(Method, name)) and not name.startswith("_")}
    derived = {"Settings", "is_autoregressive", "can_draw", "has_objective", "has_classifier"}
    assert documented.keys() == (hooks - derived) | {"further_losses", "image_tokens", "text_tokens"}
    for name, arguments in documented.items():
        parameters = [
            each for each in inspect.signature(getattr(TokenMixer, name)).parameters if each != "self"
        ]
        assert re.findall(r"(\w+): ", arguments) == parameters
