"""Runs the training loop. A method supplies each step's losses, and all else is the same for every method."""

import logging
import math
import os
import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from filelock import FileLock

from medreport.data import ranks
from medreport.data.devices import sync_interval
from medreport.data.loader import Loader, LoaderState
from medreport.methods.base import Epoch, Method, TrainingData
from medreport.metrics.diversity import diversity
from medreport.metrics.objective import Objective
from medreport.nn.checkpoint_names import Weights
from medreport.progress import progress
from medreport.training.checkpoints import (
    DeferredSignals,
    History,
    TrainingState,
    copy_trainable_state,
    epoch_state_dict,
    load_epoch_state_dict,
    plain_copy,
    rank_state,
    restore_checkpoint,
    save_checkpoint,
)
from medreport.training.config import HardwareConfig, TrainingConfig
from medreport.training.likelihood import reference_nll, reference_word_counts
from medreport.training.loss_meter import LossMeter
from medreport.training.optimizer import Updater, lr_factor
from medreport.training.outside_data import with_outside_losses
from medreport.training.self_critical import frozen_copy, make_reward, reward_steps

LOSS_SYNC_STEPS = 32  # Reading a loss blocks the GPU, so losses are read in groups.
CHECKPOINT_POLL_STEPS = 8  # Agreeing on a checkpoint costs several processes an all_gather.
# On a GPU, saving a large model can take longer than an epoch. If a save takes more than these seconds, the
# end of an epoch is saved only so often that saving stays within this share of the time.
QUICK_SAVE_SECONDS = 1.0
MAX_SAVING_SHARE = 0.05

log = logging.getLogger(__name__)


