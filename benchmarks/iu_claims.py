"""Prints the tables of docs/reproduction.md: scores beside the published ones, and a verdict on each claim.

python benchmarks/iu_claims.py data/reproduction
"""

import argparse
import sys
from contextlib import chdir
from functools import cache
from importlib.resources import files
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from medreport.data.studies import read_studies
from medreport.errors import MedreportError
from medreport.metrics.clinical import Clinical
from medreport.metrics.labels import get_labels
from medreport.metrics.prepared import Prepared, TrainingReports
from medreport.metrics.resampling import Resampler, interval
from medreport.metrics.results import read_results
from medreport.project.layout import Layout
from medreport.project.params import read_params
from medreport.reporting.published import EXPERIMENTS

LAYOUT = Layout("iu_xray")
SEEDED = ("baseline", "tailored_decoder", "alternative_training", "token_mixer", "jima")
MIXER_PEERS = ("r2gen", "cmn", "ratchet", "cmm_rl")
JIMA_PEERS = ("r2gen", "cmn", "wcl", "cmm_rl", "rrg", "timer")
TITLES = {
    "bleu1": "BLEU-1",
    "bleu4": "BLEU-4",
    "cider": "CIDEr",
    "clinical_f1_macro": "macro F1",
    "clinical_f1_micro": "micro F1",
    "exposure_bias_bleu4": "exposure bias",
    "token_f1_infrequent": "rare words' F1",
}


class Claim(NamedTuple):
    """That `higher` scores above the mean of `lower`. `table` holds the published gap, if one compares."""

    higher: str
    lower: tuple[str, ...]
    table: str = ""
    metric: str = "bleu4"
    subset: str = "all"


CLAIMS = {
    "Token-Mixer": [
        Claim("text_to_text", ("token_mixer",), "IV"),
        *(Claim(name, ("baseline",), "IV") for name in SEEDED[1:4]),
        *(Claim("token_mixer", (name,), "IV") for name in SEEDED[1:3]),
        *(
            Claim("token_mixer", (f"tm_{name}",), "V")
            for name in ("v_or_t", "v_plus_t", "mixed_only", "lambda_0", "lambda_100")
        ),
        Claim("token_mixer", MIXER_PEERS, "II"),
        Claim("tailored_decoder", ("token_mixer",), "IX", "exposure_bias_bleu4"),
    ],
    "JIMA": [
        Claim("jima", JIMA_PEERS, "2"),
        Claim("jima", JIMA_PEERS, "", "clinical_f1_micro"),
        *(Claim("jima", JIMA_PEERS, "3", "bleu4", subset) for subset in ("normal", "abnormal")),
        Claim("jima", JIMA_PEERS, "", "token_f1_infrequent"),
        Claim("jima", ("jima_no_task1",), "", "clinical_f1_micro"),
        Claim("jima", ("jima_no_task2",), "5", "bleu1"),
        Claim("jima", ("jima_no_task3",), "5"),
    ],
    "Ours": [
        Claim("grounded", (name,), "", metric)
        for name in ("constant_of_all", "token_mixer")
        for metric in ("bleu4", "cider", "clinical_f1_macro")
    ],
}


@cache
def published(table: str, metric: str, subset: str = "all") -> dict[str, float]:
    rows = pd.read_csv(files("medreport.reporting") / "published.csv", dtype={"table": str})
    tables = ["IV", "V"] if table == "V" else [table]  # Table V leaves its reference row to Table IV
    rows = rows[rows["table"].isin(tables) & (rows["metric"] == metric) & (rows["subset"] == subset)]
    rows = rows[(rows["dataset"] == LAYOUT.dataset) & rows["method"].isin(list(EXPERIMENTS))]
    return dict(zip(rows["method"].map(EXPERIMENTS), rows["value"], strict=True))


class Draws:
    """Scores under the `r2gen` protocol on the same resamples of the test studies, for every run."""

    def __init__(self) -> None:
        params, studies = read_params(Path("params.yaml")), read_studies(LAYOUT.studies)
        test = studies[studies["split"] == "test"].sort_values("id")
        self.normal = test["normal"].to_numpy(dtype=bool)
        self.runs = {
            name: [
                pd.read_parquet(LAYOUT.prediction(name, seed, "test")).sort_values("id")
                for seed in params.seeds_of(name)
            ]
            for name in params.experiments
        }
        tables = list(chain(*self.runs.values()))
        written = [text for table in tables for text in table["prediction"]]
        forced = [text for table in tables for text in table.get("teacher_forced", ())]
        taught = list(chain(*studies.loc[studies["split"] == "train", "reports"]))
        training = TrainingReports(taught, params.data.max_length, params.data.min_count)
        references = [list(each) for each in test["reports"]]
        prepared = Prepared(training.protocol("r2gen"), references, written + forced, training)
        self.measures = {name[:4]: prepared.language(name) for name in ("bleu", "cider", "token_f1")}
        self.measures["clin"] = prepared.measure(Clinical(labels=get_labels("rules")))
        self.resampler = Resampler(params.scoring.resamples, params.scoring.seed)

    def of(self, name: str, metric: str, subset: str) -> np.ndarray:
        """Seeds × draws. Draw 0 is the score itself."""
        return np.array([self._run(table, metric, subset) for table in self.runs[name]])

    def _run(self, table: pd.DataFrame, metric: str, subset: str, column: str = "prediction") -> np.ndarray:
        if metric == "exposure_bias_bleu4":
            return 1 - self._run(table, "bleu4", subset) / self._run(table, "bleu4", subset, "teacher_forced")
        measure = self.measures[metric[:4]]
        statistics = measure.statistics(list(table[column]))
        if subset != "all":
            statistics = statistics[self.normal == (subset == "normal")]
        key = (metric, "top 1/8" if metric.startswith("token") else "")
        return self.resampler.bootstrap(measure.formula, statistics)[key]


