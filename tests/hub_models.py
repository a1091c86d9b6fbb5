"""Tiny random models, saved as the hub holds them."""

import json

import torch
import transformers
from tokenizers import ByteLevelBPETokenizer

END = "<|endoftext|>"
TEXT = ["Indication: cough, a fall. Prior report: Findings:\nThe lungs are clear. No effusion."] * 2
_SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "initializer_range": 0.5}
_GATED = {"intermediate_size": 24, "num_key_value_heads": 1}
LAYOUTS = {
    "llama": _GATED,
    "gpt2": {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0},  # learnt positions, transposed weights
    "gemma2": _GATED
    | {"head_dim": 8, "sliding_window": 6, "tie_word_embeddings": False},  # scaled embeddings, capped logits
    "opt": {"ffn_dim": 24, "word_embed_proj_dim": 8, "dropout": 0, "init_std": 0.5},  # narrower embeddings
    "bloom": {},  # no position ids
}


def tokenizer(folder, **special):
    """One token both starts and ends, and none pads."""
    folder.mkdir(parents=True, exist_ok=True)
    pieces = ByteLevelBPETokenizer()
    pieces.train_from_iterator(TEXT, 300, show_progress=False)
    pieces.save(str(folder / "tokenizer.json"))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_file=str(folder / "tokenizer.json"), bos_token=END, eos_token=END, **special
    )


def causal_model(folder, layout="llama", seed=0, spare=0):
    """`spare` embeddings have no token, as in Qwen."""
    words = tokenizer(folder)
    words.save_pretrained(folder)
    ids = {"bos_token_id": words.eos_token_id, "eos_token_id": words.eos_token_id, "pad_token_id": None}
    config = transformers.AutoConfig.for_model(
        layout, vocab_size=len(words) + spare, **ids, **_SIZES, **LAYOUTS[layout]
    )
    torch.manual_seed(seed)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return folder


def with_own_code(folder, mark):
    """Makes a Llama's folder need code from beside it, which leaves the file `mark` when it runs."""
    (folder / "own.py").write_text(
        "from transformers import LlamaConfig, LlamaForCausalLM\n"
        f"open({str(mark)!r}, 'w').close()\n"
        "class Config(LlamaConfig):\n    model_type = 'own'\n"
        "class Model(LlamaForCausalLM):\n    config_class = Config\n"
    )
    config = json.loads((folder / "config.json").read_text())
    config |= {
        "model_type": "own",
        "auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"},
    }
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def image_text_model(folder):
    words = tokenizer(folder, pad_token="<pad>", extra_special_tokens={"image_token": "<image>"})
    template = (
        "{% for m in messages %}{{ m.role }}: {% for part in m.content %}"
        "{{ '<image>' if part.type == 'image' else part.text }}{% endfor %} {% endfor %}assistant:"
    )
    pictures = transformers.CLIPImageProcessor(size={"shortest_edge": 16}, crop_size=16)
    how = {"patch_size": 8, "num_additional_image_tokens": 1, "vision_feature_select_strategy": "default"}
    transformers.LlavaProcessor(pictures, words, chat_template=template, **how).save_pretrained(folder)
    ids = {"eos_token_id": words.eos_token_id, "pad_token_id": words.pad_token_id, "bos_token_id": None}
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(
            image_size=16, patch_size=8, intermediate_size=24, **_SIZES
        ),
        text_config=transformers.LlamaConfig(vocab_size=len(words), **ids, **_SIZES, **_GATED),
        image_token_index=words.image_token_id,
    )
    torch.manual_seed(0)
    transformers.LlavaForConditionalGeneration(config).save_pretrained(folder)
    return folder


def dinov2(folder, **layout):
    """transformers has renamed its attention's modules, and split those of `use_swiglu_ffn`."""
    config = transformers.Dinov2Config(
        image_size=56, patch_size=8, **_SIZES | {"initializer_range": 0.1}, **layout
    )
    torch.manual_seed(1)
    transformers.Dinov2Model(config).save_pretrained(folder)
    transformers.BitImageProcessor().save_pretrained(folder)
    return folder


def gemma3(folder):
    """A language model that comes with a vision tower."""
    words = tokenizer(folder)
    words.save_pretrained(folder)
    config = transformers.Gemma3Config(
        text_config={"vocab_size": len(words), "head_dim": 8, **_SIZES, **_GATED},
        vision_config={"image_size": 16, "patch_size": 8, "intermediate_size": 24, **_SIZES},
        mm_tokens_per_image=4,
    )
    torch.manual_seed(0)
    transformers.Gemma3ForConditionalGeneration(config).save_pretrained(folder)
    return folder


def gemma4(folder):
    """A language model that looks each input vector up among its tokens."""
    words = tokenizer(folder)
    words.save_pretrained(folder)
    per_layer = {"vocab_size_per_layer_input": len(words), "hidden_size_per_layer_input": 4}
    config = transformers.Gemma4TextConfig(vocab_size=len(words), head_dim=8, **per_layer, **_SIZES, **_GATED)
    transformers.Gemma4ForCausalLM(config).save_pretrained(folder)
    return folder


