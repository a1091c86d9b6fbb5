"""Writes the model card that the hub shows: a model's training data, scores, limits and settings."""

import json
from importlib.metadata import version
from pathlib import Path

from medreport.files import read_json
from medreport.inference.evaluate import Evaluation
from medreport.inference.evaluation_summary import summarise_evaluation, summary_notes, summary_table
from medreport.metrics.diversity import collapse_warning
from medreport.model_sources import source_folders
from medreport.nn.medical import leakage_footnote
from medreport.notices import NOTICE
from medreport.reporting.escape import markdown
from medreport.settings import Values, flattened
from medreport.training.config import RunConfig
from medreport.training.data_origin import Origin
from medreport.training.model_folder import read_run_config
from medreport.trust import code_to_run

_LICENCES = {"iu_xray": "IU X-Ray is Open-i's (Demner-Fushman et al., 2016), under CC BY-NC-ND 4.0."}


def model_card(
    folder: Path,
    origin: Origin | None,
    text_held: str,
    scores: Evaluation | None,
    *,
    scored_on_own_data: bool,
) -> str:
    """Returns the card of the model in `folder`, as Markdown.

    `text_held` says what training text the folder contains.
    `scored_on_own_data` says that the scored studies belong to the model's own data set.
    """
    config = read_run_config(folder)
    method = read_json(folder / "settings.json")["method"]
    title = markdown(method.rpartition(":")[2])
    if origin:
        title += f", trained on {_dataset_name(origin)}"
    trust_argument = ", trust_remote_code=True" if code_to_run(folder, with_metrics=True) else ""
    base_models = _base_models(folder)
    parts = [
        _front_matter(base_models),
        f"# {title}",
        f"A model that writes a medical report from images, exported by medreport {version('medreport')}. "
        f"Its reports carry this notice: **{NOTICE}**",
        _collapse_notice(scores) if scores else "",
        *map(_base_model_notice, base_models),
        "```python\nimport medreport\n\n"
        f'model = medreport.load("OWNER/NAME"{trust_argument})  # or a folder\n'
        'print(model.generate("frontal.dcm"))\n```',
        "## Data",
        _data_section(
            origin, chose_checkpoint=config.method_class.has_objective() and config.train.keep == "best"
        ),
        "## Scores",
        _scores_section(scores, origin if scored_on_own_data else None)
        if scores
        else "None were measured for this card.",
        "## Limits",
        _limits_section(folder, config, text_held),
        "## Settings",
        _settings_section({"method": method} | _settings_to_show(folder, config, origin)),
    ]
    return "\n\n".join(filter(None, parts)) + "\n"


def _base_models(folder: Path) -> list[Values]:
    """Returns the notes of the pretrained models that the folder only names, each once."""
    notes = {
        note.get("name") or note.get("path"): note
        for source in source_folders(folder)
        for note in read_json(source / "assets.json").values()
        if isinstance(note, dict) and note.get("named")
    }
    return list(notes.values())


def _front_matter(base_models: list[Values]) -> str:
    """Returns the YAML by which the hub files the model, and links it to any base model there."""
    lines = ["library_name: medreport", "pipeline_tag: image-to-text", "tags: [medical, report-generation]"]
    if names := [note["name"] for note in base_models if "revision" in note]:
        lines.append(f"base_model: {json.dumps(names)}")
    return "\n".join(["---", *lines, "---"])


def _base_model_notice(note: Values) -> str:
    """Returns a paragraph on a pretrained model that must be at hand wherever this one is loaded."""
    if "revision" in note:
        where = (
            f"{markdown(note['name'])}, at revision {markdown(note['revision'])}. Loading fetches that from "
            "the Hugging Face hub, under its own licence and terms of access."
        )
    else:  # The card must not show this machine's folders.
        where = (
            f"{markdown(Path(note.get('path') or note['name']).name)}, which its author had as a local copy. "
            "Get the same files, and give their place in `settings.json`."
        )
    return f"**This folder does not stand alone.** It needs the base model {where}"


def _collapse_notice(scores: Evaluation) -> str:
    """Returns a warning if the model gave nearly the same report for all the scored studies, or else ""."""
    predictions = scores.predictions
    warning = collapse_warning(list(predictions["prediction"]), list(predictions["reference"]))
    return f"**Warning.** {markdown(warning)}" if warning else ""


