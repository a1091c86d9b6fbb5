"""Finds the ids and the texts in anyone's table, and checks that the rows of several tables can be paired."""

import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import pandas as pd

from medreport.data.headers import MissingColumnError, describe_columns, find_column
from medreport.data.readers.table_columns import COLUMN_NAMES
from medreport.data.report_lines import LINE_NAMES, join_lines
from medreport.data.tables import TableSource, clean_id, read_table
from medreport.errors import MedreportError

log = logging.getLogger(__name__)

ID_NAMES = ("id", "study_id", "image_id", "uid", "question_id", *COLUMN_NAMES["id"])
MAX_CHARACTERS = 50_000  # One report may have this many, with its markup.

_SENTENCE_ENDS = tuple(".!?。।")


@dataclass(frozen=True)
class Role:
    """A kind of text that a table must hold, such as the prediction, and the names that its column may have.

    The earliest of the `preferred` names wins. Failing those, the first group of `fallbacks` that the table
    has a name of decides, and two names of that group are an error.
    """

    name: str
    preferred: Sequence[str]
    fallbacks: Sequence[Sequence[str]] = ()

    @property
    def column_names(self) -> list[str]:
        """Returns every name that the column may have."""
        return list(dict.fromkeys([*self.preferred, *(name for group in self.fallbacks for name in group)]))

    def preferring(self, column: str | None) -> "Role":
        """Returns this role with the user's own name for its column, if there is one, before the others."""
        return replace(self, preferred=[column, *self.preferred]) if column else self


class TextTable:
    """A table of reports, with the columns that hold its ids and the texts of each role.

    `columns` gives the column of each role. If the first row was read as data but may be a header,
    `header_error` is the error to raise unless another table settles the question.
    """

    def __init__(
        self,
        source: TableSource,
        roles: Sequence[Role],
        id_names: Sequence[str],
        *,
        header: bool,
        encoding: str | None,
        needs_id: bool = False,
    ) -> None:
        self.source = source
        self.table, self.header_error = _read(source, roles, id_names, header=header, encoding=encoding)
        self.is_headerless = list(self.table) == [str(n + 1) for n in range(self.table.shape[1])]
        self.id_column = find_column(self.table, id_names)
        if needs_id and not self.id_column:
            raise MedreportError(f"{source} has no column named {id_names[0]!r}. {self.describe_columns()}")
        self.columns = {role.name: self._find_role(role, is_only_role=len(roles) == 1) for role in roles}
        if len({self.id_column, *self.columns.values()}) <= len(roles):
            raise MedreportError(
                f"{source}: one column cannot have two roles. {self.describe_columns()} "
                "Name another with --column."
            )
        self._blank_rows = []
        if isinstance(source, Path):  # A file may have stray blank lines, but a list has none.
            self._blank_rows = [row for row, *cells in self.table.itertuples() if not any(cells)]
        if self.id_column or len(roles) > 1:  # Otherwise a blank row is an empty text, which keeps its place.
            self.table = self.table.drop(self._blank_rows)

    def join_lines(self) -> None:
        """Leaves one row for each report that has a row for every line, if a column numbers them."""
        if self.id_column and (column := find_column(self.table, LINE_NAMES)):
            joined = join_lines(self.table, self.id_column, column, self.columns.values(), self.source)
            if joined is not None:
                self.table = joined[~joined[[self.id_column, *self.columns.values()]].map(str).duplicated()]

    def ids(self) -> dict[int, str]:
        """Returns the id of each row by its number. Without ids, the rows are counted from 1."""
        if not self.id_column:
            return {row: str(position) for position, row in enumerate(self.table.index, 1)}
        ids = {}
        for row, cell in self.table[self.id_column].to_dict().items():
            if isinstance(cell, list):
                raise MedreportError(
                    f"{self.source}, row {row}: the id is a list. Write one record for each study."
                )
            ids[row] = clean_id(cell, self.source, row)
        return ids

    def drop_trailing_blanks(self, min_length: int = 0) -> None:
        """Drops the blank rows at the end, except for those among the first `min_length` rows."""
        last_filled_row = max(self.table.index.difference(self._blank_rows), default=0)
        self.table = self.table.head(max(min_length, len(self.table.loc[:last_filled_row])))

    def other_columns(self) -> dict[str, list[str]]:
        """Returns the cells of each column that has no role."""
        return self.table.drop(columns=list(self.columns.values())).to_dict("list")

    def describe_columns(self) -> str:
        """Returns a sentence about the columns, for an error message."""
        if not self.is_headerless:
            return describe_columns(self.table)
        count = self.table.shape[1]
        return f"Its columns are numbered from 1 to {count}." if count > 1 else "It has one column."

    def _find_role(self, role: Role, *, is_only_role: bool) -> str:
        """Returns the column that holds the texts of a role."""
        if column := find_column(self.table, role.preferred):
            return column
        if is_only_role and list(self.table) == ["1"] and not role.preferred[0].isdigit():
            return "1"
        for names in role.fallbacks:
            candidates = {column for name in names if (column := find_column(self.table, [name]))}
            if len(candidates) == 1:
                return candidates.pop()
            if candidates:
                break
        raise MedreportError(
            f"It is not clear which column of {self.source} holds the {role.name}s. "
            f"{self.describe_columns()} Name it with --column {role.name}=NAME."
        )


