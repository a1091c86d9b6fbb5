"""Measures how likely a model finds each study's reference, given its own images and other patients'."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import TypeVar

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from torch import Tensor

from medreport.data.loader import Batch, Loader
from medreport.data.vocabulary import Vocabulary, split_words
from medreport.methods.base import Method
from medreport.stats.bootstrap import Resampler

T = TypeVar("T")
IMAGE_SHUFFLES = 4  # Each reference is also scored with the images of this many other studies.
_MAX_BATCH_LOGITS = 2**26
_TIE_NATS = 1e-3  # Rounding can part two equal log-likelihoods by less than this.


def likelihoods(model: Method, loader: Loader, ids: Sequence[str], patients: Sequence[str]) -> pd.DataFrame:
    """Returns a row for each study, with the columns that `metrics/likelihood.py` scores.

    `image_gain` is the mean rise in -log p when another patient's images replace the study's own.
    `image_match` is the share of those replacements that raise it, with a tie counting as half.
    """
    nll = reference_nll(model, loader, loader.batch_size)
    patient_ids = np.array(patients)
    gains = pd.DataFrame(index=range(len(loader.samples)))
    for number, (donors, shuffled) in enumerate(shuffle_images(loader, ids, IMAGE_SHUFFLES)):
        gain = reference_nll(model, shuffled, loader.batch_size) - nll
        gain = np.where(abs(gain) < _TIE_NATS, 0, gain)
        gains[number] = np.where(patient_ids[donors] == patient_ids, np.nan, gain)
    return pd.DataFrame(
        {
            "reference_nats": nll,
            "reference_words": reference_word_counts(model, loader),
            "image_gain": gains.mean(axis=1).fillna(0).to_numpy(),
            "image_match": ((np.sign(gains) + 1) / 2).mean(axis=1).fillna(0.5).to_numpy(),
        }
    )


def reference_nll(model: Method, loader: Loader, batch_size: int) -> np.ndarray:
    """Returns -log p of each sample's reference report, in nats."""

    def summed_nll(logits: Tensor, targets: Tensor) -> list[float]:
        losses = F.cross_entropy(
            logits.float().flatten(0, 1), targets.flatten(), ignore_index=loader.pad, reduction="none"
        )
        return losses.view_as(targets).sum(1).tolist()

    return np.array(map_teacher_forced(model, loader, batch_size, summed_nll))


def reference_word_counts(model: Method, loader: Loader) -> np.ndarray:
    """Returns the number of words in each sample's reference, however the model's tokenizer splits them.

    Full stops and the end token count as words.
    """
    tokenizer = model.vocabulary
    if isinstance(tokenizer, Vocabulary):
        return np.array([len(sample.tokens) - 1 for sample in loader.samples])
    counts = []
    for sample in loader.samples:
        count = len(split_words(tokenizer.decode(sample.tokens.tolist())))
        counts.append(count + 1 if sample.tokens[-1] == tokenizer.end else count)
    return np.array(counts)


@torch.no_grad()
def map_teacher_forced(
    model: Method, loader: Loader, batch_size: int, function: Callable[[Tensor, Tensor], list[T]]
) -> list[T]:
    """Runs the model on each reference with teacher forcing, and returns `function`'s value for each sample.

    `function` takes (studies, length, vocabulary) logits and (studies, length) target tokens. To save memory,
    references of similar length are batched together, and a large vocabulary makes the batches smaller.
    """

    def run_batch(batch: Batch) -> list[T]:
        logits = model(model.start(batch), batch.tokens[:, :-1])
        return function(logits, batch.tokens[:, 1:])

    logits_per_study = len(model.vocabulary) * model.vocabulary.max_length
    batch_size = max(1, min(batch_size, _MAX_BATCH_LOGITS // logits_per_study))
    by_length = np.argsort([len(sample.tokens) for sample in loader.samples], kind="stable")
    values = replace(loader, samples=[loader.samples[row] for row in by_length]).map(
        run_batch, batch_size, "Likelihoods"
    )
    return [values[index] for index in np.argsort(by_length)]


def shuffle_images(loader: Loader, ids: Sequence[str], count: int) -> Iterator[tuple[np.ndarray, Loader]]:
    """Yields `count` shuffles of the images among the studies, which keep their references and context.

    A shuffle is the index of the study whose images each study gets, and a loader with those images. It
    depends only on the set of `ids`, so every model meets the same images, in whatever order the studies lie.
    """
    samples = loader.samples
    by_id = np.argsort(ids)
    for permutation in Resampler(0, seed=0).shuffles(len(samples), count):
        donors = by_id[permutation][np.argsort(by_id)]
        shuffled = [
            sample._replace(images=samples[donor].images)
            for sample, donor in zip(samples, donors, strict=True)
        ]
        yield donors, replace(loader, samples=shuffled)
