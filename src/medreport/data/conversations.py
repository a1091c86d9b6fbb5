"""Finds the assistant's turns in a conversation, as LLaVA's data and chat interfaces store one."""

from typing import Any

_ROLE_KEYS = ("role", "from")
_TEXT_KEYS = ("content", "value", "text")
_ASSISTANTS = ("assistant", "gpt", "model", "bot")
_OTHER_ROLES = ("user", "human", "system", "developer", "tool")


def assistant_turns(value: Any) -> dict[int, str] | None:
    """Returns the text of each of the assistant's turns by its place, or None if this is no conversation."""
    if not (isinstance(value, list) and value and all(isinstance(turn, dict) for turn in value)):
        return None
    roles = [str(_first_value(turn, _ROLE_KEYS)).strip().lower() for turn in value]
    if not set(roles) <= {*_ASSISTANTS, *_OTHER_ROLES}:
        return None
    return {place: _text_of_turn(value[place]) for place, role in enumerate(roles) if role in _ASSISTANTS}


def _text_of_turn(turn: Any) -> str:
    """Returns a turn's text, which may lie in parts beside its images."""
    if isinstance(turn, dict) and turn.get("type") not in ("reasoning", "thinking"):
        return _text_of_turn(_first_value(turn, _TEXT_KEYS))
    if isinstance(turn, list):
        return "\n".join(filter(None, map(_text_of_turn, turn)))
    return turn if isinstance(turn, str) else ""


def _first_value(turn: dict[str, Any], keys: tuple[str, ...]) -> Any:
    return next((turn[key] for key in keys if turn.get(key) is not None), None)
