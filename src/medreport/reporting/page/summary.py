"""The top of the report page: sentences on what the scores show, and on why to read them with care."""

from collections.abc import Sequence
from dataclasses import dataclass

from medreport.data.sentences import join_with_and
from medreport.reporting.page.charts import finding_grid
from medreport.reporting.page.ranking import METRIC_TITLES, Entry, headline_metrics, rank
from medreport.reporting.scores import COLLAPSED_BELOW, Key, ResultSet
from medreport.reporting.table import ExperimentInfo
from medreport.stats.significance import ALPHA

_MAX_TITLES = 4  # A sentence names this many experiments at most.


@dataclass(frozen=True)
class Headline:
    """The leaders in one metric, and how the models compare with the best floor and the baseline."""

    metric: str
    leaders: list[Entry]  # These are the highest models, tied as printed, or floors if no model was run.
    floor: Entry | None  # This is the best floor, if there are models to compare with it.
    model_count: int
    above_floor: int  # This many models score above that floor.
    changes: list[int]  # Each model that was tested against the baseline with several seeds has 1, 0 or -1.
    near_floor: bool  # The leader's interval reaches the floor, and no claim has shown it to be above.


@dataclass(frozen=True)
class PageSummary:
    """The headline scores, the sentences that say what they show, and the reasons for caution."""

    headlines: list[Headline]
    verdict: list[str]
    cautions: list[str]


def summarise(scores: ResultSet, experiments: Sequence[ExperimentInfo], digits: int) -> PageSummary:
    """Returns the summary of all the experiments."""
    candidates = (_headline(scores, experiments, metric, digits) for metric in headline_metrics(scores))
    headlines = [headline for headline in candidates if headline]
    return PageSummary(headlines, _verdict_sentences(headlines), _cautions(scores, experiments))


def _headline(
    scores: ResultSet, experiments: Sequence[ExperimentInfo], metric: str, digits: int
) -> Headline | None:
    """Returns the headline of one metric, or None if no model and no floor has that score."""

    def printed_value(entry: Entry) -> float:
        return round(entry.cell.value, digits)

    models = rank(scores, experiments, Key(metric), "model")
    floors = rank(scores, experiments, Key(metric), "floor")
    ranking = models or floors
    if not ranking:
        return None
    floor = floors[0] if models and floors else None
    return Headline(
        metric=METRIC_TITLES[metric],
        leaders=[entry for entry in ranking if printed_value(entry) == printed_value(ranking[0])],
        floor=floor,
        model_count=len(models),
        above_floor=sum(printed_value(entry) > printed_value(floor) for entry in models) if floor else 0,
        changes=[cell.verdict.change for _, cell in models if cell.verdict and cell.verdict.gap.seeds > 1],
        near_floor=floor is not None and _is_near_floor(scores, ranking[0], floor, Key(metric)),
    )


def _is_near_floor(scores: ResultSet, leader: Entry, floor: Entry, key: Key) -> bool:
    """Returns whether the leader's interval reaches down to the floor, unless a test puts it above."""
    verdict = scores.verdict(leader.experiment.name, floor.experiment.name, key)
    if verdict and verdict.change > 0:
        return False
    return leader.cell.low is not None and leader.cell.low <= floor.cell.value


def _verdict_sentences(headlines: Sequence[Headline]) -> list[str]:
    """Says which models lead, and in which metrics they do not clearly beat the floors or the baseline."""
    if not any(headline.model_count for headline in headlines):
        return ["No model that writes from images has a headline score here, so there is nothing to rank."]
    metrics_by_leaders: dict[tuple[str, ...], list[str]] = {}
    above_floor, near_floor, failures = [], [], []
    for headline in headlines:
        if headline.floor and not headline.above_floor:
            floor = headline.floor.experiment.display_name
            failures.append(f"On {headline.metric}, no model scores above the floor “{floor}”.")
            continue
        if headline.near_floor:
            near_floor.append(headline.metric)
        if headline.model_count > 1:
            leaders = tuple(entry.experiment.display_name for entry in headline.leaders)
            metrics_by_leaders.setdefault(leaders, []).append(headline.metric)
        elif headline.floor:
            above_floor.append(headline.metric)
    sentences = [
        f"{_list_titles(leaders)} {'has' if len(leaders) == 1 else 'share'} the highest "
        f"{join_with_and(metrics)}."
        for leaders, metrics in metrics_by_leaders.items()
    ]
    if above_floor:
        only_model = headlines[0].leaders[0].experiment.display_name
        sentences.append(f"“{only_model}” is above every floor on {join_with_and(above_floor)}.")
    if near_floor:
        sentences.append(
            f"On {join_with_and(near_floor)}, the interval of the highest score reaches down to a floor."
        )
    changes = [change for headline in headlines for change in headline.changes]
    if changes and 1 not in changes:
        failures.append("No model is significantly better than the baseline on these scores.")
    return [*sentences, *failures] or ["One model was run, with no floor to compare it with."]


