from copy import deepcopy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from medreport.nn.speed import speed_up, top_k


@pytest.mark.parametrize("words", [4096, 5003])
def test_top_k_equals_pytorchs_wherever_the_best_words_lie(words):
    scores = torch.randn(4, 3, words, generator=torch.Generator().manual_seed(0))
    scores[0, :, -2:] += 9  # at the very end
    scores[1, :, 70:73] += 9  # all in one block
    scores[2, :, 3:] = -torch.inf
    for ours, theirs in zip(top_k(scores, 3), scores.topk(3), strict=True):
        assert torch.equal(ours, theirs)


def test_log_sigmoid_and_its_gradient_equal_pytorchs_and_stay_finite():
    layer = speed_up(nn.LogSigmoid())
    assert type(layer) is not nn.LogSigmoid
    x = torch.linspace(-79, 79, 5000, requires_grad=True)
    ours, theirs = layer(x), F.logsigmoid(x)
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in (ours, theirs)))
    torch.testing.assert_close(torch.func.grad(lambda x: layer(x).sum())(x), torch.sigmoid(-x))
    assert layer(x.detach() * 100).isfinite().all()


def test_log_sigmoid_has_its_second_derivative():
    layer, x = speed_up(nn.LogSigmoid()), torch.linspace(-9, 9, 5000)
    _, curvature = torch.autograd.functional.hvp(lambda x: layer(x).sum(), x, torch.ones(5000))
    torch.testing.assert_close(curvature, -torch.sigmoid(x) * torch.sigmoid(-x))


def results_and_gradients(layer, *inputs):
    inputs = [x.clone().requires_grad_() for x in inputs]
    results = layer(*inputs)
    results = results if isinstance(results, tuple) else (results,)
    loss = sum(result.sin().mean() for result in results)
    return [*results, *torch.autograd.grad(loss, [*inputs, *layer.parameters()])]


def assert_equals_stock(stock, *inputs):
    quick = speed_up(deepcopy(stock))
    assert type(quick) is not type(stock)
    pairs = zip(results_and_gradients(quick, *inputs), results_and_gradients(stock, *inputs), strict=True)
    for ours, theirs in pairs:  # Gradients are small, so each is judged against its own size.
        torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-5 * theirs.abs().max().item())


@pytest.mark.parametrize(
    ("options", "shape", "hidden"),
    [
        ({"batch_first": True}, (8, 12), (1, 8)),
        ({"batch_first": True}, (70, 1), (1, 70)),  # one step of decoding
        ({}, (12, 8), (1, 8)),
        ({}, (12, 8), None),
        ({}, (70,), (1,)),  # no batch
        ({"num_layers": 2}, (12, 8), (2, 8)),
        ({"bidirectional": True}, (12, 8), (2, 8)),
        ({"bias": False}, (12, 8), (1, 8)),
    ],
)
def test_a_gru_over_words_equals_pytorchs_with_its_gradients(options, shape, hidden):
    torch.manual_seed(0)
    first_state = [torch.randn(*hidden, 16)] if hidden else []
    assert_equals_stock(nn.GRU(5003, 16, **options), torch.rand(*shape, 5003), *first_state)


def test_a_gru_over_words_refuses_a_state_of_another_batch():
    with pytest.raises(RuntimeError, match="Expected hidden size"):
        speed_up(nn.GRU(5003, 16, batch_first=True))(torch.rand(1, 70, 5003), torch.rand(1, 8, 16))


def test_an_output_layer_over_words_equals_pytorchs_with_its_gradients():
    torch.manual_seed(0)
    assert_equals_stock(nn.Linear(48, 5003), torch.randn(8, 12, 48))
