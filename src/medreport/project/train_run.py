"""Trains one model from its plan. The train stage and `medreport.train` both come here."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypedDict

import pandas as pd

from medreport.data import ranks
from medreport.data.vocabulary import Vocabulary
from medreport.errors import MedreportError
from medreport.files import digest
from medreport.methods.base import Findings
from medreport.project.layout import Layout, project_path
from medreport.project.links import linked_digest
from medreport.project.provenance import held_out_studies_seen, origin_of
from medreport.settings import Values
from medreport.training.checkpoints import History, TrainingState
from medreport.training.config import HardwareConfig, RunConfig
from medreport.training.data_origin import Origin
from medreport.training.loaders import read_tokenised_studies
from medreport.training.outside_data import read_outside_studies
from medreport.training.train import RunEnvironment, checkpoint_path, train
from medreport.trust import allow_code


class TrainPlan(TypedDict):
    """The settings and the code that decide an experiment's weights."""

    recipe: Values  # a `RunConfig`
    labeller: str  # `none` if training needs no labels
    start_from: str  # the experiment whose run of the same seed is fine-tuned
    init_from: str | None  # the model folder that is fine-tuned, as the user wrote it
    trust_remote_code: bool
    folds: int
    code: str  # the fingerprint of the code that training uses


@dataclass(frozen=True)
class TrainingJob:
    """All that is needed to train one model, loaded and checked."""

    config: RunConfig
    seed: int
    studies: pd.DataFrame  # with their tokens
    vocabulary: Vocabulary
    data_digest: str  # of the files that those two were read from
    findings: Findings | None  # the labeller
    start: Path | None  # the model folder to fine-tune
    environment: RunEnvironment
    dataset: str  # its name in the model's origin
    marked_restricted: bool | None
    outside: pd.DataFrame | None = None  # the studies of `train.outside_data`

    @property
    def checkpoint(self) -> Path:
        """The file from which the job resumes. Its name is a fingerprint of the whole job."""
        return checkpoint_path(self.config, self.seed, self.environment)


def prepare_job(
    layout: Layout,
    experiment: str,
    seed: int,
    plan: TrainPlan,
    *,
    hardware: HardwareConfig,
    dataset: str,
    marked_restricted: bool | None,
    other_inputs: Sequence[str],
) -> TrainingJob:
    """Loads what a run is trained on, and fingerprints it.

    `other_inputs` are the digests of whatever else decides the weights, such as the user's own files. Those
    of an `init_from` folder are among them.
    """
    data_digest = layout.data_digest()
    inputs = [data_digest, plan["code"], plan["labeller"], *other_inputs]
    studies = read_tokenised_studies(layout.studies, layout.tokens)

    start = None
    if plan["init_from"]:
        start = project_path(plan["init_from"])
        if plan["trust_remote_code"]:
            allow_code(start)
        _refuse_seen_studies(experiment, start, studies, cross_validated=bool(plan["folds"]))
    elif plan["start_from"]:
        start = layout.run(plan["start_from"], seed) / "model"
        if not start.is_dir():
            raise MedreportError(f"{experiment} starts from {start}, which is not there. Run `dvc repro`.")
        inputs.append(linked_digest(start))

    config = RunConfig.from_dict(plan["recipe"], f"experiments.{experiment}")
    findings = None
    if config.needs_labeller:
        from medreport.metrics.labels import get_labels

        findings = get_labels(plan["labeller"], hardware.device)
    return TrainingJob(
        config=config,
        seed=seed,
        studies=studies,
        vocabulary=Vocabulary.load(layout.vocabulary, with_splitter=True),
        data_digest=data_digest,
        findings=findings,
        start=start,
        environment=RunEnvironment(layout.cache, layout.checkpoints, digest(inputs), hardware),
        dataset=dataset,
        marked_restricted=marked_restricted,
        outside=read_outside_studies(project_path(path), studies)
        if (path := config.train.outside_data)
        else None,
    )


def train_run(
    job: TrainingJob, out: Path, on_epoch: Callable[[History], None] = lambda history: None
) -> TrainingState:
    """Trains a model, and writes it to the folder `out` with a note of what it was trained on.

    That origin decides whether the model may be shared. Of several processes, only the first writes.
    """
    progress = train(
        job.config,
        job.seed,
        job.studies,
        job.vocabulary,
        out,
        job.environment,
        job.findings,
        on_epoch,
        job.start,
        job.outside,
    )
    if ranks.rank() == 0:
        dataset = {"dataset": job.dataset, "marked_restricted": job.marked_restricted}
        origin = Origin.from_studies(dataset, job.studies, job.config, job.seed)
        if job.outside is not None:
            origin = origin.with_outside_data(job.outside)
        if job.start:
            origin = origin.fine_tuned_from(origin_of(job.start))
        origin.save(out)
    return progress


def _refuse_seen_studies(
    experiment: str, start: Path, studies: pd.DataFrame, *, cross_validated: bool
) -> None:
    """Refuses to fine-tune a model that was trained on studies which this run would be scored on."""
    if cross_validated:  # Every training study is then held out once.
        studies = studies.replace({"split": {"train": "val"}})
    if seen := held_out_studies_seen(start, studies):
        raise MedreportError(
            f"{experiment} starts from {start}, which was trained on the images or patients of {seen:,} "
            "studies that it would be scored on here. Keep them in training, or start from another model."
        )
