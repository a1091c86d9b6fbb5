"""A trained model, ready to write reports for images that it has never seen."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from medreport.data.context import PRIOR_IMAGE
from medreport.data.images import load_image
from medreport.data.prose import readable
from medreport.data.samples import chosen_images
from medreport.data.studies import Context
from medreport.data.transforms import square
from medreport.errors import MedreportError
from medreport.inference.batches import batch_of
from medreport.inference.explain import Explanation, explain
from medreport.inference.study import study_of
from medreport.methods.base import Report
from medreport.settings import unknown
from medreport.training.hardware import select_device
from medreport.training.model_folder import load_model
from medreport.training.recipe import Hardware

log = logging.getLogger(__name__)


class Writer:
    """`beam` replaces the width of the search that the model was validated with."""

    def __init__(self, folder: Path, device: str = "auto", beam: int | None = None) -> None:
        if beam is not None and beam < 1:
            raise MedreportError(f"The beam must be at least 1, not {beam}.")
        model, self.recipe = load_model(folder)
        if model.reads_report(self.recipe.model):
            raise MedreportError(
                "This is a text-to-text model: it rewrites a true report and never looks at an image. "
                "Choose a model that reads images, such as token_mixer's."
            )
        self.model = model.to(select_device(Hardware(device)))
        self.search = replace(self.recipe.train.search, beam=beam or self.recipe.train.search.beam)
        self.context = self.recipe.context

    def generate(self, *images: str | Path, views: Sequence[str] = (), context: Context | None = None) -> str:
        """The report for one study. `views` names each image's view, as in frontal, PA or lateral."""
        pixels = [self.pixels(image) for image in self._pictures(images, views)]
        return self.write([pixels], [context or {}])[0].text

    def explain(
        self, *images: str | Path, views: Sequence[str] = (), context: Context | None = None
    ) -> Explanation:
        """The same report, with Grad-CAM maps of the images that were read."""
        return explain(self.model, self._pictures(images, views), self.search, self.checked(context or {}))

    def _pictures(self, images: Sequence[str | Path], views: Sequence[str]) -> list[Image.Image]:
        study = study_of(images, views)
        pictures = [load_image(path) for path in study.images]
        return [pictures[place] for place in self.chosen(study.views)]

    def chosen(self, views: Sequence[str]) -> list[int]:
        """The places of the images that the model reads, as in training: frontal ones first."""
        return chosen_images(views, self.recipe.train.views)

    def checked(self, context: Context) -> Context:
        if not isinstance(context, Mapping):
            raise MedreportError('Give the context by name, as in context={"indication": "cough"}.')
        for name, text in context.items():
            if not self.context:
                raise MedreportError(f"This model was trained without context, so it cannot read {name}.")
            if name not in self.context:
                raise unknown("context for this model:", name, self.context)
            if not isinstance(text, (str, Path, Image.Image) if name == PRIOR_IMAGE else str):
                raise MedreportError(f"The context {name} must be text, not {type(text).__name__}.")
            if (
                isinstance(text, str)
                and name != PRIOR_IMAGE
                and text != text.encode(errors="replace").decode()
            ):
                raise MedreportError(f"The context {name} holds bytes that are not UTF-8.")
        return context

    def pixels(self, image: Image.Image) -> np.ndarray:
        pixels = square(image, **self.recipe.trunk.framing)
        if pixels.min() == pixels.max():
            log.warning("An image is blank. The model writes a report for any picture, whatever it shows.")
        return pixels

    def picture(self, image: Image.Image) -> Image.Image:
        """As small as the model reads it, for `prior_image`."""
        return Image.fromarray(self.pixels(image).transpose(1, 2, 0))

    @torch.no_grad()
    def write(
        self, studies: Sequence[Sequence[np.ndarray]], contexts: Sequence[Context] = ()
    ) -> list[Report]:
        """One report for each study, given as the `pixels` of its chosen views."""
        batch = batch_of(self.model, studies, list(map(self.checked, contexts)))
        reports = self.model.write(batch, self.search)
        return [Report(readable(each.text), each.cut_off).with_findings(each.findings) for each in reports]
