"""Which of the user's own files each stage depends on."""

import logging
import os
import shutil
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path

from medreport.errors import MedreportError
from medreport.files import DECODE, digest
from medreport.metrics.labellers import labeller_file
from medreport.metrics.registry import score_name
from medreport.plugins import file_of
from medreport.project.layout import home
from medreport.project.links import write_links
from medreport.project.schema import Params

Targets = dict[str, Path | None]

log = logging.getLogger(__name__)


def raw_paths(params: Params) -> Targets:
    """Checked to exist. A relative path leads from the project itself, also while a trial runs in a copy."""
    where, paths = f"datasets.{params.dataset}", Targets()
    if not params.data.path and params.dataset not in ("demo", "iu_xray"):
        raise MedreportError(f"Set {where}.path to where the data lies. Only demo and iu_xray need none.")
    for key in ("path", "images", "reports", "split_file"):
        paths[key] = None
        if given := getattr(params.data, key):
            path = Path(given).expanduser()
            paths[key] = next((each for each in (path, home() / path) if each.exists()), None)
            if paths[key] is None:
                raise MedreportError(f"{where}.{key}: {path} does not exist.")
    return paths


def watch(params: Params, links: Path) -> None:
    labeller = labeller_file(params.data.labeller)
    shutil.rmtree(links, ignore_errors=True)
    write_links(links, _data(params))
    # Metrics lie with the labeller, where the dvc.yaml of every release looks.
    write_links(links / "labeller", {"labeller": labeller} | _metrics(params.scoring.metrics))
    for name in params.grids:
        write_links(links / "train" / name, {"points": None})
    for name in params.experiments:
        write_links(links / "train" / name, training_files(params, name))


def _data(params: Params) -> Targets:
    raw = raw_paths(params)
    if not params.data.watch:
        return dict.fromkeys(raw)
    if (table := raw["path"]) and table.is_file() and not raw["images"]:
        raw["images"] = table.parent
    for key, path in raw.items():
        if path and Path.cwd().is_relative_to(path.resolve()):
            raw[key] = None
            log.warning(
                "%s holds the project itself, so DVC will miss changes to the data in it. "
                "Set datasets.%s.%s to a folder of its own.", path, params.dataset, key,
            )  # fmt: skip
    return raw


def _metrics(names: Iterable[str]) -> Targets:
    return {f"metric.{score_name(name)}": file_of(name) for name in names if file_of(name)}


def training_files(params: Params, name: str) -> Targets:
    experiment, recipe = params.experiments[name], params.recipe(name)
    used = {
        "method": file_of(recipe.method),
        "weights": None if experiment.start else recipe.trunk.file,
        "labeller": labeller_file(params.data.labeller) if recipe.needs_labeller else None,
        **_metrics(recipe.train.scores),
    }
    if folder := experiment.folder:
        files = (file for file in folder.iterdir() if file.is_file() and file.name != DECODE)
        return used | {f"init_from.{file.name}": file for file in files}
    # Local copies of hub models. `Path.is_file` would fail on a long prompt.
    for each in (recipe.trunk.name, *asdict(recipe.model).values()):
        if isinstance(each, str) and os.path.isfile(Path(each, "config.json")):  # noqa: PTH113
            used |= {f"{digest(each)}.{file.name}": file for file in Path(each).iterdir() if file.is_file()}
    return used
