"""Pictures as the batches that methods take."""

from collections.abc import Sequence

import numpy as np

from medreport.data.samples import Batch, Sample, collate
from medreport.data.studies import Context
from medreport.data.transforms import Variant
from medreport.methods.base import Method


def batch_of(
    model: Method, studies: Sequence[Sequence[np.ndarray]], contexts: Sequence[Context] = ()
) -> Batch:
    """Each study is a list of (3, size, size) bytes. The batch holds no report."""
    names, start = model.reads_context(model.settings), np.array([model.vocabulary.start])
    samples = []
    for study, given in zip(studies, contexts or [{}] * len(studies), strict=True):
        known = {name: given.get(name, "") for name in names}
        samples.append(Sample((Variant("", ""),) * len(study), start, (), None).given(known))
    pixels = np.stack([view for study in studies for view in study])
    return collate(samples, pixels, model.vocabulary.pad).to(model.vision.centre.device)
