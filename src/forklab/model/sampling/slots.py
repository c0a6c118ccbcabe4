"""The rows that are being decoded, as tensors on the device, and the step that advances them all."""

from collections.abc import Collection, Sequence

import numpy as np
import torch
from torch import Tensor

from forklab.errors import NonFiniteLoss
from forklab.model.packing import pack, to_device
from forklab.model.sampling.cache import KVCache, Prefill, Step, distinct_indices
from forklab.model.sampling.draws import NOT_FINITE, Request, pick_tokens, uniform_draws
from forklab.model.scorer import Scorer
from forklab.text.examples import prompt_example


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
    ) -> None:
        self.scorer, self.temperature, self.device = scorer, temperature, scorer.compute.device
        self.cache = KVCache(size, length)
        self.stops = to_device(np.array(list(stop_ids), dtype=np.int64), self.device)
        # A slot's last token, that token's position, its tokens so far, and how many more it may draw.
        self.counters = torch.zeros(size, 4, dtype=torch.long, device=self.device)
        self.output = torch.zeros(size, steps, dtype=torch.long, device=self.device)
        self.draws = torch.zeros(size, steps, dtype=torch.float32, device=self.device)

    def state(self) -> list[Tensor]:
        """What a step changes, other than one column of each slot's cache."""
        return [self.counters, self.output]

    def step(self) -> Tensor:
        """Draws a token for each unfinished row, with no read from the device. Returns the logits."""
        tokens, positions, _, left = self.counters.unbind(1)
        # An idle slot's own position could lie past the context, or past a RoPE switch.
        positions = positions * (left > 0)
        hidden = self.scorer.model.base_model(
            input_ids=tokens[:, None],
            position_ids=positions[:, None],
            layout=Step(self.cache, torch.arange(len(positions), device=positions.device), positions),
            use_cache=False,
        )[0]
        logits = self.scorer.head(hidden[:, 0])
        self._draw(logits, self.counters, self.output, self.draws)
        return logits

    def admit(self, requests: Sequence[Request], slots: Sequence[int]) -> None:
        """Reads the requests' texts into these slots, and draws the first token of each."""
        distinct = {text: number for number, text in enumerate(dict.fromkeys(r.text for r in requests))}
        numbers = [distinct[request.text] for request in requests]
        # The texts form one group, so that a shared prefix such as a system turn is computed once too.
        batch = pack([[prompt_example(text) for text in distinct]], self.device)
        rows = [batch.rows[number] for number in numbers]
        layout = Prefill(
            self.cache,
            batch.inputs["layout"],
            tokens=self._tensor(np.concatenate(rows)),
            slots=self._tensor(np.repeat(slots, [len(row) for row in rows])),
            columns=self._tensor(np.concatenate([np.arange(len(row)) for row in rows])),
        )
        hidden = self.scorer.model.base_model(**batch.inputs | {"layout": layout}, use_cache=False)[0]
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
            self.counters, self.output, self.draws = self.counters[rows], self.output[rows], self.draws[rows]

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
