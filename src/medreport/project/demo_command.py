"""The work of `medreport demo`: a first project, trained on the synthetic data, and one of its reports."""

from contextlib import chdir
from pathlib import Path

import pandas as pd

from medreport.data.studies import read_studies
from medreport.errors import MedreportError
from medreport.project.init import init_project
from medreport.project.layout import Layout
from medreport.project.params import read_params
from medreport.project.train_command import train_and_score

_DATASET = "demo"
_BASELINE, _MODEL = "constant", "grounded"


def run_demo(folder: Path) -> None:
    """Makes a project in `folder`, unless it is one, and prints its first scores and an example report."""
    if not (folder / "params.yaml").is_file():
        init_project(folder)
    with chdir(folder):
        params = read_params(Path("params.yaml"))
        if params.dataset != _DATASET or not {_BASELINE, _MODEL} <= params.experiments.keys():
            raise MedreportError(
                f"The project in {folder} does not train {_BASELINE} and {_MODEL} on the demo data set. "
                "Name a new folder, as in `medreport demo DIR`."
            )
        print(f"The project is in {folder}, and the paths below start there.", flush=True)
        train_and_score([_BASELINE, _MODEL])
        print(_describe_example(Layout(_DATASET), params.seeds_of(_MODEL)[0]))


def _describe_example(layout: Layout, seed: int) -> str:
    """Returns the reference and the generated report of the first validation study that has a finding."""
    studies = read_studies(layout.studies).set_index("id")[["images", "normal"]]
    reports = pd.read_parquet(layout.prediction(_MODEL, seed, "val")).join(studies, on="id")
    example = reports.sort_values("normal", kind="stable").iloc[0]
    return (
        "\nA synthetic validation study:\n"
        f"  Image:      {Path(example['images'][0]).relative_to(Path.cwd())}\n"
        f"  Reference:  {example['reference'][0]}\n"
        f"  Generated:  {example['prediction']}\n"
        f"  Model:      {layout.run(_MODEL, seed) / 'model'}"
    )
