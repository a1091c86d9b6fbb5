"""What makes each approximated peer itself, against its equations or with that part switched off."""

import math
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import toys
from torch.testing import assert_close

from medreport.data.loader import Loader, Sample
from medreport.data.transforms import Variant
from medreport.data.vocabulary import END, PAD, START, Vocabulary, frequent_words, split_words
from medreport.decoding.search import Search
from medreport.errors import MedreportError
from medreport.methods import clinical_bert, ita, metransformer, pure_transformer
from medreport.methods.base import Epoch, Report, TrainingData, nll, search_from
from medreport.methods.dcl import BASE_NODES
from medreport.methods.registry import get_method
from medreport.methods.shared.topics import TOPICS
from medreport.metrics.ngrams import Corpus
from medreport.nn.attention import Attention
from medreport.nn.state import State
from medreport.project.presets import read_values

REPORTS = [
    "The heart is normal. The lungs are clear. No effusion.",
    "The heart is enlarged. The lungs are clear.",
    "Small left effusion. The heart is normal. Thanks.",
    "The heart is normal. Right nodule. No effusion.",
    "The heart is normal. The lungs are clear.",
    "The lungs are clear. The heart is normal. A left pacemaker.",
]
WORDS = Vocabulary(frequent_words(map(split_words, REPORTS), 1), 20)
FEATURES = np.random.default_rng(0).normal(size=(len(REPORTS), 49, 32)).astype(np.float16)
NINE = "metransformer dcl align_transformer pure_transformer ppked kgae clinical_bert ita ramt"


def prepared(method, reports=REPORTS, **settings):
    """A model, all its training studies as a batch, and an epoch. Each study is one patient's."""
    samples = [
        Sample((Variant("", str(row)),), np.array(WORDS.encode_text(text)), [text], None, patient=f"p{row}")
        for row, text in enumerate(reports)
    ]
    loader = Loader(
        samples, lambda images: FEATURES[[int(i.digest) for i in images]], 1, 6, torch.device("cpu")
    )
    model = toys.build(method, WORDS, dropout=0.0, **settings)
    model.prepare(
        course := TrainingData(loader, None, Search(), 6, None, None)
    )  # with no validation to learn from
    return model, next(loader.in_order()), Epoch(course, 1, 4, False, np.random.default_rng(0), {}, None)


def logits(model, batch):
    return model(model.start(batch), batch.tokens)


def other_images(batch):
    return replace(batch, images=batch.images.flip(0))


def reached(model, loss):
    model.zero_grad()
    loss.backward(retain_graph=True)
    return toys.with_gradient(model)


@pytest.mark.parametrize("method", NINE.split())
def test_each_says_that_it_is_an_approximation_and_learns_from_reports_with_no_term(method):
    recipe = toys.run_config(method)
    assert "approximation" in get_method(method).footnote(recipe.model, recipe.trunk, ())
    model, batch, epoch = prepared(method, ["No."] * 2)
    for pretraining in {False, bool(model.pretraining_epochs)}:
        assert sum(model.losses(batch, replace(epoch, pretraining=pretraining)).values()).isfinite()


@pytest.mark.parametrize(
    ("method", "loss", "parts"),
    [
        ("metransformer", "report", "bilinear experts"),
        ("align_transformer", "tags", "classifier"),
        ("ppked", "report", "read_topics read_patches topic_embedding"),
        ("kgae", "report", "pass_on"),
        ("ita", "abnormal", "classifier tokens"),
        ("ramt", "report", "student.graph student.dictionary student.classifier"),
        ("clinical_bert", "matching", "patches embedding"),
        ("clinical_bert", "masked_words", "mask"),
        ("clinical_bert", "diagnosis", "classifier cls_sep"),
    ],
)
def test_each_part_has_a_hand_in_its_loss(method, loss, parts):
    model, batch, epoch = prepared(method)
    model.losses(batch, replace(epoch, pretraining=method == "clinical_bert"))[loss].backward()
    moved = [f"{name}." for name, p in model.named_parameters() if p.grad is not None and p.grad.any()]
    assert [part for part in parts.split() if not any(name.startswith(f"{part}.") for name in moved)] == []


def test_a_study_that_is_several_samples_is_counted_once():
    model, _, epoch = prepared("metransformer")
    before = model.parts.assets["frequencies"]
    epoch.course.training.samples *= 2
    model.prepare(epoch.course)
    assert model.parts.assets["frequencies"] == before
    assert "right nodule" not in before["grams"]


