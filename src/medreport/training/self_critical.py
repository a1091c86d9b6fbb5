"""Implements self-critical sequence training (Rennie et al., CVPR 2017) for any token-by-token method.

A report's reward is a weighted sum of its scores. The model learns to make a sampled report likelier if that
earns more than the greedy report does.
"""

import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from medreport.data.devices import send
from medreport.data.loader import Batch, Sample
from medreport.data.ranks import all_gather, batch_mean
from medreport.data.sentences import sentence_case
from medreport.data.vocabulary import Tokenizer
from medreport.decoding.config import Search
from medreport.decoding.sampling import sample, sampling_log_probs
from medreport.methods.base import Epoch, Losses, Method, Report, TrainingData, nll
from medreport.metrics.base import References, direction
from medreport.metrics.ngrams import Corpus
from medreport.metrics.objective import Objective
from medreport.metrics.protocols import StrictProtocol, with_splitter
from medreport.metrics.registry import get_metric

Reward = Callable[[Sequence[Report], Sequence[Sample]], np.ndarray]  # It gives one value for each report.


def self_critical_steps(model: Method, epoch: Epoch, reward: Reward, nll_weight: float) -> Iterator[Losses]:
    """Yields an epoch's losses in place of the method's own `steps`. It can resume in mid-epoch."""
    loader = epoch.course.training
    tokenizer = model.vocabulary
    epoch_rewards = epoch.notes.setdefault("earned", [])
    for batch in loader.shuffled(epoch.rng):
        losses = {}
        if nll_weight:
            logits = model.train()(model.start(batch), batch.tokens[:, :-1])
            losses["report"] = nll_weight * nll(logits, batch.tokens, tokenizer.pad)
        _set_decoding_mode(model)
        with torch.no_grad():
            tokens = sample(model, model.start(batch), len(batch.rows), tokenizer.max_length, tokenizer)
            sampled = [model.report(row) for row in tokens[:, 1:].tolist()]
            greedy = model.write(batch, Search(beam=1))
        examples = [loader.samples[row] for row in batch.rows]
        sampled_rewards, greedy_rewards = np.split(reward([*sampled, *greedy], examples + examples), 2)
        epoch_rewards += sampled_rewards.tolist()
        losses["self_critical"] = policy_loss(model, batch, tokens, sampled_rewards - greedy_rewards)
        yield losses
    epoch.log["sampled_reward"] = np.concatenate(all_gather(epoch_rewards)).mean()


def policy_loss(model: Method, batch: Batch, tokens: Tensor, advantage: np.ndarray) -> Tensor:
    """Returns the mean of -advantage · log p over the sampled tokens.

    `tokens` is (studies, length) and begins with the start token. `advantage` is (studies,).
    """
    targets = tokens[:, 1:]
    mask = targets != model.vocabulary.pad
    log_p = sampling_log_probs(model(model.start(batch), tokens[:, :-1]), model.vocabulary)
    log_p = log_p.gather(2, targets[:, :, None])[:, :, 0].masked_fill(~mask, 0)
    return batch_mean(-send(advantage.astype(np.float32), log_p.device)[:, None] * log_p, mask)


def make_reward(weights: Mapping[str, float], tokenizer: Tokenizer, data: TrainingData) -> Reward:
    """Returns the reward that sums the named metrics by their weights. One that is better low is negated."""
    terms = [
        (weight * direction(get_metric(name)), _metric_reward(name, tokenizer, data))
        for name, weight in weights.items()
    ]

    def weighted_sum(reports: Sequence[Report], samples: Sequence[Sample]) -> np.ndarray:
        return np.sum([weight * reward(reports, samples) for weight, reward in terms], axis=0)

    return weighted_sum


def check_metrics_available(names: Collection[str]) -> None:
    """Raises `MedreportError` if one of the named metrics is unknown, or lacks a package that it needs."""
    for name in names:
        get_metric(name).check()


def _metric_reward(name: str, tokenizer: Tokenizer, data: TrainingData) -> Reward:
    """Returns the reward that is one metric's score of each report."""
    objective = Objective(
        name, data.training.device, data.findings, with_splitter(StrictProtocol(), data.splitter)
    )
    if objective.metric.as_written:
        return _text_reward(objective)
    return _word_overlap_reward(objective, tokenizer, data.training.samples)


def _text_reward(objective: Objective) -> Reward:
    """Returns a reward that compares a report, as a person would read it, with the original references."""

    def reward(reports: Sequence[Report], samples: Sequence[Sample]) -> np.ndarray:
        texts = [sentence_case(report.text) for report in reports]
        references = [example.references for example in samples]
        if not objective.metric.needs_labeller:
            references = [study_references[:1] for study_references in references]
        if objective.metric.case_sensitive:  # A model with a lower-case vocabulary cannot generate "PICC".
            references = [[sentence_case(text.lower()) for text in study] for study in references]
        return objective.study_scores(texts, References(references, texts))

    return reward


def _word_overlap_reward(objective: Objective, tokenizer: Tokenizer, corpus: Sequence[Sample]) -> Reward:
    """Returns a reward that compares a report's words with those of the tokenised reference."""

    def references_of(samples: Sequence[Sample]) -> list[list[str]]:
        return [
            [
                _mark_ends(
                    objective, tokenizer.decode(example.tokens), cut_off=example.tokens[-1] != tokenizer.end
                )
            ]
            for example in samples
        ]

    # CIDEr's document frequencies come from the whole training set, since a batch has too few reports.
    documents = Corpus(references_of(corpus), ())

    def reward(reports: Sequence[Report], samples: Sequence[Sample]) -> np.ndarray:
        texts = [_mark_ends(objective, report.text, cut_off=report.cut_off) for report in reports]
        return objective.study_scores(texts, References(references_of(samples), texts, documents=documents))

    return reward


def _mark_ends(objective: Objective, text: str, *, cut_off: bool) -> str:
    """Returns a report's words, with one more for each full stop and for the report's end.

    Ends that earned no reward would be unlearnt.
    """
    words = objective.protocol.prediction(re.sub(r"\.(?!\d)|。", " fullstop ", text)).split()
    return " ".join(words if cut_off else [*words, "theend"])


def _set_decoding_mode(model: Method) -> None:
    """Turns off dropout and batch statistics, so that log p is that of the model which sampled the tokens."""
    for module in model.eval().modules():
        if isinstance(module, torch.nn.RNNBase):
            module.train()  # cuDNN's recurrent layers have no backward pass in evaluation mode.
