"""Computes and draws Grad-CAM for a report and each of its sentences, with no code for any one method."""

import math
import textwrap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from medreport.data.burned_in import ShareablePicture
from medreport.data.loader import Batch
from medreport.data.sentences import SENTENCE_END
from medreport.data.studies import Context
from medreport.data.transforms import Fit, to_square, visible_box
from medreport.decoding.config import Search
from medreport.errors import MedreportError
from medreport.files import atomic_write
from medreport.inference.collate import collate_images
from medreport.methods.base import Method
from medreport.methods.grounded import phrasebook
from medreport.notices import MAP_NOTICE, NOTICE

# A map with more patches a side than this gets a Gaussian blur, as wide as one cell of such a grid.
_SMOOTH_GRID = 9
_PEAK_OPACITY = 0.6
_IMAGE_PIXELS = 320  # along an image's longer side in a figure
_IMAGES_PER_ROW = 4  # in a figure, unless one study has more


@dataclass(frozen=True)
class Explanation:
    """A report with its Grad-CAM maps, each of which is scaled to lie from 0 to 1."""

    report: str
    sentences: list[str]
    whole: np.ndarray  # (views, grid, grid)
    by_sentence: np.ndarray  # (sentences, views, grid, grid)
    fit: Fit = "stretch"  # how the images were made square, and so how the maps lie on them


def explain(
    model: Method, images: Sequence[Image.Image], search: Search, context: Context | None = None
) -> Explanation:
    """Generates the report for one study's `images`, all of which are read, and returns it with its maps."""
    text, features, gradients = sentence_gradients(model, images, search, context)
    report_gradient = gradients.sum(0, keepdims=True)
    # (1 + sentences, views, grid, grid)
    maps = _as_grids(grad_cam(features, np.concatenate([report_gradient, gradients])))
    maps -= maps.min((1, 2, 3), keepdims=True)
    peaks = maps.max((1, 2, 3), keepdims=True)
    maps = maps / np.where(peaks > 0, peaks, 1)
    report = model.vocabulary.for_reading(text)
    captions = list(filter(None, SENTENCE_END.split(report)))
    return Explanation(report, captions, whole=maps[0], by_sentence=maps[1:], fit=model.vision.settings.fit)


def can_explain(model: Method) -> bool:
    """Returns whether a model generates token by token from images, or scores its own sentences."""
    if _has_sentence_scores(model):
        return True
    return model.is_autoregressive() and not model.reads_report(model.settings) and model.vision.grid > 0


def check_explainable(model: Method) -> None:
    """Raises `MedreportError` if a model has no Grad-CAM."""
    if not can_explain(model) and model.is_autoregressive() and not model.vision.grid:
        raise MedreportError("This model has no Grad-CAM, since its image's tokens do not form one grid.")
    if not can_explain(model):
        raise MedreportError(
            "This model has no Grad-CAM: like the floors, it does not write word by word from images."
        )


def grad_cam(features: np.ndarray, gradients: np.ndarray) -> np.ndarray:
    """Returns element-wise Grad-CAM: the sum over channels of the positive part of gradient × feature.

    The original form averages each gradient over the patches, which loses the side of a finding.
    """
    return np.maximum(gradients * features, 0).sum(-1)


def sentence_gradients(
    model: Method, images: Sequence[Image.Image], search: Search, context: Context | None = None
) -> tuple[str, np.ndarray, np.ndarray]:
    """Returns a study's report, its image features, and the gradient of each sentence's score on them.

    The features are (views, patches, channels), and the gradients (sentences, views, patches, channels).
    A sentence's score is its log-probability, unless the method has `sentence_scores` of its own.
    """
    with _watching_features(model, images, context or {}) as (batch, features):
        with torch.no_grad():
            text = model.write(batch, search)[0].text
        gradients = [_gradient(score, features) for score in _scores_of_text(model, batch, text)]
    return text, features.numpy(force=True), np.reshape(gradients, (-1, *features.shape))


def finding_maps(model: Method, image: Image.Image, findings: Sequence[str], context: Context) -> np.ndarray:
    """Returns (findings, grid, grid): the map that a report would get if it stated each finding.

    A model that generates word by word is made to read a plain sentence that states the finding.
    """
    with _watching_features(model, [image], context) as (batch, features):
        logits = {} if model.is_autoregressive() else model.finding_logits(batch, findings)
        scores = [
            logits[name][0] if name in logits else _score_of_statement(model, batch, name)
            for name in findings
        ]
        gradients = np.array([_gradient(score, features) for score in scores])
    return _as_grids(grad_cam(features.numpy(force=True), gradients))[:, 0]


def scaled_size(image: Image.Image, longer_side: int) -> tuple[int, int]:
    """Returns the width and height that an image has once it is scaled to that longer side."""
    width, height = (max(1, round(side * longer_side / max(image.size))) for side in image.size)
    return width, height


def stretch_map(heat: np.ndarray, size: tuple[int, int], fit: Fit) -> np.ndarray:
    """Returns a (grid, grid) map as (height, width) values, laid over an image of that `size`."""
    left, top, right, bottom = visible_box(size, fit)
    heat_image = Image.fromarray(heat.astype(np.float32))
    heat_image = heat_image.resize((right - left, bottom - top), Image.Resampling.BICUBIC)
    return np.asarray(heat_image.crop((-left, -top, size[0] - left, size[1] - top)))


def overlay(image: Image.Image, heat: np.ndarray, size: int, fit: Fit = "stretch") -> Image.Image:
    """Returns `image` with `size` pixels along its longer side, coloured where the map `heat` is high.

    `heat` is (grid, grid), and covers the part of the image that the model saw.
    """
    from matplotlib import colormaps

    picture = image.resize(scaled_size(image, size), Image.Resampling.LANCZOS).convert("RGB")
    values = stretch_map(heat, picture.size, fit).clip(0, 1)
    colours = Image.fromarray(colormaps["autumn_r"](values, bytes=True)).convert("RGB")
    opacity = Image.fromarray((255 * _PEAK_OPACITY * values).astype(np.uint8))
    return Image.composite(colours, picture, opacity)


