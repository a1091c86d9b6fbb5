"""Generates a model's report for each study of a table, as the predictions that are then scored."""

import time
from functools import partial
from pathlib import Path

import pandas as pd
import torch
from torch import Tensor

from medreport.data.context import OTHER_IMAGES, PRIOR_COPY, PRIOR_REPORT, with_priors
from medreport.data.loader import Loader
from medreport.data.views import Views
from medreport.data.vocabulary import Tokenizer
from medreport.decoding.config import Search
from medreport.methods.base import Method, Report
from medreport.metrics.probabilities import PROBABILITIES
from medreport.progress import progress
from medreport.training.likelihood import likelihoods, map_teacher_forced, shuffle_images
from medreport.training.loaders import make_model_loader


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
    context_floors: bool = True,
) -> pd.DataFrame:
    """Returns a table with each study's `id`, `reference`, `prediction` and `cut_off`.

    Some models add further columns:
    - One that gives its findings' probabilities adds `probabilities`.
    - One that uses the default search, unless it is a pool, adds `teacher_forced`, and with `likelihood`
      the columns of the likelihood metrics.
    - One that reads context adds `context_floors`: its report for `other_images`, and any `prior_copy`.

    `attrs["seconds"]` is the time that generating took, from features or pixels in memory.
    """
    loader = make_model_loader(model.eval(), studies, views, cache, batch_size, training=False)
    ids = list(studies["id"])
    reports, seconds = _generate_timed(model, loader, search, "Predicting")
    table = pd.DataFrame(
        {
            "id": ids,
            "reference": [list(sample.references) for sample in loader.samples],
            "prediction": [report.text for report in reports],
            "cut_off": [report.cut_off for report in reports],
        }
    )
    if any(report.findings for report in reports):
        table[PROBABILITIES] = [dict(report.findings) for report in reports]
    if uses_default_search(type(model)) and not model.pooled_models:
        if likelihood:
            table = table.join(likelihoods(model, loader, ids, list(studies["patient"])))
        decode = partial(_decode_argmax, model.vocabulary)
        table["teacher_forced"] = map_teacher_forced(model, loader, batch_size, decode)
    if context_floors and model.reads_context(model.settings) and not model.reads_report(model.settings):
        _, shuffled = next(shuffle_images(loader, ids, count=1))
        reports, _ = _generate_timed(model, shuffled, search, "With other images")
        table[OTHER_IMAGES] = [model.vocabulary.for_reading(report.text) for report in reports]
        prior_reports = with_priors(studies)[PRIOR_REPORT]
        if prior_reports.any():
            table[PRIOR_COPY] = list(prior_reports)
    table.attrs["seconds"] = seconds
    return table


def uses_default_search(method: type[Method]) -> bool:
    """Returns whether a method generates from the logits of its own `forward`.

    Only then do its likelihoods say anything about the reports that it generates.
    """
    return method.is_autoregressive() and method.write is Method.write


def _generate_timed(model: Method, loader: Loader, search: Search, title: str) -> tuple[list[Report], float]:
    """Returns a report for each sample, and the seconds that generating them took, without loading."""
    reports = []
    seconds = 0.0
    for batch in progress(loader.in_order(), title, "batches", total=len(loader)):
        started = time.perf_counter()
        reports += model.write(batch, search)
        seconds += time.perf_counter() - started
    return reports, seconds


def _decode_argmax(tokenizer: Tokenizer, logits: Tensor, targets: Tensor) -> list[str]:
    """Returns each study's text of the likeliest token at every position that is not padding."""
    # The search bans the same tokens, so this text differs from a generated one only through its prefixes.
    logits[:, :, tokenizer.banned_ids] = -torch.inf
    tokens = logits.argmax(-1).masked_fill(targets == tokenizer.pad, tokenizer.pad)
    return [tokenizer.decode(row) for row in tokens.tolist()]
