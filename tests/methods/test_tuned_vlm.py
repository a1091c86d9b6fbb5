"""A tuned `hub_vlm` against transformers' own loss and `generate`, on tiny random models."""

import shutil

import hub_models
import numpy as np
import pytest
import torch
import toys
import transformers
from PIL import Image
from safetensors.torch import load_file

import medreport
from medreport.decoding.search import Search
from medreport.errors import MedreportError
from medreport.inference.collate import collate_images
from medreport.methods.base import best_tokens
from medreport.nn.vlm import HubVlmModel
from medreport.training.model_folder import export_model, load_model
from medreport.training.predict import predict
from medreport.training.train import train

PIXELS = list(np.random.default_rng(0).integers(0, 255, (5, 3, 16, 16), np.uint8))
PICTURES = [Image.fromarray(pixels.transpose(1, 2, 0)) for pixels in PIXELS]
STUDIES = [PIXELS[:1], PIXELS[1:3], PIXELS[3:4]]
CONTEXTS = [{}, {"indication": "cough"}, {"prior_report": "No effusion.", "prior_image": PICTURES[4]}]
ASKED = [
    [PICTURES[0], "Findings:"],
    [*PICTURES[1:3], "Indication: cough\nFindings:"],
    ["Prior image:", PICTURES[4], "Current study:", PICTURES[3], "Prior report: No effusion.\nFindings:"],
]
REPORTS = ["The lungs are clear.", "No effusion.", "The lungs are clear. No effusion."]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {
        family: hub_models.chat_model(tmp_path_factory.mktemp(family), family)
        for family in hub_models.VLM_FAMILIES
    }


@pytest.fixture(params=hub_models.VLM_FAMILIES)
def folder(request, folders):
    return folders[request.param]


@pytest.fixture
def few_studies(phantoms):
    studies = phantoms[0].drop(columns="tokens")
    return studies[
        studies.groupby("split").cumcount() < studies["split"].map({"train": 8, "val": 2, "test": 5})
    ]


def settings_for(folder, **settings):
    return {
        "name": str(folder),
        "tuning": "lora",
        "image_size": 16,
        "max_tokens": 12,
        "prompt": "Findings:",
    } | settings


def build(folder, **settings):
    return toys.build("hub_vlm", **settings_for(folder, context=["indication", "prior"], **settings))


def their_inputs(processor, asked, answer=None):
    content = [
        {"type": "text", "text": part} if isinstance(part, str) else {"type": "image", "image": part}
        for part in asked
    ]
    chat = [{"role": "user", "content": content}]
    chat += [{"role": "assistant", "content": [{"type": "text", "text": answer}]}] if answer else []
    return processor.apply_chat_template(
        [chat], add_generation_prompt=not answer, tokenize=True, return_dict=True, return_tensors="pt"
    )


def their_model(folder):
    net = transformers.AutoModelForImageTextToText.from_pretrained(folder)
    return net, transformers.AutoProcessor.from_pretrained(folder)


@torch.no_grad()
@pytest.mark.parametrize("options", [{}, {"tower_lora_rank": 2}], ids=["cached", "from_pixels"])
def test_the_loss_is_transformers_own_on_the_report_alone(folder, options):
    model = build(folder, max_tokens=40, **options)
    batch = collate_images(model, STUDIES, CONTEXTS)
    rows = [torch.tensor(model.vocabulary.encode_text(report)) for report in REPORTS]
    batch.tokens = torch.nn.utils.rnn.pad_sequence(rows, True, model.vocabulary.pad)

    net, processor = their_model(folder)
    total = count = 0
    for asked, report in zip(ASKED, REPORTS, strict=True):
        inputs = their_inputs(processor, asked, report)
        labels = inputs["input_ids"].clone()
        labels[:, : their_inputs(processor, asked)["input_ids"].shape[1]] = -100
        labels[:, -1] = -100  # This is the line break after the end of the turn.
        total += net(**inputs, labels=labels).loss * (labels >= 0).sum()
        count += (labels >= 0).sum()
    assert model.losses(batch, None)["report"].item() == pytest.approx(
        float(total / count), rel=1e-5 if options else 2e-3
    )


