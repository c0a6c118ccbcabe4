"""Rows that hold `input_ids` in place of text."""

from typing import Any

from forklab.data.layouts.roles import CHOSEN, CONTEXT, MESSAGES, PROMPT, TEXT, find_column
from forklab.data.layouts.turns import decode_cell
from forklab.data.rows import DroppedRow, Row, excerpt
from forklab.errors import InputError
from forklab.text.render import Segment

IDS = "input_ids"
_IGNORED = -100  # The label that transformers gives a token with no loss.
_MASKS = ("completion_mask", "assistant_masks", "loss_mask")


def holds_ids(row: Row) -> bool:
    """Whether a row is read as ids. Text takes priority, unless `columns` names the ids and nothing else."""
    if row.get(IDS) is None or not row.roles <= {IDS, "labels", "attention_mask", *_MASKS}:
        return False
    return IDS in row.roles or not find_column(
        row, (*TEXT, *MESSAGES, *PROMPT, *CONTEXT, *CHOSEN, "segments")
    )


def ids_as_document(row: Row, tokenizer: Any) -> list[int]:
    """The row's ids, after a start token if they lack one, so that every id is predicted."""
    ids, scored = _read(row, len(tokenizer))
    if scored and not all(scored[1:]):
        raise InputError(
            f"{row.origin}: its labels or mask leave tokens out, and pretraining scores all of a document. "
            "Use an sft stage, or `ignore` that column in the source."
        )
    start = tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
    if not ids or ids == [start]:
        raise DroppedRow(row, "empty text")
    return ids if ids[0] == start else [start, *ids]


def ids_as_chat(row: Row, tokenizer: Any) -> Segment:
    ids, scored = _read(row, len(tokenizer))
    if scored is None:
        raise InputError(
            f"{row.origin}: `{IDS}` alone do not say where the reply starts. "
            f"Add `labels` with {_IGNORED} for the prompt, or a `completion_mask`."
        )
    return Segment(ids, [False, *scored[1:]][: len(ids)])  # Nothing predicts the first token.


def _read(row: Row, vocabulary: int) -> tuple[list[int], list[bool] | None]:
    """The ids without padding, and which are scored if the row says so."""
    ids = _numbers(row, IDS)
    flags = [_flags(row, name, len(ids)) for name in _MASKS if row.get(name) is not None]
    if row.get("labels") is not None:
        labels = _numbers(row, "labels", len(ids))
        if any(label not in (id, _IGNORED) for id, label in zip(ids, labels, strict=True)):
            raise InputError(
                f"{row.where('labels')}: each must be its own id or {_IGNORED}. Do not shift them."
            )
        flags.append([label != _IGNORED for label in labels])
    real = [True] * len(ids) if row.get("attention_mask") is None else _flags(row, "attention_mask", len(ids))
    kept = [place for place, is_real in enumerate(real) if is_real]
    if outside := [ids[place] for place in kept if not 0 <= ids[place] < vocabulary]:
        raise InputError(
            f"{row.where(IDS)}: the id {outside[0]} is outside the vocabulary of {vocabulary:,} tokens. "
            "Check that base.tokenizer is the one that made these ids."
        )
    scored = [all(each[place] for each in flags) for place in kept] if flags else None
    return [ids[place] for place in kept], scored


def _flags(row: Row, column: str, length: int) -> list[bool]:
    values = _numbers(row, column, length, (int, bool))
    if not set(values) <= {0, 1}:
        raise InputError(f"{row.where(column)}: a mask may hold only 0 and 1.")
    return list(map(bool, values))


def _numbers(row: Row, column: str, length: int | None = None, types: tuple[type, ...] = (int,)) -> list[int]:
    values = decode_cell(row.need(column), row.where(column))
    if not isinstance(values, list) or not set(map(type, values)) <= set(types):
        raise InputError(f"{row.where(column)}: expected a list of whole numbers, not {excerpt(values)}.")
    if length not in (None, len(values)):
        raise InputError(f"{row.where(column)}: it has {len(values)} values, and `{IDS}` has {length}.")
    return values
