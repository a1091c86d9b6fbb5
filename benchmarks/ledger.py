"""Measures each cause of the gap between our BLEU-4 on IU X-Ray and Token-Mixer's published one.

    python benchmarks/ledger.py reports/iu_xray_paper/ledger.csv data/small data/paper

The projects are those that `keep_epochs.py` has filled. One step keeps the epoch that is best on the TEST
split, as the authors' trainer does. That measures their procedure: no model or other table may come from it.
The reports are stored beside the epochs' weights, so the command resumes if it is run again.
"""

import argparse
import math
from collections.abc import Iterator
from contextlib import chdir
from dataclasses import replace
from pathlib import Path

import pandas as pd
import torch
from safetensors.torch import load_file

import medreport
from medreport.data.sentences import sentence_case
from medreport.decoding.config import Search
from medreport.files import read_json, write_json, write_text
from medreport.nn.checkpoint_names import from_stored
from medreport.project.layout import Layout
from medreport.project.params import read_params
from medreport.training.decode_fitting import fit_length_bonus
from medreport.training.loaders import make_model_loader, read_tokenised_studies
from medreport.training.model_folder import load_model

PUBLISHED = {"baseline": 0.153, "token_mixer": 0.187}  # Table IV of Yang et al. (2024)
AUTHORS_SEARCH = Search(beam=3, length_penalty=0.0)
SCORES = ["bleu4", "length_ratio", "distinct", "finding_f1"]
STEPS = (
    "The epoch with the best validation nll",
    "The same epoch, with the authors' search",
    "The epoch with the best validation BLEU-4",
    "The epoch with the best test BLEU-4",
    "A search whose lengths match",
    "What remains: the published score",
)


class Run:
    """One experiment at one seed, in the project of the working folder."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.history = pd.read_csv(folder / "history.csv", index_col="epoch")
        self.model, self.config = load_model(folder / "model")
        self.layout = Layout("iu_xray")
        self.studies = dict(
            iter(read_tokenised_studies(self.layout.studies, self.layout.tokens).groupby("split"))
        )

    def loader(self, split: str):
        views = self.config.train.views
        return make_model_loader(
            self.model, self.studies[split], views, self.layout.cache, 128, training=False
        )

    def load_epoch(self, epoch: int) -> None:
        weights = from_stored(self.model, load_file(self.folder / f"{epoch}.safetensors"))
        assert not self.model.load_state_dict(weights, strict=False).unexpected_keys

    @torch.no_grad()
    def reports(self, epoch: int, split: str, search: Search) -> list[str]:
        """Returns what an epoch's weights write. A length bonus of `auto` is fitted on validation."""
        file = self.folder / f"{epoch}-{split}-{search.length_penalty}-{search.length_bonus}.json"
        if not file.exists():
            self.load_epoch(epoch)
            if search.length_bonus == "auto":
                search = replace(
                    search, length_bonus=fit_length_bonus(self.model, self.loader("val"), search)
                )
            batches = self.loader(split).in_order()
            write_json(file, [report.text for batch in batches for report in self.model.write(batch, search)])
        return read_json(file)

    def score(self, epoch: int, split: str, search: Search, metrics: str) -> dict[str, float]:
        references, training = (list(self.studies[name]["reports"].str[0]) for name in (split, "train"))
        reports = list(map(sentence_case, self.reports(epoch, split, search)))
        return medreport.score(reports, references, metrics=metrics, protocol="r2gen", train=training)

    def best_epoch(self, split: str) -> int:
        """Returns the epoch with the best BLEU-4 on a split, by the authors' search and protocol."""
        train = self.config.train
        if split == "val" and (train.select, train.select_protocol, train.search) == (
            "bleu4",
            "r2gen",
            AUTHORS_SEARCH,
        ):
            return self.history["val_bleu4"].idxmax()  # Training has measured it already.
        return max(
            self.history.index, key=lambda epoch: self.score(epoch, split, AUTHORS_SEARCH, "bleu")["bleu4"]
        )

    def steps(self) -> Iterator[tuple[str, int, Search]]:
        """Yields each step that this run can measure, with its epoch and its search."""
        if "val_nll" in self.history:  # Only the record at `small` size selects by it.
            yield STEPS[0], self.history["val_nll"].idxmin(), self.config.train.search
            yield STEPS[1], self.history["val_nll"].idxmin(), AUTHORS_SEARCH
        best_on_validation = self.best_epoch("val")
        yield STEPS[2], best_on_validation, AUTHORS_SEARCH
        yield STEPS[3], self.best_epoch("test"), AUTHORS_SEARCH
        yield STEPS[4], best_on_validation, replace(AUTHORS_SEARCH, length_bonus="auto")


def measure(project: Path) -> Iterator[dict]:
    """Yields a row for each step of each run of a project."""
    with chdir(project):
        size = read_params(Path("params.yaml")).size
        for history in sorted(Path("epochs").glob("*/*/history.csv")):
            run = Run(history.parent)
            for step, epoch, search in run.steps():
                scores = run.score(epoch, "test", search, "bleu,finding_f1")
                row = {"step": step, "size": size, "experiment": history.parents[1].name, "epoch": epoch}
                yield row | {name: scores.get(name, math.nan) for name in SCORES}  # One may be left out.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("projects", type=Path, nargs="+")
    options = parser.parse_args()
    torch.set_num_threads(1)  # as in the records

    runs = pd.DataFrame([row for project in options.projects for row in measure(project)])
    ledger = runs.groupby(["step", "size", "experiment"], sort=False, as_index=False).agg(
        **{name: (name, "mean") for name in SCORES},
        bleu4_deviation=("bleu4", "std"),
        epochs=("epoch", lambda epochs: " ".join(map(str, epochs))),  # that of each seed
    )
    published = [{"step": STEPS[-1], "experiment": name, "bleu4": value} for name, value in PUBLISHED.items()]
    ledger = pd.concat([ledger, pd.DataFrame(published)])
    ledger = ledger.sort_values("step", key=lambda steps: steps.map(STEPS.index), kind="stable")
    write_text(options.out, ledger.to_csv(index=False, float_format="%.4f", lineterminator="\n"))
    print(ledger.to_markdown(index=False, floatfmt=".3f"))


if __name__ == "__main__":
    main()
