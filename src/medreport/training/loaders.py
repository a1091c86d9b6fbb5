"""Builds the loaders that feed studies to a model.

A frozen trunk's features are read from the feature cache. A trunk that is fine-tuned reads resized pixels
from the image store.
"""

import hashlib
import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import torch

from medreport.data.cache import FeatureCache, ImageStore
from medreport.data.context import OPTIONAL_COLUMNS, PRIOR_IMAGE, PRIOR_REPORT, source_columns
from medreport.data.loader import Loader, Sample, make_samples, no_images
from medreport.data.studies import RESERVED_COLUMNS, read_studies
from medreport.data.transforms import Variant, load_pixels, probe_image, to_square
from medreport.data.views import Views
from medreport.methods.base import Method
from medreport.nn.trunks import TrunkSettings
from medreport.nn.vision import Vision
from medreport.settings import unknown

# With so many variants of an image to draw from, every crop is in effect a new one.
UNLIMITED_VARIANTS = 2**31
MAX_CUT_SHARE = 0.1  # If more of the training reports than this are cut short, the user is warned.

log = logging.getLogger(__name__)


def read_tokenised_studies(studies: Path, tokens: Path) -> pd.DataFrame:
    """Returns the studies table with a `tokens` column, which holds the token ids of each study's reports."""
    table = read_studies(studies)
    token_ids = pq.read_table(tokens).to_pandas().set_index("id")["tokens"]
    return table.assign(tokens=token_ids.loc[table["id"]].to_numpy())


def make_model_loader(
    model: Method,
    studies: pd.DataFrame,
    views: Views,
    cache_root: Path,
    batch_size: int,
    *,
    training: bool,
    augment: bool = True,
) -> Loader:
    """Returns a loader of the studies, in the model's own tokens and with the context that it reads.

    For `training`, each of a study's reports is a sample, and images are augmented unless `augment` is off.
    """
    tokenizer = model.vocabulary
    if "tokens" not in studies or tokenizer is not model.parts.vocabulary:
        tokens = [[np.array(tokenizer.encode_text(text)) for text in texts] for texts in studies["reports"]]
        studies = studies.assign(tokens=pd.Series(tokens, index=studies.index, dtype=object))
        if training and tokenizer is not model.parts.vocabulary:
            _warn_of_cut_reports(list(chain(*tokens)), tokenizer.end)
    context = model.reads_context(model.settings)
    _check_context_columns(context, studies, training=training)
    samples = make_samples(studies, views, training=training, context=context)

    trunk = model.vision.settings
    augment = training and augment
    if uses_cache(type(model), model.settings, trunk):
        batches = make_cached_loader(model.vision, samples, cache_root, batch_size, augment=augment)
    else:
        read: Any = partial(load_pixels, **trunk.framing) if model.reads_images(model.settings) else no_images
        batches = Loader(
            samples, read, UNLIMITED_VARIANTS if augment else 1, batch_size, model.vision.centre.device
        )
    return replace(batches, pad=tokenizer.pad)


def make_cached_loader(
    vision: Vision, samples: Sequence[Sample], cache_root: Path, batch_size: int, *, augment: bool
) -> Loader:
    """Returns a loader that reads cached features or pixels, after adding whatever the cache lacks."""
    trunk = vision.settings
    device = vision.centre.device
    if trunk.fine_tune:
        store = ImageStore(cache_root, **trunk.framing)
        store.fill(image_variants(samples, 1))
        return Loader(samples, store.read, UNLIMITED_VARIANTS if augment else 1, batch_size, device)
    cache = open_feature_cache(vision, cache_root)
    variant_count = 1 + trunk.augmentations if augment else 1
    fill_feature_cache(cache, vision, image_variants(samples, variant_count))
    return Loader(samples, cache.read, variant_count, batch_size, device, input_digest=cache.input_digest)


def uses_cache(method: type[Method], settings: Any, trunk: TrunkSettings) -> bool:
    """Returns whether a model's images come from a cache, and not straight from their files.

    A frozen trunk's features are always cached. Pixels are cached only for a model that reads them in every
    epoch, which an untuned `hub_vlm`, for one, does not.
    """
    return not trunk.fine_tune or (method.reads_images(settings) and method.has_objective())


def open_feature_cache(vision: Vision, root: Path) -> FeatureCache:
    """Returns a trunk's feature cache, which is named by a digest of its preprocessing and its weights."""
    key = hashlib.sha256()
    # Preprocessing is identified by what it does to a probe image, both plain and augmented.
    for crop_seed in (None, (0, 1)):
        key.update(to_square(probe_image(), seed=crop_seed, **vision.settings.framing).tobytes())
    name, identity = vision.cache_identity()
    key.update(identity)
    return FeatureCache(root / f"{Path(name).name}-{key.hexdigest()[:16]}", (vision.patches, vision.channels))


def fill_feature_cache(cache: FeatureCache, vision: Vision, variants: Iterable[Variant]) -> int:
    """Computes the features that are missing from the cache or stale, and returns their number."""
    framing = vision.settings.framing
    cache.check_trunk(_extract_features(vision, [to_square(probe_image(), **framing)]))
    return cache.fill(variants, partial(_extract_features, vision), partial(load_pixels, **framing))


def image_variants(samples: Sequence[Sample], count: int) -> Iterator[Variant]:
    """Yields the first `count` variants of each sample's images, and its prior image without augmentation."""
    for sample in samples:
        yield from (image._replace(number=number) for image in sample.images for number in range(count))
        yield from sample.prior


@torch.no_grad()
def _extract_features(vision: Vision, images: list[np.ndarray]) -> np.ndarray:
    """Returns the trunk's (images, patches, channels) features of images of (3, size, size) bytes."""
    pixels = torch.from_numpy(np.stack(images))
    return vision.eval().frozen_features(pixels.to(vision.centre.device)).cpu().numpy()


def _warn_of_cut_reports(reports: Sequence[np.ndarray], end: int) -> None:
    """Warns if many tokenised reports were cut before their end, since a model then learns not to stop."""
    if (cut := sum(tokens[-1] != end for tokens in reports)) > MAX_CUT_SHARE * len(reports):
        log.warning("%d of %d training reports are cut short. Raise model.max_tokens.", cut, len(reports))


def _check_context_columns(context: Sequence[str], studies: pd.DataFrame, *, training: bool) -> None:
    """Refuses a column that cannot serve as context, and warns of one that is missing or goes unread."""
    reserved = {*RESERVED_COLUMNS, "tokens"}
    for name in context:
        if name in reserved or (training and name not in (*studies, *OPTIONAL_COLUMNS)):
            raise unknown("column that a method reads as context:", name, set(studies) - reserved)
    if PRIOR_IMAGE in context and PRIOR_IMAGE in studies:
        log.warning(
            "The studies' own column prior_image is not read: the image is that of the study in `prior`."
        )
    for name in source_columns(context):
        if name not in studies and not (name == "prior" and PRIOR_REPORT in studies):
            log.warning(
                "The model reads %r, and the studies have no such column, so it counts as empty.", name
            )
