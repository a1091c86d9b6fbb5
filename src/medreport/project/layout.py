"""Where a data set's files lie in a project. `dvc.yaml` names the same paths."""

import os
from pathlib import Path
from typing import Any, TypeVar

from medreport.errors import MedreportError
from medreport.files import DECODE, digest, file_digest, read_json

POINT_SEPARATOR = "@"  # It separates a grid's name from a point's values, as in `sweep@train.lr=0.1`.
CV_SPLIT = "cv"  # The name of the split that pools the predictions of all folds.

Plan = TypeVar("Plan")


def project_path(setting: str) -> Path:
    """Returns the path that a setting names. A relative one leads from the project, never from a copy."""
    return project_home() / Path(setting).expanduser()


def project_home() -> Path:
    """Returns the project's own folder, even while `dvc exp run --temp` works in a copy of it.

    MLflow's store and the feature cache lie there.
    """
    return Path(os.environ.get("DVC_ROOT", "."))


def in_temporary_copy() -> bool:
    """Returns whether the working folder is a copy of the project, as in a trial of `dvc exp run --temp`."""
    return not project_home().samefile(".")


def entry_name(experiment: str) -> str:
    """Returns an experiment's name in `params.yaml`. For a point of a grid, that is the grid's name."""
    return experiment.partition(POINT_SEPARATOR)[0]


class Layout:
    """The paths of one data set in the project at `root`. A keyword argument puts that folder elsewhere."""

    def __init__(
        self,
        dataset: str,
        root: Path = Path(),
        *,
        plans: Path | None = None,
        reports: Path | None = None,
        cache: Path | None = None,
        checkpoints: Path | None = None,
    ) -> None:
        self.dataset = dataset
        self.data = root / "data" / dataset
        self.plans = plans or self.data / "plan"
        self.links = self.data / "links"
        self.imports = self.data / "imports"
        self.fetched = self.data / "fetched"
        self.studies = self.data / "studies.parquet"
        self.image_folder_note = self.data / "image_folder.txt"
        self.text = self.data / "text"
        self.vocabulary = self.text / "vocabulary.json"
        self.tokens = self.text / "tokens.parquet"
        self.manifests = self.data / "features"
        self.cache = cache or project_home() / "data" / "cache"
        self.checkpoints = checkpoints or self.data / "checkpoints"
        self.predictions = self.data / "predictions"
        self.scores = self.data / "scores"
        self.tracked_note = self.data / "tracked.txt"
        self.reports = reports or root / "reports" / dataset
        self.results = self.reports / "results.csv"
        self.gaps = self.reports / "gaps.csv"

    def run(self, experiment: str, seed: int) -> Path:
        """Returns the folder of a run. That of a grid's point lies inside the grid's."""
        name, _, point = experiment.partition(POINT_SEPARATOR)
        return self.data / "runs" / name / str(seed) / point

    @staticmethod
    def fold(run: Path, number: int) -> Path:
        """Returns the folder of the model that a run trained without the fold `number`."""
        return run / "folds" / str(number) / "model"

    def prediction(self, experiment: str, seed: int, split: str) -> Path:
        """Returns the file of the reports that a run generated for a split."""
        return self.predictions / experiment / str(seed) / f"{split}.parquet"

    def stored_scores(self, experiment: str, seed: int, split: str) -> Path:
        """Returns the file in which the score stage keeps what it found for a run on a split."""
        return self.scores / experiment / str(seed) / f"{split}.safetensors"

    def decode_settings(self, experiment: str, seed: int) -> Path:
        """Returns the file of the `decode` settings that a run's predictions were made with."""
        return self.predictions / experiment / str(seed) / DECODE

    @property
    def training_data(self) -> tuple[Path, ...]:
        """The files that every run is trained on."""
        return self.studies, self.vocabulary, self.tokens

    def data_digest(self) -> str:
        """Returns the digest of `training_data`, which `run.json` stores as `data`."""
        return digest([file_digest(file) for file in self.training_data])

    def plan_file(self, name: str) -> Path:
        """Returns the path of a plan, such as `score` or `train/baseline`."""
        return self.plans / f"{name}.json"

    def read_plan(self, name: str, kind: type[Plan]) -> Plan:
        """Returns a plan, after checking that it has the keys of the TypedDict `kind`."""
        path = self.plan_file(name)
        if not path.is_file():
            raise MedreportError(f"There is no {path}. Check the name, and run `medreport stage plan` first.")
        plan = read_json(path)
        if missing := sorted(getattr(kind, "__required_keys__", set()) - plan.keys()):
            raise MedreportError(
                f"{path} lacks {', '.join(missing)}, so another version of medreport wrote it. "
                "Run `medreport stage plan` first."
            )
        return plan

    def read_hardware(self) -> dict[str, Any]:
        """Returns the `hardware` section of `params.yaml`. No stage reruns when it changes."""
        return self.read_plan("hardware", dict)
