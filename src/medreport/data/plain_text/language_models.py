"""Removes what language models write around a report. Other text is returned as it is."""

import ast
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from medreport.data.conversations import assistant_turns
from medreport.errors import MedreportError

_FLAGS = re.IGNORECASE | re.DOTALL

# A chat template opens the model's turn with one of these.
_ANSWER_MARK = re.compile(
    r"\[/INST\]|<\|im_start\|>\s*assistant\b|<start_of_turn>\s*model\b|<[|｜]assistant[|｜]>"
    r"|<\|start_header_id\|>assistant<\|end_header_id\|>|<\|start\|>assistant\b",
    _FLAGS,
)
# Other chats have only the roles' names. A report may name an assistant too, so both turns must be there.
_PLAIN_CHATS = [
    (re.compile(question, re.MULTILINE), re.compile(answer, re.MULTILINE))
    for question, answer in (
        (r"\b(?:USER|HUMAN):|<image>", r"\bASSISTANT:"),
        (r"^(?:<[^<>]{1,30}>|#++ ?)*+(?:User|Human):", r"(?:^|(?<=[.?!>])|(?<=###)) ?Assistant:"),
        (r"^user *$", r"(?:^|(?<=[.?!]))(?:assistant|model) *$"),
        (r"^### ?Instruction", r"^### ?Response:?"),
    )
]

_THINKING = "think|thinking|thought|reasoning"
_REASONING_START = re.compile(
    rf"<(?:{_THINKING})>|<\|(?:begin_of|start)_(?:{_THINKING})\|>|\[think\]|◁think▷|<unused94>"
    r"|<\|channel\|>analysis",
    _FLAGS,
)
_REASONING_END = re.compile(
    rf"</(?:{_THINKING})>|<\|end_(?:of_)?(?:{_THINKING})\|>|\[/think\]|◁/think▷|<unused95>"
    r"|<\|channel\|>final<\|message\|>",
    _FLAGS,
)

# Python 3.11.2 fails to match the inner tags with a possessive repeat, so they are in an atomic group.
_BOX = re.compile(
    r"<(box|bbox|object)>[^<>]*+(?>(?:<\w+>[^<>]*+){0,40})</\1>"
    r"|<\|box_start\|>[^<>]*<\|box_end\|>|<\|det\|>[^<>]*<\|/det\|>"
    r"|</?(?:obj|ref|phrase|grounding)>|<(?:[xy]|loc_?|patch_index_)\d+>",
    _FLAGS,
)
_SPECIAL_TOKEN = re.compile(
    r"</?(?:s|bos|eos|sos|pad|start|end|answer|image|image_soft_token|(?:start|end)_of_\w+|unused\d+|extra_id_\d+)>"
    r"|<[|｜]/?[\w▁]{1,30}[|｜]>|\[(?:CLS|SEP|PAD|BOS|EOS)\]|<?\b(?:start|end)seq\b>?",
    _FLAGS,
)

# An answer may follow a few words such as "Here is the report:", and lie in a code fence.
_FENCED = re.compile(r"(?:[^`.]{0,100}:)?\s*+```(?:[a-z]*+[ \r]*\n|json)?(.*?)(?:```[^`]{0,200})?", re.DOTALL)
_OBJECT = re.compile(r"""(?:[^`.{\[]{0,100}:)?\s*+((?:\[\s*+)?\{\s*+["'].*)""", re.DOTALL)
# A JSON answer holds the report under one of the first keys. Those of the second kind are no part of it.
_REPORT_KEY = re.compile(
    r"(?:(?:radiology|generated|final|key)[ _]?)?"
    r"(?:report|findings?|impressions?|conclusions?|answer|response|result|output|text|caption|description)",
    _FLAGS,
)
_OTHER_KEY = re.compile(
    rf"{_THINKING}|thoughts|rationale|explanation|confidence|score|(?:\w+_)?id|model|status|role|prompt|question"
    r"|view|modality|exam|language|disclaimer|b?box(?:es)?",
    _FLAGS,
)


