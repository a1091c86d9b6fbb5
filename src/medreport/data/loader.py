"""Turns studies into samples, and samples into batches of tensors."""

import logging
import math
import time
from collections.abc import Callable, Iterator, Sequence, Sized
from copy import copy
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from types import MappingProxyType
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from medreport.data import ranks
from medreport.data.cache import input_digest
from medreport.data.context import PRIOR_DIGEST, PRIOR_IMAGE
from medreport.data.devices import send
from medreport.data.studies import Context, study_contexts
from medreport.data.threads import prefetch_map
from medreport.data.transforms import Variant
from medreport.data.views import Views, reading_order
from medreport.data.vocabulary import PAD, Tokenizer
from medreport.progress import progress

log = logging.getLogger(__name__)

T = TypeVar("T")
MAX_FUSED_VIEWS = 3
LENGTH_POOL_BATCHES = 8  # The reports of this many batches are sorted by length together, to spare padding.
PREFETCH_THREADS = 4  # This many batches are read ahead of a GPU.


class Sample(NamedTuple):
    """One example for a model: the images that it reads of a study, and one report."""

    images: tuple[Variant, ...]
    tokens: np.ndarray  # These are the target report's, from its start token on.
    references: Sequence[str]  # In training this is the target's text, and otherwise all the study's reports.
    normal: bool | None
    context: Context = MappingProxyType({})
    patient: str = ""  # It is empty unless the study comes from a table.

    @property
    def prior(self) -> tuple[Variant, ...]:
        """The previous study's image, if there is one and the model reads it."""
        path = self.context.get(PRIOR_IMAGE)
        return (Variant(path, self.context.get(PRIOR_DIGEST, "")),) if path else ()


@dataclass
class Batch:
    """A batch of studies. Each may have several images, which lie one after another in `images`."""

    rows: np.ndarray  # (studies,) indices into the loader's samples
    images: Tensor  # (images, 3, size, size) bytes, or (images, patches, channels) cached features
    present: Tensor  # (studies, views), true for each view that a study has
    tokens: Tensor  # (studies, length), padded
    size: int = 0  # This counts the studies of the whole batch, of which each process may hold a part.
    context: dict[str, list[str]] = field(default_factory=dict)  # A study's text is empty where unknown.
    prior_images: Tensor | None = None  # These are like `images`, for the studies that have a `prior_image`.
    patients: Sequence[str] = ()  # A study's patient is empty where unknown.
    input_digests: Sequence[str] = ()  # Where `images` holds features, these name the pixels behind them.

    def __post_init__(self) -> None:
        self.size = self.size or len(self.rows)

    def to(self, device: torch.device) -> "Batch":
        """Returns the batch with its tensors on `device`."""
        return self._map_tensors(lambda tensor: send(tensor, device))

    def encoded(self, name: str, tokenizer: Tokenizer, max_length: int = 256) -> Tensor:
        """Returns `context[name]` as padded tokens, (studies, length). Empty text is a start and an end."""
        tokenizer = copy(tokenizer)
        tokenizer.max_length = max_length
        rows = [tokenizer.encode_text(text) for text in self.context[name]]
        return send(_pad_tokens(rows, tokenizer.pad), self.tokens.device)

    def image_seeds(self) -> list[int]:
        """Returns a number for each study that depends on nothing but the pixels that the model reads.

        If no image is read, the report that is given in its place decides.
        """
        if not self.images.numel():
            return [int(input_digest(row[row != PAD]), 16) for row in self.tokens.numpy(force=True)]
        digests = iter(self.input_digests or map(input_digest, self.images.numpy(force=True)))
        return [int("".join(islice(digests, views)), 16) for views in self.present.sum(1).tolist()]

    def by_study(self, values: Tensor) -> Tensor:
        """Regroups (images, ...) as (studies, views, ...), with zeros for the views that a study lacks."""
        if self.present.shape[1] == 1:
            return values[:, None]
        present = self.present.flatten()
        image_of_slot = (present.cumsum(0) - 1).clamp(min=0)
        absent = ~present.view(-1, *[1] * (values.ndim - 1))
        return values.index_select(0, image_of_slot).masked_fill(absent, 0).unflatten(0, self.present.shape)

    def patches(self, values: Tensor) -> tuple[Tensor, Tensor | None]:
        """Regroups (images, patches, ...) as (studies, views × patches, ...), and returns a mask with it.

        The mask, (studies, views × patches), is true for real patches. It is None if there is only one view.
        """
        mask = self.present.repeat_interleave(values.shape[1], 1) if self.present.shape[1] > 1 else None
        return self.by_study(values).flatten(1, 2), mask

    def mean_of_views(self, values: Tensor) -> Tensor:
        """Averages (images, ...) over each study's images, giving (studies, ...)."""
        return self.by_study(values).sum(1) / self.present.sum(1).view(-1, *[1] * (values.ndim - 1))

    def _map_tensors(self, function: Callable[[Tensor], Tensor]) -> "Batch":
        return replace(
            self,
            images=function(self.images),
            present=function(self.present),
            tokens=function(self.tokens),
            prior_images=None if self.prior_images is None else function(self.prior_images),
        )


