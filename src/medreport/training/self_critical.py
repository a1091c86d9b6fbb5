"""Trains a token-by-token method on rewards, by self-critical sequence training or by GRPO.

A report's reward is a weighted sum of its scores. The model learns to make a sampled report likelier if that
earns more than a baseline. In self-critical training (Rennie et al., CVPR 2017) the baseline is the greedy
report's reward. In GRPO (Shao et al., 2024) it is the mean reward of several reports for the same study.
"""

import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from copy import deepcopy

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
from medreport.errors import MedreportError
from medreport.methods.base import Epoch, Losses, Method, Report, TrainingData, nll
from medreport.metrics.base import References, direction
from medreport.metrics.ngrams import Corpus
from medreport.metrics.objective import Objective
from medreport.metrics.protocols import StrictProtocol, with_splitter
from medreport.metrics.registry import get_metric
from medreport.nn.state import State
from medreport.training.config import TrainingConfig

_CHECKED_REFERENCES = 1000  # So many decide whether a reward can read the training reports.

Reward = Callable[[Sequence[Report], Sequence[Sample]], np.ndarray]  # It gives one value for each report.


def reward_steps(
    model: Method, epoch: Epoch, reward: Reward, config: TrainingConfig, reference: Method | None
) -> Iterator[Losses]:
    """Yields an epoch's losses in place of the method's own `steps`. It can resume in mid-epoch.

    `reference` is the starting model, if `config.kl_weight` holds the model near it.
    """
    loader = epoch.course.training
    tokenizer = model.vocabulary
    group_size = config.group_size
    epoch_rewards = epoch.notes.setdefault("earned", [])
    for batch in loader.shuffled(epoch.rng):
        losses = {}
        if config.nll_weight:
            logits = model.train()(model.start(batch), batch.tokens[:, :-1])
            losses["report"] = config.nll_weight * nll(logits, batch.tokens, tokenizer.pad)
        _set_decoding_mode(model)
        examples = [loader.samples[row] for row in batch.rows.repeat(group_size)]
        with torch.no_grad():
            state = _start_groups(model, batch, group_size)
            tokens = sample(model, state, len(examples), tokenizer.max_length, tokenizer)
            sampled = [model.report(row) for row in tokens[:, 1:].tolist()]
            greedy = model.write(batch, Search(beam=1)) if group_size == 1 else []
        earned = reward([*sampled, *greedy], examples + examples[: len(greedy)])
        rewards, greedy_rewards = np.split(earned, [len(sampled)])
        epoch_rewards += rewards.tolist()
        advantage = rewards - greedy_rewards if greedy else group_advantages(rewards, group_size)

        is_word = tokens[:, 1:] != tokenizer.pad
        log_p = token_log_probs(model, batch, tokens)
        losses["self_critical" if greedy else "grpo"] = policy_loss(log_p, is_word, advantage)
        if reference is not None:
            with torch.no_grad():
                reference_log_p = token_log_probs(reference, batch, tokens)
            losses["kl"] = config.kl_weight * kl_divergence(log_p, reference_log_p, is_word)
        yield losses
    epoch.log["sampled_reward"] = np.concatenate(all_gather(epoch_rewards)).mean()


def group_advantages(rewards: np.ndarray, group_size: int) -> np.ndarray:
    """Returns each reward less the mean of its study's, whose draws lie next to each other.

    The paper also divides by their spread. That would make the small cost of a
    wrong finding on a normal study count as much as the gain from a right one, and so teach silence.
    """
    groups = rewards.reshape(-1, group_size)
    return (groups - groups.mean(1, keepdims=True)).flatten()


def token_log_probs(model: Method, batch: Batch, tokens: Tensor) -> Tensor:
    """Returns the (draws, length - 1) log-probabilities with which tokens were sampled, and 0 at padding.

    `tokens` is (draws, length) and begins with the start token. Each study has equally many draws.
    """
    targets = tokens[:, 1:]
    state = _start_groups(model, batch, len(tokens) // len(batch.rows))
    log_p = sampling_log_probs(model(state, tokens[:, :-1]), model.vocabulary)
    return log_p.gather(2, targets[:, :, None])[:, :, 0].masked_fill(targets == model.vocabulary.pad, 0)


def policy_loss(log_p: Tensor, is_word: Tensor, advantage: np.ndarray) -> Tensor:
    """Returns the mean of -advantage · log p over the sampled tokens. `advantage` is (draws,).

    Each draw serves one update, so GRPO's clipped ratio is always 1, and has this same gradient.
    """
    return batch_mean(-send(advantage.astype(np.float32), log_p.device)[:, None] * log_p, is_word)


def kl_divergence(log_p: Tensor, reference_log_p: Tensor, is_word: Tensor) -> Tensor:
    """Returns GRPO's estimate of the KL divergence from the reference, as a mean over the sampled tokens."""
    log_ratio = reference_log_p - log_p
    return batch_mean(log_ratio.exp() - log_ratio - 1, is_word)


def frozen_copy(model: Method) -> Method:
    """Returns a copy of the model as it is now. The two share every weight that is not trained."""
    shared = {id(parameter): parameter for parameter in model.parameters() if not parameter.requires_grad}
    return deepcopy(model, shared).requires_grad_(False).eval()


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
        references = [example.references for example in data.training.samples[:_CHECKED_REFERENCES]]
        if reason := objective.metric.why_undefined(References(references, ())):
            raise MedreportError(f"{name} cannot be a reward here: {reason}.")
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


def _start_groups(model: Method, batch: Batch, group_size: int) -> State:
    """Returns the decoder's state with `group_size` rows for each study, whose images are encoded once."""
    state = model.start(batch)
    if group_size > 1:
        rows = send(np.arange(len(batch.rows)).repeat(group_size), batch.tokens.device)
        state.keep_studies(rows)
        state.keep_hypotheses(rows)
    return state


def _set_decoding_mode(model: Method) -> None:
    """Turns off dropout and batch statistics, so that log p is that of the model which sampled the tokens."""
    for module in model.eval().modules():
        if isinstance(module, torch.nn.RNNBase):
            module.train()  # cuDNN's recurrent layers have no backward pass in evaluation mode.
