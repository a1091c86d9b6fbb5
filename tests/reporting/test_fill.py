from dataclasses import replace

import pandas as pd
import pytest
from reporting.made_up import ROWS, Page, frame, records, scores, verdicts, write

from medreport.reporting.table import ExperimentInfo


@pytest.fixture
def table(tmp_path):
    def draw(results, name="token_mixer_table4", rows=ROWS, **options):
        write(tmp_path / "t", frame(results) if isinstance(results, list) else results, rows, **options)
        return Page(tmp_path / "t" / f"{name}.md")

    return draw


def seeded(name, values, metric="bleu4"):
    return [{"experiment": name, "seed": s, "value": v, "metric": metric} for s, v in enumerate(values)]


def test_seeds_give_a_sample_deviation_and_one_seed_is_marked(table):
    page = table(seeded("baseline", [0.1, 0.2, 0.3]) + seeded("token_mixer", [0.4]))
    assert [page.cell("Baseline", column) for column in ("Seeds", "BLEU-4")] == ["3", "0.200 ± 0.100"]
    assert [page.cell("Token-Mixer", column) for column in ("Seeds", "BLEU-4")] == ["single", "0.400"]


def test_a_mean_that_lacks_a_seed_says_so(table):
    page = table(seeded("token_mixer", [0.1, float("nan"), 0.3]))
    assert page.cell("Token-Mixer", "BLEU-4") == "0.200 ± 0.141 (2 of 3 seeds)"


@pytest.mark.parametrize(
    ("values", "arrow", "p"),
    [
        ([0.221, 0.221], "↑", "0.036"),  # A gap of 2.1 standard errors has this p in a normal table.
        ([0.1, 0.1], "↓", "<0.001"),
        ([0.219, 0.219], "", "0.057"),
    ],
)
def test_an_arrow_needs_a_significant_gap_to_whichever_experiment_is_the_baseline(table, values, arrow, p):
    runs = seeded("tailored_decoder", [0.2, 0.2]) + seeded("token_mixer", values)
    results = frame(runs + seeded("token_mixer", [0.5, 0.5], "bleu4_p_vs_baseline"))
    page = table(results, verdicts=verdicts(results, baseline="tailored_decoder"))
    assert page.cell("Token-Mixer", "BLEU-4").strip("0123456789.± ") == arrow
    assert page.cell("Token-Mixer", "BLEU-4", table=-1) == p
    assert "baseline (+ tailored decoder)" in page.text


def test_results_without_their_gaps_are_shown_untested(table):
    runs = seeded("baseline", [0.2, 0.2]) + seeded("token_mixer", [0.4, 0.4])
    page = table(runs + seeded("token_mixer", [0.001, 0.001], "bleu4_p_vs_baseline"), verdicts=None)
    assert page.cell("Token-Mixer", "BLEU-4") == "0.400 ± 0.000"
    assert "There is no paired test: the gaps.csv of these scores is missing" in page.text
    assert "scoring.baseline" in table(seeded("token_mixer", [0.4, 0.4]), verdicts=None).text


def test_a_floor_may_win_but_a_ceiling_may_not(table):
    runs = scores({"constant": 0.16, "baseline": 0.15}) + seeded("text_to_text", [0.9, 0.9])
    page = table(runs + scores({"constant": 0.5, "text_to_text": 0.001}, metric="bleu4_p_vs_baseline"))
    assert page.bold == ["0.160"]
    assert page.cell("Text-to-text (ceiling) (a)", "BLEU-4") == "0.900 ± 0.000"


def test_unlike_signatures_are_neither_ranked_nor_averaged_together(table):
    one = frame(scores({"baseline": 0.1, "token_mixer": 0.2}))
    other = frame(scores({"baseline": 0.8, "token_mixer": 0.7}, seed=1)).assign(signature="z:other")
    page = table(pd.concat([one, other]))
    assert page.bold == ["0.200", "0.800"]
    assert "±" not in page.text
    assert "Signature: z:other" in page.text


def test_unequal_seeds_get_one_note_and_no_remark_in_a_cell(table):
    runs = seeded("baseline", [0.2, 0.2, 0.2]) + seeded("token_mixer", [0.3, 0.3])
    page = table(runs + seeded("token_mixer", [0.5, 0.5], "bleu4_p_vs_baseline"))
    assert page.cell("Token-Mixer", "BLEU-4") == "0.300 ± 0.000 ↑"
    assert page.text.count("only the seeds that both sides have") == 1


