"""The model that a retrain's checkout trains, and the patients on whom it can be judged."""

from dataclasses import asdict
from functools import cached_property
from pathlib import Path

import pandas as pd
from ruamel.yaml import YAML

from medreport.data.splits import PROMOTION, promotion_hash
from medreport.data.studies import EXTRA_SPLIT, read_studies
from medreport.errors import MedreportError
from medreport.files import digest, file_digest, read_json, write_json
from medreport.fingerprint import code_digest
from medreport.inference.training_overlap import TrainingSet, find_overlap
from medreport.methods.registry import get_method
from medreport.metrics.labellers import labeller_file
from medreport.project.dataset_plan import read_dataset_plan
from medreport.project.layout import POINT_SEPARATOR, Layout, project_home, project_path
from medreport.project.links import linked_digest
from medreport.project.promotion.settings import read_retrain_config
from medreport.project.provenance import training_set
from medreport.project.results import TablesPlan
from medreport.project.stages.check import CheckPlan
from medreport.project.stages.predict import PredictPlan
from medreport.project.stages.train import experiments_of_stage
from medreport.tracking.registry import Registry, Version

MIN_PATIENTS = 10  # A promotion set with fewer usable patients is refused.
_SCHEDULE_KEYS = ("cron", "timezone")
_STUDY_COLUMNS = ("id", "patient", "split", "image_digests", "views", "reports", "normal")


class Candidate:
    """The candidate of the checkout in the working folder, whose plan and ingest stages must have run.

    Its `key` is a digest of its data, settings and code, under which the registry keeps its verdict.
    """

    def __init__(self) -> None:
        values = YAML(typ="safe").load(Path("params.yaml"))
        self.config = read_retrain_config(values)
        self.seed = values["seeds"][0]
        self.uncertain = values["scoring"]["uncertain"]
        self.layout = Layout(values["dataset"])
        self.labeller = read_dataset_plan(self.layout)["labeller"]
        self.studies = read_studies(self.layout.studies)
        self.registry = Registry(project_home(), str(self.config.model))
        # These are `retrain.experiment` and the runs that it starts from.
        self._experiments = {row["name"]: row for row in self.layout.read_plan("tables", TablesPlan)["rows"]}
        self.key = self._compute_key()

    def earlier_decision(self) -> str | None:
        """Returns a sentence on the registry's verdict for the same key, if it has one."""
        if version := self.registry.find_version(self.key):
            return f"Version {version.number} of {self.registry.name} was {version.verdict}."
        return None

    def check_eligible(self) -> None:
        """Raises if the experiment could never be champion, or if there are too few patients to judge it."""
        name = self.config.experiment
        if experiments_of_stage(self.layout, name) != [name]:
            raise MedreportError(f"retrain.experiment: {name} is a grid. Give each setting one value.")
        if self._experiments[name]["ceiling"]:
            raise MedreportError(f"retrain.experiment: {name} reads the true report. Choose another.")
        method = get_method(self.layout.read_plan(f"train/{name}", dict)["recipe"]["method"])
        if method.is_floor:
            raise MedreportError(
                f"retrain.experiment: {name} is a floor, and holds training reports. Choose another."
            )
        if method.retrieves:
            raise MedreportError(
                f"retrain.experiment: {name} holds training reports, so it is never registered."
            )
        self.promotion_set(self.registry.champion())

    def promotion_set(self, champion: Version | None) -> pd.DataFrame:
        """Returns the set-aside studies of patients whom neither the candidate nor `champion` has seen."""
        holdout = self.studies[self.studies["split"] == PROMOTION]
        seen = self._seen_hashes()
        if champion:
            if "promotion_share" not in champion.tags:
                raise MedreportError(
                    f"No retrain made version {champion.number}, the champion of {self.registry.name}, so it "
                    "may have seen the promotion set. Delete the alias, or set another retrain.model."
                )
            # A champion from when the share was smaller was trained on the patients above its own share.
            champion_share = float(champion.tags["promotion_share"])
            holdout = holdout[holdout["patient"].map(promotion_hash) < champion_share]
            seen |= read_seen_hashes(champion) or set()
        # Images are matched as well as ids, since a patient may have been renumbered.
        leaked_patients = {study.patient for study in holdout.itertuples() if seen & _identity_hashes(study)}
        holdout = holdout[~holdout["patient"].isin(leaked_patients)]
        if (patient_count := holdout["patient"].nunique()) < MIN_PATIENTS:
            raise MedreportError(
                f"The promotion set has {patient_count} patients whom no model in the comparison has seen, "
                f"and needs {MIN_PATIENTS}. Add studies, or raise retrain.promotion_share."
            )
        return holdout

    @cached_property
    def inherited_training_sets(self) -> list[TrainingSet]:
        """Returns what the model that `init_from` names was trained on, if the candidate starts from one."""
        plans = (self.layout.read_plan(f"train/{name}", dict) for name in self._experiments)
        return [training_set(project_path(plan["init_from"])) for plan in plans if plan.get("init_from")]

    def write_seen_hashes(self) -> None:
        """Stores which patients and images this model has seen, for its successors, outside MLflow."""
        write_json(_seen_file(self.layout.dataset, self.key), sorted(self._seen_hashes()))

    def _seen_hashes(self) -> set[str]:
        """Returns the hashes of the patients and images that the candidate is trained or selected on."""
        is_seen = self.studies["split"].isin(["train", "val", EXTRA_SPLIT])
        for inherited in self.inherited_training_sets:
            is_seen |= find_overlap(self.studies, ~is_seen, inherited).either
        return set().union(*map(_identity_hashes, self.studies[is_seen].itertuples()))

    def _compute_key(self) -> str:
        """Returns the key. Where the files lie, their order, the test split and the schedule do not count."""
        layout = self.layout
        studies = self.studies[self.studies["split"] != "test"].sort_values("id")
        context = layout.read_plan("check", CheckPlan)["context"]
        columns = [*_STUDY_COLUMNS, *(name for name in studies if name in context)]
        # A grid has one plan for all its points. It is refused later, but needs a key until then.
        stages = sorted({name.partition(POINT_SEPARATOR)[0] for name in self._experiments})
        plans = ["vocab", "features", *(f"train/{name}" for name in stages)]
        labeller_path = labeller_file(self.labeller)
        return digest(
            [
                studies[columns].to_json(orient="values"),
                [read_json(layout.plan_file(name)) for name in plans],
                [linked_digest(layout.links / "train" / name) for name in stages],
                [self.seed, layout.read_plan("predict", PredictPlan)["decodes"]],
                {key: value for key, value in asdict(self.config).items() if key not in _SCHEDULE_KEYS},
                [self.labeller, file_digest(labeller_path) if labeller_path else None, self.uncertain],
                code_digest(Path(__file__).with_name("checks.py")),
            ]
        )


def read_seen_hashes(version: Version) -> set[str] | None:
    """Returns the hashes of what a registered model has seen, or None if this machine lacks the file."""
    path = _seen_file(version.tags["dataset"], version.tags["key"])
    return set(read_json(path)) if path.exists() else None


def _identity_hashes(study: pd.Series) -> set[str]:
    """Returns the hashes of a study's patient id and of its images."""
    return {digest(study.patient), *study.image_digests}


def _seen_file(dataset: str, key: str) -> Path:
    return project_home() / "data" / dataset / "registry" / f"{key}.seen.json"
