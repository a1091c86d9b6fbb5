"""Groups the rows of one table of predictions by study, and checks and unwraps their texts."""

import json
import logging
import re
from collections.abc import Iterable, Sequence
from itertools import compress
from typing import Any, Literal

import pandas as pd

from medreport.data.cells import parse_list
from medreport.data.headers import find_column
from medreport.data.plain_text.unwrapper import Unwrapper
from medreport.data.tables import BOOLEAN_WORDS, clean_text
from medreport.errors import MedreportError
from medreport.metrics.evaluation.text_tables import (
    TextTable,
    check_length,
)
from medreport.metrics.protocols import strict_words

log = logging.getLogger(__name__)

MAX_WORDS = 2000  # This is for one report. METEOR's time grows with the product of two reports' lengths.

Wrapping = Literal["remove", "warn", "keep"]  # This is done with HTML, reasoning blocks and the like.

_MIN_TOKEN_LIST_LENGTH = 5  # A list of so many single words is one report in tokens, not several reports.
_MAX_LISTED_ROWS = 5
_REXRANK_SECTIONS = ("section_findings", "section_impression")


class StudyRows:
    """A table's rows, grouped by study. Its methods return an item for each study, sorted by id."""

    def __init__(self, texts: TextTable, wrapping: Wrapping) -> None:
        self.unwrappers = {name: Unwrapper() for name in (*texts.columns, "teacher_forced")}
        self._wrapping = wrapping
        self.source = texts.source
        self.table = texts.table
        self._role_columns = texts.columns
        if self.table.empty:
            raise MedreportError(f"{self.source} has a header but no studies.")
        rows: dict[str, list[int]] = {}
        for row, study_id in texts.ids().items():
            rows.setdefault(study_id, []).append(row)
        if "" in rows:
            raise MedreportError(
                f"{self.source}, {name_rows(rows[''])}: the id is empty. Give every row its study's id."
            )
        self._rows = dict(sorted(rows.items()))
        self.first_rows = {study_id: numbers[0] for study_id, numbers in self._rows.items()}

    def log_wrapping(self) -> None:
        """Says what was removed from the texts that have been read, or warns that it was left in them."""
        for role in self._role_columns:
            if not (removed := self.unwrappers[role].describe()):
                continue
            if self._wrapping == "remove":
                log.info("%s: of the %ss, removed %s.", self.source, role, removed)
            else:
                message = "%s: the raw protocol scores the %ss as they are. The others would remove %s."
                log.warning(message, self.source, role, removed)

    def has_column(self, name: str) -> bool:
        return find_column(self.table, [name]) is not None

    def rows_where(self, conditions: Iterable[object]) -> list[int]:
        """Returns the first row of each study whose condition holds."""
        return list(compress(self.first_rows.values(), conditions))

    def references(self) -> list[list[str]]:
        """Returns each study's references. Only a study that lacks a section of ReXrank's may have none."""
        cells = self._cells("reference")
        texts = {row: self._checked_texts(cell, row, "reference") for row, cell in cells.items()}
        # Text without a letter or digit, such as "-", is how a missing reference is often marked.
        references = [
            [text for row in rows for text in texts[row] if any(map(str.isalnum, text))]
            for rows in self._rows.values()
        ]
        if empty_rows := self.rows_where(not reports for reports in references):
            if not any(references) or self._role_columns["reference"] not in _REXRANK_SECTIONS:
                had_text = any(map(str.isalnum, "".join(texts_in(cells[empty_rows[0]]))))
                fault = "holds nothing but special tokens or other wrapping" if had_text else "is empty"
                raise MedreportError(
                    f"{self.source}, {name_rows(empty_rows)}: the reference {fault}, so there is nothing "
                    "to score against. Fill it in or remove the study."
                )
            log.warning(
                "%s: %d of %d studies lack that section and are left out (%s).",
                self.source,
                len(empty_rows),
                len(references),
                name_rows(empty_rows),
            )
        repeats = [
            rows[1] for rows in self._rows.values() if len(rows) > 1 and texts[rows[0]] == texts[rows[1]]
        ]
        if repeats:
            log.warning(
                "%s, %s: an earlier row is repeated. The study counts once.", self.source, name_rows(repeats)
            )
        return references

    def texts(self, name: str) -> list[str]:
        """Returns each study's one value in the column or role `name`. Its rows must agree on it."""
        cells = self._cells(name)
        values = []
        for rows in self._rows.values():
            distinct = {text for row in rows for text in self._checked_texts(cells[row], row, name) or [""]}
            if len(distinct) > 1:
                raise MedreportError(
                    f"{self.source}, {name_rows(rows)}: one id has more than one {name}. A duplicate id may "
                    f"only add a reference: repeat the same {name}, or give each study its own id."
                )
            values.append(distinct.pop())
        return values

    def numbers(self, name: str) -> list[float]:
        """Returns each study's number in the column `name`."""
        values = pd.to_numeric(pd.Series(self.texts(name)), errors="coerce")
        if bad_rows := self.rows_where(values.isna()):
            raise MedreportError(f"{self.source}, {name_rows(bad_rows)}: `{name}` must be a number.")
        return values.tolist()

    def probabilities(self, name: str) -> list[dict[str, float]]:
        """Returns each study's probability of each class, from a column `name` of JSON objects."""
        values = list(map(_parse_probabilities, self.texts(name)))
        if bad_rows := self.rows_where(not row for row in values):
            raise MedreportError(
                f"{self.source}, {name_rows(bad_rows)}: `{name}` must give each class a number from 0 to 1."
            )
        return values

    def booleans(self, name: str) -> list[bool | None]:
        """Returns each study's truth value in the column `name`, or None where it is empty."""
        words = [text.lower() for text in self.texts(name)]
        if bad_rows := self.rows_where(word and word not in BOOLEAN_WORDS for word in words):
            raise MedreportError(
                f"{self.source}, {name_rows(bad_rows)}: `{name}` must be true, false, 1, 0 or empty."
            )
        return [BOOLEAN_WORDS.get(word) for word in words]

    def _cells(self, name: str) -> dict[int, Any]:
        """Returns the cells of the column or role `name`, by row number."""
        return self.table[self._role_columns.get(name) or find_column(self.table, [name])].to_dict()

    def _checked_texts(self, cell: Any, row: int, name: str) -> list[str]:
        """Returns the texts in a cell, and refuses an oversized report or one that is a list of tokens."""
        texts = texts_in(cell)
        for text in texts:
            check_length(text, self.source, row)
        if name in self.unwrappers and self._wrapping != "keep":
            plain_texts = self.unwrappers[name].cell(texts, row)
            texts = list(filter(None, plain_texts)) if self._wrapping == "remove" else texts
        if len(texts) >= _MIN_TOKEN_LIST_LENGTH and all(re.fullmatch("[!-~]+", text) for text in texts):
            raise MedreportError(
                f"{self.source}, row {row}: a report is a list of words, and each would count as a whole "
                "report. Join them with spaces."
            )
        if any(map(_has_too_many_words, texts)):
            raise MedreportError(
                f"{self.source}, row {row}: a report has more than {MAX_WORDS} words, the limit. "
                "Check for a stray quote that joins several rows."
            )
        return texts


