"""Attention over sequences of any lengths in one call and with no padding, where a device has that kernel."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import varlen


@dataclass(frozen=True)
class RaggedRows:
    """Causal attention within each sequence of one packed row. A shared prompt is copied into each."""

    ends: Tensor  # 0, and the slot at which each sequence ends
    longest: int
    gather: Tensor | None  # slot -> packed token; None when they are the same
    owner: Tensor | None  # packed token -> a slot that holds its result

    def attend(
        self, layer: object, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None
    ) -> Tensor:
        slots: Any = varlen.varlen_attn(
            self._slots(query),
            self._slots(key),
            self._slots(value),
            self.ends,
            self.ends,
            self.longest,
            self.longest,
            scale=scale,
            window_size=(window - 1 if window else -1, 0),
            enable_gqa=query.shape[1] != key.shape[1],
        )
        return (slots if self.owner is None else slots.index_select(0, self.owner))[None]

    def _slots(self, packed_1HTD: Tensor) -> Tensor:
        # Autocast does not reach this kernel, and rotary embeddings hand back fp32.
        tokens = packed_1HTD[0].transpose(0, 1).to(torch.bfloat16)
        return tokens.contiguous() if self.gather is None else tokens.index_select(0, self.gather)
