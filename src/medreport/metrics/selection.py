"""One language score under `strict`, cheap enough to compute every epoch or as a reward."""

from collections.abc import Sequence

import numpy as np

from medreport.errors import MedreportError
from medreport.metrics.language import Corpus, bleu_from
from medreport.metrics.protocols import Strict
from medreport.settings import unknown

_BLEU = ("bleu1", "bleu2", "bleu3", "bleu4")
SELECTION_METRICS = (*_BLEU, "rouge_l", "cider")


def language_score(metric: str, references: Sequence[Sequence[str]], predictions: Sequence[str]) -> float:
    """The score of all the studies together. Each study has one prediction and a list of references."""
    statistics = _statistics(metric, references, predictions)
    if metric in _BLEU:
        return float(bleu_from(statistics.sum(axis=0, keepdims=True))[0, _BLEU.index(metric)])
    return float(statistics.mean())


def study_scores(metric: str, references: Sequence[Sequence[str]], predictions: Sequence[str]) -> np.ndarray:
    """Each study's own score. CIDEr's document frequencies come from these references."""
    statistics = _statistics(metric, references, predictions)
    return bleu_from(statistics)[:, _BLEU.index(metric)] if metric in _BLEU else statistics


def _statistics(metric: str, references: Sequence[Sequence[str]], predictions: Sequence[str]) -> np.ndarray:
    if metric not in SELECTION_METRICS:
        raise unknown("metric", metric, SELECTION_METRICS)
    if len(references) != len(predictions) or not len(predictions):
        raise MedreportError(f"Cannot score {len(predictions)} predictions for {len(references)} studies.")
    if any(isinstance(each, str) or not len(each) for each in references):
        raise MedreportError("Each study needs a list of one or more references.")
    strict = Strict()
    texts = [strict.prediction(text) for text in predictions]
    corpus = Corpus([[strict.reference(text) for text in each] for each in references], texts)
    if metric in _BLEU:
        return corpus.bleu(texts)
    return corpus.rouge_l(texts) if metric == "rouge_l" else corpus.cider(texts)
