"""The one sampler: batched, with a KV cache, and with a random stream for each sample.

A sample depends on its prompt and seed alone: not on its neighbours, its slot, when it was admitted, or
the checkpoint's generation config.
"""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch

from forklab.model.sampling.cache import by_length_fault
from forklab.model.sampling.draws import Request
from forklab.model.sampling.graph import GraphError
from forklab.model.sampling.plain import decode_plain
from forklab.model.sampling.schedule import PACES, Pace, Replies, decode, runs, slots_that_fit
from forklab.model.sampling.series import Series
from forklab.model.sampling.slots import Shortcuts
from forklab.model.sampling.weights import decoding_weights
from forklab.model.scorer import Scorer
from forklab.model.shortcuts import not_taken
from forklab.model.size import REPLY_CAP, reply_room

# Replies with no limit are drawn in rounds, each of which takes the unfinished ones up to the next of these
# lengths. A round gets as many slots as fit its length, so short replies do not pay for long ones.
_ROUNDS = (64, 256, 1024)
# On an H100, compiling saved 1.7 ms a step on 16 blocks, and took 3-9 s for each of a few shapes.
_SECONDS_SAVED_PER_BLOCK, _SECONDS_TO_COMPILE = 1e-4, 20
_USUAL_REPLY = 256  # A guess at the length of a reply with no limit.


@dataclass(frozen=True)
class Sample:
    tokens: list[int]  # with the stop token, if it came
    finished: bool


@dataclass(frozen=True)
class Sampling:
    max_new_tokens: int | None  # With None, a reply runs to its stop token, within the context and `cap`.
    stop_ids: Collection[int]
    temperature: float = 0.0  # 0 is greedy
    batch_size: int | None = None  # by default, as many rows as fit in a fixed amount of memory
    cap: int = REPLY_CAP
    # Of a prompt and its reply so far: whether the rest would go unread. It is asked after each round.
    is_enough: Callable[[Sequence[int], list[int]], bool] | None = None
    series: Series | None = None  # Give the same one to each call on a model, and a GPU sets up only once.

    def limit(self, prompt: Sequence[int], context: int | None) -> int:
        """The most tokens of the reply to this prompt."""
        return self.max_new_tokens or max(1, reply_room(len(prompt), context, self.cap))


def sample(
    scorer: Scorer,
    prompts: Sequence[Sequence[int]],
    sampling: Sampling,
    seeds: Sequence[int] | None = None,
    on_progress: Callable[[int, int], None] | None = None,
) -> list[Sample]:
    """Draws one sample per prompt. A prompt that is repeated in a batch is prefilled only once."""
    samples = [Sample([], False) for _ in prompts]
    limits = [sampling.limit(prompt, scorer.context) for prompt in prompts]
    scorer.check_length(
        max((len(p) + limit - 1 for p, limit in zip(prompts, limits, strict=True)), default=0)
    )
    pace, done = PACES.get(scorer.compute.device, PACES["mps"]), 0

    def is_done(row: int) -> bool:
        return samples[row].finished or len(samples[row].tokens) == limits[row]

    def request(row: int, end: int) -> Request:
        text, used = (*prompts[row], *samples[row].tokens), len(samples[row].tokens)
        # A text that grows past a RoPE switch goes round again, since its cached keys no longer hold.
        switches = (at - len(text) + 1 for at in scorer.rope_switches if at >= len(text))
        steps = min([min(limits[row], end) - used, *switches])
        return Request(row, text, steps, seeds[row] if seeds else row, used)

    with torch.no_grad(), _prepared(scorer, prompts, limits, sampling, pace) as shortcuts:
        while rows := [row for row in range(len(samples)) if not is_done(row)]:
            drawn = min(len(samples[row].tokens) for row in rows)
            end = _round_end(scorer, sampling, [len(prompts[row]) for row in rows], drawn)
            requests = [request(row, end) for row in rows if len(samples[row].tokens) < end]
            try:
                for replies in _decode_all(scorer, requests, sampling, pace, shortcuts):
                    for each, tokens in replies:
                        finished = tokens[-1] in sampling.stop_ids
                        samples[each.row] = Sample(samples[each.row].tokens + tokens, finished)
                        reply, enough = samples[each.row].tokens, sampling.is_enough
                        if enough and not is_done(each.row) and enough(prompts[each.row], reply):
                            limits[each.row] = len(reply)
                        done += is_done(each.row)
                    if on_progress:
                        on_progress(done, len(samples))
            except GraphError as error:
                not_taken("CUDA graphs", str(error))
                pace = replace(pace, recorder=None)
                assert shortcuts.series
                shortcuts.series.buffers.drop_graphs()
    return samples


