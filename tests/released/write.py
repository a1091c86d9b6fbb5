"""Writes the fixtures of a release: a finished project, its model folders, and a record.

Run this once, with that release installed, and never edit what it wrote:

    PYTHONPATH=tests python tests/released/write.py tests/released/VERSION

All of the data is synthetic, and the "pretrained" networks are tiny and random.
"""

import contextlib
import io
import json
import os
import shutil
import sqlite3
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import hub_models
import numpy as np
import torch
import transformers
from PIL import Image
from released import usage
from released.usage import DATA, IMAGES, folder_of

import medreport
from medreport import runtime
from medreport.data.demo import write_demo
from medreport.data.studies import IMAGES_LINK
from medreport.project import record
from medreport.project.layout import Layout

ELSEWHERE = "/made-up/project"  # MLflow's store believes that the project lay here.
TRUNK = {"name": "made-up/dinov2", "image_size": 40, "grid": 5}
EXPERIMENTS = {
    "constant": {},
    "baseline": {},
    "named_trunk": {"method": "token_mixer", "trunk": TRUNK},
    "tuned_trunk": {"method": "token_mixer", "trunk": TRUNK | {"fine_tune": True}},
    "grounded": {},
    "language_model": {"model": {"name": "made-up/llama", "image_grid": 2}},
    "ppked": {"model": {"retrieved": 3, "pretraining_epochs": 1}},
    "own_method": {"method": "my_methods.py:ShowAndTell"},
}
GROUPS = {"floors": {"experiments": ["constant"]}, "models": {"experiments": ["baseline"], "seeds": 2}}
LEFT_OUT = (
    ".git", "__pycache__", "mlflow.db*", "lock", "*.lock.*", ".dvc/cache", ".dvc/tmp", "data/.installed",
    "data/*/links", "*.checked", "data/*/checkpoints", "hub/.locks", "reports/*/index.html",
    "reports/*/tables", "reports/joined", "mlartifacts/*/artifacts/*/code", "vendor/*.whl",
)  # fmt: skip


def main(out):
    out.mkdir()
    runtime.disable_telemetry()
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        usage.medreport("init", ".")
        publish_networks()
        usage.use_hub_cache(setattr)
        finish_runs()
        usage.medreport("export", folder_of("named_trunk"), "exported", "--split", "val")
        usage.medreport("register", folder_of("tuned_trunk"), "chest", "--champion")
        write_record()
        write_expected(out)
        dump_store()
        pack_project(out / "project.tar.xz")


def write_expected(out):
    """Keeps what the release itself answers."""
    folders = {name: folder_of(name) for name in EXPERIMENTS} | {"export": Path("exported")}
    floors_and_composer = ("constant", "grounded")
    logits = {name: usage.logits(path) for name, path in folders.items() if name not in floors_and_composer}
    np.savez(out / "logits.npz", **logits)
    expected = {
        "folders": {name: path.as_posix() for name, path in folders.items()},
        "reports": {name: firm_reports(path) for name, path in folders.items()},
        "findings": dict(medreport.load(folder_of("grounded")).report(IMAGES[0]).findings),
        "studies": usage.studies(),
        "runs": usage.tracked_runs(),
    }
    (out / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")


def publish_networks():
    """Puts a DINOv2 and a Llama into the folder `hub`, which stands in for the hub's cache."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "mlp_ratio": 2}
    config = transformers.Dinov2Config(image_size=40, patch_size=8, initializer_range=0.2, **sizes)
    transformers.Dinov2Model(config).save_pretrained("new")
    transformers.BitImageProcessor().save_pretrained("new")
    hub_models.published(Path("new"), Path("hub"), TRUNK["name"], "a" * 40)
    hub_models.published(hub_models.causal_model(Path("new")), Path("hub"), "made-up/llama", "b" * 40)


def finish_runs():
    write_demo(Path("raw"), 32)
    for path in Path("raw/images").iterdir():
        Image.open(path).resize((44, 44)).save(path, optimize=True)
    method = (Path(__file__).parents[2] / "docs/new-method.md").read_text().split("```python\n")[-1]
    Path("my_methods.py").write_text(method.partition("```")[0])
    data = {"path": "raw", "restricted": False, "max_length": 20, "min_count": 6, "shares": [0.6, 0.15, 0.25]}
    size = {
        "trunk": {"image_size": 40, "grid": 5},
        "model": {"width": 8, "feed_forward": 12, "encoder_feed_forward": 12},
        "train": {"epochs": 8, "batch_size": 4, "lr": 0.02},
    }
    changes = {
        "dataset": DATA.name,
        "datasets": {DATA.name: data},
        "sizes": {"tiny": size},
        "experiments": EXPERIMENTS,
        "repeat": {"experiments": ["baseline"], "seeds": [1]},
        "decode": {"beam": 2},
        "scoring": {"splits": ["test"], "metrics": ["bleu", "cider", "clinical"], "resamples": 100},
        "claims": [{"a": "baseline", "b": "constant", "metric": ["bleu4", "cider"], "margin": "10%"}],
        "hardware": {"device": "cpu", "threads": 1},
    }
    usage.write_yaml(usage.read_yaml("params.yaml") | changes, "params.yaml")
    offline = {"HF_HUB_CACHE": str(Path("hub").resolve()), "HF_HUB_OFFLINE": "1"}
    subprocess.run(["dvc", "repro"], env=os.environ | offline, check=True)


def write_record():
    values = usage.read_yaml("params.yaml") | {"record": GROUPS}
    Path("record").mkdir()
    usage.write_yaml(values, "record/params.yaml")
    for group in GROUPS.values():
        record.add_experiments(
            Path("record"), values, Layout(DATA.name), group["experiments"], "a made-up processor"
        )
    Path("record/.lock").unlink(missing_ok=True)


@torch.no_grad()
def firm_reports(folder):
    """Returns the reports, by image, that survive far more noise in the weights than another processor adds.

    A random language model may have none, and is then known by its logits alone.
    """
    model = medreport.load(folder, device="cpu")
    reports = {image: model.generate(image) for image in IMAGES}
    for seed in range(8):
        model = medreport.load(folder, device="cpu")
        torch.manual_seed(seed)
        for weight in filter(torch.is_floating_point, model.model.parameters()):
            weight.mul_(1 + 1e-3 * torch.randn_like(weight))
        reports = {image: text for image, text in reports.items() if model.generate(image) == text}
    return reports


def dump_store():
    with contextlib.closing(sqlite3.connect("mlflow.db")) as store:
        text = "\n".join(store.iterdump())
    Path("mlflow.sql").write_text(text.replace(Path.cwd().as_posix(), ELSEWHERE), encoding="utf-8")


def pack_project(archive):
    """Packs the project into one file, where neither DVC nor the linters take it for ours."""
    for path in sorted(Path().rglob("*"), reverse=True):
        if any(map(path.match, LEFT_OUT)):
            shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink()
    with tarfile.open(archive, "w:xz") as packed:
        for path in sorted(filter(Path.is_file, Path().rglob("*"))):
            content = path.read_bytes()
            for place in (Path.cwd(), Path(sys.prefix), Path(medreport.__file__).parent):
                assert str(place).encode() not in content, f"{path} names {place}"
            member = tarfile.TarInfo(path.as_posix())
            member.size = len(content)
            packed.addfile(member, io.BytesIO(content))
        link = tarfile.TarInfo((DATA / IMAGES_LINK).as_posix())
        link.type, link.linkname = tarfile.SYMTYPE, (DATA / IMAGES_LINK).readlink().as_posix()
        assert not Path(link.linkname).is_absolute()
        packed.addfile(link)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
