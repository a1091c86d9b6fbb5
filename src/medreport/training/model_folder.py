"""A model as a folder that stands alone: weights with the trunk, settings and vocabulary. No pickle."""

import shutil
from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file, save

from medreport.data.vocabulary import Vocabulary
from medreport.decoding.search import Search
from medreport.errors import MedreportError
from medreport.files import DECODE, check_version, read_json, replacing, write_json
from medreport.methods.base import Method, Parts
from medreport.methods.registry import get_method
from medreport.nn.speed import speed_up
from medreport.plugins import file_of
from medreport.settings import build
from medreport.training.recipe import Recipe

FORMAT = 1


def save_model(model: Method, recipe: Recipe, out: Path) -> None:
    stored = {"format": FORMAT, **recipe.to_dict()}
    weights = {name: value.cpu().contiguous().clone() for name, value in model.state_dict().items()}
    with replacing(out) as folder:
        words = model.vocabulary if isinstance(model.vocabulary, Vocabulary) else model.parts.vocabulary
        words.save(folder / "vocabulary.json")
        if file := file_of(recipe.method):
            shutil.copyfile(file, folder / "method.py")
            stored["method"] = f"method.py:{type(model).__name__}"
        write_json(folder / "settings.json", stored)
        write_json(folder / "assets.json", model.parts.assets)
        (folder / "weights.safetensors").write_bytes(save(weights))


def read_recipe(folder: Path) -> Recipe:
    if not (folder / "settings.json").is_file():
        hint = f" Did you mean {folder / 'model'}?" if (folder / "model").is_dir() else ""
        raise MedreportError(f"{folder} is not a model folder: it has no settings.json.{hint}")
    stored = read_json(folder / "settings.json")
    check_version("model", folder, stored.get("format"), FORMAT)
    if file_of(stored["method"]):
        stored["method"] = str(folder / stored["method"])
    recipe = Recipe.of(stored, "settings.json")
    if not (path := folder / DECODE).is_file():
        return recipe
    chosen = read_json(path)
    search = build(
        Search, asdict(recipe.train.search) | chosen if isinstance(chosen, dict) else chosen, str(path)
    )
    return replace(recipe, train=replace(recipe.train, search=search))


def keep_decode(folder: Path, decode: Mapping[str, Any]) -> None:
    """Wherever the model is loaded from now on, these values replace those of its `train.search`."""
    if decode:
        write_json(folder / DECODE, decode)
    else:
        (folder / DECODE).unlink(missing_ok=True)


def load_model(folder: Path) -> tuple[Method, Recipe]:
    """Needs no network. A model of a user's own method runs the `method.py` in its folder."""
    recipe = read_recipe(folder)
    parts = Parts(
        Vocabulary.load(folder / "vocabulary.json"), recipe.trunk, read_json(folder / "assets.json")
    )
    model = speed_up(get_method(recipe.method)(recipe.model, parts))
    try:
        model.load_state_dict(load_file(folder / "weights.safetensors"))
    except (OSError, RuntimeError, SafetensorError) as error:
        raise MedreportError(f"Cannot load the weights in {folder}: {error}") from error
    return model.eval(), recipe
