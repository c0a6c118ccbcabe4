"""A row as replies that are each desirable or undesirable by themselves, as KTO reads them."""

from dataclasses import dataclass

from forklab.data.layouts.fields import NOT_TO_LEARN, as_verdict
from forklab.data.layouts.pairs import as_pair, is_pair
from forklab.data.layouts.roles import find_column, maps_reply, unrecognised
from forklab.data.layouts.views import as_chat
from forklab.data.rows import DroppedRow, Row
from forklab.text.chat_format import UNSCORED
from forklab.text.template import Message

LABELS = ("label", "kto_tag")


@dataclass(frozen=True)
class LabelledReply:
    prompt: list[Message]
    reply: str | Message
    desirable: bool


def as_unpaired(row: Row) -> list[LabelledReply]:
    """A chat's last reply with the row's label, or both sides of a pair."""
    if is_pair(row) and ("chosen" in row.roles or not maps_reply(row)):
        pair = as_pair(row)
        return [
            LabelledReply(pair.prompt, pair.chosen, True),
            LabelledReply(pair.prompt, pair.rejected, False),
        ]
    column = find_column(row, LABELS)
    if column is None:
        raise unrecognised(row, "label, nor chosen and rejected", "columns: {label: NAME}")
    *prompt, reply = as_chat(row)
    if reply.get(UNSCORED):
        raise DroppedRow(row, NOT_TO_LEARN)
    return [LabelledReply(prompt, reply, as_verdict(row.need(column), row.where(column)))]