@torch.no_grad()
@pytest.mark.parametrize("beam", [1, 3])
def test_a_batch_gets_what_generate_writes_for_each_study_alone(folder, beam):
    model = build(folder, tower_lora_rank=2, max_tokens=8)
    found = best_tokens(model, collate_images(model, STUDIES, CONTEXTS), Search(beam=beam))
    net, processor = their_model(folder)
    for tokens, asked in zip(found, ASKED, strict=True):
        inputs = their_inputs(processor, asked)
        options = {"num_beams": beam, "length_penalty": 0.0} if beam > 1 else {}
        expected = net.generate(
            **inputs, max_new_tokens=8, suppress_tokens=model.vocabulary.banned_ids, **options
        )
        assert tokens == expected[0, inputs["input_ids"].shape[1] :].tolist()
    assert len(set(map(tuple, found))) > 1


def test_a_report_cannot_spell_out_an_image(folders):
    tokenizer = build(folders["smolvlm"]).vocabulary
    assert tokenizer.decode(tokenizer.token_ids("No<image> effusion.")) == "No effusion."
    assert not set(tokenizer.token_ids("<image><done>")) & set(tokenizer.specials)


@pytest.mark.parametrize(
    ("options", "tuned"),
    [
        ({}, set()),
        ({"gradient_checkpointing": True, "tune_projector": True}, {"projector"}),
        ({"tower_lora_rank": 2}, {"tower"}),
    ],
)
def test_gradients_reach_only_the_parts_that_are_tuned(folder, options, tuned):
    model = build(folder, **options).train()
    batch = collate_images(model, STUDIES, CONTEXTS)
    batch.tokens = torch.tensor([model.vocabulary.encode_text(REPORTS[0])] * 3)
    model.losses(batch, None)["report"].backward()
    network = model.vlm.trunk
    parts = dict.fromkeys(network.get_encoder("image").parameters(), "tower")
    parts |= {
        p: "projector"
        for module in model.vlm.projectors()
        for n, p in module.named_parameters()
        if "lora" not in n
    }
    parts |= {p: "language" for n, p in network.get_decoder().named_parameters() if "lora" in n}
    assert {parts[p] for p in model.parameters() if p.grad is not None and p.grad.any()} == {
        "language",
        *tuned,
    }


def test_it_trains_from_the_cache_resumes_and_is_used_like_any_model(
    folder, few_studies, phantoms, tmp_path, monkeypatch
):
    encoded, encode = [], HubVlmModel.encode_image
    monkeypatch.setattr(HubVlmModel, "encode_image", lambda *args: encoded.append(1) or encode(*args))
    training = {"epochs": 3, "batch_size": 4, "select": "nll", "search": {"beam": 1}, "views": "fused"}
    recipe = toys.run_config("hub_vlm", train=training, **settings_for(folder))

    def run(name, on_epoch_end=lambda history: None):
        place = toys.workplace(tmp_path, name)
        return train(recipe, 0, few_studies, phantoms[1], tmp_path / name, place, None, on_epoch_end).history

    def stop(history):
        raise KeyboardInterrupt

    history = run("model")
    assert history[-1]["val_nll"] < history[0]["val_nll"]
    assert len(encoded) <= sum(map(len, few_studies["images"])) + 3  # each image once, and the probes
    with pytest.raises(KeyboardInterrupt):
        run("resumed", stop)
    run("resumed")
    weights = load_file(tmp_path / "model/weights.safetensors")
    assert all(".lora_" in name for name in weights)
    torch.testing.assert_close(load_file(tmp_path / "resumed/weights.safetensors"), weights)

    test = few_studies.query("split == 'test'")
    table = predict(
        load_model(tmp_path / "model")[0],
        test,
        "fused",
        Search(beam=1),
        tmp_path / "cache",
        8,
        likelihood=True,
    )
    assert table["image_gain"].abs().max() > 0
    export_model(tmp_path / "model", tmp_path / "exported")
    shutil.rmtree(tmp_path / "model")
    generator = medreport.load(tmp_path / "exported")
    images = test["images"].iloc[0]
    assert generator.generate(*images, force=True) == generator.model.vocabulary.for_reading(
        table["prediction"][0]
    )
    assert generator.explain(*images, force=True).whole.shape == (len(images), 2, 2)


