"""The host's part of decoding: it polls the slots, collects replies, admits prompts and picks shapes."""

import math
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np

from forklab.model.device import fit_batch
from forklab.model.packing import split_by_size
from forklab.model.sampling.draws import Request
from forklab.model.sampling.graph import CudaRecorder, graphed_steps
from forklab.model.sampling.series import Capture, coarse, device_bytes
from forklab.model.sampling.slots import COMPILED_PROMPT_TOKENS, Shortcuts, Slots
from forklab.model.scorer import Scorer

Replies = list[tuple[Request, list[int]]]

_CACHE_BYTES, _SHARE_OF_A_CARD = 2**29, 0.25
_MAX_SLOTS = 1024
_PREFILL_TOKENS = 2**15
_FREE_TO_ADMIT = 0.2  # Reading prompts takes a pass of its own, so it waits until this share is idle.
_ALIGNMENT = 16  # Of the cache's length, where shapes are not fixed.


@dataclass(frozen=True)
class Pace:
    """How often the host steps in. It changes the time, and no reply beyond rounding."""

    poll_every: int  # In steps.
    headroom: int  # The cache grows by this many columns.
    shrink_at: float  # When no prompt waits, idle slots go once the busy share has fallen to this.
    fewest_slots: int  # Fewer would make a step no faster.
    fixed_shapes: bool = False  # Sizes are rounded up to a few, for which buffers and code are kept.
    recorder: Callable[[], Capture] | None = None


# A CPU pays for every idle slot and column, and nothing for a poll. A GPU pays for a poll and a new shape.
PACES = {
    "cpu": Pace(1, 8, 0.8, 1),
    "cuda": Pace(8, 256, 0.5, 64, True, CudaRecorder),
    "mps": Pace(8, 64, 0.5, 8),
}


def runs(
    scorer: Scorer, requests: Sequence[Request], size: int | None
) -> Iterator[tuple[list[Request], int]]:
    """The requests that can share slots, the longest first, and how many slots they get."""

    def kind(request: Request) -> tuple[int, ...]:
        length = len(request.text)
        # Other architectures may not mask padding correctly, so their batches hold prompts of one length.
        return (scorer.rope_range(length),) if scorer.fast.packing else (length, request.steps)

    ordered = sorted(requests, key=lambda request: (kind(request), -request.length, request.text))
    for _, group in groupby(ordered, kind):
        waiting = deque(group)
        while waiting:
            longest, run = waiting[0].length, list[Request]()
            slots = fit_batch(size or slots_that_fit(scorer, longest))
            # Far shorter rows get a run of their own, in which more of them fit.
            while waiting and (len(run) < slots or 2 * waiting[0].length > longest):
                run.append(waiting.popleft())
            # Equal turns, so that the last is not nearly empty.
            yield run, math.ceil(len(run) / math.ceil(len(run) / slots))


def decode(
    scorer: Scorer,
    run: Sequence[Request],
    size: int,
    stop_ids: Collection[int],
    temperature: float,
    pace: Pace,
    shortcuts: Shortcuts,
) -> Iterator[Replies]:
    """Yields replies as they finish, and gives their slots to the requests that wait."""
    waiting, steps = deque(run), max(request.steps for request in run)
    slots = Slots(
        scorer, size, 0, coarse(steps) if pace.fixed_shapes else steps, stop_ids, temperature, shortcuts
    )
    held: dict[int, Request] = {}
    while True:
        positions, left = slots.poll()
        busy, idle = np.flatnonzero(left).tolist(), np.flatnonzero(left == 0).tolist()
        size = slots.cache.slots
        admits = bool(waiting) and len(idle) >= min(len(waiting), _FREE_TO_ADMIT * size)
        needed = max(len(busy), pace.fewest_slots)
        shrinks = not waiting and needed <= pace.shrink_at * size
        if (admits or shrinks or not busy) and (ended := [slot for slot in idle if slot in held]):
            yield list(zip(map(held.pop, ended), slots.replies(ended), strict=True))
        if not busy and not waiting:
            return

        entering = [waiting.popleft() for _ in idle[: len(waiting)]] if admits else []
        starts = np.array([*positions[busy], *(len(request.text) for request in entering)])
        more = np.array([*left[busy], *(request.steps - 1 for request in entering)])
        length = _cache_length(slots.cache.length, starts, more, pace, shrinks)
        if shrinks or length != slots.cache.length:
            fewer = 1 << (needed - 1).bit_length() if pace.fixed_shapes else needed
            kept = sorted([*busy, *idle][:fewer] if shrinks else range(size))
            slots.resize(kept, length)
            held = {new: held[old] for new, old in enumerate(kept) if old in held}
        if entering:
            held |= _admit(slots, entering, idle)
            continue

        count = min(pace.poll_every, int(more.max()))
        ahead = min(length - int(starts.max()), int(more.max()) + len(waiting) // size * steps)
        if pace.recorder:
            graphed_steps(slots, count, ahead, pace.recorder)
        else:
            for _ in range(count):
                slots.step()


def _cache_length(length: int, starts: np.ndarray, more: np.ndarray, pace: Pace, shrinks: bool) -> int:
    """The length stays if it lasts until the next poll and is not far too long, since a change is a copy."""
    needed = int((starts + np.minimum(more, pace.poll_every)).max())
    wanted = int((starts + np.minimum(more, max(pace.headroom, pace.poll_every))).max())
    wanted = coarse(wanted) if pace.fixed_shapes else wanted + -wanted % _ALIGNMENT
    return wanted if shrinks or needed > length or length - wanted > max(wanted, pace.headroom) else length


def _admit(slots: Slots, requests: list[Request], idle: list[int]) -> dict[int, Request]:
    entering = dict(zip(idle, requests, strict=False))
    limit = fit_batch(COMPILED_PROMPT_TOKENS if slots.shortcuts.compiled else _PREFILL_TOKENS)
    for part in split_by_size(entering, (len(request.text) for request in requests), limit):
        slots.admit([entering[slot] for slot in part], part)
    return entering


def slots_that_fit(scorer: Scorer, length: int) -> int:
    """It never depends on the memory that happens to be free, or a resumed stage would round differently."""
    config, budget = scorer.config, float(_CACHE_BYTES)
    if scorer.compute.device == "cuda":
        budget, length = _SHARE_OF_A_CARD * device_bytes(scorer), coarse(length)
    layers = config.per_layer_config if config.is_heterogeneous else [config] * config.num_hidden_layers
    cache_bytes = 2 * sum(map(_key_width, layers)) * length * scorer.dtype.itemsize
    return min(_MAX_SLOTS, max(1, int(budget // (cache_bytes + 32 * config.vocab_size))))


def _key_width(layer: Any) -> int:
    """From one layer's config, since the layers of Gemma 4 differ in their heads."""
    heads = getattr(layer, "num_attention_heads", 1)
    dim = getattr(layer, "head_dim", None) or layer.hidden_size // heads
    return dim * (getattr(layer, "num_key_value_heads", None) or heads)
