"""Checks `params.yaml`, then writes for each stage the settings and the code fingerprint that it depends on.

A stage's plan file changes only when something that the stage uses does, and DVC reruns just those stages.
"""

import inspect
import logging
import shutil
from dataclasses import asdict
from pathlib import Path

from medreport.errors import MedreportError
from medreport.files import digest, replacing, write_json
from medreport.methods.registry import get_method
from medreport.metrics.labellers import check_labeller_name
from medreport.plugins import file_of
from medreport.project.code import code_digest
from medreport.project.layout import Layout, home
from medreport.project.links import write_links
from medreport.project.params import Params, Values, read_params
from medreport.training.hardware import claim, compute_type

RAW = ("path", "images", "reports", "split_file")

log = logging.getLogger(__name__)


def run() -> None:
    params = read_params(Path("params.yaml"))
    check_labeller_name(params.data.labeller)
    device = claim(params.hardware)
    for name in params.experiments:
        compute_type(params.recipe(name).train.precision, device)
    raw = _raw_paths(params)

    layout = Layout(params.dataset)
    with replacing(layout.plans) as folder:
        write_json(folder / "hardware.json", asdict(params.hardware))
        for stage, plan in _plans(params, layout).items():
            write_json(folder / f"{stage}.json", {**plan, "code": code_digest(_stage(stage))})
        for name in params.experiments:
            write_json(folder / "train" / f"{name}.json", _training_plan(params, name))
    _link(params, layout, raw)
    runs = len(params.experiments) * len(params.seeds)
    log.info(
        "params.yaml is valid: %d runs on %s at size %s, on %s.", runs, params.dataset, params.size, device
    )


def _plans(params: Params, layout: Layout) -> dict[str, Values]:
    data, names = params.data, list(params.experiments)
    recipes = {name: params.recipe(name) for name in names}
    trunks = {name: [asdict(recipe.trunk), recipe.train.views] for name, recipe in sorted(recipes.items())}
    fetch = None if data.path else params.dataset
    runs = {"experiments": sorted(names), "seeds": sorted(params.seeds)}
    rows = [_row(params, name) for name in names]
    about = {"size": params.size, "synthetic": fetch == "demo", "rows": rows, "seeds": runs["seeds"]}
    text = {"min_count": data.min_count, "max_length": data.max_length, "labeller": data.labeller}
    source = {key: _expanded(value) if key in RAW else value for key, value in data.source.items()}
    return {
        "fetch": {"fetch": fetch, "studies": data.studies if fetch == "demo" else None},
        "ingest": {
            "source": {**source, "path": source["path"] or layout.fetched.as_posix()},
            "restricted": params.restricted,
        },
        "vocab": text,
        "features": {"trunks": trunks},
        "predict": {**runs, "splits": params.scoring.splits, "decode": params.decode},
        "score": {**runs, **text, "scoring": asdict(params.scoring)},
        "track": {
            **about,
            "restricted": params.restricted,
            "splits": params.scoring.splits,
            "changes": {name: _changes(params, name) for name in names},
            "decode": params.decode,
            "evaluation": digest([params.decode, asdict(params.scoring), data.labeller]),
        },
        "tables": {**about, "tables": asdict(params.tables)},
    }


def _training_plan(params: Params, name: str) -> Values:
    recipe = params.recipe(name)
    skip = ["medreport.project.recording", *([] if recipe.needs_labeller else ["medreport.project.clinic"])]
    method = file_of(recipe.method) or Path(inspect.getfile(get_method(recipe.method)))
    return {
        # A user's method can change without a new plan, so its defaults are left for the run to fill in.
        "recipe": params.resolve(name) if file_of(recipe.method) else recipe.to_dict(),
        "labeller": params.data.labeller if recipe.needs_labeller else "none",
        "code": code_digest(_stage("train"), method, skip=skip),
    }


def _row(params: Params, name: str) -> Values:
    experiment, recipe = params.experiments[name], params.recipe(name)
    method = get_method(recipe.method)
    return {
        "name": name,
        "title": experiment.title or name,
        "tables": experiment.tables,
        "ceiling": method.reads_report(recipe.model),
        "note": f"{experiment.note} {method.footnote(recipe.model)}".strip(),
    }


def _changes(params: Params, name: str) -> Values:
    """The model settings in which an experiment differs from the one named after its method, if that runs."""
    method, own = params.experiments[name].method, asdict(params.recipe(name).model)
    if method not in params.experiments:
        return params.experiments[name].model or {}
    full = asdict(params.recipe(method).model)
    return {key: value for key, value in own.items() if value != full.get(key)}


def _raw_paths(params: Params) -> dict[str, Path | None]:
    where = f"datasets.{params.dataset}"
    if not params.data.path and params.dataset not in ("demo", "iu_xray"):
        raise MedreportError(f"Set {where}.path to where the data lies. Only demo and iu_xray need none.")
    paths = {key: Path(path) if (path := _expanded(params.data.source[key])) else None for key in RAW}
    for key, value in paths.items():
        if value and not value.exists():
            raise MedreportError(f"{where}.{key}: {value} does not exist.")
    return paths


def _link(params: Params, layout: Layout, raw: dict[str, Path | None]) -> None:
    if (table := raw["path"]) and table.is_file() and not raw["images"]:
        raw["images"] = table.parent
    for key, path in raw.items():
        if not params.data.watch:
            raw[key] = None
        elif path and Path.cwd().is_relative_to(path.resolve()):
            raw[key] = None
            log.warning(
                "%s holds the project itself, so DVC will miss changes to the data in it. "
                "Set datasets.%s.%s to a folder of its own.", path, params.dataset, key,
            )  # fmt: skip
    write_links(layout.links, raw)

    name = params.data.labeller
    labeller = file_of(name) or (Path(name.partition(":")[2]).expanduser() if ":" in name else None)
    write_links(layout.links, {"labeller": labeller})
    shutil.rmtree(layout.links / "train", ignore_errors=True)
    for experiment in params.experiments:
        recipe = params.recipe(experiment)
        used = {
            "method": file_of(recipe.method),
            "weights": recipe.trunk.file,
            "labeller": labeller if recipe.needs_labeller else None,
        }
        for name in (recipe.trunk.name, *asdict(recipe.model).values()):
            if isinstance(name, str) and Path(name, "config.json").is_file():  # a local copy of a hub model
                used |= {
                    f"{digest(name)}.{file.name}": file for file in Path(name).iterdir() if file.is_file()
                }
        write_links(layout.links / "train" / experiment, used)


def _expanded(path: str | None) -> str | None:
    """A relative path leads from the project itself, also while a trial runs in a copy of it."""
    if not path:
        return None
    given = Path(path).expanduser()
    return (given if given.exists() else home() / given).as_posix()


def _stage(name: str) -> Path:
    return Path(__file__).with_name(f"{name}.py")
