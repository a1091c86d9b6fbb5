"""Writes a release's fixtures. Run it once, with that release installed, and never edit what it wrote:

python tests/released/write.py tests/released/COMMIT
"""

import contextlib
import gzip
import json
import os
import shutil
import sqlite3
import sys
import tempfile
import zipfile
from pathlib import Path

import numpy as np
import surface
import torch
import usage
from PIL import Image
from usage import DATA, IMAGES, REPORTS, folder_of, medreport, stages

from medreport import telemetry
from medreport.data.demo.write import write_demo
from medreport.methods.registry import get_method, method_names
from medreport.models import load
from medreport.training.model_folder import read_recipe

ELSEWHERE = "/made-up/project"  # where MLflow's store believes that it lay
SCORED = ("constant", "baseline", "token_mixer")
VARIANTS = {
    "token_mixer": {"tables": ["table4"]},
    "baseline": {"tables": ["table4"], "model": {"decoder": "first_layer", "objective": "v"}},
    "cross_attention": {"model": {"decoder": "cross_attention"}, "train": {"views": "fused"}},
    "text_to_text": {"model": {"objective": "t", "text_encoder": "training_reports"}},
    "jima_wide_memory": {"method": "jima", "model": {"max_memory_weights": 30_000_000}},
    "grounded": {"model": {"phrases": 24}, "train": {"views": "fused"}},
    "ratchet": {"trunk": {"fine_tune": True}},
    "show_and_tell": {"method": "my_methods.py:ShowAndTell"},
    "hooked": {"method": "my_methods.py:Hooked"},
}
KEPT = (
    "params.yaml", "*.py", "raw/**/*", "data/cache/*/*", f"{DATA}/studies.parquet", f"{DATA}/text/*",
    f"{DATA}/plan/**/*", f"{DATA}/runs/**/*", f"{DATA}/predictions/**/*", f"{REPORTS}/results.csv",
    "review/*.json", "mlartifacts/**/*", "mlflow.sql", "checkpoint.pt",
)  # fmt: skip
PACKED = ("weights.safetensors", "results.csv", "mlflow.sql", "checkpoint.pt", "expected.json")


def main(out):
    out.mkdir()
    telemetry.switch_off()
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        medreport("init", ".")
        keep_template(out)
        sys.path.insert(0, str(Path.cwd()))  # for its `pipeline`
        keep(out / "names.json", as_json(surface.names()))
        keep(out / "commands.json", as_json(surface.commands()))
        expected = {"settings": usage.settings(Path("params.yaml"))}

        names = run_pipeline()
        worded = [name for name in names if method_of(name).writes_word_by_word()]
        np.savez(out / "logits.npz", **{name: usage.logits(folder_of(name)) for name in worded})
        review()
        expected |= {
            "models": {name: firm_reports(name) for name in names},
            "studies": usage.studies(),
            "losses": interrupted_run(),
            "tally": usage.tally(),
            "runs": usage.tracked_runs(),
            "programs": {p.name: usage.printed_by(p.name) for p in sorted(usage.PROGRAMS.glob("use_*.py"))},
        }
        dump_store()
        keep(out / "expected.json", as_json(expected))
        for path in (path for pattern in KEPT for path in Path().glob(pattern)):
            if path.is_file() and path.name != "lock" and not {"code", "__pycache__"} & set(path.parts):
                keep(out / "project" / path, path.read_bytes())


def as_json(value):
    return f"{json.dumps(value, indent=1)}\n".encode()


def keep(path, content):
    for place in (Path.cwd(), Path(sys.prefix), surface.PACKAGE):
        assert str(place).encode() not in content, f"{path} names {place}"
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.name in PACKED:
        path, content = path.with_name(f"{path.name}.gz"), gzip.compress(content, mtime=0)
    path.write_bytes(content)


def keep_template(out):
    """What a project keeps from `medreport init`. Under its own name, DVC would find this dvc.yaml."""
    package = json.dumps(surface.PACKAGE.as_posix())
    keep(out / "dvc.yaml.in", Path("dvc.yaml").read_bytes().replace(package.encode(), b"src/medreport"))
    keep(out / "params.yaml", Path("params.yaml").read_bytes())
    with zipfile.ZipFile(out / "pipeline.zip", "w") as archive:
        for path in sorted(Path("pipeline").glob("*.*")):
            archive.writestr(zipfile.ZipInfo(path.as_posix()), path.read_bytes(), zipfile.ZIP_DEFLATED)


