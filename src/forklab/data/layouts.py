"""Views of a row as a document, a chat, a preference pair or a prompt, whatever its layout."""

import json
import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from itertools import cycle
from typing import Any, TypeVar

from forklab.data.fields import NOT_TO_LEARN, with_arguments, with_scoring, without_flags
from forklab.data.rows import Row, bad_row_handler, column_key, excerpt, listing
from forklab.data.turns import (
    FieldError,
    decode_cell,
    holds_turns,
    is_given,
    is_transcript,
    message,
    read_turns,
)
from forklab.data.values import as_boolean, as_text, column_text, keyword
from forklab.errors import InputError
from forklab.text.chat_format import ARGUMENTS, UNSCORED, scored_turns
from forklab.text.template import REASONING_FIELDS, Message

T = TypeVar("T")

# Each tuple holds a role and then the other column names that are recognised as it, best first.
_TEXT = ("text", "content", "document")
_MESSAGES = ("messages", "conversations", "conversation")
_PROMPT = ("prompt", "instruction", "question", "goal", "query", "statement", "problem", "behavior")
# Beside a question and its answer, a column such as `instruction` is more likely to describe the task.
_QUESTION = tuple(dict.fromkeys(["prompt", "question", "statement", "problem", *_PROMPT]))
_CONTEXT = ("input", "context")
_REPLY = ("completion", "response", "output", "answer", "solution")
_SYSTEM = ("system", "system_prompt")
_CHOSEN = ("chosen", "chosen_response", "response_chosen", "preferred_output")
_REJECTED = ("rejected", "rejected_response", "response_rejected", "non_preferred_output")
# Each mapping holds two columns of responses, and the value that a vote for each of them has.
_RESPONSE_COLUMNS = (
    {"response_a": "a", "response_b": "b"},
    {"response_0": "0", "response_1": "1"},
    {"response_1": "1", "response_2": "2"},
    {"response1": "1", "response2": "2"},
)
ROLES = frozenset([*_TEXT, *_MESSAGES, *_PROMPT, *_CONTEXT, *_REPLY, *_SYSTEM, *_CHOSEN, *_REJECTED]).union(
    ["history", "winner"], *_RESPONSE_COLUMNS
)


@dataclass(frozen=True)
class Pair:
    prompt: list[Message]
    chosen: str | Message  # A message only if it has more than content, such as a tool call.
    rejected: str | Message


class DroppedRow(InputError):
    """A sound row with nothing to learn from, such as a tie. It is counted, and never stops a run."""

    def __init__(self, row: Row, reason: str) -> None:
        super().__init__(f"{row.origin}: {reason}.")
        self.reason = reason


def view_rows(
    rows: Iterable[Row], view: Callable[[Row], T], skip_bad_rows: bool, skipped: Counter[str]
) -> Iterator[tuple[Row, T]]:
    """Yields each row with its view. Dropped rows are counted in `skipped`, as are bad rows if allowed."""
    on_bad_row = bad_row_handler(skip_bad_rows, skipped)
    first_error, usable = None, False
    for row in rows:
        try:
            viewed = view(row)
        except InputError as error:
            first_error = first_error or error
            if isinstance(error, DroppedRow):
                skipped[error.reason] += 1
            else:
                on_bad_row(error)
        else:
            usable = True
            yield row, viewed
    if not usable:
        raise InputError(f"No row can be used. The first: {first_error}" if first_error else "No rows found.")


def as_document(row: Row) -> str:
    """The text or, for a chat or pair, its turns (with the chosen reply) between blank lines."""
    if column := text_column(row):
        text = column_text(row, column)
    elif segments := as_segments(row):
        text = "".join(text for text, _ in segments)
    else:
        turns = _conversation(row)
        if not any(turn["role"] == "assistant" for turn in turns) and not row.roles & {*_MESSAGES, *_PROMPT}:
            raise _unrecognised(row, "text", "columns: {text: NAME}` or `template")
        text = "\n\n".join(turn["content"] for turn in turns if turn["content"].strip())
    if not text.strip():
        raise DroppedRow(row, "empty text")
    return text


