"""Spreading a policy and its reference over ranks with FSDP2, so that no device holds a whole model.

A model arrives on the host, where its weights are mapped from their file. FSDP takes one block at a time
to the device and keeps this rank's part of it.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from forklab.model.device import Compute
from forklab.model.parts import blocks_of
from forklab.model.scorer import Scorer
from forklab.train.ranks import Ranks

T = TypeVar("T")


class Sharding:
    def __init__(self, ranks: Ranks, compute: Compute, reference: Callable[[], Scorer]) -> None:
        """`reference` gives the stage's reference, and loads it if this rank has not needed it yet."""
        self._plain_ranks, self._compute = ranks, compute
        self._mesh = init_device_mesh(compute.device, (ranks.world_size,))
        self.ranks = _ServingRanks(ranks.rank, ranks.world_size, lambda: _lend_shards(reference()))

    def shard_policy(self, root: torch.nn.Module, model: Any) -> None:
        self._shard_blocks(model)
        # The embeddings and the head stay in the root's group, as tied weights must. It computes in fp32.
        fully_shard(root, mesh=self._mesh, reshard_after_forward=False)
        blocks_of(model)[0].register_forward_pre_hook(lambda *_: self.ranks.barrier(), prepend=True)

    def shard_reference(self, model: Any) -> None:
        """Only the blocks are sharded, since a scorer reads the head outside of any forward call."""
        self._shard_blocks(model)
        for weight in model.parameters():
            if not hasattr(weight, "full_tensor"):  # Even on a CPU, a copy lets go of the mapped file.
                weight.data = weight.data.to(self._compute.device, copy=True)
        blocks = blocks_of(model)
        for block in blocks:
            # Left to FSDP, each would gather on a CUDA stream of its own, and each stream caches its memory.
            block.register_forward_pre_hook(lambda block, _: block.unshard(), prepend=True)
        blocks[0].register_forward_pre_hook(lambda *_: self._announce_reference_pass(), prepend=True)

    def _announce_reference_pass(self) -> None:
        self._plain_ranks.gather(_ReferencePass())

    def _shard_blocks(self, model: Any) -> None:
        # Weights travel in bf16, and their gradients are summed in fp32. Inputs are not cast, so that the
        # residual stream stays in fp32, as it does on one device and did in the check of the precision.
        bf16 = self._compute.precision == "bf16"
        policy = MixedPrecisionPolicy(torch.bfloat16 if bf16 else None, torch.float32, None, False)
        for block in blocks_of(model):
            for norm in block.modules() if bf16 else ():
                if type(norm) is torch.nn.LayerNorm:
                    norm.forward = partial(_layer_norm_in_fp32, norm)  # type: ignore[method-assign]
            fully_shard(block, mesh=self._mesh, mp_policy=policy, reshard_after_forward=True)


class _ReferencePass:
    """What a rank sends in place of a value when it is about to run the reference."""


@dataclass(frozen=True)
class _ServingRanks(Ranks):
    """Ranks that lend their shards of the reference whenever they wait for one that runs it.

    Every rank must take part in a sharded pass, but objectives run the reference only where and when they
    have rows for it.
    """

    lend: Callable[[], None] = lambda: None

    def gather(self, value: T) -> list[T]:
        while True:
            values = super().gather(value)
            if not any(isinstance(each, _ReferencePass) for each in values):
                return values
            self.lend()


def _lend_shards(reference: Scorer) -> None:
    blocks: Any = reference.blocks
    for block in blocks:
        block.unshard()
        block.reshard()


def _layer_norm_in_fp32(norm: torch.nn.LayerNorm, states: Tensor) -> Tensor:
    """A CPU refuses bf16 weights with fp32 states. On a GPU, this is what autocast does."""
    weight, bias = (None if each is None else each.float() for each in (norm.weight, norm.bias))
    return F.layer_norm(states.float(), norm.normalized_shape, weight, bias, norm.eps)


class WholeCopy:
    """An unsharded twin of a policy, to save or to sample from. It has weights only while it is in use."""

    def __init__(self, policy: Scorer, adapters: Any, compute: Compute) -> None:
        """Call it before the policy is sharded."""
        hollow = {
            id(w): torch.nn.Parameter(torch.empty(0), w.requires_grad) for w in policy.model.parameters()
        }
        self.model, self.adapters = copy.deepcopy((policy.model, adapters), hollow)
        self._source, self._compute, self._fast = policy.model, compute, policy.fast

    @cached_property
    def scorer(self) -> Scorer:
        return Scorer(self.model, self._compute, self._fast)

    @torch.no_grad()
    def fill(self, device: str | None) -> None:
        """All ranks must call this together. One that gives no device only lends its shards."""
        self.empty()
        for name, shard in self._source.named_parameters():
            whole = shard.full_tensor()
            if device:
                self.model.get_parameter(name).data = whole.to(device)

    def empty(self) -> None:
        for weight in self.model.parameters():
            weight.data = weight.new_empty(0)
