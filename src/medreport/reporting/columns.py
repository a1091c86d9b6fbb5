"""The sets of columns that the score tables are made of."""

from collections.abc import Sequence

from medreport.metrics.clinical import CLASS_COUNT
from medreport.metrics.registry import DEFAULT_METRICS, get_metric, headline_titles, shown_scores
from medreport.reporting.scores import Key
from medreport.reporting.table import Column

FREQUENT_DIVISORS = (8, 6, 4)  # JIMA counts the top 1/8, 1/6 or 1/4 of the vocabulary as frequent.

CIDER = Column("cider", "CIDEr")
DISTINCT = Column("distinct", "Distinct", "plain")
SANITY_COLUMNS = (Column("cider_shuffled", "Shuffled CIDEr", "plain"), DISTINCT)
_LENGTH = Column("length_ratio", "Length ratio", "plain")
DEFAULT_COLUMNS = tuple(
    _LENGTH if name == _LENGTH.key else Column(name, headline_titles(DEFAULT_METRICS)[name])
    for name in shown_scores(DEFAULT_METRICS)
)
_FURTHER_F1 = ("clinical_f1_example", "clinical_f1_macro_hedged")  # The papers' tables leave these out.
SCORE_COLUMNS = tuple(column for column in DEFAULT_COLUMNS if column.key not in _FURTHER_F1)
STANDARD_COLUMNS = (*SCORE_COLUMNS, *SANITY_COLUMNS)
ALL_COLUMNS = (
    *DEFAULT_COLUMNS,
    *SANITY_COLUMNS,
    Column("repetitive", "Repetitive", "plain"),
    Column("cut_off", "Cut off", "plain"),
    Column("exposure_bias_bleu4", "Exposure bias BLEU-4", "plain"),
)
SUBSET_COLUMNS = (*STANDARD_COLUMNS, Column(CLASS_COUNT, "Classes in macro F1", "count"))
CLINICAL_MEASURES = {
    "accuracy": "Accuracy",
    "precision": "Precision",
    "recall": "Recall",
    "f1": "Clinical F1",
    "auc": "AUC",
}
CLINICAL_COLUMNS = (
    *(Column(f"clinical_{name}", title) for name, title in CLINICAL_MEASURES.items()),
    Column("clinical_f1_shuffled", "Shuffled clinical F1", "plain"),
    DISTINCT,
)
EXPOSURE_COLUMNS = (
    Column("bleu4_teacher_forced", "BLEU-4 teacher-forced", "plain"),
    Column("bleu4", "BLEU-4 free-running"),
    _LENGTH,
    Column("exposure_bias_bleu4", "Exposure bias BLEU-4", "plain"),
    Column("cider_teacher_forced", "CIDEr teacher-forced", "plain"),
    Column("cider", "CIDEr free-running"),
    Column("exposure_bias_cider", "Exposure bias CIDEr", "plain"),
    *SANITY_COLUMNS,
)
TOKEN_F1_KEYS = {
    Column(f"token_f1_{kind}_top_1_{divisor}", f"Token F1 {kind} (1/{divisor})"): Key(
        f"token_f1_{kind}", class_name=f"top 1/{divisor}"
    )
    for divisor in FREQUENT_DIVISORS
    for kind in ("infrequent", "frequent")
}


def extra_metric_columns(metrics: Sequence[str]) -> list[Column]:
    """Returns a column for each score of those `metrics` that are not scored by default."""
    non_default = [get_metric(name) for name in metrics if name not in DEFAULT_METRICS]
    return [
        Column(score, title, higher_is_better=metric.higher_is_better)
        for metric in non_default
        for score, title in metric.titles().items()
    ]


def unlisted_column(score: str) -> Column:
    """Returns the column of a score that no usual table has. Only a clinical one is ranked."""
    family, _, rest = score.partition("_")
    measure, _, average = rest.partition("_")
    if family == "clinical" and measure in CLINICAL_MEASURES and average in ("micro", "macro", "example"):
        return Column(score, f"{CLINICAL_MEASURES[measure]} {average}")
    return Column(score, score, "plain")
