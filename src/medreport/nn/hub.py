"""Loads pretrained networks and tokenizers, and notes where they came from.

The first build fetches one and fills its note. Later builds need only the note, so a model folder can name
frozen weights in place of holding a copy.
"""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.error import URLError

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from medreport.data.vocabulary import Tokenizer
from medreport.errors import MedreportError
from medreport.files import digest, file_digest
from medreport.nn.checkpoint_names import from_stored, to_stored

# A training checkpoint may hold its best score as a NumPy number, which NumPy 1 pickled under another name.
_NUMPY_SCALARS: list[Any] = [
    *((np.float64(0).__reduce__()[0], f"numpy.{core}.multiarray.scalar") for core in ("core", "_core")),
    np.dtype,
    np.dtypes.Float32DType,
    np.dtypes.Float64DType,
]
# In a pretrained model's folder, these files decide what it computes.
_MODEL_FILE_SUFFIXES = (".safetensors", ".bin", ".json", ".py", ".jinja")


class Pretrained(nn.Module):
    """The base class of modules that hold a pretrained network.

    `note` is plain data that is saved with the model. Its key `named` says that the weights are not saved,
    and so must be fetched again.
    """

    exportable = True  # It says whether the note and the weights are enough to build it.
    takes_kernels = False  # It says whether `speed_up` may replace its linear layers.

    def __init__(self, note: dict[str, Any]) -> None:
        super().__init__()
        self.note = note
        self.must_fetch = not note or bool(note.get("named"))
        self._checksums: dict[nn.Parameter, int] = {}

    def mark_fetched(self, net: nn.Module) -> None:
        """Records that `net` now holds exactly what any later fetch will give."""
        self._checksums = {parameter: _checksum(parameter) for parameter in net.parameters()}

    def unchanged_parameters(self) -> set[nn.Parameter]:
        """Returns the frozen parameters that have not changed since they were fetched."""
        return {
            parameter
            for parameter, checksum in self._checksums.items()
            if not parameter.requires_grad and _checksum(parameter) == checksum
        }

    def revision(self, repository: str, file: str = "config.json", requested: str | None = None) -> str:
        """Returns the hub commit of the first fetch. The first call resolves `requested`, and notes it."""
        from huggingface_hub import hf_hub_download

        if "revision" not in self.note:
            # The hub's cache keeps a file at snapshots/COMMIT/FILE.
            parts = Path(hf_hub_download(repository, file, revision=requested)).parts
            self.note.update(name=repository, revision=parts[-1 - len(Path(file).parts)])
        return self.note["revision"]

    def local(self, configured: Path) -> Path:
        """Returns the file or folder with the weights of the first fetch, checked by their digest.

        It looks where they lay then, and next at the `configured` path.
        """
        noted = Path(self.note.setdefault("path", str(configured.resolve())))
        for path in filter(Path.exists, (noted, configured)):
            current_digest = _weights_digest(path)
            if self.note.setdefault("digest", current_digest) == current_digest:
                return path
        raise MedreportError(
            f"The pretrained weights at {noted} are missing or have changed, and this model holds no copy of "
            "them. Put them back, or give their new place in the model's settings.json."
        )

    def source(self, name: str, requested: str | None = None) -> dict[str, Any]:
        """Returns the arguments of `from_pretrained` that pin a hub model or a folder."""
        if "path" in self.note or Path(name).is_dir():
            return {"pretrained_model_name_or_path": str(self.local(Path(name)))}
        return {"pretrained_model_name_or_path": name, "revision": self.revision(name, requested=requested)}


