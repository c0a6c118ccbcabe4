"""Which column of a row has which role, and the prompt or the preference pair that the columns make."""

import os
import re
from collections import Counter
from dataclasses import dataclass
from itertools import cycle

from forklab.data.layouts.columns import columns_among, find_column, holds_text
from forklab.data.layouts.questions import REPLY, passage_of, whole_question
from forklab.data.layouts.turns import (
    MESSAGES,
    NOT_TO_LEARN,
    FieldError,
    chat_in,
    decode_cell,
    holds_turns,
    is_given,
    is_transcript,
    message,
    read_turns,
    with_arguments,
    with_scoring,
    without_flags,
)
from forklab.data.rows import (
    DroppedRow,
    Row,
    as_boolean,
    as_text,
    column_key,
    column_text,
    excerpt,
    keyword,
    listing,
)
from forklab.errors import InputError
from forklab.text.chat_format import UNSCORED
from forklab.text.template import Message

# Each tuple holds a role and then the other column names for that role, best first.
TEXT = ("text", "content", "document")
PROMPT = (
    "prompt",
    "instruction",
    "question",
    "goal",
    "query",
    "statement",
    "problem",
    "behavior",
    "question_stem",
)
# Beside a question and its answer, a column such as `instruction` is more likely to describe the task.
QUESTION = tuple(dict.fromkeys(["prompt", "question", "statement", "problem", *PROMPT]))
CONTEXT = ("input", "context")
_SYSTEM = ("system", "system_prompt")
CHOSEN = ("chosen", "chosen_response", "response_chosen", "preferred_output")
# In ms-swift's pairs, the chosen reply is the row's ordinary one.
_ONLY_REJECTED = ("rejected_response", "rejected_messages")
REJECTED = ("rejected", *_ONLY_REJECTED, "response_rejected", "non_preferred_output")
RATED_REPLIES = ("completions", "responses", "generations", "replies", "answers")
# Each mapping holds two columns of responses, and the value that a vote for each of them has.
RESPONSE_COLUMNS = (
    {"response_a": "a", "response_b": "b"},
    {"response_0": "0", "response_1": "1"},
    {"response_1": "1", "response_2": "2"},
    {"response1": "1", "response2": "2"},
)
ROLES = frozenset([*TEXT, *MESSAGES, *PROMPT, *CONTEXT, *REPLY, *_SYSTEM, *CHOSEN, *REJECTED]).union(
    ["history", "winner"], *RESPONSE_COLUMNS
)


def maps_reply(row: Row) -> bool:
    """Whether `columns` or `template` gives the row a reply."""
    return bool(row.roles & set(REPLY))


def context_beside_prompt(row: Row) -> str:
    """The text of `input` or `context`, if the row has a column `prompt` that does not include it."""
    column = find_column(row, CONTEXT)
    if column is None or row.roles & {*MESSAGES, *PROMPT, *CONTEXT, *TEXT} or find_column(row, MESSAGES):
        return ""
    prompt, context = row.get("prompt"), row.fields[column]
    if not isinstance(context, str) or holds_turns(context) or prompt is None:
        return ""
    turns = turns_of(row, "prompt", "user")
    return "" if any(holds_text(turn["content"], context) for turn in turns) else context


def as_reply(reply: str | Message) -> Message:
    return message("assistant", reply) if isinstance(reply, str) else reply


def is_empty(reply: Message) -> bool:
    return not (reply["content"].strip() or reply.keys() & {"tool_calls", "function_calls"})


def for_template(row: Row, turns: list[Message]) -> list[Message]:
    """Adds the row's tools and context, and refuses any column that found no place in the turns."""
    turns = list(map(without_flags, turns))
    if context := context_beside_prompt(row):
        last = max(index for index, turn in enumerate(turns) if turn["role"] == "user")
        turns[last] = turns[last] | {"content": f"{turns[last]['content']}\n\n{context}"}
    texts = {
        column: row.fields[column] for names in (_SYSTEM, ("context",)) if (column := find_column(row, names))
    }
    # If `columns` or `template` makes the prompt, the study has decided whether it includes the context.
    if row.roles & {*MESSAGES, *PROMPT, *TEXT} or not find_column(row, MESSAGES):
        texts.pop(row.column("context") or "", None)
    if is_given(row.get("history")):
        try:
            texts["history"] = _history(row)[0]["content"]
        except InputError as error:
            raise FieldError(str(error)) from None
    for column, text in texts.items():
        if isinstance(text, str) and not any(holds_text(turn["content"], text) for turn in turns):
            raise FieldError(
                f"{row.origin}: its '{column}' is not part of its messages. "
                f"Move it there, or add `ignore: {column}` to the source."
            )
    return with_arguments(row, turns)


def _optional_text(row: Row, column: str | None) -> str:
    return "" if column is None or row.fields[column] is None else column_text(row, column)


