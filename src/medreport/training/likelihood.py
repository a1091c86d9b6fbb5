"""How likely a model finds each study's reference, given its own images and given other patients'."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F

from medreport.data.samples import Batch, Loader
from medreport.data.vocabulary import Vocabulary
from medreport.data.words import split_words
from medreport.methods.base import Method
from medreport.metrics.resampling import Resampler

OTHERS = 4  # studies whose images each reference is also read with
_TIE = 1e-3  # nats; rounding can part two equal likelihoods by less


@torch.no_grad()
def nats(model: Method, loader: Loader, batch_size: int) -> np.ndarray:
    """-log p of each sample's report, by teacher forcing."""

    def of(batch: Batch) -> list[float]:
        logits, words = model(model.start(batch), batch.tokens[:, :-1]), batch.tokens[:, 1:]
        losses = F.cross_entropy(logits.float().mT, words, ignore_index=loader.pad, reduction="none")
        return losses.sum(1).tolist()

    return np.array(loader.map(of, batch_size))


def words(model: Method, loader: Loader) -> np.ndarray:
    """In each sample's report, with its full stops and its end, however the tokenizer cuts them."""
    tokenizer, reports = model.vocabulary, [sample.tokens for sample in loader.samples]
    if isinstance(tokenizer, Vocabulary):
        return np.array([len(tokens) - 1 for tokens in reports])
    return np.array(
        [len(split_words(tokenizer.decode(t.tolist()))) + (t[-1] == tokenizer.end) for t in reports]
    )


def likelihoods(model: Method, loader: Loader, ids: Sequence[str], patients: Sequence[str]) -> pd.DataFrame:
    """The columns that `metrics/likelihood.py` scores. Every model meets the same other images."""
    own, samples = nats(model, loader, loader.batch_size), loader.samples
    by_id, patient, gains = np.argsort(ids), np.array(patients), {}
    for number, order in enumerate(Resampler(0, seed=0).shuffles(len(samples), OTHERS)):
        others = by_id[order][np.argsort(by_id)]
        mixed = [
            s._replace(images=samples[at].images).given(s.context)
            for s, at in zip(samples, others, strict=True)
        ]
        gain = nats(model, replace(loader, samples=mixed), loader.batch_size) - own
        gains[number] = np.where(patient[others] == patient, np.nan, np.where(abs(gain) < _TIE, 0, gain))
    table = pd.DataFrame(gains, range(len(samples)), dtype=float)
    columns = {"reference_nats": own, "reference_words": words(model, loader)}
    columns["image_gain"] = table.mean(axis=1).fillna(0).to_numpy()
    columns["image_match"] = ((np.sign(table) + 1) / 2).mean(axis=1).fillna(0.5).to_numpy()
    return pd.DataFrame(columns)
