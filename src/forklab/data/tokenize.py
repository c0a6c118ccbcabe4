"""From selected rows to token rows, counting all that is cut or dropped."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import asdict, astuple, dataclass, replace
from itertools import chain, islice
from typing import Any

from forklab.data.layouts.ids import holds_ids, ids_as_chat, ids_as_document
from forklab.data.layouts.questions import answer_column
from forklab.data.layouts.roles import as_pair, is_pair
from forklab.data.layouts.turns import NOT_TO_LEARN, is_to_be_learned
from forklab.data.layouts.unread import UnreadColumns
from forklab.data.layouts.views import (
    LABELS,
    as_chat,
    as_problem,
    as_prompt,
    as_segments,
    as_training_document,
    as_unpaired,
    question_of,
    text_column,
    view_rows,
)
from forklab.data.rows import DroppedRow, Row, RowCounts
from forklab.data.token_rows import TokenRow
from forklab.errors import InputError
from forklab.study.spec import as_list
from forklab.study.stages import View
from forklab.text.chat_format import UNSCORED
from forklab.text.render import Message, Renderer, Segment

_DOCUMENTS_PER_CALL, _CHARS_PER_CALL = 256, 1 << 18
# These two reasons count losses inside rows that are kept.
_UNSCORED_TURN = f"only a turn, {NOT_TO_LEARN}"
_SHORTENED_REPLY = "only a part of a reply, which the chat template leaves out"
# What each view reads of a row, before it is rendered.
_TEXTS: dict[str, Callable[[Row], Any]] = {
    "text": as_training_document,
    "chat": as_chat,
    "pair": lambda row: astuple(as_pair(row)),
    "unpaired": lambda row: list(map(astuple, as_unpaired(row))),
    "problem": lambda row: as_problem(row)[1],
    "prompt": as_prompt,
}


def tokenize(
    rows: Iterable[Row],
    view: View,
    renderer: Renderer,
    skip_bad_rows: bool,
    counts: RowCounts,
    ordinary: Collection[str] = (),
    whole: bool = True,
    unread: UnreadColumns | None = None,
) -> Iterator[TokenRow]:
    """The token rows of a view. `ordinary` names the columns that are never read as flags.

    The pieces of one source share `unread`, so that a column is named once.
    """
    unread = unread or unread_columns(view, ordinary)
    is_text = view.kind == "text"
    convert = as_training_document if is_text else getattr(_ChatReader(view, renderer, counts), view.kind)

    if view.kind == "unpaired":  # A false label is then something to learn from.
        ordinary = [*ordinary, *LABELS]

    def read(row: Row) -> Any:
        check_flags(row, view.kind, ordinary)
        return ids_as_document(row, renderer.tokenizer) if is_text and holds_ids(row) else convert(row)

    def checked() -> Iterator[Any]:
        for row, value in view_rows(rows, read, skip_bad_rows, counts.dropped, whole):
            if not (holds_ids(row) or as_segments(row)):
                unread.check(row, _TEXTS[view.kind])
            yield value

    viewed = checked()
    for row in _documents(viewed, view, renderer) if is_text else chain.from_iterable(map(as_list, viewed)):
        counts.rows += 1
        counts.tokens += sum(len(segment) - 1 for segment in row.segments)
        yield row


def unread_columns(view: View, ordinary: Collection[str]) -> UnreadColumns:
    """A problem that lacks a part cannot be solved, whereas other rows can still be learned from."""
    return UnreadColumns(ordinary, strict=view.kind == "problem")


def check_flags(row: Row, view: str, ordinary: Collection[str]) -> None:
    """Drops a row that is marked as not to learn."""
    # Beside a document, a prompt or a pair, `label` is a class or an answer and not a verdict on a reply.
    has_reply = view == "chat" or (view == "text" and not text_column(row))
    has_verdict = has_reply and row.column("label") not in (None, answer_column(row)) and not is_pair(row)
    if not is_to_be_learned(row, ordinary, has_verdict):
        raise DroppedRow(row, NOT_TO_LEARN)


def _documents(texts: Iterator[str | list[int]], view: View, renderer: Renderer) -> Iterator[TokenRow]:
    left = view.take_tokens or math.inf
    # Towards the end of a budget few rows are read ahead, so that the counts describe the rows in use.
    while chunk := _some(texts, min(_CHARS_PER_CALL, left)):
        plain = [text for text in chunk if isinstance(text, str)]
        encoded = iter(renderer.documents(plain) if plain else ())
        for tokens in (next(encoded) if isinstance(text, str) else text for text in chunk):
            yield TokenRow([tokens])
            left -= len(tokens) - 1
            if left <= 0:
                return


def _some(texts: Iterator[str | list[int]], chars: float) -> list[str | list[int]]:
    chunk = []
    for text in islice(texts, _DOCUMENTS_PER_CALL):
        chunk.append(text)
        if (chars := chars - len(text)) <= 0:
            break
    return chunk


@dataclass(frozen=True)
class _ChatReader:
    """One method for each view that goes through the chat template."""

    view: View
    renderer: Renderer
    counts: RowCounts

    def chat(self, row: Row) -> TokenRow:
        if (parts := as_segments(row)) or holds_ids(row):
            messages = []
            whole = [self.renderer.verbatim(parts) if parts else ids_as_chat(row, self.renderer.tokenizer)]
            if not any(whole[0].scored):
                raise DroppedRow(row, NOT_TO_LEARN)
        else:
            messages = as_chat(row)
            whole = _rendered(row, lambda: self.renderer.chat(messages))
        kept = [segment for segment in map(self._cut, whole) if any(segment.scored)]
        if not kept:
            raise DroppedRow(row, "no reply within max_len")
        self.counts.dropped.update(_UNSCORED_TURN for turn in messages if turn.get(UNSCORED))
        return self._row(kept, whole)

    def pair(self, row: Row) -> TokenRow:
        pair = as_pair(row)
        whole = _rendered(
            row, lambda: [self.renderer.reply(pair.prompt, r) for r in (pair.chosen, pair.rejected)]
        )
        chosen, rejected = map(self._cut, whole)
        if not any(chosen.scored) or not any(rejected.scored):
            raise DroppedRow(row, "no reply within max_len")
        if chosen.tokens == rejected.tokens:
            raise DroppedRow(
                row,
                "equal replies"
                if whole[0].tokens == whole[1].tokens
                else "replies differ only past the limit",
            )
        return self._row([chosen, rejected], whole)

    def unpaired(self, row: Row) -> list[TokenRow]:
        replies = as_unpaired(row)
        whole = _rendered(row, lambda: [self.renderer.reply(each.prompt, each.reply) for each in replies])
        kept = list(map(self._cut, whole))
        if not all(any(segment.scored) for segment in kept):
            raise DroppedRow(row, "no reply within max_len")
        if len(kept) == 2 and kept[0].tokens == kept[1].tokens:
            raise DroppedRow(row, "replies differ only past the limit")
        return [
            replace(
                self._row([cut], [full]), fields={"label": "desirable" if each.desirable else "undesirable"}
            )
            for each, cut, full in zip(replies, kept, whole, strict=True)
        ]

    def problem(self, row: Row) -> TokenRow:
        problem, messages = as_problem(row)
        return self._question(row, messages, {"problem": asdict(problem)})

    def prompt(self, row: Row) -> TokenRow:
        messages = as_prompt(row)
        turns = {"messages": messages, "origin": row.origin} if self.view.keep_turns else {}
        return self._question(row, messages, {"prompt": question_of(messages), "row": row.fields, **turns})

    def _question(self, row: Row, messages: list[Message], fields: dict[str, object]) -> TokenRow:
        tokens = _rendered(row, lambda: self.renderer.prompt(messages))
        if self.view.max_len and len(tokens) > self.view.max_len:
            raise DroppedRow(row, "prompt too long for max_len")
        return TokenRow([tokens], fields=fields)

    def _cut(self, segment: Segment) -> Segment:
        end = min(len(segment.tokens), self.view.max_len or len(segment.tokens))
        run = 0
        for index, scored in enumerate(segment.scored[:end] if self.view.max_reply_len else ()):
            run = run + 1 if scored else 0
            if run == self.view.max_reply_len and any(segment.scored[index + 1 : index + 2]):
                end = index + 1  # later turns would follow a reply that never ended
                break
        return Segment(segment.tokens[:end], segment.scored[:end], segment.shortened)

    def _row(self, kept: list[Segment], whole: list[Segment]) -> TokenRow:
        # Nothing is lost with the unscored tokens after the last reply, such as a template's newline.
        self.counts.truncated += sum(sum(s.scored) for s in kept) < sum(sum(s.scored) for s in whole)
        if any(segment.shortened for segment in whole):
            self.counts.dropped[_SHORTENED_REPLY] += 1
        return TokenRow([segment.tokens for segment in kept], [segment.scored for segment in kept])


def _rendered(row: Row, render: Callable[[], list]) -> list:
    try:
        return render()
    except InputError as error:
        raise InputError(f"{row.origin}: {error}") from None