def run_pipeline():
    """Trains every experiment, then scores and tracks a few. Returns the names of all."""
    write_demo(Path("raw"), 32)
    for path in Path("raw/images").iterdir():
        Image.open(path).resize((44, 44)).save(path, optimize=True)
    for name in ("my_methods.py", "knee.py"):
        shutil.copy(usage.PROGRAMS / name, name)
    experiments = {name: {"method": name} for name in method_names()}
    for name, changes in VARIANTS.items():
        experiments[name] = experiments.get(name, {"method": "token_mixer"}) | changes
    params = small_params(usage.read_yaml("params.yaml"))

    usage.write_yaml(params | {"experiments": experiments}, "params.yaml")
    stages("fetch", "ingest", "check", "vocab", "features")
    os.environ["MLFLOW_TRACKING_URI"] = "sqlite:///dropped.db"  # the store that is kept holds three runs
    for name in experiments:
        medreport("stage", "train", DATA.name, name, 0)
    del os.environ["MLFLOW_TRACKING_URI"]
    usage.write_yaml(params | {"experiments": {name: experiments[name] for name in SCORED}}, "params.yaml")
    stages("predict", "score", "track")
    medreport("register", folder_of("token_mixer"), "chest", "--champion")
    return list(experiments)


def small_params(released):
    size = released["sizes"]["tiny"]
    size["trunk"] |= {"image_size": 40, "grid": 5}
    size["model"] |= {"width": 8, "feed_forward": 12, "encoder_feed_forward": 12}
    size["train"] |= {"epochs": 12, "batch_size": 4, "lr": 0.02, "select": "cider"}
    smaller = {"bottleneck": 6, "projection": 6, "slots": 6, "top_k": 3}
    for layer in size["methods"].values():
        layer.pop("train", None)
        layer["model"] = {key: smaller.get(key, value) for key, value in layer.get("model", {}).items()}
    data = {"path": "raw", "restricted": False, "max_length": 20, "min_count": 6, "shares": [0.6, 0.15, 0.25]}
    metrics = ["bleu", "rouge_l", "cider", "clinical", "token_f1"]  # METEOR needs Java, and seconds
    return {
        "dataset": DATA.name,
        "datasets": {DATA.name: data},
        "size": "tiny",
        "sizes": {"tiny": size},
        "seeds": [0],
        "scoring": {"splits": ["test"], "metrics": metrics, "resamples": 100},
        "hardware": {"device": "cpu", "threads": 1},
    }


def method_of(name):
    return get_method(read_recipe(folder_of(name)).method)


@torch.no_grad()
def firm_reports(name):
    """The reports, by image, that survive far more noise in the weights than another processor adds."""
    if method_of(name).reads_report(read_recipe(folder_of(name)).model):
        return {}
    writer = load(folder_of(name), device="cpu")
    reports = {image: writer.generate(image) for image in IMAGES}
    for seed in range(8):
        writer = load(folder_of(name), device="cpu")
        torch.manual_seed(seed)
        for weight in writer.model.parameters():
            weight.mul_(1 + 1e-3 * torch.randn_like(weight))
        reports = {image: text for image, text in reports.items() if writer.generate(image) == text}
    assert reports, f"Every report of {name} is near a tie."
    return reports


def interrupted_run():
    """Keeps the checkpoint of a run's last epoch but one, and returns the loss of each epoch."""
    checkpoint, run = usage.resumable()
    copies = []
    history = run(watch=lambda rows: copies.append(checkpoint.read_bytes())).history
    Path("checkpoint.pt").write_bytes(copies[-2])
    return [row["loss"] for row in history]


def review():
    """The ratings are drawn at random, in the form that the page saves."""
    runs = (DATA / "predictions" / name / "0/test.parquet" for name in ("token_mixer", "constant"))
    medreport("review", *runs, "--out", "review", "--image-size", 64)
    key, rng = json.loads(Path("review/review.key.json").read_bytes()), np.random.default_rng(0)
    for rater in ("first", "second"):
        answers = rng.choice(["1", "2", "same"], (len(key["cases"]), 2)).tolist()
        ratings = [{"case": n, "correctness": a, "coverage": b} for n, (a, b) in enumerate(answers, 1)]
        saved = {"format": key["format"], "review": key["review"], "rater": rater, "ratings": ratings}
        Path(f"review/{rater}.ratings.json").write_bytes(as_json(saved))


def dump_store():
    with contextlib.closing(sqlite3.connect("mlflow.db")) as store:
        text = "\n".join(store.iterdump())
    Path("mlflow.sql").write_text(text.replace(Path.cwd().as_posix(), ELSEWHERE), encoding="utf-8")


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