def _parse_probabilities(text: str) -> dict[str, float]:
    """Returns the probabilities in a JSON object, or none if the text is anything else."""
    try:
        probabilities = {name: float(value) for name, value in json.loads(text).items()}
    except (ValueError, TypeError, AttributeError):
        return {}
    return probabilities if all(0 <= value <= 1 for value in probabilities.values()) else {}


def _has_too_many_words(text: str) -> bool:
    """Says whether any protocol finds too many words. A script without spaces has one for each character."""
    return len(text) > MAX_WORDS and max(len(text.split()), len(strict_words(text))) > MAX_WORDS


def texts_in(cell: Any) -> list[str]:
    """Returns the texts that are not empty in a cell, which holds one text or a list."""
    if isinstance(cell, list):
        return [text for item in cell for text in texts_in(item)]
    text = clean_text(cell)
    items = parse_list(text)
    if items is not None:
        return texts_in(items)
    return [text] if text else []


def name_rows(rows: Sequence[int]) -> str:
    """Returns a phrase such as "row 3" or "rows 2, 3, 5, 7, 8 and 4 more"."""
    numbers = ", ".join(map(str, sorted(rows)[:_MAX_LISTED_ROWS]))
    if len(rows) > _MAX_LISTED_ROWS:
        return f"rows {numbers} and {len(rows) - _MAX_LISTED_ROWS} more"
    return f"rows {numbers}" if len(rows) > 1 else f"row {numbers}"
