"""What `params.yaml` asks to have compared: claims, the points of grids, and folds."""

from medreport.errors import MedreportError
from medreport.methods.registry import get_method
from medreport.metrics.claims import Claim
from medreport.metrics.registry import METRICS, get_metric, score_name, titles
from medreport.project.schema import GridPoint, Params
from medreport.settings import unknown
from medreport.training.predict import searches_plainly

# Beside the headline scores.
_FURTHER = ("exposure_bias_bleu4", "exposure_bias_cider", "token_f1_frequent", "token_f1_infrequent")
_BY_CLASS = tuple(f"clinical_{name}" for name in ("f1", "precision", "recall", "accuracy", "auc"))


def claims_of(params: Params) -> list[Claim]:
    """Those whose experiments all run."""
    return [claim for claim in params.claims if {claim.a, *claim.others} <= params.experiments.keys()]


def rank_by(params: Params, point: str) -> str:
    """The score that names the winner of this point's grid."""
    chosen = params.experiments[point].rank_by or params.recipe(point).train.select
    return chosen if chosen in (*titles(params.scoring.metrics), "reward") else score_name(chosen)


def check_comparisons(params: Params) -> None:
    grids = params.grids
    for name in {params.scoring.baseline, *(params.page.featured or ())} & grids.keys():
        raise MedreportError(f"{name} is a grid, so it cannot be scoring.baseline or in page.featured.")
    for name, experiment in params.experiments.items():
        if experiment.rank_by and not isinstance(experiment, GridPoint):
            raise MedreportError(f"experiments.{name}.rank_by is for a grid, and no setting there is a list.")
        if (folds := params.folds_of(name)) == 1:
            raise MedreportError(f"{name}: folds must be 2 or more, or 0 for no cross-validation.")
        if folds and (start := experiment.start_from) and params.folds_of(start) != folds:
            raise MedreportError(
                f"{name} has {folds} folds, so {start}, which it starts from, needs the same. "
                "Otherwise that model has seen the patients who are held out."
            )
    for name, points in grids.items():
        try:
            _check_ranking(params, points)
        except MedreportError as error:
            raise MedreportError(f"experiments.{name}: {error}") from None
    known = [*params.experiments, *(name for group in params.groups for name in group)]
    known += [run.name for group in params.continued_groups for run in group]
    scores = [*titles([*METRICS, *params.scoring.metrics]), *_FURTHER, *_BY_CLASS]
    for number, claim in enumerate(params.claims):
        for name in (claim.a, *claim.others):
            if name in grids:
                raise MedreportError(
                    f"claims[{number}]: {name} is a grid. Name a point: {', '.join(grids[name])}."
                )
            if name not in known:
                raise unknown(f"experiment in claims[{number}]:", name, dict.fromkeys(known))
        for metric in (*claim.metrics, *(claim.margin if isinstance(claim.margin, dict) else ())):
            if metric not in scores:
                raise unknown(f"metric in claims[{number}]:", metric, scores)
        for metric in claim.metrics:
            if metric.startswith("token_f1") + (metric in _BY_CLASS) != bool(claim.of_class):
                needs = "takes no of_class" if claim.of_class else "needs of_class: a class in results.csv"
                raise MedreportError(f"claims[{number}]: {metric} {needs}.")


def _check_ranking(params: Params, points: list[str]) -> None:
    scored = titles(params.scoring.metrics)
    score, *others = dict.fromkeys(rank_by(params, point) for point in points)
    if others or score not in scored:
        raise MedreportError(
            f"a grid is ranked by one of the scored metrics. Set rank_by: {', '.join(scored)}."
        )
    first = params.experiments[points[0]]
    assert isinstance(first, GridPoint)
    searches = [key for key in first.varied if key.startswith(("decode", "train.search"))]
    if score in titles(name for name in params.scoring.metrics if get_metric(name).columns):
        if searches:
            raise MedreportError(f"{searches[0]} does not change {score}. Set rank_by, as in rank_by: cider.")
        if not searches_plainly(get_method(first.method)):
            raise MedreportError(f"{first.method} has no {score}. Set rank_by, as in rank_by: cider.")
