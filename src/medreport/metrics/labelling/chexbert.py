"""CheXbert (Smit et al., 2020) is BERT-base with one linear head per observation on the [CLS] state."""

import pickle
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from huggingface_hub import hf_hub_download
from tokenizers import BertWordPieceTokenizer
from transformers import BertConfig, BertModel

from medreport.data.devices import resolve_device
from medreport.errors import MedreportError
from medreport.files import file_digest
from medreport.metrics.labelling.rules.labeller import (
    OBSERVATIONS,
    fits_any_organ,
    is_chest_english,
    is_readable,
)
from medreport.progress import progress

_WEIGHTS = ("StanfordAIMI/RRG_scorers", "chexbert.pth")
_VOCABULARY = ("google-bert/bert-base-uncased", "vocab.txt")
# In CheXbert's order, No Finding comes last, and the opacity before the lesion.
_HEADS = (*OBSERVATIONS[1:3], "Lung Opacity", "Lung Lesion", *OBSERVATIONS[5:], "No Finding")
_LABEL_OF_CLASS = np.array([np.nan, 1, 0, -1])  # The head of No Finding has only the first two classes.
_ATTENTION_HEAD_WIDTH = 64
_BATCH_SIZE = 16


class CheXbert:
    """The `Labeller` that is named `chexbert`.

    It loads `checkpoint`, or else the hub's copy. A vocab.txt beside a checkpoint spares the other download.
    """

    classes: tuple[str, ...] = OBSERVATIONS
    normal_class: str | None = "No Finding"

    def __init__(self, checkpoint: Path | None = None, device: Any = "auto") -> None:
        checkpoint = checkpoint or _download(*_WEIGHTS, "name it as chexbert:PATH")
        self._device = resolve_device(device)
        self._model = _load_network(checkpoint).to(self._device).eval()
        self._tokenizer = _load_tokenizer(checkpoint, self._model.bert.config)
        self.name = f"chexbert-{file_digest(checkpoint)[:8]}"

    def __call__(self, reports: Sequence[str]) -> np.ndarray:
        """Returns (reports, 14) labels: 1 present, 0 absent, -1 uncertain and NaN unmentioned."""
        reports = [reports] if isinstance(reports, str) else reports
        texts = [" ".join(report.split()) for report in reports]
        distinct = set(texts) - {""}
        columns = [_HEADS.index(name) for name in self.classes]
        rows = {"": np.full(len(columns), np.nan)}
        for text, head_classes in self._run_in_batches(self._model, distinct).items():
            rows[text] = _LABEL_OF_CLASS[head_classes][columns]
        return np.array([rows[text] for text in texts]).reshape(-1, len(columns))

    def embed(self, reports: Sequence[str]) -> np.ndarray:
        """Returns the (reports, width) [CLS] states, which the heads read."""
        texts = [" ".join(report.split()) for report in reports]
        states = self._run_in_batches(self._model.cls_state, set(texts))
        return np.array([states[text] for text in texts])

    @torch.inference_mode()
    def _run_in_batches(self, network: Callable[..., torch.Tensor], texts: set[str]) -> dict[str, np.ndarray]:
        """Returns what `network`, which takes token ids and a mask, gives for each text."""
        ordered = sorted(texts, key=lambda text: (len(text), text))  # Like lengths need little padding.
        rows: dict[str, np.ndarray] = {}
        for start in progress(range(0, len(ordered), _BATCH_SIZE), "CheXbert", "batches"):
            batch = ordered[start : start + _BATCH_SIZE]
            encoded = self._tokenizer.encode_batch(batch)
            ids = torch.tensor([encoding.ids for encoding in encoded], device=self._device)
            mask = torch.tensor([encoding.attention_mask for encoding in encoded], device=self._device)
            with torch.autocast(self._device.type, enabled=False):  # Training's autocast would change labels.
                rows.update(zip(batch, network(ids, mask).cpu().numpy(), strict=True))
        return rows

    def recognises(self, report: str) -> bool:
        """Returns whether the report is plainly about the chest, and in English."""
        return is_chest_english(report)

    def fits_any_organ(self, report: str) -> bool:
        """Returns whether the report is a bare verdict or finding, which could be of any organ."""
        return fits_any_organ(report)

    def can_read(self, report: str) -> bool:
        """Returns whether the text could be a chest X-ray report in English."""
        return is_readable(report)


