"""The fields of a row that bear on training besides its text. Each is honoured or refused by name."""

from collections.abc import Collection
from contextlib import suppress
from typing import Any

from forklab.data.layouts.turns import (
    FLAGS,
    LEARN_FLAGS,
    LOSS_MASKS,
    MASK_FLAGS,
    MEDIA,
    FieldError,
    decode_cell,
    holds_turns,
    is_given,
    json_field,
)
from forklab.data.rows import Row, column_key, excerpt
from forklab.data.values import as_boolean, as_number, keyword
from forklab.errors import InputError
from forklab.study.sources import Selection
from forklab.text.chat_format import ARGUMENTS, UNSCORED
from forklab.text.template import REASONING_FIELDS, Message

NOT_TO_LEARN = "marked as not to learn"
ROW_FLAGS = ("weight", "sample_weight", "loss_weight", "train", "kto_tag")
ARGUMENT_FIELDS = ("tools", "functions", "documents", "chat_template_kwargs")

_VERDICTS = {
    **dict.fromkeys(("desirable", "good", "chosen"), True),
    **dict.fromkeys(("undesirable", "bad", "rejected"), False),
}
# `apply_chat_template` would take these for its own options, so a row must not set them.
_RESERVED_ARGUMENTS = frozenset(
    [
        *("self", "messages", "conversation", "conversations", "chat_template", "add_generation_prompt"),
        *("continue_final_message", "tokenize", "padding", "truncation", "max_length", "return_tensors"),
        *("return_dict", "return_assistant_tokens_mask", "tokenizer_kwargs", "sanitize_control_tokens"),
    ]
)
_SYNONYMS = (REASONING_FIELDS, ("tools", "functions"), ("tool_calls", "function_call"))


def ordinary_columns(selection: Selection) -> frozenset[str]:
    """The names that are no flags in this source, because the study ignores them or gives them a use."""
    template = selection.template or {}
    slots = column_key(template if isinstance(template, str) else "".join(template.values()))
    used = [*selection.ignore, *selection.where, *selection.where_not]
    used += [column for role, column in selection.columns.items() if column_key(role) != column_key(column)]
    return frozenset([*map(column_key, used), *(n for n in (*ROW_FLAGS, "label") if f"{{{n}}}" in slots)])


def without_fields(row: Row, names: Collection[str]) -> Row:
    """The row as if neither it nor its turns had these fields. Its flags stay, for evals and rewards."""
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
    """Reads a row's flags. `label` is one only where it can be a verdict on the row's reply, as in KTO."""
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
    nested = next((cell for cell in map(row.get, ("input", "prompt")) if isinstance(cell, dict)), {})
    fields = nested | row.fields if "messages" in nested else row.fields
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
    """Templates expect OpenAI's wrapper, which LlamaFactory's files and OpenAI's older ones leave out."""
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
