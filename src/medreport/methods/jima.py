"""JIMA, Joint Imbalance Adaptation: a curriculum of three tasks, each with its own samples and module.

Equation numbers are the paper's. Where its algorithm box and eq. 3-8 disagree, the equations are followed.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Annotated

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from medreport.data.devices import send
from medreport.data.loader import Batch
from medreport.data.ranks import batch_mean
from medreport.data.vocabulary import PAD
from medreport.methods.base import Epoch, Losses, Method, Parts, TrainingData, nll, resumable
from medreport.metrics.clinical import example_f1
from medreport.metrics.objective import study_scores
from medreport.nn.decoders import CrossAttentionDecoder
from medreport.nn.layers import Dimensions, Encoder
from medreport.nn.state import State
from medreport.settings import Count, Natural, NonNegative, Range

TASKS = (1, 2, 3)
MIN_SCORE = 1e-6  # A lower score counts as zero. Smoothing keeps BLEU just above 0 even with no match.


@dataclass(frozen=True)
class JimaSettings(Dimensions):
    """JIMA's settings under `model`."""

    pretraining_epochs: Annotated[int, Range(2)] = 30  # `train.epochs` of curriculum follow them.
    # As in Table 5, that task trains on random samples.
    without_task: Annotated[int, Range(1, 3)] | None = None
    min_share: Annotated[float, Range(0.01, 1)] = 0.25  # The lower bound of c.
    alpha: NonNegative | None = None  # Task 2's learning rate. With null it is `train.lr`, the paper's β.
    max_memory_weights: Natural = 30_000_000  # A GRU as wide as the vocabulary has 6·V² weights.
    bottleneck: Count = 512  # The GRU is this wide if it would otherwise have more.


def next_share(share: float, previous_score: float, score: float, min_share: float) -> float:
    """Returns c(p_t), given c(p_t-1), p_t-1 and p_t (eq. 1). From a score of zero, the share stays."""
    change = (score - previous_score) / previous_score if previous_score > MIN_SCORE else 0.0
    return min(1.0, max(min_share, (1 - change) * share))


class Extractor(nn.Module):
    """The part of f_R (eq. 2) after the trunk, which task 2 trains even when the trunk is cached."""

    def __init__(self, patches: int, channels: int, dims: Dimensions) -> None:
        super().__init__()
        self.project = nn.Linear(channels, dims.width)
        self.place = nn.Parameter(0.5 * torch.randn(patches, dims.width))  # Positions tell left from right.
        self.dropout = nn.Dropout(dims.dropout)

    def forward(self, features: Tensor) -> Tensor:
        """Maps (images, patches, channels) features to (images, patches, width)."""
        return self.dropout(F.relu(self.project(features) + self.place))


class Generator(nn.Module):
    """The encoder-decoder Transformer f_T (eq. 3)."""

    def __init__(self, words: int, dims: Dimensions, pad: int = PAD) -> None:
        super().__init__()
        self.encoder = Encoder(dims)
        self.decoder = CrossAttentionDecoder(words, dims, pad)

    def start(self, x: Tensor, present: Tensor | None) -> State:
        """Encodes the (studies, patches, width) patches, and returns the decoder's state."""
        return self.decoder.start(self.encoder(x, present), present)

    def forward(self, state: State, tokens: Tensor) -> Tensor:
        """Returns log Q, the (rows, length, words) log-probabilities of the next tokens."""
        return self.decoder(state, tokens).float().log_softmax(-1)


