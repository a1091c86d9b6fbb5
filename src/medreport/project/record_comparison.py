"""Compares the scores and claims of a reproduction with those of its record."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from medreport.data.tables import read_table
from medreport.errors import MedreportError
from medreport.metrics.clinical import CLASS_COUNT
from medreport.metrics.evaluation.left_out import LEFT_OUT
from medreport.metrics.evaluation.results import COLUMNS

TOLERANCE = 1e-6
_SCORE_VALUES = ["value", "low", "high"]
_SCORE_KEYS = [name for name in COLUMNS if name not in _SCORE_VALUES]
_CLAIM_VALUES = ["gap", "low", "high"]
_CLAIM_KEYS = ["a", "b", "metric", "table", "split", "protocol", "subset", "class"]
_MAIN_METRICS = ("bleu4", "cider", "clinical_f1_macro")  # Of the scores that differ, only these are listed.
# This finds the version of the rule labeller in a signature. The rules improve from release to release.
_RULES_VERSION = r"(?<=labeller:)(rules-[\w-]+)"


class Agreement(NamedTuple):
    """Whether a reproduction equals its record, and a message that says how far."""

    equal: bool
    message: str

    def with_note(self, note: str) -> "Agreement":
        """Returns the same agreement, with one more line in its message."""
        return Agreement(self.equal, f"{self.message}\n{note}")


def compare_results(recorded: pd.DataFrame, new: pd.DataFrame, *, partial: bool = False) -> Agreement:
    """Compares two results tables. In a `partial` reproduction, `new` lacks some of the experiments."""
    # A record without class counts averages a subset's macro F1 over all classes, not over the subset's own.
    lacks_class_counts = CLASS_COUNT in set(new["metric"]) - set(recorded["metric"])
    if lacks_class_counts and _is_subset_macro_f1(recorded).any():
        recorded, new = (table[~_is_subset_macro_f1(table)] for table in (recorded, new))
        agreement = compare_results(recorded, new, partial=partial)
        return agreement.with_note(
            "The subsets' macro F1 was not compared: the record's is over all classes."
        )

    not_scores = [LEFT_OUT, CLASS_COUNT]
    if "length_ratio" not in set(recorded["metric"]):  # An earlier release did not score it.
        not_scores.append("length_ratio")
    recorded, new = (table[~table["metric"].isin(not_scores)] for table in (recorded, new))
    if partial:
        recorded = recorded[recorded["experiment"].isin(new["experiment"])]
        if not new["metric"].str.endswith("_p_vs_baseline").any():
            recorded = recorded[~recorded["metric"].str.endswith("_p_vs_baseline")]

    recorded_rules, new_rules = _rules_versions(recorded), _rules_versions(new)
    if recorded_rules and new_rules and recorded_rules != new_rules:
        agreement = _compare_scores(_without_rules_version(recorded), _without_rules_version(new))
        return agreement.with_note(
            f"The record's labeller is {min(recorded_rules)}, and today's {min(new_rules)}."
        )
    return _compare_scores(recorded, new)


def compare_claims(recorded: Path, new: Path) -> Agreement:
    """Compares two `claims.csv`. The message lists the verdicts that changed."""
    both = _read_claims(recorded).merge(_read_claims(new), how="outer", on=_CLAIM_KEYS, suffixes=("", "_now"))
    both = both.dropna(subset=["gap", "gap_now"], how="all")
    verdict_changed = both["verdict"] != both["verdict_now"]
    gap_changed = ~_is_unchanged(both, _CLAIM_VALUES, rtol=1e-4)  # claims.csv keeps six digits.
    if not (verdict_changed | gap_changed).any():
        return Agreement(
            True, f"With these runs, the record's {len(both)} gaps and verdicts come out the same."
        )
    lines = [
        f"With these runs, {gap_changed.sum()} of {len(both)} gaps differ, "
        f"and {verdict_changed.sum()} verdicts."
    ]
    if verdict_changed.any():
        columns = ["a", "b", "metric", "gap", "verdict", "gap_now", "verdict_now"]
        lines.append(both.loc[verdict_changed, columns].round(3).to_string(index=False))
    return Agreement(False, "\n".join(lines))


def _compare_scores(recorded: pd.DataFrame, new: pd.DataFrame) -> Agreement:
    """Compares every row of two results tables, after checking that they have the same signatures."""
    if unknown_signatures := set(new["signature"]) - set(recorded["signature"]):
        signatures = "\n  ".join(sorted(set(recorded["signature"])))
        return Agreement(
            False,
            f"Other studies or rules were scored:\n  {min(unknown_signatures)}\n"
            f"The record has:\n  {signatures}",
        )

    both = recorded.merge(new, how="outer", on=_SCORE_KEYS, suffixes=("", "_now"), indicator=True)
    in_both = both["_merge"] == "both"
    differs = in_both & ~_is_unchanged(both, _SCORE_VALUES)
    if in_both.all() and not differs.any():
        run_count = len(new[["experiment", "seed"]].drop_duplicates())
        runs = "1 run" if run_count == 1 else f"{run_count} runs"
        return Agreement(True, f"All {len(both):,} scores of {runs} equal the record's.")

    lines = [f"{differs.sum():,} of {in_both.sum():,} scores differ from the record's."]
    if not in_both.all():
        lines.append(f"{(~in_both).sum():,} more are in one table only.")
    return Agreement(False, "\n".join(lines + _list_main_scores(both[differs])))


def _list_main_scores(differing: pd.DataFrame) -> list[str]:
    """Returns lines that show the main ones of these scores beside the record's intervals."""
    rows = differing[differing["metric"].isin(_MAIN_METRICS) & (differing["subset"] == "all")]
    rows = rows.drop_duplicates(["experiment", "seed", "split", "metric", "value", "value_now"])
    if rows.empty:
        return []
    columns = ["experiment", "seed", "split", "protocol", "metric", "value", "low", "high", "value_now"]
    inside = rows["value_now"].between(rows["low"], rows["high"]).sum()
    return [
        rows[columns].round(3).to_string(index=False),
        f"Of these {len(rows)}, {inside} lie within the record's 95% intervals.",
    ]


def _is_subset_macro_f1(results: pd.DataFrame) -> pd.Series:
    return (results["subset"] != "all") & results["metric"].str.startswith("clinical_f1_macro")


def _rules_versions(results: pd.DataFrame) -> set[str]:
    """Returns the versions of the rule labeller that the signatures name."""
    return set(results["signature"].str.extract(_RULES_VERSION)[0].dropna())


def _without_rules_version(results: pd.DataFrame) -> pd.DataFrame:
    return results.assign(signature=results["signature"].str.replace(_RULES_VERSION, "", regex=True))


def _read_claims(path: Path) -> pd.DataFrame:
    """Reads the columns of a `claims.csv` that are compared."""
    columns = [*_CLAIM_KEYS, *_CLAIM_VALUES, "verdict"]
    table = read_table(path, expect=[[name] for name in columns])
    try:
        return table[columns].assign(**table[_CLAIM_VALUES].replace("", "nan").astype(float))
    except (KeyError, ValueError) as error:
        raise MedreportError(f"{path} is not as medreport wrote it ({error}).") from None


def _is_unchanged(both: pd.DataFrame, columns: list[str], rtol: float = 0) -> np.ndarray:
    """Returns, for each row of a merged table, whether `columns` equal their twins that end in `_now`."""
    new = both[[f"{name}_now" for name in columns]]
    return np.asarray(np.isclose(both[columns], new, rtol=rtol, atol=TOLERANCE, equal_nan=True).all(axis=1))
