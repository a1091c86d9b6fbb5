"""Chooses the studies that the app offers to click. Anyone who can open the page sees them."""

import io
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from medreport.data.demo import Finding, draw_phantom
from medreport.data.images import load_image
from medreport.data.public_data import recognise
from medreport.data.studies import read_studies
from medreport.training.data_origin import Origin

_PHANTOMS = {
    "Normal": [],
    "Left effusion": [Finding("effusion", "left", "large")],
    "Right nodule": [Finding("nodule", "right", "large")],
    "Enlarged heart": [Finding("cardiomegaly", "", "large"), Finding("pacemaker", "left", "")],
}
_PHANTOM_SEED = 2**40  # A demo study's seed is its number, so no model was trained on these phantoms.
_REAL_EXAMPLES = 4


class Example(NamedTuple):
    """A study to try a model on."""

    title: str
    source: str  # It is shown under the title.
    truth: str  # These sentences say what the images show, to compare with the model's report.
    files: dict[str, bytes]  # each image's content, by its name
    picture: Image.Image  # the first image


def choose_examples(origin: Origin | None, studies_table: Path | None, reads_chests: bool) -> list[Example]:
    """Returns validation studies of the model's project if they are public, and otherwise synthetic phantoms.

    A model of other images than chest radiographs gets none, since phantoms would show nothing about it.
    """
    is_public_iu_xray = origin and origin.public and origin.recognised == "iu_xray"
    if is_public_iu_xray and studies_table and (examples := _iu_xray_examples(studies_table)):
        return examples
    return _phantom_examples() if reads_chests else []


def _iu_xray_examples(studies_table: Path) -> list[Example]:
    """Returns a few validation studies, or none if the table or its images are gone or are not IU X-Ray's."""
    if not studies_table.is_file():
        return []
    studies = read_studies(studies_table)
    if recognise(studies) != "iu_xray":
        return []
    studies = studies[studies["split"] == "val"]
    at_hand = (study for study in studies.itertuples() if all(Path(file).is_file() for file in study.images))
    return [
        Example(
            title=study.id,
            source="IU X-Ray",
            truth=(
                "This is a validation study of IU X-Ray (Open-i, US National Library of Medicine). "
                f"Its radiologist wrote: {study.reports[0]}"
            ),
            files={Path(file).name: Path(file).read_bytes() for file in study.images},
            picture=load_image(study.images[0]),
        )
        for study in islice(at_hand, _REAL_EXAMPLES)
    ]


def _phantom_examples() -> list[Example]:
    """Draws phantoms like those of the demo data set."""
    rng = np.random.default_rng(_PHANTOM_SEED)
    examples = []
    for title, findings in _PHANTOMS.items():
        picture = draw_phantom(findings, rng)
        picture.save(stream := io.BytesIO(), "png")
        name = f"synthetic-{title.lower().replace(' ', '-')}.png"
        drawn = ", ".join(map(str, findings)) or "none"
        truth = f"This is a synthetic phantom, not an X-ray. Findings drawn in it: {drawn}."
        examples.append(Example(title, "Synthetic", truth, {name: stream.getvalue()}, picture))
    return examples
