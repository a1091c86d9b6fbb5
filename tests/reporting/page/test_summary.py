import pytest
from reporting.made_up import ROWS, frame, scores, verdicts

from medreport.reporting.page.answers import answer_methods
from medreport.reporting.page.summary import summarise
from medreport.reporting.scores import Dataset, choose_results
from medreport.reporting.table import Column, Tables


def scored(records, error=0.01):
    results = frame(records)
    return choose_results(results, Dataset("mine", False), Tables(), verdicts(results, error=error))[0][0]


def summary(records):
    return summarise(scored(records), ROWS, 3)


def jima_against_the_baseline(value, error):
    records = scores({"jima": value, "baseline": 0.2}) + scores({"jima": 0.5}, metric="bleu4_p_vs_baseline")
    return scored([each | {"seed": seed} for each in records for seed in (0, 1)], error)


@pytest.mark.parametrize(
    ("values", "verdict"),
    [
        ({"text_to_text": 0.9, "jima": 0.3, "baseline": 0.2}, "“JIMA” has the highest BLEU-4."),
        ({"jima": 0.3001, "baseline": 0.3}, "“JIMA” and “Baseline” share the highest BLEU-4."),
        ({"constant": 0.3, "jima": 0.3001, "baseline": 0.2}, "On BLEU-4, no model scores above the floor"),
        ({"constant": 0.1, "nearest_neighbour": 0.2, "jima": 0.3}, "“JIMA” is above every floor on BLEU-4."),
        ({"constant": 0.1, "text_to_text": 0.9}, "No model that writes from images"),
        ({"jima": 0.3}, "One model was run"),
    ],
)
def test_the_verdict_claims_no_more_than_the_scores_show(values, verdict):
    (sentence,) = summary(scores(values)).verdict
    assert sentence.startswith(verdict)


@pytest.mark.parametrize(("error", "changes"), [(0.01, [1]), (0.2, [0])])
def test_a_lead_that_the_paired_test_does_not_bear_out_is_called_so(error, changes):
    found = summarise(jima_against_the_baseline(0.3, error), ROWS, 3)
    assert found.headlines[0].changes == changes
    assert ("No model is significantly better" in found.verdict[-1]) == (changes == [0])


@pytest.mark.parametrize(
    ("value", "error", "expected"),
    [
        (0.3, 0.01, "Yes. It is significantly better in BLEU-4."),
        (0.1, 0.01, "No. It is significantly worse in BLEU-4."),
        (0.3, 0.2, "These runs do not show that: no score differs significantly."),
    ],
)
def test_a_papers_method_gets_a_plain_answer_with_both_scores(value, error, expected):
    columns = [Column("bleu4", "BLEU-4")]
    ((answer, figures, _),) = answer_methods(jima_against_the_baseline(value, error), ROWS, columns, 3)
    assert answer == f"Does JIMA beat the baseline? {expected}"
    assert figures == f"JIMA scores BLEU-4 {value:.3f} against 0.200."


@pytest.mark.parametrize(("low", "doubted"), [(0.19, True), (0.21, False)])
def test_a_lead_whose_interval_holds_a_floor_is_called_so_and_test_scores_choose_nothing(low, doubted):
    records = scores({"constant": 0.2, "jima": 0.3, "baseline": 0.25})
    found = summary([each | {"low": low, "high": 0.4} for each in records])
    assert ("reaches down to a floor" in found.verdict[-1]) == doubted
    assert any("use the validation scores" in caution for caution in found.cautions)


def test_blind_and_collapsed_models_are_named_and_floors_are_not():
    metrics = {"bleu4": (0.1, 0.2, 0.3), "bleu4_p_vs_shuffled": (1, 0.4, 0.01), "distinct": (0.01, 0.5, 0.02)}
    records = [
        record
        for metric, values in metrics.items()
        for record in scores(dict(zip(("constant", "baseline", "jima"), values, strict=True)), metric=metric)
    ]
    blind, collapsed, validation, seed = summary([each | {"split": "val"} for each in records]).cautions
    assert blind.startswith("No evidence of using the image: “Baseline”.")
    assert collapsed.endswith("distinct for “JIMA”.")
    assert "optimistic" in validation
    assert "one seed" in seed


def test_a_model_whose_likelihood_reads_the_image_is_not_simply_called_blind():
    def caution(low):
        records = scores({"baseline": 0.2}) + scores({"baseline": 0.4}, metric="bleu4_p_vs_shuffled")
        return summary(records + scores({"baseline": 2.0}, metric="image_gain", low=low, high=3.0)).cautions[
            0
        ]

    assert ["likelihoods do depend on it" in caution(low) for low in (1.0, -0.1)] == [True, False]