def as_training_document(row: Row) -> str:
    """As `as_document`, but a chat keeps its tools, reasoning and calls, and may not ask to skip a turn."""
    if text_column(row):
        return as_document(row)
    text, segments = as_document(row), as_segments(row)
    turns = [] if segments else with_arguments(row, with_scoring(_conversation(row), row.origin))
    if any(turn.get(UNSCORED) for turn in turns) or not all(scored for _, scored in segments):
        raise FieldError(
            f"{row.origin}: a part of it is {NOT_TO_LEARN} (by `weight`, `label` or the like), and "
            "pretraining scores all of a document. Use an sft stage, or `ignore` the flag in the source."
        )
    parts = []
    for turn in turns:
        calls = [call["function"] for call in turn.get("tool_calls", ())]
        parts += [turn.get(ARGUMENTS, {}).get(name) for name in ("tools", "documents")]
        parts += [turn.get("reasoning_content"), turn["content"], *calls]
    texts = (
        part if isinstance(part, str) else json.dumps(part, ensure_ascii=False) for part in parts if part
    )
    return "\n\n".join(part for part in texts if part.strip()) or text


def text_column(row: Row) -> str | None:
    """The column that holds the row's document, unless that is made from a chat."""
    column = _find(row, _TEXT)
    return column if column in row.roles or not row.roles & {*_MESSAGES, *_PROMPT, *_REPLY} else None


def as_segments(row: Row) -> list[tuple[str, bool]]:
    """The texts of axolotl's template-free layout and whether each is scored, or nothing for other rows."""
    if row.get("segments") is None or _find(row, (*_MESSAGES, *_PROMPT, *_CONTEXT, *_CHOSEN, *_TEXT)):
        return []
    where = row.where("segments")
    segments = decode_cell(row.get("segments"), where)
    if not isinstance(segments, list) or not all(isinstance(segment, dict) for segment in segments):
        raise InputError(f'{where}: expected a list like [{{"label": true, "text": …}}].')
    parts = [Row(segment, where) for segment in segments]
    return [(column_text(part, "text"), as_boolean(part.need("label"), where)) for part in parts]


def is_pair(row: Row) -> bool:
    return bool(_find(row, _CHOSEN) or _response_columns(row))


def maps_reply(row: Row) -> bool:
    """Whether `columns` or `template` gives the row a reply."""
    return bool(row.roles & set(_REPLY))


def context_beside_prompt(row: Row) -> str:
    """The text of `input` or `context`, if the row has a column `prompt` that does not include it."""
    column = _find(row, _CONTEXT)
    if column is None or row.roles & {*_MESSAGES, *_PROMPT, *_CONTEXT, *_TEXT} or _find(row, _MESSAGES):
        return ""
    prompt, context = row.get("prompt"), row.fields[column]
    if not isinstance(context, str) or holds_turns(context) or prompt is None:
        return ""
    turns = _turns_of(row, "prompt", "user")
    return "" if any(_holds(turn["content"], context) for turn in turns) else context


def question_of(messages: list[Message]) -> str:
    """The last thing that the user said."""
    return next(turn["content"] for turn in reversed(messages) if turn["role"] == "user")


def as_chat(row: Row) -> list[Message]:
    """A conversation that ends with an assistant turn. Replies that are only context are marked."""
    if "text" in row.roles and len(row.roles) == 1 and not is_transcript(row.get("text")):
        raise InputError(
            f"{row.origin}: one text does not say where the reply starts. "
            "Give `columns` or `template` a `prompt` and a `completion`."
        )
    turns = _conversation(row)
    if not turns or (turns[-1]["role"] != "assistant" and _find(row, _MESSAGES) is None):
        raise _unrecognised(row, "prompt and reply", "columns: {prompt: NAME, completion: NAME}")
    if turns[-1]["role"] != "assistant":
        raise InputError(f"{row.origin}: the chat ends with a {turns[-1]['role']} turn. Add the reply.")
    _up_to_user(row, turns)
    if _is_empty(turns[-1]):
        raise InputError(f"{row.origin}: the reply is empty. Complete or remove the row.")
    turns = with_scoring(turns, row.origin)
    if not scored_turns(turns):
        raise DroppedRow(row, NOT_TO_LEARN)
    return _for_template(row, turns)


def as_prompt(row: Row) -> list[Message]:
    """A conversation up to its last user turn, or to a tool's result that is still unanswered."""
    text = _find(row, _TEXT)
    turns = [] if text in row.roles and not row.roles & {*_MESSAGES, *_PROMPT} else _prompt_turns(row)
    if not turns and text is not None:
        turns = _with_system(row, _turns_of(row, text, "user"))
    elif not turns and _find(row, _CHOSEN):
        turns = _pair(row).prompt
    if not turns:
        raise _unrecognised(row, "prompt", "columns: {prompt: NAME}")
    return _for_template(row, _up_to_user(row, turns))


