"""BERTScore (Zhang et al., ICLR 2020) as RRG rewards it: DistilBERT's fifth layer, no IDF, rescaled."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from medreport.metrics.base import Metric, References, best_reference

MODEL, LAYER = "distilbert/distilbert-base-uncased", 5
BASELINE = 0.66620487  # the F1 of unrelated sentences at that layer, from the bert-score package
BATCH = 32


class BertScore(Metric):
    signature = f"{MODEL},layer={LAYER},rescaled"
    as_written = True

    def __init__(self, device: Any = "cpu", labels: Any = None) -> None:
        from transformers import AutoModel, AutoTokenizer, logging

        from medreport.nn.hub import fetching

        super().__init__(device, labels)
        logging.set_verbosity_error()  # it would list the layers that are left out
        logging.disable_progress_bar()
        with fetching(MODEL):
            self.tokeniser = AutoTokenizer.from_pretrained(MODEL)
            self.model = AutoModel.from_pretrained(MODEL, n_layers=LAYER).eval().to(device)

    @classmethod
    def titles(cls) -> dict[str, str]:
        return {"bertscore": "BERTScore"}

    def statistics(self, predictions: Sequence[str], references: References) -> np.ndarray:
        return best_reference(self, predictions, references)

    def __call__(self, written: Sequence[str], true: Sequence[str]) -> np.ndarray:
        """One F1 per pair. Before rescaling, an empty report scores 0."""
        texts, vectors = sorted({*written, *true}, key=lambda text: (len(text), text)), {}
        for first in range(0, len(texts), BATCH):
            vectors.update(self._embed(texts[first : first + BATCH]))
        f1 = np.array(
            [_f1(vectors[ours], vectors[theirs]) for ours, theirs in zip(written, true, strict=True)]
        )
        return (f1 - BASELINE) / (1 - BASELINE)

    def _embed(self, texts: list[str]) -> dict[str, np.ndarray]:
        import torch

        inputs = self.tokeniser(texts, padding=True, truncation=True, return_tensors="pt").to(self.device)
        ids, mask = inputs["input_ids"], inputs["attention_mask"]
        with torch.no_grad(), torch.autocast(ids.device.type, enabled=False):
            states = self.model(ids, mask).last_hidden_state
        rows, lengths = torch.nn.functional.normalize(states, dim=-1).cpu().numpy(), mask.sum(1).tolist()
        return {text: row[:length] for text, row, length in zip(texts, rows, lengths, strict=True)}


def _f1(written: np.ndarray, true: np.ndarray) -> float:
    """Each word takes its best match. The two special tokens can be matched, but are not counted."""
    if min(len(written), len(true)) <= 2:
        return 0.0
    cosines = written @ true.T
    precision, recall = cosines.max(1)[1:-1].mean(), cosines.max(0)[1:-1].mean()
    return float(2 * precision * recall / (precision + recall))
