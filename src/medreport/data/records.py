"""Builds a table from records, and finds the records in JSON however they are laid out."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pandas as pd

from medreport.data.conversations import assistant_turns
from medreport.data.headers import (
    HEADER_SEARCH_ROWS,
    ExpectedColumns,
    count_matches,
    find_column,
    require_columns,
)
from medreport.data.rows import ReadOptions, cell_text, check_empty_cells, numbered_table
from medreport.errors import MedreportError

PANDAS_INDEX = "__index_level_0__"  # pandas stores an unnamed index in Parquet under this name.

_FILLER = re.compile(r"(?:[\s\ufeff]|(?:#|//|```)[^\r\n]*)*+")  # It is space, comments and Markdown fences.
_JSON_START = re.compile(_FILLER.pattern + r'(\[\s*)?\{\s*["}]')

NumberedRecords = list[tuple[int, Any]]  # Each record comes after its number in the file.
_Members = list[tuple[str, Any]]  # These are a JSON object's keys and values, with any repeated keys.


def table_from_records(records: NumberedRecords, options: ReadOptions, source: object) -> pd.DataFrame:
    """Returns a table with a column for each key, and for each expected dotted name that has a value."""
    if not records:
        raise MedreportError(f"{source} is empty.")
    for number, record in records:
        if not isinstance(record, dict):
            raise MedreportError(f'{source}, row {number}: expected an object, as in {{"id": ...}}.')
    names = dict.fromkeys(key for _, record in records for key in record if key != PANDAS_INDEX)
    check_empty_cells(sum(len(names) - len(record) for _, record in records), source)

    for name in (name for accepted in options.expected for name in accepted if "." in name):
        without_positions = re.sub(r"\.\d+(?=\.|$)", "", name.lower())
        is_nested = (without_positions in map(str.lower, _dotted_names(record)) for _, record in records)
        if name not in names and any(is_nested):
            names = {name: None} | names
            records = [(number, record | {name: _nested_value(record, name)}) for number, record in records]
    field_names = (name for _, record in records[:HEADER_SEARCH_ROWS] for name in _dotted_names(record))
    require_columns(names, options.required, source, field_names=dict.fromkeys(field_names))
    for accepted in options.expected:
        if column := find_column(names, accepted):
            is_required = accepted in options.required
            records = [
                (number, _with_answer(record, column, is_required, number, source))
                for number, record in records
            ]
            _check_holds_no_object(records, column, source)

    columns = {name.strip(): [cell_text(record.get(name)) for _, record in records] for name in names}
    return numbered_table(columns, [number for number, _ in records])


def is_json(text: str, path: Path) -> bool:
    """Says whether a file is named as JSON, or starts with an object or a list of objects."""
    return path.suffix.lower() in (".json", ".jsonl") or bool(_JSON_START.match(text))


def json_records(text: str, expected: ExpectedColumns, path: Path) -> NumberedRecords:
    """Returns the records of JSON Lines, of a list, of a list inside an object, or of an object keyed by id.

    A bare text in place of a record becomes the column `text`.
    """
    try:
        numbered_values, members = _parse_json_values(text)
    except (ValueError, RecursionError) as error:
        raise MedreportError(f"{path} is not valid JSON: {error}.") from None
    values = [value for _, value in numbered_values]
    if len(values) == 1 and isinstance(values[0], list):
        return list(enumerate(({"text": item} if _is_text(item) else item for item in values[0]), 1))
    if len(values) == 1 and isinstance(values[0], dict):
        return list(enumerate(_records_in_object(members, expected, path), 1)) or numbered_values
    has_own_lines = len(dict(numbered_values)) == len(values)
    return numbered_values if has_own_lines else list(enumerate(values, 1))


def _parse_json_values(text: str) -> tuple[NumberedRecords, _Members]:
    """Returns each top-level value after its line number, and the members of the last object to close.

    In a file that is one object, those are its own members. A dictionary would drop its repeated ids.
    """
    members: _Members = []

    def make_object(pairs: _Members) -> dict[str, Any]:
        members[:] = pairs
        return dict(pairs)

    decoder = json.JSONDecoder(object_pairs_hook=make_object)
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    values = []
    position, line = 0, 1
    while (filler := _FILLER.match(text, position)) and filler.end() < len(text):
        value, end = decoder.raw_decode(text, filler.end())
        if "\\ud" in text[position:end].lower():  # Half of an emoji cannot be stored, so it is replaced.
            value = decoder.decode(json.dumps(value, ensure_ascii=False).encode(errors="replace").decode())
        values.append((line + text.count("\n", position, filler.end()), value))
        line += text.count("\n", position, end)
        position = end
    return values, members


def _records_in_object(members: _Members, expected: ExpectedColumns, path: Path) -> list[Any]:
    """Returns the records inside a file's one object, or none if that object is itself a record."""
    outer = dict(members)
    outer_matches = count_matches([*outer, *_dotted_names(dict(members[:100]))], expected)
    is_json_lines = path.suffix.lower() == ".jsonl"

    record_lists = [
        value
        for value in outer.values()
        if isinstance(value, list) and value and isinstance(value[0], dict) and assistant_turns(value) is None
    ]
    splits = {key: value for key, value in outer.items() if isinstance(value, list)}
    if record_lists and len(splits) > 1 and "train" in map(str.lower, splits):  # R2Gen has {split: [record]}.
        return [
            item | {"split": key} for key, items in splits.items() for item in items if isinstance(item, dict)
        ]
    if record_lists:
        # pycocoevalcap takes {id: [record]}.
        if len(record_lists) == len(outer) and any(map(str.isdigit, "".join(outer))):
            return [item | {"id": key} for key, items in members for item in items if isinstance(item, dict)]
        # COCO has {"images": [record], "annotations": [record]}, of which one is wanted.
        matches = [count_matches([*items[0], *_dotted_names(items[0])], expected) for items in record_lists]
        best = max(matches)
        if best > outer_matches and matches.count(best) > 1:
            raise MedreportError(f"{path} holds several lists of records. Save the one to read by itself.")
        if best > outer_matches or not outer_matches:
            return record_lists[matches.index(best)]

    # pandas writes {column: [cell]}.
    lengths = {len(value) if isinstance(value, list) else 0 for value in outer.values()}
    if outer_matches and len(lengths) == 1 and min(lengths) > 1 and not is_json_lines:
        return [dict(zip(outer, cells, strict=True)) for cells in zip(*outer.values(), strict=True)]
    if outer_matches or "id" in outer:
        return []

    # ReXrank has {id: record}, and R2GenGPT has {id: [text]}.
    if all(isinstance(value, dict) for _, value in members):
        return [value if "id" in map(str.lower, value) else {"id": key} | value for key, value in members]
    if not is_json_lines and all(_is_text(value) for _, value in members):
        return [{"id": key, "text": value} for key, value in members]
    return []


