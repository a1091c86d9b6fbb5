"""Text encoders give one vector per position of a report, with a mask that is false at padding."""

from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from medreport.data.devices import on_host, send
from medreport.data.vocabulary import PAD, UNK, Vocabulary
from medreport.nn.hub import explain_load_errors, transformers_model
from medreport.nn.layers import Dimensions, Encoder, WordEmbedding

MASKED_SHARE = 0.15


class WordEncoder(nn.Module):
    """A Transformer encoder over the data set's words, trained from scratch."""

    def __init__(self, words: int, dims: Dimensions, pad: int = PAD) -> None:
        super().__init__()
        self.embedding = WordEmbedding(words, dims, pad)
        self.encoder = Encoder(dims)
        self.pad = pad

    def forward(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """Maps (batch, length) tokens to (batch, length, width) vectors and their mask."""
        present = tokens != self.pad
        return self.encoder(self.embedding(tokens), present), present

    def masked_word_loss(self, tokens: Tensor) -> Tensor:
        """Returns BERT's masked language modelling loss. The unknown word serves as the mask token."""
        is_masked = (torch.rand(tokens.shape, device=tokens.device) < MASKED_SHARE) & (tokens > UNK)
        vectors, _ = self(tokens.masked_fill(is_masked, UNK))
        logits = vectors.flatten(0, 1) @ self.embedding.table.weight.T
        losses = F.cross_entropy(logits, tokens.flatten(), reduction="none").where(is_masked.flatten(), 0)
        return losses.sum() / is_masked.sum().clamp(min=1)


class HubEncoder(nn.Module):
    """A pretrained BERT-like encoder. `note` keeps its word pieces for each word of the vocabulary."""

    def __init__(
        self, name: str, vocabulary: Vocabulary, width: int, note: dict[str, Any], *, fine_tune: bool
    ) -> None:
        super().__init__()
        with explain_load_errors(name):
            if "pieces" not in note:
                note["pieces"] = _word_pieces(name, vocabulary)
            self.trunk = transformers_model(name, note).requires_grad_(fine_tune)
        if hasattr(self.trunk, "pooler"):
            self.trunk.pooler = None  # type: ignore[assignment]
        self.fine_tune = fine_tune
        self.pieces: list[list[int]] = note["pieces"]
        config: Any = self.trunk.config
        self.max_pieces = config.max_position_embeddings - 2  # RoBERTa's positions start at 2.
        self.project = nn.Linear(config.hidden_size, width)

    def train(self, mode: bool = True) -> Self:
        """Sets the training mode, in which a frozen encoder takes no part."""
        super().train(mode)
        self.trunk.train(mode and self.fine_tune)
        return self

    def forward(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """Maps (batch, length) tokens to (batch, pieces, width) vectors and their mask."""
        rows = [[piece for token in row for piece in self.pieces[token]] for row in on_host(tokens).tolist()]
        sequences = [torch.tensor(row[: self.max_pieces]) for row in rows]
        padded = send(pad_sequence(sequences, batch_first=True, padding_value=-1), tokens.device)
        present = padded >= 0
        vectors = self.trunk(input_ids=padded.clamp(min=0), attention_mask=present).last_hidden_state
        return self.project(vectors), present


def _word_pieces(name: str, vocabulary: Vocabulary) -> list[list[int]]:
    """Returns, for each token of `vocabulary`, the ids of its pieces in the hub model's tokenizer."""
    from transformers import AutoTokenizer

    tokenizer: Any = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    words = tokenizer([f" {word.strip()}" for word in vocabulary.tokens[UNK + 1 :]], add_special_tokens=False)
    # Our special tokens are padding, the start, the end and the unknown word, in that order.
    specials = [[], [tokenizer.cls_token_id], [tokenizer.sep_token_id], [tokenizer.unk_token_id]]
    return [*specials, *words.input_ids]
