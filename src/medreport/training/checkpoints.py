"""Where a run stands. A file is named by a fingerprint, so no other run can pick it up."""

import json
import logging
import os
import pickle
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from medreport.errors import MedreportError
from medreport.files import replacing

History = list[dict[str, float]]

log = logging.getLogger(__name__)


@dataclass
class Progress:
    history: History = field(default_factory=list)  # one row per finished epoch
    start: dict[str, float] = field(default_factory=dict)  # epoch 0: the scores of a trained starting model
    memory: dict[str, Any] = field(default_factory=dict)  # the method's
    best_epoch: int = 0
    best_weights: dict[str, Tensor] = field(default_factory=dict)
    best_reports: list[str] = field(default_factory=list)  # on validation
    weights: dict[str, Tensor] = field(default_factory=dict)
    optimiser: dict[str, Any] = field(default_factory=dict)
    scaler: dict[str, Any] = field(default_factory=dict)
    # Of an unfinished epoch: its `seconds`, and its `place` among the steps or else the `row` that they gave.
    under_way: dict[str, Any] = field(default_factory=dict)

    @property
    def rows(self) -> History:
        return [self.start, *self.history] if self.start else self.history

    def save(self, path: Path) -> None:
        with replacing(path) as scratch, scratch.open("wb") as stream:
            torch.save(vars(self), stream)
            stream.flush()
            os.fsync(stream.fileno())

    @classmethod
    def load(cls, path: Path) -> "Progress | None":
        if not path.exists():
            return None
        try:
            return cls(**torch.load(path, "cpu", weights_only=True))
        except (RuntimeError, EOFError, OSError, pickle.UnpicklingError):
            log.warning("The checkpoint %s is damaged and is ignored.", path)
            return None


def changing_weights(model: nn.Module, device: torch.device | str = "cpu") -> dict[str, Tensor]:
    """A copy of the state without frozen parameters, which every build of the model has alike."""
    frozen = {
        name
        for name, parameter in model.named_parameters(remove_duplicate=False)
        if not parameter.requires_grad
    }
    return {
        name: value.to(device, copy=True) for name, value in model.state_dict().items() if name not in frozen
    }


def plain(memory: dict[str, Any]) -> dict[str, Any]:
    """A method's memory as it will come back from a checkpoint, which loads no objects."""
    try:
        return json.loads(json.dumps(memory))
    except TypeError as error:
        raise MedreportError(f"epoch.memory may hold only numbers, text, lists and dicts: {error}.") from None
