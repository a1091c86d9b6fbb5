import numpy as np
import pytest
import torch
import toys
from pycocoevalcap.bleu.bleu import Bleu
from sklearn.metrics import f1_score

from medreport.methods.base import Epoch
from medreport.methods.jima import Jima, next_share
from medreport.metrics.labels import get_labels
from medreport.progress import progress as show_progress
from medreport.training import loop
from medreport.training.train import make_training_data, train

WORDS = len(toys.VOCABULARY)


@pytest.fixture
def course(phantoms, tmp_path):
    model = toys.build("jima", phantoms[1])
    return make_training_data(
        model, toys.run_config().train, phantoms[0], toys.workplace(tmp_path), get_labels("rules")
    )


def epoch_of(course, memory):
    return Epoch(course, 1, 5, False, np.random.default_rng(0), memory, None)


def test_k_follows_equations_7_and_8():
    model, batch = toys.build("jima"), toys.batch()
    x, present, p = model.encode_images(batch)
    torch.testing.assert_close(p, model.predictor(x.mean(1)))  # eq. 5
    q = model.generator(model.generator.start(x, present), batch.tokens).exp()
    gru, h, expected = model.memory.gru, p, []
    for i in range(q.shape[1]):
        x_r, x_z, x_n = (q[:, i] @ gru.weight_ih_l0.T + gru.bias_ih_l0).chunk(3, dim=1)
        h_r, h_z, h_n = (h @ gru.weight_hh_l0.T + gru.bias_hh_l0).chunk(3, dim=1)
        update = torch.sigmoid(x_z + h_z)
        h = (1 - update) * torch.tanh(x_n + torch.sigmoid(x_r + h_r) * h_n) + update * h
        k = q[:, i] * torch.sigmoid(h)
        expected.append(k / k.sum(1, keepdim=True))
    torch.testing.assert_close(model(model.start(batch), batch.tokens).softmax(-1), torch.stack(expected, 1))


def test_task_2_is_equation_6():
    model, batch = toys.build("jima"), toys.batch()
    p = torch.sigmoid(model.encode_images(batch)[2])
    y = torch.tensor([[float(word > 3 and word in row) for word in range(WORDS)] for row in batch.tokens])
    torch.testing.assert_close(model.task_loss(2, batch), -(y * p.log() + (1 - y) * (1 - p).log()).mean())


@pytest.mark.parametrize(("limit", "width"), [(6 * WORDS**2, WORDS), (6 * WORDS**2 - 1, 5)])
def test_the_size_limit_chooses_the_form_of_the_memory(limit, width):
    assert toys.build("jima", max_memory_weights=limit, bottleneck=5).memory.gru.hidden_size == width


@pytest.mark.parametrize("limit", [0, 10**6])
@pytest.mark.parametrize(
    ("task", "moved"), [(1, {"generator"}), (2, {"vision", "extractor", "predictor"}), (3, {"memory"})]
)
def test_each_task_moves_only_its_own_module(task, moved, limit):
    model, batch = (
        toys.build("jima", trunk={"fine_tune": True}, max_memory_weights=limit).train(),
        toys.batch(),
    )
    batch.images = torch.randint(256, (4, 3, 56, 56), dtype=torch.uint8)
    optimiser = torch.optim.AdamW(model.parameters(), weight_decay=0.5)
    sum(model.losses(batch, None).values()).backward()  # pretraining moves all, and leaves momentum behind
    assert toys.with_gradient(model) == {"vision", "extractor", "predictor", "generator", "memory"}
    optimiser.step()
    optimiser.zero_grad()
    before = {name: value.clone() for name, value in model.state_dict().items()}
    model.task_loss(task, batch).backward()
    optimiser.step()
    assert {n.split(".")[0] for n, value in model.state_dict().items() if not value.equal(before[n])} == moved


@pytest.mark.parametrize(
    ("share", "before", "now", "expected"),
    [
        (1, 0.5, 0.6, 0.8),
        (0.5, 0.5, 0.4, 0.6),
        (0.9, 0.5, 0.1, 1),
        (0.7, 3e-16, 0.3, 0.7),
        (1, 0.1, 0.9, 0.25),
    ],
)
def test_the_scheduler_is_equation_1_with_its_guards(share, before, now, expected):
    assert next_share(share, before, now, min_share=0.25) == pytest.approx(expected)