def test_the_pure_transformers_trunk_reads_the_papers_448_pixels():
    trunk = read_values(Path(__file__).parents[3] / "params.yaml")["sizes"]["paper"]["methods"][
        "pure_transformer"
    ]["trunk"]
    with torch.no_grad():
        features = toys.build("pure_transformer", trunk=trunk).vision(
            torch.zeros(1, 3, 448, 448, dtype=torch.uint8)
        )
    assert features.shape == (1, 14 * 14, 512)


def test_bilinear_attention_follows_its_equations_and_its_mean_obeys_the_mask():
    layer, x = toys.build("metransformer").layers[0].attention, torch.randn(3, 16)
    got = layer(x, layer.keys_values(x), torch.ones(3, 3, dtype=bool).tril())
    queries, keys = layer.queries(x).view(3, 2, 2, 8), layer.keys(x).view(3, 2, 2, 8)
    for t, head in np.ndindex(3, 2):
        (q, q2), (k, u) = queries[t, head], keys[: t + 1, head].unbind(1)
        b = layer.mix(q * k).relu()
        expected = layer.channel(b.mean(0)).sigmoid() * q2 * (layer.spatial(b)[:, 0].softmax(0) @ u)
        assert_close(got[t].view(2, 8)[head], expected)


def test_experts_are_pushed_apart_and_each_writes_its_own_report_for_the_vote(monkeypatch):
    assert metransformer.orthogonality_loss(torch.stack([torch.eye(4), torch.ones(4, 4)])).tolist() == [0, 3]
    model, batch, epoch = prepared("metransformer")
    losses = model.losses(batch, epoch)
    assert_close(
        losses["orthogonality"],
        2 * metransformer.orthogonality_loss(model.start(batch).shared["experts"]).mean(),
    )

    with torch.no_grad():
        for parameter in model.parameters():
            parameter *= 3 if parameter.ndim > 1 else 1
    ballots = []
    monkeypatch.setattr(metransformer, "vote", lambda texts, *_: ballots.extend(texts) or range(2, 18, 3))
    written = model.write(batch, Search(2))
    alone = State(shared={k: x[:, 2:] for k, x in model.start(batch).shared.items()})
    third = search_from(model, model, [alone], len(batch.rows), Search(2))
    assert written == list(map(model.report, third))
    assert ballots[0::3] != ballots[1::3] != ballots[2::3]


def test_the_vote_picks_the_consensus_by_the_training_reports_frequencies():
    frequencies = prepared("metransformer")[0].frequencies
    a, b = "right nodule", "the heart is enlarged"
    assert metransformer.vote([a, b, b, a, b, "", a, a, b], 3, frequencies) == [1, 3, 6]
    assert metransformer.vote([a, b], 1, frequencies) == [0, 1]
    training = Corpus([[report.lower().replace(".", "")] for report in REPORTS], ())
    pair = [["the heart is normal and enlarged"]], [b]
    assert Corpus(*pair, frequencies).cider([b]) == Corpus(*pair, training).cider([b]) > 0


def test_a_retrieved_pair_extends_that_studys_graph_alone():
    graph = toys.build("dcl").encoders.graph
    pairs = torch.tensor([[[BASE_NODES + 5, 3]], [[1, 13]], [[BASE_NODES + 5, BASE_NODES + 6]], [[0, 0]]])
    nodes, edges, exist = graph.extend(pairs)
    assert exist.sum(1).tolist() == [BASE_NODES + 1, BASE_NODES, BASE_NODES, BASE_NODES]
    assert nodes[0, BASE_NODES] == BASE_NODES + 5
    assert edges[0, BASE_NODES].nonzero()[:, 0].tolist() == [3, BASE_NODES]
    assert (edges[1] != edges[3]).nonzero().tolist() == [[1, 13], [13, 1]]
    assert edges[2].equal(edges[3])
    assert edges[3, 0, :BASE_NODES].all(), "the global node is joined to all"
    assert edges[3, len(TOPICS)].sum() == 2, "and `normal` is not"


def test_a_node_hears_only_its_neighbours():
    graph = toys.build("dcl").encoders.graph
    states = graph(torch.tensor([[[BASE_NODES + 5, 3]], [[0, 0]]]))[0][:, :BASE_NODES]
    assert ((states[0] - states[1]).abs().amax(1) > 1e-5).nonzero().flatten().tolist() == [3]


def test_dcl_trains_on_what_it_retrieves_and_its_slow_copy_follows():
    model, batch, epoch = prepared("dcl", momentum=0.9)
    before = model.encoders.report_head.bias.detach().clone()
    model.encoders.report_head.bias.data += 1
    empty = model.losses(batch, epoch)["report"]
    assert_close(model.slow.copy.report_head.bias, before + 0.1)
    assert model.losses(batch, epoch)["report"] != empty


