"""The KV cache, and the two attention layouts that use it: one for prompts and one for a step.

Each row has a slot, in which a token's column is its position. The layers are told apart by the order
of their calls, so a layout serves one forward pass.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor

from forklab.model.attention import Layout


@dataclass
class KVCache:
    slots: int
    length: int
    layers: list[tuple[Tensor, Tensor]] = field(default_factory=list)  # Each is [slot, head, column, dim].

    def layer(self, number: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        if number == len(self.layers):
            # Zeros, since a mask does not hide the NaN that unwritten memory may hold.
            keys, values = (
                value.new_zeros(self.slots, part.shape[1], self.length, part.shape[3])
                for part in (key, value)
            )
            self.layers.append((keys, values))
        return self.layers[number]

    def resize(self, kept: Tensor | None, length: int) -> None:
        """Copies a layer at a time, so that little memory is needed twice."""

        def resized(old: Tensor) -> Tensor:
            rows = old if kept is None else old.index_select(0, kept)
            return rows if length == self.length else F.pad(rows, (0, 0, 0, length - self.length))

        for number, (keys, values) in enumerate(self.layers):
            self.layers[number] = resized(keys), resized(values)
        self.slots, self.length = self.slots if kept is None else len(kept), length


@dataclass
class Prefill:
    """Attends within packed prompts, and copies each token's key and value to the slots that have it."""

    cache: KVCache
    prompts: Layout
    tokens: Tensor  # Packed token `tokens[i]` goes to `columns[i]` of `slots[i]`.
    slots: Tensor
    columns: Tensor
    calls: int = 0

    def attend(
        self, layer: object, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None
    ) -> Tensor:
        with distinct_indices():
            for stored, new in zip(self.cache.layer(self.calls, key, value), (key, value), strict=True):
                packed_THD = new[0].transpose(0, 1).to(stored.dtype)
                stored[self.slots, :, self.columns] = packed_THD.index_select(0, self.tokens)
        self.calls += 1
        return self.prompts.attend(layer, query, key, value, scale, window)


@dataclass
class Step:
    """One token in every slot attends to its slot. No shape here depends on the positions."""

    cache: KVCache
    slots: Tensor  # 0, 1, 2, ...
    positions: Tensor
    calls: int = 0
    masks: dict[int | None, Tensor] = field(default_factory=dict)  # By window.

    def attend(
        self, layer: object, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None
    ) -> Tensor:
        keys, values = self.cache.layers[self.calls]
        self.calls += 1
        with distinct_indices():
            keys[self.slots, :, self.positions] = key[:, :, 0].to(keys.dtype)
            values[self.slots, :, self.positions] = value[:, :, 0]
        if window not in self.masks:
            age = self.positions.view(-1, 1, 1, 1) - torch.arange(self.cache.length, device=keys.device)
            hidden = (age < 0) | (age >= (window or self.cache.length))
            self.masks[window] = torch.zeros_like(age, dtype=keys.dtype).masked_fill_(hidden, -torch.inf)
        # The query heads that share a key head stand in for query positions, so no key is repeated.
        grouped = query.reshape(len(query), keys.shape[1], -1, query.shape[-1]).to(keys.dtype)
        if keys.device.type == "cpu" and keys.dtype == torch.bfloat16:
            # There the fused kernel does not use the bf16 instructions that plain products do.
            output = ((grouped * scale) @ keys.mT).add_(self.masks[window]).softmax(-1) @ values
        else:
            output = F.scaled_dot_product_attention(grouped, keys, values, self.masks[window], scale=scale)
        return output.reshape(len(query), 1, query.shape[1], -1)


@contextmanager
def distinct_indices() -> Iterator[None]:
    """Writes to distinct places repeat exactly as they are, and deterministic mode would sort them first."""
    if not torch.are_deterministic_algorithms_enabled():
        yield
        return
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    torch.use_deterministic_algorithms(False)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(True, warn_only=warn_only)