class Memory(nn.Module):
    """The GRU f_M, which is as wide as the vocabulary or, past a size limit, narrow between projections."""

    def __init__(self, words: int, settings: JimaSettings) -> None:
        super().__init__()
        is_full_width = 6 * words**2 <= settings.max_memory_weights
        width = words if is_full_width else settings.bottleneck
        self.gru = nn.GRU(words, width, batch_first=True)  # Its input weights are the projection of Q.
        self.enter = nn.Identity() if is_full_width else nn.Sequential(nn.Linear(words, width), nn.Tanh())
        self.leave = nn.Identity() if is_full_width else nn.Linear(width, words)
        self.log_sigmoid = nn.LogSigmoid()

    def start(self, state: State, p: Tensor) -> State:
        """Adds the first hidden state, h_0 = P, to `state`, and returns it."""
        state.own[self] = self.enter(p)
        return state

    def forward(self, state: State, log_q: Tensor) -> Tensor:
        """Returns log K before it is normalised, in the shape of log Q."""
        with torch.autocast(log_q.device.type, enabled=False):  # cuDNN's GRU would take unscaled float16.
            h, last = self.gru(log_q.exp(), state.own[self].float()[None].contiguous())  # eq. 7
        state.own[self] = last[0]
        return log_q + self.log_sigmoid(self.leave(h))  # eq. 8


