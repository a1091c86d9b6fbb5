"""The notes under a score table, which explain its marks and say why some scores are missing."""

from collections.abc import Sequence
from statistics import fmean

from medreport.data.sentences import join_with_and
from medreport.metrics.evaluation.claims import ONE_SEED_NOTE
from medreport.reporting.paper_tables import FLOOR_TITLES
from medreport.reporting.scores import ResultSet, family_of
from medreport.reporting.spec import SECONDS
from medreport.reporting.table import ExperimentInfo, Table
from medreport.stats.significance import ALPHA, POWER

TEST_NOTE = (
    f"A difference counts at p < {ALPHA}, in a paired test that covers the choice of seeds and of patients. "
    "Holm's method corrects a comparison that a claim makes for the other claims of its group, and any "
    "other comparison for all the experiments, so each has the same verdict wherever it is shown."
)


def legend_notes(
    table: Table, result_sets: Sequence[ResultSet], experiments: Sequence[ExperimentInfo], digits: int
) -> list[str]:
    """Returns the notes that explain the marks and the columns that this table has."""
    rows = table.rows
    has_several_sources = len(result_sets) > 1
    notes = []
    if any((row.seeds or 0) > 1 for row in rows):
        notes.append(
            "Mean ± sample standard deviation over seeds. An interval's ends are the means of the seeds' own "
            "ends, so it covers the choice of studies, not of seeds."
        )
    if any(row.seeds == 1 for row in rows):
        notes.append("With a single seed, the spread over seeds is unknown.")
    if any(cell.best for row in rows for cell in row.cells.values()):
        scope = ", within one numbered source: unlike signatures cannot be compared"
        notes.append(f"Bold is the best mean, floors included{scope if has_several_sources else ''}.")
    notes += _paired_test_notes(table, result_sets, experiments, digits)
    notes += _direction_notes(table)
    if any("length_ratio" in row.cells for row in rows):
        notes.append("The length ratio is generated words over reference words. BLEU penalises one below 1.")
    if any(column.key.startswith("clinical") for column in table.columns):
        for scores in result_sets:
            if note := _absent_classes_note(scores, name_dataset=has_several_sources):
                notes.append(note)
    if any(SECONDS.key in row.cells for row in rows):
        notes.append(
            "Parameters count the trunk and parts that only train. Seconds are of one batched pass, "
            "on the machine that predicted, and leave out a frozen trunk, whose features are cached."
        )
    notes.append(
        "Shuffled scores a run's own reports against other studies: a run that does not beat it shows no use "
        "of the image. Distinct is the share of different reports."
    )
    return notes


def brief_legend(
    table: Table, result_sets: Sequence[ResultSet], experiments: Sequence[ExperimentInfo]
) -> str:
    """Returns the few sentences that a paper's caption needs to explain this table's marks."""
    cells = [cell for row in table.rows for cell in row.cells.values()]
    sentences = []
    if any(cell.sd is not None for cell in cells):
        sentences.append("Mean ± standard deviation over seeds.")
    if any(cell.best for cell in cells):
        sentences.append("The best is in bold.")
    sentences += _direction_notes(table)
    if verdicts := [cell.verdict for cell in cells if cell.verdict and cell.verdict.gap.seeds > 1]:
        baselines = join_with_and(_baseline_titles(result_sets, experiments))
        test = f"(paired test over seeds and patients, Holm's correction, p < {ALPHA})"
        if any(verdict.change for verdict in verdicts):
            sentences.append(f"↑ and ↓: significantly above or below {baselines} {test}.")
        else:
            sentences.append(f"No tested score differs significantly from that of {baselines} {test}.")
    return " ".join([*sentences, *_shared_seeds_notes(table)])


