"""Steers a search towards the phrases that a study's true report is expected to hold."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain

import torch
from torch import Tensor

from medreport.data.vocabulary import END, PAD, UNK
from medreport.nn.state import State

LONGEST = 4
EXCESS = -20.0  # what a phrase earns past its allowance. It is finite, so that a search always goes on.
# Word numbers, padded on the left to LONGEST, and then how often a report has said them before.
Phrase = tuple[int, ...]


def phrases_of(tokens: Sequence[int]) -> Iterator[Phrase]:
    """A report's 1- to 4-grams. Each repeat is a phrase of its own, so shared phrases are BLEU's matches."""
    said = Counter[Phrase]()
    for length in range(1, LONGEST + 1):
        for words in zip(*(tokens[first:] for first in range(length)), strict=False):
            if min(words) > UNK:
                yield (*[PAD] * (LONGEST - length), *words, said[words])
                said[words] += 1


def commonest(reports: Sequence[Sequence[int]], count: int) -> Tensor:
    """At most `count` phrases, (phrases, LONGEST + 1)."""
    counts = Counter(chain.from_iterable(map(phrases_of, reports)))
    return torch.tensor([phrase for phrase, _ in counts.most_common(count)]).view(-1, LONGEST + 1)


def held_by(texts: Sequence[Sequence[int]], phrases: Tensor) -> Tensor:
    """(texts, phrases): 1 where a text holds a phrase."""
    columns = {tuple(phrase): at for at, phrase in enumerate(phrases.tolist())}
    table = torch.zeros(len(texts), len(phrases))
    for row, text in zip(table, texts, strict=True):
        row[[columns[phrase] for phrase in phrases_of(text) if phrase in columns]] = 1
    return table


class PhraseGuide:
    """A guide for `beam_search`. A report begins with its study's opening, whatever the model prefers.

    After that, a word earns what each phrase that it completes is worth, less `cost`.
    """

    def __init__(self, phrases: Tensor, words: int, cost: float) -> None:
        self.last, self.before = phrases[:, LONGEST - 1], phrases[:, LONGEST]
        self.stems, self.stem = phrases[:, : LONGEST - 1].unique(dim=0, return_inverse=True)
        self.costs = torch.full((words,), float(cost), device=phrases.device)
        self.costs[END] = 0

    def start(self, state: State, worth: Tensor, allowed: Tensor, openings: Sequence[Sequence[int]]) -> None:
        """`worth` is (studies, phrases), and so is `allowed`: how often a phrase's words may be said."""
        length = max(map(len, openings)) + 1
        padded = [[*opening, *[PAD] * (length - len(opening))] for opening in openings]
        state.shared[self, "worth"], state.shared[self, "opening"] = worth, self.last.new_tensor(padded)
        state.shared[self, "allowed"] = allowed
        state.own[self, "recent"] = self.last.new_full((len(worth), LONGEST - 1), PAD)
        state.own[self, "near"] = torch.zeros_like(worth, dtype=torch.bool)  # one more word completes these
        state.own[self, "said"] = torch.zeros_like(worth, dtype=torch.int16)

    def __call__(self, state: State, tokens: Tensor) -> Tensor:
        own, worth, openings = state.own, state.shared[self, "worth"], state.shared[self, "opening"]
        studies = torch.arange(len(tokens), device=tokens.device) // (len(tokens) // len(worth))
        forced = openings[studies, min(state.position, openings.shape[1]) - 1]
        free = forced == PAD

        own[self, "said"] = own[self, "said"] + (own[self, "near"] & (self.last == tokens))
        own[self, "recent"] = torch.cat([own[self, "recent"][:, 1:], tokens], dim=1)
        fits = ((self.stems == own[self, "recent"][:, None]) | (self.stems == PAD)).all(-1)
        own[self, "near"] = fits.index_select(1, self.stem)
        rows, phrases = (own[self, "near"] & free[:, None]).nonzero().T
        said, cells = own[self, "said"][rows, phrases], (studies[rows], phrases)
        earned = worth[cells] * (said == self.before[phrases])
        earned[said >= state.shared[self, "allowed"][cells]] = EXCESS

        gains = torch.where(free[:, None], -self.costs, -torch.inf)
        gains[~free, forced[~free]] = 0
        gains.index_put_((rows, self.last[phrases]), earned, accumulate=True)
        return gains[:, None]