def check_length(report: str, source: TableSource, row: int) -> None:
    """Refuses a report that has more than `MAX_CHARACTERS` characters."""
    if len(report) > MAX_CHARACTERS:
        raise MedreportError(
            f"{source}, row {row}: a report has {len(report):,} characters, and the limit is "
            f"{MAX_CHARACTERS:,}. Check for a stray quote that joins several rows."
        )


def use_shared_ids(tables: Sequence[TextTable]) -> None:
    """Takes the ids from a column whose name all the tables share, if there is one. Two such must agree."""
    candidates = ([find_column(texts.table, [name]) for texts in tables] for name in dict.fromkeys(ID_NAMES))
    shared = [columns for columns in candidates if all(columns)]
    if not shared:
        return
    for texts, column in zip(tables, shared[0], strict=True):
        texts.id_column = column
    for columns in shared[1:]:
        first, *others = map(_values_by_id, tables, columns)
        if any(
            values.isdisjoint(other.get(key, values)) for other in others for key, values in first.items()
        ):
            raise MedreportError(
                f"The columns {shared[0][0]!r} and {columns[0]!r} pair the rows of {tables[0].source} and "
                f"{tables[-1].source} differently. Name the study's id with --column id=NAME."
            )


def align_rows(tables: Sequence[TextTable]) -> None:
    """Refuses the tables unless all have ids, or none has and their rows can be paired in order.

    In the second case, blank rows past the end of the last table, which has the references, are dropped.
    """
    with_ids = [texts for texts in tables if texts.id_column]
    without_ids = [texts for texts in tables if not texts.id_column]
    if not without_ids:
        return
    if with_ids:
        raise without_ids[0].header_error or MedreportError(
            f"{with_ids[0].source} has ids, but no column of {without_ids[0].source} is known to hold them. "
            f"{without_ids[0].describe_columns()} "
            "Name it with --column id=NAME. Rows are paired in order only if no file has ids."
        )
    *predictions, references = tables
    references.drop_trailing_blanks()
    for texts in predictions:
        texts.drop_trailing_blanks(min_length=len(references.table))
    _check_equal_lengths(tables)
    _check_no_unnamed_ids(tables)
    if predictions:
        log.info("The files have no ids, so their %d rows are paired in order.", len(references.table))


