"""The training loop. A method supplies the losses of each step; all else is the same for every method."""

import logging
import math
import os
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import torch
from filelock import FileLock
from tqdm import tqdm

from medreport.data import ranks
from medreport.errors import NonFiniteLossError
from medreport.methods.base import Course, Epoch, Method
from medreport.metrics.diversity import diversity
from medreport.training.checkpoints import History, Progress, changing_weights, plain
from medreport.training.likelihood import nats, words
from medreport.training.optimiser import rate_factor
from medreport.training.recipe import Training
from medreport.training.rewards import make_reward
from medreport.training.self_critical import self_critical_steps
from medreport.training.updates import Updater

log = logging.getLogger(__name__)


def _log_interval() -> float:
    """Where no terminal shows a bar, epochs get a line, but no more than one in so many seconds."""
    return 0 if os.environ.get("MEDREPORT_LOG_EPOCHS") else 60


class Trainer:
    """`watch` is shown the whole history after every epoch. A `trained` model needs no pretraining."""

    def __init__(
        self,
        model: Method,
        course: Course,
        train: Training,
        seed: int,
        watch: Callable[[History], None],
        *,
        trained: bool = False,
    ) -> None:
        self.model, self.course, self.train, self.seed, self.watch = model, course, train, seed, watch
        self.trained, self.pretraining_epochs = trained, 0 if trained else model.pretraining_epochs
        self.updater = Updater(model, train, course.training.device)
        self.reward = make_reward(train.rewards, model.vocabulary, course) if train.rewards else None
        self.progress = Progress()
        self.quiet = True if ranks.rank() else None  # tqdm's `disable`
        self.logged = time.monotonic()

    def fit(self, checkpoint: Path, pretraining: Path) -> Progress:
        """Trains from wherever the checkpoints stand, and leaves the model with its best weights."""
        before = self.pretraining_epochs
        if not self._resume(checkpoint) and before:
            pretraining.parent.mkdir(parents=True, exist_ok=True)
            with nullcontext() if ranks.rank() else FileLock(pretraining.with_suffix(".lock")):
                ranks.barrier()
                self._resume(pretraining)
                self._run(0, before, pretraining)
        if self.trained and not self.progress.start:
            self.progress.start = {"epoch": 0}
            self._validate(self.progress.start)
            self.watch(self.progress.rows)
        if len(self.progress.history) == before:
            # AMSGrad would hold pretraining's larger gradients against the rest.
            self.updater.optimiser.state.clear()
        self._run(before, self.train.epochs, checkpoint)
        if not math.isfinite(self.progress.history[self.progress.best_epoch - 1][self.train.watched]):
            log.warning("%s was undefined after every epoch, so the first is kept.", self.train.watched)
        self.model.load_state_dict(self.progress.best_weights, strict=False)
        return self.progress

    def _resume(self, checkpoint: Path) -> bool:
        progress = Progress.load(checkpoint)
        if progress is None:
            return False
        self.progress = progress
        self.model.load_state_dict(progress.weights, strict=False)
        self.updater.optimiser.load_state_dict(progress.optimiser)
        if progress.scaler:  # empty where the checkpoint was made at another precision
            self.updater.scaler.load_state_dict(progress.scaler)
        log.info("Resuming after epoch %d, counting any pretraining.", len(progress.history))
        self.watch(progress.rows)
        return True

    def _run(self, before: int, epochs: int, checkpoint: Path) -> None:
        """Pretraining or the training after it: `epochs` epochs that follow `before` others."""
        progress, history, key = self.progress, self.progress.history, self.train.watched
        pretraining = before < self.pretraining_epochs
        patience = max(1, math.ceil(self.train.patience * epochs - 1e-9))
        name, done = "Pretraining" if pretraining else "Training", len(history) - before
        with tqdm(desc=name, total=epochs, initial=done, unit="epoch", disable=self.quiet) as bar:
            while len(history) < before + epochs:
                if progress.best_epoch and len(history) - progress.best_epoch >= patience:
                    break
                started = time.perf_counter()
                row = self._epoch(len(history) + 1 - before, epochs, pretraining)
                reports = self._validate(row)
                history.append({**row, "seconds": time.perf_counter() - started})
                progress.weights = changing_weights(self.model)
                if not pretraining and (not progress.best_epoch or self._beats_best(row[key])):
                    progress.best_epoch, progress.best_weights = len(history), progress.weights
                    progress.best_reports = reports
                progress.optimiser = self.updater.optimiser.state_dict()
                progress.scaler = self.updater.scaler.state_dict()
                if not ranks.rank():
                    progress.save(checkpoint)
                self.watch(progress.rows)
                summary = ", ".join(f"{k} {row[k]:.3f}" for k in ("loss", key, "val_distinct"))
                summary += f", {row['samples_per_second']:.0f} samples/s"
                bar.set_postfix_str(summary, refresh=False)
                bar.update()
                if bar.disable and time.monotonic() - self.logged >= _log_interval():
                    self.logged = time.monotonic()
                    log.info("%s epoch %d of %d: %s", name, len(history) - before, epochs, summary)

    def _beats_best(self, score: float) -> bool:
        """An undefined score is the worst."""
        best = self.progress.history[self.progress.best_epoch - 1][self.train.watched]
        return math.isfinite(score) and (not math.isfinite(best) or self.train.direction * (score - best) > 0)

    def _epoch(self, number: int, total: int, pretraining: bool) -> dict[str, float]:
        # All chance in an epoch comes from the seed and the epoch's number, so a resume repeats it exactly.
        overall, loader, train = len(self.progress.history) + 1, self.course.training, self.train
        rng = np.random.default_rng((self.seed, overall))
        torch.manual_seed(int(rng.integers(2**63)) + ranks.rank())
        epoch = Epoch(
            self.course, number, total, pretraining, rng, self.progress.memory, self.updater.snapshot
        )
        model, seen = self.model.train(), defaultdict(list)
        steps = (
            self_critical_steps(model, epoch, self.reward, train.nll_weight)
            if self.reward
            else model.steps(epoch)
        )
        loader.served, loader.waited, started = 0, 0.0, time.perf_counter()
        with tqdm(desc=f"Epoch {overall}", unit="step", leave=False, disable=self.quiet, delay=2) as bar:
            while (losses := self.updater.next_losses(steps)) is not None:
                values = torch.stack(list(losses.values()))
                for name, value in zip(
                    losses, (ranks.all_reduce(values) / ranks.world_size()).tolist(), strict=True
                ):
                    if not math.isfinite(value):
                        raise NonFiniteLossError(
                            f"The loss {name!r} became {value} (NaN or infinite) in epoch {overall}. "
                            "Lower train.lr, set train.clip, or set train.precision to float32."
                        )
                    seen[f"loss_{name}"].append(value)
                done = min(1, loader.served / len(loader.samples)) or 1
                self.updater.update(values.sum(), rate_factor(number, total, train, done))
                bar.update()
        self.updater.flush()
        means = {name: float(np.mean(values)) for name, values in seen.items()}
        self.progress.memory = plain(epoch.memory)
        return {
            "epoch": overall,
            "loss": float(np.mean(list(means.values()))),
            **means,
            "lr": train.lr * rate_factor(number, total, train),
            **{name: float(value) for name, value in epoch.log.items()},
            "samples_per_second": loader.served / (time.perf_counter() - started),
            "data_wait_seconds": loader.waited,
        }

    @torch.no_grad()
    def _validate(self, row: dict[str, float]) -> list[str]:
        """Adds the validation scores to `row`, and returns the reports."""
        course, model = self.course, self.model.eval()
        reports = course.validation.map(lambda batch: model.write(batch, course.search), course.decode_batch)
        texts = [report.text for report in reports]
        if self.reward:
            row["val_reward"] = float(self.reward(reports, course.validation.samples).mean())
        if self.train.select == "nll":
            loader = course.validation
            row["val_nll"] = float(
                nats(model, loader, course.decode_batch).sum() / words(model, loader).sum()
            )
        elif self.train.select != "reward":
            row[self.train.watched] = course.score(texts)
        shares = diversity(texts, [report.cut_off for report in reports])
        row.update({f"val_{name}": share for name, share in shares.items()})
        row.update(ranks.all_gather(row)[0])  # devices may round a reward differently, yet must stop together
        return texts