def test_dcl_reads_the_pairs_of_other_patients_reports_and_never_its_own():
    model, batch, epoch = prepared("dcl", retrieved=6)
    tags = model.parts.assets["tags"]
    assert [BASE_NODES + tags.index("left"), 1 + list(TOPICS).index("effusion")] in model.pairs[2].reshape(
        -1, 2
    ).tolist()
    before, losses = logits(model, batch), model.losses(batch, epoch)
    found = model.retrieve(model.vision(batch.images), batch).view(6, 6, -1)
    for row, payloads in enumerate(found):
        assert sorted(payloads[:5].tolist()) == sorted(np.delete(model.pairs, row, 0).tolist())
        assert not payloads[5].any()
    assert not torch.allclose(logits(model, batch), before)
    assert reached(model, losses["contrast"]) == {"encoders", "temperature"}
    assert model.encoders.report_head.weight.grad.any()
    assert reached(model, losses["matching"]) == {"encoders", "match"}


def test_the_pure_transformer_weighs_rare_words_more_and_matches_before_it_has_seen_the_image():
    weights = pure_transformer.word_weights(np.array([90, 9, 1]))
    assert weights[2] / weights[0] == pytest.approx((1 + math.log(100 / 2)) / (1 + math.log(100 / 91)))
    assert weights @ [90, 9, 1] == pytest.approx(100)
    later = torch.tensor([[3**-0.5, 2**-0.5, 1, 0]])
    assert_close(pure_transformer.position_weights(later > 0), later / later.sum())

    for weighted in (False, True):
        model, batch, epoch = prepared("pure_transformer", word_weights=weighted)
        losses = model.losses(batch, epoch)
        assert torch.isclose(losses["report"], nll(logits(model, batch)[:, :-1], batch.tokens)) != weighted
    seen, swapped = (
        model.text_only_and_final_states(model.start(each), batch.tokens)
        for each in (batch, other_images(batch))
    )
    assert seen[0].equal(swapped[0])
    assert not torch.allclose(seen[1], swapped[1])
    wide, wider = (prepared("pure_transformer", margin=m)[0].losses(batch, epoch)["matching"] for m in (3, 4))
    assert_close(wider, wide + 5)
    assert {"image_head", "text_head", "class_token"} < reached(model, losses["matching"])
    assert {"classifier", "class_token"} < reached(model, losses["diagnosis"])


def test_align_transformer_reads_a_set_of_predicted_tags_and_gates_each_round():
    model, batch, epoch = prepared("align_transformer", chosen_tags=4)
    odds, v, _ = model.classify(batch)
    tags = model.top_tags(odds)

    def decoded(grains):
        return model(model.start_decoder(grains, None), batch.tokens)

    grains = model.align(tags, v, None)
    assert_close(decoded(model.align(tags.flip(1), v, None)), logits(model, batch))
    assert not torch.allclose(decoded(model.align(tags + 1, v, None)), decoded(grains))
    assert "classifier" not in reached(model, model.losses(batch, epoch)["report"])

    changed = grains + torch.tensor([0, 1, 0])[:, None, None]
    assert not torch.allclose(decoded(changed), decoded(grains))
    for layer in model.layers:
        layer.cross.gates[1].bias.data.fill_(-1e4)
    assert_close(decoded(changed), decoded(grains))


def test_ppkeds_projected_attention_equals_the_plain_equation():
    cross, h, sources = (
        toys.build("ppked").decoder.layers[0].cross,
        torch.randn(1, 3, 16),
        torch.randn(1, 5, 3, 16),
    )
    got, (i, g, r) = cross(h, cross.keys_values(sources)), sources.unbind(2)
    for t in range(3):
        first, second = (
            (cross.word_gates(h[:, t]) + cross.patch_gates(torch.cat([i, g, r], -1))).sigmoid().split(1, -1)
        )
        mixed = Attention.keys_values(cross, i + first * g + second * r)
        assert_close(got[:, t], Attention.forward(cross, h[:, t, None], mixed)[:, 0])


@pytest.mark.parametrize("source", ["report_words", "graph"])
def test_ppkeds_gates_admit_the_reports_and_the_graph(source):
    model, batch, _ = prepared("ppked")
    assert source in reached(model, logits(model, batch).sum())
    for layer in model.decoder.layers:
        layer.cross.word_gates.bias.data.fill_(-1e4)
    assert source not in reached(model, logits(model, batch).sum())


