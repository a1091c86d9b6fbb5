"""Prints a project's clinical F1 on IU X-Ray against MeSH terms, beside that of a plain linear probe.

python benchmarks/iu_findings.py PROJECT [--split val]

With `--split cv`, the project must set `folds`.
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

from medreport.data.loader import make_samples
from medreport.data.sentences import split_sentences
from medreport.errors import MedreportError
from medreport.metrics.clinical import clinical_scores
from medreport.metrics.labelling.rules.incidental import INCIDENTAL_FINDINGS, incidental_findings
from medreport.metrics.labels import get_labels
from medreport.nn.ridge import ridge
from medreport.nn.speed import speed_up
from medreport.nn.vision import Vision
from medreport.project.layout import CV_SPLIT, Layout
from medreport.project.params import read_params
from medreport.training.loaders import make_cached_loader, read_tokenised_studies

PENALTY = 4.0
FOLDS = 10
# These MeSH terms are the findings that CheXpert's classes lack, in the order of `INCIDENTAL_FINDINGS`.
INCIDENTAL_MESH = (
    r"(spine|\w+ vertebrae)/.*degenerative|spondylosis|osteophyte|hyperostosis",
    r"(calcified )?granuloma",
    r"lung/.*hyperdistention",
    r"lung/.*hypoinflation",
    r"aorta[^/]*/.*tortuous",
    r"scoliosis",
)
COLUMNS = (
    "Labeller, macro", "Labeller, micro", "MeSH, macro", "MeSH, micro", "Labeller, macro, hedged",
    "MeSH, macro, hedged", "Stated", "Of those, stated or suspected by the reference", "Stated by it",
)  # fmt: skip


def linear_probe(features: torch.Tensor, truth: torch.Tensor, train: np.ndarray) -> np.ndarray:
    """Returns (studies, classes) predictions of a ridge regression that is fitted to the `train` rows."""
    x = features - features[train].mean(0)
    x /= x[train].square().sum(1).mean().sqrt()
    thresholds = best_f1_thresholds(truth[train], cross_validated_scores(x[train], truth[train]))
    weight, bias = ridge(x[train], truth[train], PENALTY)
    return (x @ weight + bias >= thresholds).numpy()


def cross_validated_scores(x: torch.Tensor, truth: torch.Tensor) -> torch.Tensor:
    """Returns each row's scores from a regression that was fitted without its fold."""
    folds = torch.arange(len(x)) % FOLDS
    scores = torch.zeros_like(truth)
    for fold in folds.unique():
        held_out = folds == fold
        weight, bias = ridge(x[~held_out], truth[~held_out], PENALTY)
        scores[held_out] = x[held_out] @ weight + bias
    return scores


