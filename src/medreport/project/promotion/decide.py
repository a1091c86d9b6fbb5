"""Compares the trained candidate with its rivals on the promotion set, and registers it with the verdict.

A retrain runs this module in its checkout, with a step and a file for the answer. The step is `recall` before
training, and `decide` after it.
"""

import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import pandas as pd
from tabulate import tabulate

from medreport.data.splits import PROMOTION
from medreport.data.vocabulary import Vocabulary
from medreport.errors import exit_on_error
from medreport.files import read_json, write_json
from medreport.metrics.labellers import Labeller, get_labeller
from medreport.metrics.labels import Labels
from medreport.project.dataset_plan import read_dataset_plan
from medreport.project.histories import read_epochs
from medreport.project.layout import Layout, project_home
from medreport.project.promotion.candidate import Candidate, read_seen_hashes
from medreport.project.promotion.checks import Check, PromotionTest
from medreport.project.publish import private_registry
from medreport.project.run_logging import RunsPlan
from medreport.project.stages.predict import fit_run_decode
from medreport.tracking.packaging import fetch_model
from medreport.tracking.registry import Version
from medreport.training.config import HardwareConfig, RunConfig
from medreport.training.hardware import select_device
from medreport.training.loaders import read_tokenised_studies
from medreport.training.model_folder import load_model
from medreport.training.predict import predict
from medreport.training.train import RunEnvironment, train

_OUTCOMES = {True: "passed", False: "**failed**", None: "not checked"}


def recall(candidate: Candidate) -> dict[str, str]:
    """Returns the `summary` of an earlier decision, or else nothing if the candidate can be judged."""
    if summary := candidate.earlier_decision():
        return {"summary": summary}
    candidate.check_eligible()
    return {}


def decide(candidate: Candidate) -> dict[str, str]:
    """Judges and registers the candidate.

    Returns the `verdict`, a one-line `summary`, and a `report` in Markdown. None holds a patient's data.
    """
    layout, config, registry = candidate.layout, candidate.config, candidate.registry
    champion = registry.champion()
    studies = candidate.promotion_set(champion)
    hardware = HardwareConfig(**layout.read_hardware())
    all_studies = read_tokenised_studies(layout.studies, layout.tokens)
    decode = fit_run_decode(layout, config.experiment, _run_folder(candidate) / "model", all_studies)
    write_json(layout.decode_settings(config.experiment, candidate.seed), decode)
    labeller = get_labeller(candidate.labeller, hardware.device)
    predictions = _generate_with_rivals(candidate, champion, studies, labeller, hardware)

    splitter = Vocabulary.load(layout.vocabulary, with_splitter=True).splitter
    test = PromotionTest(studies, predictions, config, labeller, candidate.uncertain, splitter)
    checks = test.checks()
    failed = [check.name for check in checks if check.passed is False]
    reasons = "\n\n".join(
        [
            _describe_comparison(candidate, champion, studies),
            _checks_table(checks),
            _scores_table(test.scores),
        ]
    )
    version = _register(candidate, champion, test.scores["candidate"], reasons, promote=not failed)
    for checkpoint in layout.checkpoints.rglob("*.pt"):
        checkpoint.unlink()

    summary = f"Version {version.number} of {registry.name} is {version.verdict}."
    if failed:
        summary += f" Failed: {'; '.join(failed)}."
    links = f"[the candidate]({registry.link(version)})"
    if champion:
        links += f", [the champion before]({registry.link(champion)})"
    report = f"# {summary}\n\n{reasons}\n\nMLflow runs: {links}.\n"
    return {"verdict": version.verdict, "summary": summary, "report": report}


def _run_folder(candidate: Candidate) -> Path:
    return candidate.layout.run(candidate.config.experiment, candidate.seed)


def _generate_with_rivals(
    candidate: Candidate,
    champion: Version | None,
    studies: pd.DataFrame,
    labeller: Labeller | None,
    hardware: HardwareConfig,
) -> dict[str, list[str]]:
    """Returns the reports for `studies` by model: the candidate's, and the champion's or else the floors'."""
    models = {"candidate": _run_folder(candidate) / "model"}
    with tempfile.TemporaryDirectory(dir=candidate.layout.data) as scratch:
        if champion:
            models["champion"] = fetch_model(
                f"models:/{candidate.registry.name}/{champion.number}", project_home()
            )
        else:
            for floor in candidate.config.floors:
                if floor != "shuffled":  # That floor is the candidate's own reports, and needs no model.
                    models[floor] = Path(scratch, floor)
                    _train_floor(floor, candidate, labeller, hardware, out=models[floor])
        return {name: _generate(model, studies, candidate.layout, hardware) for name, model in models.items()}


