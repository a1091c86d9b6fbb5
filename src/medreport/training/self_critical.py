"""Self-critical sequence training (Rennie et al., CVPR 2017), for any method that writes word by word."""

from collections.abc import Iterator

import numpy as np
import torch

from medreport.data.devices import send
from medreport.data.ranks import all_gather, batch_mean
from medreport.data.samples import Batch
from medreport.decoding.sampling import sample, writable
from medreport.decoding.search import Search
from medreport.methods.base import Epoch, Losses, Method, nll
from medreport.training.rewards import Reward


def self_critical_steps(model: Method, epoch: Epoch, reward: Reward, nll_weight: float) -> Iterator[Losses]:
    """Takes the place of the method's own `steps`, and is `resumable`."""
    samples, tokenizer = epoch.course.training.samples, model.vocabulary
    earned = epoch.notes.setdefault("earned", [])
    for batch in epoch.course.training.shuffled(epoch.rng):
        losses, tokens = {}, batch.tokens
        if nll_weight:
            logits = model.train()(model.start(batch), tokens[:, :-1])
            losses["report"] = nll_weight * nll(logits, tokens, tokenizer.pad)
        _as_in_decoding(model)
        with torch.no_grad():
            drawn = sample(model, model.start(batch), len(batch.rows), tokenizer.max_length, tokenizer)
            reports = [*map(model.report, drawn[:, 1:].tolist()), *model.write(batch, Search(beam=1))]
        of_sample, of_greedy = np.split(reward(reports, 2 * [samples[row] for row in batch.rows]), 2)
        earned += of_sample.tolist()
        yield losses | {"self_critical": policy_loss(model, batch, drawn, of_sample - of_greedy)}
    epoch.log["sampled_reward"] = np.concatenate(all_gather(earned)).mean()


def policy_loss(model: Method, batch: Batch, drawn: torch.Tensor, advantage: np.ndarray) -> torch.Tensor:
    """The mean over the drawn words of -A · log p."""
    words, counted = drawn[:, 1:], drawn[:, 1:] != model.vocabulary.pad
    log_p = writable(model(model.start(batch), drawn[:, :-1]), model.vocabulary)
    log_p = log_p.gather(2, words[:, :, None])[:, :, 0].masked_fill(~counted, 0)
    return batch_mean(-send(advantage.astype(np.float32), log_p.device)[:, None] * log_p, counted)


def _as_in_decoding(model: Method) -> None:
    """log p must be that of the model which drew the words: no dropout, and no statistics of the batch."""
    for module in model.eval().modules():
        if isinstance(module, torch.nn.RNNBase):
            module.train()  # cuDNN has no backward pass otherwise
