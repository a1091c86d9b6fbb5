"""Self-critical sequence training (Rennie et al., CVPR 2017), for any method that writes word by word."""

from collections.abc import Iterator

import numpy as np
import torch

from medreport.data.ranks import batch_mean, gathered
from medreport.data.samples import Batch
from medreport.data.vocabulary import PAD
from medreport.decoding.sampling import sample, writable
from medreport.decoding.search import Search
from medreport.methods.base import Epoch, Losses, Method, nll
from medreport.training.rewards import Reward


def self_critical_steps(model: Method, epoch: Epoch, reward: Reward, nll_weight: float) -> Iterator[Losses]:
    """Takes the place of the method's own `steps`."""
    samples, earned = epoch.course.training.samples, []
    for batch in epoch.course.training.shuffled(epoch.rng):
        losses, tokens = {}, batch.tokens
        if nll_weight:
            losses["report"] = nll_weight * nll(model.train()(model.start(batch), tokens[:, :-1]), tokens)
        _as_in_decoding(model)
        with torch.no_grad():
            drawn = sample(model, model.start(batch), len(batch.rows), model.vocabulary.max_length)
            reports = [*map(model.report, drawn.tolist()), *model.write(batch, Search(beam=1))]
        of_sample, of_greedy = np.split(reward(reports, 2 * [samples[row] for row in batch.rows]), 2)
        earned += of_sample.tolist()
        yield losses | {"self_critical": policy_loss(model, batch, drawn, of_sample - of_greedy)}
    epoch.log["sampled_reward"] = np.concatenate(gathered(earned)).mean()


def policy_loss(model: Method, batch: Batch, drawn: torch.Tensor, advantage: np.ndarray) -> torch.Tensor:
    """The mean over the drawn words of -A · log p."""
    words = drawn[:, 1:]
    log_p = writable(model(model.start(batch), drawn[:, :-1])).gather(2, words[:, :, None])[:, :, 0]
    log_p = log_p.masked_fill(words == PAD, 0)
    return batch_mean(-log_p.new_tensor(advantage)[:, None] * log_p, words != PAD)


def _as_in_decoding(model: Method) -> None:
    """log p must be that of the model which drew the words: no dropout, and no statistics of the batch."""
    for module in model.eval().modules():
        if isinstance(module, torch.nn.RNNBase):
            module.train()  # cuDNN has no backward pass otherwise
