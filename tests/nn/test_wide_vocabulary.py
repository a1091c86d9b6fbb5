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
    assert layer(x.detach() * 100).isfinite().all()