def missing_notes(
    table: Table, result_sets: Sequence[ResultSet], experiments: Sequence[ExperimentInfo]
) -> list[str]:
    """Returns the notes that say which scores, floors and tests the table lacks, and why."""
    notes = []
    shown = {family_of(column.key) for column in table.columns}
    for scores in result_sets:
        prefix = f"{scores.dataset.name}: " if len(result_sets) > 1 else ""
        where = f" for {scores.dataset.name}" if len(result_sets) > 1 else ""
        notes += [prefix + note for note in scores.left_out_notes(experiments, shown)]
        scored = {family_of(key.metric) for key in scores.keys}
        unexplained = shown - scored - set(map(family_of, scores.left_out))
        if "meteor" in unexplained:
            notes.append(f"METEOR was not scored{where}. Add it to scoring.metrics.")
        if "clinical" in unexplained:
            notes.append(f"The clinical scores were not computed{where}. They need a labeller.")
        methods = {
            experiment.settings.get("method") for experiment in experiments if experiment.name in scores.seeds
        }
        if absent := [floor for floor in FLOOR_TITLES if floor not in methods]:
            notes.append(f"Floors that were not run{where}: {', '.join(absent)}.")
        if not scores.is_tested:
            cause = (
                "the gaps.csv of these scores is missing. Score the runs again"
                if scores.baseline
                else "it needs a run of the experiment that scoring.baseline names, at the same seed, "
                "and scoring.resamples above 0"
            )
            notes.append(f"There is no paired test{where}: {cause}.")
    return list(dict.fromkeys(notes))


def _direction_notes(table: Table) -> list[str]:
    """Returns a note on the filled columns in which a lower score is better, if there are any."""
    filled = {key for row in table.rows for key in row.cells}
    titles = [
        column.title for column in table.columns if column.key in filled and not column.higher_is_better
    ]
    return [f"Lower is better in {join_with_and(titles)}."] if titles else []


def _shared_seeds_notes(table: Table) -> list[str]:
    """Returns a note if some test covers fewer seeds than the table's means do."""
    most = max(row.seeds or 0 for row in table.rows)
    tested = {cell.verdict.gap.seeds for row in table.rows for cell in row.cells.values() if cell.verdict}
    return ["A test uses only the seeds that both sides have."] if any(1 < n < most for n in tested) else []


def _baseline_titles(result_sets: Sequence[ResultSet], experiments: Sequence[ExperimentInfo]) -> list[str]:
    """Returns the titles of the experiments that the others were tested against."""
    titles = {experiment.name: experiment.display_name for experiment in experiments}
    return list(dict.fromkeys(titles[scores.baseline] for scores in result_sets if scores.baseline))


def _paired_test_notes(
    table: Table, result_sets: Sequence[ResultSet], experiments: Sequence[ExperimentInfo], digits: int
) -> list[str]:
    """Returns the notes on the arrows, and on rows that have too few seeds to get one."""
    seed_counts = {
        cell.verdict.gap.seeds for row in table.rows for cell in row.cells.values() if cell.verdict
    }
    notes = []
    if seed_counts - {1}:
        baselines = _baseline_titles(result_sets, experiments)
        which = f" ({', '.join(baselines)})" if set(baselines) - {"Baseline"} else ""
        notes.append(f"↑ and ↓: above or below the baseline{which}. {TEST_NOTE}")
        notes += _shared_seeds_notes(table)
        if note := _detectable_gap_note(table, digits):
            notes.append(note)
    if 1 in seed_counts:
        notes.append(
            f"{ONE_SEED_NOTE} So a row gets no ↑ or ↓ where both it and the baseline have one seed, and its "
            "gap's interval and p cover only the choice of patients."
        )
    return notes


def _detectable_gap_note(table: Table, digits: int) -> str:
    """Returns a note on the smallest gap that each column's test would detect, or "" if that is unknown.

    One row's estimate rests on very few seeds, so the note gives the root mean square over the models.
    """
    models = [row for row in table.rows if not row.facts.get("role")]
    gaps = []
    for column in table.columns:
        verdicts = [row.cells[column.key].verdict for row in models if column.key in row.cells]
        if squares := [verdict.detectable**2 for verdict in verdicts if verdict and verdict.detectable]:
            gaps.append(f"{column.title} {fmean(squares) ** 0.5:.{digits}f}")
    if not gaps:
        return ""
    opening = f"The smallest gap to the baseline that this table would detect {POWER:.0%} of the time"
    return f"{opening}: {', '.join(gaps)}."


def _absent_classes_note(scores: ResultSet, *, name_dataset: bool) -> str:
    """Returns a note on the classes that no reference has, which cap the macro F1, or "" if all occur."""
    support = list(scores.class_support().values())
    absent = support.count(0)
    if not absent:
        return ""
    where = f" of {scores.dataset.name}" if name_dataset else ""
    return (
        f"{absent} of the {len(support)} classes occur in no reference{where}. "
        "They score 0, so over all studies even perfect reports have a macro F1 of "
        f"{1 - absent / len(support):.3f}."
    )
