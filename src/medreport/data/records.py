"""Finds the records in JSON, however they are laid out, and the values nested in them."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from medreport.errors import MedreportError

_GAP = re.compile(r"(?:[\s\ufeff]|(?:#|//|```)[^\r\n]*)*+")  # space, comments and Markdown fences
_START = re.compile(_GAP.pattern + r'(\[\s*)?\{\s*["}]')

_Records = list[tuple[int, Any]]  # each with its number in the file
_Fit = Callable[[Iterable[str]], int]  # how many of the wanted columns are among these names


def is_json(text: str, path: Path) -> bool:
    return path.suffix.lower() in (".json", ".jsonl") or bool(_START.match(text))


def json_records(text: str, path: Path, fit: _Fit) -> _Records:
    """The records of JSON Lines, of a list, of a list inside an object, or of an object keyed by id.

    A bare text in place of a record becomes the column `text`.
    """
    pairs: list[tuple[str, Any]] = []

    def remember(found: list[tuple[str, Any]]) -> dict[str, Any]:
        pairs[:] = found  # the outermost object comes last, and a dict would drop its repeated ids
        return dict(found)

    decoder, records, position, line = json.JSONDecoder(object_pairs_hook=remember), [], 0, 1
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    try:
        while (gap := _GAP.match(text, position)) and gap.end() < len(text):
            value, end = decoder.raw_decode(text, gap.end())
            if "\\ud" in text[position:end].lower():  # half of an emoji cannot be stored
                whole = json.dumps(value, ensure_ascii=False).encode(errors="replace")
                value = decoder.decode(whole.decode())
            records.append((line + text.count("\n", position, gap.end()), value))
            line, position = line + text.count("\n", position, end), end
    except (ValueError, RecursionError) as error:
        raise MedreportError(f"{path} is not valid JSON: {error}.") from None
    values = [value for _, value in records]
    if len(values) == 1 and isinstance(values[0], list):
        return list(enumerate(({"text": v} if _is_text(v) else v for v in values[0]), 1))
    if len(values) == 1 and isinstance(values[0], dict) and (inner := _inner(pairs, path, fit)):
        return list(enumerate(inner, 1))
    return records if len(dict(records)) == len(records) else list(enumerate(values, 1))


def nested(value: Any, name: str) -> Any:
    """The value at a dotted name, in any case. In a list of objects, that of each."""
    if isinstance(value, list):
        return [nested(item, name) for item in value]
    if not isinstance(value, dict):
        return None
    first, _, rest = name.partition(".")
    found = value.get(first, next((value[key] for key in value if key.lower() == first.lower()), None))
    return nested(found, rest) if rest else found


def dotted_names(value: Any, above: str = "", depth: int = 8) -> Iterator[str]:
    """The name of every value in a record, as in `Description.Caption`."""
    if depth and value and isinstance(value, dict):
        for key, item in value.items():
            yield from dotted_names(item, f"{above}{key}.", depth - 1)
    elif depth and value and isinstance(value, list):
        yield from dotted_names(value[0], above, depth - 1)
    else:
        yield above[:-1]


def _inner(pairs: list[tuple[str, Any]], path: Path, fit: _Fit) -> list[Any]:
    """The records inside a file's one object, or none if it is itself a record."""
    whole = dict(pairs)
    own = fit([*whole, *dotted_names(dict(pairs[:100]))])
    lists = [
        value for value in whole.values() if isinstance(value, list) and value and isinstance(value[0], dict)
    ]
    if fits := [fit([*value[0], *dotted_names(value[0])]) for value in lists]:
        if len(lists) == len(whole) and any(map(str.isdigit, "".join(whole))):  # ids, as pycocoevalcap takes
            return [item | {"id": key} for key, items in pairs for item in items if isinstance(item, dict)]
        if max(fits) > own and fits.count(max(fits)) > 1:
            raise MedreportError(f"{path} holds several lists of records. Save the one to read by itself.")
        if max(fits) > own or not own:
            return lists[fits.index(max(fits))]
    lengths = {len(value) if isinstance(value, list) else 0 for value in whole.values()}
    if (
        own and len(lengths) == 1 and min(lengths) > 1 and path.suffix.lower() != ".jsonl"
    ):  # a list to a column
        return [dict(zip(whole, cells, strict=True)) for cells in zip(*whole.values(), strict=True)]
    if own or "id" in whole:
        return []
    if all(isinstance(value, dict) for _, value in pairs):
        return [value if "id" in map(str.lower, value) else {"id": key} | value for key, value in pairs]
    if path.suffix.lower() != ".jsonl" and all(_is_text(value) for _, value in pairs):
        return [{"id": key, "text": value} for key, value in pairs]
    return []


def _is_text(value: Any) -> bool:
    items = value if isinstance(value, list) else [value]
    return all(isinstance(item, str | None) or item != item for item in items)
