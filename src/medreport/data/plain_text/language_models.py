"""Removes what language models write around a report. Other text is returned as it is."""

import re
from typing import Any

from medreport.data.conversations import assistant_turns

_FLAGS = re.IGNORECASE | re.DOTALL

# A chat template opens the model's turn with one of these.
_ANSWER_MARK = re.compile(
    r"\[/INST\]|<\|im_start\|>\s*assistant\b|<start_of_turn>\s*model\b|<[|｜]assistant[|｜]>"
    r"|<\|start_header_id\|>assistant<\|end_header_id\|>|<\|start\|>assistant\b|### ?Response:",
    _FLAGS,
)
# Decoded without its special tokens, a chat has only the roles' names. A report may name an assistant too.
_PLAIN_CHAT = re.compile(r"(?:\s|<[^<>]{1,30}>|#)*+(?:(?:system|user|human)\s*[:\n]|A chat between)", _FLAGS)
_PLAIN_ANSWER_MARK = re.compile(r"\bassistant:|(?:^|(?<=\.))(?:assistant|model) *\n", _FLAGS | re.MULTILINE)

_THINKING = "think|thinking|thought|reasoning"
_REASONING_START = re.compile(
    rf"<(?:{_THINKING})>|\[think\]|◁think▷|<unused94>|<\|channel\|>analysis", _FLAGS
)
_REASONING_END = re.compile(
    rf"</(?:{_THINKING})>|\[/think\]|◁/think▷|<unused95>|<\|channel\|>final<\|message\|>", _FLAGS
)

_BOX = re.compile(
    r"<(box|bbox|object)>[^<>]*(?:<\w+>[^<>]*)*+</\1>|<\|box_start\|>[^<>]*<\|box_end\|>|<\|det\|>[^<>]*<\|/det\|>"
    r"|</?(?:obj|ref|phrase|grounding)>|<(?:[xy]|loc_?|patch_index_)\d+>",
    _FLAGS,
)
SPECIAL_TOKEN = re.compile(
    r"</?(?:s|bos|eos|sos|pad|start|end|answer|image|image_soft_token|(?:start|end)_of_\w+|unused\d+|extra_id_\d+)>"
    r"|<[|｜]/?[\w▁]{1,30}[|｜]>|\[(?:CLS|SEP|PAD|BOS|EOS)\]|<?\b(?:start|end)seq\b>?",
    _FLAGS,
)

_FENCED = re.compile(r"```[a-z]*\s*+(.*?)(?:```|\Z)", _FLAGS)
_JSON_START = re.compile(r'\s*(?:\[\s*)?\{\s*"')
# A JSON answer holds the report under these keys. Any others, such as `confidence`, are no part of it.
_REPORT_KEY = re.compile(
    r"(?:(?:radiology|generated|final)[ _]?)?"
    r"(?:report|findings?|impressions?|conclusions?|answer|response|output|text|caption|description)",
    _FLAGS,
)


def without_prompt(text: str) -> str:
    """Returns the model's last turn of a text that repeats its prompt."""
    turns = _ANSWER_MARK.split(text)
    if len(turns) == 1 and _PLAIN_CHAT.match(text):
        turns = _PLAIN_ANSWER_MARK.split(text)
    return turns[-1]


def without_reasoning(text: str) -> str:
    """Returns a text without its reasoning, which may have started in the prompt, or may be cut off."""
    *closed, rest = _REASONING_END.split(text)
    before = [parts[0] for part in closed if len(parts := _REASONING_START.split(part)) > 1]
    return " ".join([*before, _REASONING_START.split(rest)[0]])


def without_boxes(text: str) -> str:
    """Returns a grounded report without its boxes, and without the tags around its phrases."""
    return _BOX.sub(" ", text) if "<" in text else text


def without_special_tokens(text: str) -> str:
    """Returns a text without a tokenizer's marks, such as `</s>` and `startseq`."""
    return SPECIAL_TOKEN.sub(" ", text)


def without_json(text: str) -> str:
    """Returns the report inside an answer in JSON, which may stand in a code fence, and may be cut off.

    JSON that has no key for a report stays as it is, since its keys may be the findings.
    """
    fenced = _FENCED.search(text)
    body = fenced[1] if fenced else text
    if not _JSON_START.match(body):
        return body if fenced and fenced[0] == text.strip() else text
    from pydantic_core import from_json

    try:
        # Models break lines inside a string, which JSON forbids.
        answer = from_json(
            re.sub(r"[\r\n\t]", " ", body).encode(errors="replace"), allow_partial="trailing-strings"
        )
    except ValueError:
        return text
    if (turns := assistant_turns(answer)) is not None:
        return turns[-1] if turns else ""
    reports = _report_values(answer)
    return "\n".join(map(_as_lines, reports)) if reports else text


STEPS = {
    "prompt": without_prompt,
    "reasoning": without_reasoning,
    "boxes": without_boxes,
    "tokens": without_special_tokens,
    "json": without_json,
}


def _report_values(value: Any) -> list[Any]:
    """Returns the values of the outermost keys that name a report or one of its sections."""
    if isinstance(value, list):
        return [report for item in value for report in _report_values(item)]
    if not isinstance(value, dict):
        return []
    reports = [item for key, item in value.items() if _REPORT_KEY.fullmatch(key)]
    return reports or _report_values(list(value.values()))


def _as_lines(value: Any) -> str:
    """Returns a JSON value as text. Each item is a line, after its key unless that names a section."""
    if isinstance(value, list):
        return "\n".join(map(_as_lines, value))
    if isinstance(value, dict):
        names = ("" if _REPORT_KEY.fullmatch(key) else f"{key.replace('_', ' ')}: " for key in value)
        return "\n".join(name + _as_lines(item) for name, item in zip(names, value.values(), strict=True))
    if isinstance(value, bool):
        return "yes" if value else "no"
    return "" if value is None else str(value)