def test_the_measurers_agree_with_other_libraries(phantoms, course):
    model, (batch,) = toys.build("jima", phantoms[1]), course.training.in_order(1000)
    truth = [sample.references[0] for sample in course.training.samples]
    written = [text.lower() for text in truth[1:] + truth[:1]]
    model.write = lambda batch, search: [type("Report", (), {"text": written[row]}) for row in batch.rows]
    predicted = (torch.sigmoid(model.encode_images(batch)[2]) > 0.5).numpy()
    scores = model.score_samples(course)

    def per_row(true, said):
        return [f1_score(a, b) for a, b in zip(true, said, strict=True)]

    def words(texts):
        return {row: [text.lower().replace(".", "")] for row, text in enumerate(texts)}

    assert scores[1] == pytest.approx(per_row(course.findings(truth), course.findings(written)))
    assert scores[2] == pytest.approx(per_row(model.bag_of_words(batch.tokens).bool().numpy(), predicted))
    assert scores[3] == pytest.approx(Bleu().compute_score(words(truth), words(written), verbose=0)[1][3])


@pytest.mark.parametrize("without", [None, 1, 2, 3])
def test_each_task_draws_from_its_own_hardest_samples(phantoms, course, without):
    model, count = toys.build("jima", phantoms[1], without_task=without), len(course.training.samples)
    scores = {task: np.random.default_rng(task).permutation(count) + 1.0 for task in (1, 2, 3)}
    seen = {task: [] for task in scores}
    model.score_samples = lambda course: scores
    model.task_loss = lambda task, batch: seen[task].extend(batch.rows)
    risen = {f"task{task}": (1.0, values.mean() / 1.45) for task, values in scores.items()}  # so c = 0.55
    epoch = epoch_of(course, risen)
    assert [next(iter(step)) for step in model.steps(epoch)] == ["task1", "task2", "task3"] * len(
        course.training
    )
    for task, rows in seen.items():
        kept = count if task == without else np.ceil(0.55 * count)
        assert (set(rows), len(rows)) == (set(np.flatnonzero(scores[task] <= kept)), count)
        abnormal = np.mean([not course.training.samples[row].normal for row in set(rows)])
        assert epoch.log[f"task{task}_abnormal_share"] == pytest.approx(abnormal)
        assert epoch.log.get(f"task{task}_c") == (None if task == without else pytest.approx(0.55))


def test_without_a_labeller_task_1_samples_at_random(phantoms, course):
    course.findings = None
    assert set(toys.build("jima", phantoms[1]).select_hardest(epoch_of(course, {}))) == {2, 3}


def test_the_ablations_share_one_pretraining_per_seed(phantoms, tmp_path, monkeypatch):
    pretrained, losses = [], Jima.losses
    monkeypatch.setattr(Jima, "losses", lambda *args: pretrained.append(1) or losses(*args))

    def run(folder, seed=0, **settings):
        pretrained.clear()
        recipe = toys.run_config(
            "jima", train={"epochs": 1, "batch_size": 24, "search": {"beam": 1}}, **settings
        )
        progress = train(recipe, seed, *phantoms, tmp_path / "m", toys.workplace(folder), get_labels("rules"))
        return bool(pretrained), progress

    first, full = run(tmp_path)
    again, shared = run(tmp_path, without_task=3)
    assert (first, again, run(tmp_path, seed=1)[0]) == (True, False, True)
    torch.testing.assert_close(
        shared.weights, run(tmp_path / "alone", without_task=3)[1].weights, rtol=0, atol=0
    )

    _, last, curriculum = full.history  # p_0 and p_1 come from the last two pretraining epochs
    assert curriculum["task2_c"] == pytest.approx(
        min(1, max(0.25, 2 - curriculum["task2_p"] / last["task2_p"]))
    )
    assert (curriculum["lr"], full.best_epoch) == (full.history[0]["lr"], 3)


def test_the_time_left_in_a_curriculum_epoch_counts_all_three_tasks(phantoms, tmp_path, monkeypatch):
    """On this clock, each step takes a second."""
    steps, bars, update = [], {}, loop.Updater.update
    monkeypatch.setattr("tqdm.std.time", lambda: len(steps))
    monkeypatch.setattr(loop.Updater, "update", lambda *args: steps.append(update(*args)))
    monkeypatch.setattr(
        loop, "progress", lambda *args, **options: bars.setdefault(args[1], show_progress(*args, **options))
    )
    recipe = toys.run_config("jima", train={"epochs": 1, "batch_size": 4, "search": {"beam": 1}})
    train(recipe, 0, *phantoms, tmp_path / "m", toys.workplace(tmp_path))
    assert bars["Epoch 1"].format_dict["rate"] == pytest.approx(4, rel=0.2)
    assert bars["Epoch 3"].format_dict["rate"] == pytest.approx(4 / 3, rel=0.2)
