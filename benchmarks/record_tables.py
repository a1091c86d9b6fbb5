"""Prints a record's scores and claims in Markdown, as docs/reproduction.md has them.

python benchmarks/record_tables.py reports/iu_xray
"""

import sys
from pathlib import Path

import pandas as pd

from medreport.metrics.evaluation.results import read_results
from medreport.project.presets import read_values

LANGUAGE_COLUMNS = {
    "bleu4": "BLEU-4",
    "meteor": "METEOR",
    "rouge_l": "ROUGE-L",
    "cider": "CIDEr",
    "cider_shuffled": "CIDEr, shuffled",
    "rexrank_bleu2": "ReXrank BLEU-2",
    "rexrank_bertscore": "BERTScore",
}
FINDING_COLUMNS = {
    "finding_f1": "`finding_f1`",
    "false_findings": "`false_findings`",
    "clinical_f1_macro_hedged": "Macro F1, hedged",
    "finding_auc": "`finding_auc`",
    "distinct": "Distinct",
    "nll": "`nll`",
    "image_gain": "`image_gain`",
}


def mean_and_spread(values: pd.Series) -> str:
    return f"{values.mean():.3f}" + (f" ± {values.std():.3f}" if len(values) > 1 else "")


def score_table(results: pd.DataFrame, order: list[str], titles: dict[str, str]) -> pd.DataFrame:
    cells = results.groupby(["experiment", "metric"])["value"].agg(mean_and_spread).unstack()
    table = cells.reindex(index=order, columns=list(titles)).fillna("").rename(columns=titles)
    return table.rename(index="`{}`".format).rename_axis("Experiment")


def claim_tables(claims: pd.DataFrame) -> list[pd.DataFrame]:
    """Returns the papers' claims, with a column for each metric, and then ours, with a row for each."""
    claims = claims.assign(
        Claim="`" + claims["a"] + "` beats `" + claims["b"] + "`",
        Verdict=[f"{c.verdict}: {c.gap:+.3f} ({c.low:+.3f} to {c.high:+.3f})" for c in claims.itertuples()],
        Metric="`" + claims["metric"] + "`",
    )
    published = claims.groupby("Claim")["published"].first().dropna()
    is_published = claims["Claim"].isin(published.index)
    papers = claims[is_published].pivot_table("Verdict", "Claim", "Metric", aggfunc="first", sort=False)
    papers["Published gap in BLEU-4"] = published.map("{:+.3f}".format)
    return [papers.fillna(""), claims[~is_published].set_index("Claim")[["Metric", "Verdict"]]]


def main(record: Path) -> None:
    results = read_results(record / "results.csv").query("subset == 'all'")
    groups, recorded = read_values(record / "params.yaml")["record"], set(results["experiment"])
    order = [name for group in groups.values() for name in group["experiments"] if name in recorded]
    tables = [
        score_table(results.query("protocol == 'r2gen'"), order, LANGUAGE_COLUMNS),
        score_table(results.query("protocol == 'strict'"), order, FINDING_COLUMNS),
        *claim_tables(pd.read_csv(record / "claims.csv").dropna(subset="gap")),
    ]
    print("\n\n".join(table.to_markdown(disable_numparse=True) for table in tables))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
