"""RadGraph F1 (Delbrouck et al., Findings of EMNLP 2022), through the `radgraph` package."""

import importlib.util
import sys
import tempfile
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from medreport.errors import MedreportError
from medreport.metrics.base import Metric, References, best_reference


class RadGraphF1(Metric):
    """Entities match by their text, their label and whether they have a relation."""

    signature = "radgraph,partial"
    as_written = True

    def __init__(self, device: Any = "cpu", labels: Any = None) -> None:
        import torch

        super().__init__(device := torch.device(device), labels)
        _restore_tokeniser_methods()
        index = (device.index or 0) if device.type == "cuda" else -1
        try:
            from radgraph import F1RadGraph

            # It prints, and it unpacks its download with no thought of other processes.
            with (
                redirect_stdout(sys.stderr),
                FileLock(Path(tempfile.gettempdir(), "radgraph.lock"), mode=0o666),
            ):
                self.scorer = F1RadGraph(reward_level="partial", model_type="radgraph", cuda=index)
        except Exception as error:
            raise MedreportError(
                f"The radgraph package cannot load its model ({type(error).__name__}: {error}). Check the "
                "connection to the Hugging Face hub, or choose another metric."
            ) from error

    @classmethod
    def titles(cls) -> dict[str, str]:
        return {"radgraph": "RadGraph F1"}

    @classmethod
    def check(cls) -> None:
        if importlib.util.find_spec("radgraph") is None:
            raise MedreportError(
                "The metric radgraph needs the radgraph package, which is medreport's extra of that name. "
                "Install it, or choose another; the tables will say which."
            )

    def statistics(self, predictions: Sequence[str], references: References) -> np.ndarray:
        return best_reference(self, predictions, references)

    def __call__(self, written: Sequence[str], true: Sequence[str]) -> np.ndarray:
        import torch

        with torch.no_grad(), torch.autocast(self.device.type, enabled=False):
            return np.array(self.scorer(refs=list(true), hyps=list(written))[1], dtype=float)


def _restore_tokeniser_methods() -> None:
    """radgraph 0.1.18 calls two methods of its BERT tokeniser that transformers 5 dropped."""
    from transformers import BertTokenizer

    methods = {
        "encode_plus": BertTokenizer.__call__,
        "build_inputs_with_special_tokens": lambda self, ids: [self.cls_token_id, *ids, self.sep_token_id],
    }
    for name, method in methods.items():
        if not hasattr(BertTokenizer, name):
            setattr(BertTokenizer, name, method)
