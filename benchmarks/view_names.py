"""Measures how often the app names the views of chest radiographs correctly from their pictures alone.

    python benchmarks/view_names.py studies.parquet

`studies.parquet` is what `medreport ingest` makes of a data set with view labels, such as Kaggle's IU X-Ray.
Each image is judged twice: with the other images of its study, and alone.
"""

import argparse
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from medreport.data.studies import read_studies
from medreport.data.views import reading_order
from medreport.inference.chest_views import guess_views, order_by_content
from medreport.inference.study import StudyImage, read_image, resolve_views

FRAMING = {"size": 32, "fit": "stretch"}  # The size has no effect on the views.


def name_views(images: Sequence[StudyImage]) -> list[str]:
    return guess_views(images, resolve_views(images, force=True))


def outcome(named: str, label: str) -> str:
    if not named:
        return "unnamed"
    return "correct" if named == label else "wrong"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("studies", type=Path)
    for split, studies in read_studies(parser.parse_args().studies).groupby("split"):
        counts = Counter[str]()
        for study in studies.itertuples():
            if not {"frontal", "lateral"} <= set(study.views):
                continue
            # The images are read from memory, so that no file's name can give its view away.
            images = [read_image(Path(path).read_bytes(), path, FRAMING) for path in study.images]
            views = name_views(images)
            order = order_by_content(images)
            first = order[reading_order([views[index] for index in order])[0]]
            counts["studies"] += 1
            counts["studies whose frontal is read first"] += study.views[first] == "frontal"
            for image, view, label in zip(images, views, study.views, strict=True):
                counts[f"images in their study, {outcome(view, label)}"] += 1
                counts[f"images alone, {outcome(name_views([image])[0], label)}"] += 1
        print(split)
        for name, count in sorted(counts.items()):
            print(f"  {name}: {count:,}")


if __name__ == "__main__":
    main()
