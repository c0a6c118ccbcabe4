"""Converts the conversation formats that data sets use to one: the messages that chat templates read."""

import json
import re
from typing import Any

from forklab.data.readers.json_rows import has_half_character
from forklab.data.rows import Row, column_key, excerpt
from forklab.data.values import as_text, keyword
from forklab.errors import InputError
from forklab.text.chat_format import TEXT_FIELDS
from forklab.text.template import REASONING_FIELDS, Message

# A turn's flags stay under this key, as they were written, until a view that scores turns reads them.
FLAGS = "flags"
LEARN_FLAGS = ("weight", "loss_weight", "loss_scale", "train", "training", "trainable", "learn", "loss")
LOSS_MASKS = ("loss_mask", "step_loss_mask")  # These too are 1 for what is learned.
MASK_FLAGS = ("mask", "masked")
SPAN_FLAGS = ("train_detail", "training_detail")
TURN_FLAGS = (*LEARN_FLAGS, *LOSS_MASKS, *MASK_FLAGS, *SPAN_FLAGS)
MEDIA = ("image", "images", "video", "videos", "audio", "audios")

_ROLES = {
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", "ai", "function_call"), "assistant"),
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("tool", "observation", "function"), "tool"),
}
_PLAIN_KEYS = frozenset(["role", "content", "from", "value"])
_SPEAKER = re.compile(r"(?:^\s*|\n\n)(Human|Assistant):")
_ENCODED_TURNS = re.compile(r"""\s*\[?\s*\{\s*["'](role|from|content|value)["']\s*:""")
_COLUMNAR = re.compile(r"\.(parquet|arrow)\b")


class FieldError(InputError):
    """A field that bears on training and cannot be honoured."""


def message(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def is_given(value: Any) -> bool:
    """Tables fill the cells that a row lacks with null, NaN or nothing."""
    if isinstance(value, str):
        return value.strip() not in ("", "[]", "{}", "null")
    return value is not None and value == value and value not in ([], {})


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


def json_field(value: Any, where: str) -> Any:
    """A field that a template prints as JSON, such as `tools`, in plain JSON values."""
    if isinstance(value, str):
        try:
            return decode_cell(value, where)
        except InputError as error:
            raise FieldError(str(error)) from None
    # Parquet and Arrow give each object the keys of all the others, with null for their values.
    hook = _without_nulls if _COLUMNAR.search(where) else None
    return json.loads(json.dumps(value, default=str), object_hook=hook)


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
    turns = turns.get("messages", [turns]) if isinstance(turns, dict) else turns
    if not isinstance(turns, list) or not turns or not all(isinstance(turn, dict) for turn in turns):
        raise InputError(
            f'{where}: expected messages like [{{"role": "user", "content": …}}], not {excerpt(value)}.'
        )
    return [_turn(Row(turn, f"{where}, message {number}")) for number, turn in enumerate(turns, 1)]


def _turn(turn: Row) -> Message:
    sharegpt = turn.get("role") is None and turn.column("from") is not None
    speaker = turn.need("from" if sharegpt else "role")
    role = _ROLES.get(spoken := keyword(str(speaker)))
    if role is None:
        known = "system, user, assistant or tool"
        raise InputError(f"{turn.origin}: the role {excerpt(speaker)} is not {known}.")
    column = "value" if sharegpt and turn.column("content") is None else "content"
    fields = {} if turn.fields.keys() <= _PLAIN_KEYS else _other_fields(turn, role)
    if spoken == "function_call":  # LlamaFactory writes the call in place of the content.
        return message(role, "") | fields | {"tool_calls": _tool_calls(turn.need(column), turn.origin)}
    content = (
        (turn.get(column) or "") if fields.keys() & {"tool_calls", "function_calls"} else turn.need(column)
    )
    if isinstance(content, list) and all(isinstance(part, dict) for part in content):
        return _from_parts(message(role, "") | fields, content, turn.origin)
    if role == "tool" and isinstance(content, dict):
        content = json.dumps(json_field(content, turn.origin), ensure_ascii=False)
    return message(role, as_text(content, turn.origin)) | fields


def _other_fields(turn: Row, role: str) -> Message:
    given = {column_key(name): value for name, value in turn.fields.items() if is_given(value)}
    fields: Message = {}
    if reasoning := next((name for name in REASONING_FIELDS if name in given), None):
        if not isinstance(given[reasoning], str):
            raise FieldError(
                f"{turn.origin}: '{reasoning}' is not text. Add `ignore: {reasoning}` to the source."
            )
        fields["reasoning_content"] = given[reasoning]
    if calls := given.get("tool_calls") or given.get("function_call"):
        if role != "assistant":
            raise InputError(f"{turn.origin}: a {role} turn cannot have 'tool_calls'. Move or remove them.")
        fields["tool_calls"] = _tool_calls(calls, turn.origin)
    for name in (*TEXT_FIELDS, "tool_call_id"):
        if (value := given.get(name)) is not None:
            fields[name] = value if isinstance(value, str) else json.dumps(value, default=str)
    if media := next((name for name in MEDIA if name in given), None):
        raise FieldError(f"{turn.origin}: it has '{media}', and only text can be trained. Remove the row.")
    if flags := {name: value for name, value in given.items() if name in TURN_FLAGS}:
        fields[FLAGS] = flags
    return fields


def _from_parts(turn: Message, parts: list[dict[str, Any]], where: str) -> Message:
    for part in parts:
        if part.get("type") in REASONING_FIELDS:
            text = as_text(part.get(part["type"]) or part.get("text"), where)
            turn["reasoning_content"] = turn.get("reasoning_content", "") + text
        elif part.get("text") is not None:
            turn["content"] += as_text(part["text"], where)
        else:
            kind = excerpt(part.get("type") or next(iter(part), ""))
            raise InputError(
                f"{where}: it has a part of type {kind}, and only text can be read. Remove the row."
            )
        if flags := {name: value for name, value in part.items() if name in TURN_FLAGS and is_given(value)}:
            # Flags on some of a turn's parts would score spans of it.
            turn[FLAGS] = turn.get(FLAGS, {}) | (
                flags if len(parts) == 1 else {f"{min(flags)} of a part": ""}
            )
    return turn


def _tool_calls(value: Any, where: str) -> list[dict[str, Any]]:
    """Calls in OpenAI's form, whether or not they come wrapped in `function`."""
    calls, read = json_field(value, where), []
    for call in calls if isinstance(calls, list) else [calls]:
        function = call.get("function") or call if isinstance(call, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise InputError(f"{where}: the tool call {excerpt(call)} needs a `name` and `arguments`.")
        arguments = function.get("arguments", function.get("parameters")) or {}
        if not isinstance(decode_cell(arguments, f"{where}, the tool call's arguments"), dict):
            raise InputError(
                f"{where}: the tool call's arguments {excerpt(arguments)} are not a JSON object."
            )
        id = {"id": call["id"]} if call.get("id") else {}
        read.append(id | {"type": "function", "function": {"name": function["name"], "arguments": arguments}})
    return read


def _without_nulls(fields: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if value is not None}