def verdict(claim: Claim, theirs: float | None, draws: Draws) -> tuple[str, str]:
    """The interval is the paired bootstrap's, widened by the spread over seeds of the papers' models."""
    if not {claim.higher, *claim.lower} <= draws.runs.keys():
        return "", "not run"
    higher, *lower = (draws.of(name, claim.metric, claim.subset) for name in (claim.higher, *claim.lower))
    gaps = higher.mean(0) - np.mean([each.mean(0) for each in lower], axis=0)
    variance = np.mean([draws.of(name, claim.metric, claim.subset)[:, 0].var(ddof=1) for name in SEEDED])
    variance *= 1 / len(higher) + sum(1 / len(each) for each in lower) / len(lower) ** 2
    gap, by_seeds = gaps[0], 1.96 * np.sqrt(variance)
    below, above = (np.hypot(end - gap, by_seeds) for end in interval(gaps))
    low, high = gap - below, gap + above
    word = "held" if low > 0 else "reversed" if high < 0 else "undecided"
    if word == "undecided" and theirs is not None and high < theirs:
        word = "did not hold"
    return f"{gap:+.3f} ({low:+.3f} to {high:+.3f})", word


def claim_row(claim: Claim, draws: Draws) -> list[str]:
    theirs = None
    if claim.table:
        figures = published(claim.table, claim.metric, claim.subset)
        theirs = figures[claim.higher] - np.mean([figures[name] for name in claim.lower])
    others = f"`{claim.lower[0]}`" if len(claim.lower) == 1 else f"the mean of its {len(claim.lower)} peers"
    return [
        f"`{claim.higher}` above {others}",
        TITLES[claim.metric] + ("" if claim.subset == "all" else f", {claim.subset}"),
        "" if theirs is None else f"{theirs:+.3f}",
        *verdict(claim, theirs, draws),
    ]


def score_row(name: str, results: pd.DataFrame, tables: list[str]) -> list[str]:
    own = results[results["experiment"] == name].groupby("metric")["value"]

    def ours(metric: str, spread: bool = False) -> str:
        values = own.get_group(metric)
        return f"{values.mean():.3f}" + (f" ± {values.std():.3f}" if spread and len(values) > 1 else "")

    def theirs(metric: str) -> str:
        return " / ".join(f"{found[name]:.3f}" for t in tables if name in (found := published(t, metric)))

    p = own.get_group("cider_p_vs_shuffled").max()
    language = [ours("bleu4", True), theirs("bleu4"), ours("meteor"), ours("rouge_l"), ours("cider", True)]
    checks = [f"{ours('cider_shuffled')} ({p:.3f})", ours("clinical_f1_macro"), ours("distinct")]
    return [f"`{name}`", *language, theirs("cider"), *checks]


def print_table(title: str, head: str, rows: list[list[str]]) -> None:
    print(f"\n{title}\n\n| {head} |\n|---|{'--:|' * head.count('|')}")
    for row in rows:
        print(f"| {' | '.join(row)} |")


def report() -> None:
    params, results = read_params(Path("params.yaml")), read_results(LAYOUT.results)
    results = results.query("split == 'test' and protocol == 'r2gen' and subset == 'all'")
    head = "| BLEU-4 | Published | METEOR | ROUGE-L | CIDEr | Published | Shuffled (p) | Macro F1 | Distinct"
    groups = {
        "floors": [],
        "ours": [],
        "table4": ["IV"],
        "table5": ["V"],
        "jima": ["5"],
        "peers": ["II", "2"],
    }
    for group, tables in groups.items():
        names = [name for name, each in params.experiments.items() if each.tables[:1] == (group,)]
        if names:
            print_table(group, head, [score_row(name, results, tables) for name in names])
    if few := [name for name in SEEDED if name not in params.experiments or len(params.seeds_of(name)) < 2]:
        raise MedreportError(f"The verdicts need two or more seeds of {', '.join(few)}.")
    draws = Draws()
    for paper, claims in CLAIMS.items():
        head = "Claim | In | Published gap | Gap here (95%) | Verdict"
        print_table(paper, head, [claim_row(claim, draws) for claim in claims])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("project", type=Path, help="where `python -m pipeline reproduce` has finished")
    try:
        with chdir(parser.parse_args().project):
            report()
    except (MedreportError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
