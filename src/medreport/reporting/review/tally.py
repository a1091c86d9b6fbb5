"""Counts a review's wins, ties and losses of run A over run B, and shows them as tables.

These correspond to Token-Mixer's Table X and JIMA's Table 6.
"""

import logging
import textwrap
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from itertools import combinations, groupby
from pathlib import Path
from typing import get_args

import numpy as np
from scipy.stats import binomtest

from medreport.errors import MedreportError
from medreport.files import write_text
from medreport.reporting.escape import one_line
from medreport.reporting.panels import score_panel
from medreport.reporting.render import render_files
from medreport.reporting.review.key import Criterion, Rater, ReviewKey, read_key, read_raters
from medreport.reporting.table import Cell, Column, Row, Section, Table
from medreport.reporting.terminal import align_columns

log = logging.getLogger(__name__)

_WIN_TIE_LOSS = (1, 0, -1)
_AGREEMENT_TABLE = "agreement"
_DIGITS = 3
_NOTE_WIDTH = 110
_RESULTS = ("win", "tie", "loss")
_OUTCOME_COLUMNS = (
    *(Column(name, name.capitalize(), "count") for name in _RESULTS),
    *(Column(f"{name}_share", f"{name.capitalize()} %", "percent") for name in _RESULTS),
    *(Column(f"studies_{name}", f"Studies {name}", "count") for name in ("won", "tied", "lost")),
    Column("p", "Sign test p", "plain"),
)
_AGREEMENT_COLUMNS = (
    Column("studies", "Studies", "count"),
    Column("agreed", "Agreed", "percent"),
    Column("kappa", "Cohen's κ", "plain"),
)


@dataclass(frozen=True)
class Outcome:
    """Run A's wins, ties and losses in one criterion and one subset, with the p-value of the sign test."""

    criterion: str
    subset: str
    win: int  # These three count ratings.
    tie: int
    loss: int
    studies_won: int  # These three count each study once, by the balance of its raters.
    studies_tied: int
    studies_lost: int
    p: float


@dataclass(frozen=True)
class Agreement:
    """How far two raters agree in one criterion, over the studies that both rated."""

    criterion: str
    raters: tuple[str, str]
    studies: int
    agreed: float
    kappa: float | None  # It is undefined if both gave one and the same answer throughout.


@dataclass(frozen=True)
class Tally:
    """The result of a review. `medreport tally --json` prints these fields."""

    review: str
    a: str
    b: str
    synthetic: bool
    cases: int
    raters: list[str]
    outcomes: list[Outcome]
    agreement: list[Agreement]


def tally_review(key_file: Path, rater_files: Sequence[Path]) -> Tally:
    """Returns the tally of the raters' files, and warns of any rater who did not finish."""
    key = read_key(key_file)
    raters = read_raters(rater_files, key)
    for path, rater in zip(rater_files, raters, strict=True):
        done = sum(bool(rating.correctness and rating.coverage) for rating in rater.ratings)
        if done < len(key.cases):
            log.warning(
                "%s finishes %d of the %d cases. What it rates is counted.", path, done, len(key.cases)
            )
    raters.sort(key=lambda rater: rater.rater)
    names = [rater.rater for rater in raters]
    subsets = {
        "all": [True] * len(key.cases),
        "normal": [case.normal is True for case in key.cases],
        "abnormal": [case.normal is False for case in key.cases],
    }
    outcomes, agreement = [], []
    for criterion in get_args(Criterion):
        votes = np.array([_rater_votes(rater, key, criterion) for rater in raters])  # (raters, cases)
        rated = np.isfinite(votes).any(axis=0)
        for subset, members in subsets.items():
            if (chosen := rated & members).any():
                outcomes.append(_sign_test(criterion, subset, votes[:, chosen]))
        for first, second in combinations(range(len(raters)), 2):
            rated_by_both = np.isfinite(votes[first] + votes[second])
            if rated_by_both.any():
                pair = (names[first], names[second])
                agreement.append(
                    _cohens_kappa(criterion, pair, votes[first, rated_by_both], votes[second, rated_by_both])
                )
    return Tally(key.review, key.a, key.b, key.synthetic, len(key.cases), names, outcomes, agreement)


def write_tally(tally: Tally, folder: Path) -> None:
    """Writes the tally's tables as Markdown, LaTeX and CSV, in place of any earlier tally in the folder.

    The folder's other files are left alone.
    """
    for table in _make_tables(tally):
        for name, text in render_files(table, _DIGITS).items():
            path = folder / name
            replaces_a_tally = path.is_file()
            write_text(path, text)
            if replaces_a_tally and not tally.agreement:
                _delete_earlier_table(path.with_stem(_AGREEMENT_TABLE))


def tally_text(tally: Tally) -> str:
    """Returns the tally's tables as text for a terminal."""
    return "\n\n".join(map(_render_text, _make_tables(tally)))


def _delete_earlier_table(path: Path) -> None:
    """Deletes a file of an earlier tally, if it is there, and says so."""
    if not path.is_file():
        return
    try:
        path.unlink()
    except OSError as error:
        raise MedreportError(f"Cannot delete {path}, of an earlier tally: {error.strerror}.") from error
    log.info("Deleted %s, since this tally has no two raters of the same cases.", path)