def without_prompt(text: str) -> str:
    """Returns the model's last turn of a text that repeats its prompt."""
    turns = _ANSWER_MARK.split(text)
    for question, answer in _PLAIN_CHATS:
        if len(turns) == 1 and question.search(text):
            turns = answer.split(text)
    # A model may open a further turn as it ends. An answer that is empty stays so.
    is_stray_mark = len(turns) > 2 and not turns[-1].strip()
    return turns[-2 if is_stray_mark else -1]


def without_reasoning(text: str) -> str:
    """Returns a text without its reasoning, which may have started in the prompt, or may be cut off."""
    *closed, rest = _REASONING_END.split(text)
    before = [parts[0] for part in closed if len(parts := _REASONING_START.split(part)) > 1]
    answer, *unclosed = _REASONING_START.split(rest)
    tagged = [part.partition("<answer>")[2] for part in unclosed]  # That tag ends the reasoning too.
    return " ".join([*before, answer, *tagged])


def without_boxes(text: str) -> str:
    """Returns a grounded report without its boxes, and without the tags around its phrases."""
    return _BOX.sub(" ", text) if "<" in text else text


def without_special_tokens(text: str) -> str:
    """Returns a text without a tokenizer's marks, such as `</s>` and `startseq`."""
    return _SPECIAL_TOKEN.sub(" ", text)


def without_json(text: str) -> str:
    """Returns the report inside an answer in JSON, which may stand in a code fence, and may be cut off.

    JSON stays as it is if it has no key for a report, or answers by truth values or numbers under that key.
    The labeller reads those as a form.
    """
    if fenced := _FENCED.fullmatch(text):
        text = fenced[1]
    match = _OBJECT.fullmatch(text)
    answer = _parse(match[1]) if match else None
    if (turns := assistant_turns(answer)) is not None:
        if len(turns) > 1:
            raise MedreportError(
                f"the assistant has {len(turns)} turns. Keep only the one that is the report"
            )
        return "".join(turns.values())
    if isinstance(answer, list) and len(answer) == 1:
        (answer,) = answer
    if not (isinstance(answer, dict) and any(map(_is_report_key, answer))):
        return text
    # Beside the report, a truth value or a number only repeats it.
    parts = {key: value for key, value in answer.items() if not isinstance(value, int | float)}
    lines = list(_lines(parts))
    return text if None in lines else "\n".join(map(str, lines))


STEPS = {
    "prompt": without_prompt,
    "reasoning": without_reasoning,
    "boxes": without_boxes,
    "tokens": without_special_tokens,
    "json": without_json,
}


def _parse(text: str) -> Any:
    """Returns the value that JSON or Python's notation spells, or None if the text is neither."""
    from pydantic_core import from_json

    one_line = re.sub(r"[\r\n\t]", " ", text)  # Models break lines inside a string, which both forbid.
    with suppress(ValueError):
        return from_json(one_line.encode(errors="replace"), allow_partial="trailing-strings")
    with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return ast.literal_eval(one_line)
    return None


def _is_report_key(key: object) -> bool:
    return bool(_REPORT_KEY.fullmatch(str(key)))


def _lines(value: Any, label: str = "") -> Iterator[str | None]:
    """Yields each text in a JSON value, after its key unless that names the report, and None for a number."""
    if isinstance(value, dict):
        for key, item in value.items():
            if not _OTHER_KEY.fullmatch(str(key)):
                yield from _lines(item, label if _is_report_key(key) else f"{label}{key}: ".replace("_", " "))
    elif isinstance(value, list):
        for item in value:
            # The keys of an object in a list belong together, as a finding and its side do.
            is_form = isinstance(item, dict) and sum(not _OTHER_KEY.fullmatch(str(key)) for key in item) > 1
            yield from [None] if is_form else _lines(item, label)
    elif value is not None:
        yield label + value if isinstance(value, str) else None
