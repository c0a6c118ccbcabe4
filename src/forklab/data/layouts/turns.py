"""The turns of a chat, in any format that data sets use, as the messages that chat templates read.

Rows and turns may have fields that bear on training besides their text, such as `weight` or `tools`. Each
such field is honoured or refused by name.
"""

import json
import re
from collections.abc import Collection
from contextlib import suppress
from typing import Any

from forklab.data.readers.json_rows import has_half_character
from forklab.data.rows import Row, as_boolean, as_number, as_text, column_key, excerpt, keyword
from forklab.errors import InputError
from forklab.study.sources import Selection
from forklab.text.chat_format import ARGUMENTS, TEXT_FIELDS, UNSCORED
from forklab.text.template import REASONING_FIELDS, Message

# A turn's flags stay under this key, as they were written, until a view that scores turns reads them.
FLAGS = "flags"
LEARN_FLAGS = ("weight", "loss_weight", "loss_scale", "train", "training", "trainable", "learn", "loss")
LOSS_MASKS = ("loss_mask", "step_loss_mask")  # Despite their names, 1 means that the turn is learned.
MASK_FLAGS = ("mask", "masked")
SPAN_FLAGS = ("train_detail", "training_detail")
TURN_FLAGS = (*LEARN_FLAGS, *LOSS_MASKS, *MASK_FLAGS, *SPAN_FLAGS)
MESSAGES = ("messages", "conversations", "conversation")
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
_ENCODED_CHAT = re.compile(r'\s*\{.*"(messages|conversations?)"\s*:\s*\[', re.DOTALL)
_COLUMNAR = re.compile(r"\.(parquet|arrow)\b")

NOT_TO_LEARN = "marked as not to learn"
ROW_FLAGS = ("weight", "sample_weight", "loss_weight", "train", "kto_tag")
ARGUMENT_FIELDS = ("tools", "functions", "documents", "chat_template_kwargs")

_VERDICTS = {
    **dict.fromkeys(("desirable", "good", "chosen"), True),
    **dict.fromkeys(("undesirable", "bad", "rejected"), False),
}
# `apply_chat_template` would take these names for its own options, so a row must not set them.
_RESERVED_ARGUMENTS = frozenset(
    [
        *("self", "messages", "conversation", "conversations", "chat_template", "add_generation_prompt"),
        *("continue_final_message", "tokenize", "padding", "truncation", "max_length", "return_tensors"),
        *("return_dict", "return_assistant_tokens_mask", "tokenizer_kwargs", "sanitize_control_tokens"),
    ]
)
_SYNONYMS = (REASONING_FIELDS, ("tools", "functions"), ("tool_calls", "function_call"))


class FieldError(InputError):
    """A field that bears on training and cannot be honoured."""