def test_ppked_never_retrieves_the_asking_patients_report():
    model, batch, _ = prepared("ppked", retrieved=1)
    found = []
    model.index.register_forward_hook(
        lambda _, given, reports: found.append((reports[:, 0] == batch.tokens).all(1))
    )
    model.start(batch)
    model.start(replace(batch, patients=()))
    assert [each.tolist() for each in found] == [[False] * 6, [True] * 6]
    with pytest.raises(MedreportError, match="fine_tune must be false"):
        model.check(model.settings, replace(model.parts.trunk, fine_tune=True))


def test_kgae_rewrites_reports_without_images_and_passes_nothing_but_its_nodes():
    model, batch, epoch = prepared("kgae", nodes=50)
    phases = [replace(epoch, pretraining=True), replace(epoch, pretraining=True, number=2), epoch]
    first, second, third = (model.losses(batch, each) for each in phases)
    assert model.losses(replace(batch, images=None), phases[1]) == second
    assert [model.needs_images(each) for each in phases] == [True, False, True]
    assert {"classifier", "from_image", "from_report"} < reached(model, sum(first.values()))
    assert reached(model, second["reconstruction"]) == {"decoder", "bank"}
    assert {"from_image", "pass_on", "bank"} < reached(model, third["report"])
    assert prepared("kgae", supervised=False)[0].losses(batch, epoch).keys() == second.keys()

    nodes = model.parts.assets["nodes"]
    denied, affirmed = nodes.index(("effusion", False)), nodes.index(("effusion", True))
    assert model.edges[denied, nodes.index(("nodule", True))] > model.edges[denied, affirmed] == 0
    assert_close(model.edges[denied].sum(), torch.tensor(1.0))
    model.nodes.data[:], model.edges[:] = model.nodes.data[0].clone(), 1 / 50
    assert_close(model.encode_images(batch)[0], model.encode_images(other_images(batch))[0])


def test_clinical_bert_predicts_a_mask_that_follows_the_words_so_far():
    model, batch, _ = prepared("clinical_bert")
    got, (image, _) = logits(model, batch), model.embed_images(batch)
    for length in (1, 4):
        tokens = batch.tokens[:, : length + 1]
        x = torch.cat(
            [image, model.embed_words(tokens, 0, (torch.arange(length + 1) == length).expand_as(tokens))], 1
        )
        seen = torch.ones(x.shape[1], x.shape[1], dtype=bool).tril()
        seen[:, : image.shape[1]] = True
        for layer in model.bert.layers:
            x = layer(x, seen)
        assert_close(got[:, length - 1], model.head(model.bert.norm(x[:, -1])))


@pytest.mark.parametrize("causal", [True, False])
def test_a_masked_word_is_unseen_and_under_the_causal_mask_so_are_later_ones(causal, monkeypatch):
    model, batch, _ = prepared("clinical_bert")
    second = (torch.arange(batch.tokens.shape[1]) == 2).expand_as(batch.tokens)

    def loss(changed):
        shown = batch.tokens.index_fill(1, torch.tensor(changed, dtype=torch.long), 4)
        monkeypatch.setattr(clinical_bert, "corrupt_tokens", lambda *_: (shown, second, second))
        return model.masked_loss(batch, model.embed_images(batch), mesh=False, causal=causal)

    assert loss([2]) == loss([]) != loss([1])
    assert (loss([3]) == loss([])) == causal


def test_the_mesh_task_hides_and_swaps_mesh_words_alone(monkeypatch):
    model, batch, epoch = prepared("clinical_bert", masked=1.0, tags=1)
    calls, corrupt_tokens = [], clinical_bert.corrupt_tokens
    monkeypatch.setattr(
        clinical_bert, "corrupt_tokens", lambda *args: calls.append(corrupt_tokens(*args)) or calls[-1]
    )
    losses = model.losses(batch, replace(epoch, pretraining=True))
    assert losses.keys() == {"masked_words", "masked_mesh", "diagnosis", "matching"}
    (_, words, _), (shown, chosen, hidden) = calls
    assert words.equal((batch.tokens != PAD) & (batch.tokens != START))
    assert chosen.equal(batch.tokens == WORDS.token_ids("heart")[0])
    assert shown.equal(batch.tokens)
    assert hidden.any()
    assert not (hidden & ~chosen).any()

    tokens = torch.zeros(100, 100, dtype=torch.long)
    shown, chosen, hidden = corrupt_tokens(tokens, tokens == 0, 0.15, torch.ones(1, dtype=torch.long))
    assert [each.float().mean() for each in (chosen, hidden, shown)] == pytest.approx(
        [0.15, 0.12, 0.015], abs=0.012
    )