def _rater_votes(rater: Rater, key: ReviewKey, criterion: str) -> np.ndarray:
    """Returns a rater's vote on each case: 1 for run A, -1 for run B, 0 for a tie, NaN if unrated."""
    votes = np.full(len(key.cases), np.nan)
    for rating in rater.ratings:
        if choice := getattr(rating, criterion):
            index = rating.case - 1
            if choice == "same":
                votes[index] = 0
            else:
                votes[index] = 1 if choice == key.cases[index].a_is else -1
    return votes


def _count_votes(votes: np.ndarray) -> list[int]:
    """Returns the numbers of wins, ties and losses among the votes."""
    return [int((votes == value).sum()) for value in _WIN_TIE_LOSS]


def _sign_test(criterion: str, subset: str, votes: np.ndarray) -> Outcome:
    """Counts the votes (raters, cases), and tests whether run A wins as many studies as it loses.

    The raters of a study judge the same two reports, so the test gives each study one vote.
    """
    win, tie, loss = _count_votes(votes)
    won, tied, lost = _count_votes(np.sign(np.nansum(votes, axis=0)))
    p = float(binomtest(won, won + lost).pvalue) if won + lost else 1.0
    return Outcome(criterion, subset, win, tie, loss, won, tied, lost, p)


def _cohens_kappa(criterion: str, names: tuple[str, str], first: np.ndarray, second: np.ndarray) -> Agreement:
    """Returns the agreement between two raters' votes on the same cases."""
    agreed = float(np.mean(first == second))
    chance = float(np.dot(_count_votes(first), _count_votes(second))) / len(first) ** 2
    kappa = (agreed - chance) / (1 - chance) if chance < 1 else None
    return Agreement(criterion, names, len(first), agreed, kappa)


def _make_tables(tally: Tally) -> list[Table]:
    """Returns the table of outcomes, and that of the raters' agreement if two rated the same cases."""
    raters = "1 rater" if len(tally.raters) == 1 else f"{len(tally.raters)} raters"
    cases = f"{tally.cases} cases of synthetic data" if tally.synthetic else f"{tally.cases} cases"
    caption = f"Review {tally.review}: {cases}, {raters}."
    facts = {"a": tally.a, "b": tally.b, "review": tally.review, "synthetic": str(tally.synthetic).lower()}
    notes = [
        f"A win is a rating for {tally.a}, and a loss one for {tally.b}.",
        "The exact two-sided sign test counts each study once, for the run that more of its raters "
        "preferred, and leaves tied studies out. It is not corrected for the number of rows.",
    ]
    if not tally.agreement:
        notes.append("Agreement needs two raters of the same cases.")
    outcomes = [
        Section(criterion.capitalize(), [_outcome_row(outcome, facts) for outcome in group])
        for criterion, group in groupby(tally.outcomes, lambda outcome: outcome.criterion)
    ]
    title = f"Blinded review: {tally.a} against {tally.b}"
    tables = [Table("tally", title, caption, _OUTCOME_COLUMNS, outcomes, notes, label_heading="Subset")]
    if tally.agreement:
        pairs = [
            Section(criterion.capitalize(), [_agreement_row(pair, facts) for pair in group])
            for criterion, group in groupby(tally.agreement, lambda pair: pair.criterion)
        ]
        note = "κ is 0 at chance and 1 at full agreement. It is empty where both gave one answer throughout."
        title = "Agreement between raters"
        tables.append(
            Table(_AGREEMENT_TABLE, title, caption, _AGREEMENT_COLUMNS, pairs, [note], label_heading="Raters")
        )
    return tables


def _outcome_row(outcome: Outcome, facts: dict[str, str]) -> Row:
    """Returns an outcome's row, with its wins, ties and losses as counts and as shares."""
    values = asdict(outcome)
    ratings = outcome.win + outcome.tie + outcome.loss
    values |= {f"{name}_share": values[name] / ratings for name in _RESULTS}
    cells = {column.key: Cell(values[column.key]) for column in _OUTCOME_COLUMNS}
    cells["p"] = Cell(outcome.p, remark="<0.001" if outcome.p < 0.001 else "")
    return Row(outcome.subset.capitalize(), cells, facts)


def _agreement_row(pair: Agreement, facts: dict[str, str]) -> Row:
    """Returns the row of one pair of raters."""
    values = {column.key: getattr(pair, column.key) for column in _AGREEMENT_COLUMNS}
    cells = {key: Cell(value) for key, value in values.items() if value is not None}
    return Row(" and ".join(pair.raters), cells, facts)


def _render_text(table: Table) -> str:
    """Returns one of the tally's tables as aligned text, above its notes."""
    panel = score_panel(table, _DIGITS)
    grid = [panel.header]
    for heading, rows in panel.sections:
        grid.append([heading])
        grid += [[f"  {one_line(label.text)}", *(cell.text for cell in cells)] for label, *cells in rows]
    notes = [textwrap.fill(one_line(note), _NOTE_WIDTH) for note in (panel.shared, *table.notes) if note]
    return "\n".join(
        [one_line(table.title), table.caption, "", align_columns(grid, stralign="right"), "", *notes]
    )
