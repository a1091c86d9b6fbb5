"""Defines the loaded model that `medreport.load` returns, which generates reports for new images."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from medreport.data.cache import input_digest
from medreport.data.context import PRIOR_IMAGE
from medreport.data.images import Picture, load_picture
from medreport.data.loader import choose_images
from medreport.data.studies import Context
from medreport.data.transforms import to_square
from medreport.errors import MedreportError
from medreport.inference.chest_views import guess_views, order_by_content
from medreport.inference.collate import collate_images
from medreport.inference.gradcam import Explanation, explain
from medreport.inference.image_checks import ImageChecker
from medreport.inference.search_options import with_options
from medreport.inference.study import PreparedStudy, StudyImage, check_image_count, read_image, resolve_views
from medreport.methods.base import ONE_VIEW, Report
from medreport.model_sources import source_folders
from medreport.nn.ood import image_descriptors
from medreport.notices import UNFAMILIAR
from medreport.settings import unknown
from medreport.training.config import HardwareConfig
from medreport.training.hardware import select_device
from medreport.training.model_folder import load_model

Images = Picture | list[Picture] | tuple[Picture, ...]

log = logging.getLogger(__name__)


class Withheld(NamedTuple):
    """The result for a study that gets no report, because one of its images was refused."""

    problem: str  # It names each such image and the reason.


class Arrangement(NamedTuple):
    """The view that each image of a study shows, and which of the images a model reads."""

    views: list[str]  # of every image: frontal, lateral, or empty if unknown
    read: list[int]  # the indices of those that the model reads, in its order


class ReportGenerator:
    """A trained model, ready to generate reports for images that it has never seen.

    `generate`, `report` and `explain` are for users. The other methods serve the command line, the app and
    the served model. `strategy`, `beam` and `seed` replace those that the model was scored with.
    """

    def __init__(
        self,
        folder: Path,
        device: str = "auto",
        beam: int | None = None,
        strategy: str | None = None,
        seed: int | None = None,
    ) -> None:
        model, config = load_model(folder)
        if model.reads_report(config.model):
            raise MedreportError(
                "This is a text-to-text model: it rewrites a true report and never looks at an image. "
                "Choose a model that reads images, such as token_mixer's."
            )
        self.folder = folder
        self.config = config
        self.model = model.to(select_device(HardwareConfig(device)))
        self.search = with_options(config.train.search, model, strategy, beam, seed)
        if strategy == "consensus" and config.train.search.strategy != "consensus":
            log.info(
                "This model was not calibrated for a consensus, so it gives no probabilities. One that is "
                "trained or scored with decode: {strategy: consensus} does."
            )
        self.context = config.context  # the names of the inputs that it reads beside images
        self._checker = ImageChecker(model, source_folders(folder)[0])
        self.reads_chests = self._checker.reads_chests  # whether it was trained on chest radiographs

    def generate(
        self, *images: Images, views: Sequence[str] = (), context: Context | None = None, force: bool = False
    ) -> str:
        """Returns the report for one study. `views` names each image's view, as in frontal, PA or lateral.

        A blank image, a photograph, or images of several studies raise a `MedreportError`, unless `force`.
        """
        return self.report(*images, views=views, context=context, force=force).text

    def report(
        self, *images: Images, views: Sequence[str] = (), context: Context | None = None, force: bool = False
    ) -> Report:
        """Returns one study's report, with `cut_off`, `findings` and the indices of `unfamiliar` images."""
        report, _ = self._report_for(images, views, context or {}, force)
        return report

    def explain(
        self, *images: Images, views: Sequence[str] = (), context: Context | None = None, force: bool = False
    ) -> Explanation:
        """Returns one study's report with Grad-CAM maps of the images that the model read."""
        _, selected = self._report_for(images, views, context or {}, force)
        pictures = [_to_pil(image.pixels) for image in selected]
        return explain(self.model, pictures, self.search, self._validate_context(context or {}))

    def read_image(self, image: Picture | bytes, name: str) -> StudyImage:
        """Reads a path, a picture in memory or a file's content. `name` is what messages call it."""
        return read_image(image, name, self.config.trunk.framing)

    def resize(self, image: Image.Image) -> Image.Image:
        """Returns the picture at the size that the model reads, for use as `prior_image`."""
        return _to_pil(to_square(image, **self.config.trunk.framing))

    def select_images(self, views: Sequence[str]) -> list[int]:
        """Returns the indices of the images that the model reads, given each one's view, frontal first."""
        trained_on_one_view = self.model.parts.assets.get(ONE_VIEW)
        return choose_images(views, "first" if trained_on_one_view else self.config.train.views)

    def arrange(self, images: Sequence[StudyImage], views: Sequence[str], *, keep_order: bool) -> Arrangement:
        """Completes the `views` that `resolve_views` found, and chooses the images that the model reads.

        For chest radiographs the choice does not depend on the order of `images`, unless `keep_order` asks
        for the order that the pipeline would use. Other images always keep theirs, since a model may have
        learnt what the first and the second of a study show.
        """
        if keep_order or not self.reads_chests:
            return Arrangement(list(views), self.select_images(views))
        order = order_by_content(images)
        views = guess_views(images, views)
        places = self.select_images([views[index] for index in order])
        return Arrangement(views, [order[place] for place in places])

    @torch.no_grad()
    def generate_batch(self, studies: Sequence[PreparedStudy]) -> list[Report | Withheld]:
        """Returns each study's report, or why it gets none. Every interface generates through this."""
        pixels = [[image.pixels for image in study.images] for study in studies]
        contexts = [self._validate_context(study.context) for study in studies]
        batch = collate_images(self.model, pixels, contexts)
        distances = [0.0] * len(batch.images)
        if detector := self._checker.ood_detector:
            vision = self.model.vision
            if not vision.settings.fine_tune:
                # The batch gets features, as if from the cache, so that the trunk runs only once.
                batch.input_digests = [input_digest(image) for study in pixels for image in study]
                batch.images = vision.frozen_features(batch.images)
            distances = detector.distances(image_descriptors(vision(batch.images))).tolist()
        remaining = iter(distances)
        return [
            self._flag_or_withhold(report, study, [next(remaining) for _ in study.images])
            for study, report in zip(studies, self.model.write(batch, self.search), strict=True)
        ]

    def _report_for(
        self, images: Sequence[Images], views: Sequence[str], context: Context, force: bool
    ) -> tuple[Report, list[StudyImage]]:
        """Returns the report for a user's arguments, and the images that the model read for it."""
        pictures = _flatten_images(images)
        check_image_count(len(pictures))
        study = [self.read_image(picture, f"image {number}") for number, picture in enumerate(pictures, 1)]
        if views is None:
            views = []
        views = [views] if isinstance(views, str) else list(views)
        prior = self._validate_context(context).get(PRIOR_IMAGE)
        found_views = resolve_views(study, views, prior=prior, force=force)
        indices = self.arrange(study, found_views, keep_order=bool(views)).read
        selected = [study[index] for index in indices]
        (report,) = self.generate_batch([PreparedStudy(selected, context, force)])
        if isinstance(report, Withheld):
            raise MedreportError(f"No report was written. {report.problem}. `force=True` writes one anyway.")
        # The user needs indices among the images that they gave, not among those that were selected.
        report = report._replace(unfamiliar=sorted(indices[index] for index in report.unfamiliar))
        for index in report.unfamiliar:
            log.warning("Image %d is %s.", index + 1, UNFAMILIAR)
        return report, selected

    def _validate_context(self, context: Context) -> Context:
        """Refuses context that the model cannot read, and returns it with a prior array as a picture."""
        if not isinstance(context, Mapping):
            raise MedreportError('Give the context by name, as in context={"indication": "cough"}.')
        for name, value in context.items():
            if not self.context:
                raise MedreportError(f"This model was trained without context, so it cannot read {name}.")
            if name not in self.context:
                raise unknown("context for this model:", name, self.context)
            allowed_types = (str, Path, Image.Image, np.ndarray) if name == PRIOR_IMAGE else str
            if not isinstance(value, allowed_types):
                raise MedreportError(f"The context {name} must be text, not {type(value).__name__}.")
            if name != PRIOR_IMAGE and not _is_utf8(str(value)):
                raise MedreportError(f"The context {name} holds bytes that are not UTF-8.")
        if isinstance(prior := context.get(PRIOR_IMAGE), np.ndarray):
            return {**context, PRIOR_IMAGE: load_picture(prior)}
        return context

    def _flag_or_withhold(
        self, report: Report, study: PreparedStudy, distances: Sequence[float]
    ) -> Report | Withheld:
        """Returns the report with its unfamiliar images marked, or `Withheld` if an image is refused.

        `distances` holds each image's distance from the training images, where more than 1 is unfamiliar.
        """
        problems = []
        unfamiliar = []
        for index, (image, distance) in enumerate(zip(study.images, distances, strict=True)):
            reason = self._checker.reason_to_refuse(image, distance)
            if reason:
                problems.append(f"{image.name}: {reason}")
            if reason or distance > 1:
                unfamiliar.append(index)
        if problems and not study.force:
            return Withheld("; ".join(problems))
        return report._replace(text=self.model.vocabulary.for_reading(report.text), unfamiliar=unfamiliar)


def _flatten_images(arguments: Sequence[Any]) -> list[Picture]:
    """Returns the images in a call's arguments, each of which is one image or a collection of them."""
    images: list[Picture] = []
    for argument in arguments:
        # A studies table holds its paths in arrays of objects or strings. An array of numbers is one image.
        is_path_array = isinstance(argument, np.ndarray) and argument.dtype.kind in "OU"
        if is_path_array or isinstance(argument, list | tuple):
            images.extend(argument)
        else:
            images.append(argument)
    return images


def _is_utf8(text: str) -> bool:
    """Returns whether text is free of the surrogates that stand for a command line's undecodable bytes."""
    return text == text.encode(errors="replace").decode()


def _to_pil(pixels: np.ndarray) -> Image.Image:
    """Returns (3, height, width) bytes as a PIL image."""
    return Image.fromarray(pixels.transpose(1, 2, 0))