def _is_text(value: Any) -> bool:
    """Says whether a value is text, null or NaN, or a list of those."""
    items = value if isinstance(value, list) else [value]
    return all(isinstance(item, str | None) or item != item for item in items)


def _with_answer(
    record: dict[str, Any], name: str, is_required: bool, row: int, source: object
) -> dict[str, Any]:
    """Returns a record with the assistant's turn in place of any conversation under `name`."""
    answers = assistant_turns(record.get(name))
    if answers is None:
        return record
    if len(answers) > 1 and is_required:
        key = "value" if "value" in record[name][-1] else "content"
        raise MedreportError(
            f"{source}, row {row}: the assistant has {len(answers)} turns. Name the one that is the report, "
            f"counting all turns from 0, as in --column report={name}.{min(answers)}.{key}."
        )
    return record | {name: "\n".join(answers.values())}


def _check_holds_no_object(records: NumberedRecords, name: str, source: object) -> None:
    for number, record in records:
        cell = record.get(name)
        if any(isinstance(item, dict) for item in (cell if isinstance(cell, list) else [cell])):
            raise MedreportError(
                f"{source}, row {number}: {name!r} holds an object, not text. Name a value inside it, as "
                f"in --column report={name}.NAME, or write one flat record for each row, as pandas does "
                'with to_json(orient="records").'
            )


def _nested_value(value: Any, dotted_name: str) -> Any:
    """Returns the value at a dotted name, whatever its case. A list of objects gives a list of values.

    A number picks one item of a list. Without one, a conversation gives itself, for `_with_answer`.
    """
    key, _, rest = dotted_name.partition(".")
    if isinstance(value, list) and key.isdecimal():
        item = value[int(key)] if int(key) < len(value) else None
        return _nested_value(item, rest) if rest else item
    if isinstance(value, list):
        is_conversation = assistant_turns(value) is not None
        return value if is_conversation else [_nested_value(item, dotted_name) for item in value]
    if not isinstance(value, dict):
        return None
    if key not in value:
        key = next((other for other in value if str(other).lower() == key.lower()), key)
    return _nested_value(value.get(key), rest) if rest else value.get(key)


def _dotted_names(value: Any, prefix: str = "", depth: int = 8) -> Iterator[str]:
    """Yields the name of every value in a record, as in `Description.Caption`."""
    if depth and isinstance(value, dict) and value:
        for key, item in value.items():
            yield from _dotted_names(item, f"{prefix}{key}.", depth - 1)
    elif depth and isinstance(value, list) and value:
        yield from _dotted_names(value[0], prefix, depth - 1)
    else:
        yield prefix.removesuffix(".")
