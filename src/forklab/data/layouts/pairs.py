"""A row as a prompt with a chosen and a rejected reply, whatever its layout."""

import os
import re
from collections import Counter
from dataclasses import dataclass

from forklab.data.layouts.fields import NOT_TO_LEARN, with_scoring
from forklab.data.layouts.roles import (
    CHOSEN,
    PROMPT,
    REJECTED,
    RESPONSE_COLUMNS,
    as_reply,
    columns_among,
    find_column,
    first_turn,
    for_template,
    is_arena,
    is_empty,
    prompt_turns,
    turns_of,
    unrecognised,
    up_to_user,
    with_system,
)
from forklab.data.layouts.turns import (
    is_transcript,
    message,
    read_turns,
)
from forklab.data.rows import DroppedRow, Row, column_key, excerpt, listing
from forklab.data.values import as_boolean, column_text, keyword
from forklab.errors import InputError
from forklab.text.chat_format import UNSCORED
from forklab.text.template import Message


@dataclass(frozen=True)
class Pair:
    prompt: list[Message]
    chosen: str | Message  # A message only if it has more than content, such as a tool call.
    rejected: str | Message


def is_pair(row: Row) -> bool:
    return bool(find_column(row, CHOSEN) or _response_columns(row))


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
    if chosen is None or rejected is None:
        return _voted_pair(row)
    texts = row.need(chosen), row.need(rejected)
    if all(map(is_transcript, texts)):
        # Replies may quote "Assistant:" themselves, so the split is the last one that both share.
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


def _shared_start(*texts: str) -> str:
    return os.path.commonprefix(texts)  # noqa: RUF071


def _implicit_pair(row: Row, chosen: str, rejected: str) -> Pair:
    """Splits two plain texts after their shared prompt, unless another column could be the real prompt."""
    shared = re.match(r".*\S(?=\s)", _shared_start(chosen, rejected), re.DOTALL)
    others = {value for value in row.fields.values() if isinstance(value, str)} - {chosen, rejected}
    if shared is None or any(" " in value.strip() for value in others):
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
