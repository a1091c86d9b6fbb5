"""Chooses the few experiments to show where there is no room for all. Scores play no part in the choice."""

from collections.abc import Sequence

from medreport.reporting.table import ExperimentInfo


def featured_experiments(
    experiments: Sequence[ExperimentInfo], baseline: str | None, count: int
) -> list[ExperimentInfo]:
    """Returns at most `count` models, without floors and ceilings.

    The baseline comes first, then those with a method of the user's own, and then those that are named after
    their method, as `token_mixer` is. The others are taken only if all the models fit.
    """
    models = [experiment for experiment in experiments if experiment.role == "model"]
    leading = [
        *(model for model in models if model.name == (baseline or "baseline")),
        *(model for model in models if model.has_own_method),
        *(model for model in models if model.name == model.settings["method"]),
    ]
    if len(models) <= count or len(set(leading)) < 2:
        leading += models
    return list(dict.fromkeys(leading))[:count]