def turns_of(row: Row, column: str, role: str) -> list[Message]:
    value = row.need(column)
    # A reply may be JSON that only looks like a chat.
    if holds_turns(value) or is_transcript(value) or (column_key(column) not in REPLY and chat_in(value)):
        return read_turns(value, row.where(column))
    return [message(role, column_text(row, column))]


def unrecognised(row: Row, wanted: str, fix: str) -> InputError:
    found = listing(f"{name} (null)" if value is None else name for name, value in row.fields.items())
    return InputError(f"{row.origin}: found no {wanted} among the columns {found}. Name them with `{fix}`.")


def with_system(row: Row, turns: list[Message]) -> list[Message]:
    system = _optional_text(row, find_column(row, _SYSTEM))
    return [message("system", system), *turns] if system.strip() and turns[0]["role"] != "system" else turns


def up_to_user(row: Row, turns: list[Message]) -> list[Message]:
    last = max((index for index, turn in enumerate(turns) if turn["role"] == "user"), default=None)
    if last is None:
        raise InputError(f"{row.origin}: the conversation has no user turn. Add one or remove the row.")
    if not turns[last]["content"].strip():
        raise InputError(f"{row.origin}: the prompt is empty. Complete or remove the row.")
    return turns if turns[-1]["role"] == "tool" else turns[: last + 1]


def prompt_turns(row: Row, names: tuple[str, ...] = PROMPT) -> list[Message]:
    """The row's messages, or its prompt with the system turn and history before it, or nothing."""
    messages, prompt, context = find_column(row, MESSAGES), find_column(row, names), find_column(row, CONTEXT)
    prompt_is_meant = prompt is not None and row.roles & {*PROMPT, *REPLY}
    if messages is not None and (messages in row.roles or not prompt_is_meant):
        turns = read_turns(row.need(messages), row.where(messages))
        if "passage" in row.roles and (first := next((t for t in turns if t["role"] == "user"), None)):
            passage = passage_of(row, first["content"], ("passage",))
            first["content"] = f"{passage}\n\n{first['content']}" if passage else first["content"]
        return with_system(row, turns)
    if prompt is None and context is not None and column_key(context) == "input":
        prompt, context = context, None
    if prompt is None:
        return []
    turns = [message("user", first_turn(row, prompt))] if is_arena(row) else turns_of(row, prompt, "user")
    # A column called `prompt` mostly includes its context already; an instruction or a question does not.
    if context in row.roles or column_key(prompt) != "prompt":
        parts = turns[-1]["content"], _optional_text(row, context)
        turns[-1]["content"] = "\n\n".join(part for part in parts if part.strip())
    if turns[-1]["role"] == "user":
        turns[-1]["content"] = whole_question(row, prompt, turns[-1]["content"])
    return with_system(row, _history(row) + turns)


