"""Trains some of a project's experiments through DVC, and scores just those, outside the test split."""

import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from medreport.errors import MedreportError
from medreport.project.layout import CV, POINT, Layout
from medreport.project.params import read_params
from medreport.project.progress import ONLY
from medreport.project.schema import Params
from medreport.project.stages import predict, score, tables
from medreport.settings import unknown


class _Narrowed(Layout):
    """The project's own runs and predictions, with plans that know `names` alone, and reports apart."""

    def __init__(self, dataset: str, names: Sequence[str]) -> None:
        super().__init__(dataset)
        self.names, self.reports = names, self.reports / "alone"
        self.results = self.reports / self.results.name

    def plan(self, stage: str) -> dict[str, Any]:
        plan = super().plan(stage)
        if "seeds" not in plan:
            return plan
        splits = super().plan("score")["splits_of"]
        kept = [name for name in plan["seeds"] if name.partition(POINT)[0] in self.names]
        return plan | {
            "seeds": {name: plan["seeds"][name] for name in kept},
            "splits_of": {name: ["val", *[CV] * (CV in splits[name])] for name in kept},
            "rows": [row for row in plan.get("rows", ()) if row["name"] in kept],
            "claims": [
                claim | {"split": CV if claim["split"] == CV else "val"}
                for claim in plan.get("claims", ())
                if {claim["a"], *([claim["b"]] if isinstance(claim["b"], str) else claim["b"])} <= {*kept}
            ],
            "tables": plan.get("tables", {}) | {"split": None},
        }


def train_alone(names: Sequence[str]) -> None:
    params = read_params(Path("params.yaml"))
    known = dict.fromkeys(name.partition(POINT)[0] for name in params.experiments)
    for name in names:
        if name not in known:
            raise unknown("experiment", name, known)
    stages = [f"check@{params.dataset}", *(stage for name in names for stage in _stages(params, name))]
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])  # for `medreport`
    command = [sys.executable, "-m", "dvc", "repro", *dict.fromkeys(stages)]
    if subprocess.run(
        command, env=os.environ | {"PATH": path, ONLY: " ".join(names)}, stdout=sys.stderr
    ).returncode:
        raise MedreportError("A stage failed, and says why above. What had finished is kept.")
    layout = _Narrowed(params.dataset, names)
    predict.run(layout)
    score.run(layout)
    tables.draw(layout, "all_experiments")


def _stages(params: Params, name: str) -> list[str]:
    """As `dvc.yaml` names them."""
    places = {run.name: place for place, run in enumerate(params.continued)}
    if name in places:
        return [f"continue@{params.dataset}-run{places[name]}-{seed}" for seed in params.seeds]
    return [
        f"{'train' if seed in params.seeds else 'repeat'}@{params.dataset}-{name}-{seed}"
        for seed in params.seeds_of(name)
    ]