def best_f1_thresholds(truth: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
    """Returns the threshold with the best F1 for each class, or one out of reach for a class with no case."""
    ranked, order = scores.sort(dim=0, descending=True, stable=True)
    flagged = torch.arange(1, len(truth) + 1)[:, None]
    f1 = 2 * truth.gather(0, order).cumsum(0) / (truth.sum(0) + flagged)
    best, index = f1.max(0, keepdim=True)
    midpoints = (ranked + torch.cat([ranked[1:], ranked[-1:]])) / 2
    return torch.where(best > 0, midpoints.gather(0, index), ranked[:1] + 1)[0]


def macro_and_micro_f1(truth: np.ndarray, predicted: np.ndarray) -> list[float]:
    """Returns the two clinical F1 scores of (studies, classes) predictions."""
    scores = clinical_scores(truth, predicted, list(MESH), np.ones((1, len(truth))))
    return [scores[f"clinical_f1_{mean}", ""][0] for mean in ("macro", "micro")]


def incidental_f1(truth: np.ndarray, reports: list[str]) -> list[float]:
    """Returns each incidental finding's F1, their mean, and the mean without sentences that say "may"."""
    unhedged = [
        " ".join(text for text in split_sentences(report) if " may " not in text) for report in reports
    ]
    weights = np.ones((1, len(truth)))
    scores, plain = (
        clinical_scores(truth, incidental_findings(texts), INCIDENTAL_FINDINGS, weights)
        for texts in (reports, unhedged)
    )
    by_class = [scores["clinical_f1", name][0] for name in INCIDENTAL_FINDINGS]
    return [*by_class, scores["clinical_f1_macro", ""][0], plain["clinical_f1_macro", ""][0]]


def print_table(split: str) -> None:
    """Prints two Markdown tables for the project in the working directory, with the mean over seeds."""
    params = read_params(Path("params.yaml"))
    layout = Layout(params.dataset)
    label = get_labels("rules")
    studies = read_tokenised_studies(layout.studies, layout.tokens)
    if "mesh" not in studies:
        raise MedreportError("The studies have no MeSH terms. Ingest IU X-Ray's Kaggle or Open-i form.")
    scored = studies[studies["split"].isin(["train", "val"] if split == CV_SPLIT else [split])]
    references = [reports[0] for reports in scored["reports"]]
    study_terms = [[term.strip().lower() for term in cell.split(";")] for cell in scored["mesh"]]
    mesh, incidental_mesh = (
        np.array(
            [
                [any(re.match(pattern, term) for term in terms) for pattern in patterns]
                for terms in study_terms
            ]
        )
        for patterns in (MESH.values(), INCIDENTAL_MESH)
    )
    truth = label(references)
    hedged_truth = label.hedged(references)

    def row(stated: np.ndarray, hedged: np.ndarray) -> list[float]:
        """Returns the `COLUMNS`, given the findings that reports state, and those they state or suspect."""
        findings = stated[:, 1:]  # The first class is No Finding.
        precisions = [
            labels[:, 1:][findings].mean() if findings.any() else np.nan for labels in (hedged_truth, truth)
        ]
        return [
            *macro_and_micro_f1(truth, stated),
            *macro_and_micro_f1(mesh, stated),
            macro_and_micro_f1(hedged_truth, hedged)[0],
            macro_and_micro_f1(mesh, hedged)[0],
            findings.sum(),
            *precisions,
        ]

    rows = {"true reports": [row(truth, hedged_truth)]}
    if split != CV_SPLIT:
        studies = studies[studies["split"].isin(["train", split])]
        vision = speed_up(Vision(params.run_config(next(iter(params.experiments))).trunk, {}))
        batches = make_cached_loader(
            vision, make_samples(studies, "first", training=False), layout.cache, 256, augment=False
        )
        features = torch.cat([vision(batch.images).mean(1) for batch in batches.in_order()])
        labels = torch.from_numpy(label([reports[0] for reports in studies["reports"]])).float()
        train = (studies["split"] == "train").to_numpy(copy=True)
        predicted = linear_probe(features, labels, train)[~train]
        rows["linear probe"] = [row(predicted, predicted)]
    incidental_rows = {"true reports": [incidental_f1(incidental_mesh, references)]}
    for name in params.experiments:
        tables = (pd.read_parquet(layout.prediction(name, seed, split)) for seed in params.seeds_of(name))
        generated = [list(table.set_index("id")["prediction"][scored["id"]]) for table in tables]
        incidental_rows[f"`{name}`"] = [incidental_f1(incidental_mesh, texts) for texts in generated]
        rows[f"`{name}`"] = [row(label(texts), label.hedged(texts)) for texts in generated]

    print(f"| | {' | '.join(COLUMNS)} |\n|---|{'--:|' * len(COLUMNS)}")
    formats = [".0f" if column == "Stated" else ".3f" for column in COLUMNS]
    for name, seeds in rows.items():
        cells = map(format, np.mean(seeds, axis=0), formats)
        print(f"| {name} | {' | '.join(cells)} |")

    print(f"\n| F1 against MeSH | {' | '.join(INCIDENTAL_FINDINGS)} | Mean | Mean, without hedges |")
    print(f"|---|{'--:|' * (len(INCIDENTAL_FINDINGS) + 2)}")
    for name, seeds in incidental_rows.items():
        print(f"| {name} | {' | '.join(f'{value:.3f}' for value in np.mean(seeds, axis=0))} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("project", type=Path, help="a project whose runs are scored on that split")
    parser.add_argument("--split", choices=("val", "test", CV_SPLIT), default="test")
    args = parser.parse_args()
    try:
        with chdir(args.project):
            print_table(args.split)
    except (MedreportError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
