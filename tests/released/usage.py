"""What `write.py` asks of a release and the tests ask again.

Paths lead from a project's folder, which must be the working one.
"""

import json
import tarfile
from dataclasses import asdict
from pathlib import Path

# DVC logs to whatever sys.stdout is when it is first imported. Inside CliRunner, that stream is soon closed.
import dvc  # noqa: F401
import numpy as np
import pytest
import torch
from huggingface_hub import constants
from ruamel.yaml import YAML
from typer.testing import CliRunner

from medreport.commands.main import app
from medreport.data.images import load_image
from medreport.data.loader import Batch
from medreport.data.studies import read_studies
from medreport.data.transforms import to_square
from medreport.data.vocabulary import Vocabulary
from medreport.project.params import read_params
from medreport.training.config import HardwareConfig
from medreport.training.loaders import read_tokenised_studies
from medreport.training.model_folder import load_model, read_run_config
from medreport.training.train import RunEnvironment, checkpoint_path, train

DATA, REPORTS = Path("data/phantoms"), Path("reports/phantoms")
IMAGES = [f"raw/images/synthetic{number:05}.png" for number in range(4)]
TOKENS = [[1, 5, 9, 4, 12, 7], [1, 6, 3, 8, 2, 0]]  # with every special token


def medreport(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def unpack_project(release, folder, monkeypatch):
    """Makes a copy of a release's `project.tar.xz` the working folder."""
    with tarfile.open(release / "project.tar.xz") as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)  # Python has it from 3.11.4 on.
        archive.extractall(folder)
    monkeypatch.chdir(folder)
    monkeypatch.delenv("DVC_ROOT", raising=False)
    use_hub_cache(monkeypatch.setattr)


def stages(*names):
    """Runs stages as a user would, after the upgrade."""
    medreport("upgrade")
    medreport("stage", "plan")
    for name in names:
        medreport("stage", name, DATA.name)


def use_hub_cache(assign):
    """Makes the project's folder `hub` the hub's cache, offline. `assign` is `setattr` or monkeypatch's."""
    assign(constants, "HF_HUB_CACHE", str(Path("hub").resolve()))
    assign(constants, "HF_HUB_OFFLINE", True)


def assert_holds(now, old, where=""):
    """Later releases may add keys."""
    if not isinstance(old, dict):
        assert now == (pytest.approx(old) if isinstance(old, float) else old), where
        return
    for key, value in old.items():
        assert key in now, where
        assert_holds(now[key], value, f"{where}.{key}")


def plain(value):
    return json.loads(json.dumps(value, default=str))


def read_yaml(path):
    return plain(YAML(typ="safe").load(Path(path)))


def write_yaml(values, path):
    YAML(typ="safe").dump(plain(values), Path(path))


def folder_of(experiment):
    return DATA / "runs" / experiment / "0" / "model"


@torch.no_grad()
def logits(folder):
    """For two studies, of which the first has two views if the model fuses them."""
    model, recipe = load_model(folder)
    present = torch.tensor([[True, True], [True, False]] if recipe.train.views == "fused" else [[True]] * 2)
    pixels = [to_square(load_image(path), recipe.trunk.image_size) for path in IMAGES[: present.sum()]]
    batch = Batch(np.arange(2), torch.from_numpy(np.stack(pixels)), present, torch.tensor(TOKENS))
    return model(model.start(batch), batch.tokens[:, :-1]).numpy()


def studies():
    table = read_studies(DATA / "studies.parquet")
    table["images"] = [[Path(i).relative_to(Path.cwd()).as_posix() for i in each] for each in table["images"]]
    return {"attrs": plain(table.attrs), "columns": plain(table.to_dict("list"))}


def settings(params):
    """What the file `params` means: every group's recipes at every size, and all other settings."""
    values = read_yaml(params)
    values["experiments"] = {name: each for group in values["groups"] for name, each in group.items()}
    continued = [run for group in values["continued_groups"] for run in group]
    found = {}
    for size in values["sizes"]:
        # At the papers' size, a reward of rrg needs an optional package.
        runs = [run for run in continued if (size, run["name"]) != ("paper", "rrg")]
        write_yaml(values | {"size": size, "continued": runs}, "every.yaml")
        every = read_params(Path("every.yaml"))
        found[size] = {name: every.run_config(name).to_dict() for name in every.experiments}
    given = read_params(params)
    parts = ("scoring", "tables", "page", "retrain", "hardware", "repeat")
    found |= {part: asdict(getattr(given, part)) for part in parts}
    found["datasets"] = {name: asdict(each) for name, each in given.datasets.items()}
    return plain(found | {"experiments": sorted(given.experiments)})


def resumable():
    """Where a run's checkpoint lies, and a function that trains that run."""
    recipe = read_run_config(folder_of("rrg"))
    place = RunEnvironment(Path("data/cache"), Path("checkpoints"), "inputs", HardwareConfig(device="cpu"))
    table = read_tokenised_studies(DATA / "studies.parquet", DATA / "text/tokens.parquet")
    vocabulary = Vocabulary.load(DATA / "text/vocabulary.json")

    def run(**options):
        return train(recipe, 0, table, vocabulary, Path("resumed"), place, **options)

    return checkpoint_path(recipe, 0, place), run


def tally():
    return json.loads(medreport("tally", "review", *sorted(Path("review").glob("*.ratings.json")), "--json"))


def tracked_runs():
    from mlflow import MlflowClient

    client = MlflowClient(f"sqlite:///{Path('mlflow.db').resolve().as_posix()}")
    return {
        run.info.run_id: {
            "params": run.data.params,
            "metrics": run.data.metrics,
            "tags": {key: run.data.tags.get(key) for key in ("dataset", "experiment", "seed", "current")},
            "losses": [each.value for each in client.get_metric_history(run.info.run_id, "loss")],
            "artifacts": sorted(each.path for each in client.list_artifacts(run.info.run_id)),
        }
        for run in client.search_runs([client.get_experiment_by_name("medreport").experiment_id])
    }