@contextmanager
def _prepared(
    scorer: Scorer, prompts: Sequence[Sequence[int]], limits: list[int], sampling: Sampling, pace: Pace
) -> Iterator[Shortcuts]:
    if not (scorer.fast.packing and prompts):
        # Blocks that were compiled for varying shapes would compile again for the sampler's.
        with torch.compiler.set_stance("force_eager"):
            yield Shortcuts()
    elif not pace.fixed_shapes:
        with decoding_weights(scorer, max(limits)):
            yield Shortcuts()
    else:
        series = sampling.series or Series(kept_share=0)
        if masked := _why_masked(scorer):
            not_taken("decoding by each row's length", masked)
        if uncompiled := _why_uncompiled(scorer, prompts, limits, sampling, series):
            not_taken("compiled decoding", uncompiled)
        with series.call(scorer), decoding_weights(scorer, max(limits), series.buffers):
            yield Shortcuts(series, not masked, not uncompiled)


def _why_masked(scorer: Scorer) -> str | None:
    if scorer.compute.precision != "bf16":
        return "the kernel needs bf16"
    if not scorer.fast.shapes:
        return "the model's attention was not tried"
    return next(filter(None, (by_length_fault(scorer.compute.device, s) for s in scorer.fast.shapes)), None)


def _why_uncompiled(
    scorer: Scorer, prompts: Sequence[Sequence[int]], limits: list[int], sampling: Sampling, series: Series
) -> str | None:
    """Earlier calls and code that is already compiled do not count, or a resumed stage would choose anew."""
    if series.compile != "auto":
        return None if series.compile else "the stage sets compile: false"
    if scorer.compute.precision != "bf16":
        return "it is chosen only for bf16"
    reply = sampling.max_new_tokens or min(max(limits), _USUAL_REPLY)
    slots = sampling.batch_size or slots_that_fit(scorer, max(map(len, prompts)) + reply)
    steps = series.calls * math.ceil(len(prompts) / slots) * reply
    saved = steps * len(scorer.blocks) * _SECONDS_SAVED_PER_BLOCK
    return None if saved > _SECONDS_TO_COMPILE else "there is too little to decode for it to pay"


def _round_end(scorer: Scorer, sampling: Sampling, prompt_lengths: list[int], drawn: int) -> int:
    """The length to which the next round takes replies that have `drawn` tokens or more."""
    if sampling.max_new_tokens:
        return sampling.max_new_tokens
    ends = [end for end in _ROUNDS if end > drawn] or [sampling.cap]
    if sampling.is_enough:
        return ends[0]
    # Each round reads the texts again, so rounds are joined while every reply still has a slot.
    longest, count = max(prompt_lengths), len(prompt_lengths)
    return max([ends[0], *(end for end in ends if slots_that_fit(scorer, longest + end) >= count)])


def _decode_all(
    scorer: Scorer, requests: list[Request], sampling: Sampling, pace: Pace, shortcuts: Shortcuts
) -> Iterator[Replies]:
    stop_ids, temperature = sampling.stop_ids, sampling.temperature
    for run, size in runs(scorer, requests, sampling.batch_size):
        if scorer.fast.packing:
            yield from decode(scorer, run, size, stop_ids, temperature, pace, shortcuts)
        else:
            not_taken("fixed-shape decoding", "the model cannot be packed, so `generate` decodes it")
            for start in range(0, len(run), size):
                yield decode_plain(scorer, run[start : start + size], stop_ids, temperature)