class _Network(torch.nn.Module):
    """CheXbert's network, with the attribute names that its checkpoint uses."""

    def __init__(self, config: BertConfig) -> None:
        super().__init__()
        self.bert = BertModel(config, add_pooling_layer=False)
        self.linear_heads = torch.nn.ModuleList(
            torch.nn.Linear(config.hidden_size, 2 if name == "No Finding" else 4) for name in _HEADS
        )

    def cls_state(self, ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        """Returns the (batch, width) state of the [CLS] token."""
        return self.bert(input_ids=ids, attention_mask=mask).last_hidden_state[:, 0]

    def forward(self, ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        """Returns (batch, 14): the class that each head chooses."""
        state = self.cls_state(ids, mask)
        return torch.stack([head(state).argmax(dim=1) for head in self.linear_heads], dim=1)


def _load_network(checkpoint: Path) -> _Network:
    """Returns the network with a checkpoint's weights. Pickled code in the file is never run."""
    try:
        stored = torch.load(checkpoint, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise MedreportError(
            f"{checkpoint} is not a checkpoint of plain tensors, and pickled code is never run. "
            "Use CheXbert's chexbert.pth."
        ) from error
    except Exception as error:  # PyTorch has no one error for a damaged file.
        raise MedreportError(f"Cannot read {checkpoint} as a checkpoint. Download it again.") from error
    try:
        weights = {
            key.removeprefix("module."): value
            for key, value in stored["model_state_dict"].items()
            if ".pooler." not in key and not key.endswith(".position_ids")
        }
        with torch.random.fork_rng(devices=[]):  # Labelling must not shift a run's random numbers.
            network = _Network(_infer_config(weights))
        network.load_state_dict(weights)
    except (AttributeError, IndexError, KeyError, RuntimeError, TypeError, ValueError) as error:
        raise MedreportError(
            f"{checkpoint} is not a CheXbert checkpoint: its model_state_dict must hold module.bert.* "
            "and module.linear_heads.0 to 13."
        ) from error
    return network


def _infer_config(weights: dict[str, Any]) -> BertConfig:
    """Returns a configuration with the sizes that the weights imply. CheXbert's are those of BERT-base."""
    words, width = weights["bert.embeddings.word_embeddings.weight"].shape
    return BertConfig(
        vocab_size=words,
        hidden_size=width,
        num_attention_heads=max(width // _ATTENTION_HEAD_WIDTH, 1),
        num_hidden_layers=sum(key.endswith("intermediate.dense.weight") for key in weights),
        intermediate_size=len(weights["bert.encoder.layer.0.intermediate.dense.weight"]),
        max_position_embeddings=len(weights["bert.embeddings.position_embeddings.weight"]),
    )


def _load_tokenizer(checkpoint: Path, config: BertConfig) -> BertWordPieceTokenizer:
    """Returns the tokenizer of the vocab.txt beside the checkpoint, or else of the hub's."""
    vocabulary = checkpoint.with_name("vocab.txt")
    if not vocabulary.is_file():
        vocabulary = _download(*_VOCABULARY, "put it beside the checkpoint")
    try:
        tokenizer = BertWordPieceTokenizer(str(vocabulary), lowercase=True)
    except Exception as error:  # The tokenizers package raises a plain Exception.
        raise MedreportError(f"{vocabulary} is not the vocab.txt of {_VOCABULARY[0]}.") from error
    if tokenizer.get_vocab_size() != config.vocab_size:
        raise MedreportError(
            f"{vocabulary} has {tokenizer.get_vocab_size()} words and {checkpoint} has {config.vocab_size}. "
            "Put the checkpoint's own vocab.txt beside it."
        )
    tokenizer.enable_truncation(config.max_position_embeddings)
    tokenizer.enable_padding()
    return tokenizer


def _download(repository: str, file: str, remedy: str) -> Path:
    """Returns the local path of a hub file. If it cannot be fetched, the error suggests `remedy`."""
    try:
        return Path(hf_hub_download(repository, file))
    except Exception as error:  # The errors of the hub, the HTTP client and the disk share no base.
        raise MedreportError(
            f"Cannot download {file} from {repository} on the Hugging Face hub ({type(error).__name__}). "
            f"Fetch it another way and {remedy}, or use the labeller `rules`, which needs no download."
        ) from error
