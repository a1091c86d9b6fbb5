import numpy as np
import pytest
import torch
import toys
from PIL import Image

from medreport.data.vocabulary import END, Vocabulary
from medreport.decoding.search import Search
from medreport.errors import MedreportError
from medreport.inference.collate import collate_images
from medreport.inference.gradcam import can_explain, explain, overlay, sentence_gradients
from medreport.methods.base import Method, Parts, Report
from medreport.methods.registry import get_method, method_names
from medreport.nn.state import State
from medreport.nn.trunks import TrunkSettings

IMAGES = [Image.fromarray(each) for each in np.random.default_rng(0).integers(0, 256, (2, 56, 56), np.uint8)]
GENERATORS = [name for name in method_names() if get_method(name).forward is not Method.forward]


class Pointing(Method):
    """Recites a script. Each word's logit, and nothing else, depends on one known patch."""

    SCRIPT = (("1.5", 0, 8), ("cm", 0, 8), (".", 0, 8), ("心", 1, 20), ("影", 1, 20), (".", 1, 20))

    def start(self, batch):
        return State(shared={"x": batch.by_study(self.vision(batch.images))})

    def forward(self, state, tokens):
        logits = torch.zeros(*tokens.shape, len(self.vocabulary))
        for step, place in enumerate(range(state.position, state.position + tokens.shape[1])):
            if place < len(self.SCRIPT):
                word, view, patch = self.SCRIPT[place]
                strength = state.shared["x"][:, view, patch].square().mean().tanh()
                logits[:, step, self.vocabulary.tokens.index(word)] = 5 + strength
            else:
                logits[:, step, END] = 9
        state.position += tokens.shape[1]
        return logits


def test_each_sentence_lights_the_patch_and_view_that_it_was_written_from():
    model = Pointing(None, Parts(Vocabulary([".", "1.5", "cm", "心", "影"], 9), TrunkSettings(image_size=56)))
    found = explain(model, IMAGES, Search(beam=1))
    assert (found.report, found.sentences) == ("1.5 cm. 心影.", ["1.5 cm.", "心影."])
    assert np.argwhere(found.by_sentence).tolist() == [[0, 0, 1, 1], [1, 1, 2, 6]]
    assert np.argwhere(found.whole).tolist() == [[0, 1, 1], [1, 2, 6]]


@pytest.mark.parametrize("fine_tune", [False, True])
@pytest.mark.parametrize("method", GENERATORS)
def test_every_method_is_explained_by_the_slope_of_its_log_probability(method, fine_tune):
    model = toys.build(method, trunk={"fine_tune": fine_tune})
    model.write = lambda batch, search: [Report("a b. c d e", cut_off=True)]
    with torch.no_grad():  # as a caller may be
        found = explain(model, IMAGES, Search())
    assert found.by_sentence.shape == (2, 2, 7, 7)
    for heat in (found.whole, *found.by_sentence):
        assert (heat.min(), heat.max()) == (0, 1)
    assert all(parameter.grad is None for parameter in model.parameters())
    assert not model.vision._forward_hooks

    _, features, gradients = sentence_gradients(model, IMAGES, Search())
    batch = collate_images(model, [[np.zeros((3, 56, 56), np.uint8)] * 2])
    tokens = torch.tensor([model.vocabulary.add_start_and_end(model.vocabulary.token_ids("a b. c d e"))])

    @torch.no_grad()
    def second_sentence(shift):
        with model.vision.register_forward_hook(lambda *_: torch.from_numpy(features + shift)):
            log_p = model(model.start(batch), tokens[:, :-1]).log_softmax(-1)[0]
        return sum(float(log_p[place, tokens[0, place + 1]]) for place in (3, 4, 5))

    size = np.linalg.norm(gradients[1])
    stride = max(0.01, 1e-4 / size)  # or a gentle slope would drown in float32's rounding
    scores = [second_sentence(stride * step * gradients[1] / size) for step in range(-3, 3)]
    assert np.median(np.diff(scores)) / stride == pytest.approx(size, rel=0.05)  # a top-k choice makes jumps


def test_an_empty_report_has_an_empty_map():
    model = toys.build()
    model.write = lambda batch, search: [Report("")]
    found = explain(model, IMAGES[:1], Search())
    assert (found.sentences, found.by_sentence.shape, found.whole.any()) == ([], (0, 1, 7, 7), False)


def test_floors_and_text_to_text_models_are_refused():
    for model in (toys.build("constant"), toys.build("nearest_neighbour"), toys.build(objective="t")):
        assert not can_explain(model)
        with pytest.raises(MedreportError, match="no Grad-CAM"):
            explain(model, IMAGES, Search())


def test_an_overlay_keeps_the_proportions_and_colours_the_right_place():
    heat = np.zeros((7, 7))
    heat[1, 5] = 1
    picture = np.asarray(overlay(Image.new("L", (700, 350), 90), heat, 140), int)
    assert picture.shape == (70, 140, 3)
    row, column = np.unravel_index(picture[..., 0].argmax(), (70, 140))
    assert (row // 10, column // 20) == (1, 5)
    assert (picture[40:] == 90).all()


def test_a_fine_map_is_blurred_as_scipy_blurs_it_and_a_coarse_one_is_left_alone():
    from scipy.ndimage import gaussian_filter

    from medreport.inference.gradcam import _as_grids

    fine, coarse = (np.random.default_rng(0).random(grid**2) for grid in (18, 7))
    blurred, expected = _as_grids(fine), gaussian_filter(fine.reshape(18, 18), 2, mode="constant")
    assert blurred / blurred.max() == pytest.approx(expected / expected.max(), abs=1e-3)
    assert (_as_grids(coarse) == coarse.reshape(7, 7)).all()
