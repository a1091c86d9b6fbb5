"""Decides which finished runs an upgrade keeps: those whose settings, data and user's files are unchanged.

Only medreport's own code is allowed to differ. `inspect_runs` looks at the project before anything in it is
changed, and `why_retrain` compares what it saw with the upgraded project.
"""

import hashlib
from pathlib import Path
from typing import Any, TypedDict

from ruamel.yaml import YAML

from medreport.data.studies import read_studies
from medreport.data.views import reading_order
from medreport.errors import MedreportError
from medreport.files import digest, read_json
from medreport.fingerprint import text_digest
from medreport.migrations.grounded_settings import composer_settings, stored_writer
from medreport.migrations.imports import update_imports
from medreport.plugins import SAVED_METHOD, file_of
from medreport.project.config import Params
from medreport.project.layout import Layout, project_path
from medreport.project.links import linked_digest
from medreport.project.upgrade.settings import read_yaml
from medreport.settings import flattened
from medreport.training.config import RunConfig

DECODER_IS_GONE = "Grounded's decoder can no longer be trained, so the composer takes its place"
_IMAGE_COLUMNS = ("images", "image_digests", "views")


class OldRun(TypedDict):
    """What was true of one run before the upgrade."""

    stale: str  # The reason why the run was out of date already, or "".
    labeller: str | None  # None if the run's plan is gone.


class OldProject(TypedDict):
    """What was true of a data set before the upgrade."""

    columns: list[str]  # The studies table's columns, to which a new ingest may add.
    training_data: str  # See `training_data_digest`.
    runs: dict[str, OldRun]  # By the run's folder.


def inspect_runs(layout: Layout) -> OldProject:
    """Returns what `why_retrain` needs to know about the data set as the earlier release left it."""
    has_data = all(file.is_file() for file in layout.training_data)
    columns = list(read_studies(layout.studies).columns) if has_data else []
    data = layout.data_digest() if has_data else ""
    unfinished = _outputs_with_changed_inputs()
    runs = {}
    for path in [*layout.data.glob("runs/*/*/run.json"), *layout.data.glob("runs/*/*/*/run.json")]:
        record, folder = read_json(path), path.parent
        if record["data"] != data:
            stale = "the studies that it was trained on are no longer here"
        elif unfinished.intersection([folder, folder.parent]):
            stale = "it was out of date before the upgrade"
        else:
            stale = (
                "a file of yours that it uses has changed" if _files_changed(layout, folder, record) else ""
            )
        plan = layout.plan_file(f"train/{record['experiment']}")
        runs[folder.as_posix()] = OldRun(
            stale=stale, labeller=read_json(plan)["labeller"] if plan.is_file() else None
        )
    training_data = training_data_digest(layout, columns) if has_data else ""
    return OldProject(columns=columns, training_data=training_data, runs=runs)


def why_retrain(params: Params, name: str, folder: Path, old: OldRun) -> str:
    """Returns why the run in `folder` does not fit the experiment `name` as it is set today, or ""."""
    record, experiment, config = (
        read_json(folder / "run.json"),
        params.experiments[name],
        params.run_config(name),
    )
    stored = record["recipe"]
    if stored["method"] != config.method:
        return "its method has changed"
    if stored["method"] == "grounded":
        if stored_writer(stored["model"]) == "decoder":
            return DECODER_IS_GONE
        # The composer selects no checkpoint, so it does not matter that the default of `select` has changed.
        train = stored["train"] | {"select": config.train.select}
        stored = stored | {"model": composer_settings(stored["model"]), "train": train}
    if old["stale"]:
        return old["stale"]
    if changed := _changed_settings(stored, config):
        return f"its settings have changed: {', '.join(changed)}"
    if _start_path(record.get("start") or "") != _start_path(experiment.start):
        return "it starts from another model"
    if len(record.get("fold_checkpoints", [])) != params.folds_of(name):
        return "its number of folds has changed"
    if config.needs_labeller and old["labeller"] != params.data.labeller:
        return "its labeller has changed" if old["labeller"] else "its labeller is not on record"
    return ""


def training_data_digest(layout: Layout, columns: list[str]) -> str:
    """Returns a digest of all that training can see: the vocabulary, and `columns` outside the test split.

    Images count by their content and in the order in which a model reads them, whatever their paths.
    """
    studies = read_studies(layout.studies).query("split != 'test'")
    images = [
        [digests[index] for index in reading_order(views)]
        for digests, views in zip(studies["image_digests"], studies["views"], strict=True)
    ]
    others = studies.reindex(columns=[name for name in columns if name not in _IMAGE_COLUMNS])
    return digest([read_json(layout.vocabulary), images, others.to_json(date_format="iso")])


def _changed_settings(stored: dict[str, Any], config: RunConfig) -> list[str]:
    """Returns the dotted keys in which a run's stored settings differ from `config`."""
    try:
        before = flattened(RunConfig.from_dict(stored).settings_in_use())
    except MedreportError:  # The user's method no longer has one of the stored settings.
        return ["model"]
    now = flattened(config.settings_in_use())
    return [key for key in before | now if before.get(key) != now.get(key)]


def _start_path(start: str) -> Path:
    """Returns a run's start in a form that can be compared. Earlier releases stored `init_from` in full."""
    return project_path(start).resolve()


def _outputs_with_changed_inputs() -> set[Path]:
    """Returns the outputs for which `dvc.lock` lists an input file that has been written anew since."""
    lock = Path("dvc.lock")
    stages = read_yaml(lock, YAML(typ="safe")).get("stages", {}) if lock.is_file() else {}
    outputs: set[Path] = set()
    for stage in stages.values():
        inputs = [(Path(entry["path"]), entry.get("md5")) for entry in stage.get("deps", [])]
        plans = [(path, md5) for path, md5 in inputs if path.suffix == ".json" and path.is_file()]
        if any(
            hashlib.md5(path.read_bytes(), usedforsecurity=False).hexdigest() != md5 for path, md5 in plans
        ):
            outputs.update(Path(entry["path"]) for entry in stage.get("outs", []))
    return outputs


def _files_changed(layout: Layout, folder: Path, record: dict[str, Any]) -> bool:
    """Returns whether a file of the user's that decided the run's weights has changed since."""
    method = file_of(record["recipe"]["method"])
    if method and not (method.is_file() and _code(method) == _code(folder / "model" / SAVED_METHOD)):
        return True
    links = layout.links / "train" / record["experiment"]
    targets = [link for link in links.glob("*") if link.is_symlink() and link.name != "method"]
    if not targets:
        return False
    if not all(target.exists() for target in targets):
        return True
    manifest = layout.manifests / f"{record['experiment']}.json"
    if manifest.is_file() and "files" in read_json(manifest):
        return read_json(manifest)["files"] != linked_digest(links)
    # The first release kept no digest of these files.
    return any(target.stat().st_mtime > (folder / "run.json").stat().st_mtime for target in targets)


def _code(file: Path) -> str:
    """Returns a digest of a Python file that ignores comments, and the imports that an upgrade rewrites."""
    return text_digest(".py", update_imports(file.read_bytes()))
