"""Pictures as the batches that methods take."""

from collections.abc import Sequence

import numpy as np
import torch

from medreport.data.samples import Batch, presence
from medreport.data.vocabulary import START
from medreport.methods.base import Method


def batch_of(model: Method, studies: Sequence[Sequence[np.ndarray]]) -> Batch:
    """Each study is a list of (3, size, size) bytes. The batch holds no report."""
    pixels = np.stack([view for study in studies for view in study])
    arrays = pixels, presence(studies), np.full((len(studies), 1), START)
    images, present, tokens = (torch.from_numpy(array).to(model.vision.centre.device) for array in arrays)
    return Batch(np.arange(len(studies)), images, present, tokens)