def as_question(row: Row) -> list[Message]:
    """The prompt of a row that also has an answer to check, or nothing if it has no prompt."""
    turns = _prompt_turns(row, _QUESTION)
    return _for_template(row, _up_to_user(row, turns)) if turns else []


def as_pair(row: Row) -> Pair:
    """A prompt, and two different replies to it."""
    pair = _pair(row)
    replies = [with_scoring([_as_reply(reply)], row.origin)[0] for reply in (pair.chosen, pair.rejected)]
    if any(map(_is_empty, replies)):
        raise DroppedRow(row, "empty response")
    if any(reply.get(UNSCORED) for reply in replies):
        raise DroppedRow(row, NOT_TO_LEARN)
    if replies[0] == replies[1]:
        raise DroppedRow(row, "identical responses")
    chosen, rejected = (reply if len(reply) > 2 else reply["content"] for reply in replies)
    return Pair(_for_template(row, pair.prompt), chosen, rejected)


def as_searchable(row: Row) -> str:
    """All the text that training could take from a row, rejected replies included, for overlap checks."""
    pending: list[Any] = [row.fields["text"] if row.roles == {"text"} else row.fields]
    texts = []
    while pending:
        value = pending.pop()
        if isinstance(value, str) and value.startswith(('["', "[{")):
            with suppress(InputError):
                value = decode_cell(value, row.origin)
        if isinstance(value, dict):
            value = [inner for key, inner in value.items() if key not in ("role", "from")]
        if isinstance(value, list):
            pending += reversed(value)
        elif isinstance(value, str):
            texts.append(value)
    return "\n\n".join(dict.fromkeys(texts))


def _find(row: Row, names: tuple[str, ...]) -> str | None:
    for name in names:
        if name in row.roles:
            return name
    for column in _among(tuple(row.fields), names):
        if row.fields[column] is not None:
            return column
    return None


@lru_cache(maxsize=1024)
def _among(columns: tuple[str, ...], names: tuple[str, ...]) -> list[str]:
    """The columns that have one of the names. A source's rows mostly share their columns."""
    row = Row(dict.fromkeys(columns), "")
    return [column for column in map(row.column, names) if column is not None]


def _as_reply(reply: str | Message) -> Message:
    return message("assistant", reply) if isinstance(reply, str) else reply


def _is_empty(reply: Message) -> bool:
    return not (reply["content"].strip() or reply.keys() & {"tool_calls", "function_calls"})


def _for_template(row: Row, turns: list[Message]) -> list[Message]:
    """Adds the row's tools and context, and refuses any column that found no place in the turns."""
    turns = list(map(without_flags, turns))
    if context := context_beside_prompt(row):
        last = max(index for index, turn in enumerate(turns) if turn["role"] == "user")
        turns[last] = turns[last] | {"content": f"{turns[last]['content']}\n\n{context}"}
    texts = {column: row.fields[column] for names in (_SYSTEM, ("context",)) if (column := _find(row, names))}
    # A prompt that the study puts together has as much of the context as it is meant to have.
    if row.roles & {*_MESSAGES, *_PROMPT, *_TEXT} or not _find(row, _MESSAGES):
        texts.pop(row.column("context") or "", None)
    if is_given(row.get("history")):
        try:
            texts["history"] = _history(row)[0]["content"]
        except InputError as error:
            raise FieldError(str(error)) from None
    for column, text in texts.items():
        if isinstance(text, str) and not any(_holds(turn["content"], text) for turn in turns):
            raise FieldError(
                f"{row.origin}: its '{column}' is not part of its messages. "
                f"Move it there, or add `ignore: {column}` to the source."
            )
    return with_arguments(row, turns)


def _holds(whole: str, part: str) -> bool:
    return part in whole or " ".join(part.split()) in " ".join(whole.split())


def _optional_text(row: Row, column: str | None) -> str:
    return "" if column is None or row.fields[column] is None else column_text(row, column)


def _turns_of(row: Row, column: str, role: str) -> list[Message]:
    value = row.need(column)
    if holds_turns(value) or is_transcript(value):
        return read_turns(value, row.where(column))
    return [message(role, column_text(row, column))]


