"""Step 1 of a table: the list of the score tables. To add one, add a `TableSpec` to `dataset_specs`.

Most mirror a table of the Token-Mixer or the JIMA paper. Only this module and `published` know particular
methods and experiments by name.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial
from statistics import fmean

import pandas as pd

from medreport.files import digest, safe_file_name
from medreport.reporting.columns import (
    ALL_COLUMNS,
    CIDER,
    CLINICAL_COLUMNS,
    DEFAULT_COLUMNS,
    EXPOSURE_COLUMNS,
    SANITY_COLUMNS,
    SCORE_COLUMNS,
    STANDARD_COLUMNS,
    SUBSET_COLUMNS,
    TOKEN_F1_KEYS,
    extra_metric_columns,
)
from medreport.reporting.parts import average_parts, class_parts, exposure_parts, subset_parts, token_f1_parts
from medreport.reporting.spec import PARAMETERS, SECONDS, TableSpec
from medreport.reporting.table import GROUPS, Cell, Column, ExperimentInfo, Row

# A table says so if one of these methods was not run. Each is also the name of its usual experiment.
FLOOR_TITLES = {"constant": "Constant report", "nearest_neighbour": "Nearest neighbour"}
# The λ figure compares a fixed λ with these experiments. Each one's title gets this ending.
MIXING_COMPARISONS = {"baseline": "", "token_mixer": ", rising λ"}
# The page opens with each paper's own experiment, and with links to these tables.
PAPER_LINKS = {
    "token_mixer": {"token_mixer_table4": "Table IV", "token_mixer_table5": "Table V"},
    "jima": {"jima_table2": "Table 2", "jima_table5": "Table 5"},
}
PRINTED_TABLE = "token_mixer_table4"  # The terminal shows this one, unless another is asked for.
_TOKEN_MIXER_GROUPS = ("table4", "table5", "table8", "peers")
_INACTIVE_ABOVE = 0.95  # A task that always keeps a larger share of the studies has in effect no curriculum.
_MAX_WORD_LENGTH = 40  # A file name holds this many characters of a group's or a grid's name.

_AUC_NOTE = "AUC is taken on hard labels, so it is the mean of sensitivity and specificity."
_EXPOSURE_NOTE = (
    "Exposure bias is (teacher-forced − free-running) / teacher-forced. It is not ranked, since a model that "
    "is poor both ways has little of it. Floors have no teacher-forced text."
)
_CURRICULUM_NOTE = (
    "c is the share of the training studies that a task keeps; the lowest up to any seed's kept epoch is "
    f"shown. Where it stayed above {_INACTIVE_ABOVE}, the curriculum was inactive: that task trained on "
    "nearly every study, and dropping its curriculum tests nothing."
)
_SUBSET_NOTE = (
    "Methods are ranked within a subset. A subset has no shuffled floor, and a paired test only where a "
    "claim names it. Its macro F1 is the mean over the classes that its references have."
)
_CE_F1_NOTE = "JIMA's published CE F1 is not shown: it seems to judge only normal against abnormal."


def dataset_specs(experiments: Sequence[ExperimentInfo], curriculum: pd.DataFrame | None) -> list[TableSpec]:
    """Returns the spec of every score table of one data set, in the order in which they are shown.

    `curriculum` has the lowest share of the studies (`lowest_c`) by `experiment`, `seed` and JIMA's `task`.
    """
    return [
        *_token_mixer_specs(experiments),
        *_jima_specs(experiments, curriculum),
        *group_specs(experiments),
        overall_spec(experiments),
    ]


def overall_spec(experiments: Sequence[ExperimentInfo]) -> TableSpec:
    """Returns the spec of the table that has every experiment and every usual score."""
    columns = (*ALL_COLUMNS, *_cost_columns(experiments))
    return TableSpec("all_experiments", "All experiments", experiments, columns)


def group_specs(experiments: Sequence[ExperimentInfo]) -> list[TableSpec]:
    """Returns a spec for each word in the experiments' `tables` that is the user's own."""
    words = [word for experiment in experiments for word in experiment.tables if word not in GROUPS]
    return [
        standard_spec(table_name("group", word), f"Group {word}", _in_group(experiments, word), experiments)
        for word in dict.fromkeys(words)
    ]


def standard_spec(
    name: str,
    title: str,
    experiments: Sequence[ExperimentInfo],
    all_experiments: Sequence[ExperimentInfo] = (),
) -> TableSpec:
    """Returns the spec of a table of the usual scores, with the baseline if `all_experiments` has it."""
    scores = [column for column in DEFAULT_COLUMNS if column.key != "clinical_f1_example"]
    columns = (*scores, *SANITY_COLUMNS)
    return TableSpec(name, title, experiments, columns, compared_with=_named(all_experiments, "baseline"))


def joined_spec(experiments: Sequence[ExperimentInfo]) -> TableSpec:
    """Returns the spec of the table that has a section for each data set."""
    return TableSpec("all_datasets", "All experiments on every data set", experiments, STANDARD_COLUMNS)


def with_metrics(spec: TableSpec, metrics: Sequence[str]) -> TableSpec:
    """Returns `spec` with columns for the non-default `metrics`, if it begins with the usual scores."""
    count = len(SCORE_COLUMNS)
    if spec.columns[:count] != SCORE_COLUMNS:
        return spec
    return replace(spec, columns=(*SCORE_COLUMNS, *extra_metric_columns(metrics), *spec.columns[count:]))


def table_name(kind: str, word: str) -> str:
    """Returns the stem of the file names of a group's or a grid's table."""
    safe = safe_file_name(word, _MAX_WORD_LENGTH)
    if safe.endswith("r2gen"):  # The table would be taken for another's twin in the r2gen protocol.
        safe += f"_{digest(word)[:6]}"
    return f"{kind}_{safe}"


def has_jima_group(experiments: Sequence[ExperimentInfo]) -> bool:
    """Returns whether JIMA's tables are drawn, which bring its data statistics and its figure of words."""
    return bool(_in_group(experiments, "jima"))