def save_figure(explanation: Explanation, images: Sequence[ShareablePicture], out: Path) -> None:
    """Saves a PNG figure with a panel for the plain images, the whole report's map, and each sentence's."""
    from matplotlib.figure import Figure

    captions = ["As read", "Whole report", *explanation.sentences]
    maps = [np.zeros_like(explanation.whole), explanation.whole, *explanation.by_sentence]
    columns = min(len(maps), max(1, _IMAGES_PER_ROW // len(images)))
    rows = math.ceil(len(maps) / columns)
    figure = Figure(figsize=(3.3 * len(images) * columns, 3.9 * rows + 0.6), layout="constrained")
    figure.supxlabel(f"{NOTICE} {MAP_NOTICE}", fontsize=10, wrap=True)
    for number, (caption, heats) in enumerate(zip(captions, maps, strict=True), 1):
        axes = figure.add_subplot(rows, columns, number)
        axes.imshow(_draw_panel(images, heats, explanation.fit))
        axes.set_axis_off()
        title = textwrap.fill(caption, width=40 * len(images), max_lines=4, placeholder=" …")
        axes.set_title(title, fontsize=10, loc="left", parse_math=False)
    with atomic_write(out) as scratch:
        figure.savefig(scratch, format="png", dpi=100)


def _draw_panel(images: Sequence[ShareablePicture], heats: np.ndarray, fit: Fit) -> np.ndarray:
    """Returns a study's images side by side under their (views, grid, grid) maps, as RGB bytes."""
    panel = np.full((_IMAGE_PIXELS, _IMAGE_PIXELS * len(images), 3), 255, np.uint8)
    for index, (image, heat) in enumerate(zip(images, heats, strict=True)):
        picture = overlay(image.image, np.zeros_like(heat) if image.left_out else heat, _IMAGE_PIXELS, fit)
        left = index * _IMAGE_PIXELS
        panel[: picture.height, left : left + picture.width] = np.asarray(picture)
    return panel


def _as_grids(maps: np.ndarray) -> np.ndarray:
    """Returns (..., patches) maps as (..., grid, grid). A fine grid is blurred, since one patch is noisy."""
    grid = math.isqrt(maps.shape[-1])
    maps = maps.reshape(*maps.shape[:-1], grid, grid)
    if grid <= _SMOOTH_GRID:
        return maps
    distances = np.subtract.outer(range(grid), range(grid)) * _SMOOTH_GRID / grid
    gaussian = np.exp(-(distances**2) / 2)
    return gaussian @ maps @ gaussian


@contextmanager
def _watching_features(
    model: Method, images: Sequence[Image.Image], context: Context
) -> Iterator[tuple[Batch, Tensor]]:
    """Yields one study's batch and its image features, on which the model's scores then have gradients."""
    check_explainable(model)
    pixels = [to_square(image, **model.vision.settings.framing) for image in images]
    batch = collate_images(model.eval(), [pixels], [context])
    with torch.no_grad():
        features = model.vision(batch.images).requires_grad_()
    with (
        # Every method sees images through `vision` alone, so the backward pass can end at its output.
        model.vision.register_forward_hook(lambda *_: features),
        torch.enable_grad(),
        # cuDNN's recurrent layers have no backward pass in evaluation mode.
        torch.backends.cudnn.flags(enabled=False),
    ):
        yield batch, features


def _scores_of_text(model: Method, batch: Batch, text: str) -> list[Tensor]:
    """Returns the score of each sentence of `text`, as the report of the batch's one study."""
    tokens = [model.vocabulary.start, *model.vocabulary.token_ids(text), model.vocabulary.end]
    batch = replace(batch, tokens=torch.tensor([tokens], device=batch.images.device))
    if _has_sentence_scores(model):
        return model.sentence_scores(batch)
    return _sentence_log_probs(model, batch, text)


def _score_of_statement(model: Method, batch: Batch, finding: str) -> Tensor:
    """Returns the score of a report that does nothing but state a finding."""
    text = phrasebook.statement(finding) if finding in phrasebook.TERMS else f"There is {finding.lower()}."
    return _scores_of_text(model, batch, text)[0]


def _has_sentence_scores(model: Method) -> bool:
    """Returns whether the model's class overrides `Method.sentence_scores`."""
    return type(model).sentence_scores is not Method.sentence_scores


def _sentence_log_probs(model: Method, batch: Batch, text: str) -> list[Tensor]:
    """Returns each sentence's log-probability, given those before it. `batch.tokens` encodes `text`."""
    character_ends = {match.start() for match in SENTENCE_END.finditer(text)} | {len(text)}
    token_ends = [len(model.vocabulary.token_ids(text[:end])) for end in sorted(character_ends - {0})]
    if not token_ends:
        return []
    log_p = model(model.start(batch), batch.tokens[:, :-1]).float().log_softmax(-1)
    token_log_p = log_p.gather(2, batch.tokens[:, 1:, None]).flatten()[: token_ends[-1]]
    lengths = np.diff([0, *token_ends]).tolist()
    return [sentence.sum() for sentence in token_log_p.split(lengths)]


def _gradient(score: Tensor, features: Tensor) -> np.ndarray:
    """Returns the gradient of a scalar on the features, and keeps the graph for the next sentence."""
    (gradient,) = torch.autograd.grad(score, features, retain_graph=True, materialize_grads=True)
    return gradient.numpy(force=True)