def test_a_mesh_word_is_matched_with_its_nearest_patches():
    patches, words = torch.randn(2, 9, 4), torch.randn(2, 3, 4)
    mesh = torch.tensor([[False, True, False], [True, False, False]])
    got = clinical_bert.matching_scores(patches, torch.ones(2, 9, dtype=bool), words, mesh, 2)
    for image, report in np.ndindex(2, 2):
        word = words[report][mesh[report]]
        best, places = F.cosine_similarity(word, patches[image]).topk(2)
        assert_close(
            got[image, report], F.cosine_similarity(word, best.softmax(0) @ patches[image][places])[0]
        )


def test_ita_gives_each_sentence_to_one_structure():
    model, _, _ = prepared("ita")
    texts = dict(zip(ita.STRUCTURES, map(WORDS.decode, model.targets[2]), strict=True))
    expected = {"heart": "the heart is normal.", "pleura": "small left effusion.", "other": "thanks."}
    assert texts == dict.fromkeys(ita.STRUCTURES, "") | expected
    assert all(target[-1] == END for target in model.targets[2])
    assert np.argwhere(model.is_abnormal).tolist() == [[1, 0], [2, 3], [3, 2], [5, 5]]
    elsewhere = prepared("ita", ["Small. Left. Right."] * 2)[0]
    assert list(map(WORDS.decode, elsewhere.targets[0][:4])) == ["small.", "left.", "right.", ""]


def test_ita_drops_normal_targets_only_and_they_then_teach_nothing():
    assert ita.keep_probabilities(np.array([[1, 0], *[[0, 0]] * 8], bool), 4)[:2].tolist() == [
        [1, 1],
        [0.5, 1],
    ]
    model, batch, epoch = prepared("ita", normal_ratio=0.0)
    for row, taught in [(0, [1, 4, 6]), (1, [0, 1, 4, 6])]:  # no report finds anything in 1, 4 or 6
        reached(model, model.losses(replace(toys.alone(batch, row), rows=np.array([row])), epoch)["report"])
        assert [k for k, decoder in enumerate(model.decoders) if decoder.norm.weight.grad.any()] == taught


def test_each_of_itas_decoders_reads_its_own_token():
    model, batch, _ = prepared("ita")
    c, v, _ = model.encode_images(batch)
    (gradient,) = torch.autograd.grad(
        model.decoders[2](model.start_decoder(2, c, v, None), batch.tokens).sum(), c
    )
    assert gradient.abs().sum((0, 2)).nonzero().flatten().tolist() == [2]


def test_ita_joins_its_decoders_sentences_in_order(monkeypatch):
    model, batch, _ = prepared("ita")
    said = {model.decoders[2]: "right nodule.", model.decoders[0]: "the heart is normal."}
    monkeypatch.setattr(ita, "search_from", lambda _, step, *__: [WORDS.encode_text(said.get(step, ""))[1:]])
    assert model.write(toys.alone(batch, 0), Search()) == [Report("the heart is normal. right nodule.")]


@pytest.mark.parametrize(("weight", "passes"), [(0, 1), (1, 2)])
def test_itas_seven_decoders_share_a_look_at_the_images(weight, passes):
    (model, batch, _), seen = prepared("ita"), []
    model.encoder.register_forward_hook(lambda *_: seen.append(1))
    model.eval().write(batch, Search(image_weight=weight))
    assert len(seen) == passes


def test_a_withheld_report_changes_none_of_ramts_losses_but_its_image_does():
    model, batch, epoch = prepared("ramt", reported=0.5, patch_dropout=0.1)
    assert model.is_reported.sum() == 3

    def losses(model, batch):
        torch.manual_seed(0)
        return model.train().losses(batch, epoch)

    reports = [
        text if kept else "Small right nodule." for text, kept in zip(REPORTS, model.is_reported, strict=True)
    ]
    before = losses(model, batch)
    assert_close(losses(*prepared("ramt", reports, reported=0.5, patch_dropout=0.1)[:2]), before)
    batch.images[~model.is_reported] += 1
    assert [name for name, loss in losses(model, batch).items() if loss != before[name]] == ["consistency"]


def test_ramts_teacher_trails_the_student_and_its_weight_ramps_up():
    model, batch, epoch = prepared("ramt")
    assert model.train().losses(batch, epoch)["consistency"] < 1e-12
    before = model.student.dictionary.detach().clone()
    model.student.dictionary.data += 1
    early = model.losses(batch, epoch)["consistency"]
    assert_close(model.teacher.copy.dictionary, before + 0.01)
    model.teacher.momentum = 1.0
    assert_close(
        early, math.exp(-5) * model.losses(batch, replace(epoch, number=2))["consistency"], rtol=1e-4, atol=0
    )
    assert early > 0
