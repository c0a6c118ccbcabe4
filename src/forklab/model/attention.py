"""Attention for packed batches, plugged in through transformers' AttentionInterface.

Every other layer sees one long row of real tokens. Only attention needs to know where a sequence
ends, so only here are the tokens gathered into rows.
"""

import inspect
from dataclasses import dataclass
from functools import cache
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import varlen
from transformers import AttentionInterface

IMPLEMENTATION = "forklab"
# No mask or table of scores is built for more queries than this, since its size is quadratic.
_MOST_MASKED = 4096
_signature = cache(inspect.signature)


class Layout(Protocol):
    def attend(
        self, layer: object, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None
    ) -> Tensor:
        """Maps [batch, heads, tokens, dim] to [batch, tokens, heads, dim]."""


@dataclass(frozen=True)
class PackedRows:
    """Causal attention within each sequence of one packed row.

    Sequences of similar length form a bucket, padded on the right, where causality hides the padding.
    A shared prompt is gathered into every sequence that starts with it.
    """

    buckets: tuple[tuple[int, int], ...]  # rows, length
    gather: Tensor | None  # bucket slot -> packed token; None when they are the same
    inverse: Tensor | None  # packed token -> a slot that holds its result

    def attend(
        self, layer: object, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None
    ) -> Tensor:
        outputs = []
        for q, k, v in zip(self._rows(query), self._rows(key), self._rows(value), strict=True):
            outputs.append(_causal(q, k, v, scale, window).transpose(1, 2).flatten(0, 1))
        slots = outputs[0] if len(outputs) == 1 else torch.cat(outputs)
        return (slots if self.inverse is None else slots.index_select(0, self.inverse))[None]

    def _rows(self, packed_1HTD: Tensor) -> list[Tensor]:
        slots = packed_1HTD.squeeze(0).transpose(0, 1)
        if self.gather is not None:
            slots = slots.index_select(0, self.gather)
        sizes = [rows * length for rows, length in self.buckets]
        parts = slots.split(sizes) if len(sizes) > 1 else [slots]
        return [
            part.unflatten(0, shape).transpose(1, 2) for part, shape in zip(parts, self.buckets, strict=True)
        ]


@dataclass(frozen=True)
class RaggedRows:
    """The same attention as `PackedRows` in one call with no padding, where a device has that kernel."""

    ends: Tensor  # 0, and the slot at which each sequence ends
    longest: int
    gather: Tensor | None
    inverse: Tensor | None

    def attend(
        self, layer: object, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None
    ) -> Tensor:
        q, k, v = map(self._slots, (query, key, value))
        options: dict[str, Any] = {"scale": scale, "window_size": (window - 1 if window else -1, 0)}
        if _asks_about_gqa():
            options["enable_gqa"] = query.shape[1] != key.shape[1]
        slots: Any = varlen.varlen_attn(q, k, v, self.ends, self.ends, self.longest, self.longest, **options)
        return (slots if self.inverse is None else slots.index_select(0, self.inverse))[None]

    def _slots(self, packed_1HTD: Tensor) -> Tensor:
        # Autocast does not reach this kernel, and rotary embeddings return fp32.
        tokens = packed_1HTD[0].transpose(0, 1).to(torch.bfloat16)
        return tokens.contiguous() if self.gather is None else tokens.index_select(0, self.gather)


@torch.compiler.assume_constant_result
def _asks_about_gqa() -> bool:
    """Torch 2.11 takes fewer key heads as they come. From 2.12 on, a keyword must allow them."""
    return "enable_gqa" in _signature(varlen.varlen_attn).parameters


def _slow_sdpa(value: Tensor) -> bool:
    # On a CPU the fused kernel does not use the bf16 instructions that plain products do.
    return value.device.type == "cpu" and value.dtype == torch.bfloat16


def _causal(query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
    length, repeats = query.shape[2], query.shape[1] // key.shape[1]
    if (window is None or length <= window) and (length > _MOST_MASKED or not _slow_sdpa(value)):
        return F.scaled_dot_product_attention(
            query, key, value, is_causal=True, scale=scale, enable_gqa=repeats > 1
        )
    window = window or length
    if length <= _MOST_MASKED:
        return _windowed(query, key, value, scale, window)
    parts = []
    for start in range(0, length, _MOST_MASKED):
        own = slice(start, start + _MOST_MASKED)
        seen = slice(max(0, start - window + 1), own.stop)
        parts.append(_windowed(query[:, :, own], key[:, :, seen], value[:, :, seen], scale, window))
    return torch.cat(parts, 2)


def _windowed(query: Tensor, key: Tensor, value: Tensor, scale: float, window: int) -> Tensor:
    """The queries stand at the positions of the last keys."""
    length, repeats = query.shape[2], query.shape[1] // key.shape[1]
    earlier = key.shape[2] - length
    mask = torch.ones(length, key.shape[2], dtype=torch.bool, device=query.device)
    mask = mask.tril(earlier).triu(earlier + 1 - window)
    grouped = query.reshape(len(query), key.shape[1], repeats * length, -1)
    return _masked(grouped, key, value, mask.repeat(repeats, 1), scale).reshape(*query.shape[:3], -1)


def _masked(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    if not _slow_sdpa(value):
        return F.scaled_dot_product_attention(query, key, value, attn_mask=mask, scale=scale)
    scores = (query * scale) @ key.transpose(-1, -2)
    if mask is not None:
        scores = scores.masked_fill(~mask, -torch.inf)
    return scores.softmax(-1, dtype=torch.float32).to(value.dtype) @ value


def _attention(
    module: object,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    layout: Layout | None = None,
    scaling: float | None = None,
    sliding_window: int | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    extras = (attention_mask, options.get("softcap"), options.get("s_aux"), options.get("position_bias"))
    if layout is None or any(extra is not None for extra in extras):
        raise NotImplementedError("This attention needs a Scorer's batch, and takes no mask, cap or bias.")
    return layout.attend(module, query, key, value, scaling or query.shape[-1] ** -0.5, sliding_window), None


AttentionInterface.register(IMPLEMENTATION, _attention)