def test_one_entry_tunes_it_and_every_search_and_grpo_work(folders, few_studies, tmp_path):
    model = {"name": str(folders["smolvlm"]), "image_size": 16, "max_tokens": 8}
    tuned = medreport.train(
        "tuned_vlm", few_studies, tmp_path / "tuned", settings={"model": model}, cache=tmp_path
    )
    assert tuned.config.train.select == "nll"
    image = few_studies["images"].iloc[0][0]
    loaded, _ = load_model(tmp_path / "tuned")
    batch = collate_images(loaded, STUDIES)
    with torch.no_grad():
        searches = [
            Search(beam=1),
            Search(strategy="sample"),
            Search(strategy="consensus", draws=4),
            Search(image_weight=3),
        ]
        reports = [tuple(report.text for report in loaded.write(batch, search)) for search in searches]
    assert len(set(reports)) == len(searches)

    rewards = {"rewards": {"rouge_l": 1}, "group_size": 3, "kl_weight": 0.1, "epochs": 1}
    settings = {"init_from": tmp_path / "tuned", "train": rewards}
    assert medreport.train(
        "hub_vlm", few_studies, tmp_path / "grpo", settings=settings, cache=tmp_path
    ).generate(image, force=True)
    with pytest.raises(MedreportError, match="lora_rank has no effect"):
        medreport.train("hub_vlm", few_studies, tmp_path / "no", settings={"model": model | {"lora_rank": 4}})


def test_four_bits_shrink_only_the_language_model_and_the_folder_holds_only_lora(
    few_studies, phantoms, tmp_path
):
    bitsandbytes = pytest.importorskip("bitsandbytes")
    # Its kernels need widths that are multiples of 32.
    folder = hub_models.chat_model(
        tmp_path / "gemma", "gemma3", hidden_size=64, intermediate_size=64, head_dim=64
    )
    training = {"epochs": 3, "select": "nll", "search": {"beam": 1}}
    recipe = toys.run_config("hub_vlm", train=training, **settings_for(folder, quantize="4bit"))
    history = train(recipe, 0, few_studies, phantoms[1], tmp_path / "model", toys.workplace(tmp_path)).history
    assert history[-1]["val_nll"] < history[0]["val_nll"]
    assert all(".lora_" in name for name in load_file(tmp_path / "model/weights.safetensors"))
    model, _ = load_model(tmp_path / "model")
    quantised = [
        name for name, module in model.named_modules() if isinstance(module, bitsandbytes.nn.Linear4bit)
    ]
    assert quantised
    assert all("language_model" in name for name in quantised)
    table = predict(
        model,
        few_studies.query("split == 'val'"),
        "first",
        Search(beam=1),
        tmp_path / "cache",
        8,
        likelihood=True,
    )
    nll = table["reference_nats"].sum() / table["reference_words"].sum()
    assert nll == pytest.approx(min(row["val_nll"] for row in history), rel=1e-3)


@torch.no_grad()
def test_what_a_template_puts_before_an_answer_is_read_and_is_no_part_of_the_report(folders, tmp_path):
    folder = shutil.copytree(folders["smolvlm"], tmp_path / "thinking")
    processor = transformers.AutoProcessor.from_pretrained(folder)
    processor.chat_template = processor.chat_template.replace(
        "{% for part in", "{% if m.role == 'assistant' %}No effusion.\n{% endif %}{% for part in"
    )
    processor.save_pretrained(folder)
    model = build(folder, tower_lora_rank=2)
    batch = collate_images(model, STUDIES[:1], CONTEXTS[:1])
    batch.tokens = torch.tensor([model.vocabulary.encode_text(REPORTS[0])])
    assert model.vocabulary.opening
    assert model.vocabulary.decode(batch.tokens[0].tolist()) == REPORTS[0]

    inputs = their_inputs(processor, ASKED[0], REPORTS[0])
    labels = torch.full_like(inputs["input_ids"], -100)
    taught = slice(-batch.tokens.shape[1], -1)
    labels[:, taught] = inputs["input_ids"][:, taught]
    expected = their_model(folder)[0](**inputs, labels=labels).loss
    assert model.losses(batch, None)["report"].item() == pytest.approx(expected.item(), rel=1e-5)


def test_a_run_of_one_update_learns_and_warns_of_cut_reports(folders, few_studies, tmp_path, caplog):
    model = {"name": str(folders["smolvlm"]), "image_size": 16, "max_tokens": 8}
    settings = {"model": model, "train": {"epochs": 1, "batch_size": 32}}
    medreport.train("tuned_vlm", few_studies, tmp_path / "tuned", settings=settings, cache=tmp_path)
    weights = load_file(tmp_path / "tuned/weights.safetensors")
    assert all(value.any() for name, value in weights.items() if "lora_B" in name)
    assert "8 of 8 training reports are cut short" in caplog.text


def test_an_image_token_in_the_prompt_is_refused(folders):
    with pytest.raises(MedreportError, match="Take <image> out"):
        build(folders["smolvlm"], prompt="<image> Describe.")