def _settings_to_show(folder: Path, config: RunConfig, origin: Origin | None) -> dict[str, Values]:
    """Returns the settings in use. `train.search` is shown as `decode`, with only what its strategy reads."""
    settings = config.settings_in_use()
    if settings["train"].pop("search", None):
        settings["decode"] = config.train.search.in_use()
        if (models := len(source_folders(folder))) > 1:
            settings["decode"]["pooled_models"] = models
    if origin and origin.imported and not origin.started_from:  # How it was trained is unknown.
        settings["train"] = {"views": config.train.views}
    return settings


def _dataset_name(origin: Origin) -> str:
    return markdown(f"{origin.dataset} (synthetic)" if origin.synthetic else origin.dataset)


def _data_section(origin: Origin | None, *, chose_checkpoint: bool) -> str:
    """Returns the paragraph on the training data."""
    if not origin:
        return "The model's folder does not say what it learnt from."
    name = _dataset_name(origin)
    learnt = f"It learnt from {origin.training_studies:,} studies of {name}"
    if origin.imported and not origin.started_from:
        sentences = [f"{learnt}, by the annotation file that it was imported with."]
    else:
        sentences = [f"{learnt}, with seed {origin.seed}."]
        if chose_checkpoint:
            count = origin.validation_studies
            sentences.append(f"{count:,} validation studies chose its checkpoint, and no test study did.")
    if origin.started_from:
        sentences.append(f"It was fine-tuned from a model of {markdown(origin.started_from)}.")
    elif origin.synthetic and not origin.outside_studies:
        sentences.append("These are drawn phantoms: it knows nothing of real X-rays.")
    if origin.outside_studies:
        sentences.append(f"It also learnt from the labels of {origin.outside_studies:,} outside studies.")
    if origin.imported:
        sentences.append("Other code trained the imported weights, and may have chosen them on a test split.")
    if not origin.public:
        sentences.append("Some of that data is restricted, or not known to be open.")
    if licence := _LICENCES.get(origin.dataset if origin.unverified else origin.recognised):
        sentences.append(licence)
    return " ".join(sentences)


def _scores_section(scores: Evaluation, origin: Origin | None) -> str:
    """Returns the table of scores with its notes. `origin` is given if they are of its data set."""
    summary = summarise_evaluation(scores)
    noun = "synthetic studies" if summary["synthetic"] else "studies"
    source = f"of {markdown(origin.dataset)}" if origin else "that the exporter named"
    opening = (
        f"On {summary['studies']:,} {noun} {source} (split: {summary['split']}), with 95% intervals. "
        "Every column but the first is a floor."
    )
    if summary["split"] == "val":
        opening += " Studies that chose a model's checkpoint or settings flatter it."
    if not any(name.startswith("clinical") for name in summary["scores"]["model"]):
        opening += " There are no clinical scores, so nothing here says whether its findings are right."
    notes = "\n".join(f"- {markdown(note)}" for note in summary_notes(summary))
    return f"{opening}\n\n{summary_table(summary).to_markdown(disable_numparse=True)}\n\n{notes}"


def _limits_section(folder: Path, config: RunConfig, text_held: str) -> str:
    """Returns a list of the limits of every model, followed by those of this method and this trunk."""
    limits = [
        "It has had no clinical validation. Its reports can miss findings, and state false ones.",
        "A score that does not beat the floors shows nothing: one constant report scores well in this field.",
        "Its scores hold for studies like these. Other hospitals, machines and patients were not tested.",
        "It writes no report for a blank image, or for a picture that it recognises as another kind than its "
        "training images. An unfit image may still pass.",
        f"This folder holds {text_held}.",
        "The licences of its training data and of any pretrained weights apply to it.",
        config.method_class.footnote(config.model, config.trunk, config.train.rewards),
        leakage_footnote(
            config.trunk.name, config.trunk.weights, read_json(folder / "assets.json").get("trunk")
        ),
    ]
    return "\n".join(f"- {markdown(limit)}" for limit in limits if limit)


def _settings_section(settings: dict[str, object]) -> str:
    """Returns the settings by dotted key, in an indented code block, which no value can break out of."""
    lines = []
    for key, value in flattened(settings).items():
        if isinstance(value, str) and value.startswith(("/", "~")):
            value = Path(value).name  # The card must not show this machine's folders.
        lines.append(f"    {key}: {json.dumps(value, ensure_ascii=False)}")
    return "\n".join(lines)
