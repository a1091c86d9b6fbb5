"""Fills the feature cache or the image store, except for the test split, and writes the manifests.

An experiment's manifest describes its cache. It also fingerprints the user's files that the run reads,
since DVC would count a comment in them as a change.
"""

from collections import defaultdict
from typing import TypedDict

import pandas as pd

from medreport.data.cache import ImageStore
from medreport.data.loader import make_samples
from medreport.data.views import Views
from medreport.files import atomic_write, digest, write_json
from medreport.nn.speed import speed_up
from medreport.nn.trunks import TrunkSettings
from medreport.nn.vision import Vision
from medreport.project.layout import POINT_SEPARATOR, Layout, entry_name
from medreport.project.links import linked_digest
from medreport.settings import Values
from medreport.training.config import HardwareConfig
from medreport.training.hardware import select_device
from medreport.training.loaders import (
    fill_feature_cache,
    image_variants,
    open_feature_cache,
    read_tokenised_studies,
)


class FeaturesPlan(TypedDict):
    """The settings of the features stage."""

    # Each experiment's `TrunkSettings` and views. The trunk is None if the run needs no cache, or if it
    # starts from a model: it then takes that model's trunk, and fills the cache itself. So does a method
    # that has an image encoder of its own.
    trunks: dict[str, tuple[Values | None, Views]]


def run(layout: Layout) -> None:
    """Caches the images once for each trunk, and writes a manifest for each experiment and grid."""
    plan = layout.read_plan("features", FeaturesPlan)
    studies = read_tokenised_studies(layout.studies, layout.tokens)
    caches: dict[str, Values] = {}
    grids: dict[str, Values] = defaultdict(dict)
    with atomic_write(layout.manifests) as folder:
        for name, (trunk, views) in plan["trunks"].items():
            key = digest([trunk, views])
            if key not in caches:
                caches[key] = _cache_images(layout, studies, TrunkSettings(**trunk), views) if trunk else {}
            manifest = caches[key] | {"files": linked_digest(layout.links / "train" / name)}
            write_json(folder / f"{name}.json", manifest)
            if POINT_SEPARATOR in name:
                grids[entry_name(name)][name] = manifest
        for grid, manifests in grids.items():
            write_json(folder / f"{grid}.json", manifests)


def _cache_images(layout: Layout, studies: pd.DataFrame, trunk: TrunkSettings, views: Views) -> Values:
    """Stores a frozen trunk's features, or resized images for a fine-tuned one, and describes the cache."""
    vision = speed_up(Vision(trunk, {}))  # It is built even for fine-tuning, so that a wrong name fails now.
    training = make_samples(studies[studies["split"] == "train"], views, training=True)
    validation = make_samples(studies[studies["split"] == "val"], views, training=False)
    if trunk.fine_tune:
        ImageStore(layout.cache, **trunk.framing).fill(image_variants([*training, *validation], 1))
        return {"cache": None}

    vision.to(select_device(HardwareConfig(**layout.read_hardware())))
    cache = open_feature_cache(vision, layout.cache)
    variants = [*image_variants(training, 1 + trunk.augmentations), *image_variants(validation, 1)]
    rows = len({(variant.digest, variant.number) for variant in variants})
    computed = fill_feature_cache(cache, vision, variants)
    print(f"Features of {trunk.name}: {computed:,} computed, {rows - computed:,} already cached.")
    return {"cache": cache.folder.name, "shape": cache.shape, "rows": rows}
