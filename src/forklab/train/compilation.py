"""Preparing compiled training: filling rows of one length, and trying the compiled code before it is used."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from forklab.model.compiled import FixedRow
from forklab.model.fast_paths import promises_same_bytes
from forklab.model.scorer import Scorer
from forklab.model.shortcuts import describe
from forklab.randomness import stream
from forklab.text.examples import Group, reply_example

# What a pass costs beyond its tokens, in tokens. Casting the weights and adding up their gradients moves
# about 24 bytes per parameter, in which time a large GPU does the arithmetic of some 500 tokens.
_PASS_COST = 512
_SHORTEST_ROW = 16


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


def _round_up(tokens: int) -> int:
    """Sixteen lengths to a doubling, so that stages with similar data can share their compiled code."""
    unit = max(_SHORTEST_ROW, 1 << max(0, tokens.bit_length() - 5))
    return -(-tokens // unit) * unit


# The relative error of the gradient. In bf16, fused kernels round less often than plain ones, so the two
# differ about as much as bf16 does from fp32; 0.15 is a cosine of 0.99.
_TOLERANCE = {"fp32": 0.01, "bf16": 0.15}

Loss = Callable[[Scorer, Sequence[Group]], Tensor]
# Gives the loss and its gradient: with the compiled code on the row or, with no row, with the plain code.
Trial = Callable[[FixedRow | None, Loss, Sequence[Group]], tuple[Tensor, Tensor]]


def compiled_code_fault(policy: Scorer, row: FixedRow, trial: Trial) -> str | None:
    """Why the stage cannot train compiled, or None if it can. All ranks must call this together."""
    first, second = (_groups(policy, row.length, number) for number in range(2))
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
        for name, own, plain in zip(("loss", "gradient"), actual, expected, strict=True):
            gap, size = (own - plain).norm(), plain.norm()
            if not gap <= _TOLERANCE[policy.compute.precision] * size:
                return f"in a trial its {name} differed from the plain one by {gap / size:.0%}"
        if promises_same_bytes(policy.compute.device) and not all(map(torch.equal, actual, again)):
            return "in a trial its gradient did not repeat bit for bit"
    return None


def _groups(scorer: Scorer, length: int, number: int) -> list[Group]:
    """Trial 0 has a group with a shared prompt. Trial 1 has other lengths, which must compile nothing new."""
    rng, part = stream("compile trial", number), max(1, min(length, scorer.context or length, 512) // 8)

    def tokens(parts: int) -> list[int]:
        return rng.integers(0, scorer.config.vocab_size, parts * part).tolist()

    prompt = tokens(1)
    lone, pair = [reply_example(tokens(1), tokens(2))], [reply_example(prompt, tokens(n)) for n in (1, 2)]
    return [lone] if number else [lone, pair]


def _weighted_logprobs(scorer: Scorer, groups: Sequence[Group]) -> Tensor:
    logprobs = scorer.logprobs(groups, temperature=0.7)
    return (logprobs * torch.linspace(0.5, 1.5, len(logprobs), device=logprobs.device)).sum()
