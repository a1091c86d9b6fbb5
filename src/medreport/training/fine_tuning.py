"""Copies a trained model's weights into a new model, whose vocabulary may be larger and in another order."""

from copy import deepcopy
from pathlib import Path

import torch
from torch import Tensor

from medreport.data.vocabulary import SPECIALS, Vocabulary
from medreport.errors import MedreportError
from medreport.methods.base import Method, Parts
from medreport.nn.speed import speed_up
from medreport.training.config import RunConfig
from medreport.training.model_folder import load_model


def load_for_fine_tuning(config: RunConfig, vocabulary: Vocabulary, folder: Path) -> Method:
    """Returns the model that `config` describes, with the weights of the model in `folder`.

    Its vocabulary is the data set's `vocabulary`, whose token ids stay valid, followed by the words that only
    the trained model knows. Words that are new to the model keep their freshly initialised weights.
    """
    source, _ = load_model(folder)
    source_vocabulary = source.parts.vocabulary
    source_tokens = [vocabulary.respell(token, source_vocabulary) for token in source_vocabulary.tokens]
    tokens = list(dict.fromkeys([*vocabulary.tokens, *source_tokens]))
    merged = vocabulary.with_words(tokens[len(SPECIALS) :])
    model = speed_up(
        config.method_class(config.model, Parts(merged, config.trunk, deepcopy(source.parts.assets)))
    )

    token_ids = {token: index for index, token in enumerate(merged.tokens)}
    new_ids = torch.tensor([token_ids[token] for token in source_tokens])
    growth = {} if source_tokens == merged.tokens else _growth_per_word(source)
    targets = model.state_dict()
    # Newly added LoRA moves a layer's weights into its `base_layer`.
    targets |= {name.replace(".base_layer.", "."): value for name, value in targets.items()}
    for name, weight in source.state_dict().items():
        blocks = growth.get(name, [0] * weight.ndim)
        shape = [
            count * len(token_ids) if count else size
            for count, size in zip(blocks, weight.shape, strict=True)
        ]
        if name not in targets or list(targets[name].shape) != shape:
            raise MedreportError(
                f"The model in {folder} does not fit this experiment: it has no place for {name}, of shape "
                f"{shape}. Keep the settings that decide the layout as they were, and any limit on it, "
                "such as JIMA's max_memory_weights, on the same side of the larger vocabulary."
            )
        _copy_weight(weight, targets[name], blocks, new_ids, len(token_ids))
    return model


def _growth_per_word(model: Method) -> dict[str, list[int]]:
    """Returns by how much each dimension of each tensor grows when the vocabulary gains one word.

    That is 0 for most dimensions, 1 for an embedding's rows, and 3 for the stacked gates of a GRU that is as
    wide as the vocabulary. It is measured by building the model again with one more word.
    """
    vocabulary = model.parts.vocabulary
    larger = vocabulary.with_words([*vocabulary.tokens[len(SPECIALS) :], ""])
    grown = type(model)(model.settings, Parts(larger, model.parts.trunk, model.parts.assets)).state_dict()
    return {
        name: [after - before for after, before in zip(grown[name].shape, weight.shape, strict=True)]
        for name, weight in model.state_dict().items()
    }


def _copy_weight(
    source: Tensor, target: Tensor, blocks: list[int], new_ids: Tensor, vocabulary_size: int
) -> None:
    """Copies `source` into `target`, moving each word's entries to that word's new token id.

    `blocks` says for each dimension how many vocabulary-sized blocks it is made of, or 0 if none.
    """
    if not any(blocks):
        target.copy_(source)
        return
    indices = [
        (vocabulary_size * torch.arange(count)[:, None] + new_ids).flatten() if count else torch.arange(size)
        for count, size in zip(blocks, source.shape, strict=True)
    ]
    target[torch.meshgrid(indices, indexing="ij")] = source