class Jima(Method):
    """A Transformer whose next-word probabilities a GRU reweighs, starting from the image's words."""

    Settings = JimaSettings
    without_labeller = "Trained without a labeller, so JIMA's task 1 has no curriculum."

    def __init__(self, settings: JimaSettings, parts: Parts) -> None:
        super().__init__(settings, parts)
        words = len(self.vocabulary)
        width = settings.width
        self.extractor = Extractor(self.vision.grid**2, self.vision.channels, settings)
        self.generator = Generator(words, settings, self.vocabulary.pad)
        self.predictor = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, words))  # f_H
        self.memory = Memory(words, settings)

    def encode_images(self, batch: Batch) -> tuple[Tensor, Tensor | None, Tensor]:
        """Returns the patches x of all a study's views (eq. 2), their mask, and the word logits P (eq. 5)."""
        x = self.extractor(self.vision(batch.images))
        return *batch.patches(x), self.predictor(batch.mean_of_views(x.mean(1)))

    def start(self, batch: Batch) -> State:
        """Returns the state of the generator and the memory after the images."""
        x, present, p = self.encode_images(batch)
        return self.memory.start(self.generator.start(x, present), p)

    def forward(self, state: State, tokens: Tensor) -> Tensor:
        """Returns the (rows, length, words) logits of K."""
        return self.memory(state, self.generator(state, tokens))

    def bag_of_words(self, tokens: Tensor) -> Tensor:
        """Returns y of eq. 6, which is (studies, words) and 1 where a report has the word."""
        y = torch.zeros(len(tokens), len(self.vocabulary), device=tokens.device).scatter_(1, tokens, 1.0)
        return y.index_fill_(1, send(self.vocabulary.specials, y.device), 0)

    def word_loss(self, p: Tensor, tokens: Tensor) -> Tensor:
        """Returns the binary cross-entropy of P against the words that each report has (eq. 6)."""
        return batch_mean(F.binary_cross_entropy_with_logits(p, self.bag_of_words(tokens), reduction="none"))

    def losses(self, batch: Batch, epoch: Epoch) -> Losses:
        """Returns the losses of pretraining: all three tasks on one batch, which move every module."""
        x, present, p = self.encode_images(batch)
        state = self.memory.start(self.generator.start(x, present), p)
        log_q = self.generator(state, batch.tokens[:, :-1])
        return {
            "task1": nll(log_q, batch.tokens, self.vocabulary.pad),  # eq. 4
            "task2": self.word_loss(p, batch.tokens),
            "task3": nll(self.memory(state, log_q), batch.tokens, self.vocabulary.pad),  # eq. 4 on K
        }

    def task_loss(self, task: int, batch: Batch) -> Tensor:
        """Returns one task's loss, which reaches only f_T for task 1, f_R and f_H for 2, and f_M for 3."""
        self.vision.train(task == 2)  # The other tasks must not move the trunk's running statistics.
        with torch.set_grad_enabled(task == 2):
            x, present, p = self.encode_images(batch)
        if task == 2:
            return self.word_loss(p, batch.tokens)
        with torch.set_grad_enabled(task == 1):
            state = self.generator.start(x, present)
            log_q = self.generator(state, batch.tokens[:, :-1])
        logits = log_q if task == 1 else self.memory(self.memory.start(state, p), log_q)
        return nll(logits, batch.tokens, self.vocabulary.pad)

    @resumable
    def steps(self, epoch: Epoch) -> Iterator[Losses]:
        """Yields the three tasks' losses in turn, each on a batch of its hardest samples (section 3.4)."""
        if epoch.pretraining:
            if epoch.number == epoch.total:
                self.select_hardest(epoch)  # This measures p_0. The first curriculum epoch measures p_1.
            yield from super().steps(epoch)
            return
        hardest = self.select_hardest(epoch)
        streams = [epoch.course.training.shuffled(epoch.rng, hardest.get(task)) for task in TASKS]
        for batches in zip(*streams, strict=True):
            for task, batch in zip(TASKS, batches, strict=True):
                yield {f"task{task}": self.task_loss(task, batch)}

    def select_hardest(self, epoch: Epoch) -> dict[int, np.ndarray]:
        """Updates each task's share c, and returns the indices of that share of its hardest samples.

        A task without a curriculum is left out.
        """
        samples = epoch.course.training.samples
        hardest = {}
        for task, scores in self.score_samples(epoch.course).items():
            name = f"task{task}"
            p = float(scores.mean())
            share, previous_p = epoch.memory.get(name, (1.0, p))
            is_ablated = task == self.settings.without_task and not epoch.pretraining
            share = 1.0 if is_ablated else next_share(share, previous_p, p, self.settings.min_share)
            epoch.memory[name] = (share, p)
            order = np.lexsort((epoch.rng.random(len(scores)), scores))  # Ties are broken at random.
            rows = order[: math.ceil(share * len(scores))]
            epoch.log[f"{name}_p"] = p
            if not is_ablated:
                hardest[task] = rows
                epoch.log[f"{name}_c"] = share
            if is_normal := [samples[row].normal for row in rows if samples[row].normal is not None]:
                epoch.log[f"{name}_abnormal_share"] = is_normal.count(False) / len(is_normal)
        return hardest

    @torch.no_grad()
    def score_samples(self, course: TrainingData) -> dict[int, np.ndarray]:
        """Returns each task's score of every training sample. These are the paper's difficulty measurers.

        Task 1 has label F1 if there is a labeller, task 2 has token F1, and task 3 has BLEU-4.
        """

        def score_batch(batch: Batch) -> list[list[float]]:
            if self.vision.settings.fine_tune:  # The trunk then runs once for both measures.
                batch = replace(batch, images=self.vision.trunk(batch.images))
            samples = [course.training.samples[row] for row in batch.rows]
            generated = [report.text for report in self.write(batch, course.search)]
            predicted_words = self.encode_images(batch)[2] > 0  # Their probability is above one half.
            true_words = self.bag_of_words(batch.tokens).bool()
            scores = [
                example_f1(true_words.cpu().numpy(), predicted_words.cpu().numpy()),
                study_scores("bleu4", [sample.references for sample in samples], generated, course.splitter),
            ]
            if course.findings:
                scores.append(example_f1(course.truth(samples), course.findings(generated)))
            return np.transpose(scores).tolist()

        self.eval()
        scores = np.transpose(
            course.training.map(score_batch, course.decode_batch, "Ranking", resumable=True)
        )
        self.train()
        return dict(zip((2, 3, 1), scores, strict=False))  # Task 1 comes last, since it may be missing.

    def learning_rates(self) -> dict[nn.Module, float]:
        """Returns α for task 2's modules, if it is set."""
        alpha = self.settings.alpha
        return {} if alpha is None else {self.extractor: alpha, self.predictor: alpha}

    @property
    def pretraining_epochs(self) -> int:
        """The number of epochs before the curriculum."""
        return self.settings.pretraining_epochs

    @classmethod
    def uses_labeller(cls, settings: JimaSettings) -> bool:
        """Returns true, since task 1 ranks the samples by label F1."""
        return True

    @classmethod
    def pretraining_settings(cls, settings: JimaSettings) -> JimaSettings:
        """Returns the settings with the curriculum's reset, so that the ablations share one pretraining."""
        return replace(settings, without_task=None, min_share=1.0)
