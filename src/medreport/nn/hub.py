"""Pretrained networks. The first build downloads one and notes its layout; later ones need just the note."""

import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import nn

from medreport.errors import MedreportError


def check_name(key: str, name: str, *built_in: str) -> None:
    if name not in built_in and "/" not in name and not Path(name).is_dir():
        raise MedreportError(
            f"{key} must be {', '.join(built_in)}, a hub model as in OWNER/NAME, or a folder, not {name!r}."
        )


@contextmanager
def fetching(name: str) -> Iterator[None]:
    """The hub's clients fail in many ways, and the user needs the same advice for all."""
    try:
        yield
    except MedreportError:
        raise
    except Exception as error:
        reason = str(error).strip().splitlines()[0] if str(error).strip() else type(error).__name__
        raise MedreportError(
            f"Cannot load the pretrained model {name!r}: {reason}\n"
            "Check the name and the connection to the Hugging Face hub, or name a local copy."
        ) from error


def transformers_model(name: str, note: dict[str, Any], *, pretrained: bool = True) -> nn.Module:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    if "config" not in note:
        note["config"] = transformers.AutoConfig.from_pretrained(name).to_dict()
        note["config"].pop("_name_or_path", None)
        if pretrained:
            return transformers.AutoModel.from_pretrained(name, dtype=torch.float32)
    config = transformers.AutoConfig.for_model(**note["config"])
    return transformers.AutoModel.from_config(config, dtype=torch.float32)


def load_local_weights(module: nn.Module, path: Path) -> None:
    """Finds `module`'s weights in a file under any prefix, such as MedCLIP's `vision_model.model.`."""
    try:
        stored = (
            load_file(path) if path.suffix == ".safetensors" else torch.load(path, "cpu", weights_only=True)
        )
    except (OSError, RuntimeError, EOFError, pickle.UnpicklingError, SafetensorError) as error:
        raise MedreportError(f"Cannot read {path} as plain weights (code in it is never run).") from error
    for wrapper in ("state_dict", "model_state_dict", "model"):
        if isinstance(stored.get(wrapper), dict):
            stored = stored[wrapper]
    wanted = {k: v.shape for k, v in module.state_dict().items() if not k.endswith("num_batches_tracked")}
    first = next(iter(wanted))
    for prefix in (key.removesuffix(first) for key in stored if key.endswith(first)):
        if all(
            prefix + key in stored and stored[prefix + key].shape == shape for key, shape in wanted.items()
        ):
            module.load_state_dict({key: stored[prefix + key] for key in wanted}, strict=False)
            return
    raise MedreportError(
        f"{path} does not hold this trunk's {len(wanted)} tensors ({first}, ...) under any one prefix. "
        "Set trunk.name to the architecture that the file was saved from."
    )
