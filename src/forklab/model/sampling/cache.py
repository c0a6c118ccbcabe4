"""The KV cache, and the two attention layouts that use it: one for prompts and one for a step.

Each row has a slot, in which a token's column is its position. The layers are told apart by the order
of their calls, so a layout serves one forward pass.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from forklab.model.attention import Layout
from forklab.model.fast_paths import AttentionShape
from forklab.model.sampling.series import Buffers
from forklab.model.shortcuts import describe

# This leaves room for rounding to bf16, and none for a key too many or too few.
_BY_LENGTH_TOLERANCE = 0.03


@dataclass
class KVCache:
    slots: int
    length: int
    buffers: Buffers | None = None
    by_length: bool = False  # A step reads only each row's own columns, which then lie before the heads.
    layers: list[tuple[Tensor, Tensor]] = field(default_factory=list)  # Each is [slot, head, column, dim].

    def layer(self, number: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        if number == len(self.layers):
            # Zeros, since a mask does not hide the NaN that unwritten memory may hold.
            zero = value.new_zeros((), dtype=torch.bfloat16 if self.by_length else value.dtype)
            keys, values = (
                self._store(
                    (number, side), zero.expand(self.slots, part.shape[1], self.length, part.shape[3])
                )
                for side, part in enumerate((key, value))
            )
            self.layers.append((keys, values))
        return self.layers[number]

    def resize(self, kept: Tensor | None, length: int) -> None:
        """Copies a layer at a time, so that little memory is needed twice."""

        def resized(name: tuple[int, int], old: Tensor) -> Tensor:
            rows = old if kept is None else old.index_select(0, kept)
            rows = rows if length == self.length else F.pad(rows, (0, 0, 0, length - self.length))
            return old if rows is old else self._store(name, rows)

        for number, (keys, values) in enumerate(self.layers):
            self.layers[number] = resized((number, 0), keys), resized((number, 1), values)
        self.slots, self.length = self.slots if kept is None else len(kept), length

    def _store(self, name: tuple[int, int], values: Tensor) -> Tensor:
        values = values.transpose(1, 2) if self.by_length else values
        stored = self.buffers.put(name, values) if self.buffers else values.contiguous()
        return stored.transpose(1, 2) if self.by_length else stored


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
            values[self.slots, :, self.positions] = value[:, :, 0].to(values.dtype)
        if self.cache.by_length:
            return self._by_length(query, keys, values, scale, window)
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

    def _by_length(
        self, query: Tensor, keys: Tensor, values: Tensor, scale: float, window: int | None
    ) -> Tensor:
        """The kernel behind `varlen_attn`, which takes each row's length only from torch 2.13 on."""
        query_starts, key_starts, lengths = self._bounds
        output = torch.ops.aten._flash_attention_forward(
            query[:, :, 0].to(keys.dtype).contiguous(),
            keys.transpose(1, 2).flatten(0, 1),
            values.transpose(1, 2).flatten(0, 1),
            query_starts,
            key_starts,
            max_q=1,
            max_k=self.cache.length,
            dropout_p=0.0,
            is_causal=False,
            return_debug_mask=False,
            scale=scale,
            window_size_left=window - 1 if window else -1,
            window_size_right=0 if window else -1,
            seqused_k=lengths,
        )[0]
        return output[:, None]

    @cached_property
    def _bounds(self) -> tuple[Tensor, Tensor, Tensor]:
        starts = torch.arange(len(self.slots) + 1, dtype=torch.int32, device=self.slots.device)
        return starts, starts * self.cache.length, (self.positions + 1).int()


@cache
def by_length_fault(device: str, shape: AttentionShape) -> str | None:
    """Why a step cannot read each row's own columns in place of masking the others, or None if it can."""

    def attended(slots: int, length: int, by_length: bool) -> Tensor:
        rng = torch.Generator().manual_seed(0)

        def random(heads: int, columns: int, dim: int) -> Tensor:
            return torch.randn(slots, heads, columns, dim, generator=rng).to(device, torch.bfloat16)

        key, value = (random(shape.key_heads, 1, dim) for dim in (shape.dim, shape.value_dim))
        stored = KVCache(slots, length, by_length=by_length)
        for part in stored.layer(0, key, value):
            part.copy_(random(*part.shape[1:]))
        rows = torch.arange(slots, device=device)
        step = Step(stored, rows, rows**2 * (length - 1) // (slots - 1) ** 2)
        query, window = random(shape.heads, 1, shape.dim), 4 if shape.sliding else None
        return step.attend(None, query, key, value, 0.7 * shape.dim**-0.5, window).flatten(1).float()

    # The kernel splits a few long rows over several blocks, and gives each of many rows to one.
    for size in ((4, 640), (160, 16)):
        try:
            actual = attended(*size, by_length=True)
        except torch.OutOfMemoryError:
            raise  # That says nothing about the kernel, and must not be remembered.
        except Exception as error:  # The kernel refuses shapes and older cards in many ways.
            return f"torch {torch.__version__} raised {describe(error)}"
        expected = attended(*size, by_length=False)
        gap = ((actual - expected).norm(dim=1) / expected.norm(dim=1)).max()
        if not gap <= _BY_LENGTH_TOLERANCE:
            return f"in a trial it differed from masked attention by {gap:.0%}"
    return None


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
