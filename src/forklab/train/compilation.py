"""Preparing compiled training: filling rows of one length, and trying fast code before it is used."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from forklab.model.compiled import FixedRow
from forklab.model.fast_paths import promises_same_bytes
from forklab.model.filler import RaggedShape, power_of_two
from forklab.model.packing import packed_size
from forklab.model.scorer import Scored, Scorer
from forklab.model.shortcuts import describe
from forklab.randomness import stream
from forklab.text.examples import Group, count_tokens, reply_example

# What a pass costs beyond its tokens, in tokens. Casting the weights and adding up their gradients moves
# about 24 bytes per parameter, in which time a large GPU does the arithmetic of some 500 tokens.
_PASS_COST = 512
_SHORTEST_ROW = 16


class Extent(NamedTuple):
    """The room that a group takes."""

    packed: int
    tokens: int  # With a copy of a shared prompt for each reply.
    sequences: int
    longest: int


def extent(group: Group) -> Extent:
    return Extent(
        packed_size(group), count_tokens(group), len(group), max(len(each.inputs) for each in group)
    )


def fill_rows(sizes: Sequence[int], length: int) -> list[list[int]]:
    """The indices that go into each row: the largest first, into the first row with room.

    A unit that is larger than a row gets a row of its own.
    """
    rows: list[list[int]] = []
    room: list[int] = []
    for index in sorted(range(len(sizes)), key=lambda index: -sizes[index]):
        row = next((row for row, left in enumerate(room) if left >= sizes[index]), len(rows))
        if row == len(rows):
            rows.append([])
            room.append(length)
        rows[row].append(index)
        room[row] -= sizes[index]
    return rows


def choose_row_length(steps: Sequence[Sequence[int]], limit: int) -> int:
    """The length at which these steps cost least, filler included. It exceeds `limit` only to fit a unit."""
    longest = max((size for sizes in steps for size in sizes), default=limit)
    lengths = [_round_up(longest)]
    while (longer := _round_up(lengths[-1] + 1)) <= limit:
        lengths.append(longer)

    def least_cost(length: int) -> int:
        return sum(-(-sum(sizes) // length) for sizes in steps) * (length + _PASS_COST)

    # Filling is slow, so a length is tried only if it could win with perfectly full rows.
    best, best_cost = lengths[0], None
    for length in sorted(lengths, key=least_cost):
        if best_cost is not None and least_cost(length) >= best_cost:
            break
        cost = sum(len(fill_rows(sizes, length)) for sizes in steps) * (length + _PASS_COST)
        if best_cost is None or cost < best_cost:
            best, best_cost = length, cost
    return best


def choose_attention(steps: Sequence[Sequence[Extent]], length: int) -> RaggedShape:
    """Sizes with room to spare for these steps. A later row that needs more compiles the blocks again."""
    rows = [[step[at] for at in row] for step in steps for row in fill_rows([e.packed for e in step], length)]
    groups, slots = [each for row in rows for each in row], 0
    if any(each.tokens > each.packed for each in groups):
        slots = _round_up(max(length, *(sum(each.tokens for each in row) * 17 // 16 for row in rows)))
    longest = power_of_two(max([RaggedShape.longest, *(each.longest for each in groups)]))
    most = max([4, *(sum(each.sequences for each in row) for row in rows)])
    return RaggedShape(length, slots, power_of_two(most * 5 // 4 + max(slots, length) // longest), longest)


def _round_up(tokens: int) -> int:
    """Sixteen lengths to a doubling, so that stages with similar data can share their compiled code."""
    unit = max(_SHORTEST_ROW, 1 << max(0, tokens.bit_length() - 5))
    return -(-tokens // unit) * unit


# The relative error of the gradient. In bf16, fused kernels round less often than plain ones, so the two
# differ about as much as bf16 does from fp32; 0.15 is a cosine of 0.99.
_TOLERANCE = {"fp32": 0.01, "bf16": 0.15}

Loss = Callable[[Scorer, Scored], Tensor]
# Gives the loss and its gradient: with the compiled code on the row or, with no row, with the plain code.
Trial = Callable[[FixedRow | None, Loss, Scored], tuple[Tensor, Tensor]]


def compiled_code_fault(policy: Scorer, row: FixedRow, trial: Trial) -> str | None:
    """Why the stage cannot train compiled, or None if it can. All ranks must call this together."""
    first, second = (trial_groups(policy, row, number) for number in range(2))
    for loss in (Scorer.cross_entropy, _weighted_logprobs):
        expected = trial(None, loss, first)
        try:
            actual = trial(row, loss, first)
            with torch.compiler.set_stance("fail_on_recompile"):
                trial(row, loss, second)
                again = trial(row, loss, first)
        except torch.OutOfMemoryError:
            raise  # Training would run out too, and has its own remedy.
        except Exception as error:  # There may be no compiler, or the model may be one that it cannot trace.
            return f"a trial raised {describe(error)}"
        if fault := _difference(policy, actual, expected):
            return fault
        if promises_same_bytes(policy.compute.device) and not all(map(torch.equal, actual, again)):
            return "in a trial its gradient did not repeat bit for bit"
    return None


def filler_fault(policy: Scorer, groups: Sequence[Group], filled: Scored, trial: Trial) -> str | None:
    """Why the groups cannot be trained on as the batch that is `filled` to a fixed shape, if they cannot."""
    row = policy.fixed_row
    for loss in (Scorer.cross_entropy, _weighted_logprobs):
        expected = trial(None, loss, groups)
        try:
            actual = trial(row, loss, filled)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # Architectures refuse an input in many ways.
            return f"a trial raised {describe(error)}"
        if fault := _difference(policy, actual, expected):
            return fault
    return None


def _difference(policy: Scorer, actual: Sequence[Tensor], expected: Sequence[Tensor]) -> str | None:
    for name, own, plain in zip(("loss", "gradient"), actual, expected, strict=True):
        gap, size = (own - plain).norm(), plain.norm()
        if not gap <= _TOLERANCE[policy.compute.precision] * size:
            return f"in a trial its {name} differed from the plain one by {gap / size:.0%}"
    return None


def trial_groups(scorer: Scorer, row: FixedRow, number: int = 0) -> list[Group]:
    """Trial 0 may have a shared prompt. Trial 1 has other lengths, which must compile nothing new."""
    rng, part = (
        stream("compile trial", number),
        max(1, min(row.length, scorer.context or row.length, 512) // 8),
    )

    def tokens(parts: int) -> list[int]:
        return rng.integers(0, scorer.config.vocab_size, parts * part).tolist()

    prompt = tokens(1)
    lone, pair = [reply_example(tokens(1), tokens(2))], [reply_example(prompt, tokens(n)) for n in (1, 2)]
    if number:
        return [lone]
    # Code that is compiled for rows with nothing shared must be tried on such rows.
    return [lone, pair[:1], pair[1:]] if row.attention and not row.attention.slots else [lone, pair]


def _weighted_logprobs(scorer: Scorer, scored: Scored) -> Tensor:
    logprobs = scorer.logprobs(scored, temperature=0.7)
    return (logprobs * (1 + torch.arange(len(logprobs), device=logprobs.device).sin() / 2)).sum()