class HubTokenizer(Tokenizer):
    """A hub model's tokenizer, which `note` stores whole.

    One without a padding token of its own gains one, so size embeddings by its `len`.
    """

    def __init__(self, name: str, note: dict[str, Any], max_length: int, **options: Any) -> None:
        import tokenizers

        if not note:
            with explain_load_errors(name):
                note.update(_tokenizer_note(name, {"trust_remote_code": False} | options))
        self._tokenizer = tokenizers.Tokenizer.from_str(note["json"])
        self.pad = note["pad"]
        self.start = note["start"]
        self.end = note["end"]
        added_tokens = self._tokenizer.get_added_tokens_decoder()
        self.specials = [token_id for token_id, token in added_tokens.items() if token.special]
        self.max_length = max_length

    def __len__(self) -> int:
        return self._tokenizer.get_vocab_size()

    def token_ids(self, text: str) -> list[int]:
        """Returns a text's token ids, without any start, end or padding token that the text spells out."""
        ids = self._tokenizer.encode(text, add_special_tokens=False).ids
        return [token_id for token_id in ids if token_id not in (self.pad, self.start, self.end)]

    def decode(self, numbers: Iterable[int]) -> str:
        """Returns the text of some token ids, without special tokens."""
        return self._tokenizer.decode(list(numbers)).strip()


def check_model_name(key: str, name: str, *built_in: str) -> None:
    """Raises an error unless `name`, of the setting `key`, is built in, a hub model or a folder."""
    if name not in built_in and "/" not in name and not Path(name).is_dir():
        valid = ", ".join([*built_in, "a hub model as in OWNER/NAME"])
        raise MedreportError(f"{key} must be {valid}, or a folder, not {name!r}.")


@contextmanager
def explain_load_errors(name: str) -> Iterator[None]:
    """Turns any failure to load a pretrained model into an error that names its cause."""
    try:
        yield
    except MedreportError:
        raise
    except Exception as error:
        if "trust_remote_code" in str(error):
            raise MedreportError(
                f"{name} needs code of its own, which was not run. language_model and hub_vlm run it if you "
                "set model.trust_remote_code. Read it first, and pin model.revision."
            ) from error
        raise MedreportError(f"Cannot load the pretrained model {name!r}: {_diagnose(error)}") from error


def quiet_transformers() -> Any:
    """Imports transformers, silences its warnings and progress bars, and returns the module."""
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return transformers


def config_to_dict(config: Any) -> dict[str, Any]:
    """Returns a transformers configuration as plain data, without the path that it was read from."""
    return {key: value for key, value in config.to_dict().items() if key != "_name_or_path"}


def transformers_model(name: str, note: dict[str, Any], *, pretrained: bool = True) -> nn.Module:
    """Returns the hub model `name`, and keeps its configuration in `note`.

    Only the first build fetches the weights, if `pretrained` is set. Later builds have random weights, for
    the model's stored ones to replace.
    """
    transformers = quiet_transformers()
    if "config" not in note:
        note["config"] = config_to_dict(
            transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        )
        if pretrained:
            return transformers.AutoModel.from_pretrained(name, dtype=torch.float32, trust_remote_code=False)
    config = transformers.AutoConfig.for_model(**note["config"])
    return transformers.AutoModel.from_config(config, dtype=torch.float32, trust_remote_code=False)


def load_local_weights(module: nn.Module, path: Path) -> None:
    """Loads `module`'s weights from a file that may add a prefix, such as `vision_model.model.`."""
    stored = read_state_dict(path)
    weights = {
        key: value for key, value in module.state_dict().items() if not key.endswith("num_batches_tracked")
    }
    # The file may use the module's own names, or those of the hub's checkpoints.
    for expected in (weights, to_stored(module, weights)):
        first_key = next(iter(expected))
        for prefix in (key.removesuffix(first_key) for key in stored if key.endswith(first_key)):
            matched = {key: stored[prefix + key] for key in expected if prefix + key in stored}
            if all(key in matched and matched[key].shape == value.shape for key, value in expected.items()):
                module.load_state_dict(module.state_dict() | from_stored(module, matched))
                return
    raise MedreportError(
        f"{path} does not hold this trunk's {len(expected)} tensors ({first_key}, ...) under any one prefix. "
        "Set trunk.name to the architecture that the file was saved from."
    )


def _weights_digest(path: Path) -> str:
    """Returns the digest of a weights file, or of the files that matter in a model's folder."""
    if path.is_dir():
        files = sorted(file for file in path.iterdir() if file.suffix in _MODEL_FILE_SUFFIXES)
    else:
        files = [path]
    return digest([file_digest(file) for file in files])


