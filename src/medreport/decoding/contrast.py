"""Favours the words that the image makes likelier: contrastive decoding."""

import math

import torch
from torch import Tensor

from medreport.data.devices import send
from medreport.decoding.search import Step
from medreport.nn.state import State

PLAUSIBLE = 0.1  # of the likeliest word's probability; a rarer word's ratio is mostly noise


class Contrast:
    """A `step` and a `guide` for `beam_search`. `state.twin` is the same model's state without the image."""

    def __init__(self, model: Step, weight: float, never_written: list[int]) -> None:
        self.model, self.weight, self.never_written = model, weight, never_written

    def step(self, state: State, tokens: Tensor) -> Tensor:
        self._seeing = self.model(state, tokens).float().log_softmax(-1)
        return self._seeing

    def guide(self, state: State, tokens: Tensor) -> Tensor:
        assert state.twin
        gain = self._seeing - self.model(state.twin, tokens).float().log_softmax(-1)
        writable = self._seeing.index_fill(-1, send(self.never_written, tokens.device), -torch.inf)
        rare = writable < writable.amax(-1, keepdim=True) + math.log(PLAUSIBLE)
        return (self.weight * gain).masked_fill(rare, -torch.inf)
