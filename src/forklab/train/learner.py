"""A stage's models: the policy being trained, its frozen parent, and their distribution over ranks."""

import contextlib
import copy
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from forklab.model.compiled import FixedRow, compile_blocks, use_own_code_cache
from forklab.model.device import Compute, repeatable_backward, return_freed_memory
from forklab.model.fast_paths import check_fast_paths
from forklab.model.load import load_model, save_model
from forklab.model.packing import packed_size, split_by_size
from forklab.model.parts import freeze_other_modalities, record_tie
from forklab.model.precision import HUGE_SCORE, largest_attention_score
from forklab.model.scorer import Scorer
from forklab.model.shortcuts import not_taken, unrecorded
from forklab.study.training import LoopSettings
from forklab.text.examples import Group, count_tokens
from forklab.text.render import Renderer
from forklab.train.compilation import Loss, choose_row_length, compiled_code_fault, fill_rows
from forklab.train.lora import add_lora, untrained_tokens
from forklab.train.objective import Objective, Unit
from forklab.train.ranks import Ranks

if TYPE_CHECKING:
    from forklab.train.sharding import Sharding

# The length of a compiled row is chosen from so many steps, spread over the stage.
_SAMPLED_STEPS = 32
# A trial compares only this many values of each weight's gradient, so that it needs little memory.
_TRIAL_VALUES = 2**18
# A row or group of more than so many micro-batches is trained with activation checkpointing.
_LONG_UNIT = 2


