"""The plain equations of `medreport.bench.plain`, for one study at a time. The tests' oracle."""

import torch

from medreport.bench import plain


def decoder_logits(decoder, kind, prompt, tokens):
    """(N, width) prompt and a list of tokens -> (len(tokens), words)."""
    return plain.decoder_logits(decoder, kind, prompt[None], torch.tensor([tokens]))[0]


def beam_search(logits_after, beam, max_length, length_penalty=0.0):
    """`logits_after` takes one hypothesis's tokens so far."""
    return plain.beam_search(
        lambda _, rows: torch.stack([logits_after(row) for row in rows]), 1, beam, max_length, length_penalty
    )[0]
