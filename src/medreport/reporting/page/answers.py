"""Answers the first question that a reader brings to the page: does this method beat the baseline?"""

from collections.abc import Sequence
from typing import NamedTuple

from medreport.data.sentences import join_with_and
from medreport.metrics.evaluation.claims import ONE_SEED_NOTE
from medreport.reporting.page.ranking import METRIC_TITLES, headline_metrics
from medreport.reporting.paper_tables import PAPER_LINKS
from medreport.reporting.scores import Key, ResultSet
from medreport.reporting.table import Column, ExperimentInfo


class Answer(NamedTuple):
    """How a method did, and the titles of its paper's tables by their names."""

    answer: str  # It is the question and its answer, or empty if there is no baseline.
    figures: str  # It gives the method's headline scores, each beside the baseline's.
    links: dict[str, str]


def answer_methods(
    scores: ResultSet, experiments: Sequence[ExperimentInfo], columns: Sequence[Column], digits: int
) -> list[Answer]:
    """Returns an answer for each paper's own experiment, and for each with a method of the user's.

    It covers all the `columns` of the tables, so it names every score that a table marks with an arrow.
    """
    titles = {experiment.name: experiment.display_name for experiment in experiments}
    answers = []
    for experiment in experiments:
        if experiment.role != "model" or not (experiment.name in PAPER_LINKS or experiment.has_own_method):
            continue
        baseline = scores.baseline if scores.is_tested and scores.baseline != experiment.name else None
        if not (figures := _figures(scores, experiment.name, baseline, digits)):
            continue
        question = ""
        if baseline:
            rival = "the baseline" if baseline == "baseline" else titles[baseline]
            question = (
                f"Does {experiment.display_name} beat {rival}? {_answer(scores, experiment.name, columns)}"
            )
        sentence = f"{experiment.display_name} scores {figures}."
        answers.append(Answer(question, sentence, PAPER_LINKS.get(experiment.name, {})))
    return answers


def _figures(scores: ResultSet, experiment: str, baseline: str | None, digits: int) -> str:
    """Returns a phrase such as "BLEU-4 0.141 against 0.133", for all the headline scores."""
    phrases = []
    for metric in headline_metrics(scores):
        cells = [scores.cell(name, Key(metric)) for name in (experiment, baseline) if name]
        if cells[0]:
            values = " against ".join(f"{cell.value:.{digits}f}" for cell in cells if cell)
            phrases.append(f"{METRIC_TITLES[metric]} {values}")
    return join_with_and(phrases) if phrases else ""


def _answer(scores: ResultSet, experiment: str, columns: Sequence[Column]) -> str:
    """Says in which scores an experiment is significantly better or worse than the baseline."""
    verdicts = {
        column: cell.verdict
        for column in columns
        if column.kind == "ranked" and (cell := scores.cell(experiment, Key(column.key))) and cell.verdict
    }
    if not verdicts:
        return "That was not tested."
    if all(verdict.gap.seeds == 1 for verdict in verdicts.values()):
        return f"That is undecided. {ONE_SEED_NOTE}"
    gains = {
        column.title: verdict.change if column.higher_is_better else -verdict.change
        for column, verdict in verdicts.items()
    }
    better, worse = ([title for title, gain in gains.items() if gain == sign] for sign in (1, -1))
    if not better and not worse:
        return "These runs do not show that: no score differs significantly."
    clauses = [
        f"significantly {word} in {join_with_and(titles)}"
        for word, titles in (("better", better), ("worse", worse))
        if titles
    ]
    opening = "Yes" if len(better) == len(gains) else "In some scores" if better else "No"
    others = " The other scores do not differ significantly." if 0 in gains.values() else ""
    return f"{opening}. It is {', and '.join(clauses)}.{others}"
