"""Trains each family of methods briefly on a device and on the CPU, and says whether the two agree."""

import logging
import platform
import tempfile
import traceback
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import astuple, dataclass, fields
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from medreport.bench.run import machine, markdown
from medreport.data.demo import write_demo
from medreport.data.vocabulary import Vocabulary, split_words
from medreport.files import file_digest
from medreport.methods.registry import get_method, method_names
from medreport.metrics.labels import get_labels
from medreport.progress import progress
from medreport.training.config import HardwareConfig, RunConfig
from medreport.training.hardware import compute_dtype
from medreport.training.model_folder import load_model
from medreport.training.predict import predict
from medreport.training.train import RunEnvironment, train

STUDIES, MAX_LENGTH = 60, 24
# These tolerances are relative. Rounding alone makes the losses differ by much less.
CPU_LOSS_TOLERANCE, MIXED_LOSS_TOLERANCE = 0.01, 0.05
MIN_SAME_REPORTS = 0.75  # Rounding may tip a near tie between two words.
_SMALL_MODEL = {"width": 32, "heads": 2, "layers": 1, "feed_forward": 48, "encoder_layers": 1}
_SMALL_MODEL |= {"encoder_feed_forward": 48, "slots": 4, "top_k": 3, "projection": 8, "pretraining_epochs": 2}
_NO_DROPOUT = dict.fromkeys(["dropout", "prompt_dropout", "patch_dropout", "lora_dropout"], 0.0)
_FAMILY_SETTINGS: dict[str, dict[str, Any]] = {
    "token_mixer": {"model": {"round_gap": 2}},
    "dcl": {"model": {"queue": 32, "nodes": 40, "graph_layers": 1}},
    "kgae": {"model": {"nodes": 20, "bank": 20, "alignment_epochs": 1, "reconstruction_epochs": 1}},
    "metransformer": {"model": {"experts": 2, "bilinear_layers": 1}},
    "timer": {"model": {"trial_every": 3}},
    "language_model": {"model": {"name": "tiny", "tuning": "full", "image_grid": 2}},
    "end_to_end": {"method": "token_mixer", "model": {"objective": "v"}, "trunk": {"fine_tune": True}},
    "self_critical": {"method": "rrg", "train": {"rewards": {"bleu4": 1.0}, "nll_weight": 1.0, "lr": 1e-5}},
}
# Each device draws its own random numbers, so for these families only the cross-entropy is compared.
_SAMPLING_FAMILIES = ("timer", "self_critical")

History = list[dict[str, float]]  # A row of losses and rates for each epoch.


@dataclass(frozen=True)
class Outcome:
    """How one family of methods behaved on the device, compared with the CPU."""

    family: str
    loss_gap: float | None = None  # The relative difference from the CPU's loss, in float32.
    mixed_gap: float | None = None  # That of the device's mixed precision from its own float32.
    same_reports: float | None = None  # The share of one model's reports that both devices generate alike.
    samples_per_second: float | None = None
    reports_per_second: float | None = None
    peak_mb: float | None = None
    error: str = ""

    @property
    def agrees(self) -> bool:
        """Whether the family ran, and its losses and reports are within the tolerances."""
        return (
            not self.error
            and (self.loss_gap or 0) <= CPU_LOSS_TOLERANCE
            and (self.mixed_gap or 0) <= MIXED_LOSS_TOLERANCE
            and (self.same_reports or 0) >= MIN_SAME_REPORTS
        )


def families() -> list[str]:
    """Returns every method, and the ways of training that are checked apart. `hub_vlm` needs a download."""
    return list(dict.fromkeys(name for name in (*method_names(), *_FAMILY_SETTINGS) if name != "hub_vlm"))


def run_config(family: str, precision: str = "float32") -> RunConfig:
    """Returns the settings of a small, two-epoch run of a family, without dropout."""
    overrides = _FAMILY_SETTINGS.get(family, {})
    method = overrides.get("method", family)
    keys = {field.name for field in fields(get_method(method).Settings)}
    model = {key: value for key, value in (_SMALL_MODEL | _NO_DROPOUT).items() if key in keys}
    model |= overrides.get("model", {})
    training = {"epochs": 2, "batch_size": 16, "lr": 0.002, "patience": 1.0, "precision": precision}
    trunk = {"image_size": 56} | overrides.get("trunk", {})
    return RunConfig.from_dict(
        {"method": method, "model": model, "trunk": trunk, "train": training | overrides.get("train", {})}
    )


