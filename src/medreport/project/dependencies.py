"""Finds the user's own files that each stage depends on, and links to them for DVC to watch."""

import os
import shutil
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path

from medreport.data.words import dictionary_file
from medreport.errors import MedreportError
from medreport.files import DECODE, digest
from medreport.metrics.labellers import labeller_file
from medreport.metrics.registry import score_name
from medreport.plugins import file_of, own_imports
from medreport.project.config import Params
from medreport.project.layout import Layout, project_home, project_path
from medreport.project.links import holds_outputs, link_ingested_images, write_links

_LISTING_SUFFIXES = (".csv", ".gz", ".zip", ".txt")  # These hold MIMIC-CXR's tables, reports and checksums.

Targets = dict[str, Path | None]  # the file that each link leads to, by the link's name


def link_stage_inputs(params: Params, layout: Layout) -> None:
    """Writes the links through which the stages after `plan` depend on the user's files."""
    shutil.rmtree(layout.links, ignore_errors=True)
    for key, path in _watched_raw_paths(params).items():
        if path and path.is_dir() and params.data.watch == "tables":
            tables = {file.name: file for file in _files_in(path) if file.suffix.lower() in _LISTING_SUFFIXES}
            write_links(layout.links / key, tables or {"unused": None})
        else:
            write_links(layout.links, {key: None if holds_outputs(path, layout) else path})
    if images_among_outputs(params, layout):
        link_ingested_images(layout)
    # The metrics' links lie with the labeller's, since the same stages depend on both.
    write_links(layout.links / "labeller", _with_imports(_scoring_files(params)))
    for grid in params.grids:
        write_links(layout.links / "train" / grid, {"points": None})
    for name in params.experiments:
        write_links(layout.links / "train" / name, training_files(params, name))


def link_plan_inputs(params: Params, layout: Layout) -> None:
    """Makes DVC rerun the plan stage when a file of the user's that it read changes.

    The stage cannot depend on files that only it can find. So it links to them from its outputs, and DVC
    reruns a stage whose outputs have changed. The imported files come in an output of their own: DVC stops
    at the first changed output, and so never meets the broken link of a file that is no longer imported.
    """
    files = _files_read_by_plan(params, layout)
    imports = list(dict.fromkeys(imported for file in files for imported in _imports_of(file).values()))
    for folder, targets in ((layout.plans / "files", files), (layout.imports, imports)):
        shutil.rmtree(folder, ignore_errors=True)
        links: Targets = {f"{number}-{file.name}": file for number, file in enumerate(targets)}
        write_links(folder, links or {"unused": None})


def raw_paths(params: Params) -> Targets:
    """Returns the data set's paths by their keys, and refuses one that does not exist.

    A relative path also leads from the project itself while a trial runs in a copy.
    """
    where = f"datasets.{params.dataset}"
    if not params.data.path and params.dataset not in ("demo", "iu_xray"):
        raise MedreportError(f"Set {where}.path to where the data lies. Only demo and iu_xray need none.")
    paths: Targets = dict.fromkeys(["path", "images", "reports", "split_file"])
    for key in paths:
        if setting := getattr(params.data, key):
            path = Path(setting).expanduser()
            if not path.exists() and not (project_home() / path).exists():
                raise MedreportError(f"{where}.{key}: {path} does not exist.")
            paths[key] = path if path.exists() else project_home() / path
    return paths


def images_among_outputs(params: Params, layout: Layout) -> bool:
    """Returns whether the data set is watched and its folder also holds what the pipeline writes."""
    raw = _watched_raw_paths(params)
    return params.data.watch is True and holds_outputs(raw["images"] or raw["path"], layout)


def training_files(params: Params, name: str) -> Targets:
    """Returns every file of the user's that decides an experiment's weights."""
    experiment, config = params.experiments[name], params.run_config(name)
    if experiment.sources:
        by_source = {source: training_files(params, source) for source in experiment.sources}
        return {f"{source}.{key}": file for source, files in by_source.items() for key, file in files.items()}
    files = _with_imports(
        {
            "method": file_of(config.method),
            "weights": None if experiment.start else config.trunk.file,
            "labeller": labeller_file(params.data.labeller) if config.needs_labeller else None,
            **_metric_files(config.train.metric_names),
        }
    )
    if config.train.outside_data:
        files["outside_data"] = table = project_path(config.train.outside_data)
        if not table.is_file():
            raise MedreportError(
                f"{name}: train.outside_data is {config.train.outside_data}, which is no file. "
                "`medreport ingest` writes such a table."
            )
    if folder := experiment.init_folder:
        return files | {f"init_from.{file.name}": file for file in _files_in(folder) if file.name != DECODE}
    for value in (config.trunk.name, *asdict(config.model).values()):
        if _is_local_hub_model(value):
            files |= {f"{digest(value)}.{file.name}": file for file in _files_in(Path(value))}
    return files


def _files_read_by_plan(params: Params, layout: Layout) -> list[Path]:
    """Returns the user's files that the plans are made from, without those that they import."""
    files = [*_scoring_files(params).values(), dictionary_file(params.data.located_words)]
    for name, experiment in params.experiments.items():
        config = params.run_config(name)
        files += [file_of(config.method), *_metric_files(config.train.metric_names).values()]
        if experiment.init_folder:
            files.append(experiment.init_folder / "settings.json")
    table = raw_paths(params)["path"]
    if table and table.is_file() and images_among_outputs(params, layout):
        files.append(table)  # A row that is deleted with its image must take the image's link away.
    return list(dict.fromkeys(filter(None, files)))


def _watched_raw_paths(params: Params) -> Targets:
    """Returns the raw paths that DVC is to watch. A table's images lie beside it by default."""
    raw = raw_paths(params)
    if not params.data.watch:
        return dict.fromkeys(raw)
    if (table := raw["path"]) and table.is_file() and not raw["images"]:
        raw["images"] = table.parent
    return raw


def _scoring_files(params: Params) -> Targets:
    """Returns the files of the user's own labeller, metrics and function that splits words."""
    files = {"labeller": labeller_file(params.data.labeller)} | _metric_files(params.scoring.metrics)
    return files | {"words": file} if (file := file_of(params.data.words)) else files


def _metric_files(names: Iterable[str]) -> Targets:
    """Returns the files of those metrics that are the user's own."""
    return {f"metric.{score_name(name)}": file_of(name) for name in names if file_of(name)}


def _with_imports(files: Targets) -> Targets:
    """Returns the files together with those of the user's that they import."""
    imported = {
        f"{key}.{module}": path for key, file in files.items() for module, path in _imports_of(file).items()
    }
    return {**files, **imported}


def _imports_of(file: Path | None) -> dict[str, Path]:
    return own_imports(file) if file and file.suffix == ".py" else {}


def _is_local_hub_model(setting: object) -> bool:
    """Returns whether a setting's value names a folder that holds a copy of a hub model."""
    # `Path.is_file` would raise an error on a text that is too long for a path, such as a prompt.
    return isinstance(setting, str) and os.path.isfile(Path(setting, "config.json"))  # noqa: PTH113


def _files_in(folder: Path) -> list[Path]:
    return [file for file in folder.iterdir() if file.is_file()]
