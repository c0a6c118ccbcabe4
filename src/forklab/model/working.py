"""A bf16 copy of the blocks' linear weights, for a step of several passes on fp32 master weights.

Autocast would round each weight again in every pass, and widen each gradient before adding it. The copy
holds the very values that autocast would make, so it saves that traffic and changes no result.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch.nn import Parameter
from transformers.pytorch_utils import Conv1D


class WorkingCopy:
    def __init__(self, blocks: torch.nn.Module) -> None:
        self._layers = _linear_layers(blocks)
        self._masters: list[Any] = [layer.weight for layer in self._layers]
        self._copies = [Parameter(w.detach().to(torch.bfloat16), w.requires_grad) for w in self._masters]
        for master, copy in zip(self._masters, self._copies, strict=True):
            if master.requires_grad:
                copy.register_post_accumulate_grad_hook(partial(_hand_over, master))

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """The copy is refreshed on entry. Outside the block the model has its master weights."""
        with torch.no_grad():
            for master, copy in zip(self._masters, self._copies, strict=True):
                if master.requires_grad:
                    copy.copy_(master)
        self._install(self._copies)
        try:
            yield
        finally:
            self._install(self._masters)

    def _install(self, weights: list[Parameter]) -> None:
        for layer, weight in zip(self._layers, weights, strict=True):
            layer.weight = weight


def round_for_good(blocks: torch.nn.Module) -> None:
    """A frozen model needs no master weights."""
    for layer in _linear_layers(blocks):
        layer.weight = Parameter(layer.weight.detach().to(torch.bfloat16), requires_grad=False)


def _linear_layers(blocks: torch.nn.Module) -> list[Any]:
    return [module for module in blocks.modules() if type(module) in (torch.nn.Linear, Conv1D)]


def _hand_over(master: Parameter, copy: Any) -> None:
    if master.grad is None:
        master.grad = copy.grad.float()
    else:
        master.grad += copy.grad
    copy.grad = None