def _unrecognised(row: Row, wanted: str, fix: str) -> InputError:
    found = listing(f"{name} (null)" if value is None else name for name, value in row.fields.items())
    return InputError(f"{row.origin}: found no {wanted} among the columns {found}. Name them with `{fix}`.")


def _with_system(row: Row, turns: list[Message]) -> list[Message]:
    system = _optional_text(row, _find(row, _SYSTEM))
    return [message("system", system), *turns] if system.strip() and turns[0]["role"] != "system" else turns


def _up_to_user(row: Row, turns: list[Message]) -> list[Message]:
    last = max((index for index, turn in enumerate(turns) if turn["role"] == "user"), default=None)
    if last is None:
        raise InputError(f"{row.origin}: the conversation has no user turn. Add one or remove the row.")
    if not turns[last]["content"].strip():
        raise InputError(f"{row.origin}: the prompt is empty. Complete or remove the row.")
    return turns if turns[-1]["role"] == "tool" else turns[: last + 1]


def _prompt_turns(row: Row, names: tuple[str, ...] = _PROMPT) -> list[Message]:
    """The row's messages, or its prompt with the system turn and history before it, or nothing."""
    messages, prompt, context = _find(row, _MESSAGES), _find(row, names), _find(row, _CONTEXT)
    prompt_is_meant = prompt is not None and row.roles & {*_PROMPT, *_REPLY}
    if messages is not None and (messages in row.roles or not prompt_is_meant):
        return _with_system(row, read_turns(row.need(messages), row.where(messages)))
    if prompt is None and context is not None and column_key(context) == "input":
        prompt, context = context, None
    if prompt is None:
        return []
    turns = [message("user", _first_turn(row, prompt))] if _is_arena(row) else _turns_of(row, prompt, "user")
    # A column called `prompt` mostly includes its context already; an instruction or a question does not.
    if context in row.roles or column_key(prompt) != "prompt":
        parts = turns[-1]["content"], _optional_text(row, context)
        turns[-1]["content"] = "\n\n".join(part for part in parts if part.strip())
    return _with_system(row, _history(row) + turns)


