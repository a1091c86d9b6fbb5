"""Trunks for medical images, each under a name that stands for its settings."""

import re
from pathlib import Path
from typing import Any

from medreport.settings import Values

RAD_DINO = "microsoft/rad-dino"
_BIOMEDCLIP = "microsoft/BiomedCLIP-PubMedBERT_256-vit_base_patch16_224"

TRUNKS: dict[str, Values] = {
    # Pretrained on photographs. Its middle blocks show more of an X-ray than its last, at half the cost.
    "dinov2-half": {"name": "facebook/dinov2-small", "blocks": 6, "image_size": 252, "grid": 6},
    "rad-dino": {"name": RAD_DINO, "image_size": 518, "fit": "crop", "bicubic": True},
    "biomedclip": {
        "name": "timm/vit_base_patch16_224",
        "weights": f"hf://{_BIOMEDCLIP}/open_clip_pytorch_model.bin",
        "image_size": 224,
        "fit": "crop",
        "bicubic": True,
        "pixel_mean": [0.48145466, 0.4578275, 0.40821073],
        "pixel_std": [0.26862954, 0.26130258, 0.27577711],
    },
    "medclip": {
        "name": "timm/resnet50.tv_in1k",
        "weights": "pretrained/medclip-resnet/pytorch_model.bin",  # where its package unpacks them
        "image_size": 224,
        "fit": "pad",
        "bicubic": True,
        "pixel_mean": 0.58627858,
        "pixel_std": 0.27950089,
    },
    "torchxrayvision": {"name": "xrv/densenet121-res224-all", "image_size": 224, "fit": "crop"},
}

# A trunk's note, for weights that do not come from the hub with their configuration.
NOTES: dict[str, dict[str, Any]] = {
    RAD_DINO: {"config": {"model_type": "dinov2", "image_size": 518}, "mean": 0.5307, "std": 0.2583}
}


def caution(name: str, weights: str | None) -> str:
    """A table's footnote for a trunk that may have met the scored studies."""
    seen = (
        bool(re.search("(?<!bio)medclip", weights.lower()))
        if weights
        else name == RAD_DINO or name.startswith("xrv/")
    )
    return "Its trunk learnt from public chest X-rays, which may include these studies." * seen


def spelled_out(trunk: Values) -> Values:
    """One layer of trunk settings, with those that its name stands for beneath its own."""
    name = trunk.get("name")
    if not isinstance(name, str) or name not in TRUNKS or Path(name).is_dir():
        return trunk
    return TRUNKS[name] | trunk | {"name": TRUNKS[name]["name"]}
