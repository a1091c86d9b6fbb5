"""Step 1 of a table: the list of the score tables. To add one, add a `TableSpec` to `dataset_specs`.

Most mirror a table of the Token-Mixer or the JIMA paper. Only this module and `published` know particular
methods and experiments by name.
"""

import csv
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial
from importlib.resources import files
from statistics import fmean

import pandas as pd

from medreport.files import digest, safe_file_name
from medreport.metrics.clinical import CLASS_COUNT
from medreport.metrics.registry import DEFAULT_METRICS, get_metric, headline_titles, shown_scores
from medreport.reporting.scores import Key, ResultSet
from medreport.reporting.spec import PARAMETERS, SECONDS, Part, TableSpec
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
FREQUENT_DIVISORS = (8, 6, 4)  # JIMA counts the top 1/8, 1/6 or 1/4 of the vocabulary as frequent.
_TOKEN_MIXER_GROUPS = ("table4", "table5", "table8", "peers")
_INACTIVE_ABOVE = 0.95  # A task that always keeps a larger share of the studies has in effect no curriculum.
_MAX_WORD_LENGTH = 40  # A file name holds this many characters of a group's or a grid's name.

_CIDER = Column("cider", "CIDEr")
_DISTINCT = Column("distinct", "Distinct", "plain")
_SANITY_COLUMNS = (Column("cider_shuffled", "Shuffled CIDEr", "plain"), _DISTINCT)
_LENGTH = Column("length_ratio", "Length ratio", "plain")
_DEFAULT_COLUMNS = tuple(
    _LENGTH if name == _LENGTH.key else Column(name, headline_titles(DEFAULT_METRICS)[name])
    for name in shown_scores(DEFAULT_METRICS)
)
_FURTHER_F1 = ("clinical_f1_example", "clinical_f1_macro_hedged")  # The papers' tables leave these out.
_SCORE_COLUMNS = tuple(column for column in _DEFAULT_COLUMNS if column.key not in _FURTHER_F1)
_STANDARD_COLUMNS = (*_SCORE_COLUMNS, *_SANITY_COLUMNS)
_ALL_COLUMNS = (
    *_DEFAULT_COLUMNS,
    *_SANITY_COLUMNS,
    Column("repetitive", "Repetitive", "plain"),
    Column("cut_off", "Cut off", "plain"),
    Column("exposure_bias_bleu4", "Exposure bias BLEU-4", "plain"),
)
_SUBSET_COLUMNS = (*_STANDARD_COLUMNS, Column(CLASS_COUNT, "Classes in macro F1", "count"))
_CLINICAL_MEASURES = {
    "accuracy": "Accuracy",
    "precision": "Precision",
    "recall": "Recall",
    "f1": "Clinical F1",
    "auc": "AUC",
}
_CLINICAL_COLUMNS = (
    *(Column(f"clinical_{name}", title) for name, title in _CLINICAL_MEASURES.items()),
    Column("clinical_f1_shuffled", "Shuffled clinical F1", "plain"),
    _DISTINCT,
)
_EXPOSURE_COLUMNS = (
    Column("bleu4_teacher_forced", "BLEU-4 teacher-forced", "plain"),
    Column("bleu4", "BLEU-4 free-running"),
    _LENGTH,
    Column("exposure_bias_bleu4", "Exposure bias BLEU-4", "plain"),
    Column("cider_teacher_forced", "CIDEr teacher-forced", "plain"),
    Column("cider", "CIDEr free-running"),
    Column("exposure_bias_cider", "Exposure bias CIDEr", "plain"),
    *_SANITY_COLUMNS,
)
_TOKEN_F1_KEYS = {
    Column(f"token_f1_{kind}_top_1_{divisor}", f"Token F1 {kind} (1/{divisor})"): Key(
        f"token_f1_{kind}", class_name=f"top 1/{divisor}"
    )
    for divisor in FREQUENT_DIVISORS
    for kind in ("infrequent", "frequent")
}
_BOARD_ORDER = Column("rexrank_bertscore", "BERTScore")
_BOARD_COLUMNS = (
    _BOARD_ORDER,
    Column("rexrank_bleu2", "BLEU-2"),
    Column("rexrank_sembscore", "SembScore"),
    Column("rexrank_radgraph", "RadGraph"),
    Column("rexrank_radcliq", "RadCliQ-v1", higher_is_better=False),
    Column("radeval_ratescore", "RaTEScore"),
    Column("radeval_green", "GREEN"),
    _DISTINCT,
)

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
_BOARD_NOTE = (
    "Sorted by BERTScore. Published rows are copied from the ReXrank board (Rajpurkar Lab, 2025-09-05), "
    "which prints 1 over RadCliQ-v1. They were not measured here, and bold marks the best of our rows alone."
)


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
    columns = (*_ALL_COLUMNS, *_cost_columns(experiments))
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
    scores = [column for column in _DEFAULT_COLUMNS if column.key != "clinical_f1_example"]
    columns = (*scores, *_SANITY_COLUMNS)
    return TableSpec(name, title, experiments, columns, compared_with=_named(all_experiments, "baseline"))


