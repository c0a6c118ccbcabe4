"""The sampler's passes through blocks that are compiled whole.

Attention enters the compiled code as an operator that the compiler cannot look into, and finds its layout
and the KV cache outside. So the code depends only on the number of tokens, and serves every block.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from forklab.model.attention import Layout
from forklab.model.compiled import use_own_code_cache
from forklab.model.scorer import Scorer
from forklab.model.shortcuts import describe, not_taken

# Fused code rounds less often, which moves the logits by 2-3% in bf16.
_TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 0.1}
_VARIANTS = 4096  # A warm worker meets many models and shapes.
_running = threading.local()


@dataclass(frozen=True)
class Pass:
    tokens: Tensor
    positions: Tensor
    layout: Callable[[], Layout]  # A layout serves one run, and a second run overwrites the first's keys.

    def plain(self, scorer: Scorer) -> Tensor:
        return _hidden(scorer, self.tokens, self.positions, self.layout())

    def compiled(
        self, scorer: Scorer, shape: tuple[int, int], faults: dict[tuple[int, ...], str | None]
    ) -> Tensor:
        """The same states, from inputs that are filled up to `shape`. A new shape is tried first."""
        if shape not in faults:
            faults[shape] = self._fault(scorer, shape)
        if fault := faults[shape]:
            not_taken("compiled decoding", fault)
            return self.plain(scorer)
        return self._filled(scorer, shape)

    def _fault(self, scorer: Scorer, shape: tuple[int, int]) -> str | None:
        use_own_code_cache()
        try:
            actual = self._filled(scorer, shape).float()
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # A model or a machine can defeat the compiler in many ways.
            return describe(error)
        expected = self.plain(scorer).float()
        gap = float((actual - expected).norm() / expected.norm())
        return None if gap <= _TOLERANCE[scorer.dtype] else f"in a trial its states differed by {gap:.1%}"

    def _filled(self, scorer: Scorer, shape: tuple[int, int]) -> Tensor:
        (rows, columns), layout = self.tokens.shape, self.layout()
        filler = (0, shape[1] - columns, 0, shape[0] - rows)

        def attend(query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
            q, k, v = (part[:rows, :, :columns] for part in (query, key, value))
            output = layout.attend(None, q, k, v, scale, window)
            return F.pad(output, (0, 0, 0, 0, *filler)) if any(filler) else output

        with _compiled_blocks(scorer.blocks, attend):
            hidden = _hidden(scorer, F.pad(self.tokens, filler), F.pad(self.positions, filler), _Opaque())
        return hidden[:rows, :columns]


def _hidden(scorer: Scorer, tokens: Tensor, positions: Tensor, layout: Layout) -> Tensor:
    return scorer.model.base_model(input_ids=tokens, position_ids=positions, layout=layout, use_cache=False)[
        0
    ]


@contextmanager
def _compiled_blocks(blocks: torch.nn.ModuleList, attend: Callable[..., Tensor]) -> Iterator[None]:
    forwards = {block: vars(block).get("forward") for block in blocks}  # Training may have set its own.
    try:
        _running.attend = attend
        for block in blocks:
            block.forward = partial(_compiled(), block)
        with torch._dynamo.config.patch(recompile_limit=_VARIANTS, accumulated_recompile_limit=_VARIANTS):
            yield
    finally:
        del _running.attend
        for block, forward in forwards.items():
            vars(block).pop("forward", None)
            if forward:
                block.forward = forward


@cache
def _compiled() -> Callable[..., Any]:
    # Without the option, inductor picks kernels by timing them, and two processes may round differently.
    return torch.compile(_block, fullgraph=True, dynamic=False, options={"deterministic": True})


def _block(block: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
    return type(block).forward(block, *args, **kwargs)


class _Opaque:
    def attend(
        self, layer: object, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None
    ) -> Tensor:
        # Rotary embeddings return fp32. A cast that is made here is fused with them.
        return _attend(query.to(value.dtype), key.to(value.dtype), value, scale, window)


@torch.library.custom_op("forklab::attend_in_sampler", mutates_args=())
def _attend(query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
    return _running.attend(query, key, value, scale, window).to(value.dtype).contiguous()


@_attend.register_fake
def _attended(query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
    return value.new_empty(query.shape[0], query.shape[2], query.shape[1], value.shape[3])
