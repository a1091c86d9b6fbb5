"""The training loop. A method supplies the losses of each step; all else is the same for every method."""

import logging
import math
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from filelock import FileLock
from tqdm import tqdm

from medreport.errors import NonFiniteLossError
from medreport.methods.base import Course, Epoch, Method
from medreport.metrics.diversity import diversity
from medreport.training.checkpoints import Progress, changing_weights, plain
from medreport.training.hardware import compute_type
from medreport.training.optimiser import make_optimiser, rate_factor
from medreport.training.settings import Training

History = list[dict[str, float]]

log = logging.getLogger(__name__)


class Trainer:
    """`watch` is shown the whole history after every epoch."""

    def __init__(
        self, model: Method, course: Course, train: Training, seed: int, watch: Callable[[History], None]
    ) -> None:
        self.model, self.course, self.train, self.seed, self.watch = model, course, train, seed, watch
        self.device = course.training.device
        self.dtype = compute_type(train.precision, self.device)
        self.optimiser = make_optimiser(model, train)
        self.scaler = torch.amp.GradScaler(self.device.type, enabled=self.dtype == torch.float16)
        self.progress = Progress()

    def fit(self, checkpoint: Path, pretraining: Path) -> Progress:
        """Trains from wherever the checkpoints stand, and leaves the model with its best weights."""
        before = self.model.pretraining_epochs
        if not self._resume(checkpoint) and before:
            pretraining.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(pretraining.with_suffix(".lock")):
                self._resume(pretraining)
                self._run(0, before, pretraining)
        if len(self.progress.history) == before:
            self.optimiser.state.clear()  # AMSGrad would hold pretraining's larger gradients against the rest
        self._run(before, self.train.epochs, checkpoint)
        self.model.load_state_dict(self.progress.best_weights, strict=False)
        return self.progress

    def _resume(self, checkpoint: Path) -> bool:
        progress = Progress.load(checkpoint)
        if progress is None:
            return False
        self.progress = progress
        self.model.load_state_dict(progress.weights, strict=False)
        self.optimiser.load_state_dict(progress.optimiser)
        if progress.scaler:  # empty where the checkpoint was made at another precision
            self.scaler.load_state_dict(progress.scaler)
        log.info("Resuming after epoch %d, counting any pretraining.", len(progress.history))
        self.watch(progress.history)
        return True

    def _run(self, before: int, epochs: int, checkpoint: Path) -> None:
        """Pretraining or the training after it: `epochs` epochs that follow `before` others."""
        progress, history, key = self.progress, self.progress.history, f"val_{self.train.select}"
        pretraining = before < self.model.pretraining_epochs
        patience = max(1, math.ceil(self.train.patience * epochs - 1e-9))
        name = "Pretraining" if pretraining else "Training"
        with tqdm(desc=name, total=epochs, initial=len(history) - before, unit="epoch", disable=None) as bar:
            while len(history) < before + epochs:
                if progress.best_epoch and len(history) - progress.best_epoch >= patience:
                    break
                started = time.perf_counter()
                row = self._epoch(len(history) + 1 - before, epochs, pretraining)
                reports = self._validate(row)
                history.append({**row, "seconds": time.perf_counter() - started})
                progress.weights = changing_weights(self.model)
                if not pretraining and (
                    not progress.best_epoch or row[key] > history[progress.best_epoch - 1][key]
                ):
                    progress.best_epoch, progress.best_weights = len(history), progress.weights
                    progress.best_reports = reports
                progress.optimiser, progress.scaler = self.optimiser.state_dict(), self.scaler.state_dict()
                progress.save(checkpoint)
                self.watch(history)
                summary = ", ".join(f"{k} {row[k]:.3f}" for k in ("loss", key, "val_distinct"))
                bar.set_postfix_str(summary, refresh=False)
                bar.update()
                if bar.disable:
                    log.info("%s epoch %d of %d: %s", name, len(history) - before, epochs, summary)

    def _epoch(self, number: int, total: int, pretraining: bool) -> dict[str, float]:
        # All chance in an epoch comes from the seed and the epoch's number, so a resume repeats it exactly.
        overall = len(self.progress.history) + 1
        rng = np.random.default_rng((self.seed, overall))
        torch.manual_seed(int(rng.integers(2**63)))
        factor = rate_factor(number, total, self.train)
        for group in self.optimiser.param_groups:
            group["lr"] = group["initial_lr"] * factor

        epoch = Epoch(self.course, number, total, pretraining, rng, self.progress.memory)
        steps, seen = self.model.train().steps(epoch), defaultdict(list)
        with tqdm(desc=f"Epoch {overall}", unit="step", leave=False, disable=None, delay=2) as bar:
            while True:
                with torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32):
                    losses = next(steps, None)
                if losses is None:
                    break
                values = torch.stack(list(losses.values()))
                for name, value in zip(losses, values.tolist(), strict=True):
                    if not math.isfinite(value):
                        raise NonFiniteLossError(
                            f"The loss {name!r} became {value} (NaN or infinite) in epoch {overall}. "
                            "Lower train.lr, set train.clip, or set train.precision to float32."
                        )
                    seen[f"loss_{name}"].append(value)
                self._descend(values.sum())
                bar.update()
        means = {name: float(np.mean(values)) for name, values in seen.items()}
        loss = float(np.mean(list(means.values())))
        self.progress.memory = plain(epoch.memory)
        own = {name: float(value) for name, value in epoch.log.items()}
        return {"epoch": overall, "loss": loss, **means, "lr": self.train.lr * factor, **own}

    def _descend(self, loss: torch.Tensor) -> None:
        self.optimiser.zero_grad()  # to None, so that AdamW leaves alone what this step does not reach
        self.scaler.scale(loss).backward()
        if self.train.clip:
            self.scaler.unscale_(self.optimiser)
            torch.nn.utils.clip_grad_norm_(self.model.parameters(), self.train.clip)
        self.scaler.step(self.optimiser)
        self.scaler.update()

    @torch.no_grad()
    def _validate(self, row: dict[str, float]) -> list[str]:
        """Adds the validation scores to `row`, and returns the reports."""
        course, model = self.course, self.model.eval()
        batches = course.validation.in_order(course.decode_batch)
        reports = [report for batch in batches for report in model.write(batch, course.search)]
        texts = [report.text for report in reports]
        row[f"val_{self.train.select}"] = course.score(texts)
        shares = diversity(texts, [report.cut_off for report in reports])
        row.update({f"val_{name}": share for name, share in shares.items()})
        return texts