def _checksum(values: Tensor) -> int:
    """Returns the sum of a tensor's bits as integers, on which every device agrees."""
    bits = torch.int32 if values.element_size() == 4 else torch.int16
    return int(values.detach().flatten().view(bits).sum())


def _diagnose(error: BaseException) -> str:
    """Returns why a pretrained model failed to load, as advice for the user.

    transformers wraps the first error in others of its own, so the whole chain is searched.
    """
    from huggingface_hub import errors as hub

    chain = [error]
    while (cause := chain[-1].__cause__) and cause not in chain:
        chain.append(cause)

    def caused_by(*kinds: type) -> bool:
        return any(isinstance(cause, kinds) for cause in chain)

    reason = _first_line(error)
    if missing := [cause for cause in chain if isinstance(cause, ImportError)]:
        return f"it needs a package that is missing or broken. {_first_line(missing[-1])}"
    if reason.startswith("Unrecognized configuration class"):
        kind = re.search(r"AutoModel\w*", reason.rpartition(":")[2])
        return (
            f"it is the wrong kind of model. transformers cannot open it as {kind[0] if kind else 'asked'}."
        )
    if reason.startswith("Couldn't instantiate the backend tokenizer"):
        return "it has no tokenizer.json. It is the wrong kind of model, or needs sentencepiece or tiktoken."
    if caused_by(hub.GatedRepoError):
        return "it is gated. Accept its licence on the Hugging Face hub, and log in with `hf auth login`."
    if caused_by(hub.RemoteEntryNotFoundError):
        return f"its repository lacks a file that this kind of model has. {reason}"
    if caused_by(
        hub.HfHubHTTPError, hub.LocalEntryNotFoundError, hub.HFValidationError, ConnectionError, URLError
    ):
        return f"{reason}\nCheck the name and the connection to the Hugging Face hub, or name a local copy."
    return reason


def _first_line(error: BaseException) -> str:
    """Returns the first line of an error's message, or its class's name if it has none."""
    return str(error).strip().partition("\n")[0] or type(error).__name__


def _tokenizer_note(name: str, options: dict[str, Any]) -> dict[str, Any]:
    """Fetches a tokenizer, and returns its JSON with the ids of its special tokens."""
    tokenizer = quiet_transformers().AutoTokenizer.from_pretrained(name, **options)
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise MedreportError(
            f"The tokenizer of {name}, {type(tokenizer).__name__}, exists only as Python code. A model "
            "folder stores its tokenizer as a tokenizer.json, so choose a model that has one."
        )
    end = tokenizer.convert_tokens_to_ids(tokenizer.eos_token or tokenizer.sep_token)
    start = tokenizer.convert_tokens_to_ids(tokenizer.bos_token or tokenizer.cls_token or tokenizer.eos_token)
    if tokenizer.pad_token_id in (None, start, end):
        tokenizer.add_special_tokens({"pad_token": "<|padding|>"})
    tokenizer.backend_tokenizer.no_padding()
    tokenizer.backend_tokenizer.no_truncation()
    return {
        "json": tokenizer.backend_tokenizer.to_str(),
        "pad": tokenizer.pad_token_id,
        "start": start,
        "end": end,
    }


def read_state_dict(path: Path) -> dict[str, Tensor]:
    """Returns the tensors of a safetensors or PyTorch file, out of a training checkpoint if it is one."""
    if not path.is_file():
        raise MedreportError(f"There is no file {path}.")
    try:
        if path.suffix == ".safetensors":
            return load_file(path)
        with torch.serialization.safe_globals(_NUMPY_SCALARS):
            stored = torch.load(path, "cpu", weights_only=True)
    except Exception as error:  # A file of another kind can fail in the unpickler with nearly any error.
        raise MedreportError(f"Cannot read {path} as plain weights (code in it is never run).") from error
    if not isinstance(stored, dict):
        raise MedreportError(f"{path} holds no weights by name, as a state dict does.")
    for wrapper in ("state_dict", "model_state_dict", "model"):
        if isinstance(stored.get(wrapper), dict):
            stored = stored[wrapper]
    return {str(name): value for name, value in stored.items() if isinstance(value, Tensor)}
