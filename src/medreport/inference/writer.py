"""A trained model, ready to write reports for images that it has never seen."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeGuard

import numpy as np
import torch
from PIL import Image

from medreport.data.context import PRIOR_IMAGE
from medreport.data.images import Picture, picture_of
from medreport.data.prose import readable
from medreport.data.samples import chosen_images
from medreport.data.studies import Context
from medreport.data.transforms import square
from medreport.errors import MedreportError
from medreport.inference.batches import batch_of
from medreport.inference.explain import Explanation, explain
from medreport.inference.prose import UNFAMILIAR
from medreport.inference.study import views_of
from medreport.methods.base import ONE_VIEW, Report
from medreport.nn.spread import Spread, describe
from medreport.settings import unknown
from medreport.training.hardware import select_device
from medreport.training.model_folder import load_model
from medreport.training.recipe import Hardware

Images = Picture | list[Picture] | tuple[Picture, ...]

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
        self.context, self.folder, self.spread = self.recipe.context, folder, Spread.load(folder)

    def generate(self, *images: Images, views: Sequence[str] = (), context: Context | None = None) -> str:
        """The report for one study. `views` names each image's view, as in frontal, PA or lateral."""
        return self.report(*images, views=views, context=context).text

    def report(self, *images: Images, views: Sequence[str] = (), context: Context | None = None) -> Report:
        """The same, with its `cut_off`, its `findings`, and the places of any `unfamiliar` images."""
        pictures = self.pictures(images, views)
        (report,) = self.write([list(map(self.pixels, pictures.values()))], [context or {}])
        report.unfamiliar = sorted(list(pictures)[place] for place in report.unfamiliar)
        for place in report.unfamiliar:
            log.warning("Image %d is %s.", place + 1, UNFAMILIAR)
        return report

    def explain(
        self, *images: Images, views: Sequence[str] = (), context: Context | None = None
    ) -> Explanation:
        """The same report, with Grad-CAM maps of the images that were read."""
        self.report(*images, views=views, context=context)  # for its warnings
        pictures = list(self.pictures(images, views).values())
        return explain(self.model, pictures, self.search, self.checked(context or {}))

    def pictures(self, images: Sequence[Images], views: Sequence[str] = ()) -> dict[int, Image.Image]:
        """Those that the model reads, in its order, by their places."""
        given: list[Any] = [each for part in images for each in (part if _are_several(part) else [part])]
        views = [views] if isinstance(views, str) else [] if views is None else list(views)
        places, pictures = self.chosen(views_of(given, views)), list(map(picture_of, given))
        return {place: pictures[place] for place in places}

    def chosen(self, views: Sequence[str]) -> list[int]:
        """The places of the images that the model reads, as in training: frontal ones first."""
        alone = self.model.parts.assets.get(ONE_VIEW)
        return chosen_images(views, "first" if alone else self.recipe.train.views)

    def checked(self, context: Context) -> Context:
        if not isinstance(context, Mapping):
            raise MedreportError('Give the context by name, as in context={"indication": "cough"}.')
        for name, text in context.items():
            if not self.context:
                raise MedreportError(f"This model was trained without context, so it cannot read {name}.")
            if name not in self.context:
                raise unknown("context for this model:", name, self.context)
            if not isinstance(text, (str, Path, Image.Image, np.ndarray) if name == PRIOR_IMAGE else str):
                raise MedreportError(f"The context {name} must be text, not {type(text).__name__}.")
            if (
                isinstance(text, str)
                and name != PRIOR_IMAGE
                and text != text.encode(errors="replace").decode()
            ):
                raise MedreportError(f"The context {name} holds bytes that are not UTF-8.")
        if isinstance(prior := context.get(PRIOR_IMAGE), np.ndarray):
            return {**context, PRIOR_IMAGE: picture_of(prior)}
        return context

    def pixels(self, image: Image.Image) -> np.ndarray:
        pixels = square(image, **self.recipe.trunk.framing)
        if not self.spread and pixels.min() == pixels.max():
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
        vision, far = self.model.vision, iter(())
        if self.spread:
            if not vision.settings.fine_tune:  # as from the cache, so that the trunk runs once
                batch.images = vision.cacheable(batch.images)
            far = iter((self.spread.distances(describe(vision(batch.images))) > 1).tolist())
        reports = []
        for study, each in zip(studies, self.model.write(batch, self.search), strict=True):
            reports.append(Report(readable(each.text), each.cut_off).with_findings(each.findings))
            if self.spread:
                reports[-1].unfamiliar = [n for n, view in enumerate(study) if next(far) or not np.ptp(view)]
        return reports


def _are_several(images: Any) -> TypeGuard[Sequence[Picture]]:
    """A studies table holds its paths in arrays."""
    return isinstance(images, list | tuple) or (isinstance(images, np.ndarray) and images.dtype.kind in "OU")
