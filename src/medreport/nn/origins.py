"""Where pretrained weights came from, so that a model folder can name them in place of a copy."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from medreport.errors import MedreportError
from medreport.files import digest, file_digest

_PARTS = (".safetensors", ".bin", ".json", ".py", ".jinja")  # of a folder, that decide what it computes


class Pretrained(nn.Module):
    """`note` is plain data that is saved with the model. Its `named` says that the weights are not."""

    exportable = True  # whether the note and the weights are enough to build it
    takes_kernels = False  # whether `speed_up` may change its products

    def __init__(self, note: dict[str, Any]) -> None:
        super().__init__()
        self.note, self.must_fetch = note, not note or bool(note.get("named"))
        self._checksums: dict[nn.Parameter, int] = {}

    def fetched(self, net: nn.Module) -> None:
        """Says that `net` now holds what any later fetch will give."""
        self._checksums = {parameter: _checksum(parameter) for parameter in net.parameters()}

    def as_fetched(self) -> set[nn.Parameter]:
        """The frozen parameters that nothing has changed since."""
        return {p for p, known in self._checksums.items() if not p.requires_grad and _checksum(p) == known}

    def revision(self, repository: str, file: str = "config.json", asked: str | None = None) -> str:
        """The hub's commit at the first fetch."""
        from huggingface_hub import hf_hub_download

        if "revision" not in self.note:
            snapshot = Path(hf_hub_download(repository, file, revision=asked)).parts
            self.note.update(name=repository, revision=snapshot[-1 - len(Path(file).parts)])
        return self.note["revision"]

    def local(self, given: Path) -> Path:
        """The file or folder of the first fetch: where it lay then, or else where `given` leads now."""
        first = Path(self.note.setdefault("path", str(given.resolve())))
        for path in filter(Path.exists, (first, given)):
            files = sorted(f for f in path.iterdir() if f.suffix in _PARTS) if path.is_dir() else [path]
            found = digest(list(map(file_digest, files)))
            if self.note.setdefault("digest", found) == found:
                return path
        raise MedreportError(
            f"The pretrained weights at {first} are missing or have changed, and a model holds no copy of "
            "them unless `medreport export` made it. Put them back."
        )

    def source(self, name: str, asked: str | None = None) -> dict[str, Any]:
        """The arguments of `from_pretrained` for a hub model or a folder."""
        if "path" in self.note or Path(name).is_dir():
            return {"pretrained_model_name_or_path": str(self.local(Path(name)))}
        return {"pretrained_model_name_or_path": name, "revision": self.revision(name, asked=asked)}


def _checksum(values: Tensor) -> int:
    """Of the bits, so that every device agrees."""
    bits = torch.int32 if values.element_size() == 4 else torch.int16
    return int(values.detach().flatten().view(bits).sum())
