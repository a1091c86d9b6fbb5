"""The prediction step: a model's report for each study."""

import time
from pathlib import Path

import pandas as pd
import torch
from tqdm import tqdm

from medreport.data.samples import Batch, Views
from medreport.decoding.search import Search
from medreport.methods.base import Method
from medreport.training.inputs import loader_for
from medreport.training.likelihood import likelihoods


@torch.no_grad()
def predict(
    model: Method,
    studies: pd.DataFrame,
    views: Views,
    search: Search,
    cache: Path,
    batch_size: int,
    *,
    likelihood: bool = False,
) -> pd.DataFrame:
    """`id`, `reference`, `prediction`, `cut_off` and, if the model `searches_plainly`, `teacher_forced`.

    With `likelihood`, such a model's table also has the columns of the likelihood metrics.
    `attrs["seconds"]` is the time that writing took, from features or pixels in memory.
    """
    batches = loader_for(model.eval(), studies, views, cache, batch_size, training=False)
    word_by_word = searches_plainly(type(model))
    reports, forced, seconds = [], [], 0.0
    for batch in tqdm(batches.in_order(), "Predicting", len(batches), leave=False, disable=None, delay=2):
        started = time.perf_counter()
        reports += model.write(batch, search)
        seconds += time.perf_counter() - started
        if word_by_word:
            forced += teacher_forced(model, batch)
    table = pd.DataFrame(reports, columns=["prediction", "cut_off"])
    table.insert(0, "id", list(studies["id"]))
    table.insert(1, "reference", [list(sample.references) for sample in batches.samples])
    if likelihood and word_by_word:
        table = table.join(likelihoods(model, batches, list(studies["id"]), list(studies["patient"])))
    table.attrs["seconds"] = seconds
    return table.assign(teacher_forced=forced) if word_by_word else table


def searches_plainly(method: type[Method]) -> bool:
    """Whether it writes what its own probabilities favour, so that they can be set against its reports."""
    return method.writes_word_by_word() and method.write is Method.write


def teacher_forced(model: Method, batch: Batch) -> list[str]:
    """The likeliest word at each position, given the true words before it."""
    tokenizer, logits = model.vocabulary, model(model.start(batch), batch.tokens[:, :-1])
    logits[:, :, tokenizer.never_written] = -torch.inf  # as in the search: the two differ by the prefix alone
    words = logits.argmax(-1).masked_fill(batch.tokens[:, 1:] == tokenizer.pad, tokenizer.pad)
    return [tokenizer.decode(row) for row in words.tolist()]
