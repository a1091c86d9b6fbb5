"""Prints a project's clinical F1 on IU X-Ray against MeSH terms, beside that of a plain linear probe.

python benchmarks/iu_findings.py data/reproduction [--split val]
"""

import argparse
import re
import sys
from contextlib import chdir
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from labeller_agreement import MESH

from medreport.data.samples import select
from medreport.errors import MedreportError
from medreport.methods.grounded.probe import thresholds
from medreport.metrics.clinical import clinical_scores
from medreport.metrics.labels import get_labels
from medreport.nn.ridge import held_out, ridge
from medreport.nn.speed import speed_up
from medreport.nn.vision import Vision
from medreport.project.layout import Layout
from medreport.project.params import read_params
from medreport.training.inputs import loader, read_encoded

PENALTY, FOLDS = 4.0, 10


def linear_probe(features: torch.Tensor, truth: torch.Tensor, train: np.ndarray) -> np.ndarray:
    """Ridge regression, with each class cut where its cross-validated F1 on the training studies is best."""
    x = features - features[train].mean(0)
    x /= x[train].square().sum(1).mean().sqrt()
    scores = held_out(x[train], truth[train], PENALTY, torch.arange(train.sum()) % FOLDS)
    weight, bias = ridge(x[train], truth[train], PENALTY)
    return (x @ weight + bias >= thresholds(truth[train], scores, torch.tensor(0))).numpy()


def f1(truth: np.ndarray, predicted: np.ndarray) -> list[float]:
    scores = clinical_scores(truth, predicted, list(MESH), np.ones((1, len(truth))))
    return [scores[f"clinical_f1_{mean}", ""][0] for mean in ("macro", "micro")]


def report(split: str) -> None:
    params = read_params(Path("params.yaml"))
    layout, label = Layout(params.dataset), get_labels("rules")
    studies = read_encoded(layout.studies, layout.tokens)
    if "mesh" not in studies:
        raise MedreportError("The studies have no MeSH terms. Ingest IU X-Ray's Kaggle or Open-i form.")
    studies = studies[studies["split"].isin(["train", split])]
    train = (studies["split"] == "train").to_numpy(copy=True)
    truth = label([reports[0] for reports in studies["reports"]])
    terms = [[term.strip().lower() for term in cell.split(";")] for cell in studies["mesh"][~train]]
    mesh = np.array([[any(re.match(p, term) for term in each) for p in MESH.values()] for each in terms])

    vision = speed_up(Vision(params.recipe(next(iter(params.experiments))).trunk, {}))
    batches = loader(vision, select(studies, "first", training=False), layout.cache, 256, augment=False)
    features = torch.cat([vision(batch.images).mean(1) for batch in batches.in_order()])
    said = {
        "true reports": [truth[~train]],
        "linear probe": [linear_probe(features, torch.from_numpy(truth).float(), train)[~train]],
    }
    for name in params.experiments:
        tables = (pd.read_parquet(layout.prediction(name, seed, split)) for seed in params.seeds_of(name))
        said[f"`{name}`"] = [
            label(list(t.set_index("id")["prediction"][studies["id"][~train]])) for t in tables
        ]

    print("| | Labeller, macro | Labeller, micro | MeSH, macro | MeSH, micro |\n|---|--:|--:|--:|--:|")
    for name, seeds in said.items():
        means = np.mean([f1(truth[~train], each) + f1(mesh, each) for each in seeds], axis=0)
        print(f"| {name} | {' | '.join(f'{value:.3f}' for value in means)} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("project", type=Path, help="a project whose runs are scored on that split")
    parser.add_argument("--split", choices=("val", "test"), default="test")
    args = parser.parse_args()
    try:
        with chdir(args.project):
            report(args.split)
    except (MedreportError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
