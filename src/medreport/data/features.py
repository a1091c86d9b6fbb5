"""The feature cache: a frozen trunk's output for each image, in half precision."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np

from medreport.data.store import Store
from medreport.data.transforms import Variant
from medreport.errors import MedreportError


class FeatureCache(Store):
    """Rows of one `shape`, made by one trunk and preprocessing."""

    name, holds, file, dtype = "feature cache", "features", "features.f16", np.float16
    advice = "or lower trunk.augmentations or trunk.grid"

    def fill(self, variants: Iterable[Variant], compute: Callable[[list[Variant]], np.ndarray]) -> int:
        """Computes the rows that are missing, and returns their number."""

        def rows(batch: list[Variant]) -> dict[str, np.ndarray]:
            if not np.isfinite(features := compute(batch)).all():
                raise MedreportError("The trunk gave features that half precision cannot hold.")
            return dict(zip(map(self._key, batch), features, strict=True))

        return self._fill(variants, rows)

    def read(self, variants: Sequence[Variant]) -> np.ndarray:
        return np.asarray(self._mapped()[[self._rows[self._key(variant)] for variant in variants]])