def _cautions(scores: ResultSet, experiments: Sequence[ExperimentInfo]) -> list[str]:
    """Returns every reason to read these scores with care."""
    cautions = [*scores.dataset.notes, *scores.left_out_notes(experiments, METRIC_TITLES)]
    if metrics := headline_metrics(scores):
        metric = "cider" if "cider" in metrics else metrics[0]
        if caution := _image_use_caution(scores, experiments, metric):
            cautions.append(caution)
        if (count := len(rank(scores, experiments, Key(metric), "model"))) > 2:
            cautions.append(
                f"The highest of {count} scores is partly luck. Compare the intervals before the ranks."
            )
    if not any(experiment.is_floor for experiment in experiments):
        cautions.append("No floor was run, so nothing here shows that a model beats one constant report.")
    if collapsed := [model.display_name for model in scores.collapsed(experiments)]:
        cautions.append(
            f"Fewer than {COLLAPSED_BELOW:.0%} of the reports are distinct for {_list_titles(collapsed)}."
        )
    if (grid := finding_grid(scores, experiments)) and grid.absent:
        classes = len(grid.support) + len(grid.absent)
        cautions.append(
            f"{len(grid.absent)} of the {classes} classes of finding occur in no reference, so even perfect "
            f"reports have a macro F1 of {len(grid.support) / classes:.3f}."
        )
    if scores.split == "val":
        cautions.append(
            "These are validation scores. Checkpoints were chosen on them, so they are optimistic."
        )
    elif sum(experiment.role == "model" for experiment in experiments) > 1:
        cautions.append("These are test scores. To choose a model or a setting, use the validation scores.")
    if all(len(seeds) == 1 for seeds in scores.seeds.values()):
        cautions.append(
            "There is one seed, so no difference between two experiments is called significant. Intervals "
            "cover the choice of studies, not the luck of training. A verdict needs two seeds or more."
        )
    if scores.dataset.size in ("tiny", "small"):
        cautions.append(f"Models of size {scores.dataset.size} are far smaller than those of the papers.")
    return cautions


def _image_use_caution(scores: ResultSet, experiments: Sequence[ExperimentInfo], metric: str) -> str:
    """Names the models that do not beat their own shuffled reports in `metric`, or returns ""."""
    blind = [
        model
        for model, cell in rank(scores, experiments, Key(metric), "model")
        if cell.p_vs_shuffled is not None and cell.p_vs_shuffled >= ALPHA
    ]
    if not blind:
        return ""
    caution = (
        f"No evidence of using the image: {_list_titles([model.display_name for model in blind])}. The "
        f"{METRIC_TITLES[metric]} is not significantly above that of the same reports shuffled among the "
        "studies."
    )
    gains = [scores.cell(model.name, Key("image_gain")) for model in blind]
    if all(gain and gain.low is not None and gain.low > 0 for gain in gains):
        caution += " That is of the written reports: by image gain, the likelihoods do depend on it."
    return caution


def _list_titles(titles: Sequence[str]) -> str:
    """Returns the titles in quotes, as a phrase. A long list ends in, say, "and 3 others"."""
    quoted = [f"“{title}”" for title in titles]
    if len(quoted) > _MAX_TITLES:
        named = _MAX_TITLES - 1
        quoted = [*quoted[:named], f"{len(quoted) - named} others"]
    return join_with_and(quoted)
