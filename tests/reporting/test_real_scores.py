"""What scoring really writes, through results.csv and into the tables."""

import numpy as np
import pandas as pd
import pytest
from reporting.made_up import ROWS, Page, records, write

from medreport.data.demo import compose_report, sample_findings
from medreport.metrics.evaluation.claims import Design, Verdicts
from medreport.metrics.evaluation.comparisons import Pair, ScoredSplit, compare_pairs
from medreport.metrics.evaluation.config import ScoringConfig
from medreport.metrics.evaluation.results import ScoringSetup, read_results, score_splits, write_results
from medreport.metrics.objective import language_score

# The share of studies for which a pretend model describes the right findings.
SKILL = {
    "nearest_neighbour": 0.2, "text_to_text": 1, "baseline": 0.3, "token_mixer": 0.95, "tm_lambda_0": 0.5,
    "tm_lambda_50": 0.8, "tm_lambda_100": 0.4, "tm_cross_attention": 0.6, "jima": 0.7,
}  # fmt: skip


def synthetic_runs():
    random = np.random.default_rng(0)
    findings = [sample_findings(random) for _ in range(240)]
    studies = pd.DataFrame(
        {
            "id": [f"s{i:03}" for i in range(240)],
            "patient": [f"p{i // 2}" for i in range(240)],
            "split": ["train"] * 160 + ["test"] * 80,
            "images": [["image.png"]] * 240,
            "reports": [[compose_report(each, random)] for each in findings],
            "normal": pd.array([not each for each in findings], dtype="boolean"),
            "site": ["north", "south"] * 120,
        }
    )
    test = studies[160:]
    usual = pd.DataFrame({"id": test["id"], "reference": test["reports"], "cut_off": False})
    copies = [reports[0].lower() for reports in test["reports"]]

    def reports(skill):
        seen = [each if random.random() < skill else sample_findings(random) for each in findings[160:]]
        return [compose_report(each, random).lower() for each in seen]

    runs = {("constant", 0, "test"): usual.assign(prediction=compose_report([], random).lower())}
    for name, skill in SKILL.items():
        for seed in (0,) if name == "nearest_neighbour" else (0, 1):
            run = usual.assign(prediction=copies if skill == 1 else reports(skill))
            forced = copies if skill == 1 else reports(1)
            runs[name, seed, "test"] = (
                run if name == "nearest_neighbour" else run.assign(teacher_forced=forced)
            )
    return studies, runs


def test_real_scores_fill_every_column(tmp_path):
    studies, runs = synthetic_runs()
    scoring = ScoringConfig(
        metrics=("bleu", "rouge_l", "cider", "clinical", "token_f1"), resamples=200, by=("site",)
    )
    splits = ScoringSetup(studies, scoring, "rules", 60, 3, keep={"clinical_f1_micro"}).scorers(runs)
    write_results(score_splits(splits, scoring), tmp_path / "results.csv")
    pairs = [Pair("token_mixer", ("baseline",), "clinical_f1_micro")]
    test = splits["test"]
    scored = ScoredSplit(
        {protocol: test.signature(protocol) for protocol in scoring.protocols},
        test.subsets.patient_counts(),
        lambda name: {seed: draws for (experiment, seed), draws in test.draws.items() if experiment == name},
    )
    verdicts = Verdicts(compare_pairs({"test": scored}, scoring.protocols, pairs), Design())
    out = tmp_path / "tables"
    write(out, read_results(tmp_path / "results.csv"), ROWS, studies=studies, verdicts=verdicts)

    assert len(list(out.glob("*.csv"))) == 14
    for path in out.glob("*.csv"):
        lines = records(path)
        assert {column for column in lines[0] if not any(line[column] for line in lines)} == set(), path

    [line] = [line for line in records(out / "token_mixer_table4.csv") if line["experiment"] == "token_mixer"]
    ours = [runs["token_mixer", seed, "test"] for seed in (0, 1)]
    bleu = [language_score("bleu4", list(run["reference"]), list(run["prediction"])) for run in ours]
    assert float(line["bleu4"]) == pytest.approx(np.mean(bleu))
    page = Page(out / "token_mixer_table4.md")
    assert page.cell("Token-Mixer", "Clinical F1 micro").endswith("↑")
    assert page.cell("Token-Mixer", "Clinical F1 micro") in page.bold
    perfect = page.cell("Text-to-text (ceiling) (a)", "Clinical F1 macro").split()[0]
    assert f"even perfect reports have a macro F1 of {perfect}." in page.text
    assert "METEOR was not scored" in page.text
    assert "site=north (n = 40)" in Page(out / "jima_table3.md").text