def _token_mixer_specs(experiments: Sequence[ExperimentInfo]) -> list[TableSpec]:
    """Returns the specs that mirror Token-Mixer's Tables I to IX, if any of that paper's methods ran."""
    of_paper = [each for word in _TOKEN_MIXER_GROUPS for each in _in_group(experiments, word)]
    if all(experiment.name == "baseline" for experiment in of_paper):  # Any idea is compared with that one.
        return []
    spec = partial(TableSpec, paper="token-mixer")
    models = _grouped_models(experiments)
    baseline = _named(experiments, "baseline")
    token_mixer = _named(experiments, "token_mixer")
    return [
        spec(
            "token_mixer_tables1_to_3", "Token-Mixer Tables I to III: comparison with other methods",
            [*_in_group(experiments, "peers"), *token_mixer, *_in_group(experiments, "ours")],
            (*STANDARD_COLUMNS, *_cost_columns(experiments)),
            compared_with=baseline, paper_tables=("I", "II", "III"),
        ),
        spec(
            "token_mixer_table4", "Token-Mixer Table IV: ablation of the decoder and the training",
            _in_group(experiments, "table4"), STANDARD_COLUMNS, paper_tables=("IV",),
        ),
        spec(
            "token_mixer_table5", "Token-Mixer Table V: other settings",
            _in_group(experiments, "table5"), STANDARD_COLUMNS,
            compared_with=[*baseline, *token_mixer], paper_tables=("V",),
        ),
        spec(
            "token_mixer_tables6_7_averages", "Token-Mixer Tables VI and VII: clinical accuracy, averaged",
            models, CLINICAL_COLUMNS, parts=average_parts, paper_tables=("VI", "VII"), notes=(_AUC_NOTE,),
        ),
        spec(
            "token_mixer_tables6_7_classes", "Token-Mixer Tables VI and VII: clinical accuracy per class",
            models, (Column("clinical_support", "Positive studies", "count"), *CLINICAL_COLUMNS),
            parts=class_parts, paper_tables=("VI", "VII"), by_method=True,
            notes=(_AUC_NOTE, "Methods are ranked class by class."),
        ),
        spec(
            "token_mixer_table8", "Token-Mixer Table VIII: exposure bias, from images and from text",
            _in_group(experiments, "table8"), EXPOSURE_COLUMNS,
            parts=exposure_parts, paper_tables=("VIII",), notes=(_EXPOSURE_NOTE,),
        ),
        spec(
            "token_mixer_table9", "Token-Mixer Table IX: exposure bias of every method",
            models, EXPOSURE_COLUMNS, parts=exposure_parts, paper_tables=("IX",), notes=(_EXPOSURE_NOTE,),
        ),
    ]  # fmt: skip