def joined_spec(experiments: Sequence[ExperimentInfo]) -> TableSpec:
    """Returns the spec of the table that has a section for each data set."""
    return TableSpec("all_datasets", "All experiments on every data set", experiments, _STANDARD_COLUMNS)


def board_spec(scores: ResultSet, experiments: Sequence[ExperimentInfo]) -> TableSpec | None:
    """Returns the spec that sets our runs among ReXrank's models, if `scores` are of the board's studies."""
    has_board_studies = scores.dataset.has_board_studies and scores.split == "test"
    if not has_board_studies or Key(_BOARD_ORDER.key) not in scores.keys:
        return None
    return TableSpec(
        "rexrank_board",
        "Beside the ReXrank board",
        [experiment for experiment in experiments if not experiment.ceiling],
        _BOARD_COLUMNS,
        notes=(_BOARD_NOTE,),
        edit_rows=_add_board_rows,
    )


def with_metrics(spec: TableSpec, metrics: Sequence[str]) -> TableSpec:
    """Returns `spec` with columns for the non-default `metrics`, if it begins with the usual scores."""
    count = len(_SCORE_COLUMNS)
    if spec.columns[:count] != _SCORE_COLUMNS:
        return spec
    return replace(spec, columns=(*_SCORE_COLUMNS, *extra_metric_columns(metrics), *spec.columns[count:]))


def extra_metric_columns(metrics: Sequence[str]) -> list[Column]:
    """Returns a column for each score of those `metrics` that are not scored by default."""
    non_default = [get_metric(name) for name in metrics if name not in DEFAULT_METRICS]
    return [
        Column(score, title, higher_is_better=metric.higher_is_better)
        for metric in non_default
        for score, title in metric.titles().items()
    ]


def table_name(kind: str, word: str) -> str:
    """Returns the stem of the file names of a group's or a grid's table."""
    safe = safe_file_name(word, _MAX_WORD_LENGTH)
    if safe.endswith("r2gen"):  # The table would be taken for another's twin in the r2gen protocol.
        safe += f"_{digest(word)[:6]}"
    return f"{kind}_{safe}"


def has_jima_group(experiments: Sequence[ExperimentInfo]) -> bool:
    """Returns whether JIMA's tables are drawn, which bring its data statistics and its figure of words."""
    return bool(_in_group(experiments, "jima"))


def read_board_rows() -> list[Row]:
    """Returns a row for each model on the ReXrank board, from board.csv."""
    text = files("medreport.reporting").joinpath("board.csv").read_text(encoding="utf-8")
    rows = []
    for record in csv.DictReader(text.splitlines()):
        keys = [column.key for column in _BOARD_COLUMNS if column.key in record]
        cells = {key: Cell(float(record[key])) for key in keys}
        cells["rexrank_radcliq"] = Cell(1 / float(record["1/radcliq"]))
        facts = {"experiment": "", "role": "published", "source": "published: ReXrank"}
        rows.append(Row(f"{record['model']} (published)", cells, facts))
    return rows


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
            (*_STANDARD_COLUMNS, *_cost_columns(experiments)),
            compared_with=baseline, paper_tables=("I", "II", "III"),
        ),
        spec(
            "token_mixer_table4", "Token-Mixer Table IV: ablation of the decoder and the training",
            _in_group(experiments, "table4"), _STANDARD_COLUMNS, paper_tables=("IV",),
        ),
        spec(
            "token_mixer_table5", "Token-Mixer Table V: other settings",
            _in_group(experiments, "table5"), _STANDARD_COLUMNS,
            compared_with=[*baseline, *token_mixer], paper_tables=("V",),
        ),
        spec(
            "token_mixer_tables6_7_averages", "Token-Mixer Tables VI and VII: clinical accuracy, averaged",
            models, _CLINICAL_COLUMNS, parts=_average_parts, paper_tables=("VI", "VII"), notes=(_AUC_NOTE,),
        ),
        spec(
            "token_mixer_tables6_7_classes", "Token-Mixer Tables VI and VII: clinical accuracy per class",
            models, (Column("clinical_support", "Positive studies", "count"), *_CLINICAL_COLUMNS),
            parts=_class_parts, paper_tables=("VI", "VII"), by_method=True,
            notes=(_AUC_NOTE, "Methods are ranked class by class."),
        ),
        spec(
            "token_mixer_table8", "Token-Mixer Table VIII: exposure bias, from images and from text",
            _in_group(experiments, "table8"), _EXPOSURE_COLUMNS,
            parts=_exposure_parts, paper_tables=("VIII",), notes=(_EXPOSURE_NOTE,),
        ),
        spec(
            "token_mixer_table9", "Token-Mixer Table IX: exposure bias of every method",
            models, _EXPOSURE_COLUMNS, parts=_exposure_parts, paper_tables=("IX",), notes=(_EXPOSURE_NOTE,),
        ),
    ]  # fmt: skip


