"""Studies as samples, and samples as batches of tensors."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence, Sized
from concurrent.futures import ThreadPoolExecutor
from copy import copy
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple, TypeVar

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from tqdm import tqdm

from medreport.data import ranks
from medreport.data.context import PRIOR_DIGEST, PRIOR_IMAGE
from medreport.data.studies import WithContext, contexts
from medreport.data.tokenizer import Tokenizer
from medreport.data.transforms import Variant
from medreport.data.vocabulary import PAD

T = TypeVar("T")
Views = Literal["first", "each", "fused"]
MAX_FUSED = 3
POOL = 8  # batches whose reports are sorted by length together, to spare padding

log = logging.getLogger(__name__)


class _Sample(NamedTuple):
    images: tuple[Variant, ...]
    tokens: np.ndarray  # the report that is taught, from its start token on
    references: Sequence[str]  # as written: the taught one in training, otherwise all of the study's
    normal: bool | None


class Sample(_Sample, WithContext):
    patient = ""  # in training

    @property
    def prior(self) -> tuple[Variant, ...]:
        """The previous study's image, if there is one and the model reads it."""
        path = self.context.get(PRIOR_IMAGE)
        return (Variant(path, self.context.get(PRIOR_DIGEST, "")),) if path else ()


@dataclass
class Batch:
    rows: np.ndarray  # (studies,) places among the samples
    images: Tensor  # (images, 3, size, size) bytes, or (images, patches, channels) cached features
    present: Tensor  # (studies, views): which views each study has, in the order of `images`
    tokens: Tensor  # (studies, length), padded
    size: int = 0  # of the whole batch, of which several processes each hold a part
    context: dict[str, list[str]] = field(default_factory=dict)  # each study's text; empty where unknown
    prior_images: Tensor | None = None  # as `images`, for the studies whose context has a `prior_image`

    def __post_init__(self) -> None:
        self.size = self.size or len(self.rows)

    def to(self, device: torch.device) -> "Batch":
        images, present, tokens = (each.to(device) for each in (self.images, self.present, self.tokens))
        priors = None if self.prior_images is None else self.prior_images.to(device)
        return replace(self, images=images, present=present, tokens=tokens, prior_images=priors)

    def encoded(self, name: str, tokenizer: Tokenizer, max_length: int = 256) -> Tensor:
        """(studies, length): `context[name]` as padded tokens. Unknown text is a start and an end."""
        tokenizer = copy(tokenizer)
        tokenizer.max_length = max_length
        return _padded(list(map(tokenizer.encode_text, self.context[name])), tokenizer.pad).to(self.tokens)

    def by_study(self, values: Tensor) -> Tensor:
        """(images, ...) -> (studies, views, ...), with zeros for the views that a study lacks."""
        if self.present.shape[1] == 1:
            return values[:, None]
        spread = values.new_zeros(*self.present.shape, *values.shape[1:])
        spread[self.present] = values
        return spread

    def patches(self, values: Tensor) -> tuple[Tensor, Tensor | None]:
        """(images, patches, ...) -> each study's views in a row, and which patches exist if some do not."""
        present = self.present.repeat_interleave(values.shape[1], 1) if self.present.shape[1] > 1 else None
        return self.by_study(values).flatten(1, 2), present

    def mean_of_views(self, values: Tensor) -> Tensor:
        """(images, ...) -> (studies, ...)."""
        return self.by_study(values).sum(1) / self.present.sum(1).view(-1, *[1] * (values.ndim - 1))


def collate(samples: Sequence[Sample], images: np.ndarray, pad: int) -> Batch:
    """The one way to a batch, for training, prediction, `generate` and serving.

    `images` lie in a row: the studies' own, then their priors'.
    """
    own = sum(len(sample.images) for sample in samples)
    return Batch(
        np.arange(len(samples)),
        torch.from_numpy(images[:own]),
        torch.from_numpy(presence([sample.images for sample in samples])),
        _padded([sample.tokens for sample in samples], pad),
        context={name: [sample.context[name] for sample in samples] for name in samples[0].context},
        prior_images=torch.from_numpy(images[own:]) if len(images) > own else None,
    )


def _padded(rows: Sequence[Sequence[int] | np.ndarray], pad: int) -> Tensor:
    tokens = np.full((len(rows), max(map(len, rows))), pad)
    for padded, row in zip(tokens, rows, strict=True):
        padded[: len(row)] = row
    return torch.from_numpy(tokens)


def chosen_images(labels: Sequence[str], views: Views) -> list[int]:
    """The places of the images that a model reads, given each one's view. Frontal ones come first."""
    return _frontal_first(labels)[: MAX_FUSED if views == "fused" else 1]


def _frontal_first(labels: Sequence[str]) -> list[int]:
    return sorted(range(len(labels)), key=lambda place: labels[place] != "frontal")


def presence(studies: Sequence[Sized]) -> np.ndarray:
    """`Batch.present`, given each study's images."""
    counts = np.array([len(images) for images in studies])
    return np.arange(counts.max()) < counts[:, None]