def _history(row: Row) -> list[Message]:
    """Alpaca's earlier turns, `[[prompt, reply], ...]`, or the same as messages."""
    where = row.where("history")
    history = decode_cell(row.get("history") or [], where)
    if isinstance(history, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        texts = (as_text(text, where) for pair in history for text in pair)
        return [message(role, text) for role, text in zip(cycle(("user", "assistant")), texts)]
    return read_turns(history, where)


def is_arena(row: Row) -> bool:
    """Whether the prompt and each response are lists of turns, as Chatbot Arena writes them."""
    values = [row.get(column) for column in ("response_a", "response_b", "prompt")]
    return all(
        (isinstance(value, str) and value.startswith(('["', "[null")))
        or (isinstance(value, list) and not any(isinstance(turn, dict) for turn in value))
        for value in values
    )


def first_turn(row: Row, column: str) -> str:
    """The first turn of an Arena cell. Later turns follow different replies, so they share no prompt."""
    turns = decode_cell(row.need(column), row.where(column))
    first = turns[0] if turns and isinstance(turns, list) else (turns or None)
    return "" if first is None else as_text(first, row.where(column))


@dataclass(frozen=True)
class Pair:
    prompt: list[Message]
    chosen: str | Message  # A message only if it has more than content, such as a tool call.
    rejected: str | Message


def is_pair(row: Row) -> bool:
    return bool(find_column(row, (*CHOSEN, *_ONLY_REJECTED)) or _response_columns(row))


def as_pair(row: Row) -> Pair:
    """A prompt, and two different replies to it."""
    pair = read_pair(row)
    replies = [with_scoring([as_reply(reply)], row.origin)[0] for reply in (pair.chosen, pair.rejected)]
    if any(map(is_empty, replies)):
        raise DroppedRow(row, "empty response")
    if any(reply.get(UNSCORED) for reply in replies):
        raise DroppedRow(row, NOT_TO_LEARN)
    if replies[0] == replies[1]:
        raise DroppedRow(row, "identical responses")
    chosen, rejected = (reply if len(reply) > 2 else reply["content"] for reply in replies)
    return Pair(for_template(row, pair.prompt), chosen, rejected)


def read_pair(row: Row) -> Pair:
    chosen, rejected = find_column(row, CHOSEN), find_column(row, REJECTED)
    if chosen is None and (rejected := find_column(row, _ONLY_REJECTED)):
        return _pair_beside_chat(row, rejected)
    if chosen is None or rejected is None:
        return _voted_pair(row)
    texts = row.need(chosen), row.need(rejected)
    if all(map(is_transcript, texts)):
        # Replies may quote "Assistant:" themselves, so the split is at the last mark that both share.
        start, mark, _ = _shared_start(*texts).rpartition("\n\nAssistant:")
        if mark:
            prompt = up_to_user(row, read_turns(start + mark, row.where(chosen)))
            return Pair(with_system(row, prompt), *(text[len(start + mark) :].strip() for text in texts))
    *prompt, better = turns_of(row, chosen, "assistant")
    *other_prompt, worse = turns_of(row, rejected, "assistant")
    if prompt != other_prompt or {better["role"], worse["role"]} != {"assistant"}:
        raise InputError(f"{row.origin}: chosen and rejected must differ only in a last, assistant turn.")
    prompt = with_system(row, prompt) if prompt and not row.roles & set(PROMPT) else prompt_turns(row)
    if not prompt:
        return _implicit_pair(row, better["content"], worse["content"])
    return Pair(up_to_user(row, prompt), better, worse)


def _pair_beside_chat(row: Row, rejected: str) -> Pair:
    turns, reply = prompt_turns(row), find_column(row, REPLY)
    if turns and turns[-1]["role"] != "assistant" and reply:
        turns += turns_of(row, reply, "assistant")
    if not turns or turns[-1]["role"] != "assistant":
        raise unrecognised(row, "chosen reply", "columns: {chosen: NAME}")
    *prompt, better = turns
    *other_prompt, worse = turns_of(row, rejected, "assistant")
    if worse["role"] != "assistant" or (other_prompt and with_system(row, other_prompt) != prompt):
        raise InputError(f"{row.origin}: chosen and rejected must differ only in a last, assistant turn.")
    return Pair(up_to_user(row, prompt), better, worse)


def _shared_start(*texts: str) -> str:
    return os.path.commonprefix(texts)  # noqa: RUF071


def _implicit_pair(row: Row, chosen: str, rejected: str) -> Pair:
    """Splits two plain texts after their shared prompt, unless another column could be the real prompt."""
    shared = re.match(r".*\S(?=\s)", _shared_start(chosen, rejected), re.DOTALL)
    others = {value for value in row.fields.values() if isinstance(value, str)} - {chosen, rejected}
    is_json = all(re.match(r'\s*[\[{]\s*["{\']', text) for text in (chosen, rejected))
    if shared is None or is_json or any(" " in value.strip() for value in others):
        raise unrecognised(row, "prompt", "columns: {prompt: NAME}")
    end = shared.end()
    return Pair([message("user", shared[0])], chosen[end:].lstrip(), rejected[end:].lstrip())


def _response_columns(row: Row) -> dict[str, str] | None:
    columns = tuple(row.fields)
    return next((pair for pair in RESPONSE_COLUMNS if len(columns_among(columns, tuple(pair))) == 2), None)


def _voted_pair(row: Row) -> Pair:
    responses = _response_columns(row)
    if responses is None:
        error = unrecognised(row, "chosen and rejected", "columns: {chosen: NAME, rejected: NAME}")
        raise InputError(
            f"{error} For rated replies, add `pairs: RATING` to the source; for labels, use `kind: kto`."
        )
    prompt = prompt_turns(row)
    if not prompt:
        raise unrecognised(row, "prompt", "columns: {prompt: NAME}")
    votes = Counter(_votes(row, responses))
    winner, loser = sorted(responses, key=lambda column: -votes[column])
    if 2 * votes[winner] <= votes.total():
        raise DroppedRow(row, "tie")
    read = first_turn if is_arena(row) else column_text
    return Pair(up_to_user(row, prompt), read(row, winner), read(row, loser))


def _votes(row: Row, responses: dict[str, str]) -> list[str | None]:
    """The column that each vote is for, or None for a tie."""
    if row.column("winner") is None and row.column("winner_model_a"):
        flags = {column: f"winner_model_{side}" for column, side in responses.items()}
        won = [column for column, flag in flags.items() if as_boolean(row.need(flag), row.where(flag))]
        return [*won] or [None]
    annotators = [column for column in row.fields if re.fullmatch(r"annotator_?\d+", column_key(column))]
    vote_columns = ["winner"] if row.column("winner") else annotators
    if not vote_columns:
        raise unrecognised(row, "winner", "columns: {winner: NAME}")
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
