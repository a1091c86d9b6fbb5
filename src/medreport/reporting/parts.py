"""Finds the parts of a score table in the results: its subsets of studies, classes or kinds of average."""

from medreport.reporting.columns import (
    CLINICAL_MEASURES,
    TOKEN_F1_KEYS,
)
from medreport.reporting.scores import Key, ResultSet
from medreport.reporting.spec import Part


def average_parts(scores: ResultSet) -> list[Part]:
    """Returns a part for each way of averaging the clinical scores, over all classes and over five."""
    count = len(scores.class_names("clinical_support"))
    families = {"clinical": f"All {count or 'the'} classes", "clinical5": "CheXpert's 5 classes"}
    averages = {"micro": "micro average", "macro": "macro average", "example": "per example"}
    parts = [
        _average_part(scores, family, average, f"{classes}, {title}")
        for family, classes in families.items()
        for average, title in averages.items()
    ]
    return [part for part in parts if part]


def _average_part(scores: ResultSet, family: str, average: str, heading: str) -> Part | None:
    """Returns the part whose clinical columns show one kind of average, or None if that was not scored."""
    keys = {f"clinical_{name}": Key(f"{family}_{name}_{average}") for name in CLINICAL_MEASURES}
    keys["clinical_f1_shuffled"] = Key(f"{family}_f1_{average}_shuffled")
    return Part(heading, keys=keys) if keys["clinical_f1"] in scores.keys else None


def class_parts(scores: ResultSet) -> list[Part]:
    """Returns a part for each class of finding, followed by their micro and macro averages."""
    parts = [Part(name, class_name=name) for name in scores.class_names("clinical_support")]
    if not parts:
        return []
    for average in ("micro", "macro"):
        if part := _average_part(scores, "clinical", average, f"{average.capitalize()} average"):
            parts.append(part)
    return parts


def exposure_parts(scores: ResultSet) -> list[Part]:
    """Returns the one part of an exposure-bias table, or none if no teacher-forced text was scored."""
    return [Part()] if any(key.metric.endswith("_teacher_forced") for key in scores.keys) else []


def token_f1_parts(scores: ResultSet) -> list[Part]:
    """Returns the one part of the table of token F1, or none if that was not scored."""
    keys = {column.key: key for column, key in TOKEN_F1_KEYS.items()}
    return [Part(keys=keys)] if any(key in scores.keys for key in keys.values()) else []


def subset_parts(scores: ResultSet, *, needs_own: bool = False) -> list[Part]:
    """Returns a part for each scored subset of the studies, or none if only the whole was scored.

    With `needs_own`, there are none either unless some subset is the user's own.
    """
    scored = {key.subset for key in scores.keys}
    built_in = [subset for subset in ("all", "normal", "abnormal") if subset in scored]
    if needs_own and scored == set(built_in):
        return []
    parts = []
    for subset in [*built_in, *sorted(scored.difference(built_in))]:
        heading = f"{subset.capitalize()} studies" if subset in built_in else subset
        count = scores.count_studies(subset)
        parts.append(Part(heading if count is None else f"{heading} (n = {count:,})", subset=subset))
    return parts if len(parts) > 1 else []
