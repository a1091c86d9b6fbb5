"""Builds the model that a run starts from: a new one, or one with a trained model's weights."""

from copy import deepcopy
from pathlib import Path

import torch
from torch import Tensor

from medreport.data.vocabulary import SPECIALS, Vocabulary
from medreport.errors import MedreportError
from medreport.methods.base import Method, Parts
from medreport.nn.speed import speed_up
from medreport.training.model_folder import load_model
from medreport.training.recipe import Recipe


def starting_model(recipe: Recipe, vocabulary: Vocabulary, start: Path | None) -> Method:
    """The words of the model folder `start` are kept, after the data set's own, whose numbers stay valid."""
    method = recipe.kind
    if start is None:
        return speed_up(method(recipe.model, Parts(vocabulary, recipe.trunk)))
    source = load_model(start)[0]
    known = source.parts.vocabulary.tokens
    words = list(dict.fromkeys([*vocabulary.tokens, *known]))[len(SPECIALS) :]
    parts = Parts(Vocabulary(words, vocabulary.max_length), recipe.trunk, deepcopy(source.parts.assets))
    model = speed_up(method(recipe.model, parts))

    numbers = {word: number for number, word in enumerate(parts.vocabulary.tokens)}
    places = torch.tensor([numbers[word] for word in known])
    growth = {} if known == parts.vocabulary.tokens else _growth(source)
    weights = model.state_dict()
    weights |= {name.replace(".base_layer.", "."): value for name, value in weights.items()}  # under new LoRA
    for name, value in source.state_dict().items():
        rows = growth.get(name, [0] * value.ndim)
        shape = [n * len(numbers) if n else size for n, size in zip(rows, value.shape, strict=True)]
        if name not in weights or list(weights[name].shape) != shape:
            raise MedreportError(
                f"The model in {start} does not fit this experiment: it has no place for {name}, of shape "
                f"{shape}. Keep the settings that decide the layout as they were, and any limit on it, "
                "such as JIMA's max_memory_weights, on the same side of the larger vocabulary."
            )
        _place(value, weights[name], rows, places, len(numbers))
    return model


def _growth(model: Method) -> dict[str, list[int]]:
    """By how much each tensor's dimensions grow with one more word. A GRU's three gates make it 3."""
    vocabulary = model.parts.vocabulary
    larger = Vocabulary([*vocabulary.tokens[len(SPECIALS) :], ""], vocabulary.max_length)
    probe = type(model)(model.settings, Parts(larger, model.parts.trunk, model.parts.assets)).state_dict()
    return {
        name: [after - before for after, before in zip(probe[name].shape, value.shape, strict=True)]
        for name, value in model.state_dict().items()
    }


def _place(value: Tensor, target: Tensor, rows: list[int], places: Tensor, words: int) -> None:
    """Copies `value` into `target`, each word's weights to its new number. New words keep fresh ones."""
    if not any(rows):
        target.copy_(value)
        return
    axes = [
        (words * torch.arange(n)[:, None] + places).flatten() if n else torch.arange(size)
        for n, size in zip(rows, value.shape, strict=True)
    ]
    target[torch.meshgrid(axes, indexing="ij")] = value
