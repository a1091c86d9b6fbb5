"""Reads the authors' checkpoint without running any code in it, and saves it as a model folder."""

import logging
from dataclasses import dataclass
from pathlib import Path

from medreport.data.vocabulary import ReportLength, Vocabulary
from medreport.errors import MedreportError
from medreport.files import atomic_write, check_unused
from medreport.importing import layouts
from medreport.importing.annotation import MAX_LENGTH_BY_MIN_COUNT, Annotation
from medreport.importing.layouts import LAYOUTS, Layout
from medreport.methods.base import Method, Parts
from medreport.metrics.protocols import UNKNOWN
from medreport.nn.checkpoint_names import Weights
from medreport.nn.hub import read_state_dict
from medreport.nn.medical import expand_trunk_preset
from medreport.settings import Count, unknown
from medreport.training.config import RunConfig
from medreport.training.data_origin import Origin
from medreport.training.model_folder import save_model

DEFAULT_MAX_LENGTH = 60

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ImportOptions:
    """What the weights do not tell of a model. Each default is that of the authors' scripts."""

    min_count: Count | None = None  # None takes 3 or 10, whichever gives the checkpoint's number of words.
    max_length: ReportLength | None = None  # None takes 100 where the threshold is 10, and otherwise 60.
    heads: Count = 8
    top_k: Count | None = None  # Each head reads this many rows of CMN's memory. None takes 32.
    trunk: str | None = None  # The trunk of a checkpoint that holds none.


def import_checkpoint(
    file: Path, method: str, annotation_file: Path, out: Path, options: ImportOptions
) -> None:
    """Writes the model in the checkpoint `file` to the new folder `out`, whole or not at all."""
    if method not in LAYOUTS:
        raise unknown("method to import:", method, LAYOUTS)
    if options.top_k and method != "cmn":
        raise MedreportError(f"--top-k is a setting of cmn, and not of {method}.")
    check_unused(out)
    layout = LAYOUTS[method]
    annotation = Annotation.read(annotation_file)
    weights = layouts.rename(_read_weights(file, method), layout)
    try:
        words, min_count = annotation.find_words(layouts.count_words(weights, layout), options.min_count)
        max_length = options.max_length or MAX_LENGTH_BY_MIN_COUNT.get(min_count, DEFAULT_MAX_LENGTH)
        vocabulary = Vocabulary([word for word in words if word != UNKNOWN], max_length)
        model, config = _build_model(method, weights, vocabulary, annotation, options)
        _load_weights(model, weights, layout, words)
    except (LookupError, RuntimeError) as error:
        reason = f"it has nothing for our {error.args[0]}" if isinstance(error, KeyError) else error
        raise MedreportError(f"{file} differs from the authors' {method}: {reason}.") from error

    with atomic_write(out) as folder:
        save_model(model, config, folder)
        Origin.of_imported(annotation.entries).save(folder)
    log.info(
        "It reads %s through %s, and writes up to %d tokens of its %s words, which a threshold of %d gives.",
        "a study's views together" if config.train.views == "fused" else "one view",
        config.trunk.name,
        max_length,
        f"{len(words):,}",
        min_count,
    )


def _read_weights(file: Path, method: str) -> Weights:
    """Returns a checkpoint's weights, and refuses those of another method or of a run that diverged."""
    # A model that was trained on several GPUs has the prefix of DataParallel.
    weights = {name.removeprefix("module."): value for name, value in read_state_dict(file).items()}
    if LAYOUTS[method].marker not in weights:
        others = [name for name, layout in LAYOUTS.items() if layout.marker in weights]
        reason = f"it is one of {others[0]}" if others else f"it lacks {LAYOUTS[method].marker}"
        raise MedreportError(f"{file} is not a checkpoint of the authors' {method}: {reason}.")
    for name, value in weights.items():
        if not value.isfinite().all():
            raise MedreportError(f"{file} holds NaN or infinite values in {name}: its training diverged.")
    return weights


def _build_model(
    method: str, weights: Weights, vocabulary: Vocabulary, annotation: Annotation, options: ImportOptions
) -> tuple[Method, RunConfig]:
    """Returns a new model of the shape of the renamed `weights`, and its settings."""
    layout = LAYOUTS[method]
    settings = layouts.model_settings(weights, layout) | {"heads": options.heads}
    if options.top_k:
        settings["top_k"] = options.top_k

    assets = {}
    if not options.trunk:
        name, channels = layouts.find_resnet(weights)
        trunk = {"name": name, **layout.trunk}
        assets["trunk"] = {"channels": channels}  # A trunk that has a note downloads no weights.
    elif any(name.startswith(layouts.TRUNK) for name in weights):
        raise MedreportError("The checkpoint holds its own trunk. Leave out --trunk.")
    else:
        trunk = expand_trunk_preset({"name": options.trunk})

    joins_views = annotation.has_two_views and method != "token_mixer"
    values = {
        "method": method,
        "model": settings,
        "trunk": trunk | {"fine_tune": True},  # A frozen trunk's features would be rounded to half precision.
        "train": {"views": "fused" if joins_views else "first"},
    }
    config = RunConfig.from_dict(values, "import")
    return config.method_class(config.model, Parts(vocabulary, config.trunk, assets)), config


def _load_weights(model: Method, weights: Weights, layout: Layout, words: list[str]) -> None:
    """Loads renamed weights. A missing one raises `KeyError`, and one that has no place `RuntimeError`."""
    weights = layouts.convert(weights, layout, words)
    holds_trunk = any(name.startswith(layouts.TRUNK) for name in weights)
    for name, value in model.state_dict().items():
        is_optional = name.endswith("num_batches_tracked") or (
            name.startswith("vision.") and not (holds_trunk and name.startswith(layouts.TRUNK))
        )
        if is_optional and name not in weights:
            continue
        stored = weights.pop(name)
        if stored.shape != value.shape:
            raise RuntimeError(f"{name} has the shape {list(stored.shape)}, and not {list(value.shape)}")
        value.copy_(stored)
    if weights:
        raise RuntimeError(f"it has further weights, such as {next(iter(weights))}")