def _train_floor(
    method: str, candidate: Candidate, labeller: Labeller | None, hardware: HardwareConfig, out: Path
) -> None:
    """Fits a floor to the candidate's studies and trunk. The deciding score picks a constant report."""
    layout = candidate.layout
    recipe = read_json(_run_folder(candidate) / "run.json")["recipe"]
    deciding_metric = candidate.config.clinical if labeller else candidate.config.metric
    training = {"views": recipe["train"]["views"], "select": deciding_metric}
    config = RunConfig.from_dict({"method": method, "trunk": recipe["trunk"], "train": training})
    train(
        replace(config, trunk=replace(config.trunk, fine_tune=False)),
        candidate.seed,
        studies=read_tokenised_studies(layout.studies, layout.tokens),
        vocabulary=Vocabulary.load(layout.vocabulary, with_splitter=True),
        out=out,
        environment=RunEnvironment(cache=layout.cache, checkpoints=out.parent, inputs="", hardware=hardware),
        findings=Labels(labeller, candidate.uncertain) if labeller else None,
    )


def _generate(folder: Path, studies: pd.DataFrame, layout: Layout, hardware: HardwareConfig) -> list[str]:
    """Returns the reports that a model would generate when served: with its vocabulary, views and search."""
    model, config = load_model(folder)
    model.to(select_device(hardware))
    table = predict(
        model, studies, config.train.views, config.train.search, layout.cache, hardware.decode_batch
    )
    return list(table["prediction"])


def _register(
    candidate: Candidate, champion: Version | None, scores: dict[str, float], reasons: str, *, promote: bool
) -> Version:
    """Logs the candidate's run with its promotion scores to MLflow, and adds its model to the registry."""
    folder = _run_folder(candidate)
    run = read_json(folder / "run.json")
    tracker = candidate.registry.tracker
    run_tags = candidate.layout.read_plan("runs", RunsPlan)["tags"][run["experiment"]] | {"retrain": "true"}
    run_id = tracker.open_run(run, run_tags)
    metrics = {f"promotion.strict.{name}": value for name, value in scores.items()}
    tracker.finish(run_id, read_epochs(folder), metrics)

    candidate.write_seen_hashes()
    version_tags = {key: str(run[key]) for key in ("dataset", "experiment", "commit")}
    version_tags["promotion_share"] = str(candidate.config.promotion_share)
    return candidate.registry.add(
        folder / "model",
        run_id,
        key=candidate.key,
        promote=promote,
        rival=champion,
        reasons=reasons,
        tags=version_tags,
        keep_in=private_registry(folder / "model"),
    )


def _describe_comparison(candidate: Candidate, champion: Version | None, studies: pd.DataFrame) -> str:
    """Returns sentences on what was compared on which studies, and on any doubt that those were unseen."""
    dataset = f"`{candidate.layout.dataset}`"
    if read_dataset_plan(candidate.layout)["synthetic"]:
        dataset += " (synthetic)"
    rival = f"version {champion.number}" if champion else "the floors, since there is no champion"
    lines = [
        f"`{candidate.config.experiment}` against {rival}, on {len(studies):,} studies of "
        f"{studies['patient'].nunique():,} set-aside patients of {dataset}, under the strict protocol."
    ]
    if left_out := (candidate.studies["split"] == PROMOTION).sum() - len(studies):
        lines.append(f"Left out, since one model may have seen the patient: {left_out:,} studies.")
    if champion and read_seen_hashes(champion) is None:
        lines.append("The champion's list of what it saw is not here, so only patient ids rule that out.")
    origins = [inherited.origin for inherited in candidate.inherited_training_sets]
    if not all(origin and origin.lists_all_images for origin in origins):
        lines.append("The `init_from` model does not list its training images, so these may be among them.")
    return "\n".join(lines)


def _checks_table(checks: list[Check]) -> str:
    rows = [(check.name, _OUTCOMES[check.passed], check.reason) for check in checks]
    return tabulate(rows, headers=["Check", "Outcome", "Reason"], tablefmt="pipe")


def _scores_table(scores: dict[str, dict[str, float]]) -> str:
    rows = [{"Model": model, **by_metric} for model, by_metric in scores.items()]
    return tabulate(rows, headers="keys", tablefmt="pipe", floatfmt=".3f")


def main(step: str, answer_file: str) -> None:
    """Runs the step `recall` or `decide`, and writes its answer as JSON."""
    run_step = {"recall": recall, "decide": decide}[step]
    write_json(Path(answer_file), run_step(Candidate()))


if __name__ == "__main__":
    with exit_on_error():
        main(*sys.argv[1:])
