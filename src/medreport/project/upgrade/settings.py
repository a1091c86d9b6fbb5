"""Rewrites a project's settings, and the user's own code, so that they mean today what they meant before."""

import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, CommentedMap, YAMLError

from medreport.data.readers.path_ids import is_absolute
from medreport.data.studies import is_studies_table, read_studies
from medreport.errors import MedreportError
from medreport.files import atomic_write
from medreport.methods.grounded import Grounded
from medreport.migrations.grounded_settings import REMOVED_KEYS
from medreport.migrations.imports import update_imports
from medreport.plugins import file_of, own_imports
from medreport.project.layout import Layout
from medreport.project.presets import PRESETS_FILE
from medreport.settings import Values

_OLD_MAX_LENGTH = 60  # Today's default is fitted to the training reports.
_KEYS_FOR_DVC: Values = {"repeat": {"experiments": [], "seeds": []}, "continued": []}
_GROUNDED_PRESETS = ("grounded", "grounded_extra", "grounded_informed")

log = logging.getLogger(__name__)


def upgrade_settings(dataset: str, *, has_runs: bool) -> None:
    """Upgrades `params.yaml`, `presets.yaml`, the settings of records, and the Python files that they name.

    A file that needs no change is not written. In any other, comments are kept.
    """
    records = [path.with_name("params.yaml") for path in _record_files()]
    for path in filter(Path.is_file, [Path("params.yaml"), Path(PRESETS_FILE), *records]):
        yaml = YAML()
        yaml.preserve_quotes, yaml.width = True, 4096
        values = read_yaml(path, yaml)
        changes = [f"removed Grounded's {key}" for key in dict.fromkeys(drop_grounded_keys(values))]
        if path == Path("params.yaml"):
            missing = {key: empty for key, empty in _KEYS_FOR_DVC.items() if key not in values}
            values.update(missing)
            changes += [f"added an empty {key}, which dvc.yaml reads" for key in missing]
            if has_runs and _pin(values, dataset, "max_length", _OLD_MAX_LENGTH):
                changes.append(f"set datasets.{dataset}.max_length to {_OLD_MAX_LENGTH}, the former default")
            if _has_whole_path_ids(dataset) and _pin(values, dataset, "whole_path_ids", True):
                changes.append(f"set datasets.{dataset}.whole_path_ids, which keeps its ids and its split")
        if changes:
            with atomic_write(path) as scratch:
                yaml.dump(values, scratch)
            log.info("In %s: %s.", path, "; ".join(changes))
        _upgrade_user_code(values)


def read_yaml(path: Path, yaml: YAML) -> Any:
    """Returns a YAML file's top-level mapping, or raises an error that names the file."""
    try:
        values = yaml.load(path)
    except (YAMLError, ValueError) as error:
        raise MedreportError(f"{path} is not valid YAML: {error}") from None
    if not isinstance(values, dict):
        raise MedreportError(f"{path} must be a set of `key: value` pairs.")
    return values


def _record_files() -> list[Path]:
    """Returns the `results.csv` of each folder that may be a record."""
    return [*Path().glob("*/results.csv"), *Path().glob("reports/*/results.csv")]


def _has_whole_path_ids(dataset: str) -> bool:
    """Returns whether ids are absolute paths in the data set's studies table, or in that of a retrain."""
    projects = [Path(), *Path().glob(".prefect/checkouts/*")]
    tables = filter(is_studies_table, (Layout(dataset, project).studies for project in projects))
    return any(is_absolute(study_id) for table in tables for study_id in read_studies(table)["id"])


def _pin(values: Any, dataset: str, key: str, former_default: object) -> bool:
    """Gives the data set the value that a setting had by default. Returns whether it named none."""
    datasets = values.get("datasets")
    if not isinstance(datasets, dict) or dataset not in datasets:
        return False  # Reading the settings will say what is wrong.
    if datasets[dataset] is None:
        datasets[dataset] = {}
    if key in datasets[dataset]:
        return False
    datasets[dataset][key] = former_default
    return True


def drop_grounded_keys(values: Any) -> Iterator[str]:
    """Removes the settings of Grounded's former decoder, which it now refuses, and yields their names."""
    for name, entry in _entries(values):
        if not isinstance(entry, dict):
            continue
        method = entry.get("method", "grounded" if name in _GROUNDED_PRESETS else "")
        if method != "grounded":
            continue
        if entry.pop("decode", None):
            yield "decode"
        for layer in (entry, *(entry.get("sizes") or {}).values()):
            for part in ("model", "train"):
                settings = (layer or {}).get(part) or {}
                if removed := [key for key in settings if _is_removed(part, key)]:
                    # Another method may share the mapping through a YAML anchor, so it is copied.
                    layer[part] = CommentedMap({key: settings[key] for key in settings if key not in removed})
                    layer[part].fa.set_flow_style()
                    yield from (f"{part}.{key}" for key in removed)


def _is_removed(part: str, key: str) -> bool:
    """Returns whether Grounded refuses the setting `key` under `model` or `train`."""
    return key in REMOVED_KEYS if part == "model" else Grounded.ignores(part, key)


def _upgrade_user_code(values: Any) -> None:
    """Updates the imports in the Python files that the settings name or lie beside, and in their imports."""
    addressed = {file_of(value) for _, value in _entries(values) if isinstance(value, str)}
    for main in filter(Path.is_file, [*filter(None, addressed), *Path().glob("*.py")]):
        for file in (main, *own_imports(main).values()):
            source = file.read_bytes()
            if (updated := update_imports(source)) != source:
                with atomic_write(file) as scratch:
                    scratch.write_bytes(updated)
                log.info("In %s: imported from the modules' new names.", file)


def _entries(values: object) -> list[tuple[object, Any]]:
    """Returns every key and value of nested settings, at any depth. A list's keys are its indices."""
    if isinstance(values, dict):
        children = list(values.items())
    elif isinstance(values, list):
        children = list(enumerate(values))
    else:
        return []
    return children + [entry for _, child in children for entry in _entries(child)]
