"""How often a model warns of an image: in its own data set, and in pictures that are no X-ray.

    python benchmarks/unfamiliar.py MODEL studies.parquet [IMAGE...]

The photographs are those that come with scikit-image, scikit-learn and matplotlib. No test image is read.
"""

import argparse
from importlib.resources import files
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from medreport.data.images import picture_of
from medreport.data.studies import read_studies
from medreport.models import load
from medreport.nn.spread import describe

PHOTOGRAPHS = (
    "astronaut.png brick.png camera.png chelsea.png clock_motion.png coffee.png coins.png grass.png "
    "gravel.png hubble_deep_field.jpg moon.png motorcycle_left.png retina.jpg rocket.jpg"
)


def outside() -> dict[str, list[Image.Image]]:
    bundled = files("skimage") / "data"
    paths = [bundled / name for name in PHOTOGRAPHS.split()]
    paths += [files("sklearn") / "datasets/images" / name for name in ("china.jpg", "flower.jpg")]
    photographs = list(
        map(Image.open, [*paths, files("matplotlib") / "mpl-data/sample_data/grace_hopper.jpg"])
    )
    screens = [
        *Path(__file__).parents[1].glob("docs/images/*.png"),
        bundled / "page.png",
        bundled / "text.png",
    ]
    return {
        "photographs": photographs,
        "the same in grey": [each.convert("L") for each in photographs],
        "their quarters, in grey": [part for each in photographs for part in quarters(each.convert("L"))],
        "small grey faces": list(np.load(bundled / "lfw_subset.npy")[:100]),
        "screenshots and text": list(map(Image.open, screens)),
        "blank": [Image.new("L", (99, 99), level) for level in (0, 128, 255)],
    }


def quarters(image: Image.Image) -> list[Image.Image]:
    width, height = image.width // 2, image.height // 2
    return [image.crop((x, y, x + width, y + height)) for x in (0, width) for y in (0, height)]


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("studies", type=Path)
    parser.add_argument("images", nargs="*", type=Path)
    options = parser.parse_args()
    writer, studies = load(options.model, device="cpu"), read_studies(options.studies)
    groups = {
        split: [
            study.images[place]
            for study in part.head(300).itertuples()
            for place in writer.chosen(study.views)
        ]
        for split, part in studies[studies["split"].isin(["val", "extra"])].groupby("split")
    }
    for name, images in (groups | outside() | {path.name: [path] for path in options.images}).items():
        pixels = (torch.from_numpy(writer.pixels(picture_of(image)).copy())[None] for image in images)
        far = torch.cat([writer.spread.distances(describe(writer.model.vision(each))) for each in pixels])
        flagged = f"{(far > 1).sum():4} of {len(far):4} flagged"
        print(f"{name:34} {flagged}, at {far.min():.2f} to {far.max():.2f} of the limit")


if __name__ == "__main__":
    main()