def _read(
    source: TableSource, roles: Sequence[Role], id_names: Sequence[str], *, header: bool, encoding: str | None
) -> tuple[pd.DataFrame, MedreportError | None]:
    """Returns the table, and the error to raise if its first row, which was read as data, may be a header.

    A file in which no header is found is accepted as one column of texts, if only one role is wanted.
    """
    read = partial(read_table, source, encoding=encoding, in_order=True)
    role_names = [role.column_names for role in roles]
    if not header:
        return read(optional=[*role_names, id_names], header=False), None

    flags = " ".join(f"--column {role.name}=NAME" for role in roles)
    alternative = ", or a file of references with --references" if len(roles) > 1 else ""
    advice = f"Name your own with {flags}{alternative}. If the first row is data, add --no-header."
    is_plain_text = isinstance(source, Path) and source.suffix.lower() == ".txt"
    try:
        table = read(expect=role_names, optional=[id_names])
        has_sentence = any(" " in name and name.endswith(_SENTENCE_ENDS) for name in table)
        if find_column(table, id_names) or not has_sentence:
            return table, None
        header_error = MedreportError(f"{source} has a sentence where its header should be. {advice}")
    except MissingColumnError as error:
        header_error = MissingColumnError(f"{error} {advice}")
    except MedreportError as error:
        if not is_plain_text:  # In plain text, a report with "impression" in it can pass for a header.
            raise
        header_error = error

    if len(roles) > 1:
        raise header_error
    try:
        table = read(header=False)
    except MedreportError:
        raise header_error from None
    # pandas calls the column of a nameless Series 0, and leaves the name of its index blank.
    if table.head(1).to_numpy().tolist() in ([["0"]], [["", "0"]]):
        names = ["unnamed index", roles[0].preferred[0]]
        return table.iloc[1:].set_axis(names[-table.shape[1] :], axis=1), None
    if list(table) != ["1"] or not any(table["1"]):
        raise header_error
    texts = [str(cell).strip() for cell in table["1"] if cell]
    return table, header_error if _may_start_with_header(texts, is_plain_text=is_plain_text) else None


def _may_start_with_header(texts: Sequence[str], *, is_plain_text: bool) -> bool:
    """Says whether the first text is no sentence, and is either very short or unlike the others."""
    first, *others = texts
    if first.endswith(_SENTENCE_ENDS):
        return False
    words = len(first.split())
    is_very_short = words <= (1 if is_plain_text else 3)
    is_unlike_others = all(text.endswith(_SENTENCE_ENDS) or len(text.split()) > 2 * words for text in others)
    return is_very_short or (words <= 8 and is_unlike_others)


def _values_by_id(texts: TextTable, column: str | None) -> dict[str, set[str]]:
    """Returns the values that a column has in the rows of each id."""
    values: dict[str, set[str]] = {}
    for study_id, cell in zip(texts.table[texts.id_column], texts.table[column], strict=True):
        values.setdefault(str(study_id), set()).add(str(cell))
    return values


def _check_equal_lengths(tables: Sequence[TextTable]) -> None:
    """Refuses tables of unequal length, and any whose first row may be a header."""
    lengths_agree = len({len(texts.table) for texts in tables}) == 1
    # Among files of one length, a first row of data in one shows that the others have no header either.
    one_starts_with_data = any(texts.is_headerless and not texts.header_error for texts in tables)
    header_errors = [texts.header_error for texts in tables if texts.header_error]
    if header_errors and not (lengths_agree and one_starts_with_data):
        raise header_errors[0]
    if not lengths_agree:
        counts = ", ".join(f"{len(texts.table)} in {texts.source}" for texts in tables)
        raise MedreportError(
            f"Files without ids are paired row by row, but their numbers of rows differ: {counts}. "
            "Give each study one row, and an empty prediction an empty one."
        )


def _check_no_unnamed_ids(tables: Sequence[TextTable]) -> None:
    """Refuses a column that may identify the studies, unless every table has its cells in the same order."""
    reference_columns = tables[-1].other_columns()
    for texts in tables:
        for name, cells in texts.other_columns().items():
            is_suspect = _looks_like_ids(cells) or _is_reordering(cells, reference_columns.get(name, []))
            if is_suspect and any(cells not in other.table.to_dict("list").values() for other in tables):
                raise MedreportError(
                    f"{texts.source}: the column {name!r} may hold ids, so rows are not paired in order. "
                    f"{texts.describe_columns()} Name the ids with --column id=NAME, or remove that column."
                )


def _looks_like_ids(cells: list[str]) -> bool:
    """Says whether cells are single words that mostly differ, and neither measurements nor a row count."""
    row_counts = [list(map(str, range(start, start + len(cells)))) for start in (0, 1)]
    return (
        all(isinstance(cell, str) and not re.search(r"\s|^-?\d+\.\d+$", cell.strip()) for cell in cells)
        and len(set(cells)) > max(1, len(cells) / 2)
        and cells not in row_counts
    )


def _is_reordering(cells: list[str], other_cells: list[str]) -> bool:
    """Says whether two columns have the same values in different orders."""
    return cells != other_cells and sorted(map(str, cells)) == sorted(map(str, other_cells))
