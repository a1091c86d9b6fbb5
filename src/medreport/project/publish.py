"""Sends a model out of its project: as an export, as a ReXrank submission, or to the registry.

A model's vocabulary and assets can quote its training reports, so all three ask `reason_to_withhold` first.
"""

import logging
from pathlib import Path

from medreport.data.vocabulary import Vocabulary, WrittenVocabulary
from medreport.errors import MedreportError
from medreport.files import check_unused, read_json, write_text
from medreport.inference.evaluate import evaluate_model
from medreport.inference.model_card import model_card
from medreport.metrics.labellers import labeller_file
from medreport.metrics.registry import DEFAULT_METRICS
from medreport.metrics.standalone import Options
from medreport.model_sources import source_folders
from medreport.plugins import file_of
from medreport.privacy import private_output
from medreport.project.dataset_plan import read_dataset_plan
from medreport.project.layout import Layout, project_home
from medreport.project.promotion.config import check_registry_name
from medreport.project.provenance import ProjectRun, find_run, origin_of, training_set
from medreport.settings import Values
from medreport.tracking.packaging import check_servable
from medreport.tracking.registry import Registry
from medreport.tracking.runs import Tracker, translate_errors
from medreport.training.data_origin import Origin
from medreport.training.model_folder import export_model, model_digest, read_run_config
from medreport.trust import project_folders

log = logging.getLogger(__name__)


def export(
    folder: Path, out: Path, studies: Path | None = None, split: str | None = None, *, with_text: bool = False
) -> None:
    """Copies a model to the new folder `out`, with a model card as its README.

    The card's scores are computed now, on `studies` or else on the project's, so they are never stale.
    """
    check_unused(out)
    origin = _shareable_origin(folder, with_text=with_text)
    run = find_run(folder)

    cache = None
    on_own_studies = False
    if run and not studies and run.data_unchanged:
        on_own_studies = True
        studies = run.layout.studies
        cache = run.layout.data.parent / "cache"
        tested = run.layout.prediction(run.record["experiment"], run.record["seed"], "test").exists()
        split = split or ("test" if tested else "val")

    evaluation = None
    if studies:
        split = split or "val"
        labeller = _labeller_for_card(run, on_own_studies=on_own_studies) if run else None
        metrics = [name for name in DEFAULT_METRICS if name != "token_f1"]
        if labeller != "none":
            metrics.append("finding_f1")
        options = Options(metrics=metrics, labeller=labeller, words=_words_for_card(folder))
        log.info("Scoring it for the card, on the %s studies.", split)
        training = training_set(folder)
        evaluation = evaluate_model(folder, studies, options, split=split, cache=cache, training=training)
    else:
        log.warning(
            "The card has no scores, since the model's studies are not at hand. --studies names some."
        )

    with private_output(out) as copy:
        export_model(folder, copy)
        if origin:
            origin.save(copy)
        card = model_card(
            copy,
            origin,
            read_run_config(folder).method_class.holds,
            evaluation,
            scored_on_own_data=on_own_studies,
        )
        write_text(copy / "README.md", card)


def submit(folder: Path, out: Path, *, with_text: bool = False) -> None:
    """Writes the folder that ReXrank's organisers run."""
    from medreport.tracking.submission import write_submission

    write_submission(folder, out, _shareable_origin(folder, with_text=with_text))


@translate_errors
def register(folder: Path, name: str, *, champion: bool = False, upload: bool = False) -> int:
    """Adds a model to the registry by hand, with no comparison, and returns the new version's number.

    Unless all its training data is public, or `upload` is set, MLflow gets only the path of its files.
    """
    check_registry_name("The name", name)
    check_servable(folder)
    record_file = folder.resolve().parent / "run.json"
    record = read_json(record_file) if record_file.is_file() else None
    keep_in = None if upload else private_registry(folder)
    registry = Registry(project_home(), name)
    version = registry.add(
        folder,
        _mlflow_run_id(registry.tracker, record, name),
        key=model_digest(folder),
        promote=champion or None,  # False would mark it as rejected.
        rival=registry.champion(),
        reasons="Registered by hand, with no comparison.",
        tags={key: record[key] for key in ("dataset", "experiment")} if record else {},
        keep_in=keep_in,
    )
    if keep_in:
        log.info(
            "Its vocabulary may be patients' text, so its files are in %s. --upload gives them to MLflow.",
            keep_in,
        )
    return version.number


def reason_to_withhold(origin: Origin | None) -> str:
    """Returns why a model may not be shared by default, or "" if all that it was trained on is public."""
    if origin is None:
        return "does not say what it learnt from"
    if origin.public:
        return ""
    if origin.outside_studies:
        return f"learnt from {origin.dataset} and from outside studies, which are not known to be open"
    if origin.started_from:
        return f"learnt from {origin.started_from} and then {origin.dataset}, not all known to be open"
    if origin.restricted:
        return f"learnt from restricted data ({origin.dataset})"
    return f"learnt from data that is called {origin.dataset}, but cannot be checked to be that public set"


def private_registry(folder: Path) -> Path | None:
    """Returns the local folder in which the registry keeps this model's files, or None if MLflow may."""
    if not reason_to_withhold(origin_of(folder)):
        return None
    run = find_run(folder)
    if run and run.project.samefile("."):
        return project_home() / Layout(run.layout.dataset).data / "registry"
    return project_home() / "data" / "registry"


def _labeller_for_card(run: ProjectRun, *, on_own_studies: bool) -> str | None:
    """Returns the labeller of the run's project, with any file of its own named from the working folder.

    None leaves the choice to `evaluate_model`, which tries `rules`. A project's own code runs only while the
    user works in that project.
    """
    labeller = read_dataset_plan(run.layout)["labeller"]
    if labeller in ("rules", "none") and not on_own_studies:
        return None
    if not (file := labeller_file(labeller)):
        return labeller
    if not file_of(labeller):
        return f"chexbert:{run.project / file}"
    if any(run.project.samefile(folder) for folder in project_folders()):
        return f"{run.project / file}:{labeller.rpartition(':')[2]}"
    log.warning(
        "The card gets no clinical scores, since the labeller %s is code of another project. To have them, "
        "run this command in %s.",
        labeller,
        run.project,
    )
    return "none"


def _words_for_card(folder: Path) -> str:
    """Returns how a card's scores split words. Its reader lacks a function of the model's author."""
    vocabulary = Vocabulary.load(source_folders(folder)[0] / "vocabulary.json")
    return (
        "written" if isinstance(vocabulary, WrittenVocabulary) and file_of(vocabulary.splitting) else "auto"
    )


def _shareable_origin(folder: Path, *, with_text: bool) -> Origin | None:
    """Returns the origin that a model's copy is to carry. Refuses a restricted model without `with_text`."""
    contents = read_run_config(folder).method_class.holds
    origin = origin_of(folder)
    if (reason := reason_to_withhold(origin)) and not with_text:
        raise MedreportError(
            f"Nothing was written. This model {reason}, and its folder holds {contents}. "
            "If you may share that, add --with-text."
        )
    return origin


def _mlflow_run_id(tracker: Tracker, record: Values | None, name: str) -> str:
    """Returns the MLflow run that trained a model, or a new, empty one if its folder has no `run.json`."""
    if record:
        run_id = tracker.open_run(record, {})
    else:
        run_id = tracker.client.create_run(tracker.experiment_id, run_name=f"{name} (by hand)").info.run_id
    tracker.set_status(run_id, "FINISHED")
    return run_id
