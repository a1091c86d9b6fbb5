import json
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file


@dataclass
class Fixture:
    """Random weights in the authors' layout, with what the authors' code computes from them."""

    settings: dict
    weights: dict
    inputs: dict
    expected: dict
    annotation: Path

    def save(self, path, weights=None, **options):
        """Writes the weights as the authors' trainers do."""
        torch.save({"epoch": 7, "state_dict": weights or self.weights, "monitor_best": 0.1}, path, **options)
        return path

    @property
    def options(self):
        return {
            key: self.settings[key] for key in ("method", "max_length", "top_k") if key in self.settings
        } | {"annotation": self.annotation}


@pytest.fixture
def parity(shared_data, tmp_path):
    def read(method):
        folder = shared_data / "parity" / method
        settings = json.loads((folder / "settings.json").read_text())
        report = " ".join(word for word in reversed(settings["words"]) if word.isalnum()) + "."
        entries = [
            {"id": f"study{number}", "report": report, "image_path": ["0.png", "1.png"]}
            for number in range(3)
        ]
        annotation = tmp_path / "annotation.json"
        annotation.write_text(json.dumps({"train": entries, "val": [], "test": []}))
        files = (load_file(folder / f"{name}.safetensors") for name in ("weights", "inputs", "expected"))
        return Fixture(settings, *files, annotation)

    return read