def demo_studies(folder: Path) -> tuple[pd.DataFrame, Vocabulary]:
    """Draws the demo's studies and vocabulary without the readers' libraries. A third are for validation."""
    write_demo(raw := folder / "raw", STUDIES)
    table = pd.read_csv(raw / "reports.csv")
    table = table.assign(
        images=[[str(raw / name)] for name in table["image"]],
        image_digests=[[file_digest(raw / name)] for name in table["image"]],
        views=[[view] for view in table["view"]],
        reports=[[report] for report in table["report"]],
        split=np.where(table.index % 3, "train", "val"),
    )
    words = Counter(word for text in table.query("split == 'train'")["report"] for word in split_words(text))
    return table, Vocabulary([word for word, _ in words.most_common()], max_length=MAX_LENGTH)


def check(device: torch.device, chosen: Sequence[str]) -> Iterator[Outcome]:
    """Yields the outcome of each chosen family. A family that fails does not stop the others."""
    logging.getLogger("medreport").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as scratch:
        data = demo_studies(Path(scratch))
        for family in progress(chosen, "Checking", "families"):
            try:
                yield _compare(family, device, *data, Path(scratch, family))
            except Exception as error:
                traceback.print_exc()
                yield Outcome(family, error=f"FAILS: {type(error).__name__}")


def _compare(
    family: str, device: torch.device, studies: pd.DataFrame, vocabulary: Vocabulary, folder: Path
) -> Outcome:
    """Trains and decodes one family on the device and on the CPU, and measures the differences."""

    def train_on(name: str, target: torch.device, precision: str = "float32") -> History:
        environment = RunEnvironment(folder / name / "cache", folder / name, "", HardwareConfig(str(target)))
        config, out = run_config(family, precision), folder / name / "model"
        return train(config, 0, studies, vocabulary, out, environment, get_labels("rules")).history

    def predict_on(target: torch.device) -> pd.DataFrame:
        model, config = load_model(folder / "device" / "model")
        held_out, cache = studies[studies["split"] != "train"], folder / f"cache-{target.type}"
        return predict(model.to(target), held_out, "first", config.train.search, cache, 128, likelihood=True)

    def loss_gap(history: History, reference: History) -> float | None:
        key = "loss_report" if family in _SAMPLING_FAMILIES else "loss"
        return max((abs(a[key] / b[key] - 1) for a, b in zip(history, reference, strict=True)), default=None)

    cuda, cpu = device.type == "cuda", torch.device("cpu")
    if cuda:
        torch.cuda.init()  # A device has no memory statistics until CUDA has started.
        torch.cuda.reset_peak_memory_stats(device)
    with torch.backends.cudnn.flags(torch.backends.cudnn.enabled, allow_tf32=False):
        float32, reports = train_on("device", device), predict_on(device)
    mixed = train_on("mixed", device, "auto") if cuda else None
    return Outcome(
        family,
        loss_gap(float32, train_on("cpu", cpu)),
        loss_gap(mixed, float32) if mixed else None,
        float(np.mean(reports["prediction"] == predict_on(cpu)["prediction"])),
        (mixed or float32)[-1]["samples_per_second"] if float32 else None,
        len(reports) / reports.attrs["seconds"],
        torch.cuda.max_memory_allocated(device) / 1e6 if cuda else None,
    )


def report(outcomes: Sequence[Outcome], device: torch.device) -> str:
    """Returns the outcomes as Markdown to paste into an issue. It names no path, user or host."""
    versions = f"Python {platform.python_version()} on {platform.system()}."
    if device.type == "cuda":
        versions += f" CUDA {torch.version.cuda}. Mixed precision: {compute_dtype('auto', device)}."
    cells = [["Family", "Verdict", "Loss, from the CPU's", "Mixed, from float32", "Same reports"]]
    cells[0] += ["Samples/s", "Reports/s", "Peak MB"]
    for outcome in outcomes:
        verdict = outcome.error or ("agrees" if outcome.agrees else "DIFFERS")
        figures = zip(astuple(outcome)[1:-1], [".1e", ".1e", ".0%", ".0f", ".0f", ".0f"], strict=True)
        texts = ["" if value is None else format(value, spec) for value, spec in figures]
        cells.append([outcome.family, verdict, *texts])
    about = f"Small models on {STUDIES} synthetic studies. The rates include each call's fixed cost."
    return "\n\n".join([f"{machine(device)} {versions}", markdown(cells), about])
