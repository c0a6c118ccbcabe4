"""The rows that are being decoded, as tensors on the device, and the step that advances them all."""

from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from forklab.errors import NonFiniteLoss
from forklab.model.packing import pack, to_device
from forklab.model.sampling.cache import KVCache, Prefill, Step, distinct_indices
from forklab.model.sampling.compiled import Pass
from forklab.model.sampling.draws import NOT_FINITE, Request, pick_tokens, uniform_draws
from forklab.model.sampling.series import Series, coarse
from forklab.model.scorer import Scorer
from forklab.text.examples import prompt_example

# Prompts are read by compiled code in rows of this length, if they fill more than half of one.
COMPILED_PROMPT_TOKENS = 2**14
_FEWEST_COMPILED_ROWS = 32


@dataclass(frozen=True)
class Shortcuts:
    """The fast paths that one call takes. A CPU takes none."""

    series: Series | None = None  # Its buffers hold the slots.
    by_length: bool = False
    compiled: bool = False


class Slots:
    """Only `resize` replaces a tensor. All else writes in place, because a graph holds addresses."""

    def __init__(
        self,
        scorer: Scorer,
        size: int,
        length: int,
        steps: int,
        stop_ids: Collection[int],
        temperature: float,
        shortcuts: Shortcuts = Shortcuts(),
    ) -> None:
        self.scorer, self.temperature, self.device = scorer, temperature, scorer.compute.device
        self.shortcuts, self.buffers = shortcuts, shortcuts.series.buffers if shortcuts.series else None
        self.cache = KVCache(size, length, self.buffers, shortcuts.by_length)
        self.stops = self._store("stops", self._tensor(list(stop_ids)))
        # A slot's last token, that token's position, its tokens so far, and how many more it may draw.
        self.counters = self._store("counters", torch.zeros(size, 4, dtype=torch.long, device=self.device))
        self.output = self._store("output", torch.zeros(size, steps, dtype=torch.long, device=self.device))
        self.draws = self._store("draws", torch.zeros(size, steps, dtype=torch.float32, device=self.device))

    def state(self) -> list[Tensor]:
        """What a step changes, other than one column of each slot's cache."""
        return [self.counters, self.output]

    def shape(self) -> Hashable:
        """All that a graph of the step depends on, besides the addresses of the model and the buffers."""
        paths = self.scorer.dtype, self.shortcuts.by_length, self.shortcuts.compiled
        return *self.output.shape, self.cache.length, len(self.stops), self.temperature, *paths

    def step(self) -> Tensor:
        """Draws a token for each unfinished row, with no read from the device. Returns the last states."""
        tokens, positions, _, left = self.counters.unbind(1)
        # An idle slot's own position could lie past the context, or past a RoPE switch.
        positions = positions * (left > 0)
        rows = len(positions)
        layout = partial(Step, self.cache, torch.arange(rows, device=positions.device), positions)
        filled = _FEWEST_COMPILED_ROWS if rows <= _FEWEST_COMPILED_ROWS else coarse(rows)
        hidden = self._run(Pass(tokens[:, None], positions[:, None], layout), (filled, 1))[:, 0]
        self._draw(self.scorer.head(hidden), self.counters, self.output, self.draws)
        return hidden

    def admit(self, requests: Sequence[Request], slots: Sequence[int]) -> None:
        """Reads the requests' texts into these slots, and draws the first token of each."""
        distinct = {text: number for number, text in enumerate(dict.fromkeys(r.text for r in requests))}
        numbers = [distinct[request.text] for request in requests]
        # The texts form one group, so that a shared prefix such as a system turn is computed once too.
        batch = pack([[prompt_example(text) for text in distinct]], self.device)
        rows = [batch.rows[number] for number in numbers]
        layout = partial(
            Prefill,
            self.cache,
            batch.inputs["layout"],
            tokens=self._tensor(np.concatenate(rows)),
            slots=self._tensor(np.repeat(slots, [len(row) for row in rows])),
            columns=self._tensor(np.concatenate([np.arange(len(row)) for row in rows])),
        )
        prompts = Pass(batch.inputs["input_ids"], batch.inputs["position_ids"], layout)
        fills_a_row = COMPILED_PROMPT_TOKENS // 2 < prompts.tokens.shape[1] <= COMPILED_PROMPT_TOKENS
        hidden = (
            self._run(prompts, (1, COMPILED_PROMPT_TOKENS)) if fills_a_row else prompts.plain(self.scorer)
        )
        logits = self.scorer.head(hidden[0, batch.scored]).index_select(0, self._tensor(numbers))
        counters = self._tensor([(0, len(request.text) - 1, 0, request.steps) for request in requests])
        draws = to_device(uniform_draws(requests, self.draws.shape[1], self.temperature), self.device)
        output, where = torch.zeros_like(draws, dtype=torch.long), self._tensor(slots)
        self._draw(logits, counters, output, draws)
        self.counters[where], self.output[where], self.draws[where] = counters, output, draws

    def resize(self, kept: Sequence[int], length: int) -> None:
        rows = None if len(kept) == self.cache.slots else self._tensor(kept)
        self.cache.resize(rows, length)
        if rows is not None:
            self.counters = self._store("counters", self.counters[rows])
            self.output = self._store("output", self.output[rows])
            self.draws = self._store("draws", self.draws[rows])

    def poll(self) -> tuple[np.ndarray, np.ndarray]:
        """Waits for the device, and gives each slot's position and the tokens that it may still draw."""
        _, positions, _, left = self.counters.cpu().numpy().T.copy()
        if (left < 0).any():
            raise NonFiniteLoss(NOT_FINITE)
        return positions, left

    def replies(self, slots: Sequence[int]) -> list[list[int]]:
        rows = self._tensor(slots)
        counts = self.counters[rows, 2].tolist()
        tokens = self.output[rows, : max(counts)].tolist()
        return [reply[:count] for reply, count in zip(tokens, counts, strict=True)]

    def _run(self, work: Pass, shape: tuple[int, int]) -> Tensor:
        if self.shortcuts.compiled and self.shortcuts.series:
            return work.compiled(self.scorer, shape, self.shortcuts.series.compile_faults)
        return work.plain(self.scorer)

    def _store(self, name: str, values: Tensor) -> Tensor:
        return self.buffers.put(name, values) if self.buffers else values

    def _draw(self, logits_BV: Tensor, counters_B4: Tensor, output_BT: Tensor, draws_BT: Tensor) -> None:
        _, positions, made, left = counters_B4.unbind(1)
        active = left > 0
        here = torch.arange(len(made), device=made.device), made.clamp_max(output_BT.shape[1] - 1)
        tokens, broken = pick_tokens(logits_BV, draws_BT[here], self.temperature)
        with distinct_indices():
            output_BT[here] = torch.where(active, tokens, output_BT[here])
        stopped = (tokens[:, None] == self.stops).any(1)
        # A count below zero tells the next poll that the logits were not finite.
        remaining = (left - 1).masked_fill(stopped, 0).masked_fill(broken, -1)
        advanced = torch.stack([tokens, positions + 1, made + 1, remaining], 1)
        counters_B4.copy_(torch.where(active[:, None], advanced, counters_B4))

    def _tensor(self, values: Sequence[object] | np.ndarray) -> Tensor:
        return to_device(np.asarray(values, dtype=np.int64), self.device)
