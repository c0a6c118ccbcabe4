"""Blocks and the head's softmax under `torch.compile`, on rows of one length.

With the variable-length kernel a block is compiled whole, on a fixed number of sequences. Otherwise
attention, which alone depends on where sequences end, stays outside. Either way, compiled code sees the same
shapes in every block and step. Fixed shapes also fix the kernels: with dynamic ones, the order of a sum
depends on the first batch that a process meets, and a resumed stage meets another.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch._inductor.runtime.cache_dir_utils import default_cache_dir

from forklab.model.attention import Layout, RaggedRows
from forklab.model.device import repeatable_backward
from forklab.model.filler import RaggedShape, ragged_rows
from forklab.model.packing import Batch, map_arrays, to_device

# Otherwise inductor picks kernels by timing them, and two processes may round differently.
_compile = partial(torch.compile, dynamic=False, options={"deterministic": True})
# A warm worker meets many models and row lengths. At torch's own limit it would silently stop compiling.
_VARIANTS = 4096
_CACHE_VARIABLE = "TORCHINDUCTOR_CACHE_DIR"


class CompiledRows(RaggedRows):
    """A filled row on which blocks run compiled, attention included."""


@dataclass(frozen=True)
class FixedRow:
    """What a scorer needs to run its passes compiled."""

    length: int
    attention: RaggedShape | None = None  # None if attention stays outside the compiled code.

    def fill(self, batch: Batch) -> dict[str, Any]:
        """The model's inputs, with tokens appended that nothing attends to and nothing scores."""
        inputs, tokens = batch.inputs, batch.inputs["input_ids"]
        filled: dict[str, Any] = {n: _extend(inputs[n], self.length) for n in ("input_ids", "position_ids")}
        if not self.attention:
            return filled | {"layout": _FilledRow(inputs["layout"], tokens.shape[1])}
        layout = ragged_rows(batch.rows, tokens.shape[1], self.attention, CompiledRows)
        return filled | {"layout": map_arrays(layout, partial(to_device, device=tokens.device.type))}

    def softmax_error(
        self, logits_TV: Tensor, labels_T1: Tensor, temperature: float
    ) -> tuple[Tensor, Tensor]:
        """The probabilities less the one-hot labels, and the labels' log-probabilities."""
        with _compiling():
            divisor = torch.full((), temperature, device=logits_TV.device)
            return _compiled(_softmax_error)(logits_TV, labels_T1, divisor)


def compile_blocks(blocks: torch.nn.ModuleList, like: torch.nn.ModuleList | None = None) -> None:
    """Makes the blocks run compiled on a filled row, and as before on any other input.

    Frozen blocks run the very code of the trained ones that they are `like`. Code compiled for inference
    would round differently, and a policy would then differ from its own reference.
    """
    for block, trained in zip(blocks, like or blocks, strict=True):
        pairs = zip(block.named_parameters(), trained.parameters(), strict=True)
        # They are kept by name, since FSDP puts other tensors in their place while a block runs.
        frozen = [name for (name, weight), other in pairs if other.requires_grad and not weight.requires_grad]
        block.forward = partial(_forward, block, frozen)


def use_own_code_cache() -> None:
    """Keeps compiled code in the user's cache, which a cluster's machines share and no one else writes to.

    Cached code is run as it is found, so it must never come with a store.
    """
    # torch sets the variable to its default, a folder in /tmp, when it is first asked.
    if os.environ.get(_CACHE_VARIABLE, "") not in ("", default_cache_dir()):
        return
    folder = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "forklab", "inductor").expanduser()
    with suppress(OSError):  # With a home that cannot be written, torch's default stays.
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if os.access(folder, os.W_OK):
            os.environ[_CACHE_VARIABLE] = str(folder)


class _FilledRow:
    """A layout whose first `tokens` tokens are real, and whose others are filler.

    It must not be a frozen dataclass. torch 2.11 guards on the fields of those, and would compile a block
    again for each new layout.
    """

    def __init__(self, layout: Layout, tokens: int) -> None:
        self.layout, self.tokens = layout, tokens

    @torch.compiler.disable
    def attend(
        self, layer: object, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None
    ) -> Tensor:
        q, k, v = (part[:, :, : self.tokens] for part in (query, key, value))
        return _extend(self.layout.attend(layer, q, k, v, scale, window), query.shape[2])


def _extend(part_1T: Tensor, length: int) -> Tensor:
    """Appends zeros. The strides must not depend on the input's, or the code would be compiled again."""
    tokens = part_1T.squeeze(0)
    filler = tokens.new_zeros(length - len(tokens), *tokens.shape[1:])
    return torch.cat([tokens, filler]).contiguous()[None]


def _forward(block: torch.nn.Module, frozen: Sequence[str], *args: Any, **kwargs: Any) -> Any:
    if not isinstance(kwargs.get("layout"), _FilledRow | CompiledRows):
        return _plain_forward(block, *args, **kwargs)
    hidden, *others = args
    trains = hidden.requires_grad or any(weight.requires_grad for weight in block.parameters())
    needs_gradient = trains and torch.is_grad_enabled()
    if not hidden.requires_grad:
        hidden = hidden.detach().requires_grad_()
    with _compiling(), torch.enable_grad(), _thawed([block.get_parameter(name) for name in frozen]):
        output = _compiled(_plain_forward)(block, hidden, *others, **kwargs)
    if needs_gradient:
        return output
    return (output[0].detach(), *output[1:]) if isinstance(output, tuple) else output.detach()


def _plain_forward(block: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
    return type(block).forward(block, *args, **kwargs)


def _softmax_error(logits_TV: Tensor, labels_T1: Tensor, temperature: Tensor) -> tuple[Tensor, Tensor]:
    logprobs = (logits_TV.float() / temperature).log_softmax(-1)
    is_label = torch.arange(logprobs.shape[1], device=logprobs.device) == labels_T1
    return (logprobs.exp() - is_label.float()).to(logits_TV.dtype), logprobs.gather(1, labels_T1)[:, 0]


@cache
def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    return _compile(function)


@contextmanager
def _compiling() -> Iterator[None]:
    # Code is compiled for one mode of determinism, and a block may be run again in the backward pass.
    # DDP would cut a block into other pieces than the trial has checked.
    settings = torch._dynamo.config.patch(
        recompile_limit=_VARIANTS, accumulated_recompile_limit=_VARIANTS, optimize_ddp=False
    )
    with repeatable_backward(), settings:
        yield


@contextmanager
def _thawed(weights: Sequence[Tensor]) -> Iterator[None]:
    for weight in weights:
        weight.requires_grad_(True)
    try:
        yield
    finally:
        for weight in weights:
            weight.requires_grad_(False)
