"""Converts the conversation formats that data sets use to one: a list of messages with role and content."""

import json
import re
from typing import Any

from forklab.data.readers.json_rows import has_half_character
from forklab.data.rows import Row, excerpt
from forklab.data.values import as_text, keyword
from forklab.errors import InputError

Message = dict[str, str]

_ROLES = {
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", "ai"), "assistant"),
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("tool", "observation", "function"), "tool"),
}
_SPEAKER = re.compile(r"(?:^\s*|\n\n)(Human|Assistant):")
_ENCODED_TURNS = re.compile(r"""\s*\[?\s*\{\s*["'](role|from|content|value)["']\s*:""")


def message(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def decode_cell(value: Any, where: str) -> Any:
    """A list or object that a table stores as JSON text."""
    if not isinstance(value, str):
        return value
    try:
        decoded = json.loads(value, strict=False)
    except (ValueError, RecursionError):
        raise InputError(
            f"{where}: {excerpt(value)} is not valid JSON. Write lists with json.dumps, not str."
        ) from None
    if has_half_character(value, decoded):
        raise InputError(f"{where}: a \\ud… escape is half of a character. Remove it.")
    return decoded


def is_transcript(value: Any) -> bool:
    """Whether it is text like Anthropic's `Human: … Assistant: …`."""
    return isinstance(value, str) and value.lstrip().startswith("Human:") and "\n\nAssistant:" in value


def holds_turns(value: Any) -> bool:
    return isinstance(value, list | dict) or (isinstance(value, str) and bool(_ENCODED_TURNS.match(value)))


def read_turns(value: Any, where: str) -> list[Message]:
    if is_transcript(value):
        parts = _SPEAKER.split(value)[1:]
        pairs = zip(parts[::2], parts[1::2], strict=True)
        return [message(_ROLES[speaker.lower()], content.strip()) for speaker, content in pairs]
    turns = decode_cell(value, where)
    turns = [turns] if isinstance(turns, dict) else turns
    if not isinstance(turns, list) or not turns or not all(isinstance(turn, dict) for turn in turns):
        raise InputError(
            f'{where}: expected messages like [{{"role": "user", "content": …}}], not {excerpt(value)}.'
        )
    return [_turn(Row(turn, f"{where}, message {number}")) for number, turn in enumerate(turns, 1)]


def _turn(turn: Row) -> Message:
    sharegpt = turn.get("role") is None and turn.column("from") is not None
    speaker = turn.need("from" if sharegpt else "role")
    role = _ROLES.get(keyword(str(speaker)))
    if role is None:
        known = "system, user, assistant or tool"
        raise InputError(f"{turn.origin}: the role {excerpt(speaker)} is not {known}.")
    if turn.get("tool_calls"):
        raise InputError(f"{turn.origin}: tool calls cannot be read. Write the call into `content`.")
    content = turn.need("value" if sharegpt and turn.column("content") is None else "content")
    if isinstance(content, list) and all(isinstance(part, dict) and "text" in part for part in content):
        return message(role, "".join(as_text(part["text"], turn.origin) for part in content))
    return message(role, as_text(content, turn.origin))