def published(folder, cache, name, commit):
    """Moves `folder` into the hub's `cache`, as the latest commit of `name`."""
    root = cache / f"models--{name.replace('/', '--')}"
    for part in ("snapshots", "refs"):
        (root / part).mkdir(parents=True, exist_ok=True)
    folder.rename(root / "snapshots" / commit)
    (root / "refs" / "main").write_text(commit)


_TURNS = (
    "{% for m in messages %}<turn>{{ m.role }}:{% for part in m.content %}"
    "{{ 'IMAGE' if part.type == 'image' else ' ' + part.text }}{% endfor %}<done>\n{% endfor %}"
    "{{ '<turn>assistant:' if add_generation_prompt }}"
)
VLM_FAMILIES = ("smolvlm", "gemma3", "qwen2_5_vl", "qwen3_vl")


def chat_model(folder, family, **widths):
    """An image-text model of one of `VLM_FAMILIES`, whose turns end with a token other than its eos."""
    special = {
        "smolvlm": {"image_token": "<image>", "fake": "<fake_token_around_image>", "whole": "<global-img>"},
        "gemma3": {"image_token": "<soft>", "boi_token": "<boi>", "eoi_token": "<eoi>"},
    }.get(
        family, {"image_token": "<|image_pad|>", "video_token": "<|video_pad|>", "first": "<|vision_start|>"}
    )
    special = {name if name.endswith("_token") else f"{name}_token": text for name, text in special.items()}
    special |= {"turn_token": "<turn>", "done_token": "<done>"}
    words = tokenizer(folder, pad_token="<pad>", extra_special_tokens=special)
    ids = {"eos_token_id": words.done_token_id, "pad_token_id": words.pad_token_id, "bos_token_id": None}
    text = {"vocab_size": len(words), "head_dim": 8, **ids, **_SIZES, **_GATED} | widths
    vision = {"image_size": 16, "patch_size": 4, "intermediate_size": 24, **_SIZES}
    if family == "smolvlm":
        sides = {"size": {"longest_edge": 16}, "max_image_size": {"longest_edge": 16}}
        pictures = transformers.Idefics3ImageProcessor(do_image_splitting=False, **sides)
        processor = transformers.Idefics3Processor(pictures, words, 4, _TURNS.replace("IMAGE", "<image>"))
        config = transformers.Idefics3Config(
            text_config=text | {"model_type": "llama"},
            vision_config=vision,
            image_token_id=words.image_token_id,
            pad_token_id=words.pad_token_id,
        )
    elif family == "gemma3":
        pictures = transformers.Gemma3ImageProcessor(size={"height": 16, "width": 16})
        processor = transformers.Gemma3Processor(pictures, words, _TURNS.replace("IMAGE", "<boi>"), 4)
        config = transformers.Gemma3Config(
            text_config=text | {"sliding_window": 12, "layer_types": ["sliding_attention", "full_attention"]},
            vision_config=vision,
            mm_tokens_per_image=4,
            **{f"{name}_token_index": getattr(words, f"{name}_token_id") for name in ("boi", "eoi", "image")},
        )
    else:
        processor, config = _qwen(family, words, text)
    processor.save_pretrained(folder)
    torch.manual_seed(0)
    net = transformers.AutoModelForImageTextToText.from_config(config)
    for parameter in net.parameters():  # Gemma's projector starts at zero, and would hide the image.
        if parameter.ndim > 1:
            torch.nn.init.normal_(parameter, std=0.3)
    net.save_pretrained(folder)
    return folder


def _qwen(family, words, text):
    """Qwen-VL's processor and settings. Its positions have three axes, and Qwen3-VL adds a deep stack."""
    kind = {"qwen2_5_vl": "Qwen2_5_VL", "qwen3_vl": "Qwen3VL"}[family]
    pictures = transformers.Qwen2VLImageProcessor(
        patch_size=4, size={"shortest_edge": 16**2, "longest_edge": 16**2}
    )
    template = _TURNS.replace("IMAGE", "<|vision_start|><|image_pad|>")
    videos = (
        transformers.Qwen2VLVideoProcessor()
        if family == "qwen2_5_vl"
        else transformers.Qwen3VLVideoProcessor()
    )
    vision = {"depth": 2, "hidden_size": 16, "num_heads": 2, "intermediate_size": 24, "patch_size": 4}
    if family == "qwen2_5_vl":
        vision |= {"window_size": 8, "fullatt_block_indexes": [1]}
    else:
        vision |= {"deepstack_visual_indexes": [0, 1], "num_position_embeddings": 16}
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}
    config = getattr(transformers, f"{kind}Config")(
        text_config=text | {"rope_parameters": rope},
        vision_config=vision | {"out_hidden_size": 16},
        image_token_id=words.image_token_id,
        video_token_id=words.video_token_id,
        vision_start_token_id=words.first_token_id,
    )
    return getattr(transformers, f"{kind}Processor")(pictures, words, videos, template), config
