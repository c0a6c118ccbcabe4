"""What the sampler keeps on a GPU between calls: its buffers, and the graphs that hold their addresses.

Nothing that is kept changes a result. Each call fills the buffers anew and takes its shapes from its own
prompts, so a resumed stage samples the same bytes as one that has run from the start.
"""

import math
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import chain

import torch
from torch import Tensor

from forklab.model.scorer import Scorer

Step = Callable[[], Tensor]
Capture = Callable[[Step], Step]  # It takes one real step, and returns what replays a step.


@dataclass
class Buffers:
    """Tensors at addresses that last. A name's buffer serves every shape that fits in it."""

    graphs: dict[Hashable, Step] = field(default_factory=dict)
    checked: set[Hashable] = field(default_factory=set)  # The graphs that this call has seen to be right.
    capture: Capture | None = None  # It recorded `graphs`.
    _flat: dict[Hashable, Tensor] = field(default_factory=dict)

    def put(self, name: Hashable, values: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """Copies the values into the name's buffer, which they must not be a view of."""
        size, dtype = values.numel(), dtype or values.dtype
        if name not in self._flat or len(self._flat[name]) < size or self._flat[name].dtype != dtype:
            self.drop_graphs()
            self._flat[name] = values.new_empty(size, dtype=dtype)
        return self._flat[name][:size].view(values.shape).copy_(values)

    def drop_graphs(self) -> None:
        """All go together, because destroying a graph frees the cuBLAS workspace that the others use."""
        self.graphs.clear()
        self.checked.clear()
        self.capture = None

    def clear(self) -> None:
        self.drop_graphs()
        self._flat.clear()

    def size(self) -> int:
        return sum(buffer.nbytes for buffer in self._flat.values())


@dataclass
class Series:
    """Calls of the sampler, one after another, whose buffers and graphs last as long as this object."""

    calls: int = 1  # About so many will be made, which decides whether compiling pays.
    compile: bool | str = "auto"
    kept_share: float = 1.0  # Buffers that take more of the card than this are freed after each call.
    buffers: Buffers = field(default_factory=Buffers)
    # For each shape that compiled blocks were tried on: what was wrong with them, if anything.
    compile_faults: dict[tuple[int, ...], str | None] = field(default_factory=dict)
    _addresses: list[tuple[int, torch.Size]] = field(default_factory=list)

    @contextmanager
    def call(self, scorer: Scorer) -> Iterator[None]:
        tensors = chain(scorer.model.parameters(), scorer.model.buffers())
        addresses = [(tensor.data_ptr(), tensor.shape) for tensor in tensors]
        if addresses != self._addresses:  # A graph reads norms and embeddings where they were.
            self._addresses = addresses
            self.buffers.clear()
        self.buffers.checked.clear()
        try:
            yield
        except BaseException:
            self.buffers.clear()
            raise
        if not self.kept_share or self.buffers.size() > self.kept_share * device_bytes(scorer):
            self.buffers.clear()


def device_bytes(scorer: Scorer) -> float:
    return torch.cuda.get_device_properties().total_memory if scorer.compute.device == "cuda" else math.inf


def coarse(size: int) -> int:
    """The next of a few sizes, so that calls meet the same shapes. Beyond 256 it adds at most a quarter."""
    return size + -size % max(64, 1 << max(0, size.bit_length() - 3))
