"""Copies of a model's matrices in the form that decoding reads fastest.

Autocast keeps its casts only for weights that train, and on a CPU every product with a few rows spends
much of its time reordering the matrix. Each call copies anew, so no copy is stale after an update.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from forklab.model.sampling.series import Buffers
from forklab.model.scorer import Scorer
from forklab.model.shortcuts import describe, not_taken

Product = Callable[[Tensor], Tensor]

# Reordering pays after a few steps, for a model too large for the CPU's caches. In fp32 it needs a copy
# that there would otherwise be none of, so a large model goes without.
_FEWEST_STEPS, _FEWEST_WEIGHTS, _MOST_FP32_WEIGHTS = 8, 2**24, 2**29
_ROWS_HINT = 16


@contextmanager
def decoding_weights(scorer: Scorer, steps: int, buffers: Buffers | None = None) -> Iterator[None]:
    """Turns autocast on, and has each plain linear layer use its copy, which lies in `buffers` if given."""
    layers = [m for m in scorer.model.modules() if type(m) in (torch.nn.Linear, Conv1D)]
    layers = [layer for layer in layers if "forward" not in vars(layer)]
    reorder, bf16 = _reorders(scorer, layers, steps), scorer.dtype == torch.bfloat16
    try:
        for layer in layers if reorder or bf16 else ():
            layer.forward = _product(layer, scorer.dtype, reorder, buffers)
        # A graph must not read a cast that autocast owns.
        with torch.autocast(scorer.compute.device, torch.bfloat16, enabled=bf16, cache_enabled=False):
            yield
    finally:
        for layer in layers:
            vars(layer).pop("forward", None)


def _product(
    layer: torch.nn.Module, dtype: torch.dtype, reorder: bool, buffers: Buffers | None = None
) -> Product:
    def copy(name: str) -> Tensor:
        own = layer.get_parameter(name).detach()
        return buffers.put((id(layer), name), own, dtype) if buffers and own.dtype != dtype else own.to(dtype)

    weight = copy("weight").T if type(layer) is Conv1D else copy("weight")
    bias = None if layer.bias is None else copy("bias")
    if not reorder:
        return lambda inputs: F.linear(inputs, weight, bias)
    reordered = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), _ROWS_HINT)
    linear = torch.ops.mkldnn._linear_pointwise.default
    return lambda inputs: linear(inputs.to(dtype), reordered, bias, "none", [], "")


def _reorders(scorer: Scorer, layers: list[torch.nn.Module], steps: int) -> bool:
    weights = sum(layer.get_parameter("weight").numel() for layer in layers)
    if scorer.compute.device != "cpu" or steps < _FEWEST_STEPS or weights < _FEWEST_WEIGHTS:
        return False
    too_large = scorer.dtype == torch.float32 and weights > _MOST_FP32_WEIGHTS
    if reason := "a second copy would take too much memory" if too_large else _fault(layers[0], scorer.dtype):
        not_taken("reordered weights", reason)
    return not reason


def _fault(layer: torch.nn.Module, dtype: torch.dtype) -> str | None:
    """These operators are torch's own for its compiler, and some builds and CPUs lack them."""
    width = layer.get_parameter("weight").shape[0 if type(layer) is Conv1D else 1]
    inputs = torch.randn(3, 1, width, generator=torch.Generator().manual_seed(0)).to(dtype)
    try:
        actual = _product(layer, dtype, reorder=True)(inputs).float()
    except (AttributeError, RuntimeError) as error:
        return describe(error)
    expected = _product(layer, dtype, reorder=False)(inputs).float()
    tolerance = 1e-2 if dtype == torch.bfloat16 else 1e-5
    return "their product differs" if (actual - expected).norm() > tolerance * expected.norm() else None
