"""Filling a batch up to a fixed shape, which compiled code and CUDA graphs need.

No real token attends to filler, and filler is never scored, so its gradient is exactly zero. A shape follows
from its batch alone and never from earlier ones, so that a resumed stage rounds as its first attempt did.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from forklab.model.attention import PackedRows, RaggedRows
from forklab.model.packing import Batch, scored_tokens
from forklab.text.examples import Example, Group


@dataclass(frozen=True)
class RaggedShape:
    """The sizes that variable-length attention sees. All but `tokens` grow if a batch needs more."""

    tokens: int
    slots: int = 0  # The tokens with a copy of a shared prompt for each reply, or 0 if nothing is shared.
    sequences: int = 64
    longest: int = 256


def coarse_size(size: int, least: int = 16) -> int:
    """Rounds up to one of two sizes in each doubling: 16, 24, 32, 48 and so on."""
    size = max(size, least)
    power = power_of_two(size)
    return power * 3 // 4 if size <= power * 3 // 4 else power


def power_of_two(size: int) -> int:
    return 1 << max(0, size - 1).bit_length()


def ragged_rows(
    rows: Sequence[np.ndarray], size: int, shape: RaggedShape, kind: type[RaggedRows] = RaggedRows
) -> RaggedRows:
    """The layout, on the host, of a packed row whose first `size` tokens are real."""
    lengths = [len(row) for row in rows]
    used, slots = sum(lengths), shape.slots or shape.tokens
    shares = bool(shape.slots) or used > size
    if used > slots:
        slots = shape.tokens * -(-used // shape.tokens)
    longest = min(max(shape.longest, power_of_two(max(lengths))), shape.tokens)
    # The kernel writes nothing outside a sequence, so the spare sequences share out the filler.
    sequences = max(shape.sequences, power_of_two(len(rows) + 1 + (slots - used) // longest))
    spare = sequences - len(rows)
    filler_ends = used + (slots - used) * np.arange(1, spare + 1) // spare
    ends: Any = np.concatenate([np.cumsum([0, *lengths]), filler_ends]).astype(np.int32)
    if not shares:
        return kind(ends, longest, None, None)
    # Filler points at many places, since a GPU adds up the gradients of one place one after another.
    gather: Any = np.concatenate([*rows, np.arange(slots - used) % shape.tokens])
    inverse: Any = np.concatenate(
        [np.unique(gather[:used], return_index=True)[1], np.arange(size, shape.tokens)]
    )
    return kind(ends, longest, gather, inverse)


def filled_row(batch: Batch, shape: RaggedShape, kind: type[RaggedRows] = RaggedRows) -> Batch:
    """Fills a packed batch that is on the host."""
    size = batch.inputs["input_ids"].shape[1]
    inputs: dict[str, Any] = {
        name: extended(batch.inputs[name][0], shape.tokens)[None] for name in ("input_ids", "position_ids")
    }
    return replace(batch, inputs=inputs | {"layout": ragged_rows(batch.rows, size, shape, kind)})


def padded_rows(examples: Sequence[Example], count: int, length: int, packing: bool) -> Batch:
    """`count` rows of one length, on the host. Padding is on the right, where causality hides it."""
    lengths = np.array([len(example.inputs) for example in examples])
    real = np.arange(length) < extended(lengths, count)[:, None]
    tokens = np.zeros(real.shape, dtype=np.int64)
    tokens[real] = np.concatenate([example.inputs for example in examples])
    inputs: dict[str, Any]
    if packing:
        positions = np.arange(length) * real
        layout = PackedRows(((count, length),), None, None)
        inputs = {
            "input_ids": tokens.reshape(1, -1),
            "position_ids": positions.reshape(1, -1),
            "layout": layout,
        }
    else:  # A row that is masked as a whole would give NaN.
        inputs = {"input_ids": tokens, "attention_mask": real | (np.arange(length) == 0)}
    rows = list(np.arange(count * length).reshape(count, length)[: len(examples)])
    return Batch(inputs, *scored_tokens(examples, rows), rows)


def filled_scores(batch: Batch, groups: Sequence[Group], exact: bool, by_example: bool) -> Batch:
    """Fills the scored positions of a batch on the host, unless their number is to be `exact`."""
    count, tokens = len(batch.labels), batch.inputs["input_ids"].size
    size = count if exact else max(count, min(tokens, coarse_size(count)))
    fields: dict[str, Any] = {
        "scored": np.concatenate([batch.scored, np.arange(size - count)]),
        "labels": extended(batch.labels, size),
        "real": None if exact else np.arange(size) < count,
    }
    if by_example:
        counts = [len(example.labels) for group in groups for example in group]
        owners = np.repeat([*range(len(counts)), -1], [*counts, size - count])
        fields |= {"owners": owners, "examples": len(counts)}
    return replace(batch, rows=[], fixed=True, **fields)


def extended(values: Any, length: int) -> Any:
    """An array or a tensor, with zeros appended along its first axis."""
    shape = (length, *values.shape[1:])
    whole = np.zeros(shape, values.dtype) if isinstance(values, np.ndarray) else values.new_zeros(shape)
    whole[: len(values)] = values
    return whole