def _jima_specs(experiments: Sequence[ExperimentInfo], curriculum: pd.DataFrame | None) -> list[TableSpec]:
    """Returns the specs that mirror JIMA's Tables 2 to 5. `data_statistics` makes its Table 1.

    If JIMA did not run, a plain table stands in for its Table 3, if the user has asked for subsets.
    """
    if not has_jima_group(experiments):
        parts = partial(subset_parts, needs_own=True)
        return [
            TableSpec(
                "subsets", "Scores by subset", experiments, SUBSET_COLUMNS, parts, notes=(_SUBSET_NOTE,)
            )
        ]
    spec = partial(TableSpec, paper="jima")
    models = _grouped_models(experiments)
    baseline = _named(experiments, "baseline")
    peers = _in_group(experiments, "peers")
    variants = _in_group(experiments, "jima")
    unablated = [variant for variant in variants if variant.settings.get("model.without_task") is None]
    task_columns = _task_columns(curriculum)
    no_record = "There is no record of whether the curriculum was active."
    return [
        spec(
            "jima_table2", "JIMA Table 2: overall performance",
            unablated, (*STANDARD_COLUMNS, *_cost_columns(experiments)),
            compared_with=[*baseline, *peers, *_in_group(experiments, "ours")],
            paper_tables=("2",), published_note=_CE_F1_NOTE,
            edit_rows=partial(_add_gain_row, {peer.name for peer in peers if not peer.ceiling}),
        ),
        spec(
            "jima_table3", "JIMA Table 3: scores by subset of the studies",
            models, SUBSET_COLUMNS, parts=subset_parts, paper_tables=("3",), notes=(_SUBSET_NOTE,),
            published_note="Some published cells cannot be right as printed: BLEU-4 exceeds BLEU-3.",
        ),
        TableSpec(
            "jima_table4", "JIMA Table 4: infrequent and frequent tokens",
            models, (*TOKEN_F1_KEYS, CIDER, *SANITY_COLUMNS), parts=token_f1_parts,
            notes=(
                "The share in brackets is the top of the vocabulary that counts as frequent. Matches are "
                "clipped by count and pooled. The paper sums several F1 scores instead, so its figures are "
                "not comparable and are not shown.",
            ),
        ),
        spec(
            "jima_table5", "JIMA Table 5: without each task's curriculum",
            variants, (*STANDARD_COLUMNS, *task_columns.values()),
            compared_with=baseline, paper_tables=("5",), published_note=_CE_F1_NOTE,
            notes=(_CURRICULUM_NOTE if task_columns else no_record,),
            edit_rows=partial(_add_curriculum_cells, curriculum),
        ),
    ]  # fmt: skip


def _in_group(experiments: Sequence[ExperimentInfo], word: str) -> list[ExperimentInfo]:
    """Returns the experiments that have this word in their `tables`."""
    return [experiment for experiment in experiments if word in experiment.tables]


def _named(experiments: Sequence[ExperimentInfo], name: str) -> list[ExperimentInfo]:
    """Returns a list of the experiment with this name. It is empty if that is absent or in no group."""
    return [experiment for experiment in experiments if experiment.name == name and experiment.tables]


def _grouped_models(experiments: Sequence[ExperimentInfo]) -> list[ExperimentInfo]:
    """Returns the experiments that are in any group, except the floors."""
    return [experiment for experiment in experiments if experiment.tables and not experiment.is_floor]


def _cost_columns(experiments: Sequence[ExperimentInfo]) -> tuple[Column, ...]:
    """Returns the columns of parameters and seconds, if they were measured for any experiment."""
    return (PARAMETERS, SECONDS) if any(experiment.parameters for experiment in experiments) else ()


def _add_gain_row(peers: Collection[str], rows: list[Row]) -> list[Row]:
    """Returns `rows` and the paper's Δ, which is the mean of JIMA's relative gains over the `peers`."""
    jima = next((row for row in rows if row.facts["experiment"] == "jima"), None)
    peer_rows = [row for row in rows if row.facts["experiment"] in peers]
    if jima is None or not peer_rows:
        return rows
    cells = {}
    for key in (column.key for column in SCORE_COLUMNS if column.kind == "ranked"):
        if key in jima.cells and all(key in row.cells and row.cells[key].value > 0 for row in peer_rows):
            gains = [jima.cells[key].value / row.cells[key].value - 1 for row in peer_rows]
            cells[key] = Cell(fmean(gains), percent=True)
    facts = jima.facts | {"experiment": "", "role": "gain"}
    note = "The mean of JIMA's relative gains over each peer that was run here."
    return [*rows, Row("Δ over the peers", cells, facts, note=note)]


def _task_columns(curriculum: pd.DataFrame | None) -> dict[int, Column]:
    """Returns the column of the lowest c for each of JIMA's tasks, by the task's number."""
    tasks = [] if curriculum is None or curriculum.empty else sorted(curriculum["task"].unique())
    return {task: Column(f"lowest_c_task_{task}", f"Lowest c, task {task}", "plain") for task in tasks}


def _add_curriculum_cells(curriculum: pd.DataFrame | None, rows: list[Row]) -> list[Row]:
    """Returns `rows` with each task's lowest c over the seeds, marked where the curriculum was inactive."""
    if curriculum is None:
        return rows
    columns = _task_columns(curriculum)
    extended = []
    for row in rows:
        cells = dict(row.cells)
        for task, column in columns.items():
            matches = (curriculum["experiment"] == row.facts["experiment"]) & (curriculum["task"] == task)
            if shares := curriculum.loc[matches, "lowest_c"].dropna().tolist():
                cells[column.key] = Cell(min(shares), remark=_inactive_remark(shares))
        extended.append(replace(row, cells=cells))
    return extended


def _inactive_remark(shares: Sequence[float]) -> str:
    """Says in how many seeds a task's curriculum was inactive, given each seed's lowest c."""
    inactive = sum(share > _INACTIVE_ABOVE for share in shares)
    if inactive == len(shares):
        return "inactive"
    return f"inactive in {inactive} of {len(shares)} seeds" if inactive else ""