def _jima_specs(experiments: Sequence[ExperimentInfo], curriculum: pd.DataFrame | None) -> list[TableSpec]:
    """Returns the specs that mirror JIMA's Tables 2 to 5. `data_statistics` makes its Table 1.

    If JIMA did not run, a plain table stands in for its Table 3, if the user has asked for subsets.
    """
    if not has_jima_group(experiments):
        parts = partial(_subset_parts, needs_own=True)
        return [
            TableSpec(
                "subsets", "Scores by subset", experiments, _SUBSET_COLUMNS, parts, notes=(_SUBSET_NOTE,)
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
            unablated, (*_STANDARD_COLUMNS, *_cost_columns(experiments)),
            compared_with=[*baseline, *peers, *_in_group(experiments, "ours")],
            paper_tables=("2",), published_note=_CE_F1_NOTE,
            edit_rows=partial(_add_gain_row, {peer.name for peer in peers if not peer.ceiling}),
        ),
        spec(
            "jima_table3", "JIMA Table 3: scores by subset of the studies",
            models, _SUBSET_COLUMNS, parts=_subset_parts, paper_tables=("3",), notes=(_SUBSET_NOTE,),
            published_note="Some published cells cannot be right as printed: BLEU-4 exceeds BLEU-3.",
        ),
        TableSpec(
            "jima_table4", "JIMA Table 4: infrequent and frequent tokens",
            models, (*_TOKEN_F1_KEYS, _CIDER, *_SANITY_COLUMNS), parts=_token_f1_parts,
            notes=(
                "The share in brackets is the top of the vocabulary that counts as frequent. Matches are "
                "clipped by count and pooled. The paper sums several F1 scores instead, so its figures are "
                "not comparable and are not shown.",
            ),
        ),
        spec(
            "jima_table5", "JIMA Table 5: without each task's curriculum",
            variants, (*_STANDARD_COLUMNS, *task_columns.values()),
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


def _average_parts(scores: ResultSet) -> list[Part]:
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
    keys = {f"clinical_{name}": Key(f"{family}_{name}_{average}") for name in _CLINICAL_MEASURES}
    keys["clinical_f1_shuffled"] = Key(f"{family}_f1_{average}_shuffled")
    return Part(heading, keys=keys) if keys["clinical_f1"] in scores.keys else None


def _class_parts(scores: ResultSet) -> list[Part]:
    """Returns a part for each class of finding, followed by their micro and macro averages."""
    parts = [Part(name, class_name=name) for name in scores.class_names("clinical_support")]
    if not parts:
        return []
    for average in ("micro", "macro"):
        if part := _average_part(scores, "clinical", average, f"{average.capitalize()} average"):
            parts.append(part)
    return parts


def _exposure_parts(scores: ResultSet) -> list[Part]:
    """Returns the one part of an exposure-bias table, or none if no teacher-forced text was scored."""
    return [Part()] if any(key.metric.endswith("_teacher_forced") for key in scores.keys) else []


def _token_f1_parts(scores: ResultSet) -> list[Part]:
    """Returns the one part of the table of token F1, or none if that was not scored."""
    keys = {column.key: key for column, key in _TOKEN_F1_KEYS.items()}
    return [Part(keys=keys)] if any(key in scores.keys for key in keys.values()) else []


def _subset_parts(scores: ResultSet, *, needs_own: bool = False) -> list[Part]:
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


def _add_gain_row(peers: Collection[str], rows: list[Row]) -> list[Row]:
    """Returns `rows` and the paper's Δ, which is the mean of JIMA's relative gains over the `peers`."""
    jima = next((row for row in rows if row.facts["experiment"] == "jima"), None)
    peer_rows = [row for row in rows if row.facts["experiment"] in peers]
    if jima is None or not peer_rows:
        return rows
    cells = {}
    for key in (column.key for column in _SCORE_COLUMNS if column.kind == "ranked"):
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


def _add_board_rows(rows: list[Row]) -> list[Row]:
    """Returns our rows and those of the ReXrank board together, from the highest BERTScore down."""
    scored = [row for row in rows if _BOARD_ORDER.key in row.cells]
    return sorted([*scored, *read_board_rows()], key=lambda row: -row.cells[_BOARD_ORDER.key].value)