@dataclass
class LoaderState:
    """A record of how far an epoch has read its samples, so that a stopped epoch can resume.

    On resume the epoch is run again from its start, and the loader skips the batches already used.
    """

    pause: Callable[[], None]  # The loader calls this wherever a checkpoint may be written.
    batches: int = 0  # Each of the epoch's `shuffled` iterators has yielded this many.
    mapped: list[Any] = field(default_factory=list)  # These are the results so far of its resumable `map`.
    iterators: int = 0  # This counts the `shuffled` iterators that the epoch has opened.
    started: bool = False  # Once reading has started, a new iterator belongs to a step, and not to the epoch.


@dataclass
class Loader:
    """Makes batches of samples on a device, either in order or shuffled and augmented."""

    samples: Sequence[Sample]
    read: Callable[[Sequence[Variant]], np.ndarray]  # It returns the images' pixels or cached features.
    variants: int  # `read` offers each image in this many forms, the uncropped one included.
    batch_size: int
    device: torch.device
    pool: int = LENGTH_POOL_BATCHES
    samples_served: int = 0  # `shuffled` has yielded this many samples, counting all processes.
    seconds_waited: float = 0.0  # Its callers have waited this many seconds for them.
    pad: int = PAD
    input_digest: Callable[[Variant], str] | None = None  # It is set if `read` returns features.
    resume_state: LoaderState | None = None  # It is set during an epoch that can be resumed in the middle.

    def __len__(self) -> int:
        return math.ceil(len(self.samples) / self.batch_size)

    def in_order(self, batch_size: int | None = None) -> Iterator[Batch]:
        """Yields every sample once, in order and without augmentation."""
        return self._load(self._ordered_indices(batch_size))

    def map(
        self,
        function: Callable[[Batch], Sequence[T]],
        batch_size: int,
        title: str = "Working",
        *,
        resumable: bool = False,
    ) -> list[T]:
        """Applies `function` to the batches in order, and returns its result for every sample.

        Several processes share the batches, and each gets all the results. Those of an epoch's one
        `resumable` map go into its checkpoints, so they must be plain data.
        """
        state = self.resume_state if resumable else None
        results: list[T] = state.mapped if state else []
        batches = self._ordered_indices(batch_size, start=len(results))
        processes = ranks.world_size()
        local_batches = self._load(batches[ranks.rank() :: processes])
        for _ in progress(batches[::processes], title, "batches", hidden=ranks.rank() > 0):
            if state:
                state.pause()
            batch = next(local_batches, None)
            results += chain(*ranks.all_gather([] if batch is None else function(batch)))
        return results

    def shuffled(
        self,
        rng: np.random.Generator,
        among: np.ndarray | None = None,
        *,
        whole: bool = False,
        images: bool = True,
    ) -> Iterator[Batch]:
        """Yields one epoch of shuffled, augmented batches.

        Given the indices `among`, only those samples are used, and they are repeated to fill the epoch. Of
        several processes, each gets its own part of every batch, unless `whole` is set. Without `images`
        none is read, and each stands in the batch as an empty row.
        """
        batches = self._shuffled_indices(rng, among)
        state = self.resume_state if self.resume_state and not self.resume_state.started else None
        skip = state.batches if state else 0
        self.samples_served += sum(map(len, batches[:skip]))
        loader = self if images else replace(self, read=no_images)
        loaded = self._count_and_time(loader._load(batches, rng.spawn(1)[0], whole=whole, skip=skip))
        if not state:
            return loaded
        state.iterators += 1
        # The epoch's first iterator records the position for all of them, so they must be read in step.
        return _record_position(loaded, state) if state.iterators == 1 else loaded

    def random_batch(self, rng: np.random.Generator) -> Batch:
        """Returns one augmented batch of random samples. Of several processes, each gets its own part."""
        rows = rng.choice(len(self.samples), min(self.batch_size, len(self.samples)), replace=False)
        return self._make_batch(rows, self._draw_crops(rows, rng), whole=False).to(self.device)

    def _ordered_indices(self, batch_size: int | None, start: int = 0) -> list[np.ndarray]:
        """Returns the sample indices of each batch, in order from the sample `start`."""
        return _chunks(np.arange(start, len(self.samples)), batch_size or self.batch_size)

    def _shuffled_indices(self, rng: np.random.Generator, among: np.ndarray | None) -> list[np.ndarray]:
        """Returns the sample indices of each batch of an epoch. A batch holds reports of similar length."""
        count = len(self.samples)
        among = np.arange(count) if among is None else among
        repeats = math.ceil(count / len(among))
        indices = np.concatenate([rng.permutation(among) for _ in range(repeats)])[:count]
        batches = []
        for pool in _chunks(indices, self.pool * self.batch_size):
            by_length = sorted(pool, key=lambda index: len(self.samples[index].tokens))
            batches += _chunks(np.array(by_length), self.batch_size)
        return [batches[index] for index in rng.permutation(len(batches))]

    def _count_and_time(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        """Yields the batches, counting their samples and timing the wait for each."""
        requested = time.perf_counter()
        for batch in batches:
            self.samples_served += batch.size
            self.seconds_waited += time.perf_counter() - requested
            yield batch
            requested = time.perf_counter()

    def _load(
        self,
        batches: list[np.ndarray],
        rng: np.random.Generator | None = None,
        *,
        whole: bool = True,
        skip: int = 0,
    ) -> Iterator[Batch]:
        """Yields a batch on the device for each array of sample indices, except the first `skip`."""
        # Crops are drawn in order and for whole batches, so they do not depend on who reads which part.
        jobs = islice(((rows, self._draw_crops(rows, rng)) for rows in batches), skip, None)
        if self.device.type == "cpu":
            return (self._make_batch(*job, whole) for job in jobs)
        on_host = prefetch_map(lambda job: self._make_batch(*job, whole), jobs, PREFETCH_THREADS)
        return (batch.to(self.device) for batch in on_host)

    def _draw_crops(self, rows: np.ndarray, rng: np.random.Generator | None) -> list[tuple[Variant, ...]]:
        """Returns each sample's images, as random variants if there is an `rng`, and otherwise uncropped."""
        studies = [self.samples[row].images for row in rows]
        if rng is None:
            return studies
        return [
            tuple(image._replace(number=int(rng.integers(self.variants))) for image in images)
            for images in studies
        ]

    def _make_batch(self, rows: np.ndarray, variants: list[tuple[Variant, ...]], whole: bool) -> Batch:
        """Reads and collates the samples `rows` on the host: all if `whole`, or else this process's part."""
        part = np.arange(len(rows)) if whole else ranks.local_indices(len(rows))
        samples = [self.samples[row] for row in rows[part]]
        current = [image for index in part for image in variants[index]]
        priors = [image for sample in samples for image in sample.prior]
        batch = collate(samples, self.read(current + priors), self.pad)
        digests = list(map(self.input_digest, current)) if self.input_digest else []
        batch = replace(batch, rows=rows[part], size=len(rows), input_digests=digests)
        return batch._map_tensors(Tensor.pin_memory) if self.device.type == "cuda" else batch


def make_samples(
    studies: pd.DataFrame, views: Views, *, training: bool, context: Sequence[str] = ()
) -> list[Sample]:
    """Returns the samples of a studies table that has a `tokens` column. `context` names columns to include.

    There is one sample for each study. In training there is one for each of its reports and, with
    `views: each`, for each of its images.
    """
    if PRIOR_IMAGE in context:
        context = [*context, PRIOR_DIGEST]
    rows = studies[["images", "image_digests", "views", "tokens", "reports", "normal"]].itertuples()
    patients = map(str, studies.get("patient", studies.index))
    samples = []
    lateral_only = 0
    for study, study_context, patient in zip(rows, study_contexts(studies, context), patients, strict=True):
        if all(view == "lateral" for view in study.views):
            lateral_only += 1
        images = list(map(Variant, study.images, study.image_digests))
        normal = None if pd.isna(study.normal) else bool(study.normal)
        chosen = tuple(images[index] for index in choose_images(study.views, views))
        if not training:
            samples.append(Sample(chosen, study.tokens[0], study.reports, normal, study_context, patient))
            continue
        groups = [(images[index],) for index in reading_order(study.views)] if views == "each" else [chosen]
        for group in groups:
            for tokens, report in zip(study.tokens, study.reports, strict=True):
                samples.append(Sample(group, tokens, [report], normal, study_context, patient))
    if lateral_only and views == "first":
        log.warning("%d studies have only lateral images, so the model reads a lateral one.", lateral_only)
    return samples


def collate(samples: Sequence[Sample], images: np.ndarray, pad: int) -> Batch:
    """Makes a batch of samples. Training, prediction, `generate` and serving all use this.

    `images` holds the pixels or features of all the studies' own images, followed by those of their priors.
    """
    count = sum(len(sample.images) for sample in samples)
    return Batch(
        rows=np.arange(len(samples)),
        images=torch.from_numpy(images[:count]),
        present=torch.from_numpy(_view_mask([sample.images for sample in samples])),
        tokens=_pad_tokens([sample.tokens for sample in samples], pad),
        context={name: [sample.context[name] for sample in samples] for name in samples[0].context},
        prior_images=torch.from_numpy(images[count:]) if len(images) > count else None,
        patients=[sample.patient for sample in samples],
    )


def choose_images(image_views: Sequence[str], views: Views) -> list[int]:
    """Returns the indices of the images that a model reads, given each one's view. Frontals come first."""
    return reading_order(image_views)[: MAX_FUSED_VIEWS if views == "fused" else 1]


def no_images(variants: Sequence[Variant]) -> np.ndarray:
    """Returns an empty row for each image. It serves as `Loader.read` where no image is needed."""
    return np.empty((len(variants), 0), np.uint8)


def _record_position(batches: Iterator[Batch], state: LoaderState) -> Iterator[Batch]:
    """Yields the batches, counting them in `state` and offering a checkpoint before each."""
    state.started = True
    for batch in batches:
        state.pause()
        state.batches += 1
        yield batch


def _chunks(indices: np.ndarray, size: int) -> list[np.ndarray]:
    return [indices[start : start + size] for start in range(0, len(indices), size)]


def _pad_tokens(rows: Sequence[Sequence[int] | np.ndarray], pad: int) -> Tensor:
    """Returns token sequences as one tensor, (sequences, longest), with `pad` after the shorter ones."""
    tokens = np.full((len(rows), max(map(len, rows))), pad)
    for padded, row in zip(tokens, rows, strict=True):
        padded[: len(row)] = row
    return torch.from_numpy(tokens)


def _view_mask(studies: Sequence[Sized]) -> np.ndarray:
    """Returns `Batch.present`, (studies, views), given each study's images."""
    counts = np.array([len(images) for images in studies])
    return np.arange(counts.max()) < counts[:, None]
