"""Recognises the synthetic demo by its ids, its closed set of sentences and the size of its phantoms."""

import re

import pandas as pd
from PIL import Image

from medreport.data.demo import SIZE, all_sentences


def is_demo(studies: pd.DataFrame) -> bool:
    """Returns whether every study has an id, sentences and images that the demo could have made."""
    sentences = all_sentences()
    return all(
        re.fullmatch(r"synthetic\d{5,}", study)
        and len(reports)
        and all(sentences.issuperset(re.split(r"(?<=\.) ", report)) for report in reports)
        and all(map(_may_be_phantom, images))
        for study, reports, images in zip(studies["id"], studies["reports"], studies["images"], strict=True)
    )


def _may_be_phantom(path: str) -> bool:
    """Returns whether an image is no larger than a phantom, or no longer exists."""
    try:
        with Image.open(path) as image:
            return max(image.size) <= SIZE
    except FileNotFoundError:  # An image that is gone cannot be shown to anyone.
        return True
    except (OSError, Image.DecompressionBombError):
        return False