def message(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def is_given(value: Any) -> bool:
    """Whether a cell has a value. Tables fill the cells that a row lacks with null, NaN or nothing."""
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
    """Whether a value is text like Anthropic's `Human: … Assistant: …`."""
    return isinstance(value, str) and value.lstrip().startswith("Human:") and "\n\nAssistant:" in value


def holds_turns(value: Any) -> bool:
    return isinstance(value, list | dict) or (isinstance(value, str) and bool(_ENCODED_TURNS.match(value)))


def is_turn_list(value: Any) -> bool:
    """Whether a cell holds messages, and not some other list or object."""
    if isinstance(value, str):
        return bool(_ENCODED_TURNS.match(value))
    first = value[0] if isinstance(value, list) and value else value
    return isinstance(first, dict) and bool(first.keys() & {"role", "from"})


def chat_in(value: Any) -> dict[str, Any] | None:
    """A cell's whole chat, `{"messages": [...], ...}`, which a table stores as JSON text."""
    if isinstance(value, str) and _ENCODED_CHAT.match(value):
        with suppress(InputError):
            value = decode_cell(value, "")
    if not isinstance(value, dict):
        return None
    turns = next((value[name] for name in MESSAGES if is_turn_list(value.get(name))), None)
    return None if turns is None else value | {"messages": turns}


def read_turns(value: Any, where: str) -> list[Message]:
    if is_transcript(value):
        parts = _SPEAKER.split(value)[1:]
        pairs = zip(parts[::2], parts[1::2], strict=True)
        return [message(_ROLES[speaker.lower()], content.strip()) for speaker, content in pairs]
    turns = decode_cell(value, where)
    if chat := chat_in(turns):
        system = [message("system", chat["system"])] if is_given(chat.get("system")) else []
        turns = [*system, *decode_cell(chat["messages"], where)]
    turns = [turns] if isinstance(turns, dict) else turns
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
        # An image's part has a `value` too, which is its address.
        is_text = part.get("type") in (None, "text", "input_text", "output_text", *REASONING_FIELDS)
        names = ("text", "value", "content") if is_text else ("text",)
        text = next((part[name] for name in names if part.get(name) is not None), None)
        if part.get("type") in REASONING_FIELDS:
            thought = as_text(part.get(part["type"]) or text, where)
            turn["reasoning_content"] = turn.get("reasoning_content", "") + thought
        elif text is not None:
            turn["content"] += as_text(text, where)
        elif part.get("type") == "text":
            raise InputError(f"{where}: a part of type 'text' has no `text`. Complete or remove it.")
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


def ordinary_columns(selection: Selection) -> frozenset[str]:
    """The columns that are not read as flags, because the study ignores them or gives them another use."""
    template = selection.template or {}
    slots = column_key(template if isinstance(template, str) else "".join(template.values()))
    used = [*selection.ignore, *selection.where, *selection.where_not]
    used += [column for role, column in selection.columns.items() if column_key(role) != column_key(column)]
    return frozenset([*map(column_key, used), *(n for n in (*ROW_FLAGS, "label") if f"{{{n}}}" in slots)])


def without_fields(row: Row, names: Collection[str]) -> Row:
    """Removes these fields from a row and its turns. The row's own flags stay, for evals and rewards."""
    ignored = {column_key(name) for name in names}
    ignored = ignored.union(*(group for group in _SYNONYMS if ignored & set(group)))

    def strip(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(strip, value))
        if not isinstance(value, dict):
            return value
        kept = {key: item for key, item in value.items() if column_key(key) not in ignored}
        return {key: strip(item) if key in ("messages", "content") else item for key, item in kept.items()}

    fields = {}
    for name, value in row.fields.items():
        if column_key(name) in ignored - {*ROW_FLAGS, "label"}:
            continue
        if holds_turns(value):
            with suppress(InputError):  # The view that needs this cell will say what is wrong with it.
                value = strip(decode_cell(value, row.origin))
        fields[name] = value
    return Row(fields, row.origin, row.roles & fields.keys())


def is_to_be_learned(row: Row, ordinary: Collection[str], has_verdict: bool) -> bool:
    """Whether a row's flags allow training on it. `label` is a flag only if `has_verdict`, as in KTO."""
    learned = True
    for column, value in row.fields.items():
        name = column_key(column)
        if name in ordinary or not (name in ROW_FLAGS or (name == "label" and has_verdict)):
            continue
        if name == "label" and isinstance(value, str) and _switch(value) is None and not _is_number(value):
            learned &= _VERDICTS.get(keyword(value), True)  # Any other word is a category.
        elif is_given(value):
            learned &= _flag(name, value, row.origin)
    return learned


def as_verdict(value: Any, where: str) -> bool:
    """Whether a label calls its reply desirable."""
    verdict = _VERDICTS.get(keyword(str(value)), _switch(value))
    if verdict is None:
        raise InputError(
            f"{where}: {excerpt(value)} does not say whether the reply is desirable. Write true or false."
        )
    return verdict


def with_scoring(turns: list[Message], origin: str) -> list[Message]:
    """The turns with their flags read, so that a reply which is only context is marked `UNSCORED`."""
    marked = []
    for number, turn in enumerate(turns, 1):
        where = f"{origin}, message {number}"
        flags = {name: _turn_flag(name, value, where) for name, value in turn.get(FLAGS, {}).items()}
        if turn["role"] != "assistant" and any(flags.values()):
            raise FieldError(
                f"{where}: '{max(flags, key=flags.__getitem__)}' asks to learn a {turn['role']} turn, and "
                "only the assistant's are scored. Remove it from this turn."
            )
        unscored = turn["role"] == "assistant" and not all(flags.values())
        marked.append(without_flags(turn) | ({UNSCORED: True} if unscored else {}))
    return marked


def without_flags(turn: Message) -> Message:
    return {key: value for key, value in turn.items() if key != FLAGS} if FLAGS in turn else turn


def with_arguments(row: Row, turns: list[Message]) -> list[Message]:
    """The turns, the first of which now carries the row's tools and other arguments for the template."""
    # OpenAI's preference rows keep the tools beside the messages, one level down.
    nested = next(filter(None, map(chat_in, map(row.get, ("input", "prompt", "chosen", "messages")))), None)
    fields = nested | row.fields if nested else row.fields
    given = {
        name: value
        for column, value in fields.items()
        if (name := column_key(column)) in (*ARGUMENT_FIELDS, *MEDIA) and is_given(value)
    }
    if not given:
        return turns
    if media := next((name for name in MEDIA if name in given), None):
        raise FieldError(
            f"{row.origin}: it has '{media}', and only text can be read. Add `ignore: {media}` to the "
            "source if the text stands by itself."
        )
    arguments = _keyword_arguments(given.get("chat_template_kwargs", {}), row.where("chat_template_kwargs"))
    for name in ("functions", "tools", "documents"):
        if name in given:
            listed = json_field(given[name], row.where(name))
            listed = [listed] if isinstance(listed, dict) else listed
            if not isinstance(listed, list) or not all(isinstance(entry, dict) for entry in listed):
                raise FieldError(
                    f"{row.where(name)}: expected a list of objects, not {excerpt(listed)}. "
                    f"Correct it, or add `ignore: {name}` to the source."
                )
            arguments |= {name: listed} if name == "documents" else {"tools": list(map(_tool, listed))}
    return [turns[0] | {ARGUMENTS: arguments}, *turns[1:]] if arguments else turns


def _keyword_arguments(value: Any, where: str) -> dict[str, Any]:
    arguments = json_field(value, where)
    if not isinstance(arguments, dict):
        raise FieldError(f"{where}: expected an object, not {excerpt(value)}. Correct or remove it.")
    if reserved := arguments.keys() & _RESERVED_ARGUMENTS:
        raise FieldError(f"{where}: a row cannot set '{min(reserved)}'. Remove it.")
    return {name: value for name, value in arguments.items() if is_given(value)}


def _tool(tool: dict[str, Any]) -> dict[str, Any]:
    """Wraps a tool in `function`, as templates expect. LlamaFactory and older OpenAI files do not."""
    return {"type": "function", "function": tool} if "name" in tool and "type" not in tool else tool


def _turn_flag(name: str, value: Any, where: str) -> bool:
    if name in (*LEARN_FLAGS, *LOSS_MASKS):
        return _flag(name, value, where)
    if name not in MASK_FLAGS:
        raise FieldError(f"{where}: '{name}' scores part of a turn, which is not possible. Flag whole turns.")
    if not isinstance(value, bool):
        raise FieldError(
            f"{where}: '{name}' is {excerpt(value)}, which trainers read in opposite ways. "
            "Write true to leave the turn unscored, or use `weight`."
        )
    return not value


def _flag(name: str, value: Any, where: str) -> bool:
    if (on := _switch(value)) is None:
        raise FieldError(
            f"{where}: '{name}' is {excerpt(value)}, but it can only say whether to learn: 1 or 0, true or "
            f"false. Correct it, or add `ignore: {name}` to the source."
        )
    return on


def _switch(value: Any) -> bool | None:
    with suppress(InputError):
        return as_boolean(value)
    return {0.0: False, 1.0: True}.get(as_number(value)) if _is_number(value) else None


def _is_number(value: Any) -> bool:
    with suppress(InputError):
        as_number(value)
        return True
    return False