def _history(row: Row) -> list[Message]:
    """Alpaca's earlier turns, `[[prompt, reply], ...]`, or the same as messages."""
    where = row.where("history")
    history = decode_cell(row.get("history") or [], where)
    if isinstance(history, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        texts = (as_text(text, where) for pair in history for text in pair)
        return [message(role, text) for role, text in zip(cycle(("user", "assistant")), texts)]
    return read_turns(history, where)


def _conversation(row: Row) -> list[Message]:
    turns, reply, text = _prompt_turns(row), _find(row, _REPLY), _find(row, _TEXT)
    if turns and reply in row.roles:
        turns = _up_to_user(row, turns)
    if turns and turns[-1]["role"] == "assistant":
        return _with_reasoning(row, turns)
    if is_pair(row) and (reply is None or "chosen" in row.roles):
        pair = _pair(row)
        return [*pair.prompt, _as_reply(pair.chosen)]
    if turns and reply is not None:
        return _with_reasoning(row, turns + _turns_of(row, reply, "assistant"))
    if not turns and text is not None and is_transcript(row.fields[text]):
        return _turns_of(row, text, "user")
    return turns


def _with_reasoning(row: Row, turns: list[Message]) -> list[Message]:
    """Gives the last reply the reasoning that the row keeps in a column beside it."""
    column = _find(row, REASONING_FIELDS)
    thought = row.fields[column] if column else None
    # Where the study says what the reply is, it may leave a column of working out on purpose.
    if maps_reply(row) and column not in (*row.roles, "reasoning_content"):
        return turns
    if not isinstance(thought, str) or keyword(thought) in ("on", "off"):  # Those only name a mode.
        return turns
    if is_pair(row) or any(_holds(turn["content"], thought) for turn in turns):
        return turns
    return [*turns[:-1], {"reasoning_content": thought} | turns[-1]]


def _pair(row: Row) -> Pair:
    chosen, rejected = _find(row, _CHOSEN), _find(row, _REJECTED)
    if chosen is None or rejected is None:
        return _voted_pair(row)
    texts = row.need(chosen), row.need(rejected)
    if all(map(is_transcript, texts)):
        # Replies may quote "Assistant:" themselves, so the split is the last one that both share.
        start, mark, _ = _shared_start(*texts).rpartition("\n\nAssistant:")
        if mark:
            prompt = _up_to_user(row, read_turns(start + mark, row.where(chosen)))
            return Pair(_with_system(row, prompt), *(text[len(start + mark) :].strip() for text in texts))
    *prompt, better = _turns_of(row, chosen, "assistant")
    *other_prompt, worse = _turns_of(row, rejected, "assistant")
    if prompt != other_prompt or {better["role"], worse["role"]} != {"assistant"}:
        raise InputError(f"{row.origin}: chosen and rejected must differ only in a last, assistant turn.")
    prompt = _with_system(row, prompt) if prompt and not row.roles & set(_PROMPT) else _prompt_turns(row)
    if not prompt:
        return _implicit_pair(row, better["content"], worse["content"])
    return Pair(_up_to_user(row, prompt), better, worse)


def _shared_start(*texts: str) -> str:
    return os.path.commonprefix(texts)  # noqa: RUF071


def _implicit_pair(row: Row, chosen: str, rejected: str) -> Pair:
    """Splits two plain texts after their shared prompt, unless another column could be the real prompt."""
    shared = re.match(r".*\S(?=\s)", _shared_start(chosen, rejected), re.DOTALL)
    others = {value for value in row.fields.values() if isinstance(value, str)} - {chosen, rejected}
    if shared is None or any(" " in value.strip() for value in others):
        raise _unrecognised(row, "prompt", "columns: {prompt: NAME}")
    end = shared.end()
    return Pair([message("user", shared[0])], chosen[end:].lstrip(), rejected[end:].lstrip())


def _response_columns(row: Row) -> dict[str, str] | None:
    columns = tuple(row.fields)
    return next((pair for pair in _RESPONSE_COLUMNS if len(_among(columns, tuple(pair))) == 2), None)


def _is_arena(row: Row) -> bool:
    """Chatbot Arena keeps a list of turns, encoded as JSON, in the prompt and in each response."""
    values = [row.get(column) for column in ("response_a", "response_b", "prompt")]
    return all(
        (isinstance(value, str) and value.startswith(('["', "[null")))
        or (isinstance(value, list) and not any(isinstance(turn, dict) for turn in value))
        for value in values
    )


def _first_turn(row: Row, column: str) -> str:
    """Later turns follow different replies, so only the first has a prompt that both models saw."""
    turns = decode_cell(row.need(column), row.where(column))
    first = turns[0] if turns and isinstance(turns, list) else (turns or None)
    return "" if first is None else as_text(first, row.where(column))


def _voted_pair(row: Row) -> Pair:
    responses = _response_columns(row)
    if responses is None:
        raise _unrecognised(row, "chosen and rejected", "columns: {chosen: NAME, rejected: NAME}")
    prompt = _prompt_turns(row)
    if not prompt:
        raise _unrecognised(row, "prompt", "columns: {prompt: NAME}")
    votes = Counter(_votes(row, responses))
    winner, loser = sorted(responses, key=lambda column: -votes[column])
    if 2 * votes[winner] <= votes.total():
        raise DroppedRow(row, "tie")
    read = _first_turn if _is_arena(row) else column_text
    return Pair(_up_to_user(row, prompt), read(row, winner), read(row, loser))


def _votes(row: Row, responses: dict[str, str]) -> list[str | None]:
    """The column that each vote is for, or None for a tie."""
    if row.column("winner") is None and row.column("winner_model_a"):
        flags = {column: f"winner_model_{side}" for column, side in responses.items()}
        won = [column for column, flag in flags.items() if as_boolean(row.need(flag), row.where(flag))]
        return [*won] or [None]
    annotators = [column for column in row.fields if re.fullmatch(r"annotator_?\d+", column_key(column))]
    vote_columns = ["winner"] if row.column("winner") else annotators
    if not vote_columns:
        raise _unrecognised(row, "winner", "columns: {winner: NAME}")
    sides: dict[str, str | None] = {"0": None, "tie": None, "tie (bothbad)": None, "both_bad": None}
    for column, side in responses.items():
        sides |= dict.fromkeys((side, column, f"model_{side}"), column)
    votes = []
    for vote_column in vote_columns:
        vote = keyword(column_text(row, vote_column)).removesuffix(".0")
        if vote not in sides:
            raise InputError(f"{row.where(vote_column)}: {excerpt(vote)} is not one of {listing(sides)}.")
        votes.append(sides[vote])
    return votes