class _ForwardWrapper(torch.nn.Module):
    """Makes any computation on the model one forward call, which is what DDP and FSDP hook into."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, compute: Callable[[], dict[str, Tensor]]) -> dict[str, Tensor]:
        return compute()


class Learner:
    def __init__(
        self,
        parent: Path,
        stage: LoopSettings,
        compute: Compute,
        *,
        seed: int = 0,
        ranks: Ranks = Ranks(),  # noqa: B008
        sharded: bool = False,
        trust_remote_code: bool = False,
        reference: Path | None = None,
        compiled: bool | None = None,
        chats: Renderer | None = None,
    ) -> None:
        """`chats` renders the stage's rows, if they go through the chat template."""
        self.ranks, self.sharded, self._stage, self._seed = ranks, sharded, stage, seed
        self.compiled = stage.compile is True if compiled is None else compiled
        self._sampled_steps, self._row_limit = list[list[int]](), 0
        self._load = partial(load_model, trust_remote_code=trust_remote_code)
        self._reference = reference or parent
        if sharded:
            return_freed_memory()
            self.policy, self.plain_attention = _try_on_host(self._load(parent), compute, ranks)
        else:
            self.policy = Scorer(self._load(parent), compute)
            self.plain_attention = _needs_plain_attention(self.policy, compute)
        if self.plain_attention:
            not_taken("fused attention", "the model's attention scores are too large for its gradient")
        model = self.policy.model
        tokens = untrained_tokens(model, chats) if stage.lora and chats else []
        self._adapters = add_lora(model, stage.lora, seed, tokens) if stage.lora else None
        freeze_other_modalities(model)
        if stage.train == "head":
            _train_head_only(self.policy)
        self._wrapper: Any = _ForwardWrapper(self.policy.model)
        self._sharding = self._shard(compute) if sharded else None
        if self.compiled:
            self._compile_blocks()
        if stage.activation_checkpointing:
            for block in self.policy.blocks:
                block.forward = partial(_checkpointed, block.forward)
        if ranks.world_size > 1 and not sharded:
            self._wrapper = DistributedDataParallel(self._wrapper, gradient_as_bucket_view=True)

    @cached_property
    def reference(self) -> Scorer:
        """The frozen parent. It is read from its folder, so that a resumed stage gets the same one."""
        model, row = self._load(self._reference), self.policy.fixed_row
        if row and self._stage.lora:  # New adapters add nothing, and let it run the policy's compiled code.
            add_lora(model, self._stage.lora, self._seed)
        model.requires_grad_(False)
        if self._sharding:
            self._sharding.shard_reference(model)
        reference = Scorer(model, self.policy.compute, self.policy.fast)
        if row:
            compile_blocks(reference.blocks, like=self.policy.blocks)
            reference.fixed_row = row
        return reference

    def compile_for(self, objective: Objective, micro_batch_tokens: int) -> None:
        """Chooses the rows' length and tries the compiled code, once. All ranks must call this together.

        Call it before a checkpoint is restored, so that a resumed stage chooses as its first attempt did.
        """
        if self._awaits_rows:
            # A stage that samples its own tokens could show later steps only by training up to them.
            count = min(objective.steps, _SAMPLED_STEPS if self._stage.dose_unit == "tokens" else 1)
            steps = (objective.batch(number * objective.steps // count) for number in range(count))
            self._fix_rows([_sizes(batch.units) for batch in steps], micro_batch_tokens)

    def split(self, units: Sequence[Unit], micro_batch_tokens: int) -> list[list[Unit]]:
        """A step's micro-batches. All ranks must call this together."""
        if self._awaits_rows:
            self._fix_rows([_sizes(units)], micro_batch_tokens)
        elif self.policy.fixed_row and micro_batch_tokens != self._row_limit:
            self._fix_rows(self._sampled_steps, micro_batch_tokens)  # It was halved for want of memory.
        if row := self.policy.fixed_row:
            return [[units[index] for index in part] for part in fill_rows(_sizes(units), row.length)]
        return list(split_by_size(units, (count_tokens(unit.group) for unit in units), micro_batch_tokens))

    @contextlib.contextmanager
    def fitting(self, units: Sequence[Unit], micro_batch_tokens: int) -> Iterator[None]:
        """No split can shorten one long row, so its pass recomputes activations. The gradient is the same."""
        too_long = len(units) == 1 and _sizes(units)[0] > _LONG_UNIT * micro_batch_tokens
        blocks = self.policy.blocks if too_long and not self._stage.activation_checkpointing else ()
        forwards = {block: vars(block).get("forward") for block in blocks}
        for block in blocks:
            block.forward = partial(_checkpointed, block.forward)
        try:
            yield
        finally:
            for block, forward in forwards.items():
                del block.forward
                if forward:
                    block.forward = forward

    @property
    def attention(self) -> str:
        return "plain" if self.plain_attention else "variable-length" if self.policy.ragged else "fused"

    def weights(self) -> dict[str, torch.nn.Parameter]:
        return {name: weight for name, weight in self.policy.model.named_parameters() if weight.requires_grad}

    def backward(
        self, compute: Callable[[], dict[str, Tensor]], scale: float, last: bool
    ) -> dict[str, Tensor]:
        """Add the gradient of `scale` times the loss. After the `last` one, it is summed over ranks."""
        if self.sharded:
            self._whole.empty()
        skip_sync = self.ranks.world_size > 1 and not self.sharded and not last
        with (
            self._wrapper.no_sync() if skip_sync else contextlib.nullcontext(),
            sdpa_kernel(SDPBackend.MATH) if self.plain_attention else contextlib.nullcontext(),
        ):
            sums = self._wrapper(compute)
            if self.sharded:
                self.ranks.barrier()  # Another rank may still need this one's shards of the reference.
            # DDP and FSDP both average over ranks.
            with repeatable_backward():
                (sums["loss"] * (scale * self.ranks.world_size)).backward()
        return {name: value.detach() for name, value in sums.items()}

    def sampler(self) -> Scorer:
        """The current policy, unsharded until the next backward pass. All ranks must call this together."""
        if not self.sharded:
            return self.policy
        self.ranks.barrier()
        self._whole.fill(self.policy.compute.device)
        return self._whole.scorer

    def save(self, renderer: Renderer, folder: Path) -> None:
        """Write an ordinary model folder, with any adapters merged. All ranks must call this together."""
        model, adapters = self.policy.model, self._adapters
        if self.sharded:
            self._whole.fill("cpu" if self.ranks.is_main else None)
            model, adapters = self._whole.model, self._whole.adapters
        if self.ranks.is_main:
            save_model(copy.deepcopy(adapters).merge_and_unload() if adapters else model, renderer, folder)
        if self.sharded:
            self._whole.empty()

    def _shard(self, compute: Compute) -> "Sharding":
        """Takes the policy from the host to the devices."""
        from forklab.train.sharding import Sharding, WholeCopy

        # A sharded model cannot be saved, or sampled at each rank's own pace, so a copy does both.
        self._whole = WholeCopy(self.policy, self._adapters, compute)
        sharding = Sharding(self.ranks, compute, lambda: self.reference)
        sharding.shard_policy(self._wrapper, self.policy.model)
        self.policy, self.ranks = Scorer(self.policy.model, compute, self.policy.fast), sharding.ranks
        return sharding

    def _compile_blocks(self) -> None:
        use_own_code_cache()
        if self.policy.fast.packing:
            compile_blocks(self.policy.blocks)
        elif self._stage.compile is True:
            not_taken("compiled rows of one length", "the model is not packed")
            for block in self.policy.blocks:
                block.forward = torch.compile(block.forward, dynamic=True)
        else:
            not_taken("compiled training", "the model is not packed")
            self.compiled = False

    @property
    def _awaits_rows(self) -> bool:
        return self.compiled and self.policy.fast.packing and not self.policy.fixed_row

    def _fix_rows(self, steps: list[list[int]], micro_batch_tokens: int) -> None:
        self._sampled_steps, self._row_limit = steps, micro_batch_tokens
        everyones = [sizes for each in self.ranks.gather(steps) for sizes in each]
        row = FixedRow(choose_row_length(everyones, micro_batch_tokens))
        if fault := next(
            filter(None, self.ranks.gather(compiled_code_fault(self.policy, row, self._trial))), None
        ):
            not_taken("compiled training", fault)
        self.compiled, self.policy.fixed_row = not fault, None if fault else row
        vars(self).pop("reference", None)  # One that was loaded earlier would run other code.

    def _trial(self, row: FixedRow | None, loss: Loss, groups: Sequence[Group]) -> tuple[Tensor, Tensor]:
        scorer = self.policy
        scorer.fixed_row = row
        try:
            value = self.backward(lambda: {"loss": loss(scorer, groups)}, 1.0, last=True)["loss"]
            gradients: list[Any] = [
                weight.grad for weight in self.weights().values() if weight.grad is not None
            ]
            local = (grad.to_local() if self.sharded else grad for grad in gradients)
            return value, torch.cat([grad.flatten()[:: 1 + grad.numel() // _TRIAL_VALUES] for grad in local])
        finally:
            scorer.fixed_row = None
            scorer.model.zero_grad()


def _try_on_host(model: Any, compute: Compute, ranks: Ranks) -> tuple[Scorer, bool]:
    """A scorer, and whether it needs plain attention. Trials read every weight, so one rank makes them."""
    fast = ranks.gather(check_fast_paths(model) if ranks.is_main else None)[0]
    with unrecorded():  # What the host cannot do says nothing about the device.
        scorer = Scorer(model, Compute(), fast)
    return scorer, ranks.gather(ranks.is_main and _needs_plain_attention(scorer, compute))[0]


def _needs_plain_attention(scorer: Scorer, compute: Compute) -> bool:
    return compute.precision == "fp32" and largest_attention_score(scorer) > HUGE_SCORE


def _sizes(units: Sequence[Unit]) -> list[int]:
    return [packed_size(unit.group) for unit in units]


def _checkpointed(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    return checkpoint(forward, *args, use_reentrant=False, preserve_rng_state=False, **kwargs)


def _train_head_only(scorer: Scorer) -> None:
    model, head = scorer.model, scorer.head
    model.requires_grad_(False)
    # The head is untied first, or training it would change the input embeddings as well.
    head.weight = torch.nn.Parameter(head.weight.detach().clone())
    record_tie(model)
    head.requires_grad_(True)
