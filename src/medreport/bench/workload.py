"""What the benchmark runs on: random weights, pixels and words, in the shapes of IU X-Ray."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from medreport.data.loader import Sample
from medreport.data.transforms import Variant
from medreport.data.vocabulary import SPECIALS, Vocabulary
from medreport.methods.base import Parts
from medreport.methods.token_mixer import MixerSettings, TokenMixer
from medreport.nn.speed import speed_up
from medreport.nn.trunks import TrunkSettings

# Tokens in IU X-Ray's 2,069 training reports, with the end token and cut at 60, at every fifth percentile.
IU_LENGTHS = (9, 18, 20, 23, 25, 27, 28, 30, 32, 34, 35, 36, 38, 40, 42, 45, 48, 52, 58, 60, 60)
BEAM = 3


@dataclass(frozen=True)
class Workload:
    """The sizes of the model and of the random inputs that the benchmark uses."""

    model: MixerSettings
    trunk: TrunkSettings
    words: int = 756
    max_length: int = 60
    lengths: Sequence[int] = IU_LENGTHS  # Evenly spaced quantiles of the reports' lengths.
    batch: int = 16  # The samples in a training step.
    decoded: int = 32  # The studies that are decoded together.
    decoded_plainly: int = 4  # Fewer do for the plain search, whose products are large already.
    scored: int = 6000  # The reports that are scored.
    square: int = 2048  # The side of the matrices that measure the machine's peak rate.
    jpeg: tuple[int, int] = (2544, 3056)  # MIMIC-CXR's usual width and height.
    dinov2: tuple[int, int] = (384, 12)  # The width and the number of blocks of DINOv2-small.

    @property
    def vocabulary(self) -> Vocabulary:
        """A vocabulary of made-up words."""
        return Vocabulary([f"w{number}" for number in range(self.words)], self.max_length)

    def build(self, device: torch.device) -> TokenMixer:
        """Returns a Token-Mixer with seeded random weights on `device`."""
        torch.manual_seed(0)
        return speed_up(TokenMixer(self.model, Parts(self.vocabulary, self.trunk))).to(device)

    def pixels(self, images: Sequence[object]) -> np.ndarray:
        """Returns random (images, 3, size, size) bytes, in place of reading the images."""
        size = self.trunk.image_size
        return np.random.default_rng(0).integers(256, size=(len(images), 3, size, size), dtype=np.uint8)

    def reports(self, count: int, rng: np.random.Generator) -> list[list[str]]:
        """Draws reports whose words follow Zipf's law, and whose lengths cover `lengths` evenly."""
        quantiles = (rng.permutation(count) + 0.5) / count
        lengths = np.interp(quantiles, np.linspace(0, 1, len(self.lengths)), self.lengths).round().astype(int)
        words, weights = np.array(self.vocabulary.tokens[len(SPECIALS) :]), 1 / np.arange(1, self.words + 1)
        drawn = rng.choice(words, (lengths - 1).sum(), p=weights / weights.sum())
        return [report.tolist() for report in np.split(drawn, (lengths - 1).cumsum()[:-1])]

    def samples(self, count: int) -> list[Sample]:
        """Returns `count` samples, each with a random report and one image that has no file."""
        encode = self.vocabulary.encode
        return [
            Sample((Variant("", f"{number:x}"),), np.array(encode(words)), [" ".join(words)], None)
            for number, words in enumerate(self.reports(count, np.random.default_rng(0)))
        ]


SIZES = {
    "paper": Workload(
        MixerSettings(
            layers=12, encoder_feed_forward=2048, convolution_lr=2e-5, mixing_rounds=9, text_norm="post"
        ),
        TrunkSettings("timm/resnet50.a1_in1k", weights="random", fine_tune=True),
    ),
    "tiny": Workload(
        MixerSettings(
            width=16, heads=2, layers=1, feed_forward=16, encoder_layers=1, encoder_feed_forward=16
        ),
        TrunkSettings(image_size=56, fine_tune=True),
        words=40,
        max_length=12,
        lengths=(4, 12),
        batch=2,
        decoded=4,
        decoded_plainly=2,
        scored=60,
        square=64,
        jpeg=(160, 200),
        dinov2=(12, 1),
    ),
}