def select(
    studies: pd.DataFrame, views: Views, *, training: bool, context: Sequence[str] = ()
) -> list[Sample]:
    """One sample per study; in training one per report and, with `views: each`, per image."""
    samples, without_frontal = [], 0
    context = [*context, *[PRIOR_DIGEST] * (PRIOR_IMAGE in context)]
    rows = studies[["images", "image_digests", "views", "tokens", "reports", "normal"]].itertuples()
    patients = studies.get("patient", studies.index)
    for study, known, patient in zip(rows, contexts(studies, context), patients, strict=True):
        images = list(map(Variant, study.images, study.image_digests))
        without_frontal += "frontal" not in study.views and (len(images) > 1 or any(study.views))
        normal = None if pd.isna(study.normal) else bool(study.normal)
        chosen = tuple(images[place] for place in chosen_images(study.views, views))
        if not training:
            samples.append(Sample(chosen, study.tokens[0], study.reports, normal).given(known))
            continue
        for group in [(images[i],) for i in _frontal_first(study.views)] if views == "each" else [chosen]:
            for tokens, report in zip(study.tokens, study.reports, strict=True):
                samples.append(Sample(group, tokens, [report], normal).given(known))
                samples[-1].patient = str(patient)
    if without_frontal and views == "first":
        log.warning("%d studies have no image marked frontal; their first image is used.", without_frontal)
    return samples


@dataclass
class Loader:
    """`read` gives pixels or features, and offers each image in `variants` forms, the plain one included."""

    samples: Sequence[Sample]
    read: Callable[[Sequence[Variant]], np.ndarray]
    variants: int
    batch_size: int
    device: torch.device
    pool: int = POOL
    served: int = 0  # samples that `shuffled` has given, counting all processes
    waited: float = 0.0  # seconds that they were waited for
    pad: int = PAD

    def __len__(self) -> int:
        return -(-len(self.samples) // self.batch_size)

    def in_order(self, batch_size: int | None = None) -> Iterator[Batch]:
        """Every sample once, not augmented."""
        return self._load(self._in_order(batch_size))

    def map(self, function: Callable[[Batch], Sequence[T]], batch_size: int, title: str = "") -> list[T]:
        """A value for every sample, in order. Several processes share the batches, and each gets them all."""
        batches, count = self._in_order(batch_size), ranks.world_size()
        own = batches[ranks.rank() :: count]
        quiet = True if ranks.rank() or not title else None
        shown = tqdm(self._load(own), title, len(own), leave=False, disable=quiet, unit="batch", delay=2)
        parts = ranks.all_gather([function(batch) for batch in shown])
        return [value for i in range(len(batches)) for value in parts[i % count][i // count]]

    def shuffled(
        self, rng: np.random.Generator, among: np.ndarray | None = None, *, whole: bool = False
    ) -> Iterator[Batch]:
        """An epoch of augmented batches. A part of the samples, `among`, is repeated to fill the epoch.

        Of several processes, each gets its own part of every batch, unless `whole` is set.
        """
        count, size = len(self.samples), self.batch_size
        among = np.arange(count) if among is None else among
        rows = np.concatenate([rng.permutation(among) for _ in range(-(-count // len(among)))])[:count]
        batches = []
        for first in range(0, count, self.pool * size):
            pool = np.array(
                sorted(rows[first : first + self.pool * size], key=lambda r: len(self.samples[r].tokens))
            )
            batches += [pool[i : i + size] for i in range(0, len(pool), size)]
        batches = [batches[i] for i in rng.permutation(len(batches))]
        return self._metered(self._load(batches, rng.spawn(1)[0], whole=whole))

    def _in_order(self, batch_size: int | None) -> list[np.ndarray]:
        rows, size = np.arange(len(self.samples)), batch_size or self.batch_size
        return [rows[i : i + size] for i in range(0, len(rows), size)]

    def _metered(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        asked = time.perf_counter()
        for batch in batches:
            self.served, self.waited = self.served + batch.size, self.waited + time.perf_counter() - asked
            yield batch
            asked = time.perf_counter()

    def _load(
        self, batches: list[np.ndarray], rng: np.random.Generator | None = None, *, whole: bool = True
    ) -> Iterator[Batch]:
        made = (self._batch(rows, rng, whole) for rows in batches)
        return made if self.device.type == "cpu" else (batch.to(self.device) for batch in read_ahead(made))

    def _batch(self, rows: np.ndarray, rng: np.random.Generator | None, whole: bool) -> Batch:
        views = [self.samples[row].images for row in rows]
        if rng is not None:  # for the whole batch, so that the crops do not depend on who holds which part
            views = [
                tuple(i._replace(number=int(rng.integers(self.variants))) for i in each) for each in views
            ]
        part = np.arange(len(rows)) if whole else ranks.own_part(len(rows))
        samples = [self.samples[row] for row in rows[part]]
        priors = [image for sample in samples for image in sample.prior]
        images = self.read([*(image for place in part for image in views[place]), *priors])
        batch = collate(samples, images, self.pad)
        return replace(batch, rows=rows[part], size=len(rows))


def read_ahead(items: Iterator[T]) -> Iterator[T]:
    """Makes the next item in a thread while an accelerator works on this one."""
    with ThreadPoolExecutor(1) as reader:
        coming = reader.submit(lambda: next(items, None))
        while (item := coming.result()) is not None:
            coming = reader.submit(lambda: next(items, None))
            yield item
