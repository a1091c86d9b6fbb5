"""The table that sets our runs among the published models of the ReXrank board."""

import csv
from collections.abc import Sequence
from importlib.resources import files

from medreport.reporting.columns import (
    DISTINCT,
)
from medreport.reporting.scores import Key, ResultSet
from medreport.reporting.spec import TableSpec
from medreport.reporting.table import Cell, Column, ExperimentInfo, Row

_BOARD_ORDER = Column("rexrank_bertscore", "BERTScore")
_BOARD_COLUMNS = (
    _BOARD_ORDER,
    Column("rexrank_bleu2", "BLEU-2"),
    Column("rexrank_sembscore", "SembScore"),
    Column("rexrank_radgraph", "RadGraph"),
    Column("rexrank_radcliq", "RadCliQ-v1", higher_is_better=False),
    Column("radeval_ratescore", "RaTEScore"),
    Column("radeval_green", "GREEN"),
    DISTINCT,
)

_BOARD_NOTE = (
    "Sorted by BERTScore. Published rows are copied from the ReXrank board (Rajpurkar Lab, commit 1602a4c), "
    "which prints 1 over RadCliQ-v1. They were not measured here, and bold marks the best of our rows alone."
)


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


def _add_board_rows(rows: list[Row]) -> list[Row]:
    """Returns our rows and those of the ReXrank board together, from the highest BERTScore down."""
    scored = [row for row in rows if _BOARD_ORDER.key in row.cells]
    return sorted([*scored, *read_board_rows()], key=lambda row: -row.cells[_BOARD_ORDER.key].value)