class Trainer:
    """Trains a model, validates it after every epoch, and keeps the weights of its best epoch.

    `on_epoch_end` is called with the whole history. With `fine_tuning`, the model is already trained: it
    skips pretraining, and is validated once before the first epoch. A checkpoint is saved after every epoch
    where that is cheap, at least every `checkpoint_seconds`, and before a signal stops the run.
    """

    def __init__(
        self,
        model: Method,
        data: TrainingData,
        config: TrainingConfig,
        seed: int,
        on_epoch_end: Callable[[History], None],
        *,
        fine_tuning: bool = False,
        checkpoint_seconds: float = HardwareConfig.checkpoint_seconds,
    ) -> None:
        self.model = model
        self.data = data
        self.config = config
        self.seed = seed
        self.on_epoch_end = on_epoch_end
        self.fine_tuning = fine_tuning
        self.checkpoint_seconds = checkpoint_seconds
        self.updater = Updater(model, config, data.training.device)
        self.reward = make_reward(config.rewards, model.vocabulary, data) if config.rewards else None
        # It is copied before any checkpoint is loaded, so that a resumed run has the same one.
        self._reference = frozen_copy(model) if config.rewards and config.kl_weight else None
        self.state = TrainingState()

        self._pretraining_epochs = 0 if fine_tuning else model.pretraining_epochs
        self._checkpoint_path: Path | None = None  # of the phase that is running
        self._signals = DeferredSignals()
        self._batches_since_poll = 0
        self._last_saved = time.monotonic()
        self._save_seconds = 0.0  # how long the last save took
        self._epoch_started = time.perf_counter()

    def fit(self, checkpoint: Path, pretraining_checkpoint: Path) -> TrainingState:
        """Trains the model, resuming from either checkpoint if it exists, and loads its best weights.

        Several runs may share one `pretraining_checkpoint`. The first pretrains, while the others wait.
        """
        resumed = self._resume(checkpoint)
        if self._pretraining_epochs and not resumed:
            self._pretrain(pretraining_checkpoint)
        if self.fine_tuning and not self.state.start:
            scores, _ = self._validate()
            self.state.start = ranks.all_gather({"epoch": 0, **scores})[0]
            self.on_epoch_end(self.state.rows)
        if len(self.state.history) == self._pretraining_epochs and not self.state.under_way:
            # AMSGrad would remember pretraining's larger gradients, and shrink every later step.
            self.updater.optimizer.state.clear()
        self._run_phase(self.config.epochs, checkpoint, pretraining=False)
        if not math.isfinite(self._best_score()):
            log.warning(
                "%s was undefined after every epoch, so the first is kept.", self.config.selection_column
            )
        self.model.load_state_dict(self.state.best_weights, strict=False)
        return self.state

    def _pretrain(self, checkpoint: Path) -> None:
        """Runs whatever pretraining epochs the shared checkpoint lacks, under a lock against other runs."""
        checkpoint.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(checkpoint.with_suffix(".lock")) if ranks.rank() == 0 else nullcontext():
            ranks.barrier()
            self._resume(checkpoint)
            self._run_phase(self._pretraining_epochs, checkpoint, pretraining=True)

    def _resume(self, checkpoint: Path) -> bool:
        """Restores the run from a checkpoint, and returns whether there was one."""
        state = restore_checkpoint(checkpoint, self.model, self.updater.optimizer)
        if state is None:
            return False
        self.state = state
        if state.scaler:  # It is empty if the checkpoint was saved at another precision.
            self.updater.scaler.load_state_dict(state.scaler)
        if state.under_way:
            log.info("Resuming inside epoch %d, counting any pretraining.", len(state.history) + 1)
        else:
            log.info("Resuming after epoch %d, counting any pretraining.", len(state.history))
        self.on_epoch_end(state.rows)
        return True

    def _run_phase(self, epochs: int, checkpoint: Path, *, pretraining: bool) -> None:
        """Runs the remaining epochs of pretraining, or of the training after it, until patience runs out."""
        history = self.state.history
        earlier_epochs = 0 if pretraining else self._pretraining_epochs
        finished = len(history) - earlier_epochs
        title = "Pretraining" if pretraining else "Training"
        self._checkpoint_path = checkpoint
        bar = progress(
            None, title, "epochs", total=epochs, initial=finished, leave=True, hidden=ranks.rank() > 0
        )
        with self._signals, bar:
            for number in range(finished + 1, epochs + 1):
                if self._is_out_of_patience():
                    break
                self._run_epoch(number, epochs, pretraining=pretraining)
                summary = self._summarise(history[-1])
                bar.set_postfix_str(summary, refresh=False)
                bar.update()
                if os.environ.get("MEDREPORT_LOG_EPOCHS"):
                    log.info("%s epoch %d of %d: %s", title, number, epochs, summary)

    def _run_epoch(self, number: int, epochs: int, *, pretraining: bool) -> None:
        """Trains and validates one epoch, adds it to the history, and saves a checkpoint."""
        state = self.state
        self._epoch_started = time.perf_counter() - state.under_way.get("seconds", 0.0)
        # A run that was stopped during validation has saved the epoch's training results.
        row = state.under_way.get("row") or self.train_epoch(number, epochs, pretraining=pretraining)
        scores, reports = self._validate(lambda: self._checkpoint_if_due(lambda: {"row": row}))
        # Devices may round a reward differently, yet must stop together, so all take the first one's row.
        row = ranks.all_gather(row | scores)[0]
        state.history.append({**row, "seconds": self._epoch_seconds()})
        state.under_way = {}
        is_best = not pretraining and self._is_best(row[self.config.selection_column])
        if is_best:
            state.best_epoch = len(state.history)
            state.best_weights = copy_trainable_state(self.model, self.updater.optimizer)
            state.best_reports = reports
        if number == epochs or self._is_out_of_patience() or self._signals.pending or self._can_afford_save():
            self._save_checkpoint(weights=state.best_weights if is_best else None)
        self.on_epoch_end(state.rows)

    def train_epoch(self, number: int, epochs: int, *, pretraining: bool) -> dict[str, float]:
        """Takes the steps of epoch `number` of a phase's `epochs`, and returns its losses and speed.

        To resume in mid-epoch, the steps are started again, and the loader skips the batches already used.
        """
        loader = self.data.training
        overall_number = len(self.state.history) + 1
        # All randomness in an epoch comes from the seed and the epoch's number, so a resume repeats it.
        rng = np.random.default_rng((self.seed, overall_number))
        torch.manual_seed(int(rng.integers(2**63)) + ranks.rank())
        saved = self.state.under_way.get("place", {})
        epoch = Epoch(
            course=self.data,
            number=number,
            total=epochs,
            pretraining=pretraining,
            rng=rng,
            memory=deepcopy(self.state.memory),
            snapshot=self.updater.snapshot,
            notes=rank_state(saved)["notes"] if saved else {},
        )
        # Sampling a report blocks the GPU at every step anyway, and NaN weights would crash it.
        sync_steps = 1 if self.reward else sync_interval(loader.device, LOSS_SYNC_STEPS)
        meter = LossMeter(overall_number, sync_steps, saved.get("sums"))

        def between_batches() -> None:
            nonlocal saved
            if saved:  # In a resumed epoch, the first call comes at the batch where the run stopped.
                load_epoch_state_dict(saved, epoch)
                saved = {}
            self._checkpoint_if_due(lambda: {"place": epoch_state_dict(epoch, meter.sums())})

        model = self.model.train()
        loader.samples_served = 0
        loader.seconds_waited = saved.get("waited", 0.0)
        resumable = self.reward or getattr(model.steps, "resumable", False)
        if resumable:
            loader.resume_state = LoaderState(
                between_batches, saved.get("batches", 0), saved.get("mapped", [])
            )
        if self.reward:
            steps = reward_steps(model, epoch, self.reward, self.config, self._reference)
        else:
            steps = model.steps(epoch)
        steps = with_outside_losses(steps, model, epoch)
        update_share = min(1, self.config.accumulation / len(loader))
        bar = progress(
            None, f"Epoch {overall_number}", "samples", total=len(loader.samples), hidden=ranks.rank() > 0
        )
        with bar, nullcontext() if resumable else self._signals.suspended():
            while (losses := self.updater.next_losses(steps)) is not None:
                share_done = _share_done(loader)
                factor = lr_factor(number, epochs, self.config, share_done, update_share)
                self.updater.update(meter.add(losses), factor)
                if not bar.n:  # Work before the first step, such as JIMA's ranking, would spoil the estimate.
                    bar.unpause()
                # tqdm leaves the time before an update of 0 out of its estimate, and JIMA's tasks draw their
                # batches together. Steps that draw none come at the end, and must still show a line.
                if (advance := round(share_done * len(loader.samples)) - bar.n) or share_done == 1:
                    bar.update(advance)
        self.updater.flush()
        self.state.memory = plain_copy(epoch.memory)
        loader.resume_state = None
        return {
            "epoch": overall_number,
            **meter.means(),
            "lr": self.config.lr * lr_factor(number, epochs, self.config),
            **{name: float(value) for name, value in epoch.log.items()},
            "samples_per_second": loader.samples_served / self._epoch_seconds(),
            "data_wait_seconds": loader.seconds_waited,
        }

    @torch.no_grad()
    def _validate(
        self, between_batches: Callable[[], None] = lambda: None
    ) -> tuple[dict[str, float], list[str]]:
        """Generates a report for each validation study, and returns their scores and their texts."""
        data = self.data
        model = self.model.eval()
        loader = replace(data.validation, resume_state=LoaderState(between_batches))
        reports = loader.map(
            lambda batch: model.write(batch, data.search), data.decode_batch, "Validating", resumable=True
        )
        texts = [report.text for report in reports]

        scores = {}
        if self.reward:
            scores["val_reward"] = float(self.reward(reports, data.validation.samples).mean())
            scores |= _false_findings(texts, data)
        if self.config.select == "nll":
            total_nll = reference_nll(model, loader, data.decode_batch).sum()
            scores["val_nll"] = float(total_nll / reference_word_counts(model, loader).sum())
        elif self.config.select != "reward":
            scores[self.config.selection_column] = data.score(texts)
        shares = diversity(texts, [report.cut_off for report in reports])
        scores |= {f"val_{name}": share for name, share in shares.items()}
        return scores, texts

    def _checkpoint_if_due(self, describe_epoch: Callable[[], dict[str, Any]]) -> None:
        """Saves a checkpoint if it is time to or a signal is pending, and then lets the signal stop the run.

        It is called between batches. `describe_epoch` gives the unfinished epoch's state, for `under_way`.
        """
        self._batches_since_poll += 1
        if self.updater.accumulated:  # A checkpoint holds no gradients.
            return
        if ranks.world_size() > 1 and self._batches_since_poll < CHECKPOINT_POLL_STEPS:
            return
        self._batches_since_poll = 0
        is_due = time.monotonic() - self._last_saved >= self.checkpoint_seconds
        signals, due = zip(*ranks.all_gather((self._signals.pending, is_due)), strict=True)
        if any(signals) or any(due):
            self.state.under_way = describe_epoch() | {"seconds": self._epoch_seconds()}
            self._save_checkpoint()
        if any(signals):
            ranks.barrier()  # torchrun ends every process as soon as one of them ends.
            self._signals.pending = max(signals)
            self._signals.deliver()

    def _save_checkpoint(self, weights: Weights | None = None) -> None:
        """Saves the run. `weights` is a copy of the model's present weights, if one is at hand."""
        started = time.monotonic()
        self.state.weights = weights or copy_trainable_state(self.model, self.updater.optimizer)
        self.state.scaler = self.updater.scaler.state_dict()
        if self._checkpoint_path and ranks.rank() == 0:
            save_checkpoint(self.state, self._checkpoint_path, self.model, self.updater.optimizer)
        self._last_saved = time.monotonic()
        self._save_seconds = self._last_saved - started

    def _can_afford_save(self) -> bool:
        """Returns whether saving is quick, or else brief beside the work done since the last save."""
        unsaved_seconds = time.monotonic() - self._last_saved
        return self._save_seconds <= max(QUICK_SAVE_SECONDS, MAX_SAVING_SHARE * unsaved_seconds)

    def _is_out_of_patience(self) -> bool:
        """Returns whether the validation score has not improved for as long as `train.patience` allows."""
        patience = max(1, math.ceil(self.config.patience * self.config.epochs - 1e-9))
        return bool(self.state.best_epoch) and len(self.state.history) - self.state.best_epoch >= patience

    def _best_score(self) -> float:
        return self.state.history[self.state.best_epoch - 1][self.config.selection_column]

    def _is_best(self, score: float) -> bool:
        """Returns whether a validation score makes its epoch the one to keep. An undefined one is worst."""
        if not self.state.best_epoch or self.config.keep == "last":
            return True
        best = self._best_score()
        improves = not math.isfinite(best) or self.config.direction * (score - best) > 0
        return math.isfinite(score) and improves

    def _epoch_seconds(self) -> float:
        """Returns how long the current epoch has run, including any time before a resume."""
        return time.perf_counter() - self._epoch_started

    def _summarise(self, row: dict[str, float]) -> str:
        """Returns an epoch's main figures as one line of text."""
        figures = [
            f"{name} {row[name]:.3f}" for name in ("loss", self.config.selection_column, "val_distinct")
        ]
        return ", ".join([*figures, f"{row['samples_per_second']:.0f} samples/s"])


def _share_done(loader: Loader) -> float:
    """Returns how much of the epoch is over. Steps that draw no batch from the loader count as its end."""
    # A method may read several streams of batches in step, as JIMA does for its three tasks.
    streams = max(1, loader.resume_state.iterators) if loader.resume_state else 1
    return min(1, loader.samples_served / (streams * len(loader.samples))) if loader.samples_served else 1


def _false_findings(texts: Sequence[str], data: TrainingData) -> dict[str, float]:
    """Returns `val_false_findings`, which shows a reward that is earned by guessing, where it is defined."""
    objective = Objective("false_findings")
    prepared, references = objective.prepare(texts, [sample.references for sample in data.validation.samples])
    if objective.metric.why_undefined(references):
        return {}
    share = objective.corpus_score(prepared, references)  # It is NaN if no report states a finding.
    return {"val_false_findings": share} if math.isfinite(share) else {}
