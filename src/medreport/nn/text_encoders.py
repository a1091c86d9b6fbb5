"""Encoders that give one vector per position of a report, with a mask of the positions that count."""

from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from medreport.data.devices import on_host, send
from medreport.data.vocabulary import PAD, UNK, Vocabulary
from medreport.nn.hub import fetching, transformers_model
from medreport.nn.layers import Dimensions, Encoder, WordEmbedding

MASKED_SHARE = 0.15


class WordEncoder(nn.Module):
    """A Transformer encoder trained from nothing."""

    def __init__(self, words: int, dims: Dimensions, pad: int = PAD) -> None:
        super().__init__()
        self.embedding = WordEmbedding(words, dims, pad)
        self.encoder, self.pad = Encoder(dims), pad

    def forward(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        present = tokens != self.pad
        return self.encoder(self.embedding(tokens), present), present

    def masked_word_loss(self, tokens: Tensor) -> Tensor:
        """BERT's objective: name the hidden words. The unknown word serves as the mask."""
        hidden = (torch.rand(tokens.shape, device=tokens.device) < MASKED_SHARE) & (tokens > UNK)
        vectors, _ = self(tokens.masked_fill(hidden, UNK))
        logits, words = vectors.flatten(0, 1) @ self.embedding.table.weight.T, tokens.flatten()
        losses = F.cross_entropy(logits, words, reduction="none").where(hidden.flatten(), 0)
        return losses.sum() / hidden.sum().clamp(min=1)


class HubEncoder(nn.Module):
    """A pretrained BERT-like model. `note` keeps its word pieces for each of our words."""

    def __init__(
        self, name: str, vocabulary: Vocabulary, width: int, note: dict[str, Any], *, fine_tune: bool
    ) -> None:
        super().__init__()
        with fetching(name):
            if "pieces" not in note:
                note["pieces"] = _pieces(name, vocabulary)
            self.trunk = transformers_model(name, note).requires_grad_(fine_tune)
        if hasattr(self.trunk, "pooler"):
            self.trunk.pooler = None  # type: ignore[assignment]
        self.fine_tune = fine_tune
        self.pieces: list[list[int]] = note["pieces"]
        config: Any = self.trunk.config
        self.limit = config.max_position_embeddings - 2  # RoBERTa's positions start at 2
        self.project = nn.Linear(config.hidden_size, width)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.trunk.train(mode and self.fine_tune)
        return self

    def forward(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        rows = [[piece for token in row for piece in self.pieces[token]] for row in on_host(tokens).tolist()]
        padded = send(
            pad_sequence([torch.tensor(row[: self.limit]) for row in rows], True, -1), tokens.device
        )
        present = padded >= 0
        vectors = self.trunk(input_ids=padded.clamp(min=0), attention_mask=present).last_hidden_state
        return self.project(vectors), present


def _pieces(name: str, vocabulary: Vocabulary) -> list[list[int]]:
    from transformers import AutoTokenizer

    tokeniser: Any = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    words = tokeniser([f" {word}" for word in vocabulary.tokens[UNK + 1 :]], add_special_tokens=False)
    return [
        [],
        [tokeniser.cls_token_id],
        [tokeniser.sep_token_id],
        [tokeniser.unk_token_id],
        *words.input_ids,
    ]