def test_unscored_columns_are_left_out_with_a_note(table, tmp_path):
    page = table(scores({"token_mixer": 0.1}))
    assert page.tables[0][0] == ["Method", "BLEU-4"]
    [line] = records(tmp_path / "t" / "token_mixer_table4.csv")
    assert "" not in line.values()
    for note in ("METEOR was not", "clinical scores were not", "not run: constant, nearest_neighbour"):
        assert note in page.text
        assert note in line["note"]
    assert "METEOR was not" not in table(scores({"token_mixer": 0.1}, metric="meteor")).text


def test_a_column_that_is_the_same_in_every_row_becomes_a_sentence(table, tmp_path):
    differing = scores({"baseline": 0.1, "token_mixer": 0.2})
    page = table(differing + scores({"baseline": 1.0, "token_mixer": 1.0}, metric="distinct"))
    assert page.tables[0][0] == ["Method", "BLEU-4"]
    for text in (page.text, (tmp_path / "t" / "token_mixer_table4.tex").read_text("utf-8")):
        assert "Each experiment has a single seed. In every row, Distinct is 1.000." in text


def test_a_rows_note_goes_wherever_the_row_does(table, tmp_path):
    table(scores({"tm_pretrained_text": 0.1}), "token_mixer_table5")
    showing = [path for path in (tmp_path / "t").iterdir() if b"Pretrained text encoder" in path.read_bytes()]
    assert len(showing) == 6
    assert all(b"Pretrained on our own reports." in path.read_bytes() for path in showing)


def test_the_curriculum_is_called_inactive_above_095(table):
    lowest = {1: [0.4, 0.95], 2: [0.96, 0.99], 3: [0.97, 0.6]}
    curriculum = pd.DataFrame(
        [("jima", seed, task, c) for task, each in lowest.items() for seed, c in enumerate(each)],
        columns=["experiment", "seed", "task", "lowest_c"],
    )
    page = table(seeded("jima", [0.1, 0.2]), "jima_table5", curriculum=curriculum)
    assert [page.cell("JIMA", f"Lowest c, task {task}") for task in lowest] == [
        "0.400", "0.960 (inactive)", "0.600 (inactive in 1 of 2 seeds)"
    ]  # fmt: skip
    assert "the curriculum was inactive" in page.text


def test_jimas_gain_is_the_papers_delta(table):
    """From its Table 2: IU X-Ray's BLEU-1 column, where the paper prints 5.49."""
    peers = {"r2gen": 0.488, "cmn": 0.4553, "wcl": 0.4474, "cmm_rl": 0.494, "rrg": 0.4996, "timer": 0.4934}
    rows = [*ROWS, *(ExperimentInfo(name, name, ("peers",)) for name in peers)]
    runs = scores(peers | {"jima": 0.505, "jima_no_task1": 0.1}, metric="bleu1")
    page = table(runs, "jima_table2", rows)
    assert page.cell("Δ over the peers (a)", "BLEU-1") == "+5.5%"
    assert "Without task 1" not in page.text


def test_an_ablation_of_jima_is_known_by_its_settings_and_not_by_its_name(table):
    rows = [replace(ROWS[-1], name="lean", title="Lean"), replace(ROWS[-4], name="jima_no_task_left")]
    page = table(scores({"lean": 0.1, "jima_no_task_left": 0.2}), "jima_table2", rows)
    assert [row[0] for row in page.tables[0][1:]] == ["JIMA"]


def test_a_floor_is_one_under_any_name_and_in_no_group(table):
    rows = [replace(ROWS[0], name="commonest", title="", tables=()), *ROWS[1:]]
    page = table(scores({"commonest": 0.2, "token_mixer": 0.1}), rows=rows)
    assert page.cell("commonest (floor)", "BLEU-4") == "0.200"
    assert "Floors that were not run: nearest_neighbour." in page.text


def test_a_built_in_floor_stays_one_where_params_no_longer_lists_it(table):
    page = table(scores({"constant": 0.2, "token_mixer": 0.1}), rows=ROWS[2:])
    assert page.bold == [page.cell("Constant report (floor)", "BLEU-4")] == ["0.200"]
